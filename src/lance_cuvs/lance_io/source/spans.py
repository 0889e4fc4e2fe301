"""Cheap descriptions of rows to read. Positions count a fragment's live rows, from 0."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.lance_io.source.slots import run_bounds

# Picks are dense, and read as a range, when that reads at most this many rows for each one kept.
_DENSE_STRIDE = 12
# Sparse runs cost a seek each, so that this many are a fair unit of work whatever their width.
_SPARSE_RUNS = 1024


@dataclass(frozen=True)
class Span:
    """The live rows `start` up to `stop` of one fragment."""

    fragment_id: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def slots(self) -> range:
        return range(self.start, self.stop)

    @property
    def extent(self) -> Span:
        return self


@dataclass(frozen=True, eq=False)
class Picks:
    """Some live rows of one fragment: at least one position, in rising order."""

    fragment_id: int
    positions: NDArray[np.int64]

    @property
    def rows(self) -> int:
        return len(self.positions)

    @property
    def slots(self) -> NDArray[np.int64]:
        return self.positions

    @property
    def extent(self) -> Span:
        return Span(self.fragment_id, int(self.positions[0]), int(self.positions[-1]) + 1)

    @property
    def dense(self) -> bool:
        return self.extent.rows <= self.rows * _DENSE_STRIDE

    def cut(self, max_rows: int) -> Iterator[Picks]:
        for start in range(0, self.rows, max_rows):
            yield Picks(self.fragment_id, self.positions[start : start + max_rows])


Part = Span | Picks


@dataclass(frozen=True, eq=False)
class Bundle:
    """Parts of several small fragments. Alone, each would be too small a batch."""

    parts: tuple[Part, ...]
    rows: int


Task = Part | Bundle


def parts_of(task: Task) -> tuple[Part, ...]:
    return task.parts if isinstance(task, Bundle) else (task,)


def bundled(
    parts: Iterable[Part],
    fragment_rows: Mapping[int, int],
    max_rows: int,
    max_scanned: int,
    fewest: int = 2,
) -> Iterator[Task]:
    """Join parts of small fragments into bundles of at least `fewest`, keeping the rows' order.

    A bundle has at most `max_rows` rows, and its fragments at most `max_scanned`.
    """
    pending: list[Part] = []
    rows = scanned = 0

    def flush() -> Iterable[Task]:
        return pending if len(pending) < fewest else [Bundle(tuple(pending), rows)]

    for part in parts:
        size = fragment_rows[part.fragment_id]
        can_join = size * fewest <= max_scanned and (isinstance(part, Picks) or part.rows == size)
        has_room = rows + part.rows <= max_rows and scanned + size <= max_scanned
        repeats = bool(pending) and pending[-1].fragment_id == part.fragment_id
        if repeats or not (can_join and has_room):
            yield from flush()
            pending, rows, scanned = [], 0, 0
        if can_join:
            pending.append(part)
            rows, scanned = rows + part.rows, scanned + size
        else:
            yield part
    yield from flush()


def split(spans: Iterable[Span], max_rows: int) -> Iterator[Span]:
    """Cut each span into the fewest even, non-empty parts of at most `max_rows` rows."""
    for span in spans:
        parts = -(-span.rows // max_rows)
        if parts == 1:
            yield span
            continue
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
    """Group positions in the concatenated fragments into picks of at most `max_rows`.

    Each stretches over about `window` rows, or further if it would have only a few runs.
    """
    starts = np.cumsum([0, *fragment_rows.values()])
    bounds = pairwise(np.searchsorted(positions, starts).tolist())
    for (fragment_id, size), start, (first, last) in zip(
        fragment_rows.items(), starts.tolist(), bounds, strict=False
    ):
        if first == last:
            continue
        whole = Picks(fragment_id, positions[first:last] - start)
        if size <= window and whole.rows <= min(max_rows, _SPARSE_RUNS):
            yield whole
            continue
        most = -(-window * whole.rows // whole.extent.rows)
        if not whole.dense:
            most = max(most, _SPARSE_RUNS * (whole.rows // (len(run_bounds(whole.positions)) - 1)))
        parts = -(-whole.rows // min(most, max_rows))
        yield from (Picks(fragment_id, part) for part in np.array_split(whole.positions, parts))
