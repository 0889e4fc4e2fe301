"""Device code. Only the compiler imports this package, and only when the cache misses.

Every parameter is a pointer, an int64 or a float64, so that launching needs no numba.
"""
