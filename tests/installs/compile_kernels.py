"""Compile kernels as each named flavour would. With no GPU, the main job stops short of this."""

import sys


def compile_with_jit():
    from lance_cuvs_jit.compiler import KernelSpec, compile_kernel

    return compile_kernel(KernelSpec("narrow", "narrow_rows"), (8, 0)).cubin


def compile_as_cupy_does():
    # CuPy asks for a GPU before it compiles, so find NVRTC and the headers the way it would.
    from cuda import pathfinder
    from cuda.bindings import nvrtc

    # Its package says which conda environment to search.
    from lance_cuvs_full.graph_kernels import KERNELS

    source = f"#include <cuda_fp16.h>\n{KERNELS.module.code}".encode()  # as CuPy's own kernels do
    options = [b"-arch=sm_75", f"-I{pathfinder.find_nvidia_header_directory('cudart')}".encode()]
    _, program = nvrtc.nvrtcCreateProgram(source, b"graph.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, (status, options)
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return cubin


if __name__ == "__main__":
    for flavour in sys.argv[1:]:
        cubin = {"jit": compile_with_jit, "prebuilt": compile_as_cupy_does}[flavour]()
        assert cubin.startswith(b"\x7fELF")
