"""The nearest rows to a few queries, gathered while the training sample is read."""

from __future__ import annotations

import threading

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import ModelShape
from lance_cuvs.numerics.arrays import Floats, slices
from lance_cuvs.numerics.scaler import typical_length
from lance_cuvs.numerics.screening import as_points

FEWEST_COMPARED, _LEAST_SHARE = 1 << 16, 1 / 16
"""The least count and share of a table's rows to compare. In that share, a query's nearest is
about as far as its tenth in the whole."""
_MOST_KEPT, _FEWEST_KEPT = 25, 11
"""The rows kept for a query: its own, the first ten or the first, and their close rivals."""
_MOST_QUERIES, _FEWEST_QUERIES, _KEPT_VALUES = 256, 48, 1 << 23
_THIN_QUERIES = 128
BLOCK_ROWS = 4096
"""The rows in a block. Merging one holds a lock while it waits for the GIL, so smaller blocks make
the lanes queue."""
_SAFE_SCALE = 1e6


def num_queries(shape: ModelShape) -> int:
    return min(max(_KEPT_VALUES // (_MOST_KEPT * shape.dimension), _FEWEST_QUERIES), _MOST_QUERIES)


def host_bytes(shape: ModelShape, lanes: int, batch_rows: int) -> int:
    """Estimate the host memory of the kept rows, and of each lane's block, copies and scores."""
    block = (4 * shape.row_bytes + 16 * num_queries(shape)) * min(batch_rows, BLOCK_ROWS)
    kept = _MOST_KEPT * shape.row_bytes + 40 * shape.dimension
    return num_queries(shape) * kept + lanes * block


class Neighbours:
    """Each query's nearest rows so far. Lanes call `compare` side by side, and the order of the
    calls changes only ties."""

    def __init__(
        self, queries: Floats, shape: ModelShape, sample_rows: int, table_rows: int, batch_rows: int
    ) -> None:
        self._stride = max(sample_rows // max(FEWEST_COMPARED, int(_LEAST_SHARE * table_rows)), 1)
        self._compared, self._table_rows = 0, table_rows
        self._block_rows, self._lock = min(batch_rows, BLOCK_ROWS), threading.Lock()
        self._waiting, self._waiting_lock = list[Floats](), threading.Lock()
        is_thin = sample_rows // self._stride < 2 * _LEAST_SHARE * table_rows
        if is_thin:  # more would add over a tenth to a build on a GPU
            queries = queries[:: -(-len(queries) // _THIN_QUERIES)]
        self.metric, self.queries = shape.metric, as_points(queries, shape.metric)
        places = len(queries), _FEWEST_KEPT if is_thin else _MOST_KEPT
        self.rows = np.zeros((*places, shape.dimension), shape.dtype)
        """Each query's neighbours, unordered. A slot that scores minus infinity is unfilled."""
        self.scores = np.full(places, -np.inf, np.float32)
        # Scores are float32, so they are of offsets from the middle, in a typical row's lengths.
        self._wide = np.promote_types(shape.dtype, np.float32)
        middle = np.sort(queries, axis=0)[len(queries) // 2] * (not self.metric.by_direction)
        self._middle = middle.astype(self._wide)
        self._scale = 1 / float(typical_length(queries[None] - middle.astype(np.float64))[0])
        self._is_as_stored = not middle.any() and 1 / _SAFE_SCALE < self._scale < _SAFE_SCALE
        self._narrow_queries = self._narrowed(queries)

    @property
    def share(self) -> float:
        """The share of the table's valid rows that were compared."""
        return min(self._compared / self._table_rows, 1)

    def compare(self, rows: Floats, offset: int) -> None:
        """Compare valid rows, at `offset` in the sample, with the queries once a block fills."""
        rows, parts = rows[-offset % self._stride :: self._stride].copy(), []
        with self._waiting_lock:
            self._waiting.append(rows)
            if sum(map(len, self._waiting)) >= self._block_rows:
                parts, self._waiting = self._waiting, []
        self._compare(parts)

    def finish(self, valid_share: float) -> None:
        """Compare the rows still waiting, and record the table's share of valid rows."""
        self._compare(self._waiting)
        self._waiting, self._table_rows = [], max(int(self._table_rows * valid_share), 1)

    def _compare(self, parts: list[Floats]) -> None:
        if count := sum(map(len, parts)):
            rows = np.concatenate(parts)
            for block in slices(count, -(-count // max(count // self._block_rows, 1))):
                self._keep(rows[block], self._scores_of(rows[block]))

    def _narrowed(self, rows: Floats) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):
            if not self._is_as_stored:
                rows = np.subtract(rows, self._middle, dtype=self._wide)
                rows *= self._scale
            return rows.astype(np.float32, copy=False)

    def _scores_of(self, rows: Floats) -> NDArray[np.float32]:
        narrow = self._narrowed(rows)
        with np.errstate(all="ignore"):
            scores = self._narrow_queries @ narrow.T
            if not self.metric.by_direction:
                scores -= np.vecdot(narrow, narrow) / 2
            elif self.metric.normalises:
                scores *= np.vecdot(narrow, narrow) ** -0.5
        return np.asarray(np.fmax(scores, -np.inf, out=scores))  # what overflowed is never kept

    def _keep(self, rows: Floats, scores: NDArray[np.float32]) -> None:
        kept = self.scores.shape[1]
        best = np.argpartition(scores, -min(kept, len(rows)), axis=1)[:, -kept:]
        scores = np.take_along_axis(scores, best, axis=1)
        with self._lock:
            self._compared += len(rows)
            both = np.hstack([self.scores, scores])
            stays = np.zeros(both.shape, bool)
            np.put_along_axis(stays, np.argpartition(both, -kept, axis=1)[:, -kept:], 1, axis=1)
            # Each query loses as many as it gains, so the two masks pair up in order.
            leaving, coming = ~stays[:, :kept], stays[:, kept:]
            self.scores[leaving], self.rows[leaving] = scores[coming], rows[best[coming]]
