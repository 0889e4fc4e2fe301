"""What training gains, as Lance measures it, and when it keeps the nearest codes."""

import numpy as np
import pytest

import lance_cuvs
from lance_cuvs import InvalidArgumentError
from samples import METRICS, blobs, encoded, write
from searching import SIZES, built, flat_data, recall

pytestmark = pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
ROWS, QUERIES = flat_data()


@pytest.mark.parametrize(("metric", "bits"), [*((each, 4) for each in METRICS), ("l2", 8)])
@pytest.mark.slow
def test_lance_finds_more_and_about_as_many_as_was_reported(tmp_path, exact_backend, metric, bits):
    uri = write(tmp_path, ROWS)
    options = {"metric_type": metric, "backend": exact_backend, "num_bits": bits}
    built(uri, **options)
    before = [recall(uri, QUERIES, metric, refine_factor=each) for each in (None, 3)]
    training = built(uri, codes="search", **options)
    after = [recall(uri, QUERIES, metric, refine_factor=each) for each in (None, 3)]

    assert after[0] > before[0] + 0.02 and after[1] >= before[1]
    assert training.search_gain == pytest.approx(after[0] - before[0], abs=0.025)
    assert f"gained {training.search_gain:.3f}" in " ".join(training.report.notes)


def test_real_queries_serve_where_they_are_unlike_the_rows(tmp_path, exact_backend):
    rng = np.random.default_rng(0)
    uri = write(tmp_path, rng.standard_normal((4000, 32), np.float32))
    queries = (rng.standard_normal((2000, 6)) @ rng.standard_normal((6, 32))).astype(np.float32)
    options = {"metric_type": "dot", "codes": "search", "backend": exact_backend}
    built(uri, **options)
    unaware = recall(uri, queries[1000:], "dot")
    built(uri, queries=queries[:1000].tolist(), **options)
    assert recall(uri, queries[1000:], "dot") > unaware + 0.1


AWKWARD = {
    "too few rows": ROWS[:1500],
    "codes without error": np.tile(ROWS[:16], (150, 1)),
    "one vector": np.ones((2400, 32), np.float32),
}


@pytest.mark.parametrize("vectors", AWKWARD.values(), ids=AWKWARD)
def test_with_nothing_to_gain_the_model_is_the_usual_one(tmp_path, exact_backend, vectors):
    uri, options = write(tmp_path, vectors), {**SIZES, "backend": exact_backend}
    asked = lance_cuvs.train_ivf_pq(uri, "vector", codes="search", **options)
    usual = lance_cuvs.train_ivf_pq(uri, "vector", **options)
    assert (asked.codes, asked.search_gain) == ("nearest", None)
    assert asked.to_model().fingerprint() == usual.to_model().fingerprint()
    assert any("not chosen for search" in note for note in asked.report.notes)
    assert "codes" not in usual.report.options


EXTREMES = {
    "far away": ROWS.astype(np.float64) + 1e9,
    "tiny": ROWS.astype(np.float64) * 1e-100,
    "huge": ROWS.astype(np.float64) * 1e100,
    "outliers": ROWS * np.where(np.arange(len(ROWS))[:, None] % 300, 1, np.float32(1e30)),
    "halves": (ROWS * 3000).astype(np.float16),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("vectors", EXTREMES.values(), ids=EXTREMES)
def test_the_position_and_scale_of_the_data_do_not_matter(tmp_path, exact_backend, vectors):
    training = lance_cuvs.train_ivf_pq(
        write(tmp_path, vectors), "vector", codes="search", backend=exact_backend, **SIZES
    )
    assert training.search_gain > 0.015
    labels, codes, _ = encoded(vectors[:601], training, exact_backend)
    model = training.to_model()
    assert (
        not model.quantizer.checker(model).faults(vectors[:601].astype("f8"), labels, codes).any()
    )


def test_a_seed_gives_one_model_and_progress_ends_at_its_total(tmp_path, exact_backend):
    uri, calls = write(tmp_path, ROWS), []
    options = {"codes": " Search", "backend": exact_backend, **SIZES}
    first = lance_cuvs.train_ivf(uri, "vector", progress=lambda *c: calls.append(c), **options)
    again = lance_cuvs.train_ivf(uri, "vector", **options)
    assert first.to_model().fingerprint() == again.to_model().fingerprint()
    done = [(done, total) for stage, done, total in calls if stage == "train_search"]
    assert done == sorted(done) and done[-1][0] == done[-1][1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codes": "best"}, "nearest, search"),
        ({"codes": "search", "index_type": "IVF_SQ"}, "does not apply to IVF_SQ"),
        ({"codes": "search", "num_sub_vectors": 1}, "at most 32 components"),
        ({"queries": blobs(300, 64)}, 'pass codes="search"'),
        ({"codes": "search", "queries": blobs(20, 64)}, "at least 200"),
        ({"codes": "search", "queries": blobs(300, 8)}, "dimension 64"),
    ],
)
@pytest.mark.parametrize("call", [lance_cuvs.train_ivf, lance_cuvs.build_segment])
def test_bad_arguments_are_refused(tmp_path, call, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call(write(tmp_path, blobs(300, 64)), "vector", backend="cpu", **options)
