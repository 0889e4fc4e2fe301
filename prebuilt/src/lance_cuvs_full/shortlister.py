"""The first pass of an exact search, as a float32 product with the queries."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Queries
from lance_cuvs.backends.cuda.launching import DeviceArray
from lance_cuvs.backends.cuda.workspace import Workspace, open_workspace
from lance_cuvs.backends.query_scaler import QueryScaler
from lance_cuvs.numerics.arrays import slices
from lance_cuvs.runtime.device import Device, DeviceRows
from lance_cuvs_full.array_thread import ArrayThread
from lance_cuvs_full.arrays import FARTHEST_ROW, DeviceScaler, reporting_failures, view

_SCORES_AT_ONCE = 1 << 23
# Covers TF32, to which an environment variable can switch CuPy's products.
_INPUT_ERROR = 2.0**-9


class CuvsQueries:
    def __init__(
        self, workspace: Workspace, queries: Queries, device: Device, thread: ArrayThread
    ) -> None:
        self.device, self.dtype, self.scaler = device, queries.examples.dtype, QueryScaler(queries)
        self.count, self.dimension = queries.vectors.shape
        scaler, cosine = self.scaler.scaler, queries.metric.normalises
        self.device_scaler = DeviceScaler.of(
            workspace, scaler.centre, scaler.scale, normalize=cosine, refuse_zero=cosine
        )
        # The last column takes each batch's biases.
        targets = np.zeros((self.count, self.dimension + 1), np.float32)
        with np.errstate(over="ignore"):
            targets[:, :-1] = self.scaler.moved
            self._longest = float(np.linalg.norm(self.scaler.moved, axis=1).max())
        self._pointer = workspace.to_device(targets, np.float32)
        self._thread = thread

    def shortlisted(self, rows: cupy.ndarray, thresholds: NDArray[np.float64]) -> NDArray[np.bool_]:
        biases, largest_bias = self.scaler.biases(thresholds)
        top, squares = self._thread.run(partial(self._scores, rows, biases))
        needed = 0.0 if self.scaler.by_dot else squares / 2
        precision = _INPUT_ERROR + (self.dimension + 8) * 2.0**-23
        with np.errstate(invalid="ignore"):
            error = precision * (np.sqrt(squares) * self._longest + largest_bias + needed) + 1e-30
            return ~(top + error < needed) | (squares > FARTHEST_ROW**2 / 2)  # NaN, or clamped

    def _scores(self, rows: cupy.ndarray, biases: NDArray[np.float32]) -> tuple[Any, Any]:
        """Each row's best score, and its squared length."""
        targets = view(self._pointer, (self.count, self.dimension + 1), np.float32)
        targets[:, -1] = cupy.asarray(biases)
        parts = [rows[part] for part in slices(len(rows), max(_SCORES_AT_ONCE // self.count, 1))]
        top = cupy.concatenate([(part @ targets.T).max(axis=1) for part in parts]).get()
        return top, cupy.square(rows[:, :-1]).sum(axis=1).get().astype(np.float64)

    @contextmanager
    def shortlister(self, batch_rows: int) -> Iterator[_Shortlister]:
        with open_workspace(self.device) as lane:
            yield _Shortlister(self, lane, batch_rows)


class _Shortlister:
    def __init__(self, queries: CuvsQueries, lane: Workspace, batch_rows: int) -> None:
        self._queries, self._lane = queries, lane
        self.buffer = lane.pinned((batch_rows, queries.dimension), queries.dtype)
        self._uploaded = lane.allocate(self.buffer.nbytes)
        self._status = DeviceArray.empty(lane, batch_rows, np.uint8)
        self._scaled = lane.allocate(4 * batch_rows * (queries.dimension + 1))

    def shortlist(
        self, count: int, thresholds: NDArray[np.float64]
    ) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        queries, lane = self._queries, self._lane
        lane.queue_upload(self._uploaded, self.buffer[:count])
        lane.sleep_until_done()
        rows = DeviceRows.packed(self._uploaded, count, queries.dimension, queries.dtype)
        with reporting_failures("searching"):
            scaled = queries.device_scaler.apply(
                rows, self._scaled, status=self._status, spare_column=True
            )
            shortlisted = queries.shortlisted(scaled, thresholds)
        status = lane.fetch(self._status.pointer, (count,), np.uint8)
        return status, shortlisted & (status == 0)
