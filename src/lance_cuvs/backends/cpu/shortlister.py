"""The first pass of an exact search on the CPU, by float32 BLAS."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Memory, Queries, SearchShape
from lance_cuvs.numerics.arrays import mapped, slices
from lance_cuvs.numerics.comparison import QUERIES_AT_ONCE, SCRATCH_BYTES, Comparison
from lance_cuvs.numerics.pairs import Pairs, Vectors
from lance_cuvs.numerics.scaler import EXAMPLES, Scaler


def searching_memory(shape: SearchShape, batch_rows: int, lanes: int) -> Memory:
    tables = 4 * shape.components * (shape.queries + 6 * min(shape.queries, QUERIES_AT_ONCE))
    return Memory(tables + lanes * (batch_rows * (shape.row_bytes + 16) + SCRATCH_BYTES))


class HostQueries:
    def __init__(self, queries: Queries) -> None:
        self._shape, vectors = queries.shape, queries.vectors
        examples = queries.examples if len(queries.examples) else vectors[:EXAMPLES]
        scaler, by_dot = Scaler.fit(examples.points()[None]), self._shape.metric.by_dot
        centre, scale = scaler.centre[0], float(scaler.scale[0])
        self._tiles = [
            (tile, Comparison(vectors[tile].points(), centre, scale, by_dot))
            for tile in slices(len(vectors), QUERIES_AT_ONCE)
        ]

    @contextmanager
    def shortlister(self, batch_rows: int) -> Iterator[_Shortlister]:
        yield _Shortlister(self, mapped((batch_rows, self._shape.dimension), self._shape.dtype))

    def shortlists(
        self, rows: Vectors, row_ids: NDArray[np.uint64], thresholds: NDArray[np.float64]
    ) -> Iterator[Pairs]:
        for block in self._tiles[0][1].blocks(len(rows)):
            points = rows[block].points()
            for tile, comparison in self._tiles:
                pairs = comparison.contenders(
                    points, row_ids[block], thresholds[tile], self._shape.k
                )
                yield Pairs(pairs.queries + tile.start, pairs.rows + block.start)


@dataclass
class _Shortlister:
    queries: HostQueries
    buffer: NDArray[Any]

    def shortlists(
        self, rows: Vectors, row_ids: NDArray[np.uint64], thresholds: NDArray[np.float64]
    ) -> Iterator[Pairs]:
        return self.queries.shortlists(rows, row_ids, thresholds)
