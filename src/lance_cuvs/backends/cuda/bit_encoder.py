"""Assigning binary vectors on a GPU, by the graph's top-k kernel. Their codes are their bytes.

Bits and their sums are exact on the tensor cores, so no row needs a second look.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from lance_cuvs.backends.contract import Encoded, Memory
from lance_cuvs.backends.cuda.cost_bounds import NO_ROW, Narrowing
from lance_cuvs.backends.cuda.launching import DeviceArray
from lance_cuvs.backends.cuda.points import Launcher, Points, point_bytes
from lance_cuvs.backends.cuda.workspace import Workspace, open_workspace
from lance_cuvs.graph.steps import EMPTY
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.runtime.device import Device, DeviceRows
from lance_cuvs.runtime.errors import DeviceError

_POINTS_BYTES = 64 << 20
"""The most that a lane unpacks at once. A point is 16 times the size of its bytes."""


def _unpacked_rows(shape: ModelShape, batch_rows: int) -> int:
    return min(_POINTS_BYTES // point_bytes(shape.components), batch_rows)


def bit_encoding_memory(shape: ModelShape, batch_rows: int, lanes: int) -> Memory:
    point, batch = point_bytes(shape.components), batch_rows * (shape.row_bytes + 8)
    lane = batch + _unpacked_rows(shape, batch_rows) * point
    model = shape.num_partitions * (point + shape.row_bytes)
    return Memory(lanes * (batch + 16 * batch_rows), model + lanes * lane)


class BitModel:
    def __init__(
        self, workspace: Workspace, launch: Launcher, model: Model, device: Device
    ) -> None:
        self.launch, self.shape, self._device = launch, model.shape, device
        self.narrowing, count = (
            Narrowing(np.zeros(self.shape.components), 1.0),
            len(model.centroids),
        )
        self.centroids = Points(workspace, launch, count, self.narrowing)
        self.centroids.store(count, DeviceArray.of(workspace, model.centroids, np.uint8))
        workspace.wait()  # the lanes' streams do not wait for this one

    @contextmanager
    def encoder(self, batch_rows: int) -> Iterator[_Encoder]:
        with open_workspace(self._device) as lane:
            yield _Encoder(self, lane, batch_rows)


class _Encoder:
    def __init__(self, model: BitModel, lane: Workspace, batch_rows: int) -> None:
        self._model, self._lane, shape = model, lane, model.shape
        self.buffer = lane.pinned((batch_rows, shape.dimension), np.uint8)
        self._keys = lane.pinned((batch_rows,), np.int64)
        self._uploaded, self._lists = DeviceArray.several(
            lane, (self.buffer.size, np.uint8), (batch_rows, np.int64)
        )
        self._step = _unpacked_rows(shape, batch_rows)
        self._points = Points(lane, model.launch, self._step, model.narrowing)

    def encode(self, rows: int | DeviceRows) -> Encoded:
        assert isinstance(rows, int), "binary vectors come from the host"
        lane, shape = self._lane, self._model.shape
        lane.queue_upload(self._uploaded.pointer, self.buffer[:rows])
        lane.fill(self._lists.pointer, 8 * rows, EMPTY & 0xFF)
        for first in range(0, rows, self._step):
            vectors = self._uploaded.after(first * shape.dimension)
            self._points.store(min(self._step, rows - first), vectors)
            self._points.keep_nearest(lane, self._model.centroids, self._lists.after(first), 1)
        lane.queue_download(self._keys[:rows], self._lists.pointer)
        lane.sleep_until_done()
        partition_ids = (self._keys[:rows] & NO_ROW).astype(np.uint32)
        if partition_ids.max(initial=0) >= shape.num_partitions:
            raise DeviceError("The GPU found no partition for a row; repeat the call.")
        return Encoded(partition_ids, self.buffer[:rows], np.zeros(rows, np.uint8))
