"""The share of IVF_FLAT's recall@10 that Lance's default search would reach with another code.

A query's tenth neighbour in the table is about as far as its first in a tenth of the table. So the
sample's neighbours are ranked with a code's errors, and scored at the matching rank.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model.quantizers.rq.placement import nearest
from lance_cuvs.model.quantizers.rq.reading import UNCODED_SQUARES
from lance_cuvs.model.quantizers.sq import levels_of
from lance_cuvs.model.quantizers.sq.bounds import TOP
from lance_cuvs.numerics.arrays import Floats, slices
from lance_cuvs.numerics.screening import as_points
from lance_cuvs.numerics.ties import float32_tie
from lance_cuvs.training.choice.neighbours import Neighbours

Errors = Callable[[float], Floats]
"""A function from a factor on the squared gaps to cost errors, `(draws, queries, neighbours)`."""

_K = 10
_GROWTHS = (1, 1.5)
"""The table sizes to predict for: as it is, and after Lance's upkeep has added similar rows."""
_RQ_DRAWS, _SQ_DRAWS = 8, 4
_BLOCK_VALUES = 1 << 17


class Prediction:
    """Predicts a code's recall from the sample's neighbours.

    Arrays are `(queries, neighbours)`, and costs are squared distances or minus products.
    """

    def __init__(self, neighbours: Neighbours, centroids: Floats) -> None:
        self._neighbours, queries = neighbours, neighbours.queries
        self._by_dot = neighbours.metric.by_dot
        # A neighbour is taken to have the nearest of the queries' centroids.
        centroids = centroids[np.unique(nearest(queries, centroids))]
        costs, self._gaps, self._residuals, self._arms = np.empty((4, *neighbours.scores.shape))
        for block, points in self._blocks():
            asked = queries[block, None]
            own = centroids[nearest(points.reshape(-1, points.shape[2]), centroids)].reshape(
                points.shape
            )
            costs[block], self._gaps[block] = -np.vecdot(points, asked), _squares(points - asked)
            points -= own
            self._residuals[block] = squares = _squares(points)
            beside = asked - (own * np.vecdot(own, asked)[..., None] if self._by_dot else own)
            along = np.vecdot(points, beside) / np.sqrt(np.where(squares, squares, 1))
            self._arms[block] = np.maximum(_squares(beside) - along * along, 0)

        costs = np.where(neighbours.scores > -np.inf, costs if self._by_dot else self._gaps, np.inf)
        # A query is a row of the table, and any index finds that.
        asking, itself = np.arange(len(queries)), self._gaps.argmin(axis=1)
        costs[asking, itself] += np.where(self._gaps[asking, itself] == 0, np.inf, 0)
        self._order = np.argsort(costs, axis=1)
        self._costs = self._ranked(costs)
        self._exponent = _exponent_of(self._costs)

    def of_rq(self, bits: int) -> float:
        """IVF_RQ's recall, by a model of its errors that is fitted to the distances of Lance 15.

        A code's error is orthogonal to the row's residual, so it meets only the part of the query's
        residual that is orthogonal too: the arm. Lance's default search also rounds the whole
        query, which no bits mend.
        """
        queries = self._neighbours.queries
        root = math.sqrt(queries.shape[1])
        coding = np.where(self._residuals > UNCODED_SQUARES, 2**-bits * 2 * root / (root + 3), 1)
        coding = self._ranked(coding**2 * self._arms)
        rounding = (0.027 * root / (root + 10)) ** 2 * _squares(queries)[:, None]
        lengths = self._ranked(np.sqrt(self._residuals)) * (1 if self._by_dot else 2) / root
        draws = np.random.default_rng(0).standard_normal((_RQ_DRAWS, *lengths.shape))
        # Copies of a row have one code, and so one error.
        distinct = np.cumsum(self._costs != np.roll(self._costs, 1, axis=1), axis=1) - 1
        draws = np.take_along_axis(draws, distinct[None], axis=2) * lengths
        return self._recall(lambda nearer: draws * np.sqrt(nearer * coding + rounding))

    def of_sq(self, low: float, high: float) -> float:
        """IVF_SQ's recall, found by coding the neighbours between those bounds."""
        queries = self._neighbours.queries
        step, errors = (high - low) / TOP, np.empty((_SQ_DRAWS, *self._costs.shape))
        for block, points in self._blocks():
            asked = queries[block, None]
            # Each draw moves the levels by part of a step, to even out the luck of rounding.
            for draw, first in enumerate(low - step * np.arange(_SQ_DRAWS) / _SQ_DRAWS):
                bounds = first, first + (high - low)
                levels = levels_of(points, *bounds).astype(np.float64)
                if self._by_dot:
                    errors[draw, block] = np.vecdot(points - (low + step * levels), asked)
                else:
                    offsets = step * (levels - levels_of(asked, *bounds))
                    errors[draw, block] = _squares(offsets) - self._gaps[block]
        ranked = np.take_along_axis(errors, self._order[None], axis=2)
        return self._recall(lambda nearer: ranked * math.sqrt(nearer))

    def result_costs(self) -> Floats:
        """Estimate the costs of each query's ten results in the whole table, without ties."""
        costs = self._costs[:, (np.arange(_K) * self._neighbours.share).astype(int)]
        costs = np.nan_to_num(costs, posinf=np.finfo(float).max / 2)
        return np.asarray(costs + 2 * np.arange(_K) * float32_tie(costs, self._neighbours.metric))

    def _blocks(self) -> Iterator[tuple[slice, NDArray[np.float64]]]:
        """Yield copies of the neighbours, as points, for a few queries at a time."""
        rows = self._neighbours.rows
        for block in slices(len(rows), max(_BLOCK_VALUES // rows[0].size, 1)):
            yield block, as_points(rows[block], self._neighbours.metric)

    def _ranked(self, values: Floats) -> Floats:
        return np.take_along_axis(values, self._order, axis=1)

    def _recall(self, errors: Errors) -> float:
        """The recall that those errors leave, less its standard error, at the worse growth."""
        costs, recalls = self._costs, []
        for growth in _GROWTHS:
            rank = _K * self._neighbours.share / growth
            k = min(max(round(rank), 1), costs.shape[1] // 2)
            # Where even the first is too far, the table's neighbours lie closer together.
            closer = min(rank, 1) ** self._exponent
            last = costs[:, k - 1, None]
            is_right = costs <= last + float32_tie(last, self._neighbours.metric)
            estimates = costs + errors(1 if self._by_dot else closer) / closer
            # Farthest first, so that rows with one code are not ranked rightly by luck.
            found = np.argsort(estimates[..., ::-1], axis=2, kind="stable")[..., :k]
            hits = np.take_along_axis(is_right[None, :, ::-1], found, axis=2).mean(axis=(0, 2))
            recalls.append(hits.mean() - hits.std() / math.sqrt(len(hits)))
        return max(float(min(recalls)), 0.0)


def _exponent_of(costs: Floats) -> float:
    """The power of its rank by which a neighbour's cost grows: 2 over the data's dimension.

    It follows from how much farther the tenth is from the third than that is from the first
    (Pickands's estimator). The ratio of those medians is 1.14 at the power 0, and 4.16 at 1.
    """
    with np.errstate(invalid="ignore"):
        near, far = np.diff(np.median(costs[:, [0, 2, 9]] - costs[:, :1], axis=0))
    if not (near > 0 and 0 < far < np.inf):
        return 0.0
    return float(np.clip(math.log(far / near / 1.14, 4.16 / 1.14), 0, 2))


def _squares(vectors: Floats) -> NDArray[np.float64]:
    return np.asarray(np.vecdot(vectors, vectors))
