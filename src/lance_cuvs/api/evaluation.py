"""`evaluate_index`: the recall and the time of Lance's searches, and the cheapest that suffice."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from typing import Any

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lance_cuvs.backends.memory import Limits, Size
from lance_cuvs.backends.request import DeviceList, Request
from lance_cuvs.evaluation.measured import Score, Scorer, Setting, Trial
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.lance_io.source import Dataset, Source
from lance_cuvs.lance_io.source.queries import (
    MAX_QUERIES,
    draw_queries,
    parse_queries,
    refuse_multivectors,
)
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.arguments import MAX_PARTITIONS, one_or_several, whole_number
from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.progress import Progress, reporting
from lance_cuvs.runtime.report import REPORT_KEY
from lance_cuvs.search.exact import ExactSearch

Settings = int | Iterable[int | None] | None

_SCHEMA = pa.schema(
    {
        "nprobes": pa.int64(),
        "refine_factor": pa.int64(),
        "recall": pa.float64(),
        "milliseconds": pa.float64(),
    }
)
MAX_NPROBES, MAX_REFINE_FACTOR = 2**32 - 1, 1 << 20
_REFINE_FACTORS = (None, 2, 3, 5, 10, 20, 50)
_MOST_NPROBES = 2048


def evaluate_index(
    dataset: Dataset,
    queries: Any = None,
    k: int = 10,
    *,
    nprobes: Settings = (1, 2, 4, 8, 16, 32, 64, 128),
    refine_factor: Settings = None,
    filter: str | pc.Expression | None = None,
    column: str | None = None,
    name: str | None = None,
    num_queries: int = 500,
    seed: int = 0,
    backend: str = "auto",
    storage_options: dict[str, str] | None = None,
    progress: Progress | bool | None = None,
    devices: DeviceList = None,
    memory_limit: Size = None,
    host_memory_limit: Size = None,
) -> pa.Table:
    """Have Lance search the live index, of any type, and score it against exact neighbours.

    The column is read once. Unindexed rows are searched as Lance searches them, by brute force.
    Arguments not described here are as for `nearest_exact`.

    Args:
        queries: By default `num_queries` rows, none of which counts as its own neighbour.
        nprobes, refine_factor: One value or several. None leaves it to Lance. No more partitions
            are probed than there are.
        filter: As for Lance's `to_table`. It is applied before the search.
        column, name: Which index, where the dataset has several vector indexes.

    Returns:
        `nprobes`, `refine_factor`, `recall` at `k`, and the median `milliseconds` of a warm search,
        for each combination.
    """
    probes = parse_settings("nprobes", nprobes)
    factors = parse_settings("refine_factor", refine_factor, MAX_REFINE_FACTOR)
    request, limits = Request.parse(backend, devices), Limits.parse(memory_limit, host_memory_limit)
    with reporting(progress) as report_progress:
        index = OpenIndex.open(dataset, column, name, storage_options)
        trial = plan_trial(index, queries, k, filter, num_queries, seed)
        scorer, most = Scorer(trial, request, limits, report_progress), _most_nprobes(index)
        probes = list(dict.fromkeys(each and min(each, most) for each in probes))
        settings, scores = [Setting(*each) for each in product(probes, factors)], []
        for setting in settings:
            scores.append(scorer.score(setting)._asdict())
            report_progress("measure", len(scores), len(settings))
    return pa.Table.from_pylist(
        scores, _SCHEMA.with_metadata({REPORT_KEY: scorer.report.to_json()})
    )


def parse_settings(name: str, values: Any, most: int | None = None) -> list[int | None]:
    given = {
        None if each is None else whole_number(name, each, most=most)
        for each in one_or_several(name, values, "value")
    }
    return sorted(given, key=lambda each: each or 0)


def check_trial(
    source: Source, queries: Any = None, k: int = 10, filter: object = None, num_queries: int = 500
) -> None:
    """Reads no rows."""
    refuse_multivectors(source.column)
    whole_number("k", k)
    whole_number("num_queries", num_queries, most=MAX_QUERIES)
    if queries is not None:
        parse_queries(queries, source.column, Metric.L2)
    if filter is not None:
        _passing(source, filter)


def plan_trial(
    index: OpenIndex,
    queries: Any = None,
    k: int = 10,
    filter: object = None,
    num_queries: int = 500,
    seed: int = 0,
) -> Trial:
    source, metric = index.source, index.metric
    check_trial(source, queries, k, filter, num_queries)
    k, seed = min(int(k), max(source.num_rows, 1)), whole_number("seed", seed, least=0)
    options: dict[str, Any] = {}
    among = None
    if filter is not None:
        options = {"filter": filter, "prefilter": True}
        with source.snapshot.reading():
            among = np.sort(_passing(source, filter).to_table()["_rowid"].to_numpy())
    if index.has_rivals:
        # Lance would take the oldest index. With the fragments named, it adds the unindexed.
        fragments = source.snapshot.dataset.get_fragments()
        options |= {"index_segments": [*index.stored], "fragments": fragments, "prefilter": True}
    if queries is None:
        vectors, own_ids = draw_queries(source, metric, int(num_queries), seed)
    else:
        vectors, own_ids = parse_queries(queries, source.column, metric), None
    return Trial(ExactSearch(source, metric, vectors, k, among), own_ids, source.snapshot, options)


def search_settings(
    index: OpenIndex, scorer: Scorer, target: float, progress: Progress
) -> list[Score]:
    """Score enough settings to find about the cheapest that reaches `target`, if any does.

    Recall and time both rise with either setting. So the fewest probes are those that suffice
    with the most refining, and each further step in probes is tried only with less refining.
    """
    steps = probe_steps(_most_nprobes(index))
    factors = [None] if index.live.index_type == "IVF_FLAT" else list(_REFINE_FACTORS)
    scores: list[Score] = []
    for done, nprobes in enumerate(steps):
        progress("measure", done, len(steps))
        while factors:
            scores.append(scorer.score(Setting(nprobes, factors[-1])))
            if scores[-1].recall < target:
                break
            factors.pop()
        best = cheapest(scores, target)
        if not factors or (best and scores[-1].milliseconds > best.milliseconds):
            break
    progress("measure", len(steps), len(steps))
    return scores


def probe_steps(num_partitions: int) -> list[int]:
    most = min(num_partitions, _MOST_NPROBES)
    return sorted({min(round(2 ** (step / 2)), most) for step in range(2 * most.bit_length() + 1)})


def cheapest(scores: list[Score], target: float) -> Score | None:
    enough = (each for each in scores if each.recall >= target)
    return min(enough, key=lambda each: each.milliseconds, default=None)


def _most_nprobes(index: OpenIndex) -> int:
    counts = [len(each.partition_sizes) for each in index.stored.values() if each.is_readable]
    return max(counts, default=MAX_PARTITIONS)


def _passing(source: Source, filter: object) -> lance.LanceScanner:
    if not isinstance(filter, str | pc.Expression):
        raise InvalidArgumentError(f"filter={filter!r} must be SQL, such as \"label = 'a'\".")
    try:
        scanner = source.snapshot.dataset.scanner([], filter=filter, with_row_id=True)
        scanner.explain_plan()
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"Lance does not take filter={filter!r}: {error}") from None
    return scanner
