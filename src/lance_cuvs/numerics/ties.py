"""Near ties: between a row's centroids or codewords, and between a query's neighbours."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.nearest import Nearest
from lance_cuvs.numerics.scaler import Scaler

# `prebuilt` multiplies in TF32, which may cut 2**-10 off each factor, and the rest in float32.
_PRODUCT_ERROR = 2.0**-9
_FLOAT32_ERROR = 2.0**-20


def float32_tie(costs: Floats, metric: Metric) -> Floats:
    """Return the margin above each cost within which Lance's float32 cannot tell another from it.

    Under cosine Lance subtracts a product from 1, so it rounds at that scale however near the rows.
    """
    return _FLOAT32_ERROR * (np.abs(costs) + metric.normalises)


class Targets:
    """Centroids or codewords, as `(subspaces, targets, width)`. Safe to share between threads."""

    def __init__(self, targets: Floats, by_dot: bool) -> None:
        self._nearest, self._by_dot = Nearest(targets, by_dot), by_dot
        self.values = self._nearest.targets
        self.centre = Scaler.fit(targets).centre[:, None]

    def beaten(
        self, points: Floats, blur: Floats, labels: NDArray[np.integer]
    ) -> NDArray[np.bool_]:
        """Mark the points that have a clearly better target than their label, in any subspace.

        Points are `(subspaces, points, width)`. `blur` is the size of what float32 may have rounded
        in each component.
        """
        subspaces = np.arange(len(points))[:, None]
        given = self.values[subspaces, labels]
        best = self.values[subspaces, self._nearest.find(points)[0]]
        step = best - given
        both_lengths = _lengths(given - self.centre) + _lengths(best - self.centre)
        if self._by_dot:
            excess = np.vecdot(points, step)
            allowed = _PRODUCT_ERROR * _lengths(points) * both_lengths
        else:  # halved, like the dot product that it comes from
            excess = np.vecdot((points - given) + (points - best), step) / 2
            length = _lengths(points - self.centre)
            allowed = (
                _PRODUCT_ERROR * (length + both_lengths / 4) * both_lengths
                + _FLOAT32_ERROR * length**2
            )
        allowed += _FLOAT32_ERROR * np.vecdot(blur, np.abs(step))
        return np.asarray((excess > allowed).any(axis=0))


def _lengths(vectors: Floats) -> Floats:
    return np.sqrt(np.vecdot(vectors, vectors))
