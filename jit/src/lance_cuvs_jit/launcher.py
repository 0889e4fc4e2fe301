"""Kernels loaded into a CUDA context, and launched through the driver."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver

from lance_cuvs.backends.cuda.driver import checked
from lance_cuvs.backends.cuda.launching import REAL, Parameters, bound
from lance_cuvs.backends.cuda.points import Launcher
from lance_cuvs.backends.cuda.workspace import Workspace, using
from lance_cuvs.model.quantizers.base import Quantizer
from lance_cuvs.runtime.device import Device
from lance_cuvs_jit import cache
from lance_cuvs_jit.compiler import (
    Binary,
    Capability,
    KernelSpec,
    graph_specs,
    kernel_specs,
    search_specs,
    tiling_for,
)
from lance_cuvs_jit.tiling import NearestTiling


@dataclass(frozen=True)
class _Function:
    handle: Any
    threads: int
    parameters: Parameters
    c_types: tuple[type, ...]


@dataclass(frozen=True)
class Kernels:
    tiling: NearestTiling
    functions: dict[str, _Function]

    def launch(
        self, workspace: Workspace, name: str, blocks: int, /, shared: int = 0, **arguments: Any
    ) -> None:
        function = self.functions[name]
        grid, block = (blocks, 1, 1), (function.threads, 1, 1)
        packed = (bound(name, function.parameters, arguments), function.c_types)
        queued = driver.cuLaunchKernel(
            function.handle, *grid, *block, shared, workspace.stream, packed, 0
        )
        checked(queued, name)


def capability_of(device: Device) -> Capability:
    assert device.compute_capability is not None
    return device.compute_capability


_lock = threading.Lock()
# By context id, which is never reused: a context that is destroyed and made again loads afresh.
_loaded: dict[tuple[int, KernelSpec], _Function] = {}


def kernels_for(device: Device, quantizer: Quantizer) -> Kernels:
    tiling = tiling_for(capability_of(device), quantizer.dimension)
    return Kernels(tiling, _functions(device, kernel_specs(tiling, quantizer.coding)))


def graph_launcher(device: Device) -> Launcher:
    return _launcher(device, graph_specs)


def search_launcher(device: Device) -> Launcher:
    return _launcher(device, search_specs)


def _launcher(device: Device, specs_of: Callable[[str], list[KernelSpec]]) -> Launcher:
    tiling = tiling_for(capability_of(device), 1)
    specs = specs_of(tiling.family)
    shared = {spec.name: spec.tiling.shared_bytes if spec.tiling else 0 for spec in specs}
    kernels = Kernels(tiling, _functions(device, specs))

    def launch(workspace: Workspace, name: str, blocks: int, /, **arguments: Any) -> None:
        kernels.launch(workspace, name, blocks, shared[name], **arguments)

    return launch


def _functions(device: Device, specs: list[KernelSpec]) -> dict[str, _Function]:
    with _lock, using(device) as context:
        missing = [spec for spec in specs if (context, spec) not in _loaded]
        for spec, binary in cache.binaries(missing, capability_of(device)).items():
            _loaded[context, spec] = _load(spec, binary)
        return {spec.name: _loaded[context, spec] for spec in specs}


def _load(spec: KernelSpec, binary: Binary) -> _Function:
    doing = f"loading {spec.name}"
    module = checked(driver.cuModuleLoadData(binary.cubin), doing)
    handle = checked(driver.cuModuleGetFunction(module, spec.name.encode()), doing)
    if spec.tiling:
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(handle, limit, spec.tiling.shared_bytes), doing)
    kinds = binary.parameters.values()
    c_types = tuple(ctypes.c_double if kind == REAL else ctypes.c_int64 for kind in kinds)
    return _Function(handle, spec.threads, binary.parameters, c_types)
