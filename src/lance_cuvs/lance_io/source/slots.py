"""Which rows of an array are wanted, and copying them out by the quickest means."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import expanded

Slots = range | NDArray[np.int64]
"""Rising places in an array. Consecutive ones are a `range`, which costs nothing to handle."""
Take = Callable[[Slots, NDArray[Any]], NDArray[np.int64] | None]
"""A function that fills an array with the vectors in these slots. There is at least one.

If it finds out only then that some are null, it leaves those out, and returns their places.
"""

LONG_RUN_BYTES = 128 << 10
"""The length from which consecutive rows are worth a call of their own."""
_GLANCE = 64
"""The first slots, which are looked at before all are."""


def as_array(slots: Slots) -> NDArray[np.int64]:
    return np.arange(slots.start, slots.stop) if isinstance(slots, range) else slots


def shifted(slots: Slots, by: int) -> Slots:
    return range(slots.start + by, slots.stop + by) if isinstance(slots, range) else slots + by


def joined(parts: Sequence[Slots]) -> NDArray[np.int64]:
    if len(ranges := [each for each in parts if isinstance(each, range)]) < len(parts):
        return np.concatenate([as_array(each) for each in parts])
    return expanded(*np.array([(each.start, len(each)) for each in ranges]).T)


def run_bounds(slots: Slots) -> NDArray[np.int64]:
    """Return where each run of consecutive slots begins among them, and then their number."""
    slots = as_array(slots)
    return np.concatenate([[0], np.flatnonzero(slots[1:] - slots[:-1] != 1) + 1, [len(slots)]])


def are_consecutive(slots: Slots) -> bool:
    return bool(slots[-1] - slots[0] + 1 == len(slots))


def has_long_runs(slots: Slots, row_bytes: int) -> bool:
    if are_consecutive(slots):
        return True
    # A uniform sample shows in its first slots. A pass over all of them would give up the GIL.
    if len(run_bounds(slots[:_GLANCE])) > _GLANCE // 2:
        return False
    most = len(slots) * row_bytes // LONG_RUN_BYTES
    return len(run_bounds(slots)) - 1 <= most


def runs_of(slots: Slots) -> list[tuple[int, slice]]:
    """Return each run's first slot, and its place among the slots."""
    bounds = [0, len(slots)] if are_consecutive(slots) else run_bounds(slots).tolist()
    return [(int(slots[start]), slice(start, stop)) for start, stop in pairwise(bounds)]


def by_block(slots: Slots, starts: NDArray[np.int64]) -> Iterator[tuple[int, slice, Slots]]:
    """Divide slots among blocks that begin at `starts`, whose last entry is the end.

    Yield each block that has any: its number, their place among the slots, and its own slots.
    """
    if len(starts) == 2:
        yield 0, slice(0, len(slots)), slots
        return
    first, last = (starts.searchsorted([slots[0], slots[-1]], "right") - 1).tolist()
    edges = starts[first : last + 2]
    if isinstance(slots, range):
        bounds = np.clip(edges - slots.start, 0, len(slots))
    else:
        bounds = slots.searchsorted(edges)
    for block, (low, high) in enumerate(pairwise(bounds.tolist()), first):
        if low < high:
            yield block, slice(low, high), shifted(slots[low:high], -int(starts[block]))


def take_rows(matrix: NDArray[Any], slots: Slots, out: NDArray[Any]) -> None:
    """The `Take` of a matrix."""
    if has_long_runs(slots, out[0].nbytes):
        for first, place in runs_of(slots):
            np.copyto(out[place], matrix[first : first + place.stop - place.start], casting="no")
    else:
        # The default mode gathers into a temporary array first. No slot is out of range.
        np.take(matrix, slots, axis=0, out=out, mode="clip")
