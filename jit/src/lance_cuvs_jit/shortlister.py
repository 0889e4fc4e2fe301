"""The first pass of an exact search: the nearest-centroid kernel, with queries as centroids."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Queries
from lance_cuvs.backends.cuda.launching import DeviceArray, Transfer
from lance_cuvs.backends.cuda.workspace import Workspace, open_workspace
from lance_cuvs.backends.query_scaler import QueryScaler
from lance_cuvs.model.quantizers.flat import FlatQuantizer
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.device import Device, DeviceRows
from lance_cuvs_jit.assigner import Assigner, CentroidTable
from lance_cuvs_jit.launcher import kernels_for
from lance_cuvs_jit.tiling import PADDING_BIAS, padded


class JitQueries:
    def __init__(self, workspace: Workspace, queries: Queries, device: Device) -> None:
        count, dimension = queries.vectors.shape
        self.device, self.kernels = device, kernels_for(device, FlatQuantizer(dimension))
        self.dtype, self.scaler = queries.examples.dtype, QueryScaler(queries)
        # A row's length is part of its dot product here, so only cosine normalises.
        self.screening = Metric.L2 if self.scaler.by_dot else queries.metric
        self.table = CentroidTable(self.kernels, workspace, count, dimension, self.scaler.by_dot)
        workspace.upload(self.table.values.pointer, queries.vectors)
        self.table.use_scaler(self.scaler.scaler)
        self.table.refresh(count)
        workspace.wait()  # the lanes' streams do not wait for this one

    @contextmanager
    def shortlister(self, batch_rows: int) -> Iterator[_Shortlister]:
        with open_workspace(self.device) as lane:
            yield _Shortlister(self, lane, batch_rows)


class _Shortlister:
    def __init__(self, queries: JitQueries, lane: Workspace, batch_rows: int) -> None:
        self._queries, self._lane, table = queries, lane, queries.table
        self.buffer = lane.pinned((batch_rows, table.dimension), queries.dtype)
        self._uploaded = lane.allocate(self.buffer.nbytes)
        self._host_biases = lane.pinned((padded(table.count),), np.float32)
        self._host_biases[:] = PADDING_BIAS
        self._biases = DeviceArray.empty(lane, self._host_biases.size, np.float32)
        self._results = Transfer(lane, 2 * batch_rows, parts=2)
        self._assigner = Assigner(queries.kernels, lane, batch_rows, table.dimension)

    def shortlist(
        self, count: int, thresholds: NDArray[np.float64]
    ) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        queries, lane, table = self._queries, self._lane, self._queries.table
        self._host_biases[: table.count], largest_bias = queries.scaler.biases(thresholds)
        lane.queue_upload(self._biases.pointer, self._host_biases)
        lane.queue_upload(self._uploaded, self.buffer[:count])
        rows = DeviceRows.packed(self._uploaded, count, table.dimension, queries.dtype)
        status, marks = self._results.carve((count, np.uint8), (count, np.uint8))
        self._assigner.screen(rows, status, queries.screening)
        self._assigner.narrow(table)
        self._assigner.mark_within(table, self._biases, largest_bias, marks)
        statuses, shortlisted = self._results.download(status, marks)
        lane.sleep_until_done()
        return statuses, shortlisted.view(np.bool_)
