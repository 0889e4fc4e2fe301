"""Encoding: upload, seven kernels, one download and one wait for each batch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from lance_cuvs.backends.contract import Encoded, Memory
from lance_cuvs.backends.cuda.bit_encoder import bit_encoding_memory
from lance_cuvs.backends.cuda.launching import DeviceArray, Transfer
from lance_cuvs.backends.cuda.workspace import Workspace, open_workspace
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.numerics.scaler import Scaler
from lance_cuvs.runtime.device import Device, DeviceRows
from lance_cuvs_jit.assigner import VALUES_PER_UPLOAD, Assigner, CentroidTable
from lance_cuvs_jit.coders import CODERS, AssignedRows
from lance_cuvs_jit.codewords import staged_values
from lance_cuvs_jit.descent import scratch_values
from lance_cuvs_jit.launcher import kernels_for


def _result_bytes(shape: ModelShape) -> int:
    """Return the bytes of a row's partition id, status, recheck flag and code."""
    return 4 + 1 + 1 + shape.code_bytes


def _scratch_values(shape: ModelShape, batch_rows: int) -> int:
    if shape.quantizer.codes == "search":
        return scratch_values(shape, batch_rows)
    return staged_values(shape.sub_spaces, batch_rows)


def encoding_memory(shape: ModelShape, batch_rows: int, lanes: int) -> Memory:
    if shape.metric.on_bits:
        return bit_encoding_memory(shape, batch_rows, lanes)
    model = CentroidTable.memory(shape.num_partitions, shape.dimension)
    coder = CODERS[shape.quantizer.coding].memory(shape)
    copied = batch_rows * (shape.row_bytes + _result_bytes(shape))
    scratch = Assigner.memory(batch_rows, shape.dimension) + 4 * _scratch_values(shape, batch_rows)
    host = 8 * VALUES_PER_UPLOAD + 2 * coder + lanes * copied
    return Memory(host, device=model + coder + lanes * (copied + scratch))


class JitModel:
    def __init__(self, workspace: Workspace, model: Model, device: Device) -> None:
        self.shape = shape = model.shape
        self.device, self.kernels = device, kernels_for(device, shape.quantizer)
        by_dot = shape.metric.by_dot
        self.centroids = CentroidTable(
            self.kernels, workspace, shape.num_partitions, shape.dimension, by_dot
        )
        self.centroids.upload(model.centroids)
        self.centroids.use_scaler(Scaler.fit(model.centroids[None], by_dot))
        self.centroids.refresh(shape.num_partitions)
        self.coder = CODERS[shape.quantizer.coding](self.kernels, workspace, model)
        workspace.wait()  # the lanes' streams do not wait for this one

    @contextmanager
    def encoder(self, batch_rows: int) -> Iterator[_Encoder]:
        with open_workspace(self.device) as lane:
            yield _Encoder(self, lane, batch_rows)


class _Encoder:
    def __init__(self, model: JitModel, lane: Workspace, batch_rows: int) -> None:
        self._model, self._lane, shape = model, lane, model.shape
        self.buffer = lane.pinned((batch_rows, shape.dimension), shape.dtype)
        self._uploaded = lane.allocate(self.buffer.nbytes)
        self._results = Transfer(lane, batch_rows * _result_bytes(shape), parts=4)
        self._assigner = Assigner(model.kernels, lane, batch_rows, shape.dimension)
        values = _scratch_values(shape, batch_rows)
        self._scratch = DeviceArray.empty(lane, values, np.float32) if values else None

    def encode(self, rows: int | DeviceRows) -> Encoded:
        model, lane, assigner = self._model, self._lane, self._assigner
        shape = model.shape
        if isinstance(rows, int):
            lane.queue_upload(self._uploaded, self.buffer[:rows])
            rows = DeviceRows.packed(self._uploaded, rows, shape.dimension, shape.dtype)
        count, table = rows.count, model.centroids
        results = labels, status, rechecked, codes = self._results.carve(
            (count, np.int32),
            (count, np.uint8),
            (count, np.uint8),
            (count * shape.code_bytes, np.uint8),
        )
        assigner.screen(rows, status, shape.metric)
        assigner.narrow(table)
        assigner.assign(table, labels, rechecked)
        batch = AssignedRows(
            rows, status, assigner.inv_norms, table.values, labels, rechecked, codes, self._scratch
        )
        model.coder.encode(lane, batch)
        partition_ids, statuses, settled, coded = self._results.download(*results)
        lane.sleep_until_done()
        return Encoded(
            partition_ids.view(np.uint32),
            coded.reshape(count, shape.code_bytes),
            statuses,
            rechecked=int(np.count_nonzero(settled)),
        )
