"""What IVF_SQ loses by the rows that its bounds clip, over the whole table.

No sample shows it, as a dozen rows can spoil every search. Under dot the longest rows are the
results, and a sparse row that clipping leaves short comes near to every query.
"""

from __future__ import annotations

import threading

import numpy as np

from lance_cuvs.numerics.arrays import Floats, slices
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.screening import RowStatus, as_points, inverse_norms, screen
from lance_cuvs.numerics.ties import float32_tie
from lance_cuvs.training.choice.neighbours import BLOCK_ROWS

_THINNING = 8
"""The factor by which blocks are smaller than those of `Neighbours`, to fit in float64."""


class Clipping:
    """Ranks the clipped rows, as they are and as they are coded, among a query's other results.

    Lanes call `compare` side by side. Arrays are `(queries, results)`, and costs are squared
    distances or minus products.
    """

    def __init__(
        self, queries: Floats, others: Floats, metric: Metric, bounds: tuple[float, float]
    ) -> None:
        """Start from `queries`, as points, and `others`, their results' costs, without ties."""
        self._metric, self._bounds, self._lock = metric, bounds, threading.Lock()
        self._middle = 0 if metric.by_dot else sum(bounds) / 2
        self._queries = queries - self._middle
        # Except under dot, Lance clips a query too, and the sample shows what that costs.
        are_clipped = (queries != queries.clip(*bounds)).any(axis=1, keepdims=True)
        self._are_excused = are_clipped & (not metric.by_dot)
        self._true_costs = self._found_costs = self._found_estimates = others

    @property
    def recall(self) -> float:
        """The recall@10 that searches would have if clipping were the only error."""
        last = self._true_costs.max(axis=1, keepdims=True)
        are_right = self._found_costs <= last + float32_tie(last, self._metric)
        return float((are_right | self._are_excused).mean())

    def compare(self, rows: Floats) -> None:
        """Rank the valid rows that the bounds would clip among each query's results."""
        low, high = self._bounds
        with np.errstate(all="ignore"):
            scales = inverse_norms(rows) if self._metric.normalises else np.ones(len(rows))
            are_outside = (scales * rows.min(axis=1) < low) | (scales * rows.max(axis=1) > high)
        outside = np.flatnonzero(are_outside)
        for block in slices(len(outside), min(len(rows), BLOCK_ROWS) // _THINNING + 1):
            clipped = rows[outside[block]]
            clipped = clipped[screen(clipped, self._metric) == RowStatus.VALID]
            points = as_points(clipped, self._metric)
            self._keep(self._costs_of(points), self._costs_of(points.clip(low, high)))

    def _costs_of(self, points: Floats) -> Floats:
        points = points - self._middle
        products = self._queries @ points.T
        if self._metric.by_dot:
            return np.asarray(-products)
        squares = np.vecdot(self._queries, self._queries)[:, None] + np.vecdot(points, points)
        return np.asarray(squares - 2 * products)

    def _keep(self, costs: Floats, estimates: Floats) -> None:
        k = self._true_costs.shape[1]
        with self._lock:
            both = np.hstack([self._true_costs, costs])
            self._true_costs = np.partition(both, k - 1, axis=1)[:, :k]
            costs = np.hstack([self._found_costs, costs])
            estimates = np.hstack([self._found_estimates, estimates])
            # Rows that are clipped alike tie. The farthest goes first, whatever the lanes' order.
            found = np.lexsort([-costs, estimates], axis=1)[:, :k]
            self._found_costs = np.take_along_axis(costs, found, axis=1)
            self._found_estimates = np.take_along_axis(estimates, found, axis=1)
