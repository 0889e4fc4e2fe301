"""Compile a kernel as each named flavour would. With no GPU, the main job stops short of this."""

import sys


def compile_with_jit():
    from lance_cuvs_jit.compiler import KernelSpec, compile_kernel

    return compile_kernel(KernelSpec("narrow", "narrow_rows"), (8, 0)).cubin


def compile_with_cupy():
    # CuPy's public ways to compile all ask for a GPU first.
    from cupy._core.core import assemble_cupy_compiler_options
    from cupy.cuda.compiler import _NVRTCProgram

    source = """
        #include <cupy/carray.cuh>
        #include <cuda_fp16.h>
        __global__ void narrow(float* wide, __half* narrow) { *narrow = __float2half(*wide); }
    """
    options = (*assemble_cupy_compiler_options(()), "-arch=sm_80")
    return _NVRTCProgram(source, method="cubin").compile(options)[0]


if __name__ == "__main__":
    for flavour in sys.argv[1:]:
        cubin = {"jit": compile_with_jit, "prebuilt": compile_with_cupy}[flavour]()
        assert cubin.startswith(b"\x7fELF")
