"""Indexes of bits under hamming distance, against Lance's own and a plain count."""

from functools import partial

import lance
import numpy as np
import pyarrow as pa
import pytest
from benchmarks.run import peak_memory

import lance_cuvs
from graphs import assert_sound, indexed, read_graphs
from histories import vector_array
from lance_cuvs import InvalidArgumentError, InvalidModelError
from lance_oracle import read_index
from quality_data import bits, lance_search, normal, plain_neighbours, written

TYPES = ["IVF_FLAT", "IVF_HNSW_FLAT"]
COMMIT = lance.LanceDataset.commit_existing_index_segments


def differing_bits(rows, centroids):
    return np.bitwise_count(rows[:, None] ^ centroids).sum(axis=2)


def centroids_of(model):
    return np.array(model.ivf_centroids().to_pylist(), np.uint8)


def assert_holds_every_row(dataset):
    """Each live row has its own bytes in the index, in one of its nearest partitions."""
    entries, table = read_index(dataset, "v_idx"), dataset.to_table(["v"], with_row_id=True)
    table = table.filter(table["v"].is_valid()).sort_by("_rowid")
    live = np.isin(entries.row_ids, table["_rowid"])
    np.testing.assert_array_equal(entries.row_ids[live], table["_rowid"])
    np.testing.assert_array_equal(entries.codes[live], table["v"].to_pylist())
    distances = differing_bits(entries.codes, centroids_of(lance_cuvs.read_model(dataset)))
    np.testing.assert_array_equal(entries.partition_ids, distances.argmin(axis=1))


@pytest.mark.parametrize("size", [1, 13, 128, 300])
@pytest.mark.parametrize("version", ["2.0", "2.2"])
@pytest.mark.pairwise
def test_the_entries_are_those_that_lance_makes_of_our_centroids(tmp_path, backend, size, version):
    rows = bits(1500, size)
    column = vector_array(rows, (np.arange(1500) % 9 == 0) & (np.arange(1500) > 1000))
    options = {"max_rows_per_file": 1000, "data_storage_version": version}
    ours, theirs = (written(tmp_path / name, column, **options) for name in "ab")
    model = indexed(ours.uri, None, backend, num_partitions=6).training
    assert (model.index_type, model.metric_type) == ("IVF_FLAT", "Hamming")
    theirs.create_index("v", "IVF_FLAT", metric="hamming", ivf_centroids=model.ivf_centroids())
    ours = lance.dataset(ours.uri)
    for name, values in vars(read_index(theirs, "v_idx")).items():
        np.testing.assert_array_equal(getattr(read_index(ours, "v_idx"), name), values)
    assert_holds_every_row(ours)
    assert ours.describe_indices()[0].details["metric_type"] == "HAMMING"


@pytest.mark.parametrize("index_type", TYPES)
def test_lance_finds_the_true_neighbours_in_our_index(tmp_path, backend, index_type):
    dataset, queries = written(tmp_path, bits(2000, 16)), bits(20, 16, seed=1)
    segment = indexed(tmp_path, index_type, backend, num_partitions=3)
    dataset.checkout_latest()
    found = [lance_search(dataset, each, 5, nprobes=3) for each in queries]
    truth = plain_neighbours(dataset, queries, 5, "hamming")[1]
    np.testing.assert_array_equal([each["_distance"] for each in found], truth)
    scores = lance_cuvs.evaluate_index(dataset, nprobes=3, num_queries=30, backend=backend)
    assert scores["recall"].to_pylist() == [1]
    if segment.training.m:
        assert_sound(tmp_path, segment)


def test_recall_is_at_least_that_of_lances_partitions(tmp_path, backend):
    rows, queries = np.split(
        np.packbits(normal(4500, 12) @ normal(12, 128, seed=1) > 0, axis=1), [4000]
    )
    dataset = written(tmp_path, rows)
    truth = differing_bits(queries, rows).argsort(axis=1, kind="stable")[:, :10]

    def recall(model):
        centroids = centroids_of(model)
        homes = differing_bits(rows, centroids).argmin(axis=1)
        probed = differing_bits(queries, centroids).argsort(axis=1)[:, :3]
        return (homes[truth, None] == probed[:, None]).any(axis=2).mean()

    ours = lance_cuvs.train_ivf(dataset, num_partitions=24, backend=backend)
    dataset.create_index("v", "IVF_FLAT", metric="hamming", num_partitions=24)
    # Lance's training has no seed, and varies by 0.01.
    assert recall(ours) > recall(lance_cuvs.read_model(dataset)) - 0.03 > 0.5


def test_most_rows_of_a_large_cluster_have_an_edge_out_of_it(tmp_path, backend):
    # A row's nearest are all in its cluster, whose rows differ in about 46 bits. Others, in 128.
    written(tmp_path, rows := bits(3000, 32, clusters=30))
    segment = indexed(tmp_path, "IVF_HNSW_FLAT", backend)
    ((_, levels),) = read_graphs(tmp_path, segment.uuid)
    longest = [differing_bits(rows[[row]], rows[each]).max() for row, each in levels[0].items()]
    assert np.mean(np.greater(longest, 85)) > 0.5


@pytest.mark.alone_on_the_gpu
def test_the_plan_of_a_graph_counts_the_second_copy_of_its_points(tmp_path, gpu_backend):
    written(tmp_path, np.random.default_rng(0).integers(256, size=(250_000, 128), dtype=np.uint8))
    build, figures = partial(indexed, tmp_path, "IVF_HNSW_FLAT", gpu_backend), {}
    assert "did not fit memory_limit" in " ".join(build(memory_limit="1GiB").report.notes)
    with peak_memory(figures, on_gpu=True):
        assert "memory_limit" not in " ".join(build(memory_limit="1350MiB").report.notes)
    assert 1 < figures["gpu_gib"] <= 1350 / 1024


@pytest.mark.parametrize("index_type", TYPES)
@pytest.mark.parametrize("builder", ["lance", "ours"])
def test_upkeep_follows_the_table(tmp_path, backend, index_type, builder):
    dataset = written(tmp_path, bits(900), max_rows_per_file=500)
    maintain = partial(lance_cuvs.maintain_index, dataset, commit=COMMIT, backend=backend)
    if builder == "lance":
        dataset.create_index("v", index_type, metric="hamming", num_partitions=2)
    else:
        maintain(index_type=index_type, num_partitions=2)
    dataset.insert(pa.table({"v": vector_array(bits(300, seed=1)), "id": range(900, 1200)}))
    dataset.delete("id % 7 = 0")
    dataset.update({"id": "id"}, "id < 100")
    assert maintain(max_segments=1, min_recall=0.95, nprobes=2, num_queries=20).action == "update"
    assert_holds_every_row(dataset)
    described = lance_cuvs.describe_index(dataset)
    assert (described.index_type, described.metric_type) == (index_type, "Hamming")
    assert described.advice == "none" and described.drift < 0.2

    dataset.insert(pa.table({"v": vector_array(~bits(900, seed=2)), "id": range(1200, 2100)}))
    assert maintain(rebuild_if_needed=True).action == "rebuild"
    dataset.insert(dataset.head(50))
    dataset.optimize.compact_files()
    dataset.optimize.optimize_indices()
    query = ~bits(1, seed=2)[0]
    found = lance_search(lance.dataset(tmp_path), query, 3, nprobes=99)
    assert (
        found["_distance"].to_pylist()
        == plain_neighbours(dataset, [query], 3, "hamming")[1][0].tolist()
    )


@pytest.mark.parametrize(("version", "size"), [("2.0", 8), ("2.2", 8), ("2.2", 256)])
def test_a_row_with_a_null_byte_is_left_out(tmp_path, version, size):
    rows = bits(200, size)
    column = vector_array(rows, None, np.arange(rows.size) == 5 * size + 1)
    dataset = written(tmp_path, column, data_storage_version=version)
    segment = indexed(tmp_path, None)
    assert segment.report.left_out_reasons == {"null": 1}
    assert (
        5
        not in lance_cuvs.nearest_exact(dataset, "v", rows[5], backend="cpu")["_rowid"].to_pylist()
    )


def test_a_model_and_an_artifact_hold_bits(tmp_path, backend):
    rows = bits(700, 5)
    dataset = written(tmp_path / "rows", rows)
    model = lance_cuvs.train_ivf(
        dataset, num_partitions=4, model_uri=tmp_path / "model", backend=backend
    )
    loaded = lance_cuvs.IvfTrainingOutput.load(tmp_path / "model")
    assert loaded.ivf_centroids() == model.ivf_centroids() and loaded.metric_type == "Hamming"
    encoded = lance_cuvs.encode_vectors(
        vector_array(rows, np.arange(700) == 0), training=loaded, backend=backend
    )
    assert encoded["valid"].to_pylist() == [False] + [True] * 699
    assert encoded["code"].to_pylist()[1:] == rows[1:].tolist()
    homes = differing_bits(rows, centroids_of(model)).argmin(axis=1)
    assert encoded["partition_id"].to_pylist()[1:] == homes[1:].tolist()

    artifact = lance_cuvs.build_ivf_pq_artifact(
        dataset, "v", training=loaded, artifact_uri=tmp_path / "artifact", backend=backend
    )
    artifact.verify()
    assert artifact.evaluate(nprobes=4, num_queries=20, backend=backend)["recall"].to_pylist() == [
        1
    ]
    COMMIT(dataset, **artifact.write_segment().commit_options(dataset))
    assert_holds_every_row(dataset)


def test_tune_tries_both_types(tmp_path):
    rows = lance_cuvs.tune(
        written(tmp_path, bits(600)), target_recall=0.5, queries=bits(20, seed=1), backend="cpu"
    )
    assert sorted(rows["index_type"].to_pylist()) == TYPES


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric_type": "l2"}, "only by hamming distance, not L2"),
        ({"index_type": "IVF_PQ"}, "no IVF_PQ; use IVF_FLAT or IVF_HNSW_FLAT"),
        ({"index_type": "IVF_HNSW_SQ"}, "no IVF_HNSW_SQ"),
        ({"num_bits": 8}, "num_bits=8 does not apply to IVF_FLAT"),
    ],
)
def test_what_lance_lacks_for_bits_is_refused_by_name(tmp_path, options, message):
    for call in (lance_cuvs.build_segment, lance_cuvs.train_ivf):
        with pytest.raises(InvalidArgumentError, match=message):
            call(written(tmp_path / call.__name__, bits(300)), **options)


def test_bits_and_floats_take_only_their_own_models(tmp_path):
    tables = [written(tmp_path / "bits", bits(300)), written(tmp_path / "floats", normal(300, 8))]
    models = [lance_cuvs.train_ivf(each, index_type="IVF_FLAT", backend="cpu") for each in tables]
    for table, model in zip(tables, models[::-1], strict=True):
        with pytest.raises((InvalidArgumentError, InvalidModelError), match="hamming"):
            lance_cuvs.build_segment(table, training=model)
    with pytest.raises(InvalidArgumentError, match="must hold uint8"):
        lance_cuvs.encode_vectors(normal(3, 8), training=models[0])


def test_floats_are_chosen_before_bytes(tmp_path):
    table = pa.table({"hash": vector_array(bits(300)), "v": vector_array(normal(300))})
    model = lance_cuvs.train_ivf(lance.write_dataset(table, tmp_path), backend="cpu", max_iters=1)
    assert model.metric_type == "L2"
