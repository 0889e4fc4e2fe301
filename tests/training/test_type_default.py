"""The type that is chosen where none is named, scored by Lance's own searches."""

import warnings
from pathlib import Path

import lance
import numpy as np
import pytest
from benchmarks import distributions
from benchmarks.default import PROMISED, shares

import audits
import lance_cuvs
from lance_cuvs import QualityWarning, build_segment
from lance_cuvs.build.train import sampling, survey
from lance_cuvs.model import ModelShape
from lance_cuvs.numerics.metric import parse_metric
from lance_cuvs.training.choice import Undecided, neighbours
from lance_cuvs.training.choice.clipping import Clipping
from reference import points_of
from samples import METRICS, blobs, write

ORDINARY = distributions.low_rank(np.random.default_rng(0), 2000).astype("f4")


def drawn(name, rows=3200):
    vectors = getattr(distributions, name)(np.random.default_rng(0), rows).astype("f4")
    return np.split(vectors, [200])


def chosen(path, vectors, **options):
    return build_segment(write(path, vectors), "vector", **{"backend": "cpu", **options})


def compare_only(monkeypatch, rows):
    for module in (neighbours, survey):
        monkeypatch.setattr(module, "FEWEST_COMPARED", rows)


@pytest.mark.parametrize("metric", METRICS)
def test_ordinary_data_gets_rq_without_a_warning_and_the_report_says_why(tmp_path, backend, metric):
    with warnings.catch_warnings(action="error"):
        segment = chosen(tmp_path, ORDINARY, metric_type=metric, backend=backend)
    assert (segment.training.index_type, segment.training.num_bits) == ("IVF_RQ", 5)
    assert segment.report.notes[0].startswith("Chose IVF_RQ from the sample")


@pytest.mark.parametrize(
    ("name", "metric", "index_type"),
    [
        ("blobs", "l2", "IVF_RQ"),
        ("outliers", "dot", "IVF_RQ"),
        ("half_copies", "cosine", "IVF_RQ"),
        ("far_away", "l2", "IVF_SQ"),
        ("far_away", "dot", "IVF_SQ"),
        ("short", "dot", "IVF_SQ"),
        ("tiny", "l2", "IVF_SQ"),
        ("huge", "l2", "IVF_SQ"),
        ("odd_dimension", "cosine", "IVF_SQ"),
        ("spikes", "l2", "IVF_SQ"),
        ("features", "l2", "IVF_FLAT"),
        ("near_copies", "cosine", "IVF_FLAT"),
    ],
)
def test_the_default_keeps_its_promise_also_after_lances_upkeep(backend, name, metric, index_type):
    with warnings.catch_warnings(record=True, action="always") as caught:
        found, segment = shares(*drawn(name), metric, backend=backend)
    assert segment.training.index_type == index_type and found.min() >= PROMISED
    said = [str(each.message) for each in caught if each.category is QualityWarning]
    assert ["second copy of the vectors" in each for each in said] == [True] * (
        index_type == "IVF_FLAT"
    )


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("name", ["near_copies", "flat", "curved"])
def test_a_sixteenth_of_the_rows_shows_how_close_the_neighbours_are(tmp_path, monkeypatch, name):
    vectors = drawn(name, 16_000)[1]
    whole = chosen(tmp_path / "whole", vectors).training.index_type
    compare_only(monkeypatch, 1)
    part = chosen(tmp_path / "part", vectors).training.index_type
    assert part == whole == ("IVF_RQ" if name == "curved" else "IVF_FLAT")


def test_placeholders_do_not_flatter_a_code_for_the_real_rows():
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((20, 64), "f4")[rng.integers(20, size=6200)]
    queries, rows = np.split(vectors + 0.2 * rng.standard_normal(vectors.shape, "f4"), [200])
    rows[rng.random(len(rows)) < 0.85] = 0
    assert shares(queries, rows, "l2", backend="cpu")[0].min() >= PROMISED


def test_asking_for_rq_on_rows_that_overflow_lances_encoder_warns(tmp_path):
    with pytest.warns(QualityWarning, match="longer than 1e.11"):
        chosen(tmp_path, drawn("huge", 500)[1], index_type="IVF_RQ")


def test_choosing_changes_nothing_of_the_model_but_its_type(tmp_path, exact_backend):
    options = {"num_partitions": 3, "backend": exact_backend}
    default = chosen(tmp_path, ORDINARY, **options).training.to_model()
    for index_type in ("IVF_RQ", "IVF_FLAT"):
        named = build_segment(tmp_path, "vector", index_type=index_type, **options)
        np.testing.assert_array_equal(default.centroids, named.training.to_model().centroids)


@pytest.mark.filterwarnings("ignore:Chose IVF_FLAT")
@pytest.mark.parametrize(
    ("metric", "spoil", "index_type"),
    [
        ("dot", lambda rows: 30 * rows, "IVF_FLAT"),
        ("cosine", lambda rows: np.eye(*rows.shape), "IVF_FLAT"),
        ("l2", lambda rows: 30 * rows, "IVF_SQ"),
        ("dot", lambda rows: np.nan * rows, "IVF_SQ"),
    ],
    ids=["long rows under dot", "sparse rows", "long rows that no search wants", "invalid rows"],
)
def test_a_dozen_rows_that_no_sample_has_do_not_break_the_promise(
    tmp_path, monkeypatch, metric, spoil, index_type
):
    queries, rows = np.split(np.random.default_rng(0).standard_normal((6100, 100), "f4"), [100])
    compare_only(monkeypatch, 1000)
    draw, sampled = sampling.draw_positions, []
    monkeypatch.setattr(
        sampling, "draw_positions", lambda *given: sampled.append(draw(*given)) or sampled[-1]
    )
    assert chosen(tmp_path, rows[:4800], metric_type=metric).training.index_type == "IVF_SQ"
    unsampled = np.setdiff1d(np.arange(4800), np.concatenate(sampled))[:12]
    rows[unsampled] = spoil(rows[unsampled])
    found, segment = shares(queries, rows, metric, backend="cpu")
    assert segment.training.index_type == index_type and found.min() >= PROMISED


@pytest.mark.parametrize("metric", METRICS)
def test_the_loss_by_clipping_is_that_of_float64_in_any_batches(metric):
    rng, rows = np.random.default_rng(0), blobs(3000, 24, "f4")
    points = points_of(rows, metric)
    bounds = tuple(np.quantile(points, [0.01, 0.99]))
    is_inside = (points == points.clip(*bounds)).all(axis=1)
    queries = points[is_inside][:50]

    def costs(others):
        if metric == "dot":
            return -queries @ others.T
        return np.square(queries[:, None] - others).sum(axis=2)

    true, found = (np.argsort(costs(each))[:, :10] for each in (points, points.clip(*bounds)))
    wanted = np.mean([np.isin(*pair) for pair in zip(true, found, strict=True)])
    others = np.sort(costs(points[is_inside]))[:, :10]
    clipping = Clipping(queries, others, parse_metric(metric), bounds)
    for part in np.split(rows, np.sort(rng.choice(3000, 40))):
        clipping.compare(part)
    assert clipping.recall == pytest.approx(wanted) and wanted < 1


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_the_neighbours_are_those_of_float64_in_any_batches(metric, dtype):
    rng, rows = np.random.default_rng(0), blobs(3000, 24, dtype) + 3
    shape = ModelShape(parse_metric(metric), 1, Undecided(24), rows.dtype)
    found = neighbours.Neighbours(rows[:20], shape, len(rows), len(rows), batch_rows=200)
    for start, part in zip(
        cuts := [0, *np.sort(rng.choice(3000, 40))], np.split(rows, cuts[1:]), strict=True
    ):
        found.compare(part, start)
    found.finish(1)
    points = points_of(rows, metric)

    def costs(query, others):
        return np.sort(-others @ query if metric == "dot" else np.square(others - query).sum(1))

    for query, kept in zip(points, found.rows, strict=False):
        wanted = costs(query, points)[: len(kept)]
        np.testing.assert_allclose(costs(query, points_of(kept, metric)), wanted, 1e-3, 1e-5)
    assert found.share == 1


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    "vectors",
    [
        np.ones((300, 8), "f4"),
        blobs(300, 1),
        blobs(300, 8, "f8") * 1e140,
        blobs(300, 8, "f8") * 1e-140,
        blobs(300, 8, "f2") * 10_000,
        blobs(300, 8) * np.where(np.arange(300) == 7, 1e30, 1).astype("f4")[:, None],
        np.where(np.arange(3000)[:, None] % 10, np.nan, blobs(3000, 8)),
    ],
    ids=["one row", "one dimension", "huge", "tiny", "float16", "a far row", "mostly NaN"],
)
def test_a_type_is_chosen_for_any_valid_rows(tmp_path, vectors, metric):
    segment = chosen(tmp_path, vectors, metric_type=metric)
    assert segment.report.rows_indexed == 300
    assert "nan" not in segment.report.notes[0] and segment.report.notes[0].startswith("Chose")


def test_too_few_rows_to_choose_from_need_a_named_type(tmp_path):
    with pytest.raises(lance_cuvs.InvalidDataError, match=r"at least 256 .* name an index_type"):
        chosen(tmp_path, ORDINARY[:255])
    assert (
        build_segment(tmp_path, "vector", index_type="IvfRq", backend="cpu").training.num_bits == 5
    )


@pytest.mark.parametrize("option", [{"num_sub_vectors": 4}, {"num_bits": 4}, {"codes": "nearest"}])
def test_an_option_of_pq_still_means_pq(tmp_path, option):
    assert chosen(tmp_path, ORDINARY[:300], max_iters=1, **option).training.index_type == "IVF_PQ"


def test_training_alone_and_a_rebuild_keep_their_types(tmp_path):
    dataset = lance.dataset(write(tmp_path, ORDINARY[:300]))
    training = lance_cuvs.train_ivf(dataset, "vector", max_iters=1, backend="cpu")
    audits.commit(dataset, build_segment(dataset, "vector", training=training, backend="cpu"))
    assert build_segment(dataset, "vector", backend="cpu").training.index_type == "IVF_PQ"


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_interrupted_build_resumes_with_the_type_that_it_chose(tmp_path, overwrite):
    uri, stages = write(tmp_path / "table", ORDINARY), []
    options = {"artifact_uri": tmp_path / "work", "overwrite": overwrite, "backend": "cpu"}
    with pytest.raises(ZeroDivisionError):
        build_segment(uri, "vector", progress=lambda stage, *_: 1 / (stage != "encode"), **options)
    segment = build_segment(
        uri, "vector", progress=lambda stage, *_: stages.append(stage), **options
    )
    assert segment.training.index_type == "IVF_RQ" and "sample" not in stages


def written_by(path, release):
    """A table whose first version names that release, spelt as long as the present one."""
    dataset = lance.dataset(write(path, ORDINARY))
    (manifest,) = Path(path).glob("_versions/*.manifest")
    manifest.write_bytes(manifest.read_bytes().replace(lance.__version__.encode(), release))
    dataset.checkout_latest()
    dataset.update_config({"a later": "version"})
    return lance.dataset(path)


@pytest.mark.filterwarnings("ignore:Chose IVF_FLAT")
@pytest.mark.parametrize(
    ("release", "metric", "index_type"),
    [(b"7.10.0", "l2", "IVF_SQ"), (b"0.38.3", "dot", "IVF_FLAT"), (b"8.10.0", "dot", "IVF_RQ")],
)
def test_no_type_is_chosen_that_a_writer_of_the_table_would_misread(
    tmp_path, release, metric, index_type
):
    segment = build_segment(
        written_by(tmp_path, release), "vector", metric_type=metric, backend="cpu"
    )
    assert segment.training.index_type == index_type
    assert (release.decode() in segment.report.notes[0]) == (index_type != "IVF_RQ")


@pytest.mark.parametrize(
    ("release", "metric", "index_type"), [(b"7.10.0", "l2", "IVF_RQ"), (b"8.10.0", "dot", "IVF_SQ")]
)
def test_asking_for_such_a_type_warns_until_those_versions_are_gone(
    tmp_path, release, metric, index_type
):
    dataset = written_by(tmp_path / "table", release)
    options = {"index_type": index_type, "metric_type": metric, "backend": "cpu"}
    with pytest.warns(QualityWarning, match=f"Lance {release.decode()} has written this table"):
        build_segment(dataset, "vector", artifact_uri=tmp_path / "work", **options)
    with pytest.warns(QualityWarning, match="has written this table"):
        lance_cuvs.IvfPqArtifactOutput.load(tmp_path / "work").write_segment()
    audits.clean_up(dataset)
    with warnings.catch_warnings(action="error"):
        build_segment(dataset.uri, "vector", **options)
