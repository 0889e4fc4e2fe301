"""Exact nearest neighbours, of given queries or of every row."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import closing
from numbers import Real
from typing import Any

import pyarrow as pa

from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList
from lance_cuvs.build.resources import Resources
from lance_cuvs.lance_io.source import Dataset, Source
from lance_cuvs.lance_io.source.filtering import Filter, passing_rows
from lance_cuvs.lance_io.source.projection import Columns, Projection
from lance_cuvs.lance_io.source.queries import parse_searches, refuse_multivectors
from lance_cuvs.numerics.metric import parse_metric
from lance_cuvs.runtime.arguments import whole_number
from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.progress import Progress, reporting
from lance_cuvs.runtime.report import REPORT_KEY
from lance_cuvs.search.candidates import Candidates
from lance_cuvs.search.exact import ExactSearch, search_exactly
from lance_cuvs.search.self_join import SelfJoin

_EDGES = pa.schema({"_rowid": pa.uint64(), "neighbor": pa.uint64(), "_distance": pa.float64()})


def nearest_exact(
    dataset_uri: Dataset,
    column: str,
    queries: Any,
    *,
    k: int = 10,
    metric_type: str | None = None,
    filter: Filter = None,
    columns: Columns = None,
    max_distance: float | None = None,
    backend: str = "auto",
    storage_options: dict[str, str] | None = None,
    progress: Progress | bool | None = None,
    devices: DeviceList = None,
    memory_limit: Size = None,
    host_memory_limit: Size = None,
) -> pa.Table:
    """Find the `k` nearest rows to each query, exactly as float64 over every valid row does.

    The column is read once, in bounded memory, and no index is used. Rows that an index would
    leave out are never neighbours. Arguments not described here are as for `train_ivf`.

    Args:
        queries: `(queries, dimension)` in NumPy, Arrow or lists, or one vector. For a column of
            multivectors, a list of such matrices.
        k: The most neighbours of each query.
        filter: As for Lance's `to_table`. Only rows that pass it are neighbours.
        columns: The names of columns to return beside each neighbour. A dict renames them, as in
            `{"text": "query"}`.
        max_distance: The greatest `_distance` of a neighbour, which it may equal.

    Returns:
        `query` (its position), `_rowid`, `_distance` and the `columns`: query by query, nearest
        first, ties by row id. The distance is Lance's: the squared distance for L2, 1 - cosine,
        1 - dot, or the unequal bits. The schema's metadata has the report, as JSON, under
        `lance_cuvs.report`.
    """
    k, most = whole_number("k", k), _parse_distance(max_distance)
    asked = None if metric_type is None else parse_metric(metric_type)
    resources = Resources.parse(backend, devices, memory_limit, host_memory_limit)
    with reporting(progress) as report_progress:
        source = Source.open(dataset_uri, column, storage_options=storage_options)
        metric = source.column.metric(asked)
        vectors = parse_searches(queries, source.column, metric)
        projection = Projection(source.snapshot, columns, ["query", "_rowid", "_distance"])
        candidates = Candidates(source, metric, passing_rows(source.snapshot, filter))
        search = ExactSearch(candidates, vectors, min(k, candidates.most_rows), most)
        best, report = search_exactly(search, resources, report_progress)
    found = {
        "query": best.queries,
        "_rowid": best.row_ids,
        "_distance": metric.distances(best.costs),
    }
    return pa.table(found | projection.of(best.row_ids), metadata={REPORT_KEY: report.to_json()})


def knn_graph(
    dataset: Dataset,
    column: str | None = None,
    *,
    k: int = 10,
    metric_type: str | None = None,
    filter: Filter = None,
    max_distance: float | None = None,
    backend: str = "auto",
    storage_options: dict[str, str] | None = None,
    progress: Progress | bool | None = None,
    devices: DeviceList = None,
    memory_limit: Size = None,
    host_memory_limit: Size = None,
) -> pa.RecordBatchReader:
    """Find every row's `k` nearest other rows, exactly as float64 does.

    The search runs as the result is read, in bounded memory, on the version that is open now. Its
    time grows with the square of the rows. Arguments not described here are as for `nearest_exact`.

    Args:
        filter: Only rows that pass it have neighbours, or are any.
        devices: The GPUs that share the work; by default all.

    Returns:
        `_rowid`, its `neighbor`'s row id, and their `_distance`: row by row in the table's order,
        nearest first, ties by row id. No row's neighbours are split between batches. The report in
        the schema's metadata says where the search runs.
    """
    k, most = whole_number("k", k), _parse_distance(max_distance)
    asked = None if metric_type is None else parse_metric(metric_type)
    resources = Resources.parse(backend, devices, memory_limit, host_memory_limit)
    with reporting(progress):  # which refuses a bad one now, and not at the first read
        source = Source.open(dataset, column, storage_options=storage_options)
    refuse_multivectors(source.column, "knn_graph", "give its rows to nearest_exact as queries")
    metric = source.column.metric(asked)
    candidates = Candidates(source, metric, passing_rows(source.snapshot, filter))
    join = SelfJoin(candidates, k, most, resources)
    schema = _EDGES.with_metadata({REPORT_KEY: join.report().to_json()})

    def batches() -> Iterator[pa.RecordBatch]:
        with reporting(progress) as report_progress, closing(join.edges(report_progress)) as blocks:
            for row_ids, neighbours, costs in blocks:
                if len(costs):
                    yield pa.record_batch(
                        [row_ids, neighbours, metric.distances(costs)], schema=schema
                    )

    return pa.RecordBatchReader.from_batches(schema, batches())


def _parse_distance(max_distance: Any) -> float:
    if max_distance is None:
        return math.inf
    is_number = isinstance(max_distance, Real) and not isinstance(max_distance, bool)
    if not (is_number and max_distance > -math.inf):
        raise InvalidArgumentError(f"max_distance={max_distance!r} must be a number, such as 0.05.")
    if isinstance(max_distance, int):  # which may be past the largest float
        return float(min(max(max_distance, -sys.float_info.max), sys.float_info.max))
    return float(max_distance)
