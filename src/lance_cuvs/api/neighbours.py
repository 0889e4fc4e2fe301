"""Exact nearest neighbours: the ground truth against which an index is scored."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList
from lance_cuvs.build.resources import Resources
from lance_cuvs.lance_io.source import Dataset, Source
from lance_cuvs.lance_io.source.queries import parse_queries, refuse_multivectors
from lance_cuvs.numerics.metric import parse_metric
from lance_cuvs.runtime.arguments import whole_number
from lance_cuvs.runtime.progress import Progress, reporting
from lance_cuvs.runtime.report import REPORT_KEY
from lance_cuvs.search.exact import ExactSearch, search_exactly


def nearest_exact(
    dataset_uri: Dataset,
    column: str,
    queries: Any,
    *,
    k: int = 10,
    metric_type: str = "L2",
    backend: str = "auto",
    storage_options: dict[str, str] | None = None,
    progress: Progress | bool | None = None,
    devices: DeviceList = None,
    memory_limit: Size = None,
    host_memory_limit: Size = None,
) -> pa.Table:
    """Find the `k` nearest rows to each query, exactly as float64 over every valid row does.

    The column is read once, in bounded memory, and no index is used. Rows that an index would
    leave out are never neighbours. Arguments not described here are as for `train_ivf_pq`.

    Args:
        queries: `(queries, dimension)` in NumPy, Arrow or lists, or one vector.
        k: Each query gets fewer only if the column has fewer valid rows.

    Returns:
        `query` (its position), `_rowid` and `_distance`: query by query, nearest first, ties by
        row id. The distance is Lance's: the squared distance for L2, 1 - cosine, or 1 - dot. The
        schema's metadata has the report, as JSON, under `lance_cuvs.report`.
    """
    metric, k = parse_metric(metric_type), whole_number("k", k)
    resources = Resources.parse(backend, devices, memory_limit, host_memory_limit)
    with reporting(progress) as report_progress:
        source = Source.open(dataset_uri, column, storage_options=storage_options)
        refuse_multivectors(source.column)
        vectors = parse_queries(queries, source.column, metric)
        search = ExactSearch(source, metric, vectors, min(k, max(source.num_rows, 1)))
        best, report = search_exactly(search, resources, report_progress)
    return pa.table(
        {"query": best.queries, "_rowid": best.row_ids, "_distance": metric.distances(best.costs)},
        metadata={REPORT_KEY: report.to_json()},
    )
