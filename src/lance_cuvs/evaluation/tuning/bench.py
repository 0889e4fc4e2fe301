"""What any candidate would give on the whole table, measured on at most a part of it.

An even sample would mislead: its neighbours are farther apart, and easier to tell from each other.
So the copy of a large table has every query's own neighbourhood whole, and an even sample for the
rest, each row of which stands for several. Its index has the whole table's centroids. Times come
from a second copy, with only the even sample, in partitions of the true size.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.build import planning as calls
from lance_cuvs.build.encode.shards import Resources
from lance_cuvs.build.train import train
from lance_cuvs.evaluation.measured import Setting
from lance_cuvs.evaluation.tuning.scratch import ScratchTable, rows_at, rows_with
from lance_cuvs.lance_io.source.drawing import draw_positions
from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.search_codes import with_loss
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.ties import float32_tie
from lance_cuvs.runtime.errors import InvalidDataError
from lance_cuvs.runtime.progress import Progress, silent
from lance_cuvs.search.exact import ExactSearch, search_exactly
from lance_cuvs.search.ranking import Entries

REFINE_FACTORS = (None, 2, 3, 5, 10, 20)
MOST_QUERIES = 1000
_FEWEST_QUERIES = 300
_NEIGHBOURHOOD = 25
"""Times `k`: past the most that refining looks at."""
_CLOSE, _COPY = 5, 0.01
"""A row is a query's copy within this share of the cost of its neighbour number `5 * k`."""
_FEWEST_TIMED_PARTITIONS = 4


class Bench:
    def __init__(
        self,
        search: ExactSearch,
        own_ids: NDArray[np.uint64] | None,
        num_partitions: int,
        max_rows: int,
        folder: Path,
        resources: Resources,
        progress: Progress,
    ) -> None:
        source, self._k, self._resources = search.source, search.k, resources
        depth = _NEIGHBOURHOOD * search.k
        count = min(max(max_rows // 2 // depth, _FEWEST_QUERIES), len(search.queries))
        even_rows = max(max_rows - count * depth, max_rows // 2)
        self.is_sampled = source.num_rows > even_rows + count * depth
        if not self.is_sampled:
            depth, count, even_rows = _CLOSE * search.k, len(search.queries), source.num_rows
        self.queries = search.queries[:count]
        wider = replace(search, queries=self.queries, k=min(depth + 1, source.num_rows))
        near, _ = search_exactly(wider, resources.request, resources.limits, progress)
        self._unfair = near.at(np.zeros(len(near.queries), bool))
        if own_ids is not None:
            self._unfair = _own_rows(near, replace(wider, k=search.k), own_ids[:count])
        near = near.at(~_is_among(near, self._unfair))
        self._truth = _beyond_doubt(near, search.k, search.metric)

        rng = np.random.default_rng(0)
        positions = draw_positions(rng, source.num_rows, even_rows, np.empty(0, np.int64))
        self._timed = self._table = ScratchTable(
            folder / "even.lance", source, search.metric, rows_at(source, search.metric, positions)
        )
        self._stands_for = source.num_rows / len(positions)
        self._near, self._centroids, self._num_partitions = near, None, num_partitions
        if self.is_sampled:
            others = rows_with(source, np.setdiff1d(near.row_ids, self._timed.row_ids))
            rows = chain(rows_at(source, search.metric, positions), others)
            self._table = ScratchTable(folder / "near.lance", source, search.metric, rows)
            self._centroids = self._fewer_centroids(search)
        self.rows = len(self._table.row_ids)

    def _fewer_centroids(self, search: ExactSearch) -> Floats:
        count = max(round(self._num_partitions / self._stands_for), _FEWEST_TIMED_PARTITIONS)
        count = min(count, self._num_partitions, len(self._timed.row_ids))
        options = {"index_type": "IVF_FLAT", "metric_type": search.metric, "num_partitions": count}
        job, _ = calls.training_job(self._timed.source, options, filter_nan=True)
        return train(job, self._resources.request, self._resources.limits, silent)[0].centroids

    def use(self, model: Model) -> None:
        self._table.index(model, self._resources)
        if self._centroids is not None:
            quick = replace(with_loss(model, None), centroids=self._centroids)
            self._timed.index(quick, self._resources)

    def recalls(self, nprobes: int) -> dict[int | None, tuple[float, float]]:
        """For each refine factor, with its standard error.

        Refining finds every true neighbour among the rows that it looks at, so one deep search
        tells all.
        """
        deepest = self._k * (REFINE_FACTORS[-1] or 1)
        # Rows that are only in another query's neighbourhood take up places.
        asked = deepest * (2 if self.is_sampled else 1)
        asked += int(np.bincount(self._unfair.queries).max(initial=0))
        queries, row_ids = self._table.search(self.queries, asked, nprobes)
        found = Entries(queries, np.zeros(len(queries)), row_ids)
        found = found.at(~_is_among(found, self._unfair))
        weights = np.ones(len(found.queries))
        if self.is_sampled:
            is_even = np.isin(found.row_ids, self._timed.row_ids)
            weights = np.where(_is_among(found, self._near), 1, is_even * self._stands_for)
        before = np.cumsum(weights) - weights
        before -= before[found.queries.searchsorted(found.queries)]

        is_true, count = _is_among(found, self._truth), len(self.queries)
        wanted, recalls = np.bincount(self._truth.queries, minlength=count), {}
        for factor in REFINE_FACTORS:
            is_hit = is_true & (before < self._k * (factor or 1) - 0.5)
            hits = np.bincount(found.queries[is_hit], minlength=count)
            recall = hits.sum() / wanted.sum()
            doubt = np.linalg.norm(hits - recall * wanted) / wanted.sum()
            recalls[factor] = float(recall), float(doubt)
        return recalls

    def milliseconds(self, setting: Setting) -> float:
        def timed(nprobes: int | None) -> float:
            return self._timed.milliseconds(
                self.queries, self._k, setting._replace(nprobes=nprobes)
            )

        if self._centroids is None:
            return timed(setting.nprobes)
        most = len(self._centroids)
        enlargement = self._stands_for * most / self._num_partitions
        nprobes = round((setting.nprobes or 1) * enlargement) or 1
        if nprobes <= most:
            return timed(nprobes)
        least, longest = timed(1), timed(most)
        return longest + max(longest - least, 0) * (nprobes - most) / max(most - 1, 1)


def _own_rows(near: Entries, search: ExactSearch, own_ids: NDArray[np.uint64]) -> Entries:
    """The row that each query was drawn from, and its copies, which any index would find."""
    own_costs = -np.vecdot(search.queries, search.queries) * search.metric.by_dot
    gaps = np.abs(near.costs - own_costs[near.queries])
    scales, close = np.zeros(len(own_ids)), near.places() <= _CLOSE * search.k
    np.maximum.at(scales, near.queries[close], gaps[close])
    own = Entries(np.arange(len(own_ids)), own_costs, own_ids)
    return Entries.joined([own, near.at(gaps <= _COPY * scales[near.queries])])


def _beyond_doubt(near: Entries, k: int, metric: Metric) -> Entries:
    """Each query's `k` nearest, less any that tie with the next, which would serve as well."""
    places, nexts = near.places(), np.full(near.queries.max(initial=0) + 1, np.inf)
    costs = near.costs[places == k]
    nexts[near.queries[places == k]] = costs - float32_tie(costs, metric)
    truth = near.at((places < k) & (near.costs < nexts[near.queries]))
    if not len(truth.row_ids):
        raise InvalidDataError(
            f"No query has neighbours that can be told from those past k={k}, so recall means "
            "nothing here; add rows, remove duplicate vectors, or raise k."
        )
    return truth


def _is_among(found: Entries, among: Entries) -> NDArray[np.bool_]:
    ids, numbers = np.unique(np.r_[found.row_ids, among.row_ids], return_inverse=True)
    keys = np.r_[found.queries, among.queries] * len(ids) + numbers
    return np.isin(keys[: len(found.queries)], keys[len(found.queries) :])
