"""What this machine has: its GPUs, its flavours, and the cache of compiled kernels."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import metadata
from typing import Any

from lance_cuvs.backends.contract import CacheInfo, KernelCache
from lance_cuvs.backends.flavours import PACKAGES, flavour, one_error, survey
from lance_cuvs.backends.request import Request
from lance_cuvs.model.index_types import INDEX_TYPES, has_graph, parse_index_type, plain_type
from lance_cuvs.model.quantizers import CODINGS
from lance_cuvs.runtime.arguments import MAX_DIMENSION, one_or_several, whole_number
from lance_cuvs.runtime.device import Device
from lance_cuvs.runtime.errors import BackendUnavailableError, InvalidArgumentError

_ARCHITECTURE = re.compile(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", re.IGNORECASE)


_DISTRIBUTIONS = (
    "lance-cuvs-core", "lance-cuvs-jit", "lance-cuvs-full", "pylance", "pyarrow",
    "numpy", "numba-cuda", "cuvs", "cuvs-cu13", "cuvs-cu12", "ray",
)  # fmt: skip


class Devices(list[Device]):
    """A list of GPUs. When it is empty, `reason` and `explanation` say why."""

    reason: str | None = None
    explanation: str | None = None

    def __repr__(self) -> str:
        return super().__repr__() + (f"  # {self.explanation}" if self.explanation else "")


def devices() -> Devices:
    """List the GPUs that an installed flavour can use, within `CUDA_VISIBLE_DEVICES`."""
    found: dict[str, Device] = {}
    failures = {}
    for name, outcome in survey().items():
        if isinstance(outcome, BackendUnavailableError):
            failures[name] = outcome
            continue
        for device in outcome:
            flavours = found.get(device.id, device).flavours
            found[device.id] = replace(device, flavours=(*flavours, name))
    listed = Devices(sorted(found.values(), key=lambda device: device.index or 0))
    if not listed:
        failure = one_error(failures)
        listed.reason, listed.explanation = failure.reason, str(failure)
    return listed


def describe_machine() -> dict[str, Any]:
    """Say what can run here and why, in values that JSON can hold.

    The keys are `auto` (the backend that a large job would get), `flavours`, `devices`, `versions`
    and `cache`.
    """
    outcomes = survey()
    statuses = {name: f"Not installed; install {package}." for name, package in PACKAGES.items()}
    for name, outcome in outcomes.items():
        if name != "gpu":  # which stands for no flavour at all
            statuses[name] = "Ready." if isinstance(outcome, list) else str(outcome)
    backend, reason = _auto(outcomes)
    cache = None
    with suppress(BackendUnavailableError):
        cache = asdict(cache_info())
    return {
        "auto": {"backend": backend, "reason": reason},
        "flavours": {
            name: {"usable": isinstance(outcomes.get(name), list), "status": status}
            for name, status in statuses.items()
        },
        "devices": [asdict(device) for device in devices()],
        "versions": _versions(),
        "cache": cache,
    }


def warm_cache(
    dimensions: int | Iterable[int] | None = None,
    *,
    architectures: str | int | Iterable[str | int] | None = None,
    index_types: str | Iterable[str] | None = None,
) -> CacheInfo:
    """Compile the `jit` kernels ahead of a job.

    Args:
        dimensions: The vector widths to cover; by default all. A job's metric, float type and sizes
            do not change the kernels.
        architectures: Such as `"sm_90"` or `"8.6"`; these need no GPU and no driver. By default,
            those of this machine's GPUs.
        index_types: By default all.
    """
    dimensions = [1, MAX_DIMENSION] if dimensions is None else dimensions
    given = one_or_several("dimensions", dimensions, "width")
    widths = [whole_number("dimensions", each, most=MAX_DIMENSION) for each in given]
    index_types = INDEX_TYPES if index_types is None else index_types
    types = [*map(parse_index_type, one_or_several("index_types", index_types, "type"))]
    codings = [each for each in CODINGS if each.partition(":")[0] in map(plain_type, types)]
    graphs = any(map(has_graph, types))
    if architectures is None:
        capabilities = [device.compute_capability for device in flavour("jit").devices()]
    else:
        named = one_or_several("architectures", architectures, "architecture")
        capabilities = [*map(_capability, named)]
    for capability in sorted(set(filter(None, capabilities))):
        _cache().warm(capability, widths, codings, graphs=graphs)
    return cache_info()


def cache_info() -> CacheInfo:
    """Return the cache's `directory`, `kernels`, `bytes`, `max_bytes` and `architectures`."""
    return _cache().info()


def clear_cache() -> None:
    """Delete the compiled kernels, and nothing else in their folder."""
    _cache().clear()


def _cache() -> KernelCache:
    cache = flavour("jit").kernel_cache
    assert cache is not None
    return cache


def _capability(architecture: object) -> tuple[int, int]:
    if found := _ARCHITECTURE.fullmatch(str(architecture).strip()):
        return int(found[1]), int(found[2])
    raise InvalidArgumentError(
        f'{architecture!r} is not a GPU architecture; spell it as "sm_90" or "9.0".'
    )


def _auto(outcomes: dict[str, Any]) -> tuple[str | None, str]:
    """Return the backend that a large job would get, or None if it would fail; and why."""
    try:
        request = Request.parse("auto")
        setting = "" if request.backend == "auto" else f"LANCE_CUVS_BACKEND is {request.backend}"
        if request.backend == "cpu":
            return "cpu", f"{setting}."
        for name, found in outcomes.items():
            if isinstance(found, list) and request.backend in ("auto", "gpu", name):
                indices = ", ".join(str(device.index) for device in request.allowed(found))
                why = setting or "It is the fastest that works here; small jobs stay on the CPU"
                return name, f"{why}. It may use GPU {indices}."
        request.allowed([])
    except InvalidArgumentError as error:
        return None, str(error)
    if setting:
        return None, f"{setting}, which cannot run here; unset it, or see below."
    return "cpu", "No flavour can use a GPU here, for the reasons below."


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _DISTRIBUTIONS:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
