"""Loops that llvmlite compiles for the local CPU, and the threads that run them."""
