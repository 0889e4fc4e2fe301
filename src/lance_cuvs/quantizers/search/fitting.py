"""The lean and the covariance of a search loss, from queries and the rows that they find."""

from __future__ import annotations

from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arrays import runs
from lance_cuvs.quantizers.search.loss import FARTHEST, SHORTEST, SearchLoss
from lance_cuvs.quantizers.search.pairs import Pairs, Singles

_FAR = 2.0
"""Times the median squared distance. A pair farther apart counts as if it were not."""
_LEAST_SHRINKAGE = 0.1
_COLUMNS_PER_TASK = 64


def fit_loss(pairs: Pairs, scale: float, pool: Executor) -> SearchLoss | None:
    """With no weight or target yet. None if every query only finds copies of itself."""
    dimension = pairs.rows.shape[1]

    def arrays(queries: slice) -> list[Singles]:
        """The lean's three terms, and what it predicts. Each is `(pairs, dimension)`."""
        block = pairs.block(queries)
        lengths = np.minimum(np.sqrt(np.vecdot(block.rows, block.rows)), FARTHEST)
        directions = block.rows / (lengths[..., None] + SHORTEST)
        wanted = block.queries if pairs.by_dot else block.queries - block.rows
        terms = block.rows, directions, block.centroids, wanted
        return [each.reshape(-1, dimension) for each in terms]

    first = arrays(slice(64))[-1]
    squares = np.vecdot(first, first)
    if not (squares > SHORTEST).any():
        return None
    far = _FAR * float(np.median(squares[squares > SHORTEST]))

    def weights_of(wanted: Singles) -> Singles:
        squares = np.vecdot(wanted, wanted)
        return np.asarray((squares > SHORTEST) * (far / np.maximum(squares, far)), np.float32)

    def moments(queries: slice) -> tuple[float, NDArray[np.float64], NDArray[np.float64]]:
        terms = arrays(queries)
        weights, products = weights_of(terms[-1]), np.empty((4, 4))
        for one, other in zip(*np.triu_indices(4), strict=True):
            each = np.vecdot(terms[one], terms[other]).astype(np.float64)
            products[one, other] = products[other, one] = each @ weights
        return float(weights.sum()), np.array([weights @ each for each in terms], float), products

    total, sums, products = (
        np.sum(each, axis=0) for each in zip(*pairs.each_block(moments), strict=True)
    )
    products -= sums @ sums.T / total
    # The ridge settles terms that are constant or alike, as with one partition or unit rows.
    ridge = 1e-4 * (products + sums @ sums.T / total).diagonal()[:3] + 1e-20
    slopes = np.linalg.solve(products[:3, :3] + np.diag(ridge), products[:3, 3])
    intercept = (sums[3] - slopes @ sums[:3]) / total

    noise = np.empty((*pairs.places.shape, dimension), np.float32)

    def fill(queries: slice) -> None:
        *terms, wanted = arrays(queries)
        left = wanted - intercept.astype(np.float32)
        for slope, term in zip(slopes.tolist(), terms, strict=True):
            left -= slope * term
        left *= np.sqrt(weights_of(wanted))[:, None]
        noise[queries] = left.reshape(-1, *noise.shape[1:])

    list(pairs.each_block(fill))
    flat = noise.reshape(-1, dimension)
    parts = pool.map(lambda part: flat[:, part].T @ flat, runs(dimension, _COLUMNS_PER_TASK))
    covariance = _shrunk(np.concatenate([*parts]) / np.float32(total), len(noise))
    by_centroid = slopes[2] * pairs.gain
    return SearchLoss(
        scale, np.r_[slopes[:2], by_centroid], intercept - by_centroid * pairs.centre, covariance,
        0.0, np.zeros(3),
    )  # fmt: skip


def _shrunk(covariance: Singles, queries: int) -> Singles:
    """Towards its diagonal, as far as chance explains the rest. Else no error seems to matter in
    a direction that few queries happened to take."""
    variances = covariance.diagonal() + np.float32(1e-4 * covariance.diagonal().mean() + 1e-20)
    dimension, spreads = len(variances), np.sqrt(variances)
    seen = np.square(covariance / np.outer(spreads, spreads)).sum() - dimension
    by_chance = dimension**2 / (2 * queries)  # a query's pairs are far from independent
    shrinkage = max(by_chance / max(float(seen), by_chance) * 0.9, _LEAST_SHRINKAGE)
    shrunk = (covariance + covariance.T) * np.float32((1 - shrinkage) / 2)
    np.fill_diagonal(shrunk, variances)
    return shrunk
