"""The installed compiler, identified without importing numba, which takes seconds."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from importlib import metadata

from cuda import pathfinder
from cuda.bindings import nvjitlink

from lance_cuvs.runtime.errors import BackendUnavailableError

_REMEDY = (
    "reinstall the lance-cuvs-jit conda package, or with pip install 'numba-cuda[cu13]' "
    "(for a CUDA 12 driver, 'numba-cuda[cu12]')."
)


@dataclass(frozen=True)
class Toolchain:
    packages: tuple[str, ...]
    """The versions of numba-cuda, numba and llvmlite."""
    cuda: tuple[int, int]
    """The version of nvJitLink, which makes the machine code."""
    nvvm_bytes: int
    """The size of NVVM, which stands in for its version: every release reports the same one."""


@functools.cache
def toolchain() -> Toolchain:
    try:
        packages = tuple(map(metadata.version, ("numba-cuda", "numba", "llvmlite")))
    except metadata.PackageNotFoundError as error:
        message = f"{error.name} is not installed; {_REMEDY}"
        raise BackendUnavailableError("import_failed", message) from error
    nvvm = _library("nvvm")
    linker = _library("nvJitLink")
    try:
        cuda = nvjitlink.version()
    except Exception as error:  # the bindings do not export their FunctionNotFoundError
        message = f"{linker} does not give its version ({error}), as before CUDA 12.3; {_REMEDY}"
        raise BackendUnavailableError("no_compiler", message) from error
    return Toolchain(packages, cuda, os.path.getsize(nvvm) if nvvm else 0)


def _library(name: str) -> str | None:
    try:
        return pathfinder.load_nvidia_dynamic_lib(name).abs_path
    except (OSError, RuntimeError) as error:
        message = f"The CUDA compiler library lib{name} does not load; {_REMEDY}"
        raise BackendUnavailableError("no_compiler", message) from error
