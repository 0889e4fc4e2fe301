"""The one k-means loop: seeding, growth, balance, repair and stopping.

It sees only a few numbers per cluster. Points and centroids stay where the backend keeps them.
Arrays are `(subspaces, clusters)`: partitions are one subspace, a codebook one per sub-vector.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

_GROWTH = 4
_STEPS_PER_LEVEL = 3
_TOLERANCE = 5e-4
_OVERSHOOT = 0.8
"""How far a centroid goes past its mean, as a share of its move. This reaches a given error in half
the iterations; 1 oscillates."""
_DRIFTING = 0.05
"""The share of its spread below which a cluster's gain is a drift, not a jump into place."""
_SPLIT_WEIGHT = 0.125
"""How far a new centroid lies from its donor's mean towards a member. In many dimensions, a
centroid right on a member would win no other."""
_OVERSIZED = 5.5
"""The size above which a cluster of the sample is oversized, as a multiple of the mean. This leaves
the whole dataset room to stay under six."""
_PIECE = 3.0
"""The size of the pieces that an oversized cluster is split into, as a multiple of the mean."""
_MAX_BREAK_UPS = 24
_MAX_REPAIRS = 64
_SCORES_FOR_REPAIR = 5e12
"""The scores that repairs may compute: seconds of a GPU. Each repair assigns every point again."""


@dataclass(frozen=True)
class Step:
    """The outcome of assigning every point."""

    counts: NDArray[np.int64]
    errors: NDArray[np.float64]
    """Summed squared distances from the members to the centroid."""
    improvements: NDArray[np.float64]
    """The part of `errors` that moving the centroid to the members' mean removes."""

    @property
    def spreads(self) -> NDArray[np.float64]:
        """Summed squared distances to the mean; zero where all members are one vector."""
        spreads = self.errors - self.improvements
        return np.where((self.counts > 1) & (spreads > 1e-9 * self.errors), spreads, 0.0)


@dataclass(frozen=True)
class Placement:
    """The next centroids: each is `mean + weight * (member - mean)` of its donor cluster.

    With a negative weight, a cluster is its own donor and its present centroid is the member.
    """

    donors: NDArray[np.int32]
    ranks: NDArray[np.int32]
    """Which member of the donor, counted in the order of the points."""
    weights: NDArray[np.float32]
    frozen: bool = False
    """Whether the present centroids stand in for the means. Weights are then 0 or 1."""

    def onto_members(self) -> Placement:
        """Move only the centroids that split a cluster, and those all the way."""
        return Placement(self.donors, self.ranks, np.sign(self.weights), frozen=True)


class Clusters(Protocol):
    """A backend's half of k-means. Centroids are always rounded as the model will store them."""

    num_subspaces: int
    num_points: int

    def seed(self, points: NDArray[np.int32]) -> None:
        """Put a centroid on each of these points."""

    def step(self) -> Step:
        """Assign the points and find the means, leaving the centroids where they are."""

    def place(self, placement: Placement) -> None:
        """Replace the centroids, perhaps by more. An empty cluster's mean is its centroid."""

    def centroids(self) -> NDArray[np.float64]:
        """Return the centroids, `(subspaces, clusters, width)`."""


class Partitions(Clusters, Protocol):
    """Clusters of the sample: of unit rows for cosine and dot, with unit centroids for dot."""

    def stored(self) -> NDArray[np.float64]:
        """The centroids, `(clusters, width)`, as the model will have them."""

    def adopt(self, centroids: NDArray[np.float64]) -> None:
        """Set any number of centroids, in the form that `stored` returns. Only after `seed`."""

    def assignment(self) -> NDArray[np.integer]:
        """Each point's cluster in the last step."""


def run_kmeans(
    clusters: Clusters,
    num_clusters: int,
    *,
    balanced: bool,
    fewest_seeds: int,
    max_iters: int,
    rng: np.random.Generator,
    on_iteration: Callable[[int], object],
) -> tuple[Step, int]:
    """Fit the centroids. Return their own assignment and the number of iterations run.

    `balanced` also splits oversized clusters, as partitions need; otherwise sizes may differ.
    """
    step = _grow(clusters, num_clusters, fewest_seeds, balanced, rng)
    return iterate(
        clusters, step, balanced=balanced, max_iters=max_iters, rng=rng, on_iteration=on_iteration
    )


def iterate(
    clusters: Clusters,
    step: Step,
    *,
    balanced: bool,
    max_iters: int,
    rng: np.random.Generator,
    on_iteration: Callable[[int], object],
    tolerance: float = _TOLERANCE,
) -> tuple[Step, int]:
    """Iterate k-means from a full set of centroids. Return the last step and the iterations run."""
    num_clusters = step.counts.shape[1]
    iterations, settled, converged, last = 0, False, False, max_iters == 0
    while not last:
        last = iterations + 1 == max_iters or (
            converged and not (balanced and _oversized(step).any())
        )
        # Most clusters that start oversized shrink unaided, and splitting them would cost recall.
        # A split needs some iterations to settle, so the last ones only fill empty clusters.
        settled = settled or converged or 2 * iterations >= max_iters
        splits = balanced and settled and iterations < max_iters - _STEPS_PER_LEVEL
        placement = _next_placement(step, num_clusters, rng, balanced, splits)
        clusters.place(placement if last else _overshooting(placement, step))
        previous, step = step, clusters.step()
        iterations += 1
        on_iteration(iterations)
        converged = _improvement(previous, step) < tolerance
    return step, iterations


def repair(clusters: Clusters, step: Step, rng: np.random.Generator) -> Step:
    """Finish the partitions, leaving none oversized or empty where the points allow."""
    steps = max(int(_SCORES_FOR_REPAIR / (clusters.num_points * step.counts.size)), 2)
    step = _break_up(clusters, step, rng, min(steps, _MAX_BREAK_UPS))
    return _fill_empty(clusters, step, rng, min(steps, _MAX_REPAIRS))


def even_out(clusters: Clusters, step: Step, most: int, rng: np.random.Generator) -> Step:
    """Iterate only while a partition is oversized, which `repair` alone may fail to mend."""
    if not _oversized(step).any():
        return step
    return iterate(
        clusters, step, balanced=True, max_iters=most, rng=rng, on_iteration=lambda done: None,
        tolerance=np.inf,
    )[0]  # fmt: skip


def claims_to_grow(step: Step) -> NDArray[np.float64]:
    """Each partition's claim on the centroids of a finer level."""
    return np.asarray(_loads(step, balanced=True, growing=True)[0])


def share_centroids(
    loads: NDArray[np.floating[Any]], most: NDArray[np.int64], total: int
) -> NDArray[np.int64]:
    """Share `total` centroids in proportion to the loads, 1 to `most` each. Some may be left."""
    sizes = np.minimum(most, 1)
    while (more := _share_out(loads * (sizes < most), most - sizes + 1, total - sizes.sum())).size:
        sizes += np.bincount(more, minlength=len(sizes))
    return sizes


def _grow(
    clusters: Clusters,
    num_clusters: int,
    fewest_seeds: int,
    balanced: bool,
    rng: np.random.Generator,
) -> Step:
    """Start from random points and split level by level, for the cost of about one iteration.

    Seeding by distance (k-means++) would spend the centroids on outliers, and leave a dense core
    in one huge partition.
    """
    levels = [num_clusters]
    while levels[0] // _GROWTH >= fewest_seeds:
        levels.insert(0, levels[0] // _GROWTH)
    seeds = [
        rng.choice(clusters.num_points, levels[0], replace=False)
        for _ in range(clusters.num_subspaces)
    ]
    clusters.seed(np.array(seeds, np.int32))
    step = clusters.step()
    for current, following in pairwise(levels):
        for size in [current] * (_STEPS_PER_LEVEL - 1) + [following]:
            clusters.place(_next_placement(step, size, rng, balanced, rebalance=False))
            step = clusters.step()
    return step


def _improvement(previous: Step, step: Step) -> float:
    before, after = previous.errors.sum(axis=1), step.errors.sum(axis=1)
    change = np.abs(before - after) / np.where(after > 0, after, np.inf)
    return float(change.mean())


def _oversized(step: Step) -> NDArray[np.bool_]:
    return (step.counts > _OVERSIZED * step.counts.mean()) & (step.spreads > 0)


def _loads(step: Step, balanced: bool, growing: bool) -> NDArray[np.float64]:
    """Each cluster's claim to more centroids; none where all its members are one vector."""
    spreads = step.spreads
    if not spreads.any():
        return spreads
    if not balanced:
        # Summed distances: by their squares, a few outliers would take most of the codewords.
        return np.sqrt(spreads * step.counts)
    counts = np.where(spreads > 0, step.counts, 0.0)
    if not growing:
        return counts
    # Splitting by error quantizes best, but alone would starve a dense core.
    return np.maximum(spreads / spreads.sum(), counts / counts.sum() / 2)


def _next_placement(
    step: Step, size: int, rng: np.random.Generator, balanced: bool, rebalance: bool
) -> Placement:
    """Move centroids to their means, and spend new and empty ones on splits.

    To `rebalance`, also spend as many of the smallest as the oversized clusters need.
    """
    num_subspaces, current = step.counts.shape
    loads = _loads(step, balanced, growing=size > current)
    free = np.ones((num_subspaces, size), bool)
    free[:, :current] = step.counts == 0
    if rebalance:
        needed = (step.counts[_oversized(step)] // (_PIECE * step.counts.mean())).sum()
        free[0, np.argsort(step.counts[0], kind="stable")[: int(needed)]] = True
    donors = np.tile(np.arange(size, dtype=np.int32) % current, (num_subspaces, 1))
    ranks = np.zeros(donors.shape, np.int32)
    weights = np.zeros(donors.shape, np.float32)
    for subspace in np.flatnonzero(free.any(axis=1) & loads.any(axis=1)):
        slots = np.flatnonzero(free[subspace])
        counts = step.counts[subspace]
        chosen = _share_out(
            np.where(free[subspace, :current], 0, loads[subspace]), counts, slots.size
        )
        slots = slots[: chosen.size]
        donors[subspace, slots] = chosen
        ranks[subspace, slots] = rng.integers(counts[chosen])
        weights[subspace, slots] = _SPLIT_WEIGHT
    return Placement(donors, ranks, weights)


def _overshooting(placement: Placement, step: Step) -> Placement:
    drifting = (placement.weights == 0) & (step.improvements < _DRIFTING * step.spreads)
    return replace(placement, weights=np.where(drifting, -_OVERSHOOT, placement.weights))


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


def _break_up(clusters: Clusters, step: Step, rng: np.random.Generator, steps: int) -> Step:
    """Put the smallest clusters right on members of any that is still oversized.

    Where density varies enormously, iterating draws centroids out of the densest part, and a
    split near the mean leaves that part whole. So this comes last, and stops as soon as it can.
    """
    for _ in range(steps):
        if not _oversized(step).any():
            break
        split = _next_placement(step, step.counts.shape[1], rng, balanced=True, rebalance=True)
        clusters.place(split.onto_members())
        step = clusters.step()
    return step


def _fill_empty(clusters: Clusters, step: Step, rng: np.random.Generator, steps: int) -> Step:
    """Put empty clusters right on members of others: no rounding can then keep them empty."""
    for _ in range(steps):
        if step.counts.all() or not step.spreads.any():
            break
        split = _next_placement(step, step.counts.shape[1], rng, balanced=True, rebalance=False)
        clusters.place(split.onto_members())
        step = clusters.step()
    return step
