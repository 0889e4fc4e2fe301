"""The on-disk cache of the flavour that compiles its kernels."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from lance_cuvs.backends.contract import CacheInfo, KernelCache
from lance_cuvs.backends.flavours import flavour
from lance_cuvs.model.quantizers import CODINGS, QUANTIZERS, parse_index_type
from lance_cuvs.runtime.arguments import MAX_DIMENSION, whole_number
from lance_cuvs.runtime.errors import InvalidArgumentError

_ARCHITECTURE = re.compile(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", re.IGNORECASE)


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
    widths = [1, MAX_DIMENSION] if dimensions is None else _listed("dimensions", dimensions)
    widths = [whole_number("dimensions", each, most=MAX_DIMENSION) for each in widths]
    types = QUANTIZERS if index_types is None else _listed("index_types", index_types)
    types = [*map(parse_index_type, types)]
    codings = [each for each in CODINGS if each.partition(":")[0] in types]
    if architectures is None:
        capabilities = [device.compute_capability for device in flavour("jit").devices()]
    else:
        capabilities = [_capability(each) for each in _listed("architectures", architectures)]
    for capability in sorted(set(filter(None, capabilities))):
        _cache().warm(capability, widths, codings)
    return cache_info()


def cache_info() -> CacheInfo:
    return _cache().info()


def clear_cache() -> None:
    """Delete the compiled kernels, and nothing else in their folder."""
    _cache().clear()


def _cache() -> KernelCache:
    cache = flavour("jit").kernel_cache
    assert cache is not None
    return cache


def _listed(name: str, values: object) -> list[Any]:
    listed = (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )
    if not listed:
        raise InvalidArgumentError(f"{name} is empty; leave it out for the default.")
    return listed


def _capability(architecture: object) -> tuple[int, int]:
    if found := _ARCHITECTURE.fullmatch(str(architecture).strip()):
        return int(found[1]), int(found[2])
    raise InvalidArgumentError(
        f'{architecture!r} is not a GPU architecture; spell it as "sm_90" or "9.0".'
    )
