"""The `jit` backend: kernels that numba-cuda compiles for the local GPU."""

from lance_cuvs.backends.cuda.conda import use_own_environment

use_own_environment()  # here, to come before any module looks for a CUDA library
