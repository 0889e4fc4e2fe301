"""Centring and scaling a partition's rows, so that float16 tells them apart."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.graph.steps import Frame

EXAMPLES = 1024
_REACH, _LARGEST_HALF = 256.0, 65504.0
_PROBES, _FINEST, _MOST_BLURRED = 256, 2.0**-7, 0.05
"""Rounding to float16 moves a point by a fortieth of `_FINEST`, as a share of its length."""


@dataclass(frozen=True)
class Placing:
    """A map from rows to points. Bytes stay whole numbers, whose products are exact."""

    centre: NDArray[np.float64]
    scale: float
    frame: Frame

    @classmethod
    def fit(cls, examples: NDArray[Any], origin: NDArray[np.float64] | float | None) -> Placing:
        """Fit to a few of the rows. `origin` is the zero vector's row under dot, and else None."""
        values = examples.astype(np.float64)
        centre, scale = np.sort(values, axis=0)[len(values) // 2], 1.0
        if examples.dtype != np.uint8:
            # Nearly all rows end within `_REACH`, which leaves room for outliers and for details.
            extents = np.abs(values - centre).max(axis=1)
            extents = extents[extents > 0] if extents.any() else np.abs(centre)
            scale = _scale_for(np.quantile(extents, 0.99))
        subtracted = centre if examples.dtype == np.uint8 else np.zeros_like(centre)
        moved = None if origin is None else (origin - centre) * scale
        return cls(centre, scale, Frame(subtracted.astype(np.float32), moved))

    def blurs(self, examples: NDArray[Any], others: Iterable[NDArray[Any]]) -> bool:
        """Whether rounding would mix up the neighbours of many rows, as in groups far apart.

        `others` are blocks of a sample, so thin that its nearest row is a row's farthest neighbour.
        """
        rows = examples[:: max(len(examples) // _PROBES, 1)].astype(np.float64)
        points, nearest = self.stored(rows).astype(np.float64), np.full(len(rows), np.inf)
        for block in others:
            placed = self.stored(block).astype(np.float64)
            found = block[(np.vecdot(placed, placed) / 2 - points @ placed.T).argmin(axis=1)]
            nearest = np.minimum(nearest, np.linalg.norm(found - rows, axis=1) * self.scale)
        is_blurred = (nearest > 0) & (nearest < _FINEST * np.linalg.norm(points, axis=1))
        return bool(is_blurred.mean() > _MOST_BLURRED)

    def by_differences(self) -> Placing:
        """Return the placing for rows that this one blurs. Even centring could round them."""
        zero = np.zeros_like(self.centre)
        scale = min(self.scale, _scale_for(np.abs(self.centre).max()))
        origin = None if self.frame.origin is None else zero
        return Placing(zero, scale, Frame(self.frame.centre, origin, by_differences=True))

    def stored(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Return rows as `Steps.points` takes them."""
        if rows.dtype == np.uint8:
            return np.ascontiguousarray(rows)
        moved = rows - self.centre
        moved *= self.scale
        return moved.clip(-_LARGEST_HALF, _LARGEST_HALF, out=moved).astype(np.float32)


def _scale_for(extent: float) -> float:
    return float(2.0 ** np.floor(np.log2(_REACH / (extent or 1))))
