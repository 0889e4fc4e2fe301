"""`evaluate_index`: the recall and time of Lance's searches, and the cheapest for a recall."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList
from lance_cuvs.build.resources import Resources
from lance_cuvs.evaluation.cheapest import SearchedIndex, try_for_recall
from lance_cuvs.evaluation.measured import LanceSearcher
from lance_cuvs.evaluation.recall import GroundTruth, QueryRequest
from lance_cuvs.evaluation.settings import (
    USUAL_NPROBES,
    Setting,
    SettingSearch,
    parse_setting_value,
    probe_steps,
)
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.lance_io.source import Dataset
from lance_cuvs.runtime.arguments import MAX_PARTITIONS, one_or_several, share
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
        "search_effort": pa.float64(),
        "quantized_refine_factor": pa.int64(),
        "approx_mode": pa.string(),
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
    search_effort: float | Iterable[float | None] | None = None,
    quantized_refine_factor: Settings = None,
    approx_mode: str | Iterable[str | None] | None = None,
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
            neighbours, so the recall is that of fresh queries. A multivector gives up to 32 of its
            vectors.
        nprobes: The partitions to probe, at most all. Like each of the next five, it is one value
            or several, and None leaves it to Lance.
        refine_factor: This many times `k` rows are ranked again, by their vectors.
        ef: For graphs, the width of a partition's search. It is at least `k` times
            `refine_factor`, or for multivectors `10 k`.
        search_effort: As in Lance's `nearest`. It takes the place of `nprobes`.
        quantized_refine_factor: As in Lance's `nearest`, for `IVF_RQ`.
        approx_mode: As in Lance's `nearest`: `fast`, `normal` or `accurate`.
        target_recall: Try settings until about the quickest that reaches this is found, in place of
            those six. The `nprobes` are then passed to Lance as `minimum_nprobes`.
        filter: As for Lance's `to_table`. It is applied before the search.
        column: The index's column, where the dataset has several vector indexes.
        name: The index's name, where its column has several.

    Returns:
        `nprobes`, `refine_factor`, `recall` at `k`, the median `milliseconds` of a warm search,
        and the other four settings, for each combination that was tried.
    """
    others = {
        "refine_factor": refine_factor, "ef": ef, "search_effort": search_effort,
        "quantized_refine_factor": quantized_refine_factor, "approx_mode": approx_mode,
    }  # fmt: skip
    settings = _combinations(nprobes, others)
    target = None if target_recall is None else share("target_recall", target_recall)
    given = [] if nprobes is USUAL_NPROBES else ["nprobes"]
    given += [name for name, value in others.items() if value is not None]
    if target and given:
        raise UsageError(f"target_recall finds the settings, so leave out {' and '.join(given)}.")
    asked = QueryRequest(queries, k, num_queries, seed, filter)
    resources = Resources.parse(backend, devices, memory_limit, host_memory_limit)
    with reporting(progress) as report_progress:
        index = OpenIndex.open(dataset, column, name, storage_options)
        for setting in settings:
            setting.check(index.entry.index_type, k, is_multivector=index.source.column.multivector)
        truth = GroundTruth(asked.trial(index.source, index.metric), resources, report_progress)
        # Lance's `nprobes` also caps the probes, so that a search with a filter can miss rows.
        argument = "minimum_nprobes" if target else "nprobes"
        search = SettingSearch(
            LanceSearcher(truth, index.source.snapshot, index.name, filter, argument)
        )
        most = _most_nprobes(index)
        if target:
            steps, searched = probe_steps(most), _searched(index, truth.search.k, filter)
            try_for_recall(search, searched, counting("measure", steps, report_progress), target)
            scores = [search.score(each) for each in search.recalls]
            report_progress("measure", len(steps), len(steps))
        else:
            capped = (
                each._replace(nprobes=each.nprobes and min(each.nprobes, most)) for each in settings
            )
            settings = [*dict.fromkeys(capped)]
            scores = [search.score(each) for each in counting("measure", settings, report_progress)]
    schema = _SCHEMA.with_metadata({REPORT_KEY: truth.report.to_json()})
    return pa.Table.from_pylist([each.as_row() for each in scores], schema)


def _combinations(nprobes: Any, others: dict[str, Any]) -> list[Setting]:
    """Return every combination of the values. One with a `search_effort` has no `nprobes`."""
    values = {}
    for name, given in ({"nprobes": nprobes} | others).items():
        parsed = {parse_setting_value(name, each) for each in one_or_several(name, given, "value")}
        values[name] = sorted(parsed, key=lambda each: (each is not None, each))
    settings = [Setting(*each) for each in product(*values.values())]
    if nprobes is USUAL_NPROBES or None in values["search_effort"]:
        settings = [
            each if each.search_effort is None else each._replace(nprobes=None) for each in settings
        ]
    return settings


def _searched(index: OpenIndex, k: int, filter: object) -> SearchedIndex:
    fragments = index.source.snapshot.dataset.get_fragments()
    has_deletions = any(each.metadata.deletion_file for each in fragments)
    return SearchedIndex(
        index.entry.index_type, index.entry.sizes.get("num_bits"), k,
        filter is not None or has_deletions, index.source.column.multivector,
    )  # fmt: skip


def _most_nprobes(index: OpenIndex) -> int:
    counts = [len(each.partition_sizes) for each in index.stored.values() if each.is_readable]
    return max(counts, default=MAX_PARTITIONS)
