import shutil
from collections import Counter

import numpy as np
import pytest

from audits import commit
from lance_cuvs import InvalidArgumentError, InvalidColumnError, InvalidDataError, MemoryLimitError
from quality_data import (
    METRICS,
    built,
    lance_search,
    multivectors,
    normal,
    plain_neighbours,
    report_of,
    written,
)
from samples import CODES

pytestmark = pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
NPROBES = (1, 3, 8)


@pytest.fixture(autouse=True)
def several_shards(monkeypatch):
    monkeypatch.setenv("LANCE_CUVS_SHARD_ROWS", "1000")


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluate")
    return built(written(root / "source", normal(600)), root / "artifact")


def measured(dataset, queries, truth, own_ids=None, **settings):
    """What Lance's index finds of `truth`, for each of `NPROBES`."""

    def share(nprobes):
        k, shares = truth.shape[1], []
        table = lance_search(dataset, queries, k + bool(own_ids), nprobes=nprobes, **settings)
        table = table.sort_by("_distance")
        for at, wanted in enumerate(truth):
            found = table["_rowid"].to_numpy()[table["query_index"].to_numpy() == at]
            found = found[found != own_ids[at]] if own_ids else found
            shares.append(np.isin(wanted, found[:k]).mean())
        return np.mean(shares)

    return [share(nprobes) for nprobes in NPROBES]


def assert_predicts_lance(tmp_path, rows, metric, num_bits, refine_factors, index_type="IVF_PQ"):
    dataset = written(tmp_path / "source", rows)
    artifact = built(dataset, tmp_path / "artifact", metric, num_bits, index_type=index_type)
    queries = normal(25, seed=1, dtype=rows.dtype)
    truth = plain_neighbours(dataset, queries, 10, metric)[0]
    commit(dataset, artifact.write_segment())
    for factor in refine_factors:
        table = artifact.evaluate(queries, nprobes=NPROBES, refine_factor=factor, backend="cpu")
        actual = measured(dataset, queries, truth, refine_factor=factor)
        np.testing.assert_allclose(table["recall"], actual, atol=0.02)
        assert 0 < actual[0] < 0.9


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("index_type", "num_bits"), [*CODES, ("IVF_RQ", 1)])
def test_recall_is_what_lance_measures(tmp_path, metric, index_type, num_bits):
    rows = normal(3000) * np.linspace(0.5, 2, 3000, dtype=np.float32)[:, None]
    assert_predicts_lance(tmp_path, rows, metric, num_bits, [None, 4], index_type)


@pytest.mark.parametrize(("dtype", "metric"), [("float16", "cosine"), ("float64", "dot")])
def test_recall_is_what_lance_measures_for_other_floats(tmp_path, dtype, metric):
    assert_predicts_lance(tmp_path, normal(2000, dtype=dtype), metric, 8, [None])


@pytest.mark.parametrize("copies", [4, 30])
def test_recall_is_what_lance_measures_when_any_copy_of_a_row_counts(tmp_path, copies):
    dataset = written(tmp_path / "source", np.tile(normal(300), (copies, 1)))
    artifact, queries = built(dataset, tmp_path / "artifact", num_bits=4), normal(25, seed=1)
    truth = plain_neighbours(dataset, queries, 10, "l2")[0]
    dataset.create_index(**artifact.index_options())
    found = [lance_search(dataset, each, 10, nprobes=3)["_rowid"].to_numpy() for each in queries]
    hits = [Counter(a % 300) & Counter(b % 300) for a, b in zip(truth, found, strict=True)]
    (recall,) = artifact.evaluate(queries, nprobes=3, backend="cpu")["recall"].to_pylist()
    assert recall == pytest.approx(sum(each.total() for each in hits) / truth.size, abs=0.02)


def test_streaming_the_shards_in_smaller_groups_changes_nothing(tmp_path, monkeypatch):
    artifact = built(written(tmp_path / "source", normal(2500)), tmp_path / "artifact")
    at_once = artifact.evaluate(num_queries=30, backend="cpu")
    monkeypatch.setattr("lance_cuvs.search.index_search._GROUP_BYTES", 15_000)
    assert artifact.evaluate(num_queries=30, backend="cpu").equals(at_once)


def test_a_drawn_row_is_valid_and_not_its_own_neighbour(tmp_path):
    rows = normal(600)
    rows[60:] = np.nan
    dataset = written(tmp_path / "source", rows)
    artifact = built(dataset, tmp_path / "artifact", num_bits=4)
    truth = plain_neighbours(dataset, rows[:60], 3, "l2")[0][:, 1:]
    dataset.create_index(**artifact.index_options())
    table = artifact.evaluate(k=2, nprobes=NPROBES, num_queries=60, backend="cpu")
    actual = measured(dataset, rows[:60], truth, own_ids=range(60))
    np.testing.assert_allclose(table["recall"], actual, atol=0.02)


def test_a_segment_is_scored_against_its_own_fragments(tmp_path):
    dataset = written(tmp_path / "source", normal(900), max_rows_per_file=300)
    segment = built(dataset, tmp_path / "artifact", fragment_ids=[1])
    table = segment.evaluate(nprobes=8, refine_factor=30, num_queries=20, backend="cpu")
    assert table.to_pylist() == [{"nprobes": 8, "recall": 1, "scanned": 1}]
    assert report_of(table).rows_indexed == 300


def test_scanned_is_the_share_of_rows_in_the_probed_partitions(artifact):
    queries, centroids = normal(30, seed=1), artifact.training.to_model().centroids
    order = np.square(queries[:, None] - centroids).sum(axis=2).argsort(axis=1)
    shares = np.array(artifact.report.partition_sizes)[order].cumsum(axis=1).mean(axis=0) / 600
    table = artifact.evaluate(queries, backend="cpu")
    assert table["nprobes"].to_pylist() == [1, 2, 4, 8]
    np.testing.assert_allclose(table["scanned"], shares[[0, 1, 3, 7]])


def test_a_setting_scores_the_same_alone_and_among_others(artifact):
    queries = normal(1100, seed=1)
    together = artifact.evaluate(queries, k=2, nprobes=[99, 2, 1, 2], backend="cpu").to_pylist()
    assert [row["nprobes"] for row in together] == [1, 2, 8]
    for row in together:
        alone = artifact.evaluate(queries, k=2, nprobes=row["nprobes"], backend="cpu")
        assert alone.to_pylist() == [row]


def test_only_the_seed_changes_the_drawn_queries(artifact, backend):
    first = artifact.evaluate(num_queries=40, backend="cpu").to_pylist()
    again = artifact.evaluate(num_queries=40, backend=backend)
    assert (again.to_pylist(), report_of(again).backend) == (first, backend)
    assert artifact.evaluate(num_queries=40, seed=1, backend="cpu").to_pylist() != first


def test_the_pinned_version_is_scored_wherever_it_is(tmp_path):
    dataset = written(tmp_path / "source", normal(400))
    artifact, calls = built(dataset, tmp_path / "artifact"), []
    before = artifact.evaluate(
        num_queries=20, backend="cpu", progress=lambda *call: calls.append(call)
    )
    assert (calls[0], calls[-1]) == (("search", 400, 400), ("evaluate", 400, 400))
    dataset.delete("id < 200")
    moved = shutil.move(dataset.uri, tmp_path / "moved")
    assert artifact.evaluate(num_queries=20, backend="cpu", dataset_uri=moved).equals(before)


@pytest.mark.parametrize(
    "arguments",
    [
        {"k": 0},
        {"nprobes": ()},
        {"nprobes": [4, 0]},
        {"nprobes": "1,2"},
        {"refine_factor": 1.5},
        {"num_queries": 0},
        {"queries": [1, 2]},
    ],
)
def test_bad_arguments_are_refused_by_name(artifact, arguments):
    with pytest.raises(InvalidArgumentError, match=next(iter(arguments))):
        artifact.evaluate(backend="cpu", **arguments)


def test_rankings_too_large_for_memory_are_refused(artifact):
    with pytest.raises(MemoryLimitError, match="fewer queries"):
        artifact.evaluate(np.ones((20_000, 16)), k=600, backend="cpu")


def test_multivectors_are_refused(tmp_path):
    artifact = built(written(tmp_path / "source", multivectors(300)), tmp_path / "a", "cosine")
    with pytest.raises(InvalidColumnError, match="several vectors a row"):
        artifact.evaluate(backend="cpu")


@pytest.mark.parametrize("valid", [0, 1])
def test_a_segment_without_neighbours_has_no_recall(tmp_path, valid):
    rows = normal(310)
    rows[300 + valid :] = np.nan
    dataset = written(tmp_path / "source", rows, max_rows_per_file=300)
    with pytest.raises(InvalidDataError, match="valid rows"):
        built(dataset, tmp_path / "artifact", fragment_ids=[1]).evaluate(backend="cpu")
