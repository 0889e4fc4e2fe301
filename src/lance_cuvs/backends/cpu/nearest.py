"""The best target for each point: shortlisted by float32 BLAS, settled in float64."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arrays import runs
from lance_cuvs.backends.frame import Frame, repeated
from lance_cuvs.backends.screening import unit_rows
from lance_cuvs.model import Floats

_SCORES_PER_BLOCK = 1 << 19  # 2 MiB, so that the argmax finds them in the cache
_FEWEST_ROWS_PER_BLOCK = 64  # below this, BLAS mostly re-reads the targets
_VALUES_PER_GROUP = 1 << 19
"""Blocks share what NumPy calls they can, because threads queue for the GIL after each."""
_VALUES_PER_SETTLEMENT = 1 << 18


def scratch_bytes(problems: int, targets: int) -> int:
    """What one thread's `Nearest.find` needs, whatever the number of points."""
    scores = max(_SCORES_PER_BLOCK, _FEWEST_ROWS_PER_BLOCK * problems * targets)
    return 4 * scores + 16 * _VALUES_PER_GROUP + 32 * _VALUES_PER_SETTLEMENT


class Nearest:
    """Targets are `(problems, targets, width)`. Safe to share between threads."""

    def __init__(self, targets: Floats, by_dot: bool = False, frame: Frame | None = None) -> None:
        self.targets = targets.astype(np.float64, copy=False)
        self._by_dot = by_dot
        self.frame = frame = frame or Frame.around(targets, by_dot)
        problems, count, width = targets.shape
        self._table = np.empty((problems, width + 1, count), np.float32)
        with np.errstate(all="ignore"):
            moved = self.targets * frame.gain - frame.centre[:, None]
            moved *= frame.scale[:, None, None]
            squares = np.vecdot(moved, moved)
            lean = frame.centre * frame.scale[:, None]
            bias = np.vecdot(moved, lean[:, None]) if by_dot else -squares / 2
            self._table[:, :width] = moved.transpose(0, 2, 1)
            self._table[:, width] = np.where(repeated(self.targets), -np.inf, bias)
        self._longest = np.sqrt(squares.max())
        self._largest_bias = np.abs(bias).max()

    def find(self, points: Floats) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
        """For finite `(problems, points, width)`: the labels, and which points were settled."""
        problems, count, width = points.shape
        labels = np.empty((problems, count), np.uint32)
        settled = np.empty(count, bool)
        group_rows = max(_VALUES_PER_GROUP // (problems * max(width, 8)), _FEWEST_ROWS_PER_BLOCK)
        with np.errstate(all="ignore"):  # what overflows float32 is settled in float64
            for rows in runs(count, group_rows):
                labels[:, rows], settled[rows] = self._find_group(points[:, rows])
        return labels, settled

    def guess(self, problem: int, narrow: NDArray[np.float32]) -> NDArray[np.intp]:
        """The best in float32, for one problem's `narrowed` points."""
        best = np.empty(len(narrow), np.intp)
        with np.errstate(all="ignore"):
            for rows, scores in _scores(narrow[None], self._table[problem, None]):
                scores[0].argmax(axis=1, out=best[rows])
        return best

    def scores(self, problem: int, narrow: NDArray[np.float32]) -> NDArray[np.float32]:
        """`(points, targets)` for a few such points. The best is the highest."""
        with np.errstate(all="ignore"):
            return np.asarray(narrow @ self._table[problem])

    def narrowed(self, points: Floats) -> NDArray[np.float32]:
        """Points in the frame, with a last component of 1 that picks up the bias."""
        moved = (unit_rows(points) if self._by_dot else points) - self.frame.centre[:, None]
        narrow = np.ones((*points.shape[:2], points.shape[2] + 1), np.float32)
        with np.errstate(over="ignore"):
            np.multiply(moved, self.frame.scale[:, None, None], out=narrow[:, :, :-1])
        return narrow

    def _find_group(self, points: Floats) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        narrow = self.narrowed(points)
        best = np.empty(points.shape[:2], np.intp)
        top, second = np.empty((2, *best.shape), np.float32)
        for rows, scores in _scores(narrow, self._table):
            flat = scores.reshape(-1)
            starts = np.arange(0, flat.size, scores.shape[2]).reshape(len(scores), -1)
            best[:, rows] = scores.argmax(axis=2)
            winners = starts + best[:, rows]
            top[:, rows] = flat[winners]
            flat[winners] = -np.inf
            second[:, rows] = flat[starts + scores.argmax(axis=2)]  # quicker than max on short rows
        floor = top - self._margins(narrow[:, :, :-1], top)
        unsure = ~(second < floor)  # negated, so that NaN is unsure
        settled = unsure.any(axis=0)
        again = np.flatnonzero(settled)
        for some, scores in _scores(narrow[:, again], self._table):
            problems, places = np.nonzero(unsure[:, again[some]])
            owners = again[some][places]
            close = ~(scores[problems, places] < floor[problems, owners, None])
            close[np.arange(len(close)), best[problems, owners]] = True  # however it rounds now
            best[problems, owners] = self._settle(points, problems, owners, close)
        return best, settled

    def _margins(self, narrow: NDArray[np.float32], top: NDArray[np.float32]) -> Floats:
        """Twice the most that a float32 score of any possible winner can be out by."""
        squares = np.einsum("prw,prw->pr", narrow, narrow)
        length = np.sqrt(squares)
        if self._by_dot:
            magnitude = length * self._longest + self._largest_bias
        else:
            # By the triangle inequality, no target much longer than this can be the nearest.
            reach = 1.25 * (length + np.sqrt(np.maximum(squares - 2 * top, 0)))
            magnitude = length * reach + reach * reach / 2
        return magnitude * ((narrow.shape[2] + 4) * 2.0**-23) + 1e-30

    def _settle(
        self,
        points: Floats,
        problems: NDArray[np.intp],
        rows: NDArray[np.intp],
        close: NDArray[np.bool_],
    ) -> NDArray[np.intp]:
        """For each of these points, the best in float64 of its `close` targets."""
        owners, labels = np.nonzero(close)
        costs = self._exact_costs(points, problems[owners], rows[owners], labels)
        order = np.lexsort((costs, owners))  # stable: ties go to the lowest label
        return labels[order[np.searchsorted(owners, np.arange(rows.size))]]

    def _exact_costs(
        self,
        points: Floats,
        problems: NDArray[np.intp],
        rows: NDArray[np.intp],
        labels: NDArray[np.intp],
    ) -> NDArray[np.float64]:
        costs = np.empty(len(labels))
        stride = max(1, _VALUES_PER_SETTLEMENT // points.shape[2])
        for pairs in runs(len(labels), stride):
            point = points[problems[pairs], rows[pairs]]
            target = self.targets[problems[pairs], labels[pairs]]
            terms = -point * target if self._by_dot else np.square(point - target)
            costs[pairs] = terms.sum(axis=1)
        return costs


def _scores(
    narrow: NDArray[np.float32], table: NDArray[np.float32]
) -> Iterator[tuple[slice, NDArray[np.float32]]]:
    """Runs of rows and their `(problems, rows, targets)` scores, in one reused buffer."""
    (problems, count, _), targets = narrow.shape, table.shape[2]
    length = max(_SCORES_PER_BLOCK // (problems * targets), _FEWEST_ROWS_PER_BLOCK)
    scratch = np.empty(problems * min(length, count) * targets, np.float32)
    for rows in runs(count, length):
        block = narrow[:, rows]
        scores = scratch[: problems * block.shape[1] * targets].reshape(problems, -1, targets)
        yield rows, np.matmul(block, table, out=scores)
