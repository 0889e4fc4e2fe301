"""Training as two runs of the k-means loop: partitions, then the codebook."""

from __future__ import annotations

import time
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Trained, TrainingOptions
from lance_cuvs.backends.kmeans import Clusters, Step, run_kmeans
from lance_cuvs.model import Model, ModelShape


class PartitionClusters(Clusters, Protocol):
    """Clusters of the sample: of unit rows for cosine and dot, with unit centroids for dot."""

    def rechecked(self) -> int:
        """How many rows the last step settled in float64."""

    def codebook_clusters(self, points: NDArray[np.int32]) -> Clusters:
        """One problem per sub-vector, over what is quantized for these rows after the last step."""


def train_model(
    partitions: PartitionClusters, shape: ModelShape, options: TrainingOptions
) -> Trained:
    rng = np.random.default_rng(options.seed)
    iterations: dict[str, int] = {}
    seconds: dict[str, float] = {}

    def fit(stage: str, clusters: Clusters, size: int) -> Step:
        started = time.perf_counter()
        step, iterations[stage] = run_kmeans(
            clusters,
            size,
            balanced=clusters is partitions,
            max_iters=options.max_iters,
            rng=rng,
            on_iteration=lambda done: options.progress(stage, done, options.max_iters),
        )
        if iterations[stage] < options.max_iters:
            options.progress(stage, options.max_iters, options.max_iters)
        seconds[stage] = time.perf_counter() - started
        return step

    step = fit("train_ivf", partitions, shape.num_partitions)
    points = np.sort(rng.choice(partitions.num_points, options.codebook_rows, replace=False))
    codes = partitions.codebook_clusters(points.astype(np.int32))
    fit("train_pq", codes, shape.num_codes)
    model = Model(shape.metric, partitions.centroids()[0], codes.centroids())
    return Trained(
        model.stored_as(shape.dtype),
        step.counts[0],
        iterations,
        seconds,
        partitions.rechecked(),
    )
