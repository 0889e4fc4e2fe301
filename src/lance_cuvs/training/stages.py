"""Training as runs of the k-means loop: first the partitions, and then any codewords.

Clusters grow fourfold at a time from random rows, which costs about one iteration and leaves the
full-size ones little to do. Many partitions are trained in `groups`. There are two refinements:
`hubs` moves a few centroids, and `weighting` chooses the codebook's rows.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import ModelShape
from lance_cuvs.training.bits import round_to_bits
from lance_cuvs.training.contract import Trained, TrainingOptions
from lance_cuvs.training.evenness import even_out
from lance_cuvs.training.groups import Groups, run_two_levels, start_from
from lance_cuvs.training.hubs.ascent import favour_hubs, share_found
from lance_cuvs.training.kmeans import Clusters, Partitions, Step, repair, run_kmeans
from lance_cuvs.training.weighting import codebook_points

_FEWEST_CODEWORD_SEEDS = 16
_FEWEST_PARTITION_SEEDS = 128
"""The fewest seeds to grow partitions from. Growing from fewer evens out the dense core around
hubs, which costs recall at a given nprobes."""
_FEW_PARTITIONS, _THEIR_FEWEST_SEEDS = 32, 4
"""The count below which partitions without hubs are grown too, and their fewest seeds.
Searches probe most of so few, so their error counts, and with it the luck of random seeds."""


class PartitionClusters(Partitions, Protocol):
    def rechecked(self) -> int:
        """Count the rows that the last step settled in float64."""

    def quantized_squares(self, points: NDArray[np.int32]) -> NDArray[np.float64]:
        """Return the squared length of what is quantized for these rows after the last step."""

    def codebook_clusters(self, points: NDArray[np.int32]) -> Clusters:
        """Make clusters of what is quantized for these rows, with a subspace per sub-vector."""


def fit_partitions(
    partitions: Partitions,
    shape: ModelShape,
    options: TrainingOptions,
    rng: np.random.Generator,
    groups: Groups | None = None,
    on_iteration: Callable[[int], object] = lambda done: None,
) -> tuple[Step, int]:
    """Fit the centroids. Return their own assignment, and the number of iterations run."""
    size, most = shape.num_partitions, options.max_iters
    if options.centroids is not None:
        start_from(partitions, options.centroids.astype(np.float64, copy=False), size, rng)
        return partitions.step(), 0
    if groups is not None:
        step, iterations = run_two_levels(partitions, groups, size, most, rng, on_iteration)
    else:
        is_grown = size < _FEW_PARTITIONS and options.votes() is None
        step, iterations = run_kmeans(
            partitions, size, balanced=True, max_iters=most, rng=rng, on_iteration=on_iteration,
            fewest_seeds=_THEIR_FEWEST_SEEDS if is_grown else _FEWEST_PARTITION_SEEDS,
        )  # fmt: skip
    if options.on_bits:
        return round_to_bits(partitions, step, shape, rng), iterations
    step = repair(partitions, step, rng)
    if shape.graph:
        return even_out(partitions, step, shape.metric, rng), iterations
    return serve_hubs(partitions, step.counts[0], options, rng) or step, iterations


def serve_hubs(
    partitions: Partitions,
    sizes: NDArray[np.int64],
    options: TrainingOptions,
    rng: np.random.Generator,
) -> Step | None:
    """Move centroids to favour hubs. Return the new assignment, or None if none was moved.

    The move is undone if repairing the partitions takes its gain away.
    """
    if (votes := options.votes()) is None:
        return None
    before = partitions.stored().copy()
    if (moved := favour_hubs(before, votes)) is None:
        return None
    partitions.adopt(moved)
    step = repair(partitions, partitions.step(), rng)
    is_filled = np.count_nonzero(step.counts) >= np.count_nonzero(sizes)
    found_before, found = share_found(before, votes), share_found(partitions.stored(), votes)
    if is_filled and found > found_before:
        options.notes.append(
            "The sample has hubs, rows that are near most queries, so their centroids were moved. "
            f"Held-out rows now probe {found:.0%} of their neighbours, from {found_before:.0%}."
        )
        return step
    partitions.adopt(before)
    return partitions.step()


def fit_codewords(
    codes: Clusters,
    shape: ModelShape,
    max_iters: int,
    rng: np.random.Generator,
    on_iteration: Callable[[int], object] = lambda done: None,
) -> int:
    """Fit the codewords of every sub-space, and return the number of iterations run."""
    return run_kmeans(
        codes, shape.sub_spaces.size, balanced=False, max_iters=max_iters, rng=rng,
        fewest_seeds=_FEWEST_CODEWORD_SEEDS, on_iteration=on_iteration,
    )[1]  # fmt: skip


def train_model(
    partitions: PartitionClusters,
    shape: ModelShape,
    options: TrainingOptions,
    groups: Groups | None = None,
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

    step, done = fit_partitions(partitions, shape, options, rng, groups, reporting("train_ivf"))
    finish("train_ivf", done)
    codewords = np.empty(shape.sub_spaces.shape)
    if codewords.size:
        rng = np.random.default_rng([options.seed, 5])  # the same if the centroids were given
        points = codebook_points(
            shape,
            partitions.num_points,
            options.codebook_rows,
            partitions.quantized_squares,
            rng,
            options.notes,
        )
        codes = partitions.codebook_clusters(points)
        finish("train_pq", fit_codewords(codes, shape, most, rng, reporting("train_pq")))
        codewords = codes.centroids()
    seconds = dict(zip(iterations, np.diff(marks).tolist(), strict=True))
    centroids, sizes = partitions.stored(), step.counts[0]
    return Trained(centroids, codewords, sizes, iterations, seconds, partitions.rechecked())
