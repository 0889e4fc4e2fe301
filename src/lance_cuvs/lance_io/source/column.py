"""Finding the vector column, and refusing what Lance cannot index."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lance_cuvs.lance_io.source.batches import leaf_of
from lance_cuvs.lance_io.source.snapshot import Snapshot
from lance_cuvs.numerics.arrays import unchunked
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.arguments import MAX_DIMENSION
from lance_cuvs.runtime.errors import InvalidArgumentError, InvalidColumnError

_PACKED_KEYS = ("packed", "lance-encoding:packed")
_TRUE = ("true", "1", "yes", "on", "y")
_ROWS_EXAMINED = 1024


@dataclass(frozen=True)
class VectorColumn:
    path: str  # As Lance's `create_index` wants it.
    dimension: int
    dtype: np.dtype[Any]
    multivector: bool

    @property
    def vector_bytes(self) -> int:
        return self.dimension * self.dtype.itemsize

    @property
    def is_binary(self) -> bool:
        """Whether a vector is bytes, which Lance takes for bits. `dimension` counts the bytes."""
        return bool(self.dtype == np.uint8)

    @property
    def only_metric(self) -> Metric | None:
        return Metric.HAMMING if self.is_binary else Metric.COSINE if self.multivector else None

    def metric(self, asked: Metric | None = None) -> Metric:
        """Return the metric that was asked for, or the default. Raise if Lance cannot use it."""
        only = self.only_metric
        if asked is None or asked == only or not (only or asked.on_bits):
            return asked or only or Metric.L2
        if self.is_binary:
            raise InvalidArgumentError(
                f"Column {self.path!r} holds uint8, which Lance takes for bits and compares only "
                f'by hamming distance, not {asked}; pass metric_type="hamming", or if each byte is '
                "a number of its own, write the column again as floats."
            )
        if self.multivector:
            raise InvalidArgumentError(
                f"Column {self.path!r} holds multivectors, which Lance indexes only by cosine, not "
                f'{asked}; pass metric_type="cosine".'
            )
        raise InvalidArgumentError(
            f'metric_type="hamming" is for uint8, and column {self.path!r} holds {self.dtype}; use '
            "L2, cosine or dot, or store its bits, as numpy.packbits(x > 0, axis=-1) gives them."
        )


@dataclass(frozen=True)
class Field:
    """A field of the dataset's schema, with the names that lead to it through structs."""

    id: int
    names: tuple[str, ...]
    type: pa.DataType
    packed: bool  # Inside a struct whose children are stored interleaved.
    leaf_id: int  # Of the field that holds the vectors: in a multivector, the list's items.

    @property
    def path(self) -> str:
        return ".".join(
            quoted(name) if "." in name or "`" in name or name == "*" else name
            for name in self.names
        )

    @property
    def quoted_path(self) -> str:
        """The path with every name quoted, so that a projection cannot read it as an expression."""
        return ".".join(map(quoted, self.names))


def vector_field(snapshot: Snapshot, column: str | None) -> Field:
    """Find the column's field. Refuse a column of plain lists, giving the code that casts it.

    Pandas writes such lists, and Lance indexes them only once they are cast.
    """
    field = find_field(snapshot.dataset.lance_schema, column)
    depth = _list_depth(field.type)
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


def find_field(lance_schema: Any, column: str | None) -> Field:
    """Return the field that `column` names, or the only vector field if it is None."""
    fields = list(_walk(lance_schema.fields()))
    vectors = [field for field in fields if _fault(field.type) is None]
    if column is None:
        # A column of plain lists is chosen too, to be told how it can be cast. Bytes may be
        # hashes or pixels, so they come last.
        floats = [each for each in vectors if _vector_type(each.type).value_type != pa.uint8()]
        lists = [each for each in fields if _list_depth(each.type)]
        if len(only := floats or lists or vectors) == 1:
            return only[0]
        problem = "No column was named"
    elif not isinstance(column, str):
        problem = f"column={column!r} must be a column's name, as a str"
    elif len(found := _named(lance_schema, fields, column)) == 1:
        return found[0]
    elif found:
        problem = f"column={column!r} could mean several columns"
    else:
        problem = f"The dataset has no column {column!r}"
    if vectors:
        raise InvalidColumnError(f"{problem}; name one of the vector columns: {_listed(vectors)}.")
    for each in fields:
        if column is None and pa.types.is_fixed_size_list(_vector_type(each.type)):
            describe(each)  # which says what is wrong with it
    raise InvalidColumnError(
        f"{problem}, and none of the dataset's columns ({_listed(fields)}) holds vectors; store "
        "them as pa.list_(pa.float32(), dimension)."
    )


def likely_vectors(lance_schema: Any) -> list[Field]:
    """Return the fields that hold vectors, or lists of numbers that may be meant as vectors."""

    def is_likely(column_type: pa.DataType) -> bool:
        vector = _vector_type(column_type)
        if not pa.types.is_fixed_size_list(vector):
            return _list_depth(column_type) > 0
        return bool(
            pa.types.is_floating(vector.value_type) or pa.types.is_integer(vector.value_type)
        )

    return [field for field in _walk(lance_schema.fields()) if is_likely(field.type)]


def any_field(lance_schema: Any, column: str) -> Field:
    """Return the field, of any type, that `column` names."""
    fields = list(_walk(lance_schema.fields()))
    if len(found := _named(lance_schema, fields, column)) != 1:
        problem = "could mean several columns" if found else "is no column of the dataset"
        raise InvalidColumnError(f"{column!r} {problem}; name one of {_listed(found or fields)}.")
    _require_readable(found[0])
    return found[0]


def path_of(lance_schema: Any, field_id: int) -> str | None:
    """Return the current path of the field with this id, or None if it was dropped."""
    fields = _walk(lance_schema.fields())
    return next((field.path for field in fields if field.id == field_id), None)


def describe(field: Field) -> VectorColumn:
    if fault := _fault(field.type):
        raise InvalidColumnError(f"Column {field.path!r} has type {field.type}: {fault}.")
    _require_readable(field)
    vector = _vector_type(field.type)
    kind = "f" if pa.types.is_floating(vector.value_type) else "u"
    dtype = np.dtype(f"{kind}{vector.value_type.byte_width}")
    return VectorColumn(field.path, vector.list_size, dtype, pa.types.is_list(field.type))


def _require_readable(field: Field) -> None:
    if field.packed:
        # Asked for one child of such a struct, Lance returns the bytes of another, silently.
        raise InvalidColumnError(
            f"Column {field.path!r} is inside a packed struct, where Lance cannot read it "
            "correctly; write it again without the struct's 'packed' metadata."
        )
    if "`" in field.names[0]:
        raise InvalidColumnError(
            f"Lance cannot read the column {field.names[0]!r}, because of its backtick; write it "
            "again under another name."
        )


def _walk(
    lance_fields: Iterable[Any], parents: tuple[str, ...] = (), *, packed: bool = False
) -> Iterator[Field]:
    for each in lance_fields:
        kind = each.to_arrow().type
        leaf = each.children()[0] if pa.types.is_list(kind) else each
        field = Field(each.id(), (*parents, each.name()), kind, packed, leaf.id())
        yield field
        if pa.types.is_struct(field.type):
            packs = any(each.metadata.get(key, "").lower() in _TRUE for key in _PACKED_KEYS)
            yield from _walk(each.children(), field.names, packed=packed or packs)


def _named(lance_schema: Any, fields: list[Field], column: str) -> list[Field]:
    """Find the fields that `column` names: as Lance does, else unquoted, else in any case."""
    exact = lance_schema.field(column)
    return (
        [field for field in fields if exact is not None and field.id == exact.id()]
        or [field for field in fields if column == ".".join(field.names)]
        or [field for field in fields if column.lower() in map(str.lower, _spellings(field))]
    )


def _spellings(field: Field) -> tuple[str, ...]:
    return field.path, field.quoted_path, ".".join(field.names)


def _list_depth(column_type: pa.DataType) -> int:
    """Return 1 for variable-length lists of floats, 2 for lists of those, and otherwise 0."""
    for depth in (1, 2):
        if not (pa.types.is_list(column_type) or pa.types.is_large_list(column_type)):
            break
        column_type = column_type.value_type
        if pa.types.is_floating(column_type):
            return depth
    return 0


def _vector_type(column_type: pa.DataType) -> pa.DataType:
    if isinstance(column_type, pa.FixedShapeTensorType):
        return column_type.storage_type
    if pa.types.is_list(column_type) and pa.types.is_fixed_size_list(column_type.value_type):
        return column_type.value_type
    return column_type


def _fault(column_type: pa.DataType) -> str | None:
    """Say why a column of this type cannot be indexed, and what to do."""
    vector = _vector_type(column_type)
    if isinstance(column_type, pa.FixedShapeTensorType) and len(column_type.shape) != 1:
        return (
            "Lance indexes only tensors with one axis; rewrite it as "
            f"pa.list_(pa.float32(), {vector.list_size})"
        )
    if pa.types.is_list(vector) or pa.types.is_large_list(vector):
        return (
            "its lists may vary in length; cast it to pa.list_(pa.float32(), dimension), or to "
            "pa.list_(pa.list_(pa.float32(), dimension)) for several vectors a row, and write it "
            "again"
        )
    if not pa.types.is_fixed_size_list(vector):
        return "that is not a vector; name a column of type pa.list_(pa.float32(), dimension)"
    if pa.types.is_uint8(vector.value_type):
        if pa.types.is_list(column_type):
            return (
                "Lance indexes several vectors a row only if they are floats; give each binary "
                "vector a row of its own"
            )
        if not 1 <= vector.list_size <= MAX_DIMENSION // 8:
            return f"its size is past the limit; use vectors of 1 to {MAX_DIMENSION // 8:,} bytes"
    elif not pa.types.is_floating(vector.value_type):
        return (
            "lance-cuvs builds only on float16, float32 and float64, or on bits packed in uint8; "
            f"convert it to pa.list_(pa.float32(), {vector.list_size}) and write it again"
        )
    if not 1 <= vector.list_size <= MAX_DIMENSION:
        return f"its dimension is past the limit; use vectors of 1 to {MAX_DIMENSION:,} values"
    return None


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _listed(fields: list[Field], most: int = 20) -> str:
    listed = ", ".join(repr(field.path) for field in fields[:most])
    return f"{listed}, ..." if len(fields) > most else listed
