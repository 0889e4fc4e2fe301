"""Query vectors: those that the caller gives, or rows drawn from the dataset."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.lance_io.source import Source, VectorColumn
from lance_cuvs.lance_io.source.drawing import draw_rows
from lance_cuvs.numerics.matrices import to_bytes_matrix, to_matrix
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.multivectors import Multivectors
from lance_cuvs.numerics.screening import MAX_MAGNITUDE, RowStatus, screen
from lance_cuvs.runtime.arguments import one_or_several
from lance_cuvs.runtime.errors import InvalidArgumentError, InvalidColumnError, InvalidDataError

MAX_QUERIES = 1 << 22
_MOST_DRAWN_VECTORS = 32
"""The most vectors in a query that is drawn from multivectors, which is ColBERT's number."""

_FAULTS = {
    RowStatus.NON_FINITE: "holds NaN, infinity or a null component",
    RowStatus.ZERO_NORM: "is a zero vector, which has no cosine distance",
    RowStatus.TOO_LARGE: f"is longer than {MAX_MAGNITUDE:g}, so its distances overflow float64",
}


def refuse_multivectors(column: VectorColumn, call: str, remedy: str) -> None:
    if column.multivector:
        raise InvalidColumnError(
            f"Column {column.path!r} holds several vectors a row, which {call} does not take; "
            f"{remedy}."
        )


def parse_queries(queries: Any, column: VectorColumn, metric: Metric) -> NDArray[Any]:
    """Check the caller's queries, and return them as `(queries, dimension)`: floats, or bytes."""
    if metric.on_bits:
        matrix, nulls = to_bytes_matrix("queries", queries)
    else:
        matrix, nulls = to_matrix("queries", queries, takes_integers=True)
    if matrix.ndim not in (1, 2) or matrix.shape[-1] != column.dimension or not matrix.size:
        packing = ", with 8 bits to a byte" if metric.on_bits else ""
        raise InvalidArgumentError(
            f"queries has shape {matrix.shape}, but column {column.path!r} has dimension "
            f"{column.dimension}; pass one or more vectors as (queries, {column.dimension})"
            f"{packing}."
        )
    matrix = np.atleast_2d(matrix)
    _require_few(len(matrix))
    if nulls is not None:
        raise InvalidArgumentError(f"Query {nulls.argmax()} is null; repair or remove it.")
    _require_valid(screen(matrix, metric), np.arange(len(matrix)))
    return np.ascontiguousarray(matrix)


def parse_searches(
    queries: Any, column: VectorColumn, metric: Metric
) -> NDArray[Any] | Multivectors:
    """Check queries as `parse_queries` does. For multivectors, each has several vectors too."""
    if not column.multivector:
        return parse_queries(queries, column, metric)
    is_arrow = isinstance(queries, pa.Array | pa.ChunkedArray)
    given = queries.to_pylist() if is_arrow else one_or_several("queries", queries, "query")
    for place in (place for place, each in enumerate(given) if each is None):
        raise InvalidArgumentError(f"Query {place} is null; repair or remove it.")
    groups = [to_matrix("A query", each, takes_integers=True)[0] for each in given]
    if not groups or any(not each.size or each.shape[1:] != (column.dimension,) for each in groups):
        raise InvalidArgumentError(
            f"Column {column.path!r} holds several vectors a row, so each query must be a matrix "
            f"(vectors, {column.dimension}); pass a list of those, or for one query [matrix]."
        )
    vectors = np.concatenate(groups)
    _require_few(len(vectors))
    _require_valid(screen(vectors, metric), np.repeat(range(len(groups)), [*map(len, groups)]))
    return Multivectors.of(groups)


def draw_queries(
    source: Source, metric: Metric, count: int, seed: int
) -> tuple[NDArray[Any] | Multivectors, NDArray[np.uint64]]:
    """Draw valid rows as queries, and return them with their row ids."""
    whole = source.column.multivector
    rows, row_ids = draw_rows(source, metric, count, seed, most_reads=source.num_rows, whole=whole)
    if not len(rows):
        raise InvalidDataError(
            f"There are no valid rows to draw queries from, in {source.snapshot}."
        )
    if not whole:
        return rows, row_ids
    row_ids, firsts = np.unique(row_ids, return_index=True)
    groups = np.split(rows, np.sort(firsts)[1:])
    thinned = [each[:: -(-len(each) // _MOST_DRAWN_VECTORS)] for each in groups]
    return Multivectors.of(thinned), row_ids[firsts.argsort()]


def _require_few(count: int) -> None:
    if count > MAX_QUERIES:
        raise InvalidArgumentError(
            f"{count:,} queries are past the limit; pass at most {MAX_QUERIES:,} at a time."
        )


def _require_valid(status: NDArray[np.uint8], queries: NDArray[np.intp]) -> None:
    if len(faulty := np.flatnonzero(status)):
        fault = _FAULTS[RowStatus(status[faulty[0]])]
        raise InvalidArgumentError(f"Query {queries[faulty[0]]} {fault}; repair or remove it.")
