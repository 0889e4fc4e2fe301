"""Lance's own searches of a committed index, scored against exact neighbours."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.memory import Limits
from lance_cuvs.backends.request import Request
from lance_cuvs.evaluation.predicted import without_own
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.numerics.ties import float32_tie
from lance_cuvs.runtime.device import usable_cores
from lance_cuvs.runtime.errors import InvalidDataError
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.threads import each_file
from lance_cuvs.search.exact import ExactSearch, search_exactly
from lance_cuvs.search.ranking import Entries

TIMED_QUERIES = 32
ADVISED_PROBES = "minimum_nprobes"
"""Not `nprobes`, which also caps the probes, so that a search with a filter can miss rows."""


class Setting(NamedTuple):
    """None leaves either to Lance."""

    nprobes: int | None
    refine_factor: int | None

    def given(self, probes: str = "nprobes") -> dict[str, int]:
        """Lance's arguments. `probes` names the one that takes `nprobes`."""
        values = zip((probes, "refine_factor"), self, strict=True)
        return {name: value for name, value in values if value is not None}

    def in_words(self, probes: str = "nprobes") -> str:
        words = " and ".join(f"{name}={value}" for name, value in self.given(probes).items())
        return words or "Lance's default settings"

    def __str__(self) -> str:
        return self.in_words()


class Score(NamedTuple):
    nprobes: int | None
    refine_factor: int | None
    recall: float
    milliseconds: float

    @property
    def setting(self) -> Setting:
        return Setting(self.nprobes, self.refine_factor)


@dataclass(frozen=True)
class Trial:
    search: ExactSearch
    own_ids: NDArray[np.uint64] | None
    """The row that each query was drawn from, which does not count as its neighbour."""
    searched: Snapshot
    """What has the index, and the rows of the search's source."""
    scan_options: dict[str, Any]
    """Further arguments of Lance's scanner."""
    probes: str = "nprobes"
    """The argument that takes a setting's `nprobes`."""


class Scorer:
    """Finds the exact neighbours once, and then scores any number of settings."""

    def __init__(self, trial: Trial, request: Request, limits: Limits, progress: Progress) -> None:
        self._search, self._own_ids, self._options = trial.search, trial.own_ids, trial.scan_options
        self._searched, self._probes = trial.searched, trial.probes
        k, count = trial.search.k, len(trial.search.queries)
        self._asked = k + (trial.own_ids is not None)
        # One place more shows whether the last is tied.
        wider = replace(trial.search, k=self._asked + 1)
        nearest, self.report = search_exactly(wider, request, limits, progress)
        truth = without_own(nearest, trial.own_ids, k + 1)
        if not len(truth.row_ids):
            raise InvalidDataError(
                "No query has a neighbour, as too few rows are valid or pass the filter.",
                is_too_few_rows=trial.search.among is None,
            )
        ends = truth.queries.searchsorted(np.arange(count + 1))
        self._truth = [truth.at(np.arange(*ends[at : at + 2])) for at in range(count)]

    def score(self, setting: Setting) -> Score:
        """The time is the median of single searches, once their partitions are in memory."""
        queries = range(len(self._truth))
        hits = each_file(partial(self._hits, setting), queries, max(usable_cores(), 2))
        wanted = sum(min(len(each.row_ids), self._search.k) for each in self._truth)
        seconds = []
        for query in queries[-TIMED_QUERIES:]:
            started = time.perf_counter()
            self._found(setting, query)
            seconds.append(time.perf_counter() - started)
        return Score(*setting, sum(hits) / wanted, 1000 * statistics.median(seconds))

    def _found(self, setting: Setting, query: int) -> NDArray[np.uint64]:
        search = self._search
        if setting.refine_factor:  # Lance allocates for as many rows as it is told to refine
            enough = -(-search.source.num_rows // self._asked)
            setting = setting._replace(refine_factor=min(setting.refine_factor, enough))
        nearest = {
            "column": search.source.column.path,
            "q": search.queries[query],
            "k": self._asked,
            "metric": search.metric.lower(),
            **setting.given(self._probes),
        }
        with self._searched.guarded(f"search {search.source.snapshot}"):
            scanner = self._searched.dataset.scanner(
                ["_distance"], with_row_id=True, nearest=nearest, **self._options
            )
            found = scanner.to_table()
        return np.asarray(found["_rowid"].to_numpy())

    def _hits(self, setting: Setting, query: int) -> int:
        found, truth, k = self._found(setting, query), self._truth[query], self._search.k
        if self._own_ids is not None:
            found = found[found != self._own_ids[query]]
        found = np.unique(found[:k])
        others = found[~np.isin(found, truth.row_ids[:k])]
        return len(found) - len(others) + self._count_tied(query, truth, others)

    def _count_tied(self, query: int, truth: Entries, others: NDArray[np.uint64]) -> int:
        """Of rows that float32 cannot rank, any is as good as those that the exact search kept."""
        search = self._search
        if not len(others) or len(truth.costs) <= search.k:
            return 0
        last = truth.costs[search.k - 1]
        limit = last + float32_tie(last, search.metric)
        if truth.costs[search.k] > limit:
            return 0
        rows, vector = search.compared(search.source.vectors_of(others)[1]), search.queries[query]
        terms = -rows * vector if search.metric.by_dot else np.square(rows - vector)
        return int(np.count_nonzero(terms.sum(axis=1) <= limit))
