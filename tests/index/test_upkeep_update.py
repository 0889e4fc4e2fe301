"""`read_model` and `update_segment`."""

import pickle
import warnings

import lance
import numpy as np
import pyarrow as pa
import pytest

import audits
import lance_cuvs
from audits import NAME, append, assert_right, build, commit, create, segment_uuids, unindexed
from histories import vector_array
from lance_cuvs import InvalidArgumentError, InvalidModelError, InvalidSegmentError, read_model
from lance_cuvs.index.update import segments_to_merge
from lance_oracle import read_index
from reference import assert_encoded
from samples import CODES, METRICS, blobs, digest_of, model_near, write
from upkept import assert_holds_its_live_rows, rows_encoded, update

either_row_id = pytest.mark.parametrize("stable", [False, True], ids=["addresses", "stable"])


@pytest.fixture
def dataset(tmp_path):
    dataset = create(tmp_path / "d")
    return commit(dataset, build(dataset))


def insert(dataset, vectors, nulls=None):
    dataset.insert(pa.table({"vector": vector_array(vectors, nulls)}))


def fingerprint(training):
    return training.to_model().fingerprint()


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_our_model_is_read_back_bit_for_bit(tmp_path, index_type, dtype):
    vectors = blobs(100, 16, dtype)
    dataset = lance.dataset(write(tmp_path, vectors))
    training = model_near(vectors, "cosine", index_type=index_type)
    commit(dataset, lance_cuvs.build_segment(dataset, "vector", training=training, backend="cpu"))
    assert fingerprint(read_model(tmp_path)) == fingerprint(training)


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("index_type", "bits"), CODES)
def test_an_index_of_lances_is_read_updated_and_folded(tmp_path, index_type, bits, metric, backend):
    vectors = blobs(1300, 16)
    dataset = lance.dataset(write(tmp_path, vectors[:400]))
    sizes = (
        {"num_bits": bits, "num_sub_vectors": 4, "max_iters": 2} if index_type == "IVF_PQ" else {}
    )
    dataset.create_index("vector", index_type, metric=metric, num_partitions=3, **sizes)
    training, theirs = read_model(dataset), read_index(dataset, "vector_idx")
    assert (training.index_type, training.num_bits) == (index_type, bits)
    assert training.ivf_centroids() == dataset.centroids(index_name="vector_idx")
    if index_type == "IVF_PQ":  # as loosely as `prebuilt`, since Lance works in float32
        assert_encoded(vectors[:400], training, theirs.partition_ids, theirs.codes, "prebuilt")

    insert(dataset, vectors[400:])
    segment = update(dataset, backend=backend)
    ours, miscoded = read_index(dataset, "vector_idx"), (index_type, metric) == ("IVF_PQ", "dot")
    assert segment_uuids(dataset, "vector_idx") == [segment.uuid]
    assert rows_encoded(segment) == (1300 if miscoded else 900)
    assert_encoded(vectors[400:], training, ours.partition_ids[400:], ours.codes[400:], backend)
    if not miscoded:
        np.testing.assert_array_equal(ours.codes[:400], theirs.codes)
        np.testing.assert_array_equal(ours.partition_ids[:400], theirs.partition_ids)
    dataset.delete("_rowid = 0")
    dataset.optimize.compact_files()
    assert unindexed(dataset, "vector_idx") == 0


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("index_type", "bits"), CODES)
def test_folding_in_many_small_pieces_gives_what_encoding_does(
    tmp_path, monkeypatch, index_type, bits, interleaved
):
    monkeypatch.setattr("lance_cuvs.segment.kept._BLOCK_BYTES", 1500)
    monkeypatch.setattr("lance_cuvs.segment.kept._IDS_AT_ONCE", 136)
    monkeypatch.setattr("lance_cuvs.build.writing_plan._PAGE_BYTES", 3000)
    monkeypatch.setattr("lance_cuvs.build.writing_plan._WINDOW_BYTES", 30_000)
    vectors = blobs(3000, 16, count=5)
    dataset = lance.dataset(write(tmp_path, vectors[:2900], max_rows_per_file=700))
    training = model_near(vectors, partitions=40, bits=bits, index_type=index_type)
    ids = None if interleaved else list(dataset.fragment_ids())
    options = {"training": training, "fragment_ids": ids, "backend": "cpu"}
    commit(dataset, lance_cuvs.build_segment(dataset, "vector", **options))
    dataset.delete("_rowid % 7 < 2 OR _rowid < 500")
    insert(dataset, vectors[2900:])

    segment = update(dataset)
    assert (rows_encoded(segment), segment.report.resumed_rows) == (100, len(dataset) - 100)
    assert_holds_its_live_rows(dataset, segment.uuid, training, "vector")


def test_there_is_nothing_to_do_without_new_rows_and_no_row_is_read(dataset, monkeypatch):
    audits.delete_rows(dataset)
    audits.scalar_index(dataset)
    before, spans = digest_of(dataset.uri), audits.spans_read(monkeypatch)
    assert lance_cuvs.update_segment(dataset) is None
    assert (digest_of(dataset.uri), spans) == (before, [])


def test_an_update_makes_no_version_and_pickles(dataset):
    append(dataset)
    before = digest_of(dataset.uri)
    segment = pickle.loads(pickle.dumps(lance_cuvs.update_segment(dataset, backend="cpu")))
    after = digest_of(dataset.uri)
    assert all(segment.uuid in path for path in after.keys() - before.keys())
    assert before.items() <= after.items()
    assert unindexed(commit(dataset, segment)) == 0


@either_row_id
@pytest.mark.slow
def test_thirty_nights_encode_only_their_own_rows(tmp_path, stable):
    dataset, written = create(tmp_path, stable), []
    commit(dataset, build(dataset))
    for _ in range(30):
        append(dataset, 4)
        with warnings.catch_warnings(action="error"):
            segment = update(dataset)
        assert rows_encoded(segment) == 4 and len(segment_uuids(dataset)) <= 2
        written.append(segment.report.rows_indexed)
    assert np.median(written) < audits.ROWS / 10
    assert_right(dataset)


@pytest.mark.parametrize("seed", range(5))
def test_any_updates_leave_three_segments_and_mostly_rewrite_little(seed):
    rng, table = np.random.default_rng(seed), 10**9
    segments, ratios = {"first": table}, []
    for night in range(400):
        new_rows = int(10 ** (3 + seed) * rng.lognormal()) + 1
        folded = segments_to_merge(segments, set(), new_rows, 3)
        segments[str(night)] = new_rows + sum(map(segments.pop, folded))
        ratios.append(segments[str(night)] / 10 ** (3 + seed))
        assert len(segments) <= 3
    assert np.median(ratios) < 32


def test_dozens_of_segments_are_repaired_without_encoding(dataset):
    for _ in range(24):
        append(dataset, 2)
        audits.add_a_delta(dataset)
    assert len(segment_uuids(dataset)) == 25
    assert rows_encoded(update(dataset)) == 0
    assert len(segment_uuids(dataset)) <= 2 and update(dataset) is None
    assert_right(dataset)


@pytest.mark.filterwarnings("ignore::lance_cuvs.LanceCuvsWarning")
@pytest.mark.parametrize(
    ("stable", "change", "encoded_again"),
    [
        (False, "delete_rows", 0),
        (False, "compact", 0),
        (True, "compact", 0),
        (False, "compact_deferred", 400),
        (False, "compact_first_fragment_deferred", 70),
        (True, "update_other_column", 40),
        (True, "update_vectors", 40),
        (False, "rewrite_column", 100),
        (True, "rewrite_column", 100),
    ],
)
def test_only_what_cannot_be_proved_current_is_encoded_again(
    tmp_path, stable, change, encoded_again
):
    dataset = create(tmp_path, stable)
    getattr(audits, change)(commit(dataset, build(dataset)))
    dataset.checkout_latest()
    append(dataset, 900)
    segment = update(dataset)
    assert (segment_uuids(dataset), rows_encoded(segment)) == ([segment.uuid], 900 + encoded_again)
    assert_holds_its_live_rows(dataset, segment.uuid, audits.MODEL)


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
def test_a_fragment_under_an_overlay_is_encoded_again(dataset, monkeypatch):
    monkeypatch.setenv("LANCE_ENABLE_UNSTABLE_DATA_OVERLAY_FILES", "1")
    rows = {"_rowaddr": pa.array([5], pa.uint64()), "v": vector_array(audits.vectors(1, 8))}
    with dataset.get_fragment(0).write_overlay(["v"]) as writer:
        writer.write_batch(pa.table(rows))
        operation = lance.LanceOperation.DataOverlay([writer.finish()])
    dataset = lance.LanceDataset.commit(dataset.uri, operation, read_version=dataset.version)
    append(dataset, 900)
    segment = update(dataset)
    assert rows_encoded(segment) == 900 + 100
    assert_holds_its_live_rows(dataset, segment.uuid, audits.MODEL)


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("fault", ["missing", "repeated"])
def test_a_segment_that_lacks_or_repeats_a_row_is_not_trusted(tmp_path, monkeypatch, fault):
    dataset, whole = create(tmp_path), lance_cuvs.segment.sorting.PartitionSort.whole

    def spoilt(order):
        rows = whole(order)
        rows.row_ids[0] = rows.row_ids[1] if fault == "repeated" else 1 << 50
        return rows

    with monkeypatch.context() as patch:
        patch.setattr("lance_cuvs.segment.sorting.PartitionSort.whole", spoilt)
        commit(dataset, build(dataset))
    append(dataset, 900)
    segment = update(dataset)
    assert rows_encoded(segment) == 900 + (400 if fault == "repeated" else 100)
    assert_holds_its_live_rows(dataset, segment.uuid, audits.MODEL)


def test_rows_without_a_vector_do_not_force_encoding(tmp_path):
    vectors = blobs(1100, 8)
    vectors[[5, 1005]] = np.nan
    dataset = lance.dataset(write(tmp_path, vectors[:1000]))
    options = {"training": model_near(vectors[6:1000]), "backend": "cpu"}
    commit(dataset, lance_cuvs.build_segment(dataset, "vector", **options))
    for rows in np.split(vectors[1000:], 2):
        insert(dataset, rows, np.arange(50) == 7)
        segment = update(dataset)
    assert (rows_encoded(segment), segment.report.resumed_rows) == (50, 48)


def test_the_largest_segments_model_replaces_a_stale_one(dataset):
    append(dataset, 100)
    with pytest.warns(lance_cuvs.ExistingIndexWarning):
        commit(dataset, build(dataset, training=audits.model(seed=3), fragment_ids=[4]))
    assert fingerprint(read_model(dataset)) == fingerprint(audits.MODEL)
    append(dataset, 1)
    assert rows_encoded(update(dataset)) == 101
    audits.optimize(dataset)  # which fails where models differ
    assert_right(dataset)


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@either_row_id
@pytest.mark.parametrize("lances_upkeep", [None, audits.add_a_delta, audits.optimize])
def test_new_rows_under_dot_get_right_codes_even_after_lances_upkeep(
    tmp_path, stable, lances_upkeep
):
    vectors = blobs(3000, 16)
    dataset = lance.dataset(write(tmp_path, vectors[:1000], enable_stable_row_ids=stable))
    options = {"metric_type": "dot", "num_partitions": 4, "num_sub_vectors": 8, "backend": "cpu"}
    commit(dataset, lance_cuvs.build_segment(dataset, "vector", max_iters=5, **options))

    def recall():
        search = {"nprobes": 4, "refine_factor": 10, "num_queries": 32, "backend": "cpu"}
        return lance_cuvs.evaluate_index(dataset, **search)["recall"][0].as_py()

    insert(dataset, vectors[1000:])
    if lances_upkeep:
        lances_upkeep(dataset)
        assert recall() < 0.9, "Lance has mended its upkeep, so drop lance_miscodes and the warning"
    assert update(dataset) and recall() > 0.95
    for change in (lambda dataset: dataset.delete("_rowid % 2 = 0"), audits.compact_deferred):
        change(dataset)
        assert update(dataset) is None


def test_a_few_wrong_codes_are_found_though_a_compaction_made_other_rows_the_newest(tmp_path):
    vectors = blobs(1010, 16)
    dataset = lance.dataset(write(tmp_path, vectors[:1000]))
    training = model_near(vectors, "dot", partitions=1)
    commit(dataset, lance_cuvs.build_segment(dataset, "vector", training=training, backend="cpu"))
    insert(dataset, vectors[1000:])
    audits.add_a_delta(dataset)
    dataset.delete("_rowid < 200")
    dataset.optimize.compact_files()
    audits.optimize(dataset)
    assert "wrong codes" in lance_cuvs.describe_index(dataset).reason
    assert_holds_its_live_rows(dataset, update(dataset).uuid, training, "vector")


def test_one_segment_can_be_asked_for(dataset):
    append(dataset)
    update(dataset)
    segment = update(dataset, max_segments=1)
    assert (segment_uuids(dataset), rows_encoded(segment)) == ([segment.uuid], 0)
    with pytest.raises(InvalidArgumentError, match="max_segments=4"):
        update(dataset, max_segments=4)


def test_a_multivector_index_is_updated(tmp_path):
    vectors = blobs(900, 8)
    rows = pa.table({"v": pa.ListArray.from_arrays(np.arange(0, 901, 3), vector_array(vectors))})
    dataset = lance.write_dataset(rows[:260], tmp_path)
    training = model_near(vectors, "cosine", sub_vectors=8)
    commit(dataset, build(dataset, training=training))
    for start in (260, 280):
        dataset.insert(rows[start : start + 20])
        update(dataset)
    counts = np.unique(read_index(dataset, NAME).row_ids, return_counts=True)[1]
    assert counts.tolist() == [3] * 300 and len(segment_uuids(dataset)) == 2


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
def test_an_index_whose_rows_all_went_is_replaced(dataset):
    dataset.delete("true")
    assert update(dataset) is None
    append(dataset, 100)
    assert [update(dataset).uuid] == segment_uuids(dataset)
    assert_right(dataset)


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("place", ["branch", "clone", "s3"])
def test_the_index_is_found_in_its_base_or_its_store(dataset, tmp_path, request, place):
    if place == "s3":
        s3 = request.getfixturevalue("s3")
        other = create(s3.uri("upkeep/d.lance"), storage_options=s3.options)
        commit(other, build(other))
    elif place == "branch":
        audits.lance_index(dataset)
        other = dataset.create_branch("b")
    else:
        other = dataset.shallow_clone(tmp_path / "clone", dataset.version)
    append(other, 900)
    assert update(other).report.resumed_rows == audits.ROWS
    assert_right(other)
    assert lance.dataset(dataset.uri).version == dataset.version


def drop(dataset):
    dataset.drop_index(NAME)


@pytest.mark.parametrize("change", [audits.lance_index, audits.optimize, drop])
def test_an_update_does_not_undo_what_happened_to_the_index_meanwhile(dataset, change):
    append(dataset)
    segment = lance_cuvs.update_segment(dataset, backend="cpu")
    change(dataset)
    with pytest.raises(InvalidSegmentError, match="call update_segment again"):
        segment.commit_options(dataset)


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@either_row_id
def test_an_earlier_update_saves_encoding_its_rows_again(tmp_path, stable):
    dataset = create(tmp_path, stable)
    append(commit(dataset, build(dataset)))
    earlier = lance_cuvs.update_segment(dataset, backend="cpu")
    audits.update_vectors(dataset)
    segment = update(dataset, earlier=earlier)
    assert (rows_encoded(segment), segment.report.resumed_rows) == (45, 45)
    earlier.discard()
    assert_right(dataset)


@pytest.mark.parametrize("change", [append, audits.compact, audits.rewrite_column])
def test_a_build_catches_up_at_its_commit(tmp_path, change):
    dataset = create(tmp_path)
    segment = build(dataset)
    change(dataset)
    dataset.checkout_latest()
    dataset.commit_existing_index_segments(**segment.commit_options(dataset, catch_up=True))
    assert unindexed(dataset) == 0
    assert_right(dataset)


@pytest.mark.parametrize("change", [audits.overwrite, audits.replace_column])
@pytest.mark.parametrize("is_forgotten", [False, True])
def test_a_build_does_not_catch_up_with_another_table_or_column(tmp_path, change, is_forgotten):
    dataset = create(tmp_path)
    audits.replace_column(dataset)  # the next column to be added then gets the same field id
    segment = build(dataset)
    change(dataset)
    if is_forgotten:
        append(lance.dataset(tmp_path))
        audits.clean_up(lance.dataset(tmp_path))
    with pytest.raises(InvalidSegmentError, match="cover nothing"):
        segment.commit_options(lance.dataset(tmp_path), catch_up=True)


@pytest.mark.parametrize("is_rewritten", [True, False], ids=["embedded again", "compacted"])
def test_rows_that_a_build_catches_up_with_count_as_new_only_if_they_are(tmp_path, is_rewritten):
    dataset = create(tmp_path)
    segment = build(dataset)
    if is_rewritten:
        rows = audits.table(np.arange(audits.ROWS), seed=9)
        dataset.merge_insert("id").when_matched_update_all().execute(rows)
    audits.compact(dataset)
    with warnings.catch_warnings(record=True, action="always") as caught:
        dataset.commit_existing_index_segments(**segment.commit_options(dataset, catch_up=True))
    assert any("written again" in str(each.message) for each in caught) == is_rewritten
    described = lance_cuvs.describe_index(dataset)
    expected = (audits.ROWS, "rebuild") if is_rewritten else (0, "none")
    assert (described.new_rows, described.advice) == expected


def test_catching_up_refuses_the_rows_that_the_build_would_have(tmp_path):
    dataset = create(tmp_path)
    segment = build(dataset, filter_nan=False)
    dataset.insert(audits.table(np.arange(1), 0).drop_columns("v"))
    with pytest.raises(lance_cuvs.InvalidDataError, match="is null"):
        segment.commit_options(dataset, catch_up=True)


def test_the_index_is_named_only_where_there_are_several(dataset):
    audits.scalar_index(dataset)
    with pytest.raises(
        InvalidArgumentError, match=r"no vector index 'id_idx'.*it has 'v_idx' on 'v'"
    ):
        read_model(dataset, name="id_idx")
    dataset.add_columns({"w": "v"})
    with pytest.raises(InvalidArgumentError, match="no vector index on column 'w'"):
        read_model(dataset, "w")
    dataset.create_index("w", "IVF_FLAT", num_partitions=1)
    with pytest.raises(InvalidArgumentError, match=r"several vector indexes.*'w_idx' on 'w'"):
        read_model(dataset)
    assert read_model(dataset, "W").index_type == read_model(dataset, name="w_idx").index_type
    assert read_model(dataset, "v").ivf_centroids() == audits.MODEL.ivf_centroids()


@pytest.mark.parametrize(
    ("index_type", "options", "cause"),
    [
        ("IVF_HNSW_SQ", {"ef_construction": 70_000}, "is past the limit"),
        ("IVF_PQ", {"num_sub_vectors": 2, "index_file_version": "Legacy"}, "legacy"),
        ("IVF_FLAT", {"train": False}, "untrained"),
    ],
)
def test_an_index_that_we_cannot_extend_is_refused(tmp_path, index_type, options, cause):
    dataset = create(tmp_path).create_index("v", index_type, num_partitions=2, **options)
    append(dataset)
    for call in (read_model, lance_cuvs.update_segment):
        with pytest.raises(InvalidModelError, match=cause):
            call(dataset)
