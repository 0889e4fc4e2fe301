"""Compilation of kernels to machine code for one architecture. Needs no GPU and no driver."""

from __future__ import annotations

import os
import pickle
import re
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from subprocess import PIPE

from lance_cuvs.backends.cuda.graph_sizes import KERNEL_THREADS
from lance_cuvs.backends.cuda.launching import Parameters
from lance_cuvs.runtime import settings
from lance_cuvs.runtime.device import usable_cores
from lance_cuvs.runtime.errors import BackendUnavailableError
from lance_cuvs_jit import sources
from lance_cuvs_jit.tiling import (
    BLOCK_THREADS,
    CODE_THREADS,
    DESCENT_THREADS,
    GraphTiling,
    NearestTiling,
    families_for,
    nearest_tiling,
)
from lance_cuvs_jit.toolchain import toolchain

Capability = tuple[int, int]

ARCHITECTURES: tuple[Capability, ...] = ((7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0))
_MAX_WORKERS = 6


@dataclass(frozen=True)
class KernelSpec:
    module: str
    name: str
    threads: int = BLOCK_THREADS
    tiling: NearestTiling | GraphTiling | None = None


@dataclass(frozen=True)
class Binary:
    parameters: Parameters
    cubin: bytes


def tiling_for(capability: Capability, dimension: int) -> NearestTiling:
    family = settings.choice("LANCE_CUVS_JIT_KERNEL", families_for(capability))
    return nearest_tiling(family, dimension)


_PQ_KERNELS = [
    KernelSpec("codes", "find_codes", CODE_THREADS),
    KernelSpec("codes", "tabulate_codes"),
    KernelSpec("sample", "square_quantized"),
]
_CODING_KERNELS = {
    "IVF_PQ": _PQ_KERNELS,
    "IVF_PQ:search": [
        KernelSpec("descent", "descend", DESCENT_THREADS),
        *_PQ_KERNELS,
        KernelSpec("sample", "cost_pairs"),
    ],
    "IVF_RQ": [KernelSpec("rabit", "code_rabit", 32)],
    "IVF_SQ": [KernelSpec("components", "code_scalar")],
    "IVF_FLAT": [KernelSpec("components", "code_flat")],
    "none": [],
}


def kernel_specs(tiling: NearestTiling, coding: str) -> list[KernelSpec]:
    """List a job's kernels, slowest to compile first. Sizes and float types are run-time values."""
    return [
        KernelSpec("nearest", "nearest", tiling.threads, tiling),
        *_CODING_KERNELS[coding],
        KernelSpec("rescan", "rescan"),
        KernelSpec("settle", "settle"),
        KernelSpec("settle", "find_close"),
        KernelSpec("means", "count_members"),
        KernelSpec("means", "find_means"),
        KernelSpec("means", "order_members"),
        KernelSpec("means", "place_centroids"),
        KernelSpec("means", "rank_members", 32),
        KernelSpec("narrow", "narrow_centroids"),
        KernelSpec("narrow", "narrow_rows"),
        KernelSpec("narrow", "screen_rows"),
        KernelSpec("sample", "gather_quantized"),
    ]


def graph_specs(family: str) -> list[KernelSpec]:
    """List the kernels that build a graph, slowest to compile first."""
    tilings = {"top_k": GraphTiling.of_top_k(family), "pruning": GraphTiling.of_pruning(family)}
    modules = {
        "top_k": ["keep_nearest"],
        "pruning": ["prune"],
        "points": ["store_points", "average_points"],
        "lists": [
            "link_back",
            "rank_probes",
            "lay_tiles",
            "list_rows",
            "count_askers",
            "place_askers",
        ],
    }
    return [
        KernelSpec(f"graph.{module}", name, KERNEL_THREADS[name], tilings.get(module))
        for module, names in modules.items()
        for name in names
    ]


def search_specs(family: str) -> list[KernelSpec]:
    """List the kernels of an exact search, which also assign binary vectors."""
    names = ["rank_lists", "store_vectors", "fill_lists"]
    around = [KernelSpec("search", name, KERNEL_THREADS[name]) for name in names]
    return [graph_specs(family)[0], *around]


def compile_kernel(spec: KernelSpec, capability: Capability) -> Binary:
    from lance_cuvs_jit.kernels.ptx import to_ptx

    module = import_module(f"lance_cuvs_jit.kernels.{spec.module}")
    kernel = getattr(module, spec.name) if spec.tiling is None else module.specialised(spec.tiling)
    suffix = "a" if spec.tiling and spec.tiling.family == "hopper" else ""
    bounds = (
        (spec.threads, spec.tiling.blocks) if isinstance(spec.tiling, GraphTiling) else spec.threads
    )
    ptx, parameters = to_ptx(kernel, (*capability, suffix), bounds)
    # numba's mangled name differs from run to run; a profiler should show ours.
    (mangled,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
    architecture = f"sm_{capability[0]}{capability[1]}{suffix}"
    return Binary(parameters, assemble(ptx.replace(mangled, spec.name), architecture))


def assemble(ptx: str, architecture: str) -> bytes:
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, [f"-arch={architecture}"])
    try:
        text = ptx.encode() + b"\0"
        try:
            nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel.ptx")
            nvjitlink.complete(linker)
        except nvjitlink.nvJitLinkError as error:
            log = bytearray(nvjitlink.get_error_log_size(linker))
            nvjitlink.get_error_log(linker, log)
            raise RuntimeError(log.decode(errors="replace").strip("\0\n")) from error
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin)
    finally:
        nvjitlink.destroy(linker)


def compile_all(specs: list[KernelSpec], capability: Capability) -> dict[KernelSpec, Binary]:
    """Compile kernels in child processes.

    numba compiles one kernel at a time, and importing and adapting it would change the caller's
    process.
    """
    workers, environment = min(len(specs), usable_cores(), _MAX_WORKERS), _child_environment()
    with ExitStack() as stack:
        children = []
        for worker in range(workers):
            job = pickle.dumps((specs[worker::workers], capability)).hex()
            command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", job]
            child = subprocess.Popen(command, stdout=PIPE, stderr=PIPE, env=environment)
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        binaries: dict[KernelSpec, Binary] = {}
        for worker, child in enumerate(children):
            output, complaint = child.communicate()
            if child.returncode:
                raise compile_failure(complaint.decode(errors="replace"), capability)
            made_from, compiled = pickle.loads(output)
            if made_from != (sources.IMPORTED, toolchain().packages):
                raise BackendUnavailableError(
                    "compile_failed",
                    "lance-cuvs or its compiler was changed on disk after this process loaded it, "
                    "so new kernels would not fit their launches; start a new process.",
                )
            binaries.update(zip(specs[worker::workers], compiled, strict=True))
    return binaries


def serve() -> None:
    """The child's side of `compile_all`."""
    specs, capability = pickle.loads(bytes.fromhex(sys.argv[1]))
    with redirect_stdout(sys.stderr):
        binaries = [compile_kernel(spec, capability) for spec in specs]
    made_from = sources.digest_of(sources.PACKAGES), toolchain().packages
    sys.stdout.buffer.write(pickle.dumps((made_from, binaries)))


def compile_failure(complaint: str, capability: Capability) -> BackendUnavailableError:
    """Return the error for a failed compilation, from the child's standard error, `complaint`."""
    cause = " ".join(complaint.strip().splitlines()[-3:])
    remedy = "check that the CUDA compiler supports this GPU, or use lance-cuvs-full"
    if "Unsupported .version" in complaint:
        major, minor = toolchain().cuda
        remedy = (
            f"NVVM is newer than nvJitLink {major}.{minor}, as PyTorch's wheels can leave them. "
            "Install nvidia-cuda-nvcc-cu12 and nvidia-nvjitlink-cu12 at one version, or for CUDA "
            "13 nvidia-nvvm and nvidia-nvjitlink"
        )
    return BackendUnavailableError(
        "compile_failed",
        f"The kernels did not compile for sm_{capability[0]}{capability[1]} ({cause}); {remedy}.",
    )


def _child_environment() -> dict[str, str]:
    # The caller's NUMBA_ settings, such as the simulator or debug code, are not in the cache key.
    environment = {name: text for name, text in os.environ.items() if not name.startswith("NUMBA_")}
    # A file of the user's, such as numbers.py, must not stand in for a module that numba imports.
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "."
    of_the_user = {Path.cwd().resolve(), Path(script).resolve().parent}
    of_the_user -= {package.parent.resolve() for package in sources.PACKAGES}
    paths = [str(each) for each in sys.path if Path(each).resolve() not in of_the_user]
    return environment | {"PYTHONPATH": os.pathsep.join(paths)}
