"""The `k` cheapest rows so far for each of many queries."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ENTRY_BYTES = 128
"""The peak memory for each place of a ranking, which is reached while merging."""


class Entries(NamedTuple):
    queries: NDArray[np.intp]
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
    """Keeps each query's `k` cheapest rows. Safe to share between threads.

    Ties go to the lowest row id, so the order of offers does not matter.
    """

    def __init__(self, num_queries: int, k: int) -> None:
        self.thresholds = np.full(num_queries, np.inf)
        """An upper bound on each query's k-th cost. They only fall, so reading needs no lock."""
        self._k = k
        self._last_ids = np.zeros(num_queries, np.uint64)
        self._kept = Entries(np.empty(0, np.intp), np.empty(0), np.empty(0, np.uint64))
        self._offered: list[Entries] = []
        self._num_offered = 0
        self._lock = threading.Lock()

    def offer(self, entries: Entries) -> None:
        queries, costs, row_ids = entries
        with self._lock:
            thresholds = self.thresholds[queries]
            better = (costs < thresholds) | (costs == thresholds) & (
                row_ids < self._last_ids[queries]
            )
            self._offered.append(entries.at(better))
            self._num_offered += len(self._offered[-1].costs)
            # A merge sorts all that is kept, so it waits until enough has come to repay that.
            if 3 * self._num_offered > len(self._kept.costs):
                self._merge()

    def best(self) -> Entries:
        """Return the rows that are kept: query by query, cheapest first."""
        with self._lock:
            self._merge()
            return self._kept

    def _merge(self) -> None:
        entries = Entries.joined([self._kept, *self._offered])
        self._offered, self._num_offered = [], 0
        entries = entries.at(np.lexsort((entries.row_ids, entries.costs, entries.queries)))
        places = entries.places()
        self._kept, last = entries.at(places < self._k), entries.at(places == self._k - 1)
        self.thresholds[last.queries], self._last_ids[last.queries] = last.costs, last.row_ids
