"""The exact `k` nearest of all the rows offered, on the host, for any number of queries."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.scaler import Scaler
from lance_cuvs.search.comparison import QUERIES_AT_ONCE, Comparison
from lance_cuvs.search.ranking import Entries, Ranking


class NearestRows:
    """Keeps each query's `k` nearest of the rows offered. Safe to share between threads.

    `examples` are a few rows like those to come, which set the centre and the scale.
    """

    def __init__(
        self, queries: NDArray[np.float64], examples: Floats, k: int, by_dot: bool
    ) -> None:
        scaler, self._k = Scaler.fit((examples if len(examples) else queries)[None]), k
        centre, scale = scaler.centre[0], float(scaler.scale[0])
        tiles = np.split(queries, range(QUERIES_AT_ONCE, len(queries), QUERIES_AT_ONCE))
        self._comparisons = [Comparison(tile, centre, scale, by_dot) for tile in tiles]
        self._rankings = [Ranking(len(tile), k) for tile in tiles]
        self.blocks = self._comparisons[0].blocks

    def thresholds(self) -> NDArray[np.float64]:
        """Return, for each query, a cost above which no row matters any more."""
        return np.concatenate([ranking.thresholds for ranking in self._rankings])

    def offer(self, rows: Floats, row_ids: NDArray[np.uint64]) -> int:
        """Rank a block of valid rows, as cut by `blocks`. Return how many needed float64."""
        priced = np.zeros(len(rows), bool)
        for comparison, ranking in zip(self._comparisons, self._rankings, strict=True):
            positions, entries = comparison.contenders(rows, row_ids, ranking.thresholds, self._k)
            if len(positions):
                priced[positions] = True
                ranking.offer(entries)
        return int(np.count_nonzero(priced))

    def best(self) -> Entries:
        """Return the nearest rows so far: query by query, cheapest first, ties by row id."""
        tiles = enumerate(ranking.best() for ranking in self._rankings)
        return Entries.joined(
            [best._replace(queries=best.queries + at * QUERIES_AT_ONCE) for at, best in tiles]
        )
