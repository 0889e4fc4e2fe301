"""Damaged files and wrong codes are noticed and mended, and never copied."""

import json
import os
import shutil
import tracemalloc
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest

import audits
import lance_cuvs
from histories import vector_array
from lance_cuvs import describe_index
from lance_cuvs.cli import main
from lance_cuvs.index import opened
from lance_cuvs.lance_io import storage
from samples import INDEX_TYPES, blobs, model_near, write
from upkept import assert_holds_its_live_rows, rows_encoded, update


@pytest.fixture
def run(capfd):
    def run(command, dataset, *words):
        capfd.readouterr()
        assert main([command, dataset.uri, "--backend=cpu", "--json", *words]) == 0
        dataset.checkout_latest()
        return json.loads(capfd.readouterr().out)

    return run


def file_of(dataset, name="auxiliary.idx", segment=0):
    (index,) = (each for each in dataset.describe_indices() if each.name == "v_idx")
    return Path(dataset.uri, "_indices", index.segments[segment].uuid, name)


def overwrite(path, start, content):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(content)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def zero(path):
    overwrite(path, 0, bytes(path.stat().st_size))


def zero_but_the_footer(path):
    overwrite(path, 0, bytes(path.stat().st_size - 40))


def insert(dataset, vectors):
    dataset.insert(pa.table({"v": vector_array(vectors)}))
    return dataset


@pytest.mark.pairwise
@pytest.mark.parametrize("has_new_rows", [False, True])
@pytest.mark.parametrize("builder", ["ours", "lance"])
@pytest.mark.parametrize("name", ["index.idx", "auxiliary.idx"])
@pytest.mark.parametrize("damage", [os.remove, cut, zero, zero_but_the_footer])
def test_an_index_that_cannot_be_searched_is_noticed_and_rebuilt(
    tmp_path, run, damage, name, builder, has_new_rows
):
    dataset = audits.create(tmp_path)
    audits.commit(dataset, audits.build(dataset)) if builder == "ours" else audits.lance_index(
        dataset
    )
    if has_new_rows:
        audits.append(dataset)
    damage(file_of(dataset, name))
    said = run("status", dataset)
    assert said["advice"] == "rebuild" and "is damaged" in said["reason"]
    with pytest.raises(lance_cuvs.InvalidModelError, match="is damaged"):
        update(lance.dataset(tmp_path))
    mended = run("index", dataset)
    assert (mended["action"], mended["model"]["num_sub_vectors"]) == ("rebuild", audits.DIMENSION)
    assert builder == "lance" or mended["model"]["num_partitions"] == 4
    audits.assert_right(lance.dataset(tmp_path))
    assert run("index", dataset)["action"] == "none"


@pytest.mark.parametrize("segment", [0, 1])
def test_a_lost_segment_is_encoded_again_with_the_model_of_another(tmp_path, run, segment):
    dataset = audits.create(tmp_path)
    audits.commit(dataset, audits.build(dataset))
    audits.append(dataset, 10)
    update(dataset)
    shutil.rmtree(file_of(dataset, segment=segment).parent)
    assert run("status", dataset)["advice"] == run("index", dataset)["action"] == "update"
    audits.assert_right(lance.dataset(tmp_path))
    assert lance_cuvs.read_model(dataset).pq_codebook() == audits.MODEL.pq_codebook()


def test_a_store_that_fails_is_not_taken_for_damage(tmp_path, monkeypatch):
    dataset = audits.create(tmp_path)
    audits.commit(dataset, audits.build(dataset))
    read, calls = storage.LocalFolder.read_range, []

    def failing_after_the_footers(*arguments):
        calls.append(arguments)
        if len(calls) > 2:
            raise OSError("Service Unavailable")
        return read(*arguments)

    monkeypatch.setattr(storage.LocalFolder, "read_range", failing_after_the_footers)
    with pytest.raises(lance_cuvs.StorageError, match="Service Unavailable"):
        describe_index(dataset)


def test_changed_centroids_are_not_taken_for_the_model(tmp_path):
    dataset = audits.create(tmp_path)
    audits.commit(dataset, audits.build(dataset))
    overwrite(file_of(dataset, "index.idx"), 64, bytes(4))
    assert describe_index(dataset).advice == "rebuild"


@pytest.mark.parametrize("content", [bytes(8192), b"\xff" * 64], ids=["zeros", "NaN"])
@pytest.mark.parametrize("name", ["index.idx", "auxiliary.idx"])
def test_an_overwritten_model_of_lances_is_not_carried_on(tmp_path, name, content):
    vectors = blobs(1000, 64)
    theirs = model_near(vectors, partitions=64)
    dataset = lance.dataset(write(tmp_path, vectors, column="v")).create_index(
        "v", "IVF_PQ", num_sub_vectors=4, ivf_centroids=theirs.ivf_centroids(),
        pq_codebook=theirs.pq_codebook(),
    )  # fmt: skip
    assert describe_index(dataset).advice == "none"
    model, path = theirs.to_model(), file_of(dataset, name)
    values = model.centroids if name == "index.idx" else model.codebook
    overwrite(path, path.read_bytes().index(values.tobytes()), content)
    assert describe_index(dataset).advice == "rebuild"


@pytest.mark.parametrize("share", [0, 0.5])
def test_zeros_among_codes_that_lance_wrote_are_noticed_with_no_new_rows(
    tmp_path, run, index_type, share
):
    vectors = blobs(6000, 64)
    dataset = lance.dataset(write(tmp_path, vectors, column="v", max_rows_per_file=2000))
    training = model_near(vectors, sub_vectors=32, index_type=index_type)
    audits.compact(audits.commit(dataset, audits.build(dataset, training=training)))
    assert describe_index(dataset).advice == "none"
    overwrite(path := file_of(dataset), int(share * path.stat().st_size), bytes(16384))
    assert "is damaged" in run("status", dataset)["reason"]
    mended = run("index", dataset)
    assert_holds_its_live_rows(dataset, mended["uuid"], lance_cuvs.read_model(dataset))


@pytest.mark.pairwise
@pytest.mark.parametrize("place", ["ids", "codes"])
@pytest.mark.parametrize("rewrite", ["compaction", "merge"])
@pytest.mark.parametrize("index_type", INDEX_TYPES)
def test_zeros_are_still_noticed_once_lance_has_copied_them(
    tmp_path, run, index_type, rewrite, place
):
    vectors = blobs(3010, 64)
    dataset = lance.dataset(write(tmp_path, vectors[:3000], column="v", max_rows_per_file=1000))
    training = model_near(vectors, sub_vectors=32, index_type=index_type)
    audits.commit(dataset, audits.build(dataset, training=training))
    overwrite(file_of(dataset), {"ids": 0, "codes": 32768}[place], bytes(4096))
    if rewrite == "compaction":
        audits.compact(dataset)
    else:
        insert(dataset, vectors[3000:]).optimize.optimize_indices(num_indices_to_merge=1)
    mended = run("index", dataset)
    assert "is damaged" in mended["reason"]
    assert_holds_its_live_rows(dataset, mended["uuid"], lance_cuvs.read_model(dataset))


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("fault", ["damaged", "wrong codes"])
def test_faults_are_found_after_a_compaction_that_defers_remapping(tmp_path, run, fault):
    vectors = blobs(1500, 64)
    dataset = lance.dataset(write(tmp_path, vectors[:1200], column="v", max_rows_per_file=400))
    kind = {"index_type": "IVF_FLAT"} if fault == "damaged" else {"metric": "dot"}
    audits.commit(dataset, audits.build(dataset, training=model_near(vectors, **kind)))
    insert(dataset, vectors[1200:]).optimize.optimize_indices(num_indices_to_merge=1)
    audits.compact(dataset, deferred=True)
    if fault == "damaged":
        assert describe_index(dataset).advice == "none"
        overwrite(file_of(dataset), 65536, bytes(4096))
    assert fault in run("index", dataset)["reason"]
    assert describe_index(dataset).advice == "none"


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize(("index_type", "metric"), [("IVF_RQ", "l2"), ("IVF_PQ", "dot")])
def test_a_segment_of_lances_with_no_valid_row_is_updated(tmp_path, run, index_type, metric):
    vectors = blobs(900, 32)
    dataset = lance.dataset(write(tmp_path, vectors[:600], column="v"))
    training = model_near(vectors, metric, index_type=index_type)
    audits.commit(dataset, audits.build(dataset, training=training))
    dataset.insert(pa.table({"v": pa.nulls(10, dataset.schema.field("v").type)}))
    dataset.optimize.optimize_indices(num_indices_to_merge=0)
    assert run("status", dataset)["advice"] == "none"
    mended = run("index", insert(dataset, vectors[600:]), "--max-segments=1")
    assert_holds_its_live_rows(dataset, mended["uuid"], training)


def test_copies_so_near_a_centroid_that_lance_gives_no_code_are_no_damage(tmp_path):
    vectors = blobs(2000, 32)
    centroids = vectors[:4] + np.float32(1e-6)
    vectors[300:] = vectors[0]
    dataset = lance.dataset(write(tmp_path, vectors, column="v")).create_index(
        "v", "IVF_RQ", ivf_centroids=centroids, num_bits=5
    )
    assert opened.OpenIndex.open(dataset, None, None, None).largest.signs().partitions_with_zeros
    assert describe_index(dataset).advice == "none"


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("kind", ["constant columns", "few distinct rows", "zero rows"])
def test_zeros_that_the_data_explains_are_no_damage(tmp_path, index_type, kind):
    vectors = blobs(2000, 128)
    if kind == "constant columns":
        vectors[:, -16:] = 0.5
    elif kind == "few distinct rows":
        vectors = np.tile(vectors[:40], (50, 1))
    else:
        vectors[:1000] = 0
    dataset = lance.dataset(write(tmp_path, vectors, column="v", max_rows_per_file=1000))
    options = {"index_type": index_type, "num_partitions": 40, "max_iters": 3}
    audits.compact(audits.commit(dataset, audits.build(dataset, training=None, **options)))
    assert describe_index(dataset).advice == "none"


def test_a_damaged_index_with_too_few_rows_to_rebuild_it_is_to_be_dropped(tmp_path, capfd):
    dataset = audits.create(tmp_path)
    audits.commit(dataset, audits.build(dataset)).delete("id > 100")
    os.remove(file_of(dataset))
    assert main(["index", str(tmp_path), "--backend=cpu"]) == 1
    assert "drop_index('v_idx')" in capfd.readouterr().err


def test_each_day_other_pages_are_checked_until_all_have_been(tmp_path, monkeypatch):
    monkeypatch.setattr("lance_cuvs.build.writing_plan._PAGE_BYTES", 2048)
    monkeypatch.setattr("lance_cuvs.segment.stored._TURN_BYTES", 8192)
    dataset = lance.dataset(write(tmp_path, blobs(400, 16), column="v"))
    audits.commit(dataset, audits.build(dataset, training=None, index_type="IVF_FLAT"))
    overwrite(file_of(dataset), 10_000, b"x")
    advice = []
    for day in range(4):
        monkeypatch.setattr(opened.time, "time", lambda day=day: 86_400 * day)
        advice.append(describe_index(dataset).advice)
    assert sorted(advice) == ["none", "none", "none", "update"]


@pytest.mark.pairwise
@pytest.mark.parametrize("builder", ["ours", "lance"])
@pytest.mark.parametrize(
    "content", [bytes(8192), np.random.default_rng(0).bytes(8192)], ids=["0", "?"]
)
@pytest.mark.parametrize("index_type", ["IVF_PQ", "IVF_RQ", "IVF_SQ", "IVF_FLAT"])
def test_an_update_copies_no_damaged_code(tmp_path, monkeypatch, index_type, content, builder):
    monkeypatch.setattr(opened.OpenIndex, "damaged", {})  # as on a day that checks other pages
    vectors = blobs(1230, 64)
    dataset = lance.dataset(write(tmp_path, vectors[:1200], column="v"))
    training = model_near(vectors, sub_vectors=32, index_type=index_type)
    audits.commit(dataset, audits.build(dataset, training=training))
    if builder == "lance":  # which writes the files anew
        dataset.delete("_rowid = 0")
        audits.compact(dataset, materialize_deletions_threshold=0)
    # Lance puts the codebook first, and we put it last.
    share = 0.75 if (builder, index_type) == ("lance", "IVF_PQ") else 0.25
    overwrite(path := file_of(dataset), int(share * path.stat().st_size), content)
    segment = update(insert(dataset, vectors[1200:]), max_segments=1)
    assert rows_encoded(segment) == dataset.count_rows()
    assert_holds_its_live_rows(dataset, segment.uuid, training)


@pytest.mark.parametrize("is_compacted", [False, True])
@pytest.mark.parametrize("near", range(3))
def test_a_few_wrong_codes_are_found_in_any_partition(tmp_path, near, is_compacted):
    vectors = blobs(6400, 32)
    dataset = lance.dataset(write(tmp_path, vectors, column="v", max_rows_per_file=3200))
    sizes = {"num_partitions": 64, "num_sub_vectors": 8, "max_iters": 3}
    with pytest.warns(lance_cuvs.QualityWarning, match="optimize_indices .* wrong codes"):
        audits.commit(dataset, audits.build(dataset, training=None, metric_type="dot", **sizes))
    insert(
        dataset, vectors[near] + np.random.default_rng(near).normal(0, 0.05, (60, 32)).astype("f4")
    )
    dataset.optimize.optimize_indices(num_indices_to_merge=1)
    if is_compacted:  # the first fragment's rows then have the highest ids
        dataset.delete("_rowid < 400")
        audits.compact(dataset, target_rows_per_fragment=50)
    assert "wrong codes" in describe_index(dataset).reason
    segment = update(dataset)
    assert_holds_its_live_rows(dataset, segment.uuid, segment.training)
    assert describe_index(dataset).advice == "none"


def test_looking_for_wrong_codes_decodes_no_whole_partition(tmp_path):
    vectors = blobs(20_000, 128)
    dataset = lance.dataset(write(tmp_path, vectors, column="v"))
    theirs = model_near(vectors, "dot", partitions=2, sub_vectors=8)
    dataset.create_index(
        "v", "IVF_PQ", metric="dot", num_sub_vectors=8, ivf_centroids=theirs.ivf_centroids(),
        pq_codebook=theirs.pq_codebook(),
    )  # fmt: skip
    assert describe_index(dataset).advice == "none"
    tracemalloc.start()
    describe_index(dataset)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < vectors.nbytes / 2


def test_an_index_whose_codebook_is_in_its_json_is_updated(tmp_path, run):
    """The sample is 300 rows of `audits.vectors`, indexed by pylance 0.25.2."""
    sample = Path(__file__).parent / "samples/0.25.2.lance"
    dataset = lance.dataset(shutil.copytree(sample, tmp_path / "table"))
    audits.append(dataset)
    assert run("status", dataset)["advice"] == run("index", dataset)["action"] == "update"
    audits.assert_right(dataset)
    assert audits.unindexed(dataset) == 0
