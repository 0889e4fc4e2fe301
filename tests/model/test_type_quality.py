"""Data that costs Lance's own IVF_RQ and IVF_SQ their recall, and data that our choices could."""

import warnings
from functools import partial

import lance
import numpy as np
import pytest

import lance_cuvs
from audits import commit
from reference import points_of
from samples import blobs, write

pytestmark = pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")


def indexed(path, vectors, **options):
    dataset = lance.dataset(write(path, vectors))
    return commit(dataset, lance_cuvs.build_segment(dataset, "vector", num_partitions=4, **options))


def recall(dataset, vectors, queries, metric, **settings):
    rows, hits = points_of(vectors, metric), []
    for query in queries:
        scores = rows @ query - (metric == "l2") * np.square(rows).sum(axis=1) / 2
        nearest = {"column": "vector", "q": query, "k": 10, "nprobes": 4, **settings}
        found = dataset.to_table(["_distance"], with_row_id=True, nearest=nearest)["_rowid"]
        hits.append(np.isin(found, scores.argsort()[-10:]).mean())
    return np.mean(hits)


@pytest.mark.parametrize(
    ("metric", "scale"),
    [("l2", 1e-5), ("l2", 1e-15), ("cosine", 1e-15), ("dot", 0.005), ("dot", 1e4)],
)
def test_rq_keeps_its_recall_at_any_scale_that_float32_distances_allow(
    tmp_path, backend, metric, scale
):
    queries, vectors = np.split(blobs(2030, 64, spread=1) * np.float32(scale), [30])
    dataset = indexed(tmp_path, vectors, index_type="IVF_RQ", metric_type=metric, backend=backend)
    assert recall(dataset, vectors, queries, metric) > 0.88


@pytest.mark.parametrize("length", [0.01, 0.5, 1, 100])
def test_rq_for_dot_has_lances_unit_centroids_unless_it_warns(tmp_path, length):
    """Those that Lance makes when it splits a partition have to compete with them."""
    uri = write(tmp_path, length * points_of(blobs(500, 16), "cosine"))
    training = lance_cuvs.train_ivf(
        uri, "vector", index_type="IVF_RQ", metric_type="dot", num_partitions=4, backend="cpu"
    )
    lengths = np.linalg.norm(training.to_model().centroids, axis=1)
    if length > 0.25:
        assert not training.report.notes and lengths == pytest.approx(1)
    else:
        assert "optimize_indices" in training.report.notes[0] and (lengths < length).all()


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_rq_warns_where_lances_default_search_loses_recall(tmp_path, metric):
    queries, vectors = np.split(blobs(2030, 64, spread=1), [30])
    options = {"index_type": "IVF_RQ", "metric_type": metric, "backend": "cpu"}
    with warnings.catch_warnings(action="error"):
        near = indexed(tmp_path / "near", vectors + 2, **options)
    assert recall(near, vectors + 2, queries + 2, metric) > 0.88
    with pytest.warns(lance_cuvs.QualityWarning, match='approx_mode="accurate"'):
        far = indexed(tmp_path / "far", vectors + 40, **options)
    found = partial(recall, far, vectors + 40, queries + 40, metric)
    assert found() < 0.8 < 0.88 < found(approx_mode="accurate")


@pytest.mark.parametrize("index_type", ["IVF_RQ", "IVF_SQ"])
@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e4), ("f4", 1e30), ("f8", 1e100)])
def test_one_far_row_costs_the_others_nothing(tmp_path, backend, index_type, dtype, size):
    queries, vectors = np.split(blobs(2030, 64, dtype, spread=1), [30])
    vectors[77] *= size
    dataset = indexed(tmp_path, vectors, index_type=index_type, backend=backend)
    assert recall(dataset, vectors, queries, "l2") > 0.88


def bounds(path, vectors, metric):
    training = lance_cuvs.train_ivf(
        write(path, vectors), "vector", index_type="IVF_SQ", metric_type=metric, backend="cpu"
    )
    return training.to_model().codebook[0]


@pytest.mark.parametrize("rows", [20, 300, 5000])
@pytest.mark.parametrize("metric", ["l2", "dot"])
def test_sq_bounds_pass_over_an_outlier(tmp_path, metric, rows):
    vectors = blobs(rows, 32)
    clean = vectors.min(), vectors.max()
    vectors[7, 3] = -500
    np.testing.assert_allclose(bounds(tmp_path, vectors, metric), clean, rtol=0.35)


@pytest.mark.parametrize(("count", "signs"), [(30, [-1, 1]), (30, [1]), (150, [-1, 1])])
def test_sq_bounds_do_not_ruin_most_rows_for_a_few(tmp_path, backend, count, signs):
    rng, (queries, vectors) = np.random.default_rng(0), np.split(blobs(3030, 64), [30])
    vectors[:count, 5] = 300 * rng.choice(signs, count)
    dataset = indexed(tmp_path, vectors, index_type="IVF_SQ", backend=backend)
    assert recall(dataset, vectors, queries, "l2") > 0.9


def test_sq_bounds_serve_the_many_where_tails_are_heavy(tmp_path):
    queries, vectors = np.split(
        np.random.default_rng(0).standard_t(2, (4030, 32)).astype("f4"), [30]
    )
    ours = indexed(tmp_path, vectors, index_type="IVF_SQ", backend="cpu")
    found = recall(ours, vectors, queries, "l2")
    theirs = ours.create_index("vector", "IVF_SQ", num_partitions=4, replace=True)
    assert found > recall(theirs, vectors, queries, "l2") + 0.1


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_sq_bounds_keep_the_peak_of_a_unit_vector(tmp_path, metric):
    """One that lost it would be near to every query."""
    vectors = points_of(np.random.default_rng(0).standard_t(3, (5000, 256)), "cosine")
    np.testing.assert_allclose(
        bounds(tmp_path, vectors, metric), (vectors.min(), vectors.max()), 0.01
    )


def test_sq_bounds_trim_dense_unit_vectors_for_finer_steps(tmp_path):
    vectors = points_of(np.random.default_rng(0).standard_normal((4000, 768)), "cosine")
    low, high = bounds(tmp_path, vectors, "cosine")
    assert high - low < 0.9 * np.ptp(vectors)
    assert np.square(vectors.clip(low, high)).sum(axis=1).min() > 0.97


@pytest.mark.parametrize("metric", ["l2", "dot"])
@pytest.mark.parametrize(
    ("low", "high", "apart"), [(0, 255, 1), (0, 218, 1), (-127, 127, 1), (-1, 1, 64), (3, 13, 16)]
)
def test_sq_keeps_whole_numbers_exactly(tmp_path, backend, metric, low, high, apart):
    drawn = np.random.default_rng(0).exponential((high - low) / 6, (3000, 32))
    vectors = np.minimum(low + drawn.round(), high).astype("f4")
    training = lance_cuvs.train_ivf(
        write(tmp_path, vectors), "vector", index_type="IVF_SQ", metric_type=metric, backend="cpu"
    )
    codes = lance_cuvs.encode_vectors(vectors, training=training, backend=backend)["code"]
    np.testing.assert_array_equal(codes.to_pylist(), (vectors - low) * apart)


def test_sq_uses_every_level_where_only_the_extremes_are_whole(tmp_path):
    vectors = np.random.default_rng(0).random((500, 32), "f4")
    vectors[:, :2] = 0, 1
    assert bounds(tmp_path, vectors, "l2").tolist() == [0, 1]


@pytest.mark.parametrize("value", [0, -3, 1e-30])
def test_sq_bounds_of_one_value_are_apart(tmp_path, value):
    low, high = bounds(tmp_path, np.full((50, 8), value, "f4"), "l2")
    assert low == pytest.approx(value) and low < high
