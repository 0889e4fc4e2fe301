"""Keeping a committed index healthy, whether Lance built it or we did."""
