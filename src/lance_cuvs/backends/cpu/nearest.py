"""The best target for each point: shortlisted by float32 BLAS, settled in float64."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.frame import Frame, repeated
from lance_cuvs.backends.screening import unit_rows
from lance_cuvs.model import Floats

_SCORES_PER_BLOCK = 1 << 19  # 2 MiB, so that the argmax finds them in the cache
_FEWEST_ROWS_PER_BLOCK = 64  # below this, BLAS mostly re-reads the targets
_VALUES_PER_SETTLEMENT = 1 << 19


def scratch_bytes(problems: int, targets: int) -> int:
    """What one thread's `Nearest.find` needs, whatever the number of points."""
    scores = max(_SCORES_PER_BLOCK, _FEWEST_ROWS_PER_BLOCK * problems * targets)
    return 4 * scores + 4 * 8 * _VALUES_PER_SETTLEMENT


class Nearest:
    """Targets are `(problems, targets, width)`. Safe to share between threads."""

    def __init__(self, targets: Floats, by_dot: bool = False) -> None:
        self.targets = targets.astype(np.float64, copy=False)
        self._by_dot = by_dot
        self._frame = frame = Frame.around(targets, by_dot)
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
        rows = _SCORES_PER_BLOCK // (problems * max(count, 2 * width))
        self.block_rows = max(rows, _FEWEST_ROWS_PER_BLOCK)

    def find(
        self, points: Floats, *, settle: bool = True
    ) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
        """For finite `(problems, points, width)`: the labels, and which points were settled."""
        problems, count, _ = points.shape
        labels = np.empty((problems, count), np.uint32)
        settled = np.zeros(count, bool)
        scratch = np.empty(problems * self.block_rows * self.targets.shape[1], np.float32)
        with np.errstate(all="ignore"):  # what overflows float32 is settled in float64
            for start in range(0, count, self.block_rows):
                rows = slice(start, start + self.block_rows)
                block = points[:, rows]
                narrow = self._narrowed(block)
                size = narrow.shape[1] * problems * self.targets.shape[1]
                scores = scratch[:size].reshape(problems, narrow.shape[1], -1)
                np.matmul(narrow, self._table, out=scores)
                best = scores.argmax(axis=2)
                if settle:
                    settled[start + self._settle(block, narrow[:, :, :-1], scores, best)] = True
                labels[:, rows] = best
        return labels, settled

    def _narrowed(self, points: Floats) -> NDArray[np.float32]:
        """Points in the frame, with a last component of 1 that picks up the bias."""
        moved = (unit_rows(points) if self._by_dot else points) - self._frame.centre[:, None]
        narrow = np.ones((*points.shape[:2], points.shape[2] + 1), np.float32)
        np.multiply(moved, self._frame.scale[:, None, None], out=narrow[:, :, :-1])
        return narrow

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
        narrow: NDArray[np.float32],
        scores: NDArray[np.float32],
        best: NDArray[np.intp],
    ) -> NDArray[np.intp]:
        """Correct `best` wherever another target is within the margin; return those rows."""
        flat = scores.reshape(-1)
        starts = np.arange(0, flat.size, scores.shape[2]).reshape(best.shape)
        top = flat[starts + best]
        flat[starts + best] = -np.inf
        second = flat[starts + scores.argmax(axis=2)]  # argmax is quicker than max on short rows
        flat[starts + best] = top
        floor = top - self._margins(narrow, top)
        problems, rows = np.nonzero(~(second < floor))  # negated, so that NaN is unsure
        if rows.size:
            owners, labels = np.nonzero(~(scores[problems, rows] < floor[problems, rows, None]))
            costs = self._exact_costs(points, problems[owners], rows[owners], labels)
            order = np.lexsort((costs, owners))  # stable: ties go to the lowest label
            best[problems, rows] = labels[order[np.searchsorted(owners, np.arange(rows.size))]]
        return rows

    def _exact_costs(
        self,
        points: Floats,
        problems: NDArray[np.intp],
        rows: NDArray[np.intp],
        labels: NDArray[np.intp],
    ) -> NDArray[np.float64]:
        costs = np.empty(len(labels))
        stride = max(1, _VALUES_PER_SETTLEMENT // points.shape[2])
        for start in range(0, len(labels), stride):
            pairs = slice(start, start + stride)
            point = points[problems[pairs], rows[pairs]]
            target = self.targets[problems[pairs], labels[pairs]]
            terms = -point * target if self._by_dot else np.square(point - target)
            costs[pairs] = terms.sum(axis=1)
        return costs
