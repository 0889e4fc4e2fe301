"""The shift and scale that let narrow floats tell targets (centroids or codewords) apart.

With `x' = (x - centre) * scale` and `c' = (c * gain - centre) * scale`, the best target has the
largest `x' . c' + bias`. By distance the bias is `-|c'|^2 / 2`. By dot product, where `x` is
first made of unit length, it is `scale * centre . c'`.

A poor frame costs time, never correctness: it only makes more rows too close to call.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.backends.contract import Queries
from lance_cuvs.backends.screening import unit_rows
from lance_cuvs.model import Floats

# Leaves float16 room for vectors 2,000 times longer, or 500,000 times shorter, than is typical.
_TYPICAL_LENGTH = 32.0
_LANDMARKS = 32


@dataclass(frozen=True)
class Frame:
    centre: NDArray[np.float64]
    """`(problems, width)`."""
    scale: NDArray[np.float64]
    """`(problems,)`."""
    gain: float
    """Brings targets compared by dot product to about unit length; otherwise 1."""

    @classmethod
    def around(cls, targets: Floats, by_dot: bool = False) -> Frame:
        """Fit `(problems, targets, width)`, by medians so that outliers do not move it."""
        landmarks = targets[:, :: -(-targets.shape[1] // _LANDMARKS)].astype(np.float64)
        gain = 1 / float(_typical_length(landmarks)[0]) if by_dot else 1.0
        landmarks *= gain
        centre = np.sort(landmarks, axis=1)[:, landmarks.shape[1] // 2]
        radius = _typical_length(landmarks - centre[:, None])
        return cls(np.ascontiguousarray(centre), _TYPICAL_LENGTH / radius, gain)


def _typical_length(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    """Per problem, the median of the lengths that are not zero, or 1."""
    lengths = np.pad(np.sort(np.sqrt(np.vecdot(vectors, vectors)), axis=1), ((0, 0), (1, 0)))
    middle = lengths.shape[1] - 1 - np.count_nonzero(lengths, axis=1) // 2
    typical = lengths[np.arange(len(lengths)), middle]
    return np.where(typical > 0, typical, 1.0)


def repeated(targets: Floats) -> NDArray[np.bool_]:
    """Mark, in `(problems, targets)`, copies of an earlier target.

    A copy can never win, as ties go to the lowest index, but would make every row near it too
    close to call. Not every copy need be found.
    """
    keys = targets[:, :, :64] @ np.sqrt(np.arange(2, 2 + min(64, targets.shape[2])))
    order = np.argsort(keys, axis=1, kind="stable")
    problem, rank = np.nonzero(np.diff(np.take_along_axis(keys, order, axis=1), axis=1) == 0)
    earlier, later = order[problem, rank], order[problem, rank + 1]
    copies = np.zeros(keys.shape, bool)
    copies[problem, later] = (targets[problem, earlier] == targets[problem, later]).all(axis=1)
    return copies


class QueryFrame:
    """Queries as targets. Once `biases` folds in the limits, a row is within some query's limit
    exactly when its best score reaches `|x'|^2 / 2`, or for dot, whose rows are not made of unit
    length here, zero.
    """

    def __init__(self, queries: Queries) -> None:
        self.by_dot = queries.metric is Metric.DOT
        vectors, rows = queries.vectors, queries.landmarks.astype(np.float64)
        if self.by_dot:
            row_length, length = (float(_typical_length(each[None])[0]) for each in (rows, vectors))
            scale = np.array([_TYPICAL_LENGTH / row_length])
            self.frame = Frame(np.zeros((1, vectors.shape[1])), scale, row_length / length)
        else:
            rows = unit_rows(rows) if queries.metric is Metric.COSINE else rows
            self.frame = Frame.around((rows if len(rows) else vectors)[None])
        with np.errstate(over="ignore"):
            self.moved = (vectors * self.frame.gain - self.frame.centre) * self.frame.scale
            self._squares = np.vecdot(self.moved, self.moved)

    def biases(self, limits: NDArray[np.float64]) -> tuple[NDArray[np.float32], float]:
        """Also the size of the terms behind them: infinite if no row can be rejected."""
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = limits * self.frame.scale * self.frame.scale * self.frame.gain
            biases = scaled if self.by_dot else (scaled - self._squares) / 2
            size = float((np.abs(scaled) + self._squares).max())
        if not size < 1e36:
            return np.zeros(len(limits), np.float32), np.inf
        return biases.astype(np.float32), size
