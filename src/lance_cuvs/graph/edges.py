"""Adding edges to lists on the host."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import slices
from lance_cuvs.numerics.compiler import Array, Code, Value, Variable, run
from lance_cuvs.runtime.threads import run_blocks, stage_threads

_FEWEST_ROWS, _ROWS_AHEAD = 1 << 14, 2
_LANES = 4
"""The places of a list that are compared at once. No list has less room."""


def add_both_ways(
    lists: NDArray[np.int32], owners: NDArray[np.int32], kept: NDArray[np.int32], room: int
) -> None:
    """Add an edge from each `i` to those in `kept[i]`, and then the edges back, column by column.

    The list of `i` is `lists[owners[i]]`, and `owners[i]` also names it there. An edge is left out
    if its list has it, or has no free place among the first `room`.
    """
    count, keep = kept.shape
    columns = np.empty((keep, count), np.int32)

    def transpose(part: slice) -> None:
        columns[:, part] = kept[part].T

    def add(part: int) -> None:
        run(
            _add, lists=lists, width=lists.shape[1], room=room, owners=owners, columns=columns,
            count=count, keep=keep, part=part, parts=parts,
        )  # fmt: skip

    # Each part reads every edge, so there are no more than threads. The first rows get most of the
    # edges back, so the parts take turns by row.
    parts = 1 << min(stage_threads(), -(-count // _FEWEST_ROWS)).bit_length() - 1
    run_blocks(transpose, slices(count, _FEWEST_ROWS))
    run_blocks(add, range(parts))


def _add(
    code: Code,
    lists: Array,
    width: Value,
    room: Value,
    owners: Array,
    columns: Array,
    count: Value,
    keep: Value,
    part: Value,
    parts: Value,
) -> None:
    def append(source: Value, target: Value) -> None:
        own, row = lists.after(owners[source] * width), owners[target]
        free, same = Variable(code.full(0, "int64")), Variable(code.full(0, "int64"))
        for start in code.range(0, room, _LANES):
            first = code.min(start, room - _LANES)
            free.value |= (own.load(first, _LANES) < 0).bits() << first
            same.value |= own.load(first, _LANES).equals(row).bits()
        with code.when((free.value > 0) & same.value.equals(0)):
            own[code.lowest_bit(free.value)] = row

    for source in code.range(part, count, parts):
        later = code.min(source + parts * _ROWS_AHEAD, count - 1)
        lists.prefetch_span(owners[later] * width, width)
        for column in code.range(0, keep):
            with code.when(columns[column * count + source] >= 0):
                append(source, columns[column * count + source])
    for column in code.range(0, keep):
        for source in code.range(0, count):
            target = columns[column * count + source]
            with code.when((target >= 0) & (target & (parts - 1)).equals(part)):
                append(target, source)
