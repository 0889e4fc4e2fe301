"""Making sure that a search can get from any row of level 0 to any other.

Nearest rows alone leave tight clusters and copies apart, and under dot nothing leads to short rows.
"""

from __future__ import annotations

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.compiler import Array, Code, Value, Variable, run
from lance_cuvs.runtime.threads import each_block, stage_threads

SPARE_PLACES = 2
"""The places at the end of each list that must be left free for `connect`."""
_UNSEEN, _REACHED, _RETURNS = 0, 1, 3
_ROWS_AHEAD = 8
_FEWEST_SHARED, _SHARED_PART = 1 << 13, 64
"""Threads share a frontier of so many rows, if it is also such a part of all rows."""


def connect(neighbours: NDArray[np.int32], root: int) -> None:
    """Add edges, so that `root` reaches every row, and every row reaches `root`."""
    walk = _Walk(neighbours, root)
    unseen = np.flatnonzero(walk.marks == _UNSEEN)
    run(_take_in, **walk.arguments(), unseen=unseen, count=len(unseen), root=root)
    neighbours[walk.not_returning(), -2] = root


def count_cut_off(neighbours: NDArray[np.int32], root: int) -> int:
    """Count the rows that `root` does not reach, or that do not reach it. Check the range first."""
    walk = _Walk(neighbours, root)
    return len(walk.not_returning()) + int(np.count_nonzero(walk.marks == _UNSEEN))


class _Walk:
    """Marks of the rows that the root reaches, and of those that were seen to lead back to it."""

    def __init__(self, neighbours: NDArray[np.int32], root: int) -> None:
        rows = len(neighbours)
        self._neighbours, padded = neighbours, np.zeros(1 + rows, np.uint8)
        padded[0], padded[1 + root] = _REACHED, _RETURNS  # the first stands for a list's padding
        self.marks, self._queue = padded[1:], np.zeros(rows + _ROWS_AHEAD, np.int32)
        frontier, wide = np.array([root]), max(_FEWEST_SHARED, rows // _SHARED_PART)
        while len(frontier):
            if len(frontier) < wide:
                self._queue[: len(frontier)], ends = frontier, np.array([0, len(frontier)])
                run(_walk_until_wide, **self.arguments(), ends=ends, wide=wide)
                frontier = self._queue[slice(*ends)].astype(np.int64)
            else:
                frontier = self._step_in_threads(frontier)

    def arguments(self) -> dict[str, object]:
        arrays = {"neighbours": self._neighbours, "marks": self.marks, "queue": self._queue}
        return {**arrays, "width": self._neighbours.shape[1]}

    def not_returning(self) -> NDArray[np.int64]:
        """Return the reached rows from which no path leads to the root."""
        left = np.flatnonzero(self.marks == _REACHED)
        while True:
            self._queue[: len(left)] = left
            run(_mark_returning, **self.arguments(), count=len(left))
            if (stays := self.marks[left] == _REACHED).all():
                return left
            left = left[stays]

    def _step_in_threads(self, frontier: NDArray[np.int64]) -> NDArray[np.int64]:
        """Visit the frontier, and return the next. Each thread marks an array of its own."""

        def visit(rows: NDArray[np.int64]) -> NDArray[np.uint8]:
            found = np.zeros(1 + len(self.marks), np.uint8)[1:]
            run(
                _visit, neighbours=self._neighbours, width=self._neighbours.shape[1],
                marks=self.marks, rows=rows, count=len(rows), found=found,
            )  # fmt: skip
            return found

        with each_block(visit, np.array_split(frontier, stage_threads())) as parts:
            found = reduce(lambda total, part: np.bitwise_or(total, part, out=total), parts)
        frontier = np.flatnonzero((self.marks == _UNSEEN) & (found != _UNSEEN))
        self.marks |= found
        return frontier


def _visit(
    code: Code,
    neighbours: Array,
    width: Value,
    marks: Array,
    rows: Array,
    count: Value,
    found: Array,
) -> None:
    for at in code.range(0, count):
        neighbours.prefetch_span(rows[code.min(at + _ROWS_AHEAD, count - 1)] * width, width)
        row, seen = rows[at], Variable(code.full(_REACHED, "uint8"))
        for place in code.range(row * width, (row + 1) * width):
            seen.value |= marks[neighbours[place]]
            found[neighbours[place]] |= code.full(_REACHED, "uint8")
        found[row] |= seen.value


def _drain(
    code: Code,
    neighbours: Array,
    width: Value,
    marks: Array,
    queue: Array,
    head: Variable,
    tail: Variable,
    wide: Value,
) -> None:
    """Visit the queue's rows and all that they lead to, until none waits, or `wide` do."""
    for _ in code.repeat(lambda: (head.value < tail.value) & (tail.value - head.value < wide)):
        neighbours.prefetch_span(queue[head.value + _ROWS_AHEAD] * width, width)
        row = queue[head.value]
        seen = Variable(marks[row])
        for place in code.range(row * width, (row + 1) * width):
            other = neighbours[place]
            seen.value |= marks[other]
            with code.when(marks[other].equals(_UNSEEN)):
                marks[other], queue[tail.value] = code.full(_REACHED, "uint8"), other
                tail.value += 1
        marks[row] = seen.value
        head.value += 1


def _walk_until_wide(
    code: Code,
    neighbours: Array,
    width: Value,
    marks: Array,
    queue: Array,
    ends: Array,
    wide: Value,
) -> None:
    head, tail = Variable(ends[0]), Variable(ends[1])
    _drain(code, neighbours, width, marks, queue, head, tail, wide)
    ends[0], ends[1] = head.value, tail.value


def _take_in(
    code: Code,
    neighbours: Array,
    width: Value,
    marks: Array,
    queue: Array,
    unseen: Array,
    count: Value,
    root: Value,
) -> None:
    """Give each row that is still unseen an edge from a reached one, and walk on from it."""
    latest = Variable(root)
    for at in code.range(0, count):
        row = unseen[at]
        with code.when(marks[row].equals(_UNSEEN)):
            host = Variable(latest.value)
            for back in code.range(0, width):  # to end on the nearest that was reached
                other = neighbours[(row + 1) * width - 1 - back]
                host.value = code.where((other >= 0) & (marks[other] > _UNSEEN), other, host.value)
            # The row goes between the host and any that the host took in earlier.
            neighbours[(row + 1) * width - 1] = neighbours[(host.value + 1) * width - 1]
            neighbours[(host.value + 1) * width - 1] = row
            marks[row], queue[0], latest.value = code.full(_REACHED, "uint8"), row, row
            head, tail = (Variable(code.full(each, "int64")) for each in (0, 1))
            _drain(code, neighbours, width, marks, queue, head, tail, count + 1)


def _mark_returning(
    code: Code, neighbours: Array, width: Value, marks: Array, queue: Array, count: Value
) -> None:
    for at in code.range(0, count):
        neighbours.prefetch_span(queue[at + _ROWS_AHEAD] * width, width)
        row, seen = queue[at], Variable(code.full(_REACHED, "uint8"))
        for place in code.range(row * width, (row + 1) * width):
            seen.value |= marks[neighbours[place]]
        marks[row] = seen.value
