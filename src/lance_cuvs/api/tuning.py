"""`tune`: the index and the search that reach a recall soonest."""

from __future__ import annotations

import json
from typing import Any

import pyarrow as pa

from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList
from lance_cuvs.build.resources import Resources
from lance_cuvs.evaluation.recall import QueryRequest
from lance_cuvs.evaluation.settings import Setting
from lance_cuvs.evaluation.tuning import Goal, run_tuning
from lance_cuvs.evaluation.tuning.bench import MOST_QUERIES
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Dataset, Source
from lance_cuvs.lance_io.source.queries import refuse_multivectors
from lance_cuvs.numerics.metric import parse_metric
from lance_cuvs.runtime.arguments import optional_number, share, whole_number
from lance_cuvs.runtime.errors import QualityWarning, warn
from lance_cuvs.runtime.progress import Progress, reporting
from lance_cuvs.runtime.wording import candidate_name
from lance_cuvs.segment.live import ColumnIndexes

_MAX_K, _FEWEST_ROWS = 1000, 1000
_SCHEMA = pa.schema(
    {
        "index_type": pa.string(),
        "num_partitions": pa.int64(),
        "num_sub_vectors": pa.int64(),
        "num_bits": pa.int64(),
        "codes": pa.string(),
        "nprobes": pa.int64(),
        "refine_factor": pa.int64(),
        "recall": pa.float64(),
        "milliseconds": pa.float64(),
        "bytes_per_row": pa.int64(),
        "ef": pa.int64(),
    }
)


def tune(
    dataset: Dataset,
    column: str | None = None,
    *,
    target_recall: float,
    metric_type: str | None = None,
    k: int = 10,
    queries: Any = None,
    max_bytes_per_row: int | None = None,
    max_rows: int | None = None,
    backend: str = "auto",
    storage_options: dict[str, str] | None = None,
    progress: Progress | bool | None = None,
    devices: DeviceList = None,
    memory_limit: Size = None,
    host_memory_limit: Size = None,
) -> pa.Table:
    """Try a handful of index types and sizes, and find each one's cheapest search for a recall.

    The dataset is only read: Lance searches a copy in a temporary folder. Arguments not described
    here are as for `train_ivf`.

    Args:
        target_recall: At `k`, such as 0.9.
        metric_type: By default that of the column's vector index, or else `L2`.
        queries: By default 1,000 rows, drawn and scored as by `evaluate_index`.
        max_bytes_per_row: Try only indexes up to this size.
        max_rows: A larger table is tuned on about this many rows. By default 1,310,720 on a GPU
            and 262,144 on the CPU, within 2 GiB. Up to `7,500 * k` more may be needed.

    Returns:
        A row for each candidate that reaches the target, cheapest query first: `index_type`,
        `num_partitions`, `num_sub_vectors`, `num_bits` and `codes` for `build_segment`, `nprobes`,
        `refine_factor` and `ef` for searching, `recall`, `milliseconds` and `bytes_per_row`. If
        none does, the table is empty, and a `QualityWarning` says what came nearest. The schema's
        metadata has JSON under `lance_cuvs.tuning`: what was measured, and all that was `timed`.
    """
    resources = Resources.parse(backend, devices, memory_limit, host_memory_limit)
    goal = Goal(
        share("target_recall", target_recall),
        optional_number("max_bytes_per_row", max_bytes_per_row),
        optional_number("max_rows", max_rows, least=_FEWEST_ROWS),
    )
    metric = None if metric_type is None else parse_metric(metric_type)
    asked = QueryRequest(queries, whole_number("k", k, most=_MAX_K), MOST_QUERIES)
    with reporting(progress) as report_progress:
        source = Source.open(dataset, column, storage_options=storage_options)
        indexes = ColumnIndexes.of(source)
        refuse_multivectors(source.column, "tune", "build an index, and use evaluate_index")
        metric = source.column.metric(metric or indexes.metric_for(None))
        tuned = run_tuning(asked.trial(source, metric), goal, resources, report_progress)

    nearest = shortfall = None
    if not tuned.reaching:
        nearest = max(tuned.timed, key=lambda row: (row["recall"], -row["milliseconds"]))
        setting = Setting(nearest["nprobes"], nearest["refine_factor"], nearest["ef"])
        remedy = "" if max_bytes_per_row is None else " or raise max_bytes_per_row"
        shortfall = (
            f"No index reaches a recall of {goal.recall:g} beyond doubt. Nearest came "
            f"{candidate_name(nearest)}, with {nearest['recall']:.3f} at "
            f"{setting}; lower target_recall{remedy}."
        )
        warn(QualityWarning, shortfall)
    details = {
        "dataset_uri": storage.canonical(source.uri),
        "dataset_version": source.version,
        "column": source.column.path,
        "metric_type": metric.value,
        "has_index": bool(indexes.by_name),
        "k": asked.k,
        "num_queries": tuned.num_queries,
        "sampled_rows": tuned.sampled_rows,
        "timed": tuned.timed,
        "nearest": nearest,
        "shortfall": shortfall,
    }
    schema = _SCHEMA.with_metadata({"lance_cuvs.tuning": json.dumps(details)})
    return pa.Table.from_pylist(tuned.reaching, schema)
