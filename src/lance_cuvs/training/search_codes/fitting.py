"""The query mean and the covariance of a search loss, from queries and the rows that they find."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.search_codes.loss import FARTHEST, SHORTEST, SearchLoss
from lance_cuvs.numerics.arrays import Floats, slices

Singles = NDArray[np.float32]

_FAR = 2.0
"""The multiple of the median squared distance beyond which a pair counts as no farther."""
_LEAST_SHRINKAGE = 0.1
_VALUES_FOR_SLOPES, _VALUES_PER_TASK, _COLUMNS_PER_TASK = 1 << 21, 1 << 18, 64


@dataclass(frozen=True)
class _Pairs:
    """Queries paired with neighbours. Except for dot, queries and centroids are centred, scaled."""

    rows: Singles
    labels: NDArray[np.uint32]
    queries: Singles
    centroids: Singles
    by_dot: bool

    def offsets(self, some: slice) -> Singles:
        """Return the pairs' offsets, which the query mean predicts. Clamps their rows in place."""
        rows, queries = self.rows[some], self.queries[some, None]
        rows.clip(-FARTHEST, FARTHEST, out=rows)
        if self.by_dot:
            return queries.repeat(rows.shape[1], axis=1)
        offsets = self.centroids.take(self.labels[some], axis=0)
        np.subtract(queries, offsets, out=offsets)
        offsets -= rows
        return offsets

    def inverse_lengths(self, some: slice) -> Singles:
        lengths = np.sqrt(np.vecdot(self.rows[some], self.rows[some]))
        return np.asarray(1 / (np.minimum(lengths, FARTHEST) + SHORTEST))[..., None]

    def blocks(self, count: int) -> Iterator[slice]:
        return slices(count, max(_VALUES_PER_TASK // self.rows[0].size, 1))


def fit_loss(
    model: Model,
    scale: float,
    queries: Floats,
    rows: Singles,
    labels: NDArray[np.uint32],
    pool: Executor,
) -> SearchLoss | None:
    """Fit a search loss, without weight or target. None if queries find only their own copies.

    `rows` is the scaled vectors to quantize, `(queries, neighbours, dimension)`. It is overwritten.
    """
    by_dot, dimension = model.metric.by_dot, rows.shape[2]
    centre, factor = (0.0, 1.0) if by_dot else (np.median(queries[:33], axis=0), scale)

    def centred(vectors: Floats) -> Singles:
        moved = np.subtract(vectors, centre, dtype=np.float64)
        moved *= factor
        return moved.clip(-1e12, 1e12, out=moved).astype(np.float32)

    pairs = _Pairs(rows, labels, centred(queries), centred(model.centroids), by_dot)
    first = pairs.offsets(slice(64))
    squares = np.vecdot(first, first)
    if not (squares > SHORTEST).any():
        return None
    far = _FAR * float(np.median(squares[squares > SHORTEST]))

    def weights_of(offsets: Singles) -> Singles:
        squares = np.vecdot(offsets, offsets)
        return np.asarray((squares > SHORTEST) * (far / np.maximum(squares, far)), np.float32)

    slopes = _slopes(pairs, weights_of, pool)
    by_centroids = np.float32(slopes[2]) * pairs.centroids

    def to_noise(some: slice) -> tuple[float, Singles]:
        offsets, own = pairs.offsets(some), rows[some]
        weights = weights_of(offsets)
        own *= float(slopes[0]) + float(slopes[1]) * pairs.inverse_lengths(some)
        offsets -= own
        offsets -= by_centroids.take(labels[some], axis=0, out=own, mode="clip")
        np.multiply(offsets, np.sqrt(weights)[..., None], out=own)
        return float(weights.sum()), weights.ravel() @ offsets.reshape(-1, dimension)

    totals, sums = zip(*pool.map(to_noise, pairs.blocks(len(rows))), strict=True)
    intercept = np.sum(sums, axis=0, dtype=np.float64) / sum(totals)
    covariance = _products(rows.reshape(-1, dimension), pool) / np.float32(sum(totals))
    covariance -= np.outer(intercept, intercept).astype(np.float32)
    by_centroid = slopes[2] * factor
    return SearchLoss(
        scale, np.r_[slopes[:2], by_centroid], intercept - by_centroid * centre,
        _shrunk(covariance, len(rows)), 0.0, np.zeros(3),
    )  # fmt: skip


def _slopes(
    pairs: _Pairs, weights_of: Callable[[Singles], Singles], pool: Executor
) -> NDArray[np.float64]:
    """Fit the query mean's three slopes by least squares, on the first pairs."""

    def moments(some: slice) -> tuple[float, NDArray[np.float64], NDArray[np.float64]]:
        offsets, rows = pairs.offsets(some), pairs.rows[some]
        centroids = pairs.centroids.take(pairs.labels[some], axis=0)
        terms = [rows, rows * pairs.inverse_lengths(some), centroids, offsets]
        terms = [each.reshape(-1, rows.shape[2]) for each in terms]
        weights, products = weights_of(terms[-1]), np.empty((4, 4))
        for one, other in zip(*np.triu_indices(4), strict=True):
            each = np.vecdot(terms[one], terms[other]).astype(np.float64)
            products[one, other] = products[other, one] = each @ weights
        return float(weights.sum()), np.array([weights @ each for each in terms], float), products

    count = min(len(pairs.rows), max(_VALUES_FOR_SLOPES // pairs.rows[0].size, 256))
    parts = zip(*pool.map(moments, pairs.blocks(count)), strict=True)
    total, sums, products = (np.sum(each, axis=0) for each in parts)
    # The ridge settles terms that are constant or alike, as with one partition or unit rows.
    ridge = np.diag(1e-4 * products.diagonal()[:3] + 1e-20)
    products -= sums @ sums.T / total
    return np.linalg.solve(products[:3, :3] + ridge, products[:3, 3])


def _products(columns: Singles, pool: Executor) -> Singles:
    """Compute `columns.T @ columns`, with the same result for any number of threads."""
    products = np.zeros((columns.shape[1],) * 2, np.float32)

    def fill(part: slice) -> None:
        products[part, part.start :] = columns[:, part].T @ columns[:, part.start :]

    list(pool.map(fill, slices(len(products), _COLUMNS_PER_TASK)))
    return np.triu(products) + np.triu(products, 1).T


def _shrunk(covariance: Singles, queries: int) -> Singles:
    """Shrink a covariance towards its diagonal, as far as chance explains the rest. Otherwise
    errors would seem harmless in a direction that few queries happened to take."""
    variances = np.maximum(covariance.diagonal(), 0)
    variances += 1e-4 * variances.mean() + 1e-20
    dimension, spreads = len(variances), np.sqrt(variances)
    seen = np.square(covariance / np.outer(spreads, spreads)).sum() - dimension
    by_chance = dimension**2 / (2 * queries)  # a query's pairs are far from independent
    shrinkage = max(by_chance / max(float(seen), by_chance) * 0.9, _LEAST_SHRINKAGE)
    shrunk = covariance * np.float32(1 - shrinkage)
    np.fill_diagonal(shrunk, variances)
    return shrunk
