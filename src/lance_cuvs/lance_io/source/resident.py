"""A column that was read once and is kept, so that later passes cost a store nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.lance_io.source.batches import SCANNER, Decoded
from lance_cuvs.lance_io.source.slots import Slots, Take, joined, shifted, take_rows
from lance_cuvs.lance_io.source.spans import Task, parts_of
from lance_cuvs.numerics.arrays import expanded
from lance_cuvs.runtime.lanes import Lanes
from lance_cuvs.runtime.threads import MAX_THREADS

ROW_BYTES = 16
"""What a resident row takes on the host, beside its vectors: its id, and their number."""


class Shelf(Protocol):
    """Room for `capacity` vectors, which any thread may fill and read."""

    capacity: int
    host_bytes: int
    device_bytes: int

    def put(self, first: int, slots: Slots, take: Take) -> None:
        """Store the vectors that `take` has in these slots, from our slot `first` on."""

    def take(self, slots: Slots, out: NDArray[Any]) -> None: ...


@dataclass
class HostShelf:
    vectors: NDArray[Any]
    host_bytes: int
    device_bytes: int = 0

    def __post_init__(self) -> None:
        self.capacity = len(self.vectors)

    def put(self, first: int, slots: Slots, take: Take) -> None:
        take(slots, self.vectors[first : first + len(slots)])

    def take(self, slots: Slots, out: NDArray[Any]) -> None:
        take_rows(self.vectors, slots, out)


class ShelfFull(Exception):
    """A multivector column has more vectors than was estimated."""


class Resident:
    """A column's rows, with their vectors on a shelf, in order and with no gaps."""

    def __init__(
        self,
        shelf: Shelf,
        fragment_rows: Mapping[int, int],
        pieces: Iterable[Decoded],
        on_rows: Callable[[int], object],
    ) -> None:
        """Take all the column's rows. `on_rows` gets how many have come so far."""
        firsts = [0, *accumulate(fragment_rows.values())]
        self.shelf, self._first_rows = shelf, dict(zip(fragment_rows, firsts, strict=False))
        self._row_ids = np.empty(firsts[-1], np.uint64)
        counts = np.ones(firsts[-1] + 1, np.int64)

        def placed() -> Iterator[tuple[int, int, Decoded]]:
            rows = vectors = 0
            for piece in pieces:
                if vectors + len(piece.slots) > shelf.capacity:
                    raise ShelfFull
                yield rows, vectors, piece
                rows, vectors = rows + len(piece.row_ids), vectors + len(piece.slots)

        def put(place: tuple[int, int, Decoded], _: None) -> int:
            row, slot, piece = place
            rows = slice(row, row + len(piece.row_ids))
            self._row_ids[rows] = piece.row_ids
            if piece.counts is not None:
                counts[1:][rows] = piece.counts
            if len(piece.slots):
                shelf.put(slot, piece.slots, piece.take)
            return rows.stop

        with Lanes(MAX_THREADS, nullcontext) as lanes:
            for done in lanes.map(put, placed(), lead=2 * MAX_THREADS):
                on_rows(done)
        is_regular, counts[0] = (counts == 1).all(), 0
        self._starts = None if is_regular else counts.cumsum(out=counts)
        """Each row's first slot, and then their number; None if every row has one vector."""

    def pieces(self, task: Task) -> Iterator[Decoded]:
        rows = joined(
            [shifted(part.slots, self._first_rows[part.fragment_id]) for part in parts_of(task)]
        )
        counts, slots = None, rows
        if self._starts is not None:
            counts = self._starts[rows + 1] - self._starts[rows]
            slots = expanded(self._starts[rows], counts)
        yield Decoded(self._row_ids[rows], counts, slots, self.shelf.take, SCANNER)
