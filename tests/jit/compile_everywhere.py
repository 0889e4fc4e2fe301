"""Read architectures such as "90", one a line. Compile the kernels for each, and answer in JSON.

A program of its own, because importing and adapting numba changes a process.
"""

import json
import os
import sys

from lance_cuvs.model.quantizers import CODINGS
from lance_cuvs_jit.compiler import ARCHITECTURES, compile_kernel, graph_specs, kernel_specs
from lance_cuvs_jit.kernels import ptx  # noqa: F401 (it has to adapt NumPy before numba loads)
from lance_cuvs_jit.tiling import families_for, nearest_tiling

EM_CUDA = 190
FOR_EVERY_KERNEL = (
    ARCHITECTURES if os.environ.get("LANCE_CUVS_EVERY_CASE") == "1" else [(7, 5), (9, 0), (12, 0)]
)
"""The oldest, the newest and one between. Only `nearest` has more sources than they cover."""


def lower_each_kernel_once():
    """Python to NVVM IR takes most of the time, and is the same for any architecture."""
    from numba.cuda import compiler

    lower, lowered = compiler._compile_pyfunc_with_fixup, {}

    def once(function, signature, **options):
        key = function.__code__, repr([cell.cell_contents for cell in function.__closure__ or ()])
        if key not in lowered:
            lowered[key] = lower(function, signature, **options)
        return lowered[key]

    compiler._compile_pyfunc_with_fixup = once


def architecture_of(cubin):
    """From the ELF header's flags, which have two layouts."""
    assert cubin[:4] == b"\x7fELF" and cubin[18] == EM_CUDA
    return cubin[49] if cubin[8] >= 8 else cubin[48]


def compile_for(capability):
    family = families_for(capability)[0]
    tilings = {nearest_tiling(family, width) for width in (1, 4096)}
    specs = {spec for each in tilings for kind in CODINGS for spec in kernel_specs(each, kind)}
    specs |= {*graph_specs(family)}
    specs = {each for each in specs if each.name == "nearest" or capability in FOR_EVERY_KERNEL}
    cubins = {spec: compile_kernel(spec, capability).cubin for spec in specs}
    assert all(f".text.{spec.name}".encode() in cubin for spec, cubin in cubins.items())
    return {
        "architectures": sorted({architecture_of(cubin) for cubin in cubins.values()}),
        "kernels": sorted({spec.name for spec in specs}),
        "shared_bytes": max(each.tiling.shared_bytes for each in specs if each.tiling),
    }


if __name__ == "__main__":
    lower_each_kernel_once()
    for line in sys.stdin:
        print(json.dumps(compile_for(divmod(int(line), 10))), flush=True)
