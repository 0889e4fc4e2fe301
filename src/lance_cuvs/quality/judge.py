"""Whether stored partitions and codes are, near ties aside, the best for their vectors."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.backends.cpu.nearest import Nearest
from lance_cuvs.backends.frame import Frame
from lance_cuvs.backends.screening import unit_rows
from lance_cuvs.model import Floats, Model

# `prebuilt` multiplies in TF32, which may cut 2**-10 off each factor, and the rest in float32.
_PRODUCT_ERROR = 2.0**-9
_FLOAT32_ERROR = 2.0**-20


def unpacked(codes: NDArray[np.uint8], num_bits: int) -> NDArray[np.uint8]:
    """`(rows, code bytes)` as `(rows, sub-vectors)`."""
    if num_bits == 8:
        return codes
    return np.stack([codes & 15, codes >> 4], axis=2).reshape(len(codes), 2 * codes.shape[1])


class Judge:
    """Safe to share between threads."""

    def __init__(self, model: Model) -> None:
        self._shape = model.shape
        self._partitions = _Targets(model.centroids[None], model.metric is Metric.DOT)
        self._codewords = _Targets(model.codebook, False)

    def faults(
        self, vectors: Floats, partition_ids: NDArray[np.uint32], codes: NDArray[np.uint8]
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """For valid vectors: whose partition is wrong, and whose code is, given that partition."""
        shape = self._shape
        points = unit_rows(vectors) if shape.metric is Metric.COSINE else vectors.astype(np.float64)
        # How far float32 may have moved each component before anything was compared.
        blur = np.abs(points) * (shape.metric is not Metric.L2)
        misplaced = self._partitions.beaten(points[None], blur[None], partition_ids[None])
        if shape.metric is not Metric.DOT:
            centroids, centre = (
                self._partitions.values[0, partition_ids],
                self._partitions.centre[0],
            )
            blur += np.abs(points - centre) + np.abs(centroids - centre)
            points = points - centroids
        parts, blur = (
            each.reshape(len(each), shape.num_sub_vectors, -1).swapaxes(0, 1)
            for each in (points, blur)
        )
        return misplaced, self._codewords.beaten(parts, blur, unpacked(codes, shape.num_bits).T)


class _Targets:
    """Centroids or codewords, as `(problems, targets, width)`."""

    def __init__(self, targets: Floats, by_dot: bool) -> None:
        self._nearest, self._by_dot = Nearest(targets, by_dot), by_dot
        self.values = self._nearest.targets
        self.centre = Frame.around(targets).centre[:, None]

    def beaten(
        self, points: Floats, blur: Floats, labels: NDArray[np.integer]
    ) -> NDArray[np.bool_]:
        """For `(problems, points, width)`: which points have a clearly better target somewhere."""
        problems = np.arange(len(points))[:, None]
        given = self.values[problems, labels]
        best = self.values[problems, self._nearest.find(points)[0]]
        step, reach = best - given, _lengths(given - self.centre) + _lengths(best - self.centre)
        if self._by_dot:
            excess = np.vecdot(points, step)
            allowed = _PRODUCT_ERROR * _lengths(points) * reach
        else:  # halved, like the dot product that it comes from
            excess = np.vecdot((points - given) + (points - best), step) / 2
            length = _lengths(points - self.centre)
            allowed = _PRODUCT_ERROR * (length + reach / 4) * reach + _FLOAT32_ERROR * length**2
        allowed += _FLOAT32_ERROR * np.vecdot(blur, np.abs(step))
        return np.asarray((excess > allowed).any(axis=0))


def _lengths(vectors: Floats) -> Floats:
    return np.sqrt(np.vecdot(vectors, vectors))
