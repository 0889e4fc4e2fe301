"""What a backend shortlists for an exact search, against float64."""

import numpy as np
import pytest

from lance_cuvs.backends.contract import Queries, SearchShape
from lance_cuvs.backends.cpu.backend import CpuBackend
from lance_cuvs.backends.flavours import flavour
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.pairs import Pairs, Vectors, costs_of
from quality_data import bits, normal


def every_cost(metric, queries, rows):
    pairs = Pairs(*np.indices((len(queries), len(rows))).reshape(2, -1))
    vectors = (Vectors.of(each, metric) for each in (queries, rows))
    return costs_of(pairs, *vectors, by_dot=metric.by_dot).reshape(len(queries), -1)


def times_listed(name, metric, queries, rows, k, thresholds):
    backend = CpuBackend() if name == "cpu" else flavour(name)
    shape = SearchShape(metric, rows.shape[1], rows.dtype, len(queries), k)
    asked = Queries(shape, Vectors.of(queries, metric), Vectors.of(rows[:32], metric))
    times = np.zeros((len(queries), len(rows)), int)
    with (
        backend.load_queries(asked, backend.devices()[0]) as loaded,
        loaded.shortlister(len(rows)) as shortlister,
    ):
        shortlister.buffer[:] = rows
        row_ids = np.arange(len(rows), dtype=np.uint64)
        offered = Vectors.of(shortlister.buffer, metric)
        for pairs in shortlister.shortlists(offered, row_ids, thresholds):
            np.add.at(times, pairs, 1)
    return times


@pytest.mark.parametrize("metric", Metric)
@pytest.mark.parametrize("dimension", [19, 128, 768])
@pytest.mark.parametrize("within", [3, 200])
@pytest.mark.pairwise
def test_rows_up_to_a_threshold_are_listed_once_and_few_others(backend, metric, dimension, within):
    draw, size = (bits, dimension // 8) if metric.on_bits else (normal, dimension)
    rows, queries = draw(1000, size), draw(150, size, seed=1)
    costs = every_cost(metric, queries, rows)
    thresholds = np.sort(costs, axis=1)[:, within - 1].copy()
    # A GPU's lists are as short as for one neighbour, and so have to grow.
    times = times_listed(
        backend, metric, queries, rows, within if backend == "cpu" else 1, thresholds
    )
    matter = costs <= thresholds[:, None]
    assert (times[matter] == 1).all() and times.max() == 1
    assert times.sum() < 1.3 * (costs <= thresholds[:, None] + metric.on_bits).sum()


@pytest.mark.parametrize("metric", [Metric.L2, Metric.COSINE, Metric.DOT])
@pytest.mark.parametrize("seed", range(12))
def test_no_pair_that_matters_is_lost_at_any_place_and_scale(gpu_backend, metric, seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([1, 3, 64, 700]))
    size, spread, remoteness = 10.0 ** rng.uniform([-100, -15, -3], [100, 0, 6])
    place = rng.standard_normal(width) * size
    lengths = 10.0 ** (rng.standard_normal((300, 1)) * rng.choice([0, 1, 5]))
    rows = place + rng.standard_normal((300, width)) * size * spread * lengths
    queries = place + rng.standard_normal((20, width)) * size * spread * remoteness
    costs = every_cost(metric, queries, rows)
    thresholds = np.sort(costs, axis=1)[:, 4].copy()
    times = times_listed(gpu_backend, metric, queries, rows, 300, thresholds)
    assert (times[costs <= thresholds[:, None]] == 1).all()


@pytest.mark.parametrize("metric", [Metric.L2, Metric.DOT])
def test_the_bound_holds_where_every_component_rounds_the_same_way(gpu_backend, metric):
    # The examples make the centre 0 and the scale 1, and these components lie just short of
    # halfway to the next float16.
    signs = np.sign(normal(200, 1024, dtype="float64"))
    rows = np.vstack([signs[:8], -signs[:8], 0 * signs[:16], signs * (1 + 0.999 * 2.0**-11)])
    costs = every_cost(metric, rows[32:], rows)
    thresholds = costs.min(axis=1)
    times = times_listed(gpu_backend, metric, rows[32:], rows, 1, thresholds)
    assert (times[costs <= thresholds[:, None]] == 1).all()
