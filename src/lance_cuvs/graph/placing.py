"""Centring and scaling a partition's rows, so that float16 tells them apart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.graph.steps import Frame

EXAMPLES = 1024
_REACH, _LARGEST_HALF = 256.0, 65504.0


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
            scale = 2.0 ** np.floor(np.log2(_REACH / (np.quantile(extents, 0.99) or 1)))
        subtracted = centre if examples.dtype == np.uint8 else np.zeros_like(centre)
        moved = None if origin is None else (origin - centre) * scale
        return cls(centre, float(scale), Frame(subtracted.astype(np.float32), moved))

    def stored(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Return rows as `Steps.points` takes them."""
        if rows.dtype == np.uint8:
            return np.ascontiguousarray(rows)
        moved = rows - self.centre
        moved *= self.scale
        return moved.clip(-_LARGEST_HALF, _LARGEST_HALF, out=moved).astype(np.float32)
