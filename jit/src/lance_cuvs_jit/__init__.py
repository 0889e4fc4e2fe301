"""The `jit` backend: kernels that numba-cuda compiles for the local GPU."""
