"""Exact search and recall of multivectors, against Lance's own flat search."""

import lance
import numpy as np
import pyarrow as pa
import pytest

import lance_cuvs
from histories import vector_array
from lance_cuvs import InvalidArgumentError, InvalidColumnError, RecallError, nearest_exact
from lance_cuvs.build.resources import Resources
from lance_cuvs.evaluation.recall import GroundTruth, QueryRequest
from lance_cuvs.lance_io.source import Source
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.ranking import Entries
from lance_cuvs.runtime.progress import silent
from quality_data import lance_search, normal, written

pytestmark = pytest.mark.usefixtures("small_batches")

COUNTS = np.r_[np.arange(300) % 7, 600]  # the last row is longer than two batches
QUERIES = [normal(count, seed=count) for count in (1, 2, 5, 9)]
COMMIT = lance.LanceDataset.commit_existing_index_segments


def table_of(path, vectors=None, counts=COUNTS):
    vectors = normal(counts.sum()) if vectors is None else vectors
    offsets = pa.array(np.r_[0, np.cumsum(counts)], pa.int32())
    column = pa.ListArray.from_arrays(offsets, vector_array(vectors))
    return written(path, column, max_rows_per_file=120)


def flat(dataset, query, k):
    return lance_search(dataset, query, k, metric="cosine", use_index=False)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_neighbours_and_distances_are_lances(tmp_path, backend, dtype):
    vectors = normal(COUNTS.sum(), dtype=dtype)
    vectors[[4, 700]] = np.nan
    dataset = table_of(tmp_path, vectors)
    dataset.delete("id % 9 = 4")
    queries = [each.astype(dtype) for each in QUERIES]
    found = nearest_exact(dataset, "v", queries, k=6, backend=backend)
    expected = pa.concat_tables(flat(dataset, each, 6) for each in queries)
    assert found["_rowid"] == expected["_rowid"]
    np.testing.assert_allclose(found["_distance"], expected["_distance"], atol=1e-5)


def test_copies_tie_and_queries_may_be_arrow_or_one_array(tmp_path):
    dataset = table_of(tmp_path, np.tile(normal(30), (40, 1)), np.full(400, 3))
    queries = normal(8, seed=1).reshape(2, 4, 16)
    found = nearest_exact(dataset, "v", queries, k=40, columns="id", backend="cpu")
    assert (np.diff(found["id"].to_numpy().reshape(2, 40)) == 10).all()
    in_arrow = pa.array(queries.tolist(), pa.list_(pa.list_(pa.float32(), 16)))
    assert nearest_exact(dataset, "v", in_arrow, k=40, columns="id", backend="cpu") == found


@pytest.mark.parametrize(
    ("index_type", "setting"),
    [
        ("IVF_FLAT", {"nprobes": 1}),
        ("IVF_RQ", {"nprobes": 2, "refine_factor": 2}),
        ("IVF_HNSW_SQ", {"nprobes": 1, "ef": 50}),
    ],
)
def test_recall_is_that_of_lances_searches(tmp_path, backend, index_type, setting):
    dataset = table_of(tmp_path)
    lance_cuvs.maintain_index(
        dataset, commit=COMMIT, index_type=index_type, num_partitions=6, backend=backend
    )
    hits = [
        np.isin(
            lance_search(dataset, each, 5, **setting)["_rowid"], flat(dataset, each, 5)["_rowid"]
        )
        for each in QUERIES
    ]
    table = lance_cuvs.evaluate_index(dataset, QUERIES, 5, **setting, backend=backend)
    assert table["recall"].to_pylist() == [np.sum(hits) / 20]
    drawn = lance_cuvs.evaluate_index(
        dataset, k=2, num_queries=8, target_recall=0.8, backend=backend
    )
    assert max(drawn["recall"].to_pylist()) >= 0.8


def test_a_drawn_row_and_its_copies_are_not_its_own_neighbours(tmp_path):
    dataset = table_of(tmp_path, np.tile(normal(600), (2, 1)), np.full(300, 4))
    dataset.create_index("v", "IVF_FLAT", metric="cosine", num_partitions=16)
    table = lance_cuvs.evaluate_index(dataset, k=2, nprobes=[1, 16], num_queries=30, backend="cpu")
    one, every = table["recall"].to_pylist()
    assert one < 0.8 and every == 1


def test_rows_that_tie_past_the_list_count_for_each_other(tmp_path):
    dataset = table_of(tmp_path, np.tile(normal(6), (100, 1)), np.full(200, 3))
    truth = GroundTruth(
        QueryRequest(QUERIES, 2).trial(Source.open(dataset, "v"), Metric.COSINE),
        Resources.parse("cpu"),
        silent,
    )
    nearest = nearest_exact(dataset, "v", QUERIES, k=200, backend="cpu")["_rowid"].to_numpy()
    for places, recall in [(slice(98, 100), 1), (slice(99, 101), 0.5)]:
        found = nearest.reshape(4, 200)[:, places].ravel()
        assert truth.recall(Entries(np.repeat(range(4), 2), np.zeros(8), found), 2).value == recall


def test_the_gate_holds_back_an_index_of_multivectors(tmp_path):
    dataset = table_of(tmp_path)
    options = {"index_type": "IVF_FLAT", "num_partitions": 24, "min_recall": 0.95, "backend": "cpu"}
    with pytest.raises(RecallError, match="search_effort=0"):
        lance_cuvs.maintain_index(
            dataset, commit=COMMIT, search_effort=0, num_queries=20, **options
        )
    assert lance_cuvs.maintain_index(dataset, commit=COMMIT, queries=QUERIES, **options).recall == 1


def test_what_is_ambiguous_or_not_done_for_multivectors_is_refused(tmp_path):
    dataset = table_of(tmp_path).create_index(
        "v", "IVF_HNSW_FLAT", metric="cosine", num_partitions=1
    )
    with pytest.raises(InvalidArgumentError, match=r"each query must be a matrix \(vectors, 16\)"):
        lance_cuvs.evaluate_index(dataset, normal(20))
    with pytest.raises(InvalidArgumentError, match="Query 1 is a zero vector"):
        nearest_exact(dataset, "v", [QUERIES[2], 0 * QUERIES[1]])
    with pytest.raises(InvalidArgumentError, match="Query 1 is null"):
        nearest_exact(dataset, "v", pa.array([QUERIES[0].tolist(), None]))
    with pytest.raises(InvalidArgumentError, match="only by cosine"):
        nearest_exact(dataset, "v", QUERIES, metric_type="dot")
    with pytest.raises(InvalidArgumentError, match="k times 10 for multivectors"):
        lance_cuvs.evaluate_index(dataset, ef=99)
    with pytest.raises(InvalidColumnError, match="which tune does not take"):
        lance_cuvs.tune(dataset, target_recall=0.9)
