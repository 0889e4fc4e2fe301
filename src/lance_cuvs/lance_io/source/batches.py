"""What a read hands back, and how its rows get into the caller's buffer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.lance_io.source.slots import Slots, Take, as_array, take_rows
from lance_cuvs.numerics.arrays import expanded
from lance_cuvs.numerics.matrices import to_matrix

NO_ROW_IDS = np.empty(0, np.uint64)


class Route(NamedTuple):
    """How rows are read."""

    path: str  # "pages" or "scanner".
    cause: str | None = None  # Why this is slower than it could be.


PAGES, SCANNER = Route("pages"), Route("scanner")


@dataclass(frozen=True)
class Batch:
    """One read's result, whose vectors are now in `buffer[:len(row_ids)]`."""

    row_ids: NDArray[np.uint64]  # Lance's `_rowid` of each vector; repeats for a multivector.
    null_row_ids: NDArray[np.uint64]  # Null rows and empty multivectors, which are not stored.
    rows: int  # Source rows that this batch completes.
    path: str
    cause: str | None = None


class Decoded(NamedTuple):
    """Rows whose vectors are found, but not yet copied."""

    row_ids: NDArray[np.uint64]
    counts: NDArray[np.int64] | None  # Vectors in each row; None where every row has one.
    slots: Slots  # Of all those vectors, in order.
    take: Take
    route: Route

    def only(self, rows: Slots) -> Decoded:
        if len(rows) == len(self.row_ids):
            return self
        kept = vectors = as_array(rows)
        counts = self.counts
        if counts is not None:
            vectors = expanded((counts.cumsum() - counts)[kept], counts[kept])
            counts = counts[kept]
        slots = as_array(self.slots)[vectors]
        return self._replace(row_ids=self.row_ids[kept], counts=counts, slots=slots)


def unpack(batch: pa.RecordBatch, route: Route) -> Decoded:
    """Describe the rows of a scanned batch, without copying vectors."""
    column, row_ids = leaf_of(batch.column(0)), batch["_rowid"].to_numpy()
    if pa.types.is_list(column.type):
        counts = column.value_lengths().fill_null(0).to_numpy().astype(np.int64)
        matrix, nulls = to_matrix("The column", column.flatten())
        if nulls is not None:
            matrix = np.where(nulls[:, None], np.nan, matrix)
        return Decoded(row_ids, counts, range(len(matrix)), partial(take_rows, matrix), route)
    matrix, nulls = to_matrix("The column", column, takes_bytes=True)
    return without_nulls(row_ids, nulls, range(len(matrix)), partial(take_rows, matrix), route)


def without_nulls(
    row_ids: NDArray[np.uint64],
    nulls: NDArray[np.bool_] | None,
    slots: Slots,
    take: Take,
    route: Route,
) -> Decoded:
    """Describe rows that each have a slot, even if they are null."""
    if nulls is None or not nulls.any():
        return Decoded(row_ids, None, slots, take, route)
    return Decoded(row_ids, (~nulls).astype(np.int64), as_array(slots)[~nulls], take, route)


def fill(buffer: NDArray[Any], pieces: Iterable[Decoded]) -> Iterator[Batch]:
    """Copy the vectors of `pieces` into `buffer`.

    Yield only when it overflows, when the route changes, or when they end.
    """
    for route, alike in groupby(pieces, lambda piece: piece.route):
        yield from _fill(buffer, alike, route)


def _fill(buffer: NDArray[Any], pieces: Iterable[Decoded], route: Route) -> Iterator[Batch]:
    row_ids, null_row_ids, rows, used = [NO_ROW_IDS], [NO_ROW_IDS], 0, 0
    for piece in pieces:
        counts = piece.counts
        owners = piece.row_ids if counts is None else np.repeat(piece.row_ids, counts)
        copied = completed = 0
        while True:
            stop = min(len(owners), copied + len(buffer) - used)
            ids, out = owners[copied:stop], buffer[used : used + stop - copied]
            dropped = piece.take(piece.slots[copied:stop], out) if len(ids) else None
            if dropped is not None and len(dropped):
                null_row_ids.append(ids[dropped])
                ids = np.delete(ids, dropped)
            row_ids.append(ids)
            whole = stop
            if counts is not None:
                whole = int(counts.cumsum().searchsorted(stop, "right"))
                null_row_ids.append(piece.row_ids[completed:whole][counts[completed:whole] == 0])
            rows, used = rows + whole - completed, used + len(ids)
            copied, completed = stop, whole
            if copied == len(owners):
                break
            yield Batch(np.concatenate(row_ids), np.concatenate(null_row_ids), rows, *route)
            row_ids, null_row_ids, rows, used = [NO_ROW_IDS], [NO_ROW_IDS], 0, 0
    if rows:
        yield Batch(np.concatenate(row_ids), np.concatenate(null_row_ids), rows, *route)


def leaf_of(column: pa.Array) -> pa.Array:
    # `take` keeps the enclosing structs. Unlike `field`, `flatten` passes their nulls down.
    while pa.types.is_struct(column.type):
        (column,) = column.flatten()
    return column
