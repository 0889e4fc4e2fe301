"""What a read hands back, and how Arrow rows get into the caller's buffer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.numerics.matrices import to_matrix

NO_ROW_IDS = np.empty(0, np.uint64)


@dataclass(frozen=True)
class Batch:
    """One read's result, whose vectors are now in `buffer[:len(row_ids)]`."""

    row_ids: NDArray[np.uint64]  # Lance's `_rowid` of each vector; repeats for a multivector.
    null_row_ids: NDArray[np.uint64]  # Null rows and empty multivectors, which are not stored.
    rows: int  # Source rows that this batch completes.
    path: str  # "pages" or "scanner".


@dataclass(frozen=True)
class Decoded:
    """Rows that Lance decoded. Their vectors are `matrix[slots]`, or all of it without slots."""

    row_ids: NDArray[np.uint64]
    counts: NDArray[np.int64] | None  # Vectors in each row; None where every row has one.
    matrix: NDArray[Any]
    slots: NDArray[np.int64] | None


def unpack(batch: pa.RecordBatch, keep: NDArray[np.int64] | None) -> Decoded:
    """Describe the rows `keep` of a scanned batch, or all of them, without copying vectors."""
    column, row_ids = leaf_of(batch.column(0)), batch["_rowid"].to_numpy()
    if keep is not None:
        row_ids = row_ids[keep]
    if pa.types.is_list(column.type):
        return _unpack_multivectors(column if keep is None else column.take(keep), row_ids)
    matrix, nulls = to_matrix("The column", column)
    if nulls is None:
        return Decoded(row_ids, None, matrix, keep)
    if keep is None:
        keep = np.arange(len(column))
    valid = ~nulls[keep]
    return Decoded(row_ids, valid.astype(np.int64), matrix, keep[valid])


def _unpack_multivectors(column: pa.ListArray, row_ids: NDArray[np.uint64]) -> Decoded:
    counts = column.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    matrix, nulls = to_matrix("The column", column.flatten())
    if nulls is not None:
        matrix = np.where(nulls[:, None], np.nan, matrix)
    return Decoded(row_ids, counts, matrix, None)


def fill(buffer: NDArray[Any], pieces: Iterable[Decoded]) -> Iterator[Batch]:
    """Copy the vectors of `pieces` into `buffer`, yielding only when it overflows or they end."""
    row_ids, null_row_ids, rows, used = [NO_ROW_IDS], [NO_ROW_IDS], 0, 0
    for piece in pieces:
        counts = piece.counts
        owners = piece.row_ids if counts is None else np.repeat(piece.row_ids, counts)
        copied = completed = 0
        while True:
            stop = min(len(owners), copied + len(buffer) - used)
            _copy(piece, copied, stop, buffer[used : used + stop - copied])
            row_ids.append(owners[copied:stop])
            whole = stop
            if counts is not None:
                whole = int(np.searchsorted(np.cumsum(counts), stop, "right"))
                null_row_ids.append(piece.row_ids[completed:whole][counts[completed:whole] == 0])
            rows, used = rows + whole - completed, used + stop - copied
            copied, completed = stop, whole
            if copied == len(owners):
                break
            yield Batch(np.concatenate(row_ids), np.concatenate(null_row_ids), rows, "scanner")
            row_ids, null_row_ids, rows, used = [NO_ROW_IDS], [NO_ROW_IDS], 0, 0
    if rows:
        yield Batch(np.concatenate(row_ids), np.concatenate(null_row_ids), rows, "scanner")


def _copy(piece: Decoded, start: int, stop: int, out: NDArray[Any]) -> None:
    if piece.slots is None:
        np.copyto(out, piece.matrix[start:stop], casting="no")
    elif start < stop:
        # The default mode gathers into a temporary array first. No slot is out of range.
        np.take(piece.matrix, piece.slots[start:stop], axis=0, out=out, mode="clip")


def leaf_of(column: pa.Array) -> pa.Array:
    # `take` keeps the enclosing structs. Unlike `field`, `flatten` passes their nulls down.
    while pa.types.is_struct(column.type):
        (column,) = column.flatten()
    return column
