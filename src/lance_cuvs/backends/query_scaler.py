"""Queries as the targets of an exact search's first pass."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Queries
from lance_cuvs.numerics.scaler import TYPICAL_LENGTH, Scaler, typical_length
from lance_cuvs.numerics.screening import unit_rows


class QueryScaler:
    """Queries, scaled as the targets of a nearest-centroid search.

    Once `biases` folds in the thresholds, a row is within some query's threshold exactly when its
    best score reaches `|x'|^2 / 2`. For dot it must reach zero, and rows are not normalised.
    """

    def __init__(self, queries: Queries) -> None:
        self.by_dot = queries.metric.by_dot
        vectors, rows = queries.vectors, queries.examples.astype(np.float64)
        if self.by_dot:
            row_length, length = (float(typical_length(each[None])[0]) for each in (rows, vectors))
            scale = np.array([TYPICAL_LENGTH / row_length])
            self.scaler = Scaler(np.zeros((1, vectors.shape[1])), scale, row_length / length)
        else:
            rows = unit_rows(rows) if queries.metric.normalises else rows
            self.scaler = Scaler.fit((rows if len(rows) else vectors)[None])
        with np.errstate(over="ignore"):
            self.moved = (vectors * self.scaler.dot_factor - self.scaler.centre) * self.scaler.scale
            self._squares = np.vecdot(self.moved, self.moved)

    def biases(self, thresholds: NDArray[np.float64]) -> tuple[NDArray[np.float32], float]:
        """Return the queries' biases, and the size of their largest terms.

        The size is infinite if no row can be rejected.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = thresholds * self.scaler.scale * self.scaler.scale * self.scaler.dot_factor
            biases = scaled if self.by_dot else (scaled - self._squares) / 2
            size = float((np.abs(scaled) + self._squares).max())
        if not size < 1e36:
            return np.zeros(len(thresholds), np.float32), np.inf
        return biases.astype(np.float32), size
