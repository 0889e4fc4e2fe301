"""Training as runs of the k-means loop: partitions, then any codewords."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Trained, TrainingOptions
from lance_cuvs.backends.hubs import Movable, favour_hubs
from lance_cuvs.backends.kmeans import Clusters, Step, repair, run_kmeans
from lance_cuvs.model import ModelShape


class Partitions(Clusters, Movable, Protocol):
    """Clusters of the sample: of unit rows for cosine and dot, with unit centroids for dot."""


class PartitionClusters(Partitions, Protocol):
    def rechecked(self) -> int:
        """How many rows the last step settled in float64."""

    def codebook_clusters(self, points: NDArray[np.int32]) -> Clusters:
        """One problem per sub-vector, over what is quantized for these rows after the last step."""


def fit_partitions(
    partitions: Partitions,
    shape: ModelShape,
    max_iters: int,
    rng: np.random.Generator,
    on_iteration: Callable[[int], object] = lambda done: None,
) -> tuple[Step, int]:
    """Return the final centroids' own assignment, and the number of iterations run."""
    step, iterations = run_kmeans(
        partitions, shape.num_partitions, balanced=True, max_iters=max_iters, rng=rng,
        on_iteration=on_iteration,
    )  # fmt: skip
    if favour_hubs(partitions, shape, rng):
        step = partitions.step()
    return repair(partitions, step, rng), iterations


def train_model(
    partitions: PartitionClusters, shape: ModelShape, options: TrainingOptions
) -> Trained:
    rng, most = np.random.default_rng(options.seed), options.max_iters
    iterations: dict[str, int] = {}
    marks = [time.perf_counter()]

    def reporting(stage: str) -> Callable[[int], object]:
        return lambda done: options.progress(stage, done, most)

    def finish(stage: str, done: int) -> None:
        if done < most:
            options.progress(stage, most, most)
        iterations[stage] = done
        marks.append(time.perf_counter())

    step, done = fit_partitions(partitions, shape, most, rng, reporting("train_ivf"))
    finish("train_ivf", done)
    codewords = np.empty(shape.sub_spaces.shape)
    if codewords.size:
        points = np.sort(rng.choice(partitions.num_points, options.codebook_rows, replace=False))
        codes = partitions.codebook_clusters(points.astype(np.int32))
        _, done = run_kmeans(
            codes, shape.sub_spaces.size, balanced=False, max_iters=most, rng=rng,
            on_iteration=reporting("train_pq"),
        )  # fmt: skip
        finish("train_pq", done)
        codewords = codes.centroids()
    seconds = dict(zip(iterations, np.diff(marks).tolist(), strict=True))
    centroids, sizes = partitions.centroids()[0], step.counts[0]
    return Trained(centroids, codewords, sizes, iterations, seconds, partitions.rechecked())
