"""How much memory a job may use."""

from __future__ import annotations

import bisect
import math
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from lance_cuvs.backends.contract import Memory
from lance_cuvs.lance_io.source.resident import Shelf
from lance_cuvs.runtime import control_groups
from lance_cuvs.runtime.device import Device
from lance_cuvs.runtime.errors import InvalidArgumentError, MemoryLimitError
from lance_cuvs.runtime.wording import format_bytes

DEFAULTS = Memory(host=4 << 30, device=8 << 30)
_NONE = Memory()
_SHARE_OF_FREE = 0.85
_MOST_GPU_ROUNDING = 64 << 20
"""The most GPU memory kept back from a limit, as the driver rounds allocations up to 2 MiB."""
_MOST_LEFT_BEHIND = 128 << 20
"""The most host memory reserved in a limit, as allocators keep some of what threads have freed."""
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgt])(i?b?)|b?)\s*", re.IGNORECASE)

Size = int | float | str | None
Plan = TypeVar("Plan", bound=Any)


def parse_size(name: str, size: object) -> int | None:
    """Return a size in bytes, from a number or text: `2GiB`, `2G` (the same) or `2 GB` (2e9)."""
    if size is None:
        return None
    count = 0.0
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        number, prefix, suffix = (part.lower() for part in found.groups(""))
        power = "kmgt".index(prefix) + 1 if prefix else 0
        count = float(number) * (1000 if suffix == "b" else 1024) ** power
    elif isinstance(size, Real) and not isinstance(size, bool):
        count = float(size) if size < sys.float_info.max else math.inf
    if not 1 <= count < math.inf:
        raise InvalidArgumentError(
            f'{name}={size!r} is not a size; pass bytes, or text such as "2GiB" or "1.5 GB".'
        )
    return int(count)


@dataclass(frozen=True)
class Limits:
    """The caller's memory limits in bytes. Each is None if the caller set none."""

    host: int | None = None
    device: int | None = None
    taken: Memory = _NONE
    """What a resident column already has of them."""

    @classmethod
    def parse(cls, memory_limit: Size, host_memory_limit: Size) -> Limits:
        host = parse_size("host_memory_limit", host_memory_limit)
        return cls(host, parse_size("memory_limit", memory_limit))

    def beside(self, shelf: Shelf | None) -> Limits:
        return replace(self, taken=Memory(shelf.host_bytes, shelf.device_bytes)) if shelf else self

    def budget(
        self, device: Device, *, model: Memory = _NONE, sharing: int = 1, may_grow: bool = False
    ) -> Budget:
        """Return the budget for one of `sharing` devices, which divide the host's memory.

        An unset limit is the default plus what the `model` takes, or with `may_grow` unbounded.
        Free memory always bounds the budget.
        """

        def wanted(limit: int | None, default: int, taken: int) -> float:
            return (limit or (math.inf if may_grow else default)) - taken

        default = Memory(DEFAULTS.host + sharing * model.host, DEFAULTS.device + model.device)
        planned = self.device and self.device - min(self.device // 16, _MOST_GPU_ROUNDING)
        host, on_device = _within_free_memory(
            device,
            wanted(self.host, default.host, self.taken.host),
            wanted(planned, default.device, self.taken.device),
        )
        reserved = min(host // 4, _MOST_LEFT_BEHIND) if self.host else 0
        return Budget(Memory(host // sharing, on_device), reserved // sharing)


@dataclass(frozen=True)
class Budget:
    allowed: Memory
    reserved: int = 0
    """The host bytes that plans shrink to leave free, although no job is refused for them."""

    @property
    def unreserved(self) -> int:
        return self.allowed.host - self.reserved

    def with_host(self, host: int) -> Budget:
        return replace(self, allowed=replace(self.allowed, host=host))

    def covers(self, need: Memory) -> bool:
        return need.host <= self.unreserved and need.device <= self.allowed.device

    def fit(
        self, plan: Plan, need: Callable[[Plan], Memory], field: str, sizes: Sequence[int]
    ) -> Plan:
        """Return the plan with `field` set to the first of the falling `sizes` that fits.

        If none does, it gets the last. `need` is the memory formula of the plan's stage.
        """

        def sized(size: int) -> Plan:
            return replace(plan, **{field: size})

        def fits(size: int) -> bool:
            return self.covers(need(sized(size)))

        return sized(sizes[bisect.bisect_left(sizes, x=True, hi=len(sizes) - 1, key=fits)])

    def require(self, doing: str, need: Memory, *, remedy: str = "use fewer partitions") -> None:
        """Raise unless `need` is allowed. `remedy` says how the job itself could need less."""
        for setting, where, needed, allowed in (
            ("memory_limit", "GPU", need.device, self.allowed.device),
            ("host_memory_limit", "host", need.host, self.allowed.host),
        ):
            if needed > allowed:
                raise MemoryLimitError(
                    f"{doing} needs at least {format_bytes(needed)} of {where} memory, but "
                    f"{setting} and what is free allow {format_bytes(allowed)}; raise {setting}, "
                    f"free some memory, or {remedy}."
                )


def _within_free_memory(device: Device, host: float, on_device: float) -> tuple[int, int]:
    """Return how much of the bytes wanted on the host, and on the device, can be had."""
    free = _SHARE_OF_FREE * free_host_memory()
    if device.index is None:
        return int(min(host, free)), int(min(on_device, 0))
    if device.unified_memory:
        # Both draw on one pool, and CUDA's own figure for it counts the page cache as used.
        host = min(host, max(free / 2, free - on_device))
        return int(host), int(min(on_device, free - host))
    from lance_cuvs.backends.cuda.workspace import free_memory

    return int(min(host, free)), int(min(on_device, _SHARE_OF_FREE * free_memory(device)))


def free_host_memory(root: Path = Path("/")) -> float:
    """Return the bytes that Linux could give this process, within its control groups' limits."""
    available = _kibibytes(root / "proc/meminfo", "MemAvailable")
    ours = _kibibytes(root / "proc/self/status", "RssAnon") or 0
    allowed = control_groups.free_memory(ours, root)
    return min(2 * DEFAULTS.host if available is None else available, allowed)


def _kibibytes(path: Path, name: str) -> int | None:
    with suppress(OSError):
        if found := re.search(rf"^{name}:\s*(\d+) kB", path.read_text(), re.MULTILINE):
            return int(found[1]) << 10
    return None
