"""Queries and their neighbours in the training sample, on the host in float32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.arrays import runs
from lance_cuvs.backends.contract import SHORTLIST, TrainedSample
from lance_cuvs.backends.emphasis import evenly_drawn
from lance_cuvs.model import Floats, Model
from lance_cuvs.quantizers.search.loss import clamped

Result = TypeVar("Result")
Singles = NDArray[np.float32]

_CHUNKS = 31
GROUPS = _CHUNKS * SHORTLIST
MOST_SEARCHED = 1 << 20
_VALUES_PER_BLOCK = 1 << 18


def chunk_rows(sample_rows: int) -> int:
    return -(-min(sample_rows, MOST_SEARCHED) // _CHUNKS)


def neighbours(
    sample: TrainedSample,
    queries: NDArray[np.float64],
    own: NDArray[np.int32] | None,
    rng: np.random.Generator,
) -> NDArray[np.int32]:
    """`(queries, GROUPS)`: the best row of each group of the sample, nearest first.

    The first few are the true neighbours, but for one that shares a group with another. Place `i`
    stands for `GROUPS / (GROUPS - i)` rows. A query's `own` row comes last.
    """
    searched = evenly_drawn(sample.num_points, MOST_SEARCHED, rng)
    chunks = [searched[first::_CHUNKS] for first in range(_CHUNKS)]
    found = list(sample.shortlists(queries, chunks))
    scores = np.hstack([best for best, _ in found])
    points = np.hstack([chunk[places] for chunk, (_, places) in zip(chunks, found, strict=True)])
    if own is not None:
        scores[points == own[:, None]] = -np.inf
    return np.take_along_axis(points, np.argsort(-scores, axis=1), axis=1)


@dataclass(frozen=True)
class Block:
    """Arrays of `(queries, neighbours, dimension)`, in the loss's scale."""

    rows: Singles
    """What is quantized."""
    centroids: Singles
    queries: Singles
    """Less the row's centroid, or for dot of unit length."""


class Pairs:
    """`points` is `(queries, neighbours)`. Each row is fetched once."""

    def __init__(
        self,
        sample: TrainedSample,
        model: Model,
        scale: float,
        queries: NDArray[np.float64],
        points: NDArray[np.int32],
        pool: Executor,
    ) -> None:
        self.by_dot, self._pool = model.metric is Metric.DOT, pool
        self.points, self.places = np.unique(points, return_inverse=True)
        self.labels, self.rows = sample.labels(self.points), sample.quantized(self.points, scale)
        centroids = model.centroids.astype(np.float64)
        self.centre = np.sort(queries[:33], axis=0)[len(queries[:33]) // 2] * (not self.by_dot)
        self.gain = 1.0 if self.by_dot else scale
        """Centroids and queries are `(value - centre) * gain`."""
        self._centroids, self._queries = (self._framed(each) for each in (centroids, queries))

    def _framed(self, vectors: Floats) -> Singles:
        return ((vectors - self.centre) * self.gain).clip(-1e12, 1e12).astype(np.float32)

    def each_block(self, work: Callable[[slice], Result]) -> Iterator[Result]:
        """Over runs of the queries that stay in the cache."""
        length = _VALUES_PER_BLOCK // (self.places.shape[1] * self.rows.shape[1])
        return self._pool.map(work, runs(len(self.places), max(length, 1)))

    def queries_for(self, queries: slice) -> Singles:
        """As `Block.queries`."""
        own = self._queries[queries, None]
        if self.by_dot:
            return own
        offsets = self._centroids.take(self.labels[self.places[queries]], axis=0)
        return np.asarray(np.subtract(own, offsets, out=offsets))

    def block(self, queries: slice) -> Block:
        places = self.places[queries]
        rows, centroids = self.rows.take(places, 0), self._centroids.take(self.labels[places], 0)
        own = self._queries[queries, None]
        own = np.broadcast_to(own, rows.shape) if self.by_dot else clamped(own - centroids)
        return Block(clamped(rows), centroids, own)
