"""Centroids for binary vectors, which have to be binary too.

Bits are trained as floats of 0 and 1, whose squared distance is their hamming distance. k-means
places the centroids, and then each of their bits follows the majority of their rows.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import ModelShape
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.training.evenness import even_out
from lance_cuvs.training.kmeans import Partitions, Placement, Step, repair

_ROUNDS = 2
"""How often the bits follow the majority. Thirty rounds gave no more recall."""


class _Rounded:
    """Partitions whose centroids are rounded to bits whenever they are set."""

    def __init__(self, partitions: Partitions) -> None:
        self._partitions = partitions
        self.num_subspaces, self.num_points = partitions.num_subspaces, partitions.num_points
        self.seed, self.step = partitions.seed, partitions.step
        self.centroids, self.stored = partitions.centroids, partitions.stored
        self.assignment = partitions.assignment

    def adopt(self, centroids: NDArray[np.float64]) -> None:
        self._partitions.adopt((centroids > 0.5).astype(np.float64))

    def place(self, placement: Placement) -> None:
        self._partitions.place(placement)
        self.adopt(self.stored())


def round_to_bits(
    partitions: Partitions, step: Step, shape: ModelShape, rng: np.random.Generator
) -> Step:
    """Turn fitted centroids into bits. Return their own assignment."""
    rounded, own = _Rounded(partitions), np.arange(step.counts.size, dtype=np.int32)[None]
    to_means = Placement(own, np.zeros_like(own), np.zeros(own.shape, np.float32))
    for _ in range(_ROUNDS):
        rounded.place(to_means)
        step = rounded.step()
    step = repair(rounded, step, rng)
    return even_out(rounded, step, Metric.HAMMING, rng) if shape.graph else step
