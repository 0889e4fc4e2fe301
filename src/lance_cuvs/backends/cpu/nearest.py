"""The best target for each point: ranked in float32, settled in float64."""

from __future__ import annotations

from functools import partial

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arrays import runs
from lance_cuvs.backends.frame import Frame, repeated
from lance_cuvs.backends.screening import unit_gains, unit_rows
from lance_cuvs.model import Floats

_VALUES_PER_BATCH = 1 << 17
_SCORES_PER_BLOCK = 1 << 19
_FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 64, 1024  # with fewer, BLAS mostly re-reads the targets


def _batch_rows(width: int) -> int:
    """Enough to repay reading a large table, and few enough to stay in the cache."""
    return min(max(_VALUES_PER_BATCH // width // 32, 1), 16) * 32


def scratch_bytes(width: int) -> int:
    """What one thread's `Nearest.find` needs, whatever the number of points."""
    return 4 * _batch_rows(width) * (width + 3)


def _framed(targets: Floats, frame: Frame, by_dot: bool) -> tuple[Floats, Floats]:
    """The targets, and their biases."""
    moved = targets * np.float64(frame.gain)
    moved -= frame.centre[:, None]
    moved *= frame.scale[:, None, None]
    if by_dot:
        return moved, np.vecdot(moved, (frame.centre * frame.scale[:, None])[:, None])
    return moved, np.vecdot(moved, moved) / -2


def strides_of(points: Floats) -> tuple[int, int]:
    """Between problems and between rows, in elements. A row's own lie side by side."""
    assert points.shape[2] == 1 or not points.size or points.strides[2] == points.itemsize
    return points.strides[0] // points.itemsize, points.strides[1] // points.itemsize


class Nearest:
    """Targets are `(problems, targets, width)`. Safe to share between threads."""

    def __init__(
        self,
        targets: Floats,
        by_dot: bool = False,
        frame: Frame | None = None,
        is_exact: bool = True,
    ) -> None:
        from lance_cuvs.backends.cpu import compiler, kernels  # only now: LLVM takes 0.1 s to load

        self.targets = np.ascontiguousarray(targets, np.float64)
        self._by_dot, self._frame = by_dot, frame or Frame.around(targets, by_dot)
        (problems, count, width), block = targets.shape, kernels.block_targets()
        rows = np.zeros((problems, count + -count % kernels.TARGET_PADDING, 1 + width), np.float32)
        with np.errstate(all="ignore"):  # what overflows float32 is settled in float64
            moved, biases = _framed(self.targets, self._frame, by_dot)
            rows[:, :count, 0] = np.where(is_exact and repeated(self.targets), -np.inf, biases)
            rows[:, count:, 0], rows[:, :count, 1:] = -np.inf, moved
            longest = float(np.sqrt(np.vecdot(moved, moved).max())) if by_dot else 0.0
        self._table = rows.reshape(problems, -1, block, 1 + width).swapaxes(2, 3).copy()
        self._run = partial(
            compiler.run, kernels.find_nearest, num_targets=count, by_dot=int(by_dot),
            longest=longest, largest_bias=float(np.abs(biases).max()), is_exact=int(is_exact),
            rounding=(width + 4) * 2.0**-23,  # twice the most that a score's terms lose
        )  # fmt: skip

    def find(
        self, points: Floats, gains: NDArray[np.float64] | None = None, first: int = 0
    ) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
        """For finite `(problems, points, width)`: the labels, and which points were settled.

        Each point is multiplied by its gain. The problems are those from `first` on.
        """
        problems, count, width = points.shape
        assert width == self.targets.shape[2] and first + problems <= len(self.targets)
        if points.strides[2] != points.itemsize:
            points = points.copy()
        if self._by_dot and gains is None:
            (gains,) = unit_gains(points)
        labels, settled = np.empty((problems, count), np.uint32), np.zeros(count, np.uint8)
        problem_stride, row_stride = strides_of(points)
        self._run(
            points=points, problem_stride=problem_stride, row_stride=row_stride, problems=problems,
            count=count, width=width, gains=gains, centre=self._frame.centre[first:],
            scales=self._frame.scale[first:], targets=self.targets[first:],
            table=self._table[first:], scratch=_aligned(scratch_bytes(width) // 4),
            batch_rows=_batch_rows(width), labels=labels, settled=settled,
        )  # fmt: skip
        return labels, settled.view(np.bool_)


def _aligned(count: int) -> NDArray[np.float32]:
    """A load that spans two lines of the cache costs two."""
    room = np.empty(count + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][:count]


class Scores:
    """Every score of a few points against `(targets, width)`, by BLAS. The best is the highest."""

    def __init__(self, targets: Floats, by_dot: bool = False, frame: Frame | None = None) -> None:
        self._by_dot, self._frame = by_dot, frame or Frame.around(targets[None], by_dot)
        with np.errstate(all="ignore"):
            (moved,), (biases,) = _framed(targets[None], self._frame, by_dot)
            biases[repeated(targets[None])[0]] = -np.inf
            self._table = np.vstack([moved.T, biases], dtype=np.float32)

    def narrowed(self, points: Floats) -> NDArray[np.float32]:
        """Points in the frame, with a last component of 1 that picks up the bias."""
        moved = (unit_rows(points) if self._by_dot else points) - self._frame.centre
        narrow = np.ones((len(points), points.shape[1] + 1), np.float32)
        with np.errstate(over="ignore"):
            np.multiply(moved, self._frame.scale, out=narrow[:, :-1])
        return narrow

    def of(self, narrow: NDArray[np.float32]) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):
            return np.asarray(narrow @ self._table)

    def best(self, points: Floats) -> NDArray[np.intp]:
        """Each point's target, for any number of points. Unlike `Nearest`, it compiles nothing."""
        rows = _SCORES_PER_BLOCK // self._table.shape[1]
        blocks = runs(len(points), min(max(rows, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS))
        return np.concatenate([self.of(self.narrowed(points[at])).argmax(axis=1) for at in blocks])
