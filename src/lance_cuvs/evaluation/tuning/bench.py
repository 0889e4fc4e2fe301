"""Estimating a candidate's recall and time on the whole table, from a copy of all or part of it.

An even sample would mislead: its neighbours are farther apart, and easier to tell from each other.
So the copy of a large table has every query's own neighbourhood whole, and an even sample for the
rest, each row of which stands for several. Its index has the whole table's centroids. Times come
from a second copy, with only the even sample, in partitions of the true size. A graph's time hardly
depends on its size, so that is taken on the first copy.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from lance_cuvs.build.resources import Resources
from lance_cuvs.build.train import TrainingJob, train
from lance_cuvs.evaluation.recall import GroundTruth, Recall, Trial
from lance_cuvs.evaluation.settings import REFINE_FACTORS, Setting
from lance_cuvs.evaluation.tuning.scratch import ScratchTable, rows_at, rows_with
from lance_cuvs.lance_io.source.drawing import draw_positions
from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.search_codes import with_loss
from lance_cuvs.model.spec import ResolvedSpec
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.ranking import Entries
from lance_cuvs.runtime.progress import Progress, silent

TUNED_FACTORS = [each for each in REFINE_FACTORS if (each or 1) <= 20]
MOST_QUERIES = 1000
_FEWEST_QUERIES = 300
_NEIGHBOURHOOD = 25
"""The rows in a query's neighbourhood, as a multiple of `k`: more than any refining looks at."""
_FEWEST_TIMED_PARTITIONS = 4


class Bench:
    """Searches the copies with each candidate's model in turn. It is a `Searcher`."""

    def __init__(
        self,
        trial: Trial,
        num_partitions: int,
        max_rows: int,
        folder: Path,
        resources: Resources,
        progress: Progress,
    ) -> None:
        search, source = trial.search, trial.search.source
        self._k, self._resources, self._num_partitions = search.k, resources, num_partitions
        depth = _NEIGHBOURHOOD * search.k
        count = min(max(max_rows // 2 // depth, _FEWEST_QUERIES), len(search.queries), MOST_QUERIES)
        even_rows = max(max_rows - count * depth, max_rows // 2)
        self.is_sampled = source.num_rows > even_rows + count * depth
        if not self.is_sampled:
            depth, count, even_rows = 0, min(len(search.queries), MOST_QUERIES), source.num_rows
        order = np.random.default_rng(0).permutation(len(search.queries))[:count]
        self.queries = search.matrix[order]
        own_ids = None if trial.own_ids is None else trial.own_ids[order]
        trial = Trial(replace(search, queries=self.queries), own_ids)
        self._truth = GroundTruth(trial, resources, progress, depth + 1)

        rng = np.random.default_rng(0)
        positions = draw_positions(rng, source.num_rows, even_rows, np.empty(0, np.int64))
        self._timed = self._table = ScratchTable(
            folder / "even.lance", source, search.metric, rows_at(source, search.metric, positions)
        )
        self._stands_for, self._centroids = source.num_rows / len(positions), None
        if self.is_sampled:
            others = rows_with(source, np.setdiff1d(self._truth.near.row_ids, self._timed.row_ids))
            rows = chain(rows_at(source, search.metric, positions), others)
            self._table = ScratchTable(folder / "near.lance", source, search.metric, rows)
            self._centroids = self._fewer_centroids(search.metric)
        self.rows = len(self._table.row_ids)
        self._recalls: dict[Setting, dict[int | None, Recall]] = {}

    def _fewer_centroids(self, metric: Metric) -> Floats:
        count = max(round(self._num_partitions / self._stands_for), _FEWEST_TIMED_PARTITIONS)
        count = min(count, self._num_partitions, len(self._timed.row_ids))
        spec = ResolvedSpec(index_type="IVF_FLAT", metric_type=metric, num_partitions=count)
        training, _ = train(TrainingJob(self._timed.source, spec), self._resources, silent)
        return training.to_model().centroids

    def use(self, model: Model) -> None:
        self._recalls = {}
        self._table.index(model, self._resources)
        if self._centroids is not None and not model.graph:
            quick = replace(with_loss(model, None), centroids=self._centroids)
            self._timed.index(quick, self._resources)

    def recall(self, setting: Setting) -> Recall:
        if (unrefined := setting._replace(refine_factor=None)) not in self._recalls:
            self._recalls[unrefined] = self._recalls_by_factor(unrefined)
        return self._recalls[unrefined][setting.refine_factor]

    def _recalls_by_factor(self, setting: Setting) -> dict[int | None, Recall]:
        """Score every refine factor by one deep search, as refining finds any neighbour in it."""
        truth, deepest = self._truth, self._k * (TUNED_FACTORS[-1] or 1)
        # Rows that are only in another query's neighbourhood take up places.
        asked = deepest * (2 if self.is_sampled else 1) + int(truth.copy_counts.max())
        if setting.ef:  # which a query's own row must not narrow
            setting = setting._replace(ef=setting.ef + int(np.median(truth.copy_counts)))
        queries, row_ids = self._table.search(
            self.queries, min(asked, setting.ef or asked), setting
        )
        found = truth.without_copies(Entries(queries, np.zeros(len(queries)), row_ids))

        weights = np.ones(len(found.queries))
        if self.is_sampled:
            is_even = np.isin(found.row_ids, self._timed.row_ids)
            weights = np.where(found.is_among(truth.near), 1, is_even * self._stands_for)
        before = np.cumsum(weights) - weights
        before -= before[found.queries.searchsorted(found.queries)]
        is_true = truth.are_neighbours(found)
        return {
            factor: truth.recall_of_hits(
                found.at(is_true & (before < self._k * (factor or 1) - 0.5))
            )
            for factor in TUNED_FACTORS
        }

    def milliseconds(self, setting: Setting) -> float:
        def timed(nprobes: int | None) -> float:
            return self._timed.milliseconds(
                self.queries, self._k, setting._replace(nprobes=nprobes)
            )

        if setting.ef:
            return self._table.milliseconds(self.queries, self._k, setting)
        if self._centroids is None:
            return timed(setting.nprobes)
        most = len(self._centroids)
        enlargement = self._stands_for * most / self._num_partitions
        nprobes = round((setting.nprobes or 1) * enlargement) or 1
        if nprobes <= most:
            return timed(nprobes)
        least, longest = timed(1), timed(most)
        return longest + max(longest - least, 0) * (nprobes - most) / max(most - 1, 1)
