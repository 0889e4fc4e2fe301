"""Matrices: between NumPy and Arrow, and cut into runs of rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from lance_cuvs.errors import InvalidArgumentError

FLOAT_TYPES = tuple(np.dtype(each) for each in (np.float16, np.float32, np.float64))


def runs(count: int, length: int) -> Iterator[slice]:
    return (slice(start, start + length) for start in range(0, count, length))


def pooled(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Arrow's allocator reuses large blocks, whose pages NumPy's would fault in each time."""
    buffer = pa.allocate_buffer(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.ndarray(shape, dtype, buffer)


def unchunked(column: pa.ChunkedArray) -> pa.Array:
    """`combine_chunks` would copy even a single chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def to_lists(values: NDArray[Any]) -> pa.FixedSizeListArray:
    """Share `values` with Arrow, as lists along its last axis."""
    return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), values.shape[-1])


def to_matrix(name: str, vectors: Any) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """Return host vectors as a float array, and which rows are null (None if none are).

    Nothing is copied where the layout allows. Null components become NaN.
    """
    if isinstance(vectors, pa.Array | pa.ChunkedArray):
        values, nulls = _from_arrow(name, vectors)
    else:
        values, nulls = _from_numpy(name, vectors)
    native = values.dtype.newbyteorder("=")
    if native not in FLOAT_TYPES:
        raise InvalidArgumentError(
            f"{name} has element type {values.dtype}; cast it to float16, float32 or float64."
        )
    return values.astype(native, copy=False), nulls


def _from_numpy(name: str, vectors: Any) -> tuple[NDArray[Any], None]:
    if isinstance(vectors, np.ma.MaskedArray) and vectors.dtype.kind == "f":
        return vectors.filled(np.nan), None
    try:
        return np.asarray(vectors), None
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"{name} is not an array of equally long vectors ({error}); pass a NumPy array or an "
            "Arrow fixed_size_list array."
        ) from error


def _from_arrow(name: str, vectors: Any) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    if isinstance(vectors, pa.ChunkedArray):
        vectors = unchunked(vectors)
    if isinstance(vectors, pa.ExtensionArray):
        vectors = vectors.storage
    if not (
        pa.types.is_fixed_size_list(vectors.type) and pa.types.is_floating(vectors.type.value_type)
    ):
        raise InvalidArgumentError(
            f"{name} has type {vectors.type}; cast it to pa.list_(pa.float32(), dimension)."
        )
    width = vectors.type.list_size
    # `values` keeps the slots of null rows, which `flatten` would drop, but ignores slicing.
    flat = vectors.values.slice(vectors.offset * width, len(vectors) * width)
    values = flat.to_numpy(zero_copy_only=False).reshape(len(vectors), width)
    nulls = vectors.is_null().to_numpy(zero_copy_only=False) if vectors.null_count else None
    return values, nulls
