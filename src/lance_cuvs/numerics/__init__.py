"""Arithmetic on the host: metrics, matrices, and the loops compiled for the CPU."""
