"""`evaluate_index`: the recall and time of Lance's searches, and the cheapest for a recall."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import product
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList
from lance_cuvs.build.resources import Resources
from lance_cuvs.evaluation.measured import LanceSearcher
from lance_cuvs.evaluation.recall import GroundTruth, QueryRequest, Recall
from lance_cuvs.evaluation.settings import (
    MAX_EF,
    MAX_REFINE_FACTOR,
    REFINE_FACTORS,
    USUAL_NPROBES,
    Setting,
    SettingSearch,
    probe_steps,
    require_graphs_for,
)
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.lance_io.source import Dataset
from lance_cuvs.model.index_types import has_graph, plain_type
from lance_cuvs.runtime.arguments import MAX_PARTITIONS, one_or_several, share, whole_number
from lance_cuvs.runtime.errors import UsageError
from lance_cuvs.runtime.progress import Progress, counting, reporting
from lance_cuvs.runtime.report import REPORT_KEY

Settings = int | Iterable[int | None] | None

_SCHEMA = pa.schema(
    {
        "nprobes": pa.int64(),
        "refine_factor": pa.int64(),
        "recall": pa.float64(),
        "milliseconds": pa.float64(),
        "ef": pa.int64(),
    }
)


def evaluate_index(
    dataset: Dataset,
    queries: Any = None,
    k: int = 10,
    *,
    nprobes: Settings = USUAL_NPROBES,
    refine_factor: Settings = None,
    ef: Settings = None,
    target_recall: float | None = None,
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
        queries: By default `num_queries` rows. Neither a row nor its near copies count as its
            neighbours, so the recall is that of fresh queries.
        nprobes, refine_factor, ef: One value or several. None leaves it to Lance. No more
            partitions are probed than there are. `ef`, for graphs, is the width of a partition's
            search, and at least `k` times `refine_factor`.
        target_recall: Try settings until about the quickest that reaches this is found, in place of
            those three. The `nprobes` are then passed to Lance as `minimum_nprobes`.
        filter: As for Lance's `to_table`. It is applied before the search.
        column, name: Which index, where the dataset has several vector indexes.

    Returns:
        `nprobes`, `refine_factor`, `recall` at `k`, the median `milliseconds` of a warm search,
        and `ef`, for each setting that was tried.
    """
    probes = _parse_settings("nprobes", nprobes)
    factors = _parse_settings("refine_factor", refine_factor, MAX_REFINE_FACTOR)
    widths = _parse_settings("ef", ef, MAX_EF)
    target = None if target_recall is None else share("target_recall", target_recall)
    if target and (nprobes is not USUAL_NPROBES or refine_factor is not None or ef is not None):
        raise UsageError(
            "target_recall finds the settings, so leave out nprobes, refine_factor and ef."
        )
    asked = QueryRequest(queries, k, num_queries, seed, filter)
    for factor, width in product(factors, widths):
        Setting(None, factor, width).require_allowing(k)
    resources = Resources.parse(backend, devices, memory_limit, host_memory_limit)
    with reporting(progress) as report_progress:
        index = OpenIndex.open(dataset, column, name, storage_options)
        require_graphs_for(widths[-1], index.entry.index_type)
        truth = GroundTruth(asked.trial(index.source, index.metric), resources, report_progress)
        # Lance's `nprobes` also caps the probes, so that a search with a filter can miss rows.
        argument = "minimum_nprobes" if target else "nprobes"
        search = SettingSearch(
            LanceSearcher(truth, index.source.snapshot, index.name, filter, argument)
        )
        most = _most_nprobes(index)
        if target:
            steps, index_type = probe_steps(most), index.entry.index_type
            factors = [None] if plain_type(index_type) == "IVF_FLAT" else [*REFINE_FACTORS]
            counted, reaches = counting("measure", steps, report_progress), _reaching(target)
            if has_graph(index_type):
                search.cheapest_in_graphs(counted, factors, truth.search.k, reaches)
            else:
                search.cheapest(counted, factors, reaches)
            scores = [search.score(each) for each in search.recalls]
            report_progress("measure", len(steps), len(steps))
        else:
            probes = [*dict.fromkeys(each and min(each, most) for each in probes)]
            settings = [Setting(*each) for each in product(probes, factors, widths)]
            scores = [search.score(each) for each in counting("measure", settings, report_progress)]
    schema = _SCHEMA.with_metadata({REPORT_KEY: truth.report.to_json()})
    return pa.Table.from_pylist([each._asdict() for each in scores], schema)


def _reaching(target: float) -> Callable[[Recall], bool]:
    return lambda recall: recall.value >= target


def _parse_settings(name: str, values: Any, most: int | None = None) -> list[int | None]:
    given = {
        None if each is None else whole_number(name, each, most=most)
        for each in one_or_several(name, values, "value")
    }
    return sorted(given, key=lambda each: each or 0)


def _most_nprobes(index: OpenIndex) -> int:
    counts = [len(each.partition_sizes) for each in index.stored.values() if each.is_readable]
    return max(counts, default=MAX_PARTITIONS)
