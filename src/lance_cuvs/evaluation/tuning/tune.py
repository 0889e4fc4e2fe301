"""The call, and what the command adds to its table."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList
from lance_cuvs.build import planning as calls
from lance_cuvs.build.encode.shards import Resources
from lance_cuvs.evaluation.measured import Score
from lance_cuvs.evaluation.tuning.bench import MOST_QUERIES, Bench
from lance_cuvs.evaluation.tuning.candidates import Trainer, candidates
from lance_cuvs.evaluation.tuning.settings import SettingSearch
from lance_cuvs.lance_io.source import Dataset, Source
from lance_cuvs.lance_io.source.queries import draw_queries, parse_queries, refuse_multivectors
from lance_cuvs.lance_io.storage import scratch_folder
from lance_cuvs.model import Model
from lance_cuvs.numerics.metric import Metric, parse_metric
from lance_cuvs.runtime.arguments import whole_number
from lance_cuvs.runtime.errors import InvalidArgumentError, InvalidDataError, QualityWarning, warn
from lance_cuvs.runtime.progress import Progress, reporting
from lance_cuvs.runtime.wording import counted
from lance_cuvs.search.exact import ExactSearch
from lance_cuvs.segment.live import ColumnIndexes

Row = dict[str, Any]

SCHEMA = pa.schema(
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
    }
)
MAX_K = 1000
_MOST_BYTES, _MOST_ROWS, _MOST_CPU_ROWS, _FEWEST_ROWS = 2 << 30, 5 << 18, 1 << 18, 1000


def tune(
    dataset: Dataset,
    column: str,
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
        queries: By default 1,000 rows, none of which counts as its own neighbour.
        max_bytes_per_row: Try only indexes up to this size.
        max_rows: A larger table is tuned on about this many rows. By default 1,310,720 on a GPU
            and 262,144 on the CPU, within 2 GiB. Up to `7,500 * k` more may be needed.

    Returns:
        A row for each candidate that reaches the target, cheapest query first: `index_type`,
        `num_partitions`, `num_sub_vectors`, `num_bits` and `codes` for `build_segment`, `nprobes`
        and `refine_factor` for searching, `recall`, `milliseconds` and `bytes_per_row`. If none
        does, the table is empty, and a `QualityWarning` says what came nearest.
    """
    resources = calls.parse_resources(backend, devices, memory_limit, host_memory_limit)
    goal = Goal.parse(target_recall, metric_type, k, max_bytes_per_row, max_rows)
    with reporting(progress) as report_progress:
        source = Source.open(dataset, column, storage_options=storage_options)
        tuned = run_tuning(source, goal, queries, resources, report_progress)
    if not tuned.reaching:
        warn(QualityWarning, tuned.shortfall(goal))
    return pa.Table.from_pylist(tuned.reaching, SCHEMA)


@dataclass(frozen=True)
class Goal:
    recall: float
    metric: Metric | None
    k: int
    max_bytes_per_row: int | None
    max_rows: int | None

    @classmethod
    def parse(cls, recall: Any, metric: object, k: object, size: object, rows: object) -> Goal:
        if (
            isinstance(recall, bool)
            or not isinstance(recall, Real)
            or recall <= 0
            or not recall <= 1
        ):
            raise InvalidArgumentError(
                f"target_recall={recall!r} must be above 0 and at most 1, such as 0.9."
            )
        return cls(
            float(recall),
            None if metric is None else parse_metric(metric),
            whole_number("k", k, most=MAX_K),
            None if size is None else whole_number("max_bytes_per_row", size),
            None if rows is None else whole_number("max_rows", rows, least=_FEWEST_ROWS),
        )


@dataclass(frozen=True)
class Tuned:
    metric: Metric
    has_index: bool
    rows: int
    """That were copied."""
    is_sampled: bool
    num_queries: int
    reaching: list[Row]
    """Cheapest first."""
    timed: list[Row]
    """Every setting that was timed, with the best of each candidate that fell short."""

    @property
    def nearest(self) -> Row:
        return max(self.timed, key=lambda row: (row["recall"], -row["milliseconds"]))

    def shortfall(self, goal: Goal) -> str:
        row = self.nearest
        search = Score(*(row[name] for name in Score._fields)).setting
        remedy = "" if goal.max_bytes_per_row is None else " or raise max_bytes_per_row"
        return (
            f"No index reaches a recall of {goal.recall:g} beyond doubt. Nearest came "
            f"{label(row)}, with {row['recall']:.3f} at {search}; lower target_recall{remedy}."
        )


def label(row: Row) -> str:
    if row["index_type"] == "IVF_PQ":
        return f"IVF_PQ of {row['num_sub_vectors']} x {row['num_bits']} bits"
    if row["index_type"] == "IVF_RQ":
        return f"IVF_RQ of {counted(row['num_bits'], 'bit')}"
    return str(row["index_type"])


def run_tuning(
    source: Source, goal: Goal, queries: Any, resources: Resources, progress: Progress
) -> Tuned:
    refuse_multivectors(source.column)
    indexes = ColumnIndexes.of(source)
    metric = goal.metric or indexes.metric_for(None) or Metric.L2
    tried = candidates(source.column, goal.max_bytes_per_row)
    if queries is None:
        vectors, own_ids = draw_queries(source, metric, MOST_QUERIES, 0)
    else:
        vectors, own_ids = parse_queries(queries, source.column, metric), None
    order = np.random.default_rng(0).permutation(len(vectors))[:MOST_QUERIES]
    search = ExactSearch(source, metric, vectors[order], min(goal.k, max(source.num_rows, 1)))
    own_ids = None if own_ids is None else own_ids[order]

    trainer = Trainer(source, metric, resources)
    warn(QualityWarning, *trainer.warnings)
    rows = _MOST_CPU_ROWS if trainer.backend == "cpu" else _MOST_ROWS
    rows = goal.max_rows or min(rows, _MOST_BYTES // source.column.vector_bytes)
    reaching, timed, too_few = list[Row](), list[Row](), list[InvalidDataError]()
    with scratch_folder() as folder:
        count = trainer.num_partitions
        bench = Bench(search, own_ids, count, rows, folder, resources, progress)
        settings = SettingSearch(bench, count, goal.recall)
        for done, (quantizer, size) in enumerate(tried):
            progress("tune", done, len(tried))
            try:
                model = trainer.model(quantizer)
            except InvalidDataError as error:
                if not error.is_too_few_rows:
                    raise
                too_few.append(error)
                continue
            bench.use(model)
            best, scores = settings.run(is_exact=quantizer.index_type == "IVF_FLAT")
            timed += [_row(model, each, size) for each in scores]
            reaching += [_row(model, best, size)] if best else []
        progress("tune", len(tried), len(tried))
    if not timed:
        raise too_few[-1]
    reaching.sort(key=lambda row: row["milliseconds"])
    has_index, asked = bool(indexes.by_name), len(bench.queries)
    return Tuned(metric, has_index, bench.rows, bench.is_sampled, asked, reaching, timed)


def _row(model: Model, score: Score, bytes_per_row: int) -> Row:
    quantizer = model.quantizer
    return {
        "index_type": quantizer.index_type,
        "num_partitions": len(model.centroids),
        "num_sub_vectors": quantizer.num_sub_vectors,
        "num_bits": quantizer.num_bits,
        "codes": quantizer.codes,
        **score._asdict(),
        "bytes_per_row": bytes_per_row,
    }
