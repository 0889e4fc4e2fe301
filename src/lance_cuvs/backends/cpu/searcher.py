"""Exact search on the CPU: float32 BLAS shortlists, and float64 ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Memory, Queries, SearchShape
from lance_cuvs.numerics.arrays import mapped, slices
from lance_cuvs.numerics.comparison import QUERIES_AT_ONCE, SCRATCH_BYTES, Comparison
from lance_cuvs.numerics.pairs import Pairs, Vectors, costs_of
from lance_cuvs.numerics.ranking import Entries, Ranking
from lance_cuvs.numerics.scaler import EXAMPLES, Scaler


def searching_memory(shape: SearchShape, batch_rows: int, lanes: int) -> Memory:
    tables = 4 * shape.components * (shape.queries + 6 * min(shape.queries, QUERIES_AT_ONCE))
    return Memory(tables + lanes * (batch_rows * (shape.row_bytes + 16) + SCRATCH_BYTES))


class HostQueries:
    def __init__(self, queries: Queries) -> None:
        self._shape, self._vectors = shape, vectors = queries.shape, queries.vectors
        self._ranking = Ranking(shape.queries, shape.k, queries.highest)
        examples = queries.examples if len(queries.examples) else vectors[:EXAMPLES]
        scaler, by_dot = Scaler.fit(examples.points()[None]), self._shape.metric.by_dot
        centre, scale = scaler.centre[0], float(scaler.scale[0])
        self._tiles = [
            (tile, Comparison(vectors[tile].points(), centre, scale, by_dot))
            for tile in slices(len(vectors), QUERIES_AT_ONCE)
        ]

    @contextmanager
    def searcher(self, batch_rows: int) -> Iterator[HostSearcher]:
        yield HostSearcher(
            self.offer, mapped((batch_rows, self._shape.dimension), self._shape.dtype)
        )

    def offer(self, rows: Vectors, row_ids: NDArray[np.uint64]) -> int:
        ranking, shape, is_priced = self._ranking, self._shape, np.zeros(len(rows), bool)
        for block in self._tiles[0][1].blocks(len(rows)):
            points = rows[block].points()
            for tile, comparison in self._tiles:
                found = comparison.contenders(
                    points, row_ids[block], ranking.thresholds[tile], shape.k
                )
                pairs = Pairs(found.queries + tile.start, found.rows + block.start)
                costs = costs_of(pairs, self._vectors, rows, by_dot=shape.metric.by_dot)
                ranking.offer(Entries(pairs.queries, costs, row_ids[pairs.rows]))
                is_priced[pairs.rows] = True
        return int(np.count_nonzero(is_priced))

    def best(self) -> Entries:
        return self._ranking.best()


@dataclass
class HostSearcher:
    rank: Callable[[Vectors, NDArray[np.uint64]], int]
    buffer: NDArray[Any]

    def offer(self, rows: Vectors, row_ids: NDArray[np.uint64]) -> int:
        return self.rank(rows, row_ids)
