"""Shards on a Ray cluster. Nothing imports this unless it is asked for."""
