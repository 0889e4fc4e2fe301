"""Finding a column's pages in a data file, where its metadata proves how their bytes lie.

A misread page is a silently wrong index. So this recognises a few exact layouts, and leaves
everything else, errors included, to Lance. Lance's own parser takes 0.8 ms a file, under the GIL.
"""

from __future__ import annotations

import os
import struct
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from lance.fragment import DataFile
from numpy.typing import NDArray

from lance_cuvs.lance_io.array_encodings import (
    TYPE_URL,
    fixed_size_lists,
    flat,
    list_ends,
    nullable,
)
from lance_cuvs.lance_io.protobuf import fields, integer, integers, nested, parsed
from lance_cuvs.lance_io.source.column import Field, VectorColumn
from lance_cuvs.lance_io.source.local_file import LocalFile

_FOOTER = struct.Struct("<8xQ12xIHH4s")
TAIL_BYTES = 4 << 10
_FOOTER_VERSIONS = {(2, 0): (0, 3), (2, 1): (2, 1), (2, 2): (2, 2)}
_ARRAY, _LAYOUT = TYPE_URL, b"/lance.encodings21.PageLayout"
_ALL_NULL = {(_ARRAY, nested(2, nested(3))), (_LAYOUT, nested(2, nested(5, b"\x03")))}
_ITEM_LAYERS, _LIST_LAYERS = {1: 0, 3: 1}, {2: 0, 4: 1, 5: 1, 6: 2}
"""The kinds of Lance's `RepDefLayer`, each with the ways in which it can lack a value."""
_ALIGNMENT = 64
# Field numbers in Lance's message `FullZipLayout`.
_BITS_REP, _BITS_DEF, _BITS_PER_VALUE, _ITEMS, _VISIBLE, _VALUES, _LAYERS = 1, 2, 3, 5, 6, 7, 8

Buffers = list[tuple[int, int]]
"""The position and the size of each of a page's buffers."""


class Unfamiliar(Exception):
    """Says why a fragment is left to Lance, in words for the report."""


class NullPage(NamedTuple):
    """Rows that are all null."""


class PlainPage(NamedTuple):
    """Bare vectors. In version 2.0, with bitmaps of the valid rows and components, if any."""

    position: int
    row_bitmap: int | None = None
    component_bitmap: int | None = None

    @property
    def is_bare(self) -> bool:
        return self.row_bitmap is None and self.component_bitmap is None


class ZippedPage(NamedTuple):
    """From version 2.1: each vector follows a control byte, a bitmap of its components, or both."""

    position: int
    size: int
    control_bytes: int
    bitmap_bytes: int
    null_mask: int
    """The bits of the control byte that are zero for a valid vector."""
    row_starts: tuple[int, int] | None
    """For multivectors: the position and width of the numbers that say where rows start."""


class EndsPage(NamedTuple):
    """A multivector's rows in version 2.0: where each ends among this page's `items` vectors."""

    position: int
    items: int


Page = NullPage | PlainPage | ZippedPage | EndsPage


class ColumnPages(NamedTuple):
    pages: list[Page]
    starts: NDArray[np.int64]
    """Each page's first row, and then the number of rows."""


def find_pages(
    path: str, file: DataFile, field: Field, column: VectorColumn, tail: bytes | None
) -> list[ColumnPages]:
    """Return the pages of the file's columns that hold the field. Raises `Unfamiliar`.

    There are two for multivectors in version 2.0: the rows' ends, and the vectors. `tail` is the
    file's last `TAIL_BYTES`, if they were read already.
    """
    version = file.file_major_version, file.file_minor_version
    if version not in _FOOTER_VERSIONS:
        raise Unfamiliar("the file's version is not 2.0, 2.1 or 2.2")
    # By field id, never by name: names change, and a dropped column stays in its file.
    by_id = dict(zip(file.fields, file.column_indices, strict=False))
    ids = [field.id, field.leaf_id] if column.multivector and version == (2, 0) else [field.leaf_id]
    try:
        described = _metadata(
            path, file, [by_id[each] for each in ids], _FOOTER_VERSIONS[version], tail
        )
        return [_column_pages(each, column, len(field.names)) for each in described]
    except (OSError, ValueError, LookupError, struct.error):
        raise Unfamiliar("the file's metadata is unfamiliar") from None


def _metadata(
    path: str, file: DataFile, indices: list[int], version: tuple[int, int], known: bytes | None
) -> list[bytes]:
    """Return the messages that describe these columns of the file."""
    size = file.file_size_bytes or os.path.getsize(path)
    start = max(size - TAIL_BYTES, 0)
    tail = known or LocalFile(path).read(start, size - start).tobytes()

    def read(position: int, length: int) -> bytes:
        if position + length > size:
            raise ValueError("a range lies outside the file")
        if position < start:
            return LocalFile(path).read(position, length).tobytes()
        return tail[position - start : position - start + length]

    table, count, *stamp = _FOOTER.unpack(tail[-_FOOTER.size :])
    if stamp != [*version, b"LANC"] or not all(0 <= index < count for index in indices):
        raise ValueError("the footer disagrees with the manifest")
    return [read(*struct.unpack("<QQ", read(table + 16 * index, 16))) for index in indices]


@lru_cache(64)  # appends of equally many rows are often described by the same bytes
def _column_pages(message: bytes, column: VectorColumn, depth: int) -> ColumnPages:
    pages, starts = list[Page](), [0]
    for number, value in fields(message):
        if number not in (1, 2):
            raise ValueError("the column has buffers of its own")
        if number == 2:
            page = parsed(value)
            positions, sizes, rows = (integers(page.get(each, b"")) for each in (1, 2, 3))
            if rows:
                kind, encoding = _direct_encoding(bytes(page[4]))
                buffers = list(zip(positions, sizes, strict=True))
                pages.append(_page(kind, encoding, buffers, rows[0], column, depth))
                starts.append(starts[-1] + rows[0])
    return ColumnPages(pages, np.array(starts))


@lru_cache(1024)
def _direct_encoding(message: bytes) -> tuple[bytes, bytes]:
    named = parsed(parsed(parsed(message)[2])[1])
    return bytes(named[1]), bytes(named[2])


def _page(
    kind: bytes, encoding: bytes, buffers: Buffers, rows: int, column: VectorColumn, depth: int
) -> Page:
    page: Page | None = None
    if (kind, encoding) in _ALL_NULL and not (buffers or column.multivector):
        page = NullPage()
    elif kind == _ARRAY:
        page = _plain_page(encoding, buffers, rows, column) or _ends_page(encoding, buffers, rows)
    elif kind == _LAYOUT:
        page = _zipped_page(encoding, buffers, rows, column, depth)
    if page is None:
        raise Unfamiliar("the vectors are stored compressed, or in Lance's blocks for short ones")
    return page


@lru_cache(16)
def _plain_encodings(column: VectorColumn) -> dict[bytes, tuple[bool, bool]]:
    """Return version 2.0's encodings of bare vectors, with whether each has the two bitmaps."""
    known = {}
    for has_rows, has_components in product([False, True], repeat=2):
        values = flat(8 * column.dtype.itemsize, has_rows + has_components)
        components = nullable(values, int(has_rows) if has_components else None)
        vectors = fixed_size_lists(column.dimension, components)
        known[nullable(vectors, 0 if has_rows else None)] = has_rows, has_components
    return known


def _plain_page(
    encoding: bytes, buffers: Buffers, rows: int, column: VectorColumn
) -> PlainPage | None:
    if (bitmaps := _plain_encodings(column).get(encoding)) is None:
        return None
    has_rows, has_components = bitmaps
    _require_no_null_bytes(column, has_components)
    bits = [rows] * has_rows + [rows * column.dimension] * has_components
    sizes = [*(-(-each // 8) for each in bits), rows * column.vector_bytes]
    if [size for _, size in buffers] != sizes:
        return None
    row_bitmap = buffers[0][0] if has_rows else None
    return PlainPage(buffers[-1][0], row_bitmap, buffers[-2][0] if has_components else None)


def _require_no_null_bytes(column: VectorColumn, has_bitmap: bool) -> None:
    """Leave these to Lance: a null component is marked by NaN, which a byte cannot hold."""
    if has_bitmap and column.is_binary:
        raise Unfamiliar("some bytes of the vectors are null")


def _ends_page(encoding: bytes, buffers: Buffers, rows: int) -> EndsPage | None:
    (items,) = integers(parsed(parsed(encoding).get(4, b"")).get(3, b"\0"))
    if encoding == list_ends(items) and [size for _, size in buffers] == [8 * rows]:
        return EndsPage(buffers[0][0], items)
    return None


@lru_cache(16)
def _zipped_encodings(column: VectorColumn) -> dict[bytes, int]:
    """Return version 2.1's encodings of bare vectors, with the bytes of each vector's bitmap."""
    values = nested(2, nested(1, integer(1, 8 * column.dtype.itemsize)))
    vectors = integer(1, column.dimension) + values
    return {nested(11, vectors): 0, nested(11, vectors, integer(3, 1)): -(-column.dimension // 8)}


def _zipped_page(
    encoding: bytes, buffers: Buffers, rows: int, column: VectorColumn, depth: int
) -> PlainPage | ZippedPage | None:
    ((kind, message),) = fields(encoding)
    given = parsed(message) if kind == 3 else {}
    bitmap_bytes = _zipped_encodings(column).get(bytes(given.pop(_VALUES, b"")))
    layers = list(given.pop(_LAYERS, b""))
    if bitmap_bytes is None or len(buffers) != 1 + column.multivector:
        return None
    _require_no_null_bytes(column, bitmap_bytes > 0)
    numbers = _BITS_REP, _BITS_DEF, _BITS_PER_VALUE, _ITEMS, _VISIBLE
    rep, null_bits, bits, items, visible = (integers(given.pop(at, b"\0"))[0] for at in numbers)
    ways = _LIST_LAYERS[layers.pop(1)] if column.multivector else 0
    ways += sum(_ITEM_LAYERS[layer] for layer in layers)
    if null_bits != ways.bit_length() or any(position % _ALIGNMENT for position, _ in buffers):
        return None
    (position, size), control_bytes = buffers[0], -(-(rep + null_bits) // 8)
    value_bytes = bitmap_bytes + column.vector_bytes
    is_known = not given and len(layers) == depth
    is_known &= rep == column.multivector and control_bytes <= 1 and bits == 8 * value_bytes
    if not is_known or size != items * control_bytes + visible * value_bytes:
        return None
    index = None
    if column.multivector:
        width, spare = divmod(buffers[1][1], rows + 1)
        if spare or width not in (1, 2, 4, 8):
            return None
        index = buffers[1][0], width
    elif not items == visible == rows:
        return None
    if not (control_bytes or bitmap_bytes):
        return PlainPage(position)
    return ZippedPage(position, size, control_bytes, bitmap_bytes, (1 << null_bits) - 1, index)
