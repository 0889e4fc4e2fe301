"""Columns of plain lists, as pandas writes them, which Lance indexes only once they are cast."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from lance_cuvs.lance_io.source.batches import leaf_of
from lance_cuvs.lance_io.source.column import Field, find_field, list_depth
from lance_cuvs.lance_io.source.snapshot import Snapshot
from lance_cuvs.numerics.arrays import unchunked
from lance_cuvs.runtime.errors import InvalidColumnError

_ROWS_EXAMINED = 1024


def vector_field(snapshot: Snapshot, column: str | None) -> Field:
    """Find the column's field. Refuse a column of plain lists, giving the code that casts it."""
    field = find_field(snapshot.dataset.lance_schema, column)
    depth = list_depth(field.type)
    if not depth or "`" in field.names[0]:
        return field
    with snapshot.reading():
        table = snapshot.dataset.to_table([field.quoted_path], limit=_ROWS_EXAMINED)
    vectors = leaf_of(unchunked(table.column(0)))
    if depth == 2:
        vectors = vectors.flatten()
    lengths = sorted(pc.unique(vectors.value_lengths().drop_null()).to_pylist())
    problem = f"Column {field.path!r} has type {field.type}, which Lance cannot index"
    if len(lengths) > 1:
        raise InvalidColumnError(
            f"{problem}, and its lists have from {lengths[0]:,} to {lengths[-1]:,} values; make "
            "them equally long, or null where a row has no vector, and write it again."
        )
    # Python's floats become float64, though embeddings have no more than float32's precision.
    element = "float16" if pa.types.is_float16(vectors.type.value_type) else "float32"
    kind = f"pa.list_(pa.{element}(), {lengths[0] if lengths else 'dimension'})"
    if depth == 2:
        kind = f"pa.list_({kind})"
    raise InvalidColumnError(
        f"{problem}; cast it in place, with pyarrow imported as pa: "
        f"dataset.alter_columns({{'path': {field.path!r}, 'data_type': {kind}}})"
    )
