"""What is written is what Lance reads, and what it puts in its index."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest

import made_up
from lance_cuvs.artifact import Receipt, StoredArtifact
from lance_cuvs.model.trained import IvfPqTrainingOutput
from lance_cuvs.numerics.arrays import to_lists
from lance_cuvs.runtime.errors import InvalidArgumentError, InvalidArtifactError
from lance_cuvs.runtime.report import Report
from lance_oracle import read_index


def source(tmp_path, dtype="float32"):
    rows = made_up.SHARDS * made_up.SHARD_ROWS
    vectors = np.random.default_rng(0).normal(size=(rows, made_up.DIMENSION)).astype(dtype)
    return lance.write_dataset(pa.table({"vector": to_lists(vectors)}), tmp_path / "source.lance")


def assert_indexed(dataset, code_bytes=made_up.SUB_VECTORS):
    stored = read_index(lance.dataset(dataset.uri), "vector_idx")
    row_ids, partition_ids, codes = made_up.expected(code_bytes)
    np.testing.assert_array_equal(stored.row_ids, row_ids)
    np.testing.assert_array_equal(stored.partition_ids, partition_ids)
    np.testing.assert_array_equal(stored.codes, codes)


@pytest.mark.parametrize("num_bits", [8, 4])
@pytest.mark.parametrize(
    ("metric", "dtype"), [("l2", "float32"), ("cosine", "float16"), ("dot", "float64")]
)
def test_lance_stores_our_codes_unchanged(tmp_path, metric, dtype, num_bits):
    dataset, code_bytes = source(tmp_path, dtype), made_up.SUB_VECTORS * num_bits // 8
    training = made_up.training(metric=metric, num_bits=num_bits, dtype=dtype)
    made_up.built(tmp_path / "out", code_bytes, training=training)
    options = StoredArtifact.load(tmp_path / "out").index_options()
    dataset.create_index(**options)
    assert_indexed(dataset, code_bytes)
    assert dataset.stats.index_stats("vector_idx")["indices"][0]["metric_type"] == metric
    assert not {"sample_rate", "fragment_ids"} & options.keys()


def test_an_artifact_of_some_fragments_finalizes_as_a_segment(tmp_path):
    dataset = source(tmp_path)
    made_up.built(tmp_path / "out", origin=replace(made_up.ORIGIN, fragment_ids=(0,)))
    options = StoredArtifact.load(tmp_path / "out").index_options()
    assert options["fragment_ids"] == [0]
    segment = dataset.create_index_uncommitted(**options)
    dataset.commit_existing_index_segments("vector_idx", "vector", [segment])
    assert_indexed(dataset)


@pytest.mark.parametrize(
    "spelt",
    ["mydata", "data", "a b", "a%20b", "a#b?c", "é[1]", "x/../up", "./new/deep/", "~/home", "URI"],
)
def test_awkward_roots_finalize_and_keep_their_spelling(tmp_path, monkeypatch, spelt):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    spelt = (tmp_path / "a b#c").as_uri() if spelt == "URI" else spelt
    dataset = source(tmp_path)
    made_up.abandoned(spelt)
    artifact = made_up.built(spelt)
    assert artifact.uri == StoredArtifact.load(spelt).uri == spelt
    monkeypatch.chdir("/")
    artifact.check_files()
    dataset.create_index(**artifact.index_options())
    assert_indexed(dataset)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_artifact_finalizes(tmp_path, transfer):
    dataset = source(tmp_path)
    made_up.built(tmp_path / "out")
    transfer(tmp_path / "out", tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "out", ignore_errors=True)
    artifact = StoredArtifact.load(tmp_path / "elsewhere")
    artifact.check_files()
    dataset.create_index(**artifact.index_options())
    assert_indexed(dataset)


def test_lance_finalizes_the_new_codes_after_an_overwrite(tmp_path):
    dataset = source(tmp_path)
    old = made_up.built(tmp_path / "out", 2, training=made_up.training(num_bits=4))
    dataset.create_index(**old.index_options())
    new = made_up.built(tmp_path / "out", overwrite=True)
    dataset.create_index(**new.index_options(), replace=True)
    assert_indexed(dataset)
    with pytest.raises(InvalidArtifactError, match="replaced"):
        old.index_options()


def test_the_root_is_a_lance_dataset_holding_just_the_listed_files(tmp_path):
    artifact = made_up.built(tmp_path)
    dataset = lance.dataset(tmp_path)
    dataset.validate()
    made_up.assert_complete(dataset)
    assert [version["version"] for version in dataset.versions()] == [1]
    assert artifact.files == sorted(made_up.contents(tmp_path))
    for copy in (StoredArtifact.load(tmp_path), pickle.loads(pickle.dumps(artifact))):
        assert (copy.files, copy.report) == (artifact.files, artifact.report)
        assert (copy.origin, copy.shard_size) == (made_up.ORIGIN, made_up.SHARD_ROWS)
        assert copy.training.pq_codebook() == made_up.training().pq_codebook()


@pytest.mark.parametrize(
    ("partitions", "sizes"),
    [(1, [1, 0, 2]), (7, [0, 257, 65_537]), (65_536, [65_536, 65_537]), (70_000, [3, 270_000])],
)
def test_shards_come_back_stably_sorted_by_partition(tmp_path, partitions, sizes):
    given = [made_up.shard(i, rows=rows, partitions=partitions) for i, rows in enumerate(sizes)]
    for _, partition_ids, _ in given:
        partition_ids[-1:] = partitions - 1
    with made_up.opened(tmp_path, training=made_up.training(partitions=partitions)) as build:
        writer = pickle.loads(pickle.dumps(build.writer))

        def write(index):
            lent = [column.copy() for column in given[index]]
            receipt, counted = writer.write(index, *lent, source_rows=0, left_out={}, rechecked=0)
            for column, original in zip(lent, given[index], strict=True):
                np.testing.assert_array_equal(column, original)
            np.testing.assert_array_equal(counted, np.unique(given[index][1], return_counts=True))
            assert Receipt.from_dict(json.loads(json.dumps(asdict(receipt)))) == receipt
            build.record(receipt)

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(write, range(len(sizes))))
        artifact = build.commit(len(sizes), Report("cpu"))
    stored = list(artifact.shard_rows())
    assert [index for index, *_ in stored] == list(range(len(sizes)))
    for index, *columns in stored:
        order = np.argsort(given[index][1], kind="stable")
        for column, original in zip(columns, given[index], strict=True):
            np.testing.assert_array_equal(column, original[order], strict=True)
    fragments = lance.dataset(tmp_path).get_fragments()
    assert [fragment.count_rows() for fragment in fragments] == [rows for rows in sizes if rows]


def test_an_artifact_without_rows_is_an_empty_dataset(tmp_path):
    with made_up.opened(tmp_path / "out") as build:
        build.commit(0, Report("cpu")).download(tmp_path / "copy").check_files()
    assert lance.dataset(tmp_path / "copy").count_rows() == 0


def test_malformed_shards_are_refused(tmp_path):
    row_ids, partition_ids, codes = made_up.shard(0)
    with made_up.opened(tmp_path) as build:
        for columns in (
            (row_ids, partition_ids + 1, codes),
            (row_ids, partition_ids[1:], codes),
            (row_ids, partition_ids, codes[:, :2]),
            (row_ids.astype(np.int64), partition_ids, codes),
        ):
            with pytest.raises(InvalidArgumentError, match="must be"):
                made_up.write(build.writer, 0, columns)


def test_the_first_format_still_loads_and_finalizes(tmp_path):
    saved = Path(__file__).parent / "formats/1"
    model = IvfPqTrainingOutput.load(saved / "model.arrow")
    artifact = StoredArtifact.load(saved / "artifact")
    artifact.check_files()
    assert (model.metric_type, model.num_partitions, model.num_sub_vectors) == ("L2", 5, 4)
    assert artifact.training.pq_codebook() == model.pq_codebook()
    assert (artifact.origin, artifact.report.rows_indexed) == (made_up.ORIGIN, 300)
    dataset = source(tmp_path)
    dataset.create_index(**artifact.index_options())
    stored = read_index(lance.dataset(dataset.uri), "vector_idx")
    _, *columns = zip(*artifact.shard_rows(), strict=True)
    row_ids, partition_ids, codes = map(np.concatenate, columns)
    assert stored.row_ids.tolist() == list(range(300))
    np.testing.assert_array_equal(stored.partition_ids[row_ids], partition_ids)
    np.testing.assert_array_equal(stored.codes[row_ids], codes)


def test_the_fourth_format_still_loads():
    artifact = StoredArtifact.load(Path(__file__).parent / "formats/4")
    artifact.check_files()
    assert artifact.report.partition_sizes == np.bincount(made_up.expected()[1]).tolist()
