"""One thread's use of one GPU: a context, a stream, and memory that is freed together."""

from __future__ import annotations

import math
import mmap
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike, NDArray

from lance_cuvs.backends.cuda.driver import checked
from lance_cuvs.numerics.arrays import mapped
from lance_cuvs.runtime.device import Device
from lance_cuvs.runtime.errors import log
from lance_cuvs.runtime.wording import format_bytes

_CANNOT_PIN = (
    driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,
    driver.CUresult.CUDA_ERROR_INVALID_VALUE,
    driver.CUresult.CUDA_ERROR_NOT_PERMITTED,
    driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,
    driver.CUresult.CUDA_ERROR_OPERATING_SYSTEM,
)


@contextmanager
def using(device: Device) -> Iterator[int]:
    """Make the device's primary context current, and yield that context's unique id.

    The context is retained and never released: making it again would cost every call a third
    of a second. Whatever context the caller had is current again afterwards.
    """
    doing = f"starting GPU {device.index}"
    handle = checked(driver.cuDeviceGet(device.index), doing)
    context = checked(driver.cuDevicePrimaryCtxRetain(handle), doing)
    checked(driver.cuCtxPushCurrent(context), doing)
    try:
        yield int(checked(driver.cuCtxGetId(context), doing))
    finally:
        driver.cuCtxPopCurrent()


def free_memory(device: Device) -> int:
    with using(device):
        return int(checked(driver.cuMemGetInfo(), "reading free memory")[0])


@contextmanager
def open_workspace(device: Device) -> Iterator[Workspace]:
    # Clean-up ignores CUDA's answers: after a failure they would only hide its cause.
    with using(device), ExitStack() as cleanup:
        workspace = Workspace(cleanup)
        try:
            yield workspace
        finally:
            driver.cuStreamSynchronize(workspace.stream)  # no copy may outlive its memory


class Workspace:
    """A stream, and memory that is freed with it. Queued work is complete after `wait`."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._pinned: list[NDArray[np.uint8]] = []
        cleanup.callback(self._pinned.clear)
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.stream = checked(driver.cuStreamCreate(flags), "creating a stream")
        cleanup.callback(driver.cuStreamDestroy, self.stream)
        events = driver.CUevent_flags
        flags = events.CU_EVENT_BLOCKING_SYNC | events.CU_EVENT_DISABLE_TIMING
        self._event = checked(driver.cuEventCreate(flags), "creating an event")
        cleanup.callback(driver.cuEventDestroy, self._event)

    def on_close(self, release: Callable[..., object], *arguments: Any) -> None:
        """Have `release` called on closing, while the idle stream and the context still exist."""
        self._cleanup.callback(release, *arguments)

    def allocate(self, size: int) -> int:
        pointer = checked(driver.cuMemAlloc(max(size, 1)), f"allocating {size:,} bytes")
        self._cleanup.callback(driver.cuMemFree, pointer)
        return int(pointer)

    def pinned(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Pin memory that Python owns, so that a view which outlives the workspace stays valid.

        Where the system pins no more, as WSL 2 can past half a GiB, the memory stays pageable.
        CUDA then stages each copy, which is slower and gives the same bytes.
        """
        size = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
        whole = mapped((size,), np.uint8)
        whole[:: mmap.PAGESIZE] = 0  # faulted here in parallel, not under the driver's lock
        self._pinned.append(whole)
        (status,) = driver.cuMemHostRegister(whole.ctypes.data, size, 0)
        if status in _CANNOT_PIN:
            log.info(
                "Could not pin %s (%s), so copies are slower.", format_bytes(size), status.name
            )
        else:
            checked((status,), "pinning host memory")
            self._cleanup.callback(lambda: driver.cuMemHostUnregister(whole.ctypes.data))
        return np.ndarray(shape, dtype, whole)

    def to_device(self, values: NDArray[Any], dtype: DTypeLike) -> int:
        """Copy an array into new GPU memory, and return its address."""
        packed = np.asarray(values, dtype)
        pointer = self.allocate(packed.nbytes)
        self.upload(pointer, packed)
        return pointer

    def upload(self, pointer: int, values: NDArray[Any]) -> None:
        """Upload any array in C order, and wait, as CUDA reads it until the copy ends."""
        packed = np.ascontiguousarray(values)
        self._copy_in(pointer, packed)
        self.wait()

    def queue_upload(self, pointer: int, values: NDArray[Any]) -> None:
        """Queue an upload from this workspace's pinned memory. Leave it unchanged until `wait`."""
        self._require_pinned(values)
        self._copy_in(pointer, values)

    def queue_download(self, values: NDArray[Any], pointer: int) -> None:
        self._require_pinned(values)
        self._copy_out(values, pointer)

    def fetch(self, pointer: int, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Download into a new array, and wait."""
        values = np.empty(shape, dtype)
        self.download(values, pointer)
        return values

    def download(self, values: NDArray[Any], pointer: int) -> None:
        """Download into a contiguous array, and wait."""
        assert values.flags.c_contiguous
        self._copy_out(values, pointer)
        self.wait()

    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy between two places that kernels can reach."""
        checked(driver.cuMemcpyAsync(target, source, size, self.stream), "copying")

    def fill(self, pointer: int, size: int, byte: int = 0) -> None:
        checked(driver.cuMemsetD8Async(pointer, byte, size, self.stream), "clearing memory")

    def wait(self) -> None:
        checked(driver.cuStreamSynchronize(self.stream), "running kernels")

    def sleep_until_done(self) -> None:
        """Wait for the stream asleep, leaving the core to other lanes; `wait` spins."""
        checked(driver.cuEventRecord(self._event, self.stream), "running kernels")
        checked(driver.cuEventSynchronize(self._event), "running kernels")

    def _require_pinned(self, values: NDArray[Any]) -> None:
        """Refuse all but pinned memory: any other could be freed before a queued copy runs."""
        start = values.ctypes.data
        is_pinned = any(
            0 <= start - each.ctypes.data <= each.size - values.nbytes for each in self._pinned
        )
        if not (is_pinned and values.flags.c_contiguous):
            raise ValueError("a queued copy takes a contiguous part of the pinned memory")

    def _copy_in(self, pointer: int, values: NDArray[Any]) -> None:
        queued = driver.cuMemcpyHtoDAsync(pointer, values.ctypes.data, values.nbytes, self.stream)
        checked(queued, "uploading")

    def _copy_out(self, values: NDArray[Any], pointer: int) -> None:
        queued = driver.cuMemcpyDtoHAsync(values.ctypes.data, pointer, values.nbytes, self.stream)
        checked(queued, "downloading")


class Turns:
    """An order for work that several streams queue: each turn's runs after the last turn's."""

    def __init__(self, workspace: Workspace) -> None:
        flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._event = checked(driver.cuEventCreate(flags), "creating an event")
        self._lock = threading.Lock()
        workspace.on_close(driver.cuEventDestroy, self._event)

    @contextmanager
    def taken(self, lane: Workspace) -> Iterator[None]:
        with self._lock:
            checked(driver.cuStreamWaitEvent(lane.stream, self._event, 0), "ordering kernels")
            yield
            checked(driver.cuEventRecord(self._event, lane.stream), "ordering kernels")
