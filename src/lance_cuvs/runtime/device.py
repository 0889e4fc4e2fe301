"""Descriptions of where work can run, and of vectors that are already on a GPU."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from lance_cuvs.runtime.control_groups import cpu_quota


@dataclass(frozen=True)
class Device:
    """A GPU, or the CPU."""

    id: str
    """A GPU's UUID, or `"cpu"`. It is stable across processes and restarts."""
    index: int | None
    """The CUDA ordinal, within `CUDA_VISIBLE_DEVICES`."""
    name: str
    compute_capability: tuple[int, int] | None = None
    driver: str | None = None
    """The newest CUDA version that the driver supports."""
    memory: int | None = None
    flavours: tuple[str, ...] = ()
    """The installed backends that can use this device."""
    unified_memory: bool = False
    """Whether the GPU's memory is the host's own, as on a DGX Spark."""


CPU = Device(id="cpu", index=None, name="CPU")


_cpu_quota = cache(cpu_quota)


def usable_cores() -> int:
    """Count our cores, within a container's quota: more threads would only be throttled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, _cpu_quota()))


@dataclass(frozen=True)
class DeviceRows:
    """A borrowed `(count, dimension)` matrix in a GPU's memory. Strides are in bytes."""

    pointer: int
    count: int
    dimension: int
    dtype: np.dtype[Any]
    row_stride: int
    column_stride: int

    @classmethod
    def packed(cls, pointer: int, count: int, dimension: int, dtype: np.dtype[Any]) -> DeviceRows:
        return cls(pointer, count, dimension, dtype, dimension * dtype.itemsize, dtype.itemsize)

    def slice(self, start: int, stop: int) -> DeviceRows:
        return replace(self, pointer=self.pointer + start * self.row_stride, count=stop - start)
