"""Cheap descriptions of rows to read. Positions count a fragment's live rows, from 0."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

# Picks are dense, and read as a range, when that reads at most this many rows for each one kept.
_DENSE_STRIDE = 12
# Sparse picks cost a seek each, so that this many are a fair unit of work whatever their width.
_SPARSE_ROWS = 1024


@dataclass(frozen=True)
class Span:
    """The live rows `start` up to `stop` of one fragment."""

    fragment_id: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def cut(self, max_rows: int) -> Iterator[Span | Picks]:
        for start in range(self.start, self.stop, max_rows):
            yield Span(self.fragment_id, start, min(start + max_rows, self.stop))


@dataclass(frozen=True, eq=False)
class Picks:
    """Some live rows of one fragment: at least one position, in rising order."""

    fragment_id: int
    positions: NDArray[np.int64]

    @property
    def rows(self) -> int:
        return len(self.positions)

    @property
    def extent(self) -> Span:
        return Span(self.fragment_id, int(self.positions[0]), int(self.positions[-1]) + 1)

    @property
    def dense(self) -> bool:
        return self.extent.rows <= self.rows * _DENSE_STRIDE

    def cut(self, max_rows: int) -> Iterator[Picks]:
        for start in range(0, self.rows, max_rows):
            yield Picks(self.fragment_id, self.positions[start : start + max_rows])


def split(spans: Iterable[Span], max_rows: int) -> Iterator[Span]:
    """Cut each span into the fewest even, non-empty parts of at most `max_rows` rows."""
    for span in spans:
        parts = -(-span.rows // max_rows)
        for part in range(parts):
            yield Span(
                span.fragment_id,
                span.start + span.rows * part // parts,
                span.start + span.rows * (part + 1) // parts,
            )


def pack(spans: Iterable[Span], max_rows: int) -> list[tuple[Span, ...]]:
    """Group the rows of `spans`, in order, into shards of at most `max_rows` rows.

    Never change this rule: an artifact that records no spans is resumed and verified by it.
    """
    shards: list[list[Span]] = []
    room = 0
    for span in split(spans, max_rows):
        if span.rows > room:
            shards.append([])
            room = max_rows
        shards[-1].append(span)
        room -= span.rows
    return [tuple(shard) for shard in shards]


def group(
    positions: NDArray[np.int64], fragment_rows: Mapping[int, int], max_rows: int, window: int
) -> Iterator[Picks]:
    """Group positions in the concatenated fragments into picks of at most `max_rows`. Dense picks
    stretch over about `window` rows."""
    starts = np.cumsum([0, *fragment_rows.values()])
    bounds = pairwise(np.searchsorted(positions, starts).tolist())
    for fragment_id, start, (first, last) in zip(fragment_rows, starts, bounds, strict=False):
        if first == last:
            continue
        whole = Picks(fragment_id, positions[first:last] - start)
        most = -(-window * whole.rows // whole.extent.rows) if whole.dense else _SPARSE_ROWS
        parts = -(-whole.rows // min(most, max_rows))
        yield from (Picks(fragment_id, part) for part in np.array_split(whole.positions, parts))
