"""Making sure that a search can get from any row of level 0 to any other.

Nearest rows alone leave tight clusters and copies apart, and under dot nothing leads to short rows.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.compiler import Array, Code, Value, Variable, run

SPARE_PLACES = 2
"""The places at the end of each list that must be left free for `connect`."""
_UNSEEN, _REACHED, _RETURNS = 0, 1, 3
_ROWS_AHEAD = 8


def connect(neighbours: NDArray[np.int32], root: int) -> None:
    """Add edges, so that `root` reaches every row, and every row reaches `root`."""
    _walk(neighbours, root, parents=np.empty(len(neighbours), np.int32))


def count_cut_off(neighbours: NDArray[np.int32], root: int) -> int:
    """Count the rows that `root` does not reach, or that do not reach it. Check the range first."""
    marks, queue = _walk(neighbours, root, parents=None)
    left = queue[marks[queue] == _REACHED]
    while len(left):
        arguments = {"neighbours": neighbours, "width": neighbours.shape[1], "marks": marks}
        run(_mark_returning, **arguments, queue=left, count=len(left))
        if (marks[left] == _REACHED).all():
            break
        left = left[marks[left] == _REACHED]
    return int(np.count_nonzero(marks != _RETURNS))


def _walk(
    neighbours: NDArray[np.int32], root: int, parents: NDArray[np.int32] | None
) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    rows, width = neighbours.shape
    marks, queue = np.zeros(rows + 1, np.uint8), np.full(rows + _ROWS_AHEAD, root, np.int32)
    marks[0], marks[1 + root] = _REACHED, _RETURNS  # the first stands for a list's padding
    run(
        _breadth_first, neighbours=neighbours, rows=rows, width=width, marks=marks[1:],
        queue=queue, parents=parents,
    )  # fmt: skip
    return marks[1:], queue


def _breadth_first(
    code: Code,
    neighbours: Array,
    rows: Value,
    width: Value,
    marks: Array,
    queue: Array,
    parents: Array | None,
) -> None:
    """Mark the rows that the queue's first reaches, and those seen to lead back to it.

    With `parents` as scratch, also add the edges that make both true of every row.
    """
    head, tail = Variable(code.full(0, "int64")), Variable(code.full(1, "int64"))

    def enqueue(row: Value, parent: Value) -> None:
        marks[row], queue[tail.value] = code.full(_REACHED, "uint8"), row
        tail.value += 1
        if parents:
            parents[row] = parent

    def drain() -> None:
        for _ in code.repeat(lambda: head.value < tail.value):
            row, later = queue[head.value], queue[head.value + _ROWS_AHEAD]
            for place in code.range(0, width + 15, 16):
                neighbours.prefetch(later * width + code.min(place, width - 1))
            seen = Variable(marks[row])
            for place in code.range(row * width, (row + 1) * width):
                mark = marks[neighbours[place]]
                seen.value |= mark
                with code.when(mark.equals(_UNSEEN)):
                    enqueue(neighbours[place], row)
            if parents:  # the parent came earlier, and so returns
                with code.when(~seen.value.equals(_RETURNS)):
                    neighbours[(row + 1) * width - 2] = parents[row]
            marks[row] = code.full(_RETURNS, "uint8") if parents else seen.value
            head.value += 1

    drain()
    for row in code.range(0, rows) if parents else ():
        with code.when(marks[row].equals(_UNSEEN)):
            host = Variable(queue[tail.value - 1])
            for back in code.range(0, width):  # to end on the nearest that was reached
                other = neighbours[(row + 1) * width - 1 - back]
                host.value = code.where(marks[other].equals(_RETURNS), other, host.value)
            # The row goes between the host and any that the host took in earlier.
            neighbours[(row + 1) * width - 1] = neighbours[(host.value + 1) * width - 1]
            neighbours[(host.value + 1) * width - 1] = row
            enqueue(row, host.value)
            drain()


def _mark_returning(
    code: Code, neighbours: Array, width: Value, marks: Array, queue: Array, count: Value
) -> None:
    for at in code.range(0, count):
        row = queue[at]
        for place in code.range(row * width, (row + 1) * width):
            marks[row] |= marks[neighbours[place]]
