"""Graph indexes as Lance and LanceDB search them."""

import pickle
import warnings

import lance
import numpy as np
import pyarrow as pa
import pytest
from benchmarks import distributions
from benchmarks.recall import true_neighbours

import lance_cuvs
from graphs import GRAPH_TYPES, assert_sound, found, indexed, overlap, read_graphs
from lance_cuvs import InvalidArgumentError, IvfTrainingOutput, MemoryLimitError
from lance_cuvs.graph.construction import Construction
from lance_cuvs.graph.levels import GraphParams
from lance_cuvs.model import ModelShape
from lance_cuvs.model.quantizers.sq import ScalarQuantizer
from lance_cuvs.model.spec import default_partitions
from lance_cuvs.numerics.metric import Metric
from samples import METRICS, blobs, write

pytestmark = pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")


def index_file(uri, segment):
    with open(f"{uri}/_indices/{segment.uuid}/index.idx", "rb") as file:
        return file.read()


@pytest.mark.pairwise
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("graph_type", GRAPH_TYPES)
def test_a_search_finds_what_a_scan_of_the_same_codes_does(
    tmp_path, backend, graph_type, metric, dtype
):
    queries, rows = np.split(blobs(1530, 32, dtype) + 0.3, [30])
    uri, options = (
        write(tmp_path, rows),
        {"metric_type": metric, "num_partitions": 2, "max_iters": 5},
    )
    segment = indexed(uri, graph_type, backend, **options)
    assert_sound(uri, segment)
    dataset = lance.dataset(uri)
    assert dataset.describe_indices()[0].index_type == graph_type == segment.training.index_type
    assert segment.report.backend == backend and segment.report.seconds["link"] > 0
    by_graph, true = found(dataset, queries, ef=60), true_neighbours(queries, rows, metric)

    indexed(uri, graph_type.replace("_HNSW", ""), backend, **options)
    by_scan = overlap(found(lance.dataset(uri), queries), true)
    assert overlap(by_graph, true) > by_scan - (0.1 if "PQ" in graph_type else 0.03)


def tight_clusters(rng, rows):
    return distributions.clusters(rng, rows, count=6, dimension=16, spread=0.01)


def all_equal(rng, rows):
    return np.ones((rows, 8))


def with_zeros(rng, rows):
    return distributions.blobs(rng, rows) * (rng.random((rows, 1)) < 0.7)


HARD = [
    tight_clusters, all_equal, with_zeros, distributions.half_copies, distributions.near_copies,
    distributions.unequal_lengths, distributions.outliers, distributions.flat,
]  # fmt: skip


@pytest.mark.parametrize("metric", ["l2", "dot"])
@pytest.mark.parametrize("draw", HARD)
def test_every_row_is_reached_by_lance(tmp_path, backend, draw, metric):
    """With this `ef_construction`, the CPU searches for neighbours in cells."""
    rows = draw(np.random.default_rng(0), 2500).astype(np.float32)
    uri = write(tmp_path, rows)
    assert_sound(
        uri, indexed(uri, "IVF_HNSW_FLAT", backend, metric_type=metric, m=8, ef_construction=8)
    )
    for row_ids in found(lance.dataset(uri), rows[:2], k=2500, ef=2500):
        assert sorted(row_ids) == list(range(2500))


def far_groups(rng, count):
    return blobs(count, 16) + np.float32(1e4) * rng.integers(2, size=(count, 1))


def half_sentinels(rng, count):
    return np.where(np.arange(count)[:, None] > 0.45 * count, -1e9, blobs(count, 16))


def unscaled_feature(rng, count):
    return np.column_stack([blobs(count, 15), rng.choice([1e3, 2e4, 5e4, 1e5], count)])


def cities(rng, count):
    return rng.uniform(-90, 90, (8, 2))[rng.integers(8, size=count)] + rng.normal(
        0, 0.02, (count, 2)
    )


@pytest.mark.parametrize("scanned", [1024, 8192])
@pytest.mark.parametrize("draw", [far_groups, half_sentinels, unscaled_feature, cities])
def test_rows_that_products_would_blur_are_linked_by_differences(
    tmp_path, backend, monkeypatch, draw, scanned
):
    monkeypatch.setattr(Construction, "_scanned_rows", lambda _, rows: scanned)
    queries, rows = np.split(draw(np.random.default_rng(0), 3060).astype(np.float32), [60])
    uri = write(tmp_path, rows)
    segment = indexed(uri, "IVF_HNSW_FLAT", backend)
    assert any("from differences" in note for note in segment.report.notes)
    true = [np.square(rows - each.astype(float)).sum(axis=1).argsort()[:10] for each in queries]
    assert overlap(found(lance.dataset(uri), queries, ef=20), np.array(true)) > 0.95


@pytest.mark.parametrize("draw", ["blobs", "half_copies", "offset", "outliers", "unequal_lengths"])
def test_other_rows_are_linked_by_products(tmp_path, draw):
    uri = write(tmp_path, getattr(distributions, draw)(np.random.default_rng(0), 2000))
    assert not any("differences" in note for note in indexed(uri, "IVF_HNSW_FLAT").report.notes)


def test_a_small_index_is_no_larger_than_lances(tmp_path):
    uri, sizes = write(tmp_path, blobs(2000, 32)), []
    lance.dataset(uri).create_index("vector", "IVF_HNSW_SQ", num_partitions=1)
    for _ in range(2):
        sizes.append(sum(each.stat().st_size for each in tmp_path.glob("**/_indices/*/*")))
        indexed(uri)
    assert sizes[1] - sizes[0] <= sizes[0]


def test_lance_builds_its_own_graphs_on_our_centroids(tmp_path):
    dataset = lance.dataset(write(tmp_path, blobs(600, 16)))
    model = lance_cuvs.train_ivf(
        dataset, "vector", index_type="IVF_FLAT", num_partitions=3, backend="cpu"
    )
    given = {"num_partitions": model.num_partitions, "ivf_centroids": model.ivf_centroids()}
    dataset.create_index("vector", "IVF_HNSW_SQ", **given)
    assert dataset.centroids(index_name="vector_idx") == model.ivf_centroids()


def test_a_row_keeps_half_of_m_neighbours_where_one_hub_hides_them_all(tmp_path):
    # With fewer, recall on MiniLM's tokens falls below Lance's in benchmarks/graphs.py.
    rows = np.random.default_rng(0).standard_normal((1000, 256), np.float32)
    rows[:100] *= 0.1
    uri = write(tmp_path, rows)
    ((_, levels),) = read_graphs(uri, indexed(uri, "IVF_HNSW_FLAT").uuid)
    assert min(map(len, levels[0].values())) == 10


def test_a_search_finds_the_right_one_of_many_tight_clusters(tmp_path, backend):
    # Where the rows of a cluster all lead to the same few others, this is under 0.8.
    vectors = distributions.islands(np.random.default_rng(0), 20_300, size=100).astype(np.float32)
    queries, rows = np.split(vectors, [300])
    indexed(uri := write(tmp_path, rows), "IVF_HNSW_FLAT", backend, m=8)
    by_graph = found(lance.dataset(uri), queries, ef=20)
    assert overlap(by_graph, true_neighbours(queries, rows, "l2")) > 0.84


def test_a_graph_from_cells_is_about_as_good_as_one_from_all_pairs(tmp_path, backend, monkeypatch):
    queries, rows = np.split(distributions.low_rank(np.random.default_rng(0), 12_400), [400])
    uri, recalls = write(tmp_path, rows.astype(np.float32)), []
    for scanned in (2500, 12_000):
        monkeypatch.setattr(Construction, "_scanned_rows", lambda _, rows, count=scanned: count)
        assert_sound(uri, indexed(uri, "IVF_HNSW_FLAT", backend))
        by_graph = found(lance.dataset(uri), queries, ef=14)
        recalls.append(overlap(by_graph, true_neighbours(queries, rows, "l2")))
    assert recalls[0] > recalls[1] - 0.02 > 0.95


@pytest.mark.parametrize("count", [1, 2, 3, 5, 41, 65])
def test_a_few_rows(tmp_path, backend, count):
    uri = write(tmp_path, blobs(count, 3))
    assert_sound(uri, indexed(uri, backend=backend))
    assert sorted(*found(lance.dataset(uri), blobs(1, 3), k=99)) == list(range(count))


def test_many_small_and_empty_partitions(tmp_path, backend):
    rows = blobs(3000, 8)
    model = lance_cuvs.train_ivf(
        write(tmp_path / "all", rows), index_type="IVF_HNSW_SQ", num_partitions=40, backend="cpu"
    )
    uri = write(tmp_path / "some", rows[:90])
    segment = indexed(uri, backend=backend, training=model)
    assert {0, 1} < set(segment.report.partition_sizes)
    assert_sound(uri, segment)
    assert sorted(*found(lance.dataset(uri), rows[:1], k=99)) == list(range(90))


def test_levels_are_cut_into_pages(tmp_path, monkeypatch):
    uri = write(tmp_path, blobs(900, 8))
    whole = [*read_graphs(uri, indexed(uri, num_partitions=3).uuid)]
    monkeypatch.setattr("lance_cuvs.segment.format.graph_file.MOST_PAGE_ROWS", 70)
    monkeypatch.setattr("lance_cuvs.segment.writer._ROWS_WRITTEN_AT_ONCE", 400)
    assert [*read_graphs(uri, indexed(uri, num_partitions=3).uuid)] == whole
    assert len(*found(lance.dataset(uri), blobs(1, 8), k=900)) == 900


def test_a_seed_repeats_the_graph(tmp_path, exact_backend):
    uri = write(tmp_path, blobs(3000, 16))
    options = {"index_type": "IVF_HNSW_FLAT", "backend": exact_backend, "ef_construction": 20}
    first, again, other = (indexed(uri, seed=seed, **options) for seed in (1, 1, 2))
    assert index_file(uri, first) == index_file(uri, again)
    assert [*read_graphs(uri, first.uuid)] != [*read_graphs(uri, other.uuid)]


def test_multivectors_have_a_node_for_each_vector(tmp_path, backend):
    vectors = blobs(1200, 16)
    lists = pa.ListArray.from_arrays(
        range(0, 1201, 3), pa.FixedSizeListArray.from_arrays(vectors.ravel(), 16)
    )
    uri = lance.write_dataset(pa.table({"vector": lists}), tmp_path).uri
    segment = indexed(uri, backend=backend)
    assert segment.report.partition_sizes == [1200]
    assert_sound(uri, segment)
    results = found(lance.dataset(uri), vectors.reshape(400, 3, 16)[:20], k=5)
    assert [each[0] for each in results] == list(range(20))


@pytest.mark.parametrize("graph_type", GRAPH_TYPES)
def test_lancedb_lists_and_searches_it(tmp_path, backend, graph_type):
    lancedb = pytest.importorskip("lancedb")
    rows = blobs(1000, 32)
    write(tmp_path / "docs.lance", rows)
    table = lancedb.connect(tmp_path).open_table("docs")
    spelling = graph_type.title().replace("_", "")
    commit = lance.LanceDataset.commit_existing_index_segments
    lance_cuvs.maintain_index(
        table, index_type=spelling, backend=backend, max_iters=5, commit=commit
    )
    listed = [each.index_type.lower() for each in table.list_indices()]
    assert listed == [spelling.lower()] or graph_type == "IVF_HNSW_RQ"  # nor does it list Lance's
    search = table.search(rows[7]).ef(100).refine_factor(10).with_row_id(True).limit(10)
    assert "ANNSubIndex" in search.explain_plan() and search.to_arrow()["_rowid"][0].as_py() == 7


def test_progress_ends_with_the_graphs(tmp_path):
    calls = []
    indexed(
        write(tmp_path, blobs(900, 8)), num_partitions=3, progress=lambda *call: calls.append(call)
    )
    linked = [done for stage, done, total in calls if (stage, total) == ("link", 900)]
    assert calls[-1] == ("link", 900, 900) and linked == sorted(linked)


def test_an_artifact_and_a_saved_model_keep_the_graphs_sizes(tmp_path):
    uri = write(tmp_path / "rows", blobs(700, 16))
    options = {
        "index_type": "IVF_HNSW_PQ",
        "m": 6,
        "ef_construction": 40,
        "seed": 3,
        "max_iters": 3,
    }
    lance_cuvs.build_ivf_pq_artifact(
        uri, artifact_uri=tmp_path / "artifact", backend="cpu", **options
    )
    artifact = lance_cuvs.IvfPqArtifactOutput.load(tmp_path / "artifact")
    artifact.verify()
    artifact.training.save(tmp_path / "model")
    for model in (
        IvfTrainingOutput.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(artifact.training)),
    ):
        assert (model.index_type, model.m, model.ef_construction) == ("IVF_HNSW_PQ", 6, 40)
    assert index_file(uri, artifact.write_segment()) == index_file(uri, indexed(uri, **options))
    details = lance.dataset(uri).describe_indices()[0].details["hnsw"]
    assert details == {"max_connections": 6, "construction_ef": 40, "max_level": 7}
    with pytest.raises(lance_cuvs.InvalidArtifactError, match=r"holds IVF_HNSW_PQ.*write_segment"):
        artifact.index_options()
    with pytest.raises(InvalidArgumentError, match=r"trained with m=6 \(not 7\)"):
        lance_cuvs.build_segment(uri, training=artifact.training, m=7)


def test_a_rebuild_keeps_the_sizes_of_graphs_only_for_graphs(tmp_path):
    uri = write(tmp_path, blobs(600, 16))
    assert indexed(uri, None, m=5, target_partition_size=200).training.index_type == "IVF_HNSW_SQ"
    flat = indexed(uri, "hnswflat").training
    assert (flat.index_type, flat.m, flat.num_partitions) == ("IVF_HNSW_FLAT", 5, 3)
    plain = indexed(uri, "IVF_SQ").training
    assert (plain.m, plain.num_partitions) == (None, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"m": 3}, "m=3 must be a whole number, at least 4"),
        ({"m": 0}, "m=0 must be a whole number, at least 4"),
        ({"m": 20.5}, "m=20.5 must be a whole number"),
        ({"m": 30, "ef_construction": 29}, "ef_construction=29 is below m=30"),
        ({"index_type": "IVF_SQ", "m": 8}, "m=8 does not apply to IVF_SQ, which has no graph"),
        ({"index_type": "IVF_HNSW_FLAT", "num_bits": 8}, "does not apply to IVF_HNSW_FLAT"),
    ],
)
def test_bad_sizes_are_refused_before_any_work(tmp_path, options, message):
    uri = write(tmp_path, blobs(300, 8))
    with pytest.raises(InvalidArgumentError, match=message):
        lance_cuvs.build_segment(uri, progress=lambda *_: pytest.fail("it began"), **options)


@pytest.mark.parametrize(
    ("rows", "dimension", "count"), [(1, 8, 1), (10**6, 384, 1), (10**7, 128, 3), (10**9, 768, 876)]
)
def test_a_default_partition_is_about_a_gib(rows, dimension, count):
    shape = ModelShape(Metric.L2, 1, ScalarQuantizer(dimension, 8), np.dtype("f4"), GraphParams())
    assert default_partitions(rows, shape) == count


def test_a_partition_past_the_hosts_limit_is_refused_before_it_is_encoded(tmp_path):
    uri, stages = write(tmp_path, blobs(120_000, 4)), set()
    with pytest.raises(MemoryLimitError, match=r"partition of 120,000 rows.*more partitions"):
        indexed(uri, host_memory_limit="128MiB", progress=lambda stage, *_: stages.add(stage))
    assert "encode" not in stages and not (tmp_path / "_indices").exists()


def test_a_partition_past_the_gpus_limit_gives_the_same_graph(tmp_path, gpu_backend):
    uri = write(tmp_path, blobs(500_000, 512, np.float16, count=300))
    with warnings.catch_warnings(action="ignore"):
        roomy = indexed(uri, backend=gpu_backend, ef_construction=20)
        tight = indexed(uri, backend=gpu_backend, training=roomy.training, memory_limit="512MiB")
    assert "did not fit memory_limit" in " ".join(tight.report.notes)
    assert "memory_limit" not in " ".join(roomy.report.notes)
    assert gpu_backend == "prebuilt" or index_file(uri, tight) == index_file(uri, roomy)
    assert len(*found(lance.dataset(uri), blobs(1, 512), k=1000)) == 1000
