"""A segment of each type through Lance's and LanceDB's upkeep."""

import warnings

import lance
import numpy as np
import pyarrow as pa
import pytest

import audits
import lance_cuvs
from audits import assert_right, assert_stays_right, commit, create, unindexed
from histories import vector_array
from lance_oracle import read_index
from reference import assert_encoded
from samples import INDEX_TYPES, METRICS, blobs, model_near, with_codebook, write

NEW_TYPES = INDEX_TYPES[1:]
pytestmark = pytest.mark.parametrize("index_type", NEW_TYPES)


def build(dataset, index_type, **options):
    return audits.build(dataset, **{"training": audits.model(index_type=index_type), **options})


@pytest.mark.parametrize("stable", [False, True], ids=["addresses", "stable"])
def test_appending_merging_deleting_and_compacting(tmp_path, index_type, stable):
    dataset = create(tmp_path, stable)
    assert_right(commit(dataset, build(dataset, index_type)))
    for step in (audits.append, audits.add_a_delta, audits.append, audits.delete_rows):
        step(dataset)
        assert_right(dataset)
    assert_stays_right(dataset, compact_first=stable)
    assert len(audits.segment_uuids(dataset)) == 1
    assert dataset.describe_indices()[0].index_type == index_type


@pytest.mark.parametrize("metric", METRICS)
def test_lance_goes_on_with_a_trained_model(tmp_path, index_type, metric):
    old, new = np.split(3 * blobs(900, 40), [600])
    dataset = lance.dataset(write(tmp_path, old))
    options = {"metric_type": metric, "num_partitions": 3, "backend": "cpu"}
    commit(dataset, lance_cuvs.build_segment(dataset, "vector", index_type=index_type, **options))
    dataset.insert(pa.table({"vector": vector_array(new)}))
    dataset.optimize.optimize_indices(num_indices_to_merge=9)
    dataset.optimize.compact_files()

    assert unindexed(dataset, "vector_idx") == 0
    for query in (*old[:3], *new[:3]):
        nearest = {"column": "vector", "q": query, "k": 20, "nprobes": 3, "metric": metric}
        found, exact = (
            dataset.to_table(["_distance"], with_row_id=True, nearest=nearest | {"use_index": uses})
            for uses in (True, False)
        )
        assert np.isin(found["_rowid"], exact["_rowid"]).mean() >= 0.8


def test_parts_are_merged_by_lance_before_the_commit(tmp_path, index_type):
    dataset = create(tmp_path)
    first, second = (build(dataset, index_type, fragment_ids=ids) for ids in ([0, 1], [2, 3]))
    options = first.commit_options(dataset, second)
    options["segments"] = [dataset.merge_existing_index_segments(options["segments"])]
    assert_stays_right(dataset.commit_existing_index_segments(**options))


def test_a_part_joins_the_live_index_and_upkeep_merges_them(tmp_path, index_type):
    dataset = create(tmp_path)
    commit(dataset, build(dataset, index_type))
    audits.append(dataset)
    with warnings.catch_warnings(action="error"):
        commit(dataset, build(dataset, index_type, fragment_ids=[4]))
    assert unindexed(dataset) == 0
    assert_stays_right(dataset)


def test_a_part_with_other_bounds_or_another_rotation_is_warned_of(tmp_path, index_type):
    if index_type == "IVF_FLAT":
        pytest.skip("the centroids are the whole model")
    dataset, training = create(tmp_path), audits.model(index_type=index_type)
    commit(dataset, audits.build(dataset, training=training))
    audits.append(dataset)
    other = with_codebook(training, training.to_model().codebook * 2)
    with pytest.warns(lance_cuvs.ExistingIndexWarning, match="different models"):
        audits.build(dataset, training=other, fragment_ids=[4]).commit_options(dataset)


def test_parts_of_two_types_are_refused(tmp_path, index_type):
    dataset = create(tmp_path)
    first, second = (
        build(dataset, index_type, fragment_ids=[0]),
        audits.build(dataset, fragment_ids=[1]),
    )
    with pytest.raises(lance_cuvs.InvalidSegmentError, match=f"{index_type} for L2.*IVF_PQ"):
        first.commit_options(dataset, second)


def test_a_segment_without_rows_is_searched(tmp_path, index_type):
    dataset = create(tmp_path)
    commit(dataset, build(dataset, index_type))
    dataset.insert(audits.table(np.arange(1000, 1005), 0).drop_columns("v"))
    with pytest.warns(lance_cuvs.QualityWarning):
        commit(dataset, build(dataset, index_type, fragment_ids=[4]))
    assert len(audits.segment_uuids(dataset)) == 2
    nearest = {"column": "v", "q": audits.vectors(1, 0)[0], "k": 999, "nprobes": 4}
    assert len(dataset.to_table(["_distance"], nearest=nearest)) == audits.ROWS


def test_a_tensor_column_is_indexed_and_kept_up(tmp_path, index_type):
    vectors, kind = blobs(600, 16), pa.fixed_shape_tensor(pa.float32(), [16])
    table = pa.table({"vector": pa.ExtensionArray.from_storage(kind, vector_array(vectors))})
    dataset, training = (
        lance.write_dataset(table[:400], tmp_path),
        model_near(vectors, index_type=index_type),
    )
    commit(dataset, lance_cuvs.build_segment(dataset, "vector", training=training, backend="cpu"))
    stored = read_index(dataset, "vector_idx")
    assert_encoded(vectors[:400], training, stored.partition_ids, stored.codes)
    dataset.insert(table[400:])
    dataset.optimize.optimize_indices(num_indices_to_merge=9)
    for row in (5, 505):
        found = dataset.to_table(nearest={"column": "vector", "q": vectors[row], "k": 1})
        assert found["vector"] == table["vector"][row : row + 1]


def test_lancedb_searches_and_optimizes(tmp_path, index_type):
    lancedb = pytest.importorskip("lancedb")
    table = lancedb.connect(tmp_path).create_table("t", audits.table(np.arange(audits.ROWS), 0))
    segment = build(table, index_type)
    table.to_lance().commit_existing_index_segments(**segment.commit_options(table))
    table.checkout_latest()
    table.add(audits.table(np.arange(1000, 1050), 7))
    table.delete("id % 10 = 3")
    table.optimize()

    statistics = table.index_stats(segment.name)
    assert (statistics.num_unindexed_rows, statistics.index_type) == (0, index_type)
    for query, row in ((audits.vectors(audits.ROWS, 0)[9], 9), (audits.vectors(50, 7)[4], 1004)):
        assert "ANNSubIndex" in table.search(query).explain_plan()
        assert table.search(query).limit(1).to_arrow()["id"].to_pylist() == [row]
    assert_right(table.to_lance())
