"""The best target for each point: ranked in float32, settled in float64."""

from __future__ import annotations

from functools import partial

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import Floats, slices
from lance_cuvs.numerics.scaler import Scaler, duplicates
from lance_cuvs.numerics.screening import inverse_norms, unit_rows

_VALUES_PER_BATCH = 1 << 17
_SCORES_PER_BLOCK = 1 << 19
_FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 64, 1024  # with fewer, BLAS mostly re-reads the targets


def _batch_rows(width: int) -> int:
    """Return a batch's rows: enough to repay reading a large table, few enough to stay cached."""
    return min(max(_VALUES_PER_BATCH // width // 32, 1), 16) * 32


def scratch_bytes(width: int) -> int:
    """Return the bytes that one thread's `Nearest.find` needs, for any number of points."""
    return 4 * _batch_rows(width) * (width + 3)


def _scaled(targets: Floats, scaler: Scaler, by_dot: bool) -> tuple[Floats, Floats]:
    """Return the scaled targets, and their biases."""
    moved = targets * np.float64(scaler.dot_factor)
    moved -= scaler.centre[:, None]
    moved *= scaler.scale[:, None, None]
    if by_dot:
        return moved, np.vecdot(moved, (scaler.centre * scaler.scale[:, None])[:, None])
    return moved, np.vecdot(moved, moved) / -2


def strides_of(points: Floats) -> tuple[int, int]:
    """Return the subspace and row strides, in elements. Each row must be contiguous."""
    assert points.shape[2] == 1 or not points.size or points.strides[2] == points.itemsize
    return points.strides[0] // points.itemsize, points.strides[1] // points.itemsize


class Nearest:
    """A search for each point's best of `(subspaces, targets, width)` targets. Thread-safe."""

    def __init__(
        self,
        targets: Floats,
        by_dot: bool = False,
        scaler: Scaler | None = None,
        is_exact: bool = True,
    ) -> None:
        from lance_cuvs.numerics import compiler, kernels

        self.targets = np.ascontiguousarray(targets, np.float64)
        self._by_dot, self._scaler = by_dot, scaler or Scaler.fit(targets, by_dot)
        (subspaces, count, width), block = targets.shape, kernels.block_targets()
        rows = np.zeros((subspaces, count + -count % kernels.TARGET_PADDING, 1 + width), np.float32)
        with np.errstate(all="ignore"):  # what overflows float32 is settled in float64
            moved, biases = _scaled(self.targets, self._scaler, by_dot)
            rows[:, :count, 0] = np.where(is_exact and duplicates(self.targets), -np.inf, biases)
            rows[:, count:, 0], rows[:, :count, 1:] = -np.inf, moved
            longest = float(np.sqrt(np.vecdot(moved, moved).max())) if by_dot else 0.0
        self._table = rows.reshape(subspaces, -1, block, 1 + width).swapaxes(2, 3).copy()
        self._run = partial(
            compiler.run, kernels.find_nearest, num_targets=count, by_dot=int(by_dot),
            longest=longest, largest_bias=float(np.abs(biases).max()), is_exact=int(is_exact),
            rounding=(width + 4) * 2.0**-23,  # twice the most that a score's terms lose
        )  # fmt: skip

    def find(
        self, points: Floats, inv_norms: NDArray[np.float64] | None = None, first: int = 0
    ) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
        """Label finite `(subspaces, points, width)` points, and mark those settled in float64.

        Each point is multiplied by its inverse norm. The subspaces are those from `first` on.
        """
        subspaces, count, width = points.shape
        assert width == self.targets.shape[2] and first + subspaces <= len(self.targets)
        if points.strides[2] != points.itemsize:
            points = points.copy()
        if self._by_dot and inv_norms is None:
            (inv_norms,) = inverse_norms(points)
        labels, settled = np.empty((subspaces, count), np.uint32), np.zeros(count, np.uint8)
        subspace_stride, row_stride = strides_of(points)
        self._run(
            points=points, subspace_stride=subspace_stride, row_stride=row_stride,
            subspaces=subspaces, count=count, width=width, inv_norms=inv_norms,
            centre=self._scaler.centre[first:], scales=self._scaler.scale[first:],
            targets=self.targets[first:],
            table=self._table[first:], scratch=_aligned(scratch_bytes(width) // 4),
            batch_rows=_batch_rows(width), labels=labels, settled=settled,
        )  # fmt: skip
        return labels, settled.view(np.bool_)


def _aligned(count: int) -> NDArray[np.float32]:
    """Allocate floats aligned to a cache line, as a load that spans two lines costs double."""
    room = np.empty(count + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][:count]


class Scores:
    """A BLAS scorer of a few points against `(targets, width)`. The highest score is best."""

    def __init__(self, targets: Floats, by_dot: bool = False, scaler: Scaler | None = None) -> None:
        self._by_dot, self._scaler = by_dot, scaler or Scaler.fit(targets[None], by_dot)
        with np.errstate(all="ignore"):
            (moved,), (biases,) = _scaled(targets[None], self._scaler, by_dot)
            biases[duplicates(targets[None])[0]] = -np.inf
            self._table = np.vstack([moved.T, biases], dtype=np.float32)

    def narrowed(self, points: Floats) -> NDArray[np.float32]:
        """Scaled points, with a last component of 1 that picks up the bias."""
        moved = (unit_rows(points) if self._by_dot else points) - self._scaler.centre
        narrow = np.ones((len(points), points.shape[1] + 1), np.float32)
        with np.errstate(over="ignore"):
            np.multiply(moved, self._scaler.scale, out=narrow[:, :-1])
        return narrow

    def of(self, narrow: NDArray[np.float32]) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):
            return np.asarray(narrow @ self._table)

    def best(self, points: Floats) -> NDArray[np.intp]:
        """Return the best target of any number of points. Unlike `Nearest`, compile nothing."""
        rows = _SCORES_PER_BLOCK // self._table.shape[1]
        blocks = slices(len(points), min(max(rows, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS))
        return np.concatenate([self.of(self.narrowed(points[at])).argmax(axis=1) for at in blocks])
