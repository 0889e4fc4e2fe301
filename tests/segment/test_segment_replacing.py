"""A segment beside other segments and indexes, and in Lance's later upkeep."""

import shutil
import warnings
from pathlib import Path

import lance
import numpy as np
import pytest

import audits
import lance_cuvs
from audits import NAME, assert_right, build, commit, create, lance_index, segment_uuids, unindexed
from lance_cuvs import ExistingIndexWarning, InvalidArgumentError, InvalidSegmentError
from samples import blobs, write

TRAINED = {"training": None, "num_partitions": 2, "num_bits": 4, "max_iters": 2}


@pytest.fixture
def dataset(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", lance_cuvs.LanceCuvsWarning)
        yield create(tmp_path / "source")


def metrics(dataset):
    return {index.name: index.details.get("metric_type") for index in dataset.describe_indices()}


@pytest.mark.parametrize("index_type", ["IVF_FLAT", "IVF_HNSW_SQ"])
def test_a_rebuild_takes_the_name_and_metric_of_the_live_index(dataset, index_type):
    dataset.create_index("v", index_type, name="prod_idx", metric="cosine", num_partitions=1)
    segment = build(dataset, index_type="IVF_PQ", **TRAINED)
    assert (segment.name, segment.training.metric_type) == ("prod_idx", "Cosine")
    commit(dataset, segment)
    assert metrics(dataset) == {"prod_idx": "COSINE"}
    assert segment_uuids(dataset, "prod_idx") == [segment.uuid]


def test_the_metric_changes_when_asked_and_a_model_that_changes_it_warns(dataset):
    lance_index(dataset, metric="cosine")
    with pytest.warns(lance_cuvs.QualityWarning, match="wrong codes"):
        segment = build(dataset, metric_type="dot", **TRAINED)
    assert metrics(commit(dataset, segment)) == {NAME: "DOT"}
    with pytest.warns(ExistingIndexWarning, match="for Dot distance, but this model is for L2"):
        build(dataset)


def test_with_several_indexes_the_name_is_asked_for(dataset):
    lance_index(lance_index(dataset, "a", "dot"), "b", "cosine")
    with pytest.raises(InvalidArgumentError, match=r"'a' and 'b'.*name="):
        build(dataset)
    with pytest.warns(ExistingIndexWarning, match="older index 'a'"):
        assert build(dataset, name="b", **TRAINED).training.metric_type == "Cosine"


def test_an_index_that_would_go_on_serving_is_warned_of(dataset):
    early = build(dataset)
    pinned = lance.dataset(dataset.uri)
    lance_index(dataset, "prod_idx")
    with pytest.warns(ExistingIndexWarning, match="'prod_idx'"):
        early.commit_options(pinned)
    with pytest.warns(ExistingIndexWarning, match=r"'prod_idx'.*instead of 'new'") as caught:
        build(dataset, name="new")
    assert caught[0].filename == audits.__file__
    with pytest.warns(ExistingIndexWarning, match=r"'prod_idx'.*instead of 'v_idx'"):
        commit(dataset, early)
    nearest = {"column": "v", "q": np.ones(audits.DIMENSION), "k": 1}
    assert "name=prod_idx" in dataset.scanner(["_distance"], nearest=nearest).explain_plan()


@pytest.mark.parametrize("file_version", ["V3", "Legacy"])
def test_an_index_that_lost_its_files_can_be_rebuilt(dataset, file_version):
    dataset.add_columns({"text": "'word'"})
    dataset.create_scalar_index("text", "INVERTED")
    sizes = {"num_partitions": 1, "num_sub_vectors": 2}
    dataset.create_index("v", "IVF_PQ", index_file_version=file_version, **sizes)
    shutil.rmtree(Path(dataset.uri, "_indices"))
    dataset = lance.dataset(dataset.uri)
    assert_right(commit(dataset, build(dataset)))


def test_a_default_name_that_is_taken_gets_a_number(dataset):
    dataset.create_scalar_index("id", "BTREE", name=NAME)
    assert set(metrics(commit(dataset, build(dataset)))) == {NAME, f"{NAME}_2"}


@pytest.mark.parametrize("upkeep", [audits.optimize, audits.add_a_delta])
def test_rows_that_lance_indexed_meanwhile_are_taken_over_with_our_model(dataset, upkeep):
    segment = build(lance_index(dataset, metric="dot"), metric_type="l2")
    audits.append(dataset)
    upkeep(dataset)
    folders = set(Path(dataset.uri, "_indices").iterdir())
    segment.commit_options(dataset)
    segment.discard()
    assert set(Path(dataset.uri, "_indices").iterdir()) < folders
    assert len(list(Path(dataset.uri, "_indices").iterdir())) == len(folders) - 1

    segment = build(dataset.checkout_version(2), metric_type="l2")
    commit(dataset, segment)
    assert (metrics(dataset), unindexed(dataset)) == ({NAME: "L2"}, 0)
    audits.assert_stays_right(dataset)


@pytest.mark.parametrize("merged_first", [False, True])
@pytest.mark.parametrize("replacing", [False, True])
def test_parts_are_committed_in_one_call_and_merged_by_lance(dataset, replacing, merged_first):
    if replacing:
        lance_index(dataset)
    first, *others = (build(dataset, fragment_ids=ids) for ids in ([0, 2], [1], [3]))
    options = first.commit_options(dataset, *others)
    if merged_first:
        options["segments"] = [dataset.merge_existing_index_segments(options["segments"])]
    dataset.commit_existing_index_segments(**options)

    assert (len(segment_uuids(dataset)), unindexed(dataset)) == (1 if merged_first else 3, 0)
    assert dataset.describe_indices()[0].details["target_partition_size"] == audits.ROWS // 4
    audits.assert_stays_right(dataset)
    assert len(segment_uuids(dataset)) == 1


def test_parts_that_train_for_themselves_get_one_model(dataset):
    parts = [build(dataset, fragment_ids=ids, **TRAINED) for ids in ([0, 1], [2, 3])]
    entries = [entry for part in parts for entry in part.commit_options(dataset)["segments"]]
    merged = dataset.merge_existing_index_segments(entries)
    assert unindexed(dataset.commit_existing_index_segments(NAME, "v", [merged])) == 0


def test_a_part_for_new_fragments_extends_the_index(dataset):
    first = build(dataset)
    audits.append(commit(dataset, first))
    second = build(dataset, fragment_ids=[4])
    commit(dataset, second)
    assert set(segment_uuids(dataset)) == {first.uuid, second.uuid}
    audits.assert_stays_right(dataset)


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
def test_a_part_without_valid_rows_is_committed_too(dataset):
    commit(dataset, build(dataset))
    dataset.update({"v": "NULL"}, "id < 5")
    with warnings.catch_warnings(action="ignore"):
        commit(dataset, build(dataset, fragment_ids=[4]))
    nearest = {"column": "v", "q": np.ones(audits.DIMENSION), "k": 999, "nprobes": 4}
    assert unindexed(dataset) == 0
    assert len(dataset.to_table(["_distance"], nearest=nearest)) == audits.ROWS - 5


def test_parts_that_do_not_fit_together_are_refused(dataset):
    half = build(dataset, fragment_ids=[0, 1])
    for other, message in [
        (build(dataset, fragment_ids=[1, 2]), r"both cover the fragments \[1\]"),
        (
            build(dataset, fragment_ids=[2], training=audits.model("dot")),
            "L2 distance and IVF_PQ for Dot",
        ),
        (build(dataset, fragment_ids=[2], name="other"), "'v_idx' and 'other'"),
    ]:
        with pytest.raises(InvalidSegmentError, match=message):
            half.commit_options(dataset, other)
    with pytest.raises(InvalidArgumentError, match="given a list"):
        half.commit_options(dataset, [half])

    lance_index(dataset, metric="dot")
    with pytest.raises(InvalidSegmentError, match=r"also covers the fragments \[2, 3\]"):
        half.commit_options(dataset)
    audits.append(dataset)
    with pytest.raises(InvalidSegmentError, match="IVF_PQ for Dot distance, and cannot take"):
        build(dataset, fragment_ids=[4], metric_type="l2").commit_options(dataset)


def test_an_index_of_another_type_takes_no_part(dataset):
    audits.append(dataset.create_index("v", "IVF_FLAT", num_partitions=1))
    with pytest.raises(InvalidSegmentError, match="is IVF_FLAT for L2"):
        build(dataset, fragment_ids=[4]).commit_options(dataset)


def test_parts_with_different_models_are_warned_of(dataset):
    first = build(dataset, fragment_ids=[0, 1])
    second = build(dataset, fragment_ids=[2, 3], training=audits.model(seed=2))
    with pytest.warns(ExistingIndexWarning, match="different models"):
        first.commit_options(dataset, second)
    commit(dataset, first)
    with pytest.warns(ExistingIndexWarning, match="different models"):
        assert_right(commit(dataset, second))
    audits.append(dataset)
    with warnings.catch_warnings(action="ignore"):
        assert unindexed(commit(dataset, build(dataset, fragment_ids=[4]))) == 0


def test_what_was_taken_over_is_encoded_once_and_merges_with_the_parts(dataset, monkeypatch):
    first, second = (build(lance_index(dataset), fragment_ids=ids) for ids in ([0, 1], [2, 3]))
    spans = audits.spans_read(monkeypatch)
    for _ in range(2):
        audits.append(dataset)
        audits.optimize(dataset)
        options = first.commit_options(dataset, second)
    assert [span.fragment_id for span in spans] == [4, 5] and len(options["segments"]) == 4
    assert first.commit_options(dataset, second)["segments"] == options["segments"]
    options["segments"] = [dataset.merge_existing_index_segments(options["segments"])]
    assert unindexed(dataset.commit_existing_index_segments(**options)) == 0
    assert_right(dataset)


def test_upkeep_keeps_the_partitions_and_the_results(tmp_path):
    vectors = blobs(8000, 16, count=400)
    dataset = lance.dataset(write(tmp_path, vectors, column="v", max_rows_per_file=2000))
    commit(dataset, build(dataset, training=None, num_partitions=20, max_iters=5))

    def found():
        nearest = {"column": "v", "q": vectors[7], "k": 20, "nprobes": 5}
        return dataset.to_table(["_distance"], nearest=nearest)["_distance"]

    before = found()
    dataset.prewarm_index(NAME)
    for step in (audits.optimize, audits.compact):
        assert found() == before
        step(dataset)
    assert (found(), audits.partitions(dataset)) == (before, [20])
    dataset.optimize.optimize_indices(retrain=True)
    assert audits.partitions(dataset) == [20]


def test_a_column_of_mostly_nulls_keeps_its_partitions(tmp_path):
    nulls = np.arange(20_000) % 10 > 0
    dataset = lance.dataset(write(tmp_path, blobs(20_000, 8, count=400), nulls=nulls, column="v"))
    with pytest.warns(lance_cuvs.QualityWarning):
        commit(dataset, build(dataset, **TRAINED | {"num_partitions": 5, "max_iters": 9}))
    dataset.optimize.optimize_indices()
    assert audits.partitions(dataset) == [5]


@pytest.mark.parametrize(("partitions", "wanted"), [(None, 8), (3, 3)])
def test_the_target_size_is_recorded_and_sets_the_partitions(dataset, partitions, wanted):
    options = TRAINED | {"num_partitions": partitions, "target_partition_size": 50}
    commit(dataset, build(dataset, **options))
    assert audits.partitions(dataset) == [wanted]
    assert dataset.describe_indices()[0].details["target_partition_size"] == 50


def test_a_segment_stays_right_through_new_rows(dataset):
    commit(dataset, build(dataset))
    for step in (audits.append, audits.upsert, audits.add_a_delta, audits.delete_rows):
        step(dataset)
        assert_right(lance.dataset(dataset.uri))
    audits.assert_stays_right(lance.dataset(dataset.uri))


@pytest.mark.filterwarnings("ignore::lance_cuvs.ExistingIndexWarning")
def test_a_part_does_not_pass_for_a_rebuild_once_the_rest_was_compacted(tmp_path):
    dataset = create(tmp_path)
    commit(dataset, build(dataset))
    audits.append(dataset)
    alike, other = (
        build(dataset, fragment_ids=[4], training=audits.model(metric)) for metric in ("l2", "dot")
    )
    audits.compact(dataset)
    assert len(dataset.get_fragments()) == 2
    with pytest.raises(lance_cuvs.InvalidSegmentError, match="cannot take a segment"):
        other.commit_options(dataset)
    live = audits.segment_uuids(dataset)
    assert audits.segment_uuids(commit(dataset, alike)) == [*live, alike.uuid]
    assert_right(dataset)
