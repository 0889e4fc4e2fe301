"""Each backend's exact search, against the float64 cost of every pair. They agree bit for bit."""

import numpy as np
import pytest

from lance_cuvs.backends.contract import Queries, SearchShape
from lance_cuvs.backends.cpu.backend import CpuBackend
from lance_cuvs.backends.flavours import flavour
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.pairs import Pairs, Vectors, costs_of
from quality_data import bits, normal

ON_FLOATS = [Metric.L2, Metric.COSINE, Metric.DOT]


def assert_exact(name, metric, queries, rows, k, batch_rows=400):
    """Return how many rows needed float64."""
    backend, ids = CpuBackend() if name == "cpu" else flavour(name), np.arange(len(rows))[::-1]
    shape = SearchShape(metric, rows.shape[1], rows.dtype, len(queries), k)
    asked, priced = Queries(shape, Vectors.of(queries, metric), Vectors.of(rows[:32], metric)), 0
    with backend.load_queries(asked, backend.devices()[0]) as loaded:
        with loaded.searcher(batch_rows) as searcher:
            for start in range(0, len(rows), batch_rows):
                batch = searcher.buffer[: len(rows) - start]
                batch[:] = rows[start : start + batch_rows]
                row_ids = ids[start : start + batch_rows].astype(np.uint64)
                priced += searcher.offer(Vectors.of(batch, metric), row_ids)
        best = loaded.best()
    pairs = Pairs(*np.indices((len(queries), len(rows))).reshape(2, -1))
    costs = costs_of(pairs, asked.vectors, Vectors.of(rows, metric), by_dot=metric.by_dot)
    costs = costs.reshape(len(queries), -1)[:, ::-1]
    order = np.argsort(costs, kind="stable")[:, :k]
    np.testing.assert_array_equal(best.row_ids, order.ravel())
    np.testing.assert_array_equal(best.costs, np.take_along_axis(costs, order, axis=1).ravel())
    return priced


@pytest.mark.parametrize("metric", Metric)
@pytest.mark.parametrize("dimension", [19, 128, 777])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.pairwise
def test_few_rows_beside_the_nearest_need_float64(backend, metric, dimension, dtype):
    rows, queries = normal(1000, dimension, dtype=dtype), normal(5, dimension, seed=1)
    if metric.on_bits:
        rows, queries = (bits(count, dimension, count, clusters=500) for count in (1000, 5))
    assert assert_exact(backend, metric, queries, rows, 3) < 150


@pytest.mark.parametrize("metric", ON_FLOATS)
@pytest.mark.parametrize("seed", range(12))
def test_no_neighbour_is_lost_at_any_place_and_scale(backend, metric, seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([1, 3, 64, 700]))
    size, spread, remoteness = 10.0 ** rng.uniform([-100, -15, -3], [100, 0, 6])
    place = rng.standard_normal(width) * size
    lengths = 10.0 ** (rng.standard_normal((300, 1)) * rng.choice([0, 1, 5]))
    rows = place + rng.standard_normal((300, width)) * size * spread * lengths
    queries = place + rng.standard_normal((20, width)) * size * spread * remoteness
    assert_exact(backend, metric, queries, rows, 5, batch_rows=100)


@pytest.mark.parametrize("metric", [Metric.L2, Metric.DOT])
def test_the_bound_holds_where_every_component_rounds_the_same_way(backend, metric):
    # The first 32 rows make the centre 0 and the scale 1. Each query then meets two rows that
    # float16 cannot tell apart, the second of which is better, and nearly half a step away.
    signs = np.sign(normal(200, 1024, dtype="float64"))
    near, nearer = (signs * (1 + share * 2.0**-11) for share in (0.998, 0.999))
    rows = np.vstack([signs[:8], -signs[:8], 0 * signs[:16], near, nearer])
    assert_exact(backend, metric, nearer, rows, 1, batch_rows=232)


@pytest.mark.parametrize("k", [1, 40])
def test_lists_that_do_not_fit_at_once_take_turns(gpu_backend, monkeypatch, k):
    for name in ("_FEWEST_PLACES", "_MOST_PLACES"):
        monkeypatch.setattr(f"lance_cuvs.backends.cuda.searcher.{name}", 6000)
    rows = np.repeat(normal(5), [300, 20, 400, 1, 79], axis=0) + 1e-4 * normal(800, seed=1)
    assert_exact(gpu_backend, Metric.L2, rows[::2], rows, k)


@pytest.mark.parametrize("metric", [Metric.L2, Metric.DOT])
def test_queries_that_tie_with_every_row_do_not_need_every_row(gpu_backend, metric):
    rows = np.sign(normal(3000, 40))
    queries = np.vstack([np.zeros((50, 40)), normal(5, 40, seed=1)])
    assert assert_exact(gpu_backend, metric, queries, rows, 3, batch_rows=1500) < 400
