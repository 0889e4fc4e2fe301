"""Cases of the benchmark's recall suite that plain k-means loses."""

import numpy as np
import pytest
from benchmarks.distributions import QUERIES, SETS, VectorSet, features, half_copies
from benchmarks.recall import Case, shortfalls, true_neighbours

import lance_cuvs
from lance_cuvs.model import ModelShape
from lance_cuvs.model.quantizers.pq import ProductQuantizer
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.training.weighting import codebook_points
from samples import encoded, write

pytestmark = pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")


@pytest.mark.parametrize(
    ("name", "metric"),
    [("unequal_lengths", "l2"), ("uneven_blobs", "l2"), ("heavy_tails", "dot")],
)
@pytest.mark.slow
def test_recall_is_no_worse_than_lances(tmp_path, backend, name, metric):
    case = Case(SETS[name], metric, tmp_path, str(tmp_path / "source"))
    assert np.subtract(case.by_us(backend), case.by_lance()).min() > -0.01


@pytest.mark.parametrize(
    ("draw", "rows", "partitions", "nprobes"),
    [(features, 6000, 12, 12), (half_copies, 5000, 10, 3)],
)
def test_codebooks_serve_a_long_tail_and_copies(tmp_path, backend, draw, rows, partitions, nprobes):
    vectors = draw(np.random.default_rng(0), rows + QUERIES).astype(np.float32)
    case = Case(
        VectorSet(draw.__name__, lambda _: vectors, partitions, 6, nprobes),
        "l2",
        tmp_path,
        str(tmp_path / "source"),
    )
    assert case.by_us(backend)[0] > case.by_lance()[0] - 0.01


@pytest.mark.parametrize(("dimension", "spread", "is_repeated"), [(1, 0, False), (32, 1, True)])
def test_short_residuals_are_repeated_unless_on_a_line(dimension, spread, is_repeated):
    rng = np.random.default_rng(0)
    residuals = rng.standard_normal((8000, dimension)) * rng.lognormal(0, spread, (8000, 1))
    squares = np.sort(np.vecdot(residuals, residuals))
    shape = ModelShape(Metric.L2, 1, ProductQuantizer(dimension), np.dtype("f4"))
    copies = np.bincount(codebook_points(shape, 8000, 10**6, squares.take, rng, notes := []))
    assert (copies[0] > copies[4000]) == is_repeated
    assert not is_repeated or "rows near their centroids" in notes[0]


def test_a_shortfall_is_against_lance_or_the_same_backends_nearest_codes():
    recalls = {
        "lance": [0.5, 0.9],
        "cpu": [0.6, 0.895],
        "cpu-search": [0.58, 0.95],
        "jit": [0.5, 0.88],
    }
    assert shortfalls(recalls) == ["cpu-search is 0.020 below cpu", "jit is 0.020 below lance"]


@pytest.mark.parametrize("seed", range(2))
def test_short_rows_that_everything_finds_are_probed(tmp_path, exact_backend, seed):
    rng = np.random.default_rng(seed)
    vectors = rng.standard_normal((6500, 128)) * rng.uniform(0.7, 1, (6500, 1))
    vectors[rng.random(6500) < 0.01] *= 0.3
    queries, rows = np.split(vectors.astype(np.float32), [500])
    training = lance_cuvs.train_ivf(
        write(tmp_path, rows), "vector", index_type="IVF_FLAT", num_partitions=32, seed=seed,
        backend=exact_backend,
    )  # fmt: skip
    homes, centroids = encoded(rows, training, "cpu")[0], training.to_model().centroids
    probed = np.argsort(np.vecdot(centroids, centroids) - 2 * queries @ centroids.T)[:, :4]
    wanted = homes[true_neighbours(queries, rows, "l2")]
    assert (wanted[:, :, None] == probed[:, None]).any(axis=2).mean() > 0.7  # k-means alone: 0.3
    assert "The sample has hubs" in training.report.notes[0]
    assert np.bincount(homes).max() < 6 * len(rows) / 32
