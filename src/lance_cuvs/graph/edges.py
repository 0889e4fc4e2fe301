"""Adding edges to lists on the host."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import slices
from lance_cuvs.numerics.compiler import Array, Code, Value, Variable, run
from lance_cuvs.runtime.threads import each_block, stage_threads

_FEWEST_ROWS = 1 << 14


def add_both_ways(
    lists: NDArray[np.int32], owners: NDArray[np.int32], kept: NDArray[np.int32], room: int
) -> None:
    """Add an edge from each `i` to those in `kept[i]`, and then the edges back, nearest first.

    The list of `i` is `lists[owners[i]]`, and `owners[i]` also names it there. An edge is left out
    if its list has it, or has no free place among the first `room`.
    """
    count, columns = len(kept), np.ascontiguousarray(kept.T)

    def add(part: slice) -> None:
        run(
            _add, lists=lists, width=lists.shape[1], room=room, owners=owners, columns=columns,
            count=count, keep=len(columns), first=part.start, last=min(part.stop, count),
        )  # fmt: skip

    # Each part reads every edge, so there are no more than threads.
    with each_block(add, slices(count, max(-(-count // stage_threads()), _FEWEST_ROWS))) as done:
        list(done)


def _add(
    code: Code,
    lists: Array,
    width: Value,
    room: Value,
    owners: Array,
    columns: Array,
    count: Value,
    keep: Value,
    first: Value,
    last: Value,
) -> None:
    def append(source: Value, target: Value) -> None:
        own, row = lists.after(owners[source] * width), owners[target]
        place = Variable(code.full(0, "int64"))
        for _ in code.repeat(lambda: place.value < room):
            is_its_place = (own[place.value] < 0) | own[place.value].equals(row)
            with code.when(is_its_place):
                own[place.value] = row
            place.value = code.where(is_its_place, room, place.value + 1)

    for source in code.range(first, last):
        for column in code.range(0, keep):
            with code.when(columns[column * count + source] >= 0):
                append(source, columns[column * count + source])
    for column in code.range(0, keep):
        for source in code.range(0, count):
            target = columns[column * count + source]
            with code.when((target >= first) & (target < last)):
                append(target, source)
