"""One thread for all of a job's CuPy array code.

CuPy gives each thread that multiplies matrices a cuBLAS handle of its own, which takes some 64 MiB
of the GPU. Several threads would only queue for the GIL anyway.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import cupy

from lance_cuvs.backends.cuda.workspace import using
from lance_cuvs.runtime.device import Device
from lance_cuvs.runtime.lanes import Lanes

Result = TypeVar("Result")


class ArrayThread:
    def __init__(self, lane: Lanes[Any]) -> None:
        self._lane = lane

    def run(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the thread, and return its result once the GPU has finished too."""

        def task(stream: Any) -> Result:
            result = work()
            stream.synchronize()
            return result

        return self._lane.submit(task).result()


@contextmanager
def open_array_thread(device: Device) -> Iterator[ArrayThread]:
    with Lanes(1, partial(_stream_and_pool, device)) as lane:
        yield ArrayThread(lane)


@contextmanager
def _stream_and_pool(device: Device) -> Iterator[Any]:
    with using(device):
        pool = cupy.cuda.MemoryPool()  # the default one is the caller's, and keeps memory
        try:
            with (
                cupy.cuda.Stream(non_blocking=True) as stream,
                cupy.cuda.using_allocator(pool.malloc),
            ):
                yield stream
        finally:
            pool.free_all_blocks()
