"""Query vectors: those that the caller gives, or rows drawn from the dataset."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.lance_io.source import Source, VectorColumn
from lance_cuvs.lance_io.source.drawing import draw_rows
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.matrices import to_matrix
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.screening import MAX_MAGNITUDE, RowStatus, screen, unit_rows
from lance_cuvs.runtime.arguments import MAX_PARTITIONS
from lance_cuvs.runtime.errors import InvalidArgumentError, InvalidColumnError, InvalidDataError

MAX_QUERIES = MAX_PARTITIONS
"""The most queries in a call. Backends treat queries as centroids, so the limit is the same."""

_FAULTS = {
    RowStatus.NON_FINITE: "holds NaN, infinity or a null component",
    RowStatus.ZERO_NORM: "is a zero vector, which has no cosine distance",
    RowStatus.TOO_LARGE: f"is longer than {MAX_MAGNITUDE:g}, so its distances overflow float64",
}


def refuse_multivectors(column: VectorColumn) -> None:
    if column.multivector:
        raise InvalidColumnError(
            f"Column {column.path!r} holds several vectors a row, for which exact neighbours and "
            "recall are not computed; search it with Lance, with and without use_index=False."
        )


def parse_queries(queries: Any, column: VectorColumn, metric: Metric) -> NDArray[np.float64]:
    """Check the caller's queries. Return `(queries, dimension)`, of unit length for cosine."""
    matrix, nulls = to_matrix("queries", queries, takes_integers=True)
    if matrix.ndim not in (1, 2) or matrix.shape[-1] != column.dimension or not matrix.size:
        raise InvalidArgumentError(
            f"queries has shape {matrix.shape}, but column {column.path!r} has dimension "
            f"{column.dimension}; pass one or more vectors as (queries, {column.dimension})."
        )
    matrix = np.atleast_2d(matrix)
    if len(matrix) > MAX_QUERIES:
        raise InvalidArgumentError(
            f"{len(matrix):,} queries are past the limit; pass at most {MAX_QUERIES:,} at a time."
        )
    if nulls is not None:
        raise InvalidArgumentError(f"Query {nulls.argmax()} is null; repair or remove it.")
    status = screen(matrix, metric)
    if len(faulty := np.flatnonzero(status)):
        fault = _FAULTS[RowStatus(status[faulty[0]])]
        raise InvalidArgumentError(f"Query {faulty[0]} {fault}; repair or remove it.")
    return _as_compared(matrix, metric)


def draw_queries(
    source: Source, metric: Metric, count: int, seed: int
) -> tuple[NDArray[np.float64], NDArray[np.uint64]]:
    """Draw valid rows as queries, of unit length for cosine. Return them and their row ids."""
    rows, row_ids = draw_rows(source, metric, count, seed, most_reads=source.num_rows)
    if not len(rows):
        raise InvalidDataError(
            f"There are no valid rows to draw queries from, in {source.snapshot}."
        )
    return _as_compared(rows, metric), row_ids


def _as_compared(rows: Floats, metric: Metric) -> NDArray[np.float64]:
    wide = np.ascontiguousarray(rows, np.float64)
    return unit_rows(wide) if metric.normalises else wide
