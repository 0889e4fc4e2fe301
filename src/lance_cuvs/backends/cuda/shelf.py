"""A column kept in a GPU's memory, which any thread can fill and read."""

from __future__ import annotations

import queue
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.cuda.workspace import Workspace, open_workspace, using
from lance_cuvs.lance_io.source import VectorColumn
from lance_cuvs.lance_io.source.slots import (
    Slots,
    Take,
    are_consecutive,
    by_block,
    shifted,
    take_rows,
)
from lance_cuvs.numerics.arrays import slices
from lance_cuvs.runtime.device import Device

_STAGES, _STAGE_BYTES = 8, 8 << 20
HOST_BYTES = _STAGES * _STAGE_BYTES


class DeviceShelf:
    """A `Shelf` whose vectors come and go through a few pinned buffers."""

    def __init__(
        self, stack: ExitStack, device: Device, column: VectorColumn, capacity: int
    ) -> None:
        """Allocate the shelf, which lasts until `stack` closes."""
        self.capacity, self.host_bytes = capacity, HOST_BYTES
        self.device_bytes = capacity * column.vector_bytes
        self._device, self._row_bytes = device, column.vector_bytes
        self._pointer = stack.enter_context(open_workspace(device)).allocate(self.device_bytes)
        self._stage_rows = max(_STAGE_BYTES // column.vector_bytes, 1)
        self._stages: queue.SimpleQueue[tuple[Workspace, NDArray[Any]]] = queue.SimpleQueue()
        for _ in range(_STAGES):
            lane = stack.enter_context(open_workspace(device))
            self._stages.put(
                (lane, lane.pinned((self._stage_rows, column.dimension), column.dtype))
            )

    def put(self, first: int, slots: Slots, take: Take) -> None:
        with self._stage() as (lane, buffer):
            for part in slices(len(slots), self._stage_rows):
                rows = buffer[: len(slots[part])]
                take(slots[part], rows)
                lane.upload(self._address(first + part.start), rows)

    def take(self, slots: Slots, out: NDArray[Any]) -> None:
        first, last = int(slots[0]), int(slots[-1])
        with self._stage() as (lane, buffer):
            if are_consecutive(slots):
                return lane.download(out, self._address(first))
            starts = np.arange(0, last - first + 1 + self._stage_rows, self._stage_rows)
            for block, place, own in by_block(shifted(slots, -first), starts):
                lane.download(buffer[: own[-1] + 1], self._address(first + int(starts[block])))
                take_rows(buffer, own, out[place])

    def _address(self, slot: int) -> int:
        return self._pointer + slot * self._row_bytes

    @contextmanager
    def _stage(self) -> Iterator[tuple[Workspace, NDArray[Any]]]:
        stage = self._stages.get()
        try:
            with using(self._device):
                yield stage
        finally:
            self._stages.put(stage)
