"""The `k` cheapest rows so far for each of many queries."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import slices
from lance_cuvs.runtime.threads import run_blocks

ENTRY_BYTES = 80
"""The peak memory for each place of a ranking: its heap's, and the results' with their copies."""
_NO_ROW = np.iinfo(np.int64).max
_SORTED_AT_ONCE = 1 << 17


class Entries(NamedTuple):
    queries: NDArray[np.signedinteger]
    costs: NDArray[np.float64]
    row_ids: NDArray[np.uint64]

    @classmethod
    def joined(cls, parts: list[Entries]) -> Entries:
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def at(self, index: NDArray[np.intp] | NDArray[np.bool_]) -> Entries:
        return Entries(self.queries[index], self.costs[index], self.row_ids[index])

    def is_among(self, others: Entries) -> NDArray[np.bool_]:
        """Return which entries have the query and the row of one of the `others`."""
        ids, numbers = np.unique(np.r_[self.row_ids, others.row_ids], return_inverse=True)
        keys = np.r_[self.queries, others.queries] * len(ids) + numbers
        return np.isin(keys[: len(self.queries)], keys[len(self.queries) :])

    def places(self) -> NDArray[np.intp]:
        """Return each entry's place, from 0, among its query's. Entries must be sorted by query."""
        counts = np.bincount(self.queries)
        return np.arange(len(self.queries)) - np.repeat(np.cumsum(counts) - counts, counts)


class Ranking:
    """Keeps each query's `k` cheapest rows, up to a cost of `highest`. Threads may share it.

    Ties go to the lowest row id, so the order of offers does not matter.
    """

    def __init__(self, num_queries: int, k: int, highest: float = np.inf) -> None:
        self.thresholds = np.full(num_queries, highest)
        """An upper bound on each query's k-th cost. They only fall, so reading needs no lock."""
        self.costs = np.full((num_queries, k), highest)
        self.row_ids = np.full((num_queries, k), _NO_ROW)
        """With `costs`, each query's binary heap, worst first."""
        self._lock = threading.Lock()

    def offer(self, entries: Entries) -> None:
        """Rank entries, none of which was offered before."""
        from lance_cuvs.numerics import compiler, search_kernels

        if not len(entries.costs):
            return
        queries = np.ascontiguousarray(entries.queries, np.int32)
        costs = np.ascontiguousarray(entries.costs, np.float64)
        row_ids = np.ascontiguousarray(entries.row_ids, np.uint64).view(np.int64)
        if queries.view(np.uint32).max() >= len(self.costs):
            raise IndexError("an entry names a query that does not exist")
        with self._lock:
            compiler.run(
                search_kernels.offer_entries, queries=queries, costs=costs, row_ids=row_ids,
                count=len(costs), k=self.costs.shape[1], kept_costs=self.costs,
                kept_ids=self.row_ids, thresholds=self.thresholds,
            )  # fmt: skip

    def best(self) -> Entries:
        """Return the rows that are kept: query by query, cheapest first. No offer may be open."""
        costs, row_ids = self.costs, self.row_ids

        def sort(part: slice) -> None:
            # Worst first, which is still a heap.
            order = np.lexsort((row_ids[part], costs[part]))[:, ::-1]
            for each in (costs, row_ids):
                each[part] = np.take_along_axis(each[part], order, axis=1)

        run_blocks(sort, slices(len(costs), _SORTED_AT_ONCE // costs.shape[1] + 1))
        is_kept = row_ids[:, ::-1] != _NO_ROW
        queries = np.repeat(np.arange(len(costs)), np.count_nonzero(is_kept, axis=1))
        return Entries(queries, costs[:, ::-1][is_kept], row_ids[:, ::-1][is_kept].view(np.uint64))
