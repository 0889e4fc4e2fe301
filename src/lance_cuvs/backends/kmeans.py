"""The one k-means loop: seeding, growth, balance, repair and stopping.

It sees only a few numbers per cluster. Points and centroids stay where the backend keeps them.
Arrays are `(problems, clusters)`: partitions are one problem, a codebook one per sub-vector.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

_GROWTH = int(os.environ.get("GROWTH", 4))
_FEWEST_SEEDS = int(os.environ.get("SEEDS", 16))
_STEPS_PER_LEVEL = int(os.environ.get("STEPS", 3))
_TOLERANCE = float(os.environ.get("TOL", 3e-4))
_OVERSIZED = float(os.environ.get("OVER", 3.0))
_UNDERSIZED = float(os.environ.get("UNDER", 0.2))
_SPLIT_WEIGHT = float(os.environ.get("SW", 0.125))
_FAR_OVERSIZED = 4.5
_MAX_BREAK_UPS = 24
_MAX_REPAIRS = 64


@dataclass(frozen=True)
class Step:
    """The outcome of assigning every point."""

    counts: NDArray[np.int64]
    errors: NDArray[np.float64]
    """Summed squared distances from the members to the centroid."""
    gains: NDArray[np.float64]
    """The part of `errors` that moving the centroid to the members' mean removes."""

    @property
    def spreads(self) -> NDArray[np.float64]:
        """Summed squared distances to the mean; zero where all members are one vector."""
        spreads = self.errors - self.gains
        return np.where((self.counts > 1) & (spreads > 1e-9 * self.errors), spreads, 0.0)


@dataclass(frozen=True)
class Placement:
    """Each next centroid is `mean + weight * (member - mean)` of its donor cluster."""

    donors: NDArray[np.int32]
    ranks: NDArray[np.int32]
    """Which member of the donor, counted in the order of the points."""
    weights: NDArray[np.float32]
    frozen: bool = False
    """Take the present centroids for the means. Weights are then 0 or 1."""

    def onto_members(self) -> Placement:
        """Move only the centroids that split a cluster, and those all the way."""
        return Placement(self.donors, self.ranks, np.sign(self.weights), frozen=True)


class Clusters(Protocol):
    """The replaceable step. Centroids are always rounded as the model will store them."""

    num_problems: int
    num_points: int

    def seed(self, points: NDArray[np.int32]) -> None:
        """Put a centroid on each of these points."""

    def step(self) -> Step:
        """Assign the points and find the means, leaving the centroids where they are."""

    def place(self, placement: Placement) -> None:
        """Replace the centroids, perhaps by more. An empty cluster's mean is its centroid."""

    def centroids(self) -> NDArray[np.float64]:
        """`(problems, clusters, width)`."""


def run_kmeans(
    clusters: Clusters,
    num_clusters: int,
    *,
    balanced: bool,
    max_iters: int,
    rng: np.random.Generator,
    on_iteration: Callable[[int], object],
) -> tuple[Step, int]:
    """Fit the centroids. Return their own assignment and the number of iterations run.

    `balanced` asks for clusters of similar size and none empty, as partitions need; otherwise
    only the error counts.
    """
    step, coarse_errors = _grow(clusters, num_clusters, balanced, rng)
    iterations = 0
    while iterations < max_iters:
        # A split needs some iterations to settle, so the last ones only fill empty clusters.
        rebalance = balanced and iterations < max_iters - _STEPS_PER_LEVEL
        placement = _next_placement(step, num_clusters, rng, balanced, rebalance)
        previous = step.errors.sum(axis=1)
        clusters.place(placement)
        step = clusters.step()
        iterations += 1
        on_iteration(iterations)
        if _converged(coarse_errors, previous, step) and not (rebalance and _oversized(step).any()):
            break
    if balanced:
        step = _fill_empty(clusters, _break_up(clusters, step, rng), rng)
    return step, iterations


def _grow(
    clusters: Clusters, num_clusters: int, balanced: bool, rng: np.random.Generator
) -> tuple[Step, NDArray[np.float64]]:
    """Start from a few random points and split level by level, where the points are.

    The levels together cost about one full iteration. Seeding by distance (k-means++) would
    spend the centroids on outliers, and leave a dense core in one huge partition. Also
    returns each problem's error about the means of the first level.
    """
    levels = [num_clusters]
    while levels[0] // _GROWTH >= _FEWEST_SEEDS:
        levels.insert(0, levels[0] // _GROWTH)
    seeds = [
        rng.choice(clusters.num_points, levels[0], replace=False)
        for _ in range(clusters.num_problems)
    ]
    clusters.seed(np.array(seeds, np.int32))
    step = clusters.step()
    coarse_errors = step.spreads.sum(axis=1)
    for current, following in pairwise(levels):
        for size in [current] * (_STEPS_PER_LEVEL - 1) + [following]:
            clusters.place(_next_placement(step, size, rng, balanced, rebalance=balanced))
            step = clusters.step()
    return step, coarse_errors


def _converged(coarse: NDArray[np.float64], previous: NDArray[np.float64], step: Step) -> bool:
    """Whether the last change was small beside both the error left and the error removed.

    In real embeddings most error is beyond any centroid's reach, and would hide the change.
    """
    errors = step.errors.sum(axis=1)
    yardstick = np.minimum(errors, np.abs(coarse - errors))
    change = np.abs(previous - errors) / np.where(yardstick > 0, yardstick, np.inf)
    return bool(change.mean() < _TOLERANCE)


def _oversized(step: Step, ratio: float = _OVERSIZED) -> NDArray[np.bool_]:
    return (step.counts > ratio * step.counts.mean()) & (step.spreads > 0)


def _next_placement(
    step: Step, size: int, rng: np.random.Generator, balanced: bool, rebalance: bool
) -> Placement:
    """Move centroids to their means, and spend new, empty and starved ones on splits."""
    num_problems, current = step.counts.shape
    spreads = step.spreads
    loads = np.where(spreads > 0, step.counts, 0.0) if balanced else spreads
    free = np.ones((num_problems, size), bool)
    free[:, :current] = step.counts == 0
    if rebalance and size == current:
        free[0, _starved(step.counts[0], loads[0])] = True
    donors = np.tile(np.arange(size, dtype=np.int32) % current, (num_problems, 1))
    ranks = np.zeros(donors.shape, np.int32)
    weights = np.zeros(donors.shape, np.float32)
    for problem in np.flatnonzero(free.any(axis=1) & loads.any(axis=1)):
        slots = np.flatnonzero(free[problem])
        counts = step.counts[problem]
        chosen = _share_out(
            np.where(free[problem, :current], 0, loads[problem]), counts, slots.size
        )
        slots = slots[: chosen.size]
        donors[problem, slots] = chosen
        ranks[problem, slots] = rng.integers(counts[chosen])
        weights[problem, slots] = _SPLIT_WEIGHT
    return Placement(donors, ranks, weights)


def _starved(counts: NDArray[np.int64], loads: NDArray[np.float64]) -> NDArray[np.intp]:
    """The smallest clusters, as many as would serve better in splitting large ones."""
    mean = counts.mean()
    needed = int((loads // (_OVERSIZED * mean)).sum())
    useful = min(
        np.count_nonzero(counts < _UNDERSIZED * mean), np.count_nonzero(loads > 1.5 * mean)
    )
    return np.argsort(counts, kind="stable")[: max(needed, useful)]


def _share_out(
    loads: NDArray[np.float64], counts: NDArray[np.int64], spare: int
) -> NDArray[np.intp]:
    """Choose up to `spare` donors, with repeats, so that the largest load per piece is least."""
    if not loads.any():
        return np.empty(0, np.intp)
    offers = np.minimum(np.ceil(loads / loads.sum() * spare), np.maximum(counts - 1, 0))
    offers = offers.astype(np.intp)
    donors = np.repeat(np.arange(len(loads)), offers)
    pieces = np.arange(1, len(donors) + 1) - np.repeat(np.cumsum(offers) - offers, offers)
    return donors[np.argsort(-loads[donors] / pieces, kind="stable")[:spare]]


def _break_up(clusters: Clusters, step: Step, rng: np.random.Generator) -> Step:
    """Put the smallest clusters right on members of any that is still far too large.

    Where density varies enormously, iterating draws centroids out of the densest part, and a
    split near the mean leaves that part whole. So this comes last, and stops as soon as it can.
    """
    for _ in range(_MAX_BREAK_UPS):
        if not _oversized(step, _FAR_OVERSIZED).any():
            break
        split = _next_placement(step, step.counts.shape[1], rng, balanced=True, rebalance=True)
        clusters.place(split.onto_members())
        step = clusters.step()
    return step


def _fill_empty(clusters: Clusters, step: Step, rng: np.random.Generator) -> Step:
    """Put empty clusters right on members of others: no rounding can then keep them empty."""
    for _ in range(_MAX_REPAIRS):
        if step.counts.all() or not step.spreads.any():
            break
        split = _next_placement(step, step.counts.shape[1], rng, balanced=True, rebalance=False)
        clusters.place(split.onto_members())
        step = clusters.step()
    return step
