"""Stored RaBitQ codes in float64: whether they are right, and how Lance will rank them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.base import Codes, Placer
from lance_cuvs.model.quantizers.rq import packing
from lance_cuvs.model.quantizers.rq.coding import CONFIDENCE, LARGEST_FACTOR, stretch_range
from lance_cuvs.model.quantizers.rq.rotation import Rotation
from lance_cuvs.numerics.arrays import Floats

UNCODED_SQUARES = 4 * 1.19e-7
"""A squared residual too small to code: four times Lance's limit, as splits shrink residuals."""
_NEGLIGIBLE = 1e-3
_BLUR = 2.0**-8
"""The rounding allowed, as a share of a typical component. It covers TF32, which CuPy may use."""
_FLOAT32_ERROR = 2.0**-18
_SHORTEST_UNIT_RESIDUAL = 1e-10
"""The length below which a residual's direction depends on how its row was normalised."""
_SMALLEST_FACTOR = float(np.finfo(np.float32).tiny)


class _Reader:
    def __init__(self, model: Model, extra_bits: int) -> None:
        self._model, self._extra_bits = model, extra_bits
        self._rotation = Rotation(model.codebook, np, np.float64)

    def _read(self, codes: Codes) -> list[tuple[Floats, Floats]]:
        """Decode `(grid points, factors)`: for the signs alone, then with any extra bits.
        The factors are `(rows, factors)`."""
        signs, *fields = self._model.shape.split(codes)
        positive = np.unpackbits(signs, axis=1, bitorder="little")
        readings = [(positive - 0.5, _factors(fields[:3]))]
        if self._extra_bits:
            values = packing.unpacked_extras(fields[3], self._extra_bits)[:, : positive.shape[1]]
            grid_points = (positive - 1.0) * 2**self._extra_bits + values + 0.5
            readings.append((grid_points, _factors(fields[4:])))
        return readings


def _factors(fields: list[NDArray[np.uint8]]) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.hstack(fields).view(np.float32).astype(np.float64)


class RabitCodeChecker(_Reader):
    def __init__(self, model: Model, extra_bits: int, *, is_lenient: bool = False) -> None:
        """A lenient checker also passes the codes of Lance's own encoder."""
        super().__init__(model, extra_bits)
        self._is_lenient = is_lenient

    def faults(
        self, points: NDArray[np.float64], partition_ids: NDArray[np.uint32], codes: Codes
    ) -> NDArray[np.bool_]:
        centroids = self._model.centroids[partition_ids].astype(np.float64)
        residuals, readings = self._rotation(points - centroids), self._read(codes)
        centroids, lengths = self._rotation(centroids), _lengths(residuals)
        shortest = _SHORTEST_UNIT_RESIDUAL * self._model.metric.normalises
        with np.errstate(all="ignore"):
            right = (lengths <= shortest) | self._fits(
                residuals / lengths[:, None], readings[-1][0]
            )
            slack = np.where(lengths <= shortest, 100 * shortest, 0)
            for grid_points, factors in readings:
                right &= self._agrees(residuals, centroids, grid_points, factors, slack)
        if self._is_lenient:  # copies of a row can lie that near to a centroid, and need no code
            every = self._model.centroids  # which may be too many to copy
            typical = np.median(np.sqrt(np.einsum("kd,kd->k", every, every, dtype=np.float64)))
            right |= (lengths**2 < UNCODED_SQUARES) & (lengths < _NEGLIGIBLE * typical)
        return np.asarray(~right)

    def _fits(self, directions: Floats, grid_points: Floats) -> NDArray[np.bool_]:
        """Whether the signs are the direction's, and some stretch in range gives the levels."""
        blur = _BLUR / np.sqrt(directions.shape[1])
        fits = (directions * np.sign(grid_points) >= -blur).all(axis=1)
        if self._extra_bits:
            magnitudes, levels = np.abs(directions), np.abs(grid_points) - 0.5
            first, last = stretch_range(self._extra_bits, directions.shape[1])
            if self._is_lenient:
                first, last = 0, np.inf
            largest, is_top = magnitudes.max(axis=1), levels == 2**self._extra_bits - 1
            least = (levels / (magnitudes + blur)).max(axis=1)
            most = (np.where(is_top, np.inf, levels + 1) / np.maximum(magnitudes - blur, 0)).min(
                axis=1
            )
            fits &= np.maximum(least, 0.99 * first / largest) <= np.minimum(
                most, 1.01 * last / largest
            )
        return np.asarray(fits)

    def _agrees(
        self,
        residuals: Floats,
        centroids: Floats,
        grid_points: Floats,
        factors: Floats,
        slack: Floats,
    ) -> NDArray[np.bool_]:
        """Whether the factors are those of the grid points that were stored."""
        add, scale, *error = factors.T
        by_dot, dimension = self._model.metric.by_dot, residuals.shape[1]
        weight, lengths = 1 if by_dot else 2, _lengths(residuals)
        cosines = np.vecdot(residuals, grid_points) / lengths / _lengths(grid_points)
        due_scale = np.where(lengths, -weight * lengths / (cosines * _lengths(grid_points)), 0)
        base = 1 - np.vecdot(residuals, centroids) if by_dot else lengths * lengths
        largest_dot = _lengths(centroids) * _lengths(grid_points)
        size = np.abs(base) + np.abs(due_scale) * largest_dot
        slack = slack + _SMALLEST_FACTOR * (1 + largest_dot)

        agrees = np.abs(scale - due_scale) <= _BLUR / 2 * np.abs(due_scale) + slack
        blur = by_dot * _BLUR * lengths * _lengths(centroids) / np.sqrt(dimension)
        allowed = _FLOAT32_ERROR * size + blur + slack
        agrees &= np.abs(add - base + scale * np.vecdot(centroids, grid_points)) <= allowed
        if error:
            unit = weight * CONFIDENCE * lengths / np.sqrt(dimension - 1)
            close = np.abs((error[0] / unit) ** 2 + 1 - 1 / cosines**2) <= _BLUR / cosines**2
            agrees &= (close & (error[0] >= 0)) | (np.abs(error[0]) + unit <= slack)
        overflows = (
            np.maximum(size + np.abs(due_scale) + lengths, largest_dot) > LARGEST_FACTOR / 16
        )
        is_farthest = (add == LARGEST_FACTOR) & ~factors[:, 1:].any(axis=1)
        return np.asarray(agrees | (overflows & is_farthest))


def _lengths(vectors: Floats) -> Floats:
    return np.sqrt(np.vecdot(vectors, vectors))


class RabitDecoder(_Reader):
    """Decodes a row to `(scale * y, add, 1)`, of which Lance's estimate is a dot product."""

    by_dot = True

    def rows(self, codes: Codes) -> Floats:
        grid_points, factors = self._read(codes)[-1]
        return np.column_stack([factors[:, 1:2] * grid_points, factors[:, 0], np.ones(len(codes))])

    def queries(self, queries: NDArray[np.float64], partition: int) -> NDArray[np.float64]:
        centroid = self._model.centroids[partition].astype(np.float64)
        if self._model.metric.by_dot:
            weights = queries @ centroid / (centroid @ centroid or np.inf)
            terms = -(queries @ centroid) - weights
        else:
            weights, terms = np.ones(len(queries)), _lengths(queries - centroid) ** 2
        return -np.column_stack([self._rotation(queries), weights, terms])

    def placer(self, partition: int) -> Placer:
        """Place each row at its rotated residual, which the grid point and its scale estimate."""
        weight = 1 if self._model.metric.by_dot else 2

        def residuals(codes: Codes) -> Floats:
            grid_points, factors = self._read(codes)[-1]
            return grid_points * (factors[:, 1:2] / -weight)

        centroid = self._model.centroids[partition : partition + 1].astype(np.float64)
        return Placer(residuals, -self._rotation(centroid)[0])
