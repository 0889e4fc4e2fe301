"""The host's compiled loops against NumPy's float64, at both widths of register."""

import tracemalloc

import numpy as np
import pytest

from lance_cuvs.backends.cpu.clusters import HostPartitions
from lance_cuvs.model import ModelShape
from lance_cuvs.model.quantizers.flat import FlatQuantizer
from lance_cuvs.numerics import compiler, kernels
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.nearest import Nearest, Scores
from lance_cuvs.runtime.threads import open_threads

pytestmark = pytest.mark.each_environment


@pytest.fixture(params=[8, 16])
def lanes(request, monkeypatch):
    for module in (compiler, kernels):
        monkeypatch.setattr(module, "vector_lanes", lambda: request.param)


@pytest.mark.parametrize("seed", range(24))
def test_the_nearest_is_that_of_float64(lanes, seed):
    rng = np.random.default_rng(seed)
    by_dot, dtype = seed % 4 == 0, ["f2", "f4", "f8"][seed % 3]
    subspaces = 1 if by_dot else int(rng.integers(1, 4))
    count, size, width = (int(rng.integers(1, most)) for most in (200, 300, rng.choice([9, 700])))
    # Clumps that float32 cannot tell apart, some copies, and rows that lie in a wider array.
    clumps = rng.standard_normal((subspaces, 5, width))
    targets, wider = (
        clumps[:, rng.integers(5, size=rows)]
        + 10.0 ** -rng.integers(5) * rng.standard_normal((subspaces, rows, width))
        for rows in (size, 2 * count)
    )
    targets[:, rng.integers(size, size=9)] = targets[:, rng.integers(size, size=9)]
    points = wider.astype(dtype)[:, ::2]

    labels, _ = Nearest(targets, by_dot).find(points)
    for problem, rows in enumerate(points.astype(np.float64)):
        for row, label in zip(rows, labels[problem], strict=True):
            terms = -row * targets[problem] if by_dot else (row - targets[problem]) ** 2
            assert label == terms.sum(axis=1).argmin()


def test_few_points_need_float64(lanes):
    points, targets = np.random.default_rng(0).standard_normal((2, 1, 3000, 40))
    assert 0 < Nearest(targets).find(points)[1].mean() < 0.01


def test_many_targets_are_scored_a_few_points_at_a_time():
    targets = np.random.default_rng(0).standard_normal((50_000, 16))
    scores = Scores(targets)
    tracemalloc.start()
    best = scores.best(targets[:300])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert best.tolist() == list(range(300))
    assert peak < 4 * 70 * len(targets)


def test_every_finite_float16_is_read_exactly():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = np.unique(values[np.isfinite(values)])
    shape = ModelShape(Metric.L2, 1, FlatQuantizer(len(values)), values.dtype)
    with open_threads(1) as threads:
        partitions = HostPartitions(values[None], shape, threads)
        partitions.adopt(values[None].astype(np.float64))
        assert partitions.step().errors == 0


@pytest.mark.parametrize("metric", [Metric.L2, Metric.COSINE])
def test_a_step_is_numpys_whatever_the_threads(metric):
    rows = np.random.default_rng(0).standard_normal((45_000, 39), np.float32) + 3
    shape, steps = ModelShape(metric, 50, FlatQuantizer(39), rows.dtype), []
    for count in (1, 7):
        with open_threads(count) as threads:
            partitions = HostPartitions(rows, shape, threads)
            partitions.seed(np.arange(50, dtype=np.int32)[None])
            steps.append(partitions.step())

    points, labels = rows.astype(np.float64), partitions.assignment()
    if metric is Metric.COSINE:
        points /= np.linalg.norm(points, axis=1, keepdims=True)
    offsets = [points[labels == at] - each for at, each in enumerate(partitions.stored())]
    assert steps[0].counts[0].tolist() == [len(each) for each in offsets]
    np.testing.assert_allclose(steps[0].errors[0], [(each**2).sum() for each in offsets], 1e-9)
    improvements = [len(each) * (each.mean(axis=0) ** 2).sum() for each in offsets]
    np.testing.assert_allclose(steps[0].improvements[0], improvements, 1e-9)
    assert (steps[0].errors == steps[1].errors).all() and (
        steps[0].improvements == steps[1].improvements
    ).all()
