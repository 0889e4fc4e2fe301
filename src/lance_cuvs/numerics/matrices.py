"""Conversion of users' vectors, in NumPy, Arrow, pandas or lists, to one matrix."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import unchunked
from lance_cuvs.runtime.errors import InvalidArgumentError

FLOAT_TYPES = tuple(np.dtype(each) for each in (np.float16, np.float32, np.float64))

Nulls = NDArray[np.bool_] | None


def to_matrix(
    name: str, vectors: Any, *, takes_integers: bool = False, takes_bytes: bool = False
) -> tuple[NDArray[Any], Nulls]:
    """Return host vectors as a float array, and which rows are null (None if none are).

    Nothing is copied where the layout allows. Null components become NaN. With `takes_bytes`,
    uint8 stays as it is, and there a null component makes its row null.
    """
    values, nulls = _as_array(name, vectors, takes_bytes=takes_bytes)
    if takes_bytes and values.dtype == np.uint8:
        return values, nulls
    if takes_integers and values.dtype.kind in "iu":
        return values.astype(np.float64), nulls
    native = values.dtype.newbyteorder("=")
    if native not in FLOAT_TYPES:
        raise InvalidArgumentError(
            f"{name} has element type {values.dtype}; cast it to float16, float32 or float64."
        )
    return values.astype(native, copy=False), nulls


def _as_array(name: str, vectors: Any, *, takes_bytes: bool) -> tuple[NDArray[Any], Nulls]:
    try:
        if isinstance(vectors, pa.Array | pa.ChunkedArray):
            return _from_arrow(vectors, takes_bytes)
        return _from_numpy(vectors)
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise InvalidArgumentError(
            f"{name} is not an array of equally long vectors ({error}); pass a NumPy array, or "
            "of a table only its column of vectors."
        ) from error


def _from_numpy(vectors: Any) -> tuple[NDArray[Any], Nulls]:
    if isinstance(vectors, np.ma.MaskedArray) and vectors.dtype.kind == "f":
        return vectors.filled(np.nan), None
    values = np.asarray(vectors)
    if values.dtype == object and values.ndim:  # pandas holds an array or a list in each row
        return _from_arrow(pa.array(values.tolist(), from_pandas=True))
    return values, None


def _from_arrow(vectors: Any, takes_bytes: bool = False) -> tuple[NDArray[Any], Nulls]:
    if isinstance(vectors, pa.ChunkedArray):
        vectors = unchunked(vectors)
    if isinstance(vectors, pa.ExtensionArray):
        vectors = vectors.storage
    if pa.types.is_list(vectors.type) or pa.types.is_large_list(vectors.type):
        longest = pc.max(vectors.value_lengths()).as_py() or 0
        vectors = vectors.cast(pa.list_(vectors.type.value_type, longest))
    if not pa.types.is_fixed_size_list(vectors.type):
        return vectors.to_numpy(zero_copy_only=False), None
    width = vectors.type.list_size
    # `values` keeps the slots of null rows, which `flatten` would drop, but ignores slicing.
    flat = vectors.values.slice(vectors.offset * width, len(vectors) * width)
    nulls = vectors.is_null().to_numpy(zero_copy_only=False) if vectors.null_count else None
    if takes_bytes and pa.types.is_uint8(flat.type) and flat.null_count:
        lacking = flat.is_null().to_numpy(zero_copy_only=False).reshape(-1, width).any(axis=1)
        flat, nulls = flat.fill_null(0), lacking if nulls is None else nulls | lacking
    return flat.to_numpy(zero_copy_only=False).reshape(len(vectors), width), nulls


def to_bytes_matrix(name: str, vectors: Any) -> tuple[NDArray[Any], Nulls]:
    """Return binary vectors as uint8. Any type serves, if it holds whole numbers up to 255."""
    values, nulls = _as_array(name, vectors, takes_bytes=True)
    if values.dtype == np.uint8:
        return values, nulls
    if values.dtype.kind in "iuf" and nulls is not None:
        values = np.where(nulls[:, None], 0, values)
    if values.dtype.kind not in "iuf" or not np.isin(values, np.arange(256)).all():
        raise InvalidArgumentError(
            f"{name} must hold uint8 numbers, as hamming distance compares packed bits; "
            "make them by numpy.packbits(x > 0, axis=-1), or from bytes by numpy.frombuffer."
        )
    return values.astype(np.uint8), nulls
