"""`evaluate_index`, against recall worked out here from Lance's searches and float64."""

import warnings

import lance
import numpy as np
import pyarrow as pa
import pytest

import audits
import lance_cuvs
from histories import vector_array
from lance_cuvs import InvalidArgumentError, InvalidDataError, evaluate_index
from samples import METRICS, blobs, digest_of, write

VECTORS, QUERIES = np.split(blobs(1212, 16, count=100), [1200])


def create(path, vectors=VECTORS, stable=False):
    table = pa.table({"id": np.arange(len(vectors)), "v": vector_array(vectors)})
    return lance.write_dataset(table, path, max_rows_per_file=500, enable_stable_row_ids=stable)


def recall_by_hand(dataset, metric, passing, filter, **setting):
    rows, hits = VECTORS.astype(np.float64), 0
    for query in QUERIES:
        costs = {
            "l2": np.square(rows - query).sum(axis=1),
            "cosine": -(rows @ query) / np.linalg.norm(rows, axis=1),
            "dot": -(rows @ query),
        }[metric]
        truth = passing[np.argsort(costs[passing])[:5]]
        nearest = {"column": "v", "q": query, "k": 5, "metric": metric}
        nearest |= {name: value for name, value in setting.items() if value is not None}
        found = dataset.to_table(
            ["id", "_distance"], nearest=nearest, filter=filter, prefilter=True
        )
        hits += np.isin(truth, found["id"]).sum()
    return hits / (5 * len(QUERIES))


@pytest.mark.parametrize("filter", [None, "id % 4 = 1"])
@pytest.mark.parametrize("metric", METRICS)
def test_recall_is_that_of_lances_searches(tmp_path, metric, filter, backend):
    dataset = create(tmp_path, VECTORS[:1000], stable=bool(filter))
    dataset.create_index("v", "IVF_RQ", metric=metric, num_partitions=8, num_bits=1)
    dataset.insert(pa.table({"id": np.arange(1000, 1200), "v": vector_array(VECTORS[1000:])}))
    dataset.delete("id % 10 = 3")
    passing = dataset.to_table(["id"], filter=filter)["id"].to_numpy()
    before = digest_of(tmp_path)

    search = {"nprobes": [99, 1], "refine_factor": [None, 20], "filter": filter}
    table = evaluate_index(dataset, QUERIES, 5, **search, backend=backend)
    assert table.column_names[:5] == ["nprobes", "refine_factor", "recall", "milliseconds", "ef"]
    assert table["nprobes"].to_pylist() == [1, 1, 8, 8] and digest_of(tmp_path) == before
    for row in table.to_pylist():
        recall, milliseconds = row.pop("recall"), row.pop("milliseconds")
        assert recall == pytest.approx(recall_by_hand(dataset, metric, passing, filter, **row))
        assert milliseconds > 0


def recall(dataset, **options):
    return evaluate_index(dataset, **{"num_queries": 40, "backend": "cpu", **options})["recall"][
        0
    ].as_py()


def test_a_drawn_query_is_not_its_own_neighbour(tmp_path):
    dataset = create(tmp_path).create_index("v", "IVF_FLAT", num_partitions=200)
    assert recall(dataset, k=1, nprobes=1) < recall(dataset, k=1, nprobes=200) == 1


@pytest.mark.parametrize("metric", METRICS)
def test_any_duplicate_counts(tmp_path, metric):
    dataset = create(tmp_path, np.tile(VECTORS[:40], (30, 1)))
    dataset.create_index("v", "IVF_FLAT", metric=metric, num_partitions=4)
    dataset.update({"id": "id + 1"}, "id < 600")
    dataset.optimize.optimize_indices()  # may split partitions, by Lance's unseeded k-means
    assert recall(dataset, nprobes=max(audits.partitions(dataset))) == 1


def test_the_named_index_is_searched_whatever_its_type(tmp_path):
    dataset = create(tmp_path, VECTORS[:1000])
    dataset.create_index("v", "IVF_RQ", "coarse", num_partitions=2, num_bits=1)
    dataset.create_index("v", "IVF_HNSW_FLAT", "fine", num_partitions=2)
    dataset.insert(pa.table({"id": np.arange(1000, 1200), "v": vector_array(VECTORS[1000:])}))
    assert (
        recall(dataset, name="coarse", nprobes=2)
        < 0.8
        < 0.9
        < recall(dataset, name="fine", nprobes=2)
    )


def test_a_lancedb_table_with_an_awkward_column_is_evaluated(tmp_path):
    lancedb = pytest.importorskip("lancedb")
    vectors = vector_array(np.tile(VECTORS[:20], (20, 1)))
    rows = pa.table({"my meta": pa.StructArray.from_arrays([vectors], ["Select"])})
    table = lancedb.connect(tmp_path).create_table("t", rows)
    options = {"index_type": "IVF_FLAT", "backend": "cpu"}
    audits.commit(table.to_lance(), lance_cuvs.build_segment(table, "my meta.Select", **options))
    table.checkout_latest()
    assert recall(table) == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nprobes": []}, InvalidArgumentError, "nprobes is empty"),
        ({"refine_factor": 0}, InvalidArgumentError, "refine_factor=0"),
        ({"k": "ten"}, InvalidArgumentError, "k='ten'"),
        ({"queries": np.ones(3)}, InvalidArgumentError, "dimension 8"),
        ({"filter": "absent = 1"}, InvalidArgumentError, "does not take filter="),
        ({"filter": "id < 0"}, InvalidDataError, "pass the filter"),
    ],
)
def test_bad_input(tmp_path, options, error, message):
    dataset = audits.lance_index(audits.create(tmp_path))
    with pytest.raises(error, match=message):
        recall(dataset, **options)


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
def test_rows_that_float32_cannot_rank_are_ties(tmp_path, metric):
    vectors = np.r_[blobs(1500, 32), blobs(50, 32, seed=1).repeat(30, axis=0)]
    vectors[1500:] += np.random.default_rng(0).normal(0, 1e-6, (1500, 32))
    dataset = lance.dataset(write(tmp_path, vectors))
    options = {"index_type": "IVF_FLAT", "metric_type": metric, "backend": "cpu"}
    audits.commit(dataset, lance_cuvs.build_segment(dataset, "vector", **options))
    measured = lance_cuvs.evaluate_index(dataset, nprobes=1, num_queries=100, backend="cpu")
    assert measured["recall"][0].as_py() > 0.99


@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
def test_near_copies_leave_every_measure_at_the_recall_of_fresh_queries(tmp_path, metric):
    rng = np.random.default_rng(0)
    distinct, fresh = np.split(rng.standard_normal((2700, 16), np.float32), [700])
    noise = 1e-3 * rng.standard_normal((4200, 16), np.float32)
    dataset = create(tmp_path / "table", distinct.repeat(6, 0) + noise)
    model = {"metric_type": metric, "num_sub_vectors": 2, "num_partitions": 4, "max_iters": 5}
    with warnings.catch_warnings(action="ignore"):
        artifact = lance_cuvs.build_ivf_pq_artifact(
            dataset, artifact_uri=tmp_path / "work", backend="cpu", **model
        )
    audits.commit(dataset, artifact.write_segment())

    def predicted(**options):
        return artifact.evaluate(backend="cpu", nprobes=2, **options)["recall"][0].as_py()

    for factor in (None, 3):
        drawn = predicted(refine_factor=factor, num_queries=2000)
        assert drawn == pytest.approx(predicted(queries=fresh, refine_factor=factor), abs=0.05)
        few = {"refine_factor": factor, "num_queries": 150}
        assert recall(dataset, nprobes=2, **few) == pytest.approx(predicted(**few), abs=0.02)


def test_a_target_finds_the_settings_that_reach_it(tmp_path):
    dataset = create(tmp_path).create_index("v", "IVF_RQ", num_partitions=16, num_bits=1)
    tried = evaluate_index(dataset, QUERIES, 5, target_recall=0.95, backend="cpu").to_pylist()
    assert tried[0]["nprobes"] == 1 and max(row["recall"] for row in tried) >= 0.95
    for row in tried:
        setting = {name: row[name] for name in ("refine_factor", "search_effort", "approx_mode")}
        setting["minimum_nprobes"] = row["nprobes"]
        by_hand = recall_by_hand(dataset, "l2", np.arange(len(VECTORS)), None, **setting)
        assert row["recall"] == pytest.approx(by_hand)
    with pytest.raises(InvalidArgumentError, match="leave out nprobes"):
        evaluate_index(dataset, target_recall=0.9, nprobes=4)


def test_lances_further_settings_are_measured(tmp_path):
    dataset = create(tmp_path)
    # Ours has a seed. With Lance's own, some settings tie in recall now and then.
    segment = lance_cuvs.build_segment(
        dataset, index_type="IVF_RQ", num_partitions=8, num_bits=5, backend="cpu"
    )
    dataset.commit_existing_index_segments(**segment.commit_options(dataset))
    settings = {
        "search_effort": [None, 0, 1], "quantized_refine_factor": [None, 4],
        "approx_mode": [None, "FAST"],
    }  # fmt: skip
    rows = evaluate_index(dataset, QUERIES, 5, nprobes=8, **settings, backend="cpu").to_pylist()
    assert len(rows) == 12 and len({row["recall"] for row in rows}) > 3
    for row in rows:
        recall, _ = row.pop("recall"), row.pop("milliseconds")
        assert (row["nprobes"] is None) == (row["search_effort"] is not None)
        assert recall == pytest.approx(recall_by_hand(dataset, "l2", np.arange(1200), None, **row))
    alone = evaluate_index(dataset, QUERIES, search_effort=0.25, backend="cpu")
    assert alone["nprobes"].to_pylist() == [None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search_effort": 2}, "from 0 to 1"),
        ({"search_effort": 0.1, "nprobes": 3}, "search_effort overrides nprobes"),
        ({"approx_mode": "quick"}, "fast, normal, accurate"),
        ({"quantized_refine_factor": 2}, "applies only to IVF_RQ"),
        ({"approx_mode": "fast", "target_recall": 0.9}, "leave out approx_mode"),
    ],
)
def test_settings_that_lance_would_not_heed_are_refused(tmp_path, options, message):
    dataset = create(tmp_path).create_index("v", "IVF_FLAT", num_partitions=1)
    with pytest.raises(InvalidArgumentError, match=message):
        evaluate_index(dataset, **options)
