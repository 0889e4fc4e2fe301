"""RaBitQ codes in array code, on the host or on a GPU.

A residual's direction is coded as a grid point `y`: at 1 bit, a half with each component's sign;
above, `floor(stretch * |component|) + 1/2`, up to the top level, with that sign. Lance then
estimates a distance as `add + scale * (rotated query . y)` and a term of the centroid's. Any
stretch gives a valid row, so a few are tried where Lance sorts them all. Working on the direction
keeps the codes of tiny vectors, which Lance's own encoder gives up on.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.rq import packing
from lance_cuvs.model.quantizers.rq.rotation import Rotation

CONFIDENCE = 1.9
"""The number of standard deviations in the error factor, by which a search prunes."""
LARGEST_FACTOR = float(np.finfo(np.float32).max)


def stretch_range(extra_bits: int, dimension: int) -> tuple[float, float]:
    """Return the range of stretches to try, for a direction whose largest component is 1.

    A rotated direction is about Gaussian, and nine in ten of those have their best stretch in here.
    Lance's fixed range is wider, and at 4 bits begins too high for short vectors.
    """
    levels = 2.0**extra_bits
    beyond = min(extra_bits + 2, 8) * min(dimension / 1024, 1) ** 0.5 + 0.5
    return levels * (1 - dimension**-0.5), levels + beyond


def _num_stretches(extra_bits: int, dimension: int) -> int:
    """Return how many stretches to try, for an error within 1% of that from trying them all.

    The finer the levels and the fewer the components, the more one differs from the next.
    """
    if dimension < 64:
        return 32
    if extra_bits > 5:
        return 16
    return 8 if extra_bits == 5 or dimension < 128 else 4


def rotated_centroids(model: Model) -> NDArray[np.float32]:
    with np.errstate(all="ignore"):  # what overflows is found in the factors
        rotation = Rotation(model.codebook, np, np.float32)
        return np.ascontiguousarray(rotation(model.centroids.astype(np.float32, copy=False)))


def _levels_of(stretched: Any, top: np.float32, xp: ModuleType) -> Any:
    levels = xp.floor(stretched)
    xp.minimum(levels, top, out=levels)
    levels += np.float32(0.5)
    return levels


class RabitCoder:
    def __init__(self, model: Model, extra_bits: int, xp: ModuleType) -> None:
        self._xp, self._extra_bits, self._by_dot = xp, extra_bits, model.metric.by_dot
        # In float32 a row's last bits would depend on its batch, but most GPUs are slow in float64.
        self._precision = np.float64 if xp is np else np.float32
        self._rotation = Rotation(model.codebook, xp, self._precision)
        self._centroids = xp.asarray(model.centroids)
        self._rotated_centroids = xp.asarray(rotated_centroids(model))
        self._num_stretches = _num_stretches(extra_bits, model.shape.dimension)

        def misses(magnitudes: Any, stretch: np.float32, top: np.float32) -> Any:
            stretched = magnitudes * stretch
            levels = _levels_of(stretched, top, xp)
            levels -= stretched
            return levels

        self._misses = misses if xp is np else xp.fuse(misses)  # half of the work, as one kernel

    def encode(self, points: Any, partition_ids: Any) -> tuple[Any, None]:
        with np.errstate(all="ignore"):
            return self._xp.concatenate(self._fields(points, partition_ids), axis=1), None

    def _fields(self, points: Any, partition_ids: Any) -> list[Any]:
        xp, dots, dimension = self._xp, self._dots, points.shape[1]
        residuals = points - self._centroids[partition_ids]
        lengths = xp.sqrt(dots(residuals, residuals))
        residuals *= xp.where(lengths > 0, 1 / lengths, 0)[:, None]
        directions = self._rotation(residuals.astype(self._precision, copy=False))
        directions = directions.astype(np.float32, copy=False)
        centroids = self._rotated_centroids[partition_ids]
        weight = 1 if self._by_dot else 2
        bases = 1 - lengths * dots(directions, centroids) if self._by_dot else lengths * lengths

        def add_and_scale(grid_points: Any) -> tuple[Any, Any, Any]:
            along = dots(directions, grid_points).astype(np.float64)
            scales = xp.where(along > 0, -weight * lengths / along, 0)
            return bases - scales * dots(centroids, grid_points), scales, along

        positive = ~xp.signbit(directions)
        *factors, along = add_and_scale(xp.copysign(np.float32(0.5), directions))
        tangents = xp.where(along > 0, xp.maximum(dimension / (4 * along * along) - 1, 0), 0)
        errors = weight * CONFIDENCE * lengths * xp.sqrt(tangents / (dimension - 1))
        fields = [packing.packed_bits(positive, xp), self._stored(*factors, errors)]
        if not self._extra_bits:
            return fields
        grid_points = xp.copysign(self._levels(xp.abs(directions)), directions)
        *factors, _ = add_and_scale(grid_points)
        # A value counts up from the lowest level, and its top bit is the sign.
        top = (1 << self._extra_bits) - 1
        values = (grid_points + np.float32(top + 0.5)).astype(np.int16).astype(np.uint8) & top
        return [
            *fields,
            packing.packed_extras(values, self._extra_bits, xp),
            self._stored(*factors),
        ]

    def _levels(self, magnitudes: Any) -> Any:
        """Return each row's grid point: the one at the least angle among a few stretches."""
        xp, dots = self._xp, self._dots
        magnitudes /= xp.maximum(magnitudes.max(axis=1, keepdims=True), np.float32(1e-9))
        first, last = stretch_range(self._extra_bits, magnitudes.shape[1])
        stretches = np.linspace(first, last, 2 * self._num_stretches + 1, dtype=np.float32)[1::2]
        top = np.float32((1 << self._extra_bits) - 1)
        # From the misses and not from the cosine, which at 9 bits is 1 to float32.
        sums = []
        for stretch in stretches:
            misses = self._misses(magnitudes, stretch, top)
            sums += [dots(misses, misses), dots(misses, magnitudes)]
        squares, along = xp.stack(sums[0::2]), xp.stack(sums[1::2])
        tried, lengths = xp.asarray(stretches)[:, None], dots(magnitudes, magnitudes)
        projected = tried * lengths + along
        tangents = (squares * lengths - along * along) / (projected * projected)
        # The stretch at which the best point lies nearest to the ray can only give a better one.
        refined = (1 + tangents) * projected / lengths
        best = xp.take_along_axis(refined, tangents.argmin(axis=0)[None], axis=0)
        magnitudes *= xp.fmin(xp.fmax(best.T, np.float32(first)), np.float32(last))
        return _levels_of(magnitudes, top, xp)

    def _stored(self, *factors: Any) -> Any:
        """Return the factors as float32 bytes, `add` first. A row that overflows ranks last."""
        xp = self._xp
        rows = xp.stack(factors, axis=1)
        fits = (xp.abs(rows) <= LARGEST_FACTOR).all(axis=1, keepdims=True)
        farthest = xp.asarray([LARGEST_FACTOR, 0, 0][: len(factors)])
        return xp.where(fits, rows, farthest).astype(np.float32).view(np.uint8)

    def _dots(self, rows: Any, others: Any) -> Any:
        if self._xp is np:
            return np.vecdot(rows, others)
        return (rows[:, None] @ others[:, :, None]).ravel()
