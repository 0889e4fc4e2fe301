"""Arrays that are freed one by one, and that lie on the host once the GPU's share is used up."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike

from lance_cuvs.backends.cuda.driver import checked
from lance_cuvs.backends.cuda.launching import DeviceArray
from lance_cuvs.backends.cuda.workspace import Workspace

_NEED_LESS = "A graph does not fit on the GPU; raise memory_limit, or use more partitions."


class Allocator:
    """Kernels reach pinned host memory as they do the GPU's, only far more slowly."""

    def __init__(self, workspace: Workspace, most_bytes: int) -> None:
        """The `large` arrays take at most `most_bytes` of the GPU."""
        self._workspace, self._room = workspace, most_bytes
        self._held: dict[int, tuple[Callable[[], object], int]] = {}
        workspace.on_close(self._free_all)

    def small(self, size: int, dtype: DTypeLike) -> DeviceArray:
        return self._allocated(size, np.dtype(dtype), on_host=False, charge=0)

    def large(self, size: int, dtype: DTypeLike) -> DeviceArray:
        nbytes = size * np.dtype(dtype).itemsize
        on_host = nbytes > self._room
        return self._allocated(size, np.dtype(dtype), on_host, charge=0 if on_host else nbytes)

    def free(self, *arrays: DeviceArray) -> None:
        self._workspace.wait()
        for array in arrays:
            release, charge = self._held.pop(array.pointer)
            release()
            self._room += charge

    def _allocated(self, size: int, dtype: np.dtype, on_host: bool, charge: int) -> DeviceArray:
        nbytes = max(size * dtype.itemsize, 1)
        if on_host:
            found = driver.cuMemHostAlloc(nbytes, driver.CU_MEMHOSTALLOC_DEVICEMAP)
            doing = f"pinning {nbytes:,} bytes of host memory"
            pointer = int(checked(found, doing, if_no_memory=_NEED_LESS))
        else:
            pointer = int(checked(driver.cuMemAlloc(nbytes), f"allocating {nbytes:,} bytes"))
        release = driver.cuMemFreeHost if on_host else driver.cuMemFree
        self._held[pointer], self._room = (partial(release, pointer), charge), self._room - charge
        return DeviceArray(pointer, dtype, size)

    def _free_all(self) -> None:
        for release, _ in self._held.values():
            release()
