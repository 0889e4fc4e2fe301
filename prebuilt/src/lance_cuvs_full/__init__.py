"""The `prebuilt` backend: precompiled libcuvs, with CuPy for its device arrays."""

from lance_cuvs.backends.cuda.conda import use_own_environment

use_own_environment()  # here, to come before any module looks for a CUDA library
