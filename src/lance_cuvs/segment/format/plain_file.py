"""A Lance file of version 2.0 whose pages are bare arrays.

Every offset follows from the row counts, so threads can fill and checksum the pages side by side.
Lance's own writer takes one batch at a time, and would have to be read back for a checksum.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import pooled, value_bytes
from lance_cuvs.segment.format.protobuf import integer, nested, packed, text_map

_ALIGNMENT = 64
_VERSION_2_0 = (0, 3)  # as a footer spells it
_NO_PARENT = 2**64 - 1


def _padding(size: int) -> bytes:
    """Return the zeros that follow a buffer of this size, so that the next is aligned."""
    return bytes(-size % _ALIGNMENT)


class PlainFile:
    """The layout of a file: pages of one padded buffer for each column, and then the tail.

    Columns are numbers, or fixed-size lists of them, and have no nulls.
    """

    def __init__(self, columns: Sequence[pa.Field], page_rows: Sequence[int]) -> None:
        self._columns, self._page_rows = columns, page_rows
        sizes = [rows * value_bytes(column.type) for rows in page_rows for column in columns]
        self._offsets = [0, *accumulate(size + len(_padding(size)) for size in sizes)]
        self.tail_offset = self._offsets[-1]

    def page_offset(self, page: int) -> int:
        return self._offsets[page * len(self._columns)]

    def empty_page(self, page: int) -> tuple[NDArray[np.uint8], list[NDArray[np.uint8]]]:
        """A page's bytes, and a view of them to fill for each column, as `(rows, value bytes)`."""
        offsets = self._offsets[page * len(self._columns) : (page + 1) * len(self._columns) + 1]
        whole, rows = pooled((offsets[-1] - offsets[0],), np.uint8), self._page_rows[page]
        views = []
        for column, (start, stop) in zip(self._columns, pairwise(offsets), strict=True):
            padded, size = (
                whole[start - offsets[0] : stop - offsets[0]],
                rows * value_bytes(column.type),
            )
            padded[size:] = 0
            views.append(padded[:size].reshape(rows, -1))
        return whole, views

    def tail(self, metadata: Mapping[str, str], buffers: Sequence[bytes]) -> bytes:
        """Return the bytes after the last page, with `buffers` as global buffers from 1 on."""
        parts: list[bytes] = []
        end = self.tail_offset

        def place(content: bytes) -> bytes:
            nonlocal end
            entry = struct.pack("<QQ", end, len(content))
            parts.extend([content, _padding(len(content))])
            end += len(content) + len(parts[-1])
            return entry

        buffer_table = [place(buffer) for buffer in buffers]
        # Number 0, but stored last: a reader fetches everything from there to the end at once.
        buffer_table.insert(0, place(self._descriptor(metadata)))
        columns_offset = end
        column_table = [place(self._pages_of(at)) for at in range(len(self._columns))]
        tables = (columns_offset, end, end + sum(map(len, column_table)))
        counts = (len(buffer_table), len(column_table))
        footer = struct.pack("<QQQIIHH4s", *tables, *counts, *_VERSION_2_0, b"LANC")
        return b"".join([*parts, *column_table, *buffer_table, footer])

    def _descriptor(self, metadata: Mapping[str, str]) -> bytes:
        fields = [nested(1, _field(column, at)) for at, column in enumerate(self._columns)]
        return nested(1, *fields, text_map(5, metadata)) + integer(2, sum(self._page_rows))

    def _pages_of(self, at: int) -> bytes:
        column = self._columns[at]
        encoding = nested(4, _page_encoding(column.type))
        offsets = self._offsets[at :: len(self._columns)]
        first_rows = accumulate(self._page_rows, initial=0)
        pages = [
            nested(
                2,
                packed(1, [offset]),
                packed(2, [rows * value_bytes(column.type)]),
                integer(3, rows),
                encoding,
                integer(5, first_row),
            )
            for rows, offset, first_row in zip(self._page_rows, offsets, first_rows, strict=False)
        ]
        values = _direct_encoding(b"/lance.encodings.ColumnEncoding", nested(1))
        return b"".join([nested(1, values), *pages])


def _field(column: pa.Field, field_id: int) -> bytes:
    kind = column.type  # Lance spells numbers as Arrow does
    if pa.types.is_fixed_size_list(kind):
        kind = f"fixed_size_list:{kind.value_type}:{kind.list_size}"
    place = nested(2, column.name.encode()) + integer(3, field_id) + integer(4, _NO_PARENT)
    return place + nested(5, str(kind).encode()) + integer(6, column.nullable) + integer(7, 1)


def _page_encoding(kind: pa.DataType) -> bytes:
    is_list = pa.types.is_fixed_size_list(kind)
    bits = (kind.value_type if is_list else kind).bit_width
    encoding = _without_nulls(nested(1, integer(1, bits), nested(2)))
    if is_list:
        encoding = _without_nulls(nested(3, integer(1, kind.list_size), nested(2, encoding)))
    return _direct_encoding(b"/lance.encodings.ArrayEncoding", encoding)


def _without_nulls(encoding: bytes) -> bytes:
    return nested(2, nested(1, nested(1, encoding)))


def _direct_encoding(type_url: bytes, message: bytes) -> bytes:
    return nested(2, nested(1, nested(1, type_url), nested(2, message)))
