"""Array helpers: allocation, transposition, slicing, and conversion between NumPy and Arrow."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

Floats = NDArray[np.floating[Any]]

_HUGE_PAGE = 2 << 20
_CACHED_BYTES = 512 << 10
"""The bytes transposed at once. NumPy reads them once per column, so they must stay cached."""


def slices(count: int, length: int) -> Iterator[slice]:
    return (slice(start, start + length) for start in range(0, count, length))


def expanded(
    firsts: NDArray[np.int64], counts: NDArray[np.int64], step: int = 1
) -> NDArray[np.int64]:
    """Return `counts` numbers from each of `firsts` on, `step` apart."""
    before = counts.cumsum() - counts
    return np.repeat(firsts - step * before, counts) + step * np.arange(counts.sum())


def pooled(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate an array from Arrow's pool, which reuses pages that NumPy would fault in anew."""
    buffer = pa.allocate_buffer(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.ndarray(shape, dtype, buffer)


def mapped(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate an array in pages freed with it. malloc would keep a lane's buffer per thread."""
    size = max(math.prod(shape) * np.dtype(dtype).itemsize, 1)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # only a hint
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, memory)


def sub_vectors(rows: NDArray[Any], count: int) -> NDArray[Any]:
    """View `(rows, dimension)` as `(count, rows, sub-dimension)`."""
    return rows.reshape(len(rows), count, -1).transpose(1, 0, 2)


class ByteTable:
    """A view of `data` as a table of byte strings with the given `lengths`, row by row.

    Arrow moves many strings in one call. With a call for each, threads would queue for the GIL.
    """

    def __init__(self, data: NDArray[Any], lengths: NDArray[np.int64]) -> None:
        offsets = np.concatenate([[0], lengths.cumsum()])
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        self._strings = pa.Array.from_buffers(pa.large_binary(), lengths.size, buffers)
        self._positions = np.arange(lengths.size).reshape(lengths.shape)

    def by_column(self, columns: slice = slice(None)) -> NDArray[np.uint8]:
        """The bytes of these columns, one column after another."""
        _, offsets, data = self._strings.take(self._positions[:, columns].T.ravel()).buffers()
        size = np.frombuffer(offsets, np.int64)[self._positions[:, columns].size]
        return np.frombuffer(data, np.uint8, size)


def transpose_groups(rows: NDArray[np.uint8], sizes: NDArray[np.int64]) -> None:
    """Transpose each group of rows in place to `(columns, rows)`. `sizes` counts their rows."""
    count, width = rows.shape
    columns = pooled((width, count), np.uint8)
    for block in slices(count, max(_CACHED_BYTES // width, 1)):
        columns[:, block] = rows[block].T
    filled = sizes[sizes > 0]
    table = ByteTable(columns, np.broadcast_to(filled, (width, len(filled))))
    rows[...] = table.by_column().reshape(rows.shape)


def untranspose_groups(rows: NDArray[np.uint8], sizes: NDArray[np.int64]) -> None:
    """The inverse of `transpose_groups`."""
    (count, width), filled = rows.shape, sizes[sizes > 0]
    table = ByteTable(rows, np.broadcast_to(filled[:, None], (len(filled), width)))
    columns = table.by_column().reshape(width, count)
    for block in slices(count, max(_CACHED_BYTES // width, 1)):
        rows[block] = columns[:, block].T


def to_bytes(column: pa.Array) -> NDArray[np.uint8]:
    """View an Arrow column as a row of bytes for each value: the inverse of `from_bytes`."""
    values = column.flatten() if pa.types.is_fixed_size_list(column.type) else column
    return np.asarray(values.to_numpy()).view(np.uint8).reshape(-1, value_bytes(column.type))


def value_bytes(kind: pa.DataType) -> int:
    """Return the size in bytes of an Arrow number, or of a fixed-size list of numbers."""
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size * kind.value_type.byte_width)
    return int(kind.byte_width)


def from_bytes(kind: pa.DataType, rows: NDArray[np.uint8]) -> pa.Array:
    """Return an Arrow array of type `kind`, with one value for each row of bytes."""
    if pa.types.is_fixed_size_list(kind):
        values = from_bytes(kind.value_type, rows.reshape(-1, kind.value_type.byte_width))
        return pa.FixedSizeListArray.from_arrays(values, kind.list_size)
    return pa.Array.from_buffers(kind, len(rows), [None, pa.py_buffer(rows.ravel())])


def unchunked(column: pa.ChunkedArray) -> pa.Array:
    """Return a column as one array. `combine_chunks` would copy even a single chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def to_lists(values: NDArray[Any]) -> pa.FixedSizeListArray:
    """Share `values` with Arrow, as lists along its last axis."""
    return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), values.shape[-1])
