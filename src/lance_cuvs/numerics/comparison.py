"""Comparing rows with queries: float32 BLAS rules out the pairs that cannot rank.

With `x' = (x - centre) * scale`, a pair's score is `|x'|^2 - 2 x' . q'` by distance, and
`-x' . q'` by dot product, where `q'` is of unit length. Either is `cost * factor - offset`. Two
extra components take the most that float32 can be out by off each score. What float32 cannot
hold becomes NaN, which rules nothing out.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import Floats, slices
from lance_cuvs.numerics.copies import surplus_copies
from lance_cuvs.numerics.pairs import Pairs
from lance_cuvs.numerics.screening import MIN_LENGTH

QUERIES_AT_ONCE = 1024
SCRATCH_BYTES = 40 << 20
"""One thread's peak memory, which it reaches when no pair of a block can be ruled out."""

_SCORES_PER_BLOCK = 1 << 19  # 2 MiB, which stays in the cache
_LARGEST_SQUARE = 1e36
_SHORTEST = 1e-15  # covers lengths whose squares underflow float32


class Comparison:
    """Compares rows with up to `QUERIES_AT_ONCE` queries. Safe to share between threads.

    A pair's cost is its squared distance, or minus its dot product. A poor `centre` or `scale`
    costs time, never correctness.
    """

    def __init__(
        self, queries: NDArray[np.float64], centre: Floats, scale: float, by_dot: bool
    ) -> None:
        count, width = queries.shape
        self.block_rows = max(_SCORES_PER_BLOCK // max(count, 2 * width), 16)
        self._centre, self._scale = centre, scale
        # The product, the row's own square and the rounding of both sides: under 3 * width + 16.
        self._error = (4 * width + 32) * 2.0**-24
        self._table = np.empty((count, width + 2), np.float32)
        with np.errstate(all="ignore"):
            if by_dot:
                self._factor = 1 / np.maximum(_lengths(queries), MIN_LENGTH)
                moved = queries * self._factor[:, None]
                self._offset = -(moved @ (centre * scale))
                size = np.abs(moved) @ np.abs(centre * scale)
            else:
                self._factor = np.full(count, scale)
                moved = (queries - centre) * (2 * scale)
                self._offset = size = np.vecdot(moved, moved) / 4
            # The costs themselves round, and may underflow, in float64.
            underflow = width * 2.0**-1073 * scale * self._factor
            self._slack = (width + 8) * 2.0**-50 * size + underflow + 1e-30
            self._lengths = _tamed(np.vecdot(moved, moved)) ** 0.5 + _SHORTEST
            np.negative(moved, out=self._table[:, :width])
            self._table[:, width] = not by_dot
            self._table[:, width + 1] = -self._error * self._lengths

    def contenders(
        self, rows: Floats, row_ids: NDArray[np.uint64], thresholds: NDArray[np.float64], k: int
    ) -> Pairs:
        """Return the pairs that may rank.

        They include every pair that is within its query's threshold and among the query's `k` best
        of these rows, and perhaps a few more. The rows must be valid.
        """
        with np.errstate(all="ignore"):
            narrow = self._narrowed(rows)
            scores = narrow @ self._table.T
            bounds = thresholds * self._scale * self._factor - self._offset
            ruled_out = scores > self._widened(bounds)
            crowd = ruled_out.size - 2 * k * len(thresholds)
            if np.count_nonzero(ruled_out) < crowd:
                own_bounds = self._kth_highest_possible(narrow, scores, k)
                ruled_out |= scores > self._widened(own_bounds)
                if np.count_nonzero(ruled_out) < crowd:
                    ruled_out[surplus_copies(rows, row_ids, k)] = True
        positions, queries = np.divmod(np.flatnonzero(~ruled_out), len(thresholds))
        return Pairs(queries.astype(np.int32), positions.astype(np.int32))

    def blocks(self, count: int) -> Iterator[slice]:
        """Cut `count` rows into blocks of the size that `contenders` takes."""
        return slices(count, self.block_rows)

    def _narrowed(self, rows: Floats) -> NDArray[np.float32]:
        narrow = np.empty((len(rows), rows.shape[1] + 2), np.float32)
        moved = narrow[:, :-2]
        np.multiply(np.subtract(rows, self._centre, dtype=np.float64), self._scale, out=moved)
        squares = _tamed(np.vecdot(moved, moved))
        narrow[:, -2] = squares * (1 - self._error)
        narrow[:, -1] = np.sqrt(squares) + _SHORTEST
        return narrow

    def _widened(self, bounds: Floats) -> NDArray[np.float32]:
        return (bounds + np.abs(bounds) * 2.0**-22 + self._slack).astype(np.float32)

    def _kth_highest_possible(
        self, narrow: NDArray[np.float32], scores: NDArray[np.float32], k: int
    ) -> Floats:
        """Return, for each query, a score that `k` of these rows certainly do not exceed."""
        margins = np.stack([self._table[:, -2] * self._error, -self._table[:, -1]], axis=1)
        highest = (2.5 * margins) @ narrow[:, -2:].T
        highest += scores.T
        highest.partition(k - 1, axis=1)  # NaN goes last
        return highest[:, k - 1].astype(np.float64)


def _lengths(vectors: Floats) -> Floats:
    return np.sqrt(np.vecdot(vectors, vectors))


def _tamed(squares: Floats) -> Floats:
    return np.where(squares < _LARGEST_SQUARE, squares, np.nan)
