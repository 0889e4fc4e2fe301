"""Training as runs of the k-means loop: partitions, then any codewords."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Trained, TrainingOptions
from lance_cuvs.backends.emphasis import codebook_points, evenly_drawn
from lance_cuvs.backends.kmeans import Clusters, Step, repair, run_kmeans
from lance_cuvs.backends.probing import favour_hubs, share_found
from lance_cuvs.model import ModelShape

_FEWEST_CODEWORD_SEEDS = 16
_FEWEST_PARTITION_SEEDS = 128
"""Growing from fewer evens out the dense core around hubs, and so costs recall for an nprobes."""
_FEW_PARTITIONS, _THEIR_FEWEST_SEEDS = 32, 4
"""Searches probe most of so few, so their error counts, and with it the luck of random seeds.
Without hubs they are grown too."""


class Partitions(Clusters, Protocol):
    """Clusters of the sample: of unit rows for cosine and dot, with unit centroids for dot."""

    def stored(self) -> NDArray[np.float64]:
        """The centroids, `(clusters, width)`, as the model will have them."""

    def adopt(self, centroids: NDArray[np.float64]) -> None:
        """The inverse of `stored`."""


class PartitionClusters(Partitions, Protocol):
    def rechecked(self) -> int:
        """How many rows the last step settled in float64."""

    def quantized_squares(self, points: NDArray[np.int32]) -> NDArray[np.float64]:
        """The squared length of what is quantized for these rows after the last step."""

    def codebook_clusters(self, points: NDArray[np.int32]) -> Clusters:
        """One problem per sub-vector, over what is quantized for these rows."""


def fit_partitions(
    partitions: Partitions,
    shape: ModelShape,
    options: TrainingOptions,
    rng: np.random.Generator,
    on_iteration: Callable[[int], object] = lambda done: None,
) -> tuple[Step, int]:
    """Return the final centroids' own assignment, and the number of iterations run."""
    if options.centroids is not None:
        partitions.seed(evenly_drawn(partitions.num_points, shape.num_partitions, rng)[None])
        partitions.adopt(options.centroids.astype(np.float64))
        return partitions.step(), 0
    is_grown = shape.num_partitions < _FEW_PARTITIONS and options.votes() is None
    step, iterations = run_kmeans(
        partitions, shape.num_partitions, balanced=True, max_iters=options.max_iters, rng=rng,
        fewest_seeds=_THEIR_FEWEST_SEEDS if is_grown else _FEWEST_PARTITION_SEEDS,
        on_iteration=on_iteration,
    )  # fmt: skip
    step = repair(partitions, step, rng)
    return serve_hubs(partitions, step.counts[0], options, rng) or step, iterations


def serve_hubs(
    partitions: Partitions,
    sizes: NDArray[np.int64],
    options: TrainingOptions,
    rng: np.random.Generator,
) -> Step | None:
    """The new assignment, if there are hubs. It is undone if repairing it takes the gain away."""
    if (votes := options.votes()) is None:
        return None
    before = partitions.stored().copy()
    if (moved := favour_hubs(before, votes)) is None:
        return None
    partitions.adopt(moved)
    step = repair(partitions, partitions.step(), rng)
    is_filled = np.count_nonzero(step.counts) >= np.count_nonzero(sizes)
    if is_filled and share_found(partitions.stored(), votes) > share_found(before, votes):
        return step
    partitions.adopt(before)
    return partitions.step()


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

    step, done = fit_partitions(partitions, shape, options, rng, reporting("train_ivf"))
    finish("train_ivf", done)
    codewords = np.empty(shape.sub_spaces.shape)
    if codewords.size:
        rng = np.random.default_rng([options.seed, 5])  # the same if the centroids were given
        points = codebook_points(
            shape, partitions.num_points, options.codebook_rows, partitions.quantized_squares, rng
        )
        codes = partitions.codebook_clusters(points)
        _, done = run_kmeans(
            codes, shape.sub_spaces.size, balanced=False, max_iters=most, rng=rng,
            fewest_seeds=_FEWEST_CODEWORD_SEEDS, on_iteration=reporting("train_pq"),
        )  # fmt: skip
        finish("train_pq", done)
        codewords = codes.centroids()
    seconds = dict(zip(iterations, np.diff(marks).tolist(), strict=True))
    centroids, sizes = partitions.stored(), step.counts[0]
    return Trained(centroids, codewords, sizes, iterations, seconds, partitions.rechecked())
