"""Tuning: trying each candidate index on a copy, and finding its cheapest search for a recall."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from lance_cuvs.build.resources import Resources
from lance_cuvs.evaluation.recall import Recall, Trial
from lance_cuvs.evaluation.settings import Score, Setting, SettingSearch, probe_steps
from lance_cuvs.evaluation.tuning.bench import TUNED_FACTORS, Bench
from lance_cuvs.evaluation.tuning.candidates import CandidateTrainer, candidates
from lance_cuvs.lance_io.storage import scratch_folder
from lance_cuvs.model import Model
from lance_cuvs.runtime.errors import InvalidDataError, QualityWarning, warn
from lance_cuvs.runtime.progress import Progress, counting

Row = dict[str, Any]
"""A candidate and a setting, with the columns of `tune`'s table."""

_MOST_BYTES, _MOST_ROWS, _MOST_CPU_ROWS = 2 << 30, 5 << 18, 1 << 18
_FURTHER_STEPS = 6
"""The steps of `nprobes` that later candidates try: at 8 times the probes, codes limit recall."""


@dataclass(frozen=True)
class Goal:
    recall: float
    max_bytes_per_row: int | None
    max_rows: int | None

    def is_reached(self, recall: Recall) -> bool:
        """Whether a measured recall beats the goal by a standard error, so a build should too."""
        return recall.value - recall.standard_error >= self.recall


@dataclass(frozen=True)
class Tuned:
    sampled_rows: int | None
    """The number of rows in the scratch copy, or None if the whole table was copied."""
    num_queries: int
    reaching: list[Row]
    """The cheapest search of each candidate that reaches the goal, quickest first."""
    timed: list[Row]
    """Every setting that was timed, with the best of each candidate that fell short."""


def run_tuning(trial: Trial, goal: Goal, resources: Resources, progress: Progress) -> Tuned:
    with ExitStack() as residence:
        return _tune(trial, goal, resources, progress, residence)


def _tune(
    trial: Trial, goal: Goal, resources: Resources, progress: Progress, residence: ExitStack
) -> Tuned:
    source = trial.search.source
    tried = candidates(source.column, goal.max_bytes_per_row)
    trainer = CandidateTrainer(source, trial.search.metric, resources, residence)
    resources = replace(resources, limits=resources.limits.beside(source.shelf))
    warn(QualityWarning, *trainer.warnings)
    rows = _MOST_CPU_ROWS if trainer.backend == "cpu" else _MOST_ROWS
    rows = goal.max_rows or min(rows, _MOST_BYTES // source.column.vector_bytes)

    reaching, timed, too_few = list[Row](), list[Row](), list[InvalidDataError]()
    steps = probe_steps(trainer.num_partitions)
    with scratch_folder() as folder:
        bench = Bench(trial, trainer.num_partitions, rows, folder, resources, progress)
        progress("tune", 0, len(tried))
        for candidate in counting("tune", tried, progress):
            try:
                model = trainer.model(candidate)
            except InvalidDataError as error:
                if not error.is_too_few_rows:
                    raise
                too_few.append(error)
                continue
            bench.use(model)
            search = SettingSearch(bench)
            if model.graph:
                best = _cheapest_in_graphs(search, model, trial.search.k, goal)
            else:
                # Candidates come largest first, so after misses alone another is likely.
                best = _cheapest(search, model, steps, goal, is_likely=bool(reaching or not timed))
                if best and not reaching:
                    # Candidates have much the same partitions, so no later one needs fewer probes.
                    fewest = min(each.nprobes or 1 for each in search.scores)
                    steps = steps[steps.index(fewest) :][: 1 + _FURTHER_STEPS]
            timed += [_row(model, each, candidate.bytes_per_row) for each in search.scores.values()]
            reaching += [_row(model, best, candidate.bytes_per_row)] if best else []
    if not timed:
        raise too_few[-1]
    reaching.sort(key=lambda row: row["milliseconds"])
    return Tuned(bench.rows if bench.is_sampled else None, len(bench.queries), reaching, timed)


def _cheapest(
    search: SettingSearch, model: Model, steps: list[int], goal: Goal, *, is_likely: bool
) -> Score | None:
    """Return a candidate's cheapest search. Unless that `is_likely`, try the dearest first."""
    factors = [None] if model.quantizer.index_type == "IVF_FLAT" else TUNED_FACTORS
    dearest, best = Setting(steps[-1], factors[-1]), None
    if is_likely or goal.is_reached(search.recall(dearest)):
        best = search.cheapest(steps, factors, goal.is_reached)
    if best is None:
        search.score(dearest)
    return best


def _cheapest_in_graphs(search: SettingSearch, model: Model, k: int, goal: Goal) -> Score | None:
    steps = probe_steps(len(model.centroids))
    best = search.cheapest_in_graphs(steps, TUNED_FACTORS, k, goal.is_reached)
    if best is None:
        search.score(max(search.recalls, key=lambda each: search.recalls[each].value))
    return best


def _row(model: Model, score: Score, bytes_per_row: int) -> Row:
    quantizer = model.quantizer
    return {
        "index_type": model.shape.index_type,
        "num_partitions": len(model.centroids),
        "num_sub_vectors": quantizer.num_sub_vectors,
        "num_bits": quantizer.num_bits,
        "codes": quantizer.codes,
        **{name: getattr(score.setting, name) for name in ("nprobes", "refine_factor", "ef")},
        "recall": score.recall,
        "milliseconds": score.milliseconds,
        "bytes_per_row": bytes_per_row,
    }
