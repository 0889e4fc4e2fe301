"""Keeping a graph index healthy, and what Lance's own upkeep does with our graphs."""

import warnings
from pathlib import Path

import lance
import numpy as np
import pytest
from benchmarks import distributions

import audits
import lance_cuvs
from audits import NAME, segment_uuids
from graphs import GRAPH_TYPES, assert_sound, found, indexed, read_graphs
from samples import blobs, write
from upkept import rows_encoded, update

COMMIT = lance.LanceDataset.commit_existing_index_segments


def is_left_alone(uri):
    dataset = lance.dataset(uri)
    before = segment_uuids(dataset, "vector_idx")
    dataset.optimize.optimize_indices()
    return segment_uuids(dataset, "vector_idx") == before


@pytest.mark.parametrize("draw", ["blobs", "uneven_blobs", "heavy_tails", "outliers"])
@pytest.mark.parametrize(("count", "metric"), [(1, "l2"), (6, "l2"), (3, "dot"), (17, "l2")])
def test_lances_optimize_with_nothing_to_do_leaves_the_graphs_alone(
    tmp_path, backend, draw, count, metric
):
    rows = getattr(distributions, draw)(np.random.default_rng(0), 3300).astype(np.float32)
    uri = write(tmp_path, rows[:3000])
    indexed(uri, backend=backend, num_partitions=count, metric_type=metric)
    for new in (rows[:0], rows[3000:3010], rows[3010:]):
        if len(new):
            write(uri, new, mode="append")
            update(lance.dataset(uri))
        assert is_left_alone(uri)


@pytest.mark.filterwarnings("error")
def test_partitions_are_evened_out_to_suit_a_chosen_size(tmp_path, backend):
    rows = distributions.heavy_tails(np.random.default_rng(0), 3000).astype(np.float32)
    uri = write(tmp_path, rows)
    indexed(uri, backend=backend, target_partition_size=170)
    assert is_left_alone(uri)


@pytest.mark.parametrize(
    ("count", "size", "is_kept"),
    [(1, 99, False), (1, 100, True), (1, 9999, True), (2, 403, True), (2, 404, False)],
)
def test_a_chosen_size_warns_just_where_lance_would_build_again(tmp_path, count, size, is_kept):
    rows = blobs(400, 8)
    rows[:100] += 1000  # two partitions hold 100 and 300
    uri = write(tmp_path, rows)
    model = lance_cuvs.train_ivf(
        uri, "vector", index_type="IVF_HNSW_SQ", num_partitions=count, backend="cpu"
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        indexed(uri, training=model, target_partition_size=size)
    is_warned = any(f"target_partition_size={size:,}" in str(each.message) for each in caught)
    assert (is_warned, is_left_alone(uri)) == (not is_kept, is_kept)


def test_a_growing_table_keeps_its_one_partition(tmp_path):
    rows = blobs(6000, 8)
    uri = write(tmp_path, rows[:300])
    indexed(uri)
    for start, stop, action in [(300, 2500, "update"), (2500, 6000, "rebuild")]:
        write(uri, rows[start:stop], mode="append")
        result = lance_cuvs.maintain_index(
            uri, rebuild_if_needed=True, backend="cpu", commit=COMMIT
        )
        assert is_left_alone(uri)
        assert (result.action, lance_cuvs.describe_index(uri).num_partitions) == (action, 1)


def test_an_index_with_a_higher_m_than_we_build_is_kept_up(tmp_path):
    rows = blobs(600, 8)
    uri = write(tmp_path, rows[:300])
    lance.dataset(uri).create_index("vector", "IVF_HNSW_FLAT", num_partitions=1, m=100)
    write(uri, rows[300:], mode="append")
    for rebuild in (False, True):
        result = lance_cuvs.maintain_index(uri, rebuild=rebuild, backend="cpu", commit=COMMIT)
        assert (result.action, lance_cuvs.read_model(uri).m) == (
            ["update", "rebuild"][rebuild],
            100,
        )
        assert len(*found(lance.dataset(uri), rows[:1], k=600)) == 600


def test_three_parts_are_merged(tmp_path):
    dataset = lance.dataset(write(tmp_path, blobs(900, 8), max_rows_per_file=300))
    model = lance_cuvs.train_ivf(dataset, "vector", index_type="IVF_HNSW_SQ", backend="cpu")
    first, *others = (
        lance_cuvs.build_segment(dataset, training=model, fragment_ids=[each], backend="cpu")
        for each in range(3)
    )
    COMMIT(dataset, **first.commit_options(dataset, *others))
    assert lance_cuvs.maintain_index(dataset, backend="cpu", commit=COMMIT).segments <= 2


def test_partitions_that_cannot_be_evened_out_warn(tmp_path):
    rows = distributions.half_copies(np.random.default_rng(0), 2000).astype(np.float32)
    with pytest.warns(lance_cuvs.QualityWarning) as caught:
        indexed(write(tmp_path, rows), num_partitions=30)
    assert any("build every graph again on the CPU" in str(each.message) for each in caught)


@pytest.mark.parametrize("graph_type", GRAPH_TYPES)
@pytest.mark.parametrize("builder", ["lance", "ours"])
def test_new_rows_get_a_small_graph_and_a_merge_copies_the_codes(
    tmp_path, backend, graph_type, builder
):
    dataset, sizes = audits.create(tmp_path), {"num_partitions": 2, "m": 6, "ef_construction": 30}
    sizes |= {"num_sub_vectors": 8} if "PQ" in graph_type else {}
    if builder == "lance":
        dataset.create_index("v", graph_type, NAME, **sizes)
    else:
        indexed(dataset.uri, graph_type, backend, **sizes)
    dataset = lance.dataset(dataset.uri)
    assert lance_cuvs.describe_index(dataset).advice == "none"
    audits.append(dataset, 20)
    assert lance_cuvs.describe_index(dataset).advice == "update"
    small = update(dataset, backend=backend)
    assert small.report.rows_indexed == 20 and len(segment_uuids(dataset)) == 2

    audits.delete_rows(dataset)
    merged = update(dataset, backend=backend, max_segments=1)
    assert rows_encoded(merged) == 0 and segment_uuids(dataset) == [merged.uuid]
    assert (merged.training.index_type, merged.training.m) == (graph_type, 6)
    assert merged.report.backend == backend
    for segment in (small, merged):
        assert_sound(dataset.uri, segment)
    (row_ids,) = found(dataset, audits.vectors(1, 5), "v", k=1000)
    assert len(set(row_ids)) == dataset.count_rows() == 378


def test_graphs_are_kept_to_two_segments(tmp_path):
    dataset = audits.create(tmp_path)
    audits.append(dataset, 5000)
    indexed(dataset.uri)
    dataset = lance.dataset(dataset.uri)
    for count in (100, 1, 1):
        audits.append(dataset, count)
        update(dataset)
        assert len(segment_uuids(dataset)) == 2


def test_lance_extends_compacts_and_merges_our_graphs(tmp_path):
    dataset = audits.create(tmp_path)
    ours = [*read_graphs(dataset.uri, indexed(dataset.uri, "IVF_HNSW_FLAT", m=6).uuid)]
    dataset = lance.dataset(dataset.uri)
    audits.compact(dataset)
    (remapped,) = segment_uuids(dataset)
    assert [{**level} for level in next(read_graphs(dataset.uri, remapped))[1]] == ours[0][1]

    audits.append(dataset)
    audits.add_a_delta(dataset)
    assert lance_cuvs.update_segment(dataset) is None
    assert rows_encoded(update(dataset, max_segments=1)) == 0  # its delta has our model
    audits.delete_rows(dataset)
    audits.assert_stays_right(dataset, compact_first=True)


@pytest.mark.parametrize("builder", ["lance", "ours"])
def test_an_overwritten_graph_is_built_again_from_its_codes(tmp_path, builder):
    dataset = audits.create(tmp_path)
    audits.append(dataset, 2000)
    if builder == "lance":
        dataset.create_index("v", "IVF_HNSW_FLAT", NAME, num_partitions=1)
    else:
        indexed(dataset.uri, "IVF_HNSW_FLAT")
    dataset = lance.dataset(dataset.uri)
    with Path(dataset.uri, "_indices", *segment_uuids(dataset), "index.idx").open("r+b") as file:
        file.seek(40_960)
        file.write(bytes(4096))
    assert "a part of its graphs was overwritten" in lance_cuvs.describe_index(dataset).reason

    result = lance_cuvs.maintain_index(dataset, backend="cpu", commit=COMMIT)
    assert result.action == "update" and result.report.resumed_rows == 2400
    assert lance_cuvs.describe_index(dataset).advice == "none"
    audits.assert_right(dataset)


def test_a_damaged_graph_is_not_committed(tmp_path):
    dataset = audits.create(tmp_path)
    segment = lance_cuvs.build_segment(dataset, index_type="IVF_HNSW_SQ", backend="cpu")
    with Path(dataset.uri, "_indices", segment.uuid, "index.idx").open("r+b") as file:
        file.seek(6000)
        file.write(b"\1\1")
    with pytest.raises(lance_cuvs.InvalidSegmentError, match=r"index\.idx no longer matches"):
        segment.commit_options(dataset)


def test_a_plain_part_cannot_join_graphs(tmp_path):
    dataset = audits.create(tmp_path)
    indexed(dataset.uri)
    dataset = lance.dataset(dataset.uri)
    audits.append(dataset)
    part = lance_cuvs.build_segment(dataset, index_type="IVF_SQ", fragment_ids=[4], backend="cpu")
    with pytest.raises(lance_cuvs.InvalidSegmentError, match=r"is IVF_HNSW_SQ.*segment of IVF_SQ"):
        part.commit_options(dataset)
