"""Centring and scaling, which let narrow floats tell targets (centroids or codewords) apart.

With `x' = (x - centre) * scale` and `c' = (c * dot_factor - centre) * scale`, the best target has
the largest `x' . c' + bias`. By distance the bias is `-|c'|^2 / 2`. By dot product, where `x` is
first made of unit length, it is `scale * centre . c'`.

A poor scaler costs time, never correctness: it only makes more rows too close to call.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import Floats

# Leaves float16 room for vectors 2,000 times longer, or 500,000 times shorter, than is typical.
TYPICAL_LENGTH = 32.0
EXAMPLES = 32
"""The number of vectors that is enough to show the position and the scale of the rest."""


@dataclass(frozen=True)
class Scaler:
    centre: NDArray[np.float64]
    """The `(subspaces, width)` point that is moved to the origin."""
    scale: NDArray[np.float64]
    """The `(subspaces,)` factors applied after centring."""
    dot_factor: float
    """The factor that brings targets compared by dot product to about unit length; otherwise 1."""

    @classmethod
    def fit(cls, targets: Floats, by_dot: bool = False) -> Scaler:
        """Fit a scaler to `(subspaces, targets, width)` by medians, which outliers do not move."""
        examples = targets[:, :: -(-targets.shape[1] // EXAMPLES)].astype(np.float64)
        dot_factor = 1 / float(typical_length(examples)[0]) if by_dot else 1.0
        examples *= dot_factor
        centre = np.sort(examples, axis=1)[:, examples.shape[1] // 2]
        radius = typical_length(examples - centre[:, None])
        return cls(np.ascontiguousarray(centre), TYPICAL_LENGTH / radius, dot_factor)


def typical_length(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each subspace's median non-zero length, or 1 if it has none."""
    lengths = np.pad(np.sort(np.sqrt(np.vecdot(vectors, vectors)), axis=1), ((0, 0), (1, 0)))
    middle = lengths.shape[1] - 1 - np.count_nonzero(lengths, axis=1) // 2
    typical = lengths[np.arange(len(lengths)), middle]
    return np.where(typical > 0, typical, 1.0)


def duplicates(targets: Floats) -> NDArray[np.bool_]:
    """Mark, in `(subspaces, targets)`, copies of an earlier target.

    A copy can never win, as ties go to the lowest index, but would make every row near it too
    close to call. Not every copy need be found.
    """
    keys = targets[:, :, :64] @ np.sqrt(np.arange(2, 2 + min(64, targets.shape[2])))
    order = np.argsort(keys, axis=1, kind="stable")
    subspace, rank = np.nonzero(np.diff(np.take_along_axis(keys, order, axis=1), axis=1) == 0)
    earlier, later = order[subspace, rank], order[subspace, rank + 1]
    copies = np.zeros(keys.shape, bool)
    copies[subspace, later] = (targets[subspace, earlier] == targets[subspace, later]).all(axis=1)
    return copies
