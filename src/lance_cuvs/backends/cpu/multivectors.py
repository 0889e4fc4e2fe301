"""Exact search of multivectors on the CPU: float32 BLAS shortlists, and float64 ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import SearchShape
from lance_cuvs.backends.cpu.searcher import HostSearcher
from lance_cuvs.numerics.arrays import mapped
from lance_cuvs.numerics.multivectors import Multivectors, multivector_costs
from lance_cuvs.numerics.pairs import Pairs, Vectors
from lance_cuvs.numerics.ranking import Entries, Ranking

_QUERY_VECTORS_AT_ONCE, _ROW_VECTORS_AT_ONCE = 1024, 2048


class MultivectorQueries:
    """`LoadedQueries` to which whole rows are offered, with a row's id for each of its vectors."""

    def __init__(self, shape: SearchShape, queries: Multivectors, highest: float) -> None:
        self._shape, self._queries, self._sizes = shape, queries, queries.sizes
        self._tiles = [*queries.parts(_QUERY_VECTORS_AT_ONCE)]
        self._errors = self._sizes * (shape.dimension + 8) * 2.0**-22
        self._ranking = Ranking(len(queries), shape.k, highest)

    @contextmanager
    def searcher(self, batch_rows: int) -> Iterator[HostSearcher]:
        yield HostSearcher(
            self.offer, mapped((batch_rows, self._shape.dimension), self._shape.dtype)
        )

    def offer(self, vectors: Vectors, owners: NDArray[np.uint64]) -> int:
        rows, row_ids = Multivectors.by_row(vectors, owners)
        is_priced = np.zeros(len(rows), bool)
        for pairs in self._shortlists(rows):
            costs = multivector_costs(pairs, self._queries, rows)
            self._ranking.offer(Entries(pairs.queries, costs, row_ids[pairs.rows]))
            is_priced[pairs.rows] = True
        return int(np.count_nonzero(is_priced))

    def best(self) -> Entries:
        return self._ranking.best()

    def _shortlists(self, rows: Multivectors) -> Iterator[Pairs]:
        k = self._shape.k
        for block, points, firsts in rows.parts(_ROW_VECTORS_AT_ONCE):
            for tile, asking, own_firsts in self._tiles:
                # `reduceat` is ten times quicker along the last axis.
                nearest = np.maximum.reduceat(asking @ points.T, firsts, axis=1)
                sums = np.add.reduceat(nearest.T, own_firsts, axis=1, dtype=np.float64)
                costs, errors = 2 * (self._sizes[tile] - sums), self._errors[tile]
                limits = self._ranking.thresholds[tile]
                if len(costs) > k:
                    limits = np.minimum(limits, np.partition(costs, k - 1, axis=0)[k - 1] + errors)
                found, queries = np.nonzero(costs - errors <= limits)
                yield Pairs(queries + tile.start, found + block.start)
