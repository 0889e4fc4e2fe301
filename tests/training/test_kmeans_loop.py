"""The loop by itself, over a step in plain float64 NumPy."""

import numpy as np
import pytest

from lance_cuvs.training.kmeans import Step, repair, run_kmeans
from samples import blobs


class PlainClusters:
    """One subspace, as the docstrings of `Clusters` and `Placement` describe it."""

    num_subspaces = 1

    def __init__(self, points):
        self.points, self.num_points = points, len(points)

    def seed(self, points):
        self.values = self.points[points[0]]

    def step(self):
        distances = np.square(self.points[:, None] - self.values).sum(axis=2)
        self.labels, size = distances.argmin(axis=1), len(self.values)
        counts = np.bincount(self.labels, minlength=size)
        sums = np.stack([np.bincount(self.labels, each, size) for each in self.points.T], axis=1)
        self.means = np.where(counts[:, None], sums / counts.clip(1)[:, None], self.values)
        errors = np.bincount(self.labels, distances.min(axis=1), size)
        improvements = counts * np.square(self.means - self.values).sum(axis=1)
        return Step(counts[None], errors[None], improvements[None])

    def place(self, placement):
        means, placed = self.values if placement.frozen else self.means, []
        for donor, rank, weight in zip(
            placement.donors[0], placement.ranks[0], placement.weights[0], strict=True
        ):
            member = self.points[self.labels == donor][rank] if weight > 0 else self.values[donor]
            placed.append(means[donor] + weight * (member - means[donor]))
        self.values = np.array(placed)

    def centroids(self):
        return self.values[None]


def fit(clusters, size, seed, max_iters=50, balanced=False):
    seen, rng = [], np.random.default_rng(seed)
    step, iterations = run_kmeans(
        clusters, size, balanced=balanced, fewest_seeds=4, max_iters=max_iters, rng=rng,
        on_iteration=seen.append,
    )  # fmt: skip
    assert seen == list(range(1, iterations + 1))
    return step, iterations


def lloyds_error(points, size, seed):
    clusters = PlainClusters(points)
    clusters.seed(np.random.default_rng(seed).choice(len(points), (1, size), replace=False))
    for _ in range(50):
        clusters.step()
        clusters.values = clusters.means
    return clusters.step().errors.sum()


def test_it_stops_early_with_no_more_error_than_fifty_of_lloyds_iterations():
    points = blobs(1500, 4, np.float64, count=24, spread=0.15)
    fits = [fit(PlainClusters(points), 24, seed) for seed in range(4)]
    assert max(iterations for _, iterations in fits) < 30
    ours = np.mean([step.errors.sum() for step, _ in fits])
    assert ours < np.mean([lloyds_error(points, 24, seed) for seed in range(4)])


@pytest.mark.parametrize("max_iters", [1, 2, 50])
def test_it_returns_the_assignment_to_the_centroids_that_it_leaves(max_iters):
    clusters = PlainClusters(blobs(500, 3, np.float64))
    step, iterations = fit(clusters, 37, 0, max_iters)
    assert iterations <= max_iters and step.counts.shape == (1, 37)
    np.testing.assert_array_equal(clusters.step().errors, step.errors)


@pytest.mark.parametrize("seed", range(3))
def test_only_balancing_splits_a_dense_core(seed):
    rng = np.random.default_rng(seed)
    points = rng.standard_normal((1500, 4)) * np.where(np.arange(1500) < 1300, 1e-3, 100)[:, None]
    clusters = PlainClusters(points)
    sizes = repair(clusters, fit(clusters, 32, seed, balanced=True)[0], rng).counts
    assert sizes.min() > 0 and sizes.max() < 6 * sizes.mean()
    assert fit(PlainClusters(points), 32, seed)[0].counts.max() > sizes.max()
