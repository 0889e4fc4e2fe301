"""Recall, defined once for `evaluate_index`, an artifact's `evaluate`, `tune` and `min_recall`.

Ties: of the rows that float32 cannot tell from neighbour number `k`, any counts for another.
Copies: a query that was drawn from the table stands for a fresh one. So its own row, and near
copies of that, which any index would find, count as if they were not in the table.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.build.resources import Resources
from lance_cuvs.lance_io.source import Source
from lance_cuvs.lance_io.source.filtering import (
    Filter,
    check_filter,
    passing_rows,
    require_filter_type,
)
from lance_cuvs.lance_io.source.queries import MAX_QUERIES, draw_queries, parse_searches
from lance_cuvs.numerics.arrays import slices
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.multivectors import Multivectors
from lance_cuvs.numerics.pairs import Pairs
from lance_cuvs.numerics.ranking import Entries
from lance_cuvs.numerics.screening import RowStatus, as_points, screen
from lance_cuvs.numerics.ties import float32_tie
from lance_cuvs.runtime.arguments import whole_number
from lance_cuvs.runtime.errors import InvalidDataError
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.search.candidates import Candidates
from lance_cuvs.search.exact import ExactSearch, search_exactly

_CLOSE_ROWS, _COPY = 50, 0.01
"""A row is a query's copy if it is 100 times nearer, by cost, than the query's 50th neighbour."""
_BYTES_PER_READ = 8 << 20


class Recall(NamedTuple):
    value: float
    standard_error: float


@dataclass(frozen=True)
class Trial:
    """The queries that an index is scored on."""

    search: ExactSearch
    own_ids: NDArray[np.uint64] | None
    """The row that each query was drawn from; None for the caller's queries."""

    @property
    def spare_places(self) -> int:
        """The places in a result, beyond `k`, that a query's own row and its copies may take."""
        return 0 if self.own_ids is None else _CLOSE_ROWS + 1


@dataclass(frozen=True)
class QueryRequest:
    """The caller's arguments that say which queries to measure with."""

    queries: Any = None
    k: int = 10
    num_queries: int = 500
    seed: int = 0
    filter: Filter = None

    def __post_init__(self) -> None:
        whole_number("k", self.k)
        whole_number("num_queries", self.num_queries, most=MAX_QUERIES)
        whole_number("seed", self.seed, least=0)
        require_filter_type(self.filter)

    def check(self, source: Source) -> None:
        """Refuse what does not suit the column, without reading a row."""
        check_filter(source.snapshot, self.filter)
        if self.queries is not None and source.column.multivector:
            parse_searches(self.queries, source.column, source.column.metric())

    def trial(self, source: Source, metric: Metric) -> Trial:
        candidates = Candidates(source, metric, passing_rows(source.snapshot, self.filter))
        own_ids = None
        if self.queries is None:
            queries, own_ids = draw_queries(source, metric, int(self.num_queries), int(self.seed))
        else:
            queries = parse_searches(self.queries, source.column, metric)
        if not (metric.on_bits or isinstance(queries, Multivectors)):
            queries = as_points(queries, metric)
        k = min(int(self.k), max(source.num_rows, 1))
        return Trial(ExactSearch(candidates, queries, k), own_ids)


class GroundTruth:
    """The exact neighbours of a trial's queries, against which any search is scored."""

    def __init__(
        self, trial: Trial, resources: Resources, progress: Progress, depth: int = 0
    ) -> None:
        """Search the source exactly. `near` gets at least `depth` rows for each query."""
        self.search = search = trial.search
        count = len(search.queries)
        # One place more than `k` shows whether the last is tied.
        depth = min(max(depth, search.k + trial.spare_places + 1), max(search.source.num_rows, 1))
        listed, self.report = search_exactly(replace(search, k=depth), resources, progress)

        self._copies = listed.at(np.empty(0, np.intp))
        if trial.own_ids is not None:
            self._copies = self._copies_among(listed, trial.own_ids)
        self.copy_counts = np.bincount(self._copies.queries, minlength=count)
        self.near = self.without_copies(listed)
        """Each query's nearest rows, nearest first."""

        best = self.near.at(self.near.places() < search.k)
        self._wanted = np.bincount(best.queries, minlength=count)
        if not self._wanted.any():
            raise _no_neighbours(search, has_copies=len(self._copies.queries) > count)
        kth_costs = np.full(count, -np.inf)
        np.maximum.at(kth_costs, best.queries, best.costs)
        tie = float32_tie(np.nan_to_num(kth_costs, neginf=0), search.metric)
        if isinstance(search.queries, Multivectors):  # each of a query's vectors rounds
            tie *= search.queries.sizes
        self._limits = kth_costs + tie
        self._neighbours = self.near.at(self.near.costs <= self._limits[self.near.queries])
        self._untied = best.at(best.costs < (kth_costs - tie)[best.queries])
        last = listed.at(listed.places() == depth - 1)
        self._have_unlisted_ties = last.queries[last.costs <= self._limits[last.queries]]

    def without_copies(self, found: Entries) -> Entries:
        return found.at(~found.is_among(self._copies))

    def are_neighbours(self, found: Entries) -> NDArray[np.bool_]:
        """Return which of these rows are true neighbours. The queries' copies must be removed."""
        are_true = found.is_among(self._neighbours)
        unsure = np.flatnonzero(~are_true & np.isin(found.queries, self._have_unlisted_ties))
        costs = self._costs(found.at(unsure), by_dot=self.search.metric.by_dot)
        are_true[unsure] = costs <= self._limits[found.queries[unsure]]
        return are_true

    def recall_of_hits(self, hits: Entries) -> Recall:
        """Score the true neighbours that a search returned, or that its refining would."""
        wanted = self._wanted

        def counts(queries: NDArray[Any]) -> NDArray[np.intp]:
            return np.bincount(queries.astype(np.intp), minlength=len(wanted))

        # A damaged index can return a row twice.
        distinct, _ = np.unique(np.stack([hits.queries.astype(np.uint64), hits.row_ids]), axis=1)
        # A tied row can fill only one of the places that the untied neighbours leave.
        untied = counts(self._untied.queries[self._untied.is_among(hits)])
        tied_places = wanted - counts(self._untied.queries)
        found = untied + np.minimum(counts(distinct) - untied, tied_places)
        recall = found.sum() / wanted.sum()
        return Recall(float(recall), float(np.linalg.norm(found - recall * wanted) / wanted.sum()))

    def recall(self, found: Entries, places: int) -> Recall:
        """Score each query's first `places` rows. Refining finds any neighbour among them."""
        found = self.without_copies(found)
        found = found.at(found.places() < places)
        return self.recall_of_hits(found.at(self.are_neighbours(found)))

    def _copies_among(self, listed: Entries, own_ids: NDArray[np.uint64]) -> Entries:
        by_dot = self.search.metric.by_dot
        own_costs = -np.square(self.search.matrix).sum(axis=1) if by_dot else np.zeros(len(own_ids))
        gaps = np.abs(listed.costs - own_costs[listed.queries])
        is_close = listed.places() <= _CLOSE_ROWS
        reach = 1e-12 * np.abs(own_costs)  # float64's rounding
        np.maximum.at(reach, listed.queries[is_close], _COPY * gaps[is_close])
        is_own = listed.row_ids == own_ids[listed.queries]
        copies = listed.at((gaps <= reach[listed.queries]) & ~is_own)
        if by_dot:  # a distant row can have the same product by chance
            copies = copies.at(self._costs(copies, by_dot=False) <= 2 * reach[copies.queries])
        return Entries.joined([Entries(np.arange(len(own_ids)), own_costs, own_ids), copies])

    def _costs(self, pairs: Entries, *, by_dot: bool) -> NDArray[np.float64]:
        """Read the rows of these entries, and return their squared distances or minus products."""
        search, costs = self.search, np.full(len(pairs.queries), np.inf)
        for part in slices(len(costs), max(int(_BYTES_PER_READ / search.source.row_bytes), 1)):
            owners, vectors = search.source.vectors_of(np.unique(pairs.row_ids[part]))
            valid = screen(vectors, search.metric) == RowStatus.VALID
            row_ids, firsts = np.unique(owners[valid], return_index=True)
            read = part.start + np.flatnonzero(np.isin(pairs.row_ids[part], row_ids))
            places = firsts.argsort().argsort()[row_ids.searchsorted(pairs.row_ids[read])]
            rows = owners[valid], vectors[valid]
            costs[read] = search.costs(Pairs(pairs.queries[read], places), rows, by_dot=by_dot)
        return costs


def _no_neighbours(search: ExactSearch, *, has_copies: bool) -> InvalidDataError:
    if has_copies:
        return InvalidDataError(
            "No query that was drawn has a neighbour beside its own duplicates, so recall means "
            "nothing here; pass queries, or remove duplicate vectors."
        )
    return InvalidDataError(
        "No query has a neighbour, as there are too few valid rows, or too few pass the filter.",
        is_too_few_rows=search.candidates.among is None,
    )
