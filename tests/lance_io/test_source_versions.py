import pickle
import shutil
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest
from source_reads import assert_holds, assert_matches_lance, read_all, take_all

from histories import vector_array
from lance_cuvs.lance_io.source import Source
from lance_cuvs.runtime.errors import InvalidArgumentError, StorageError


def table(rows, seed=0):
    values = np.random.default_rng(seed).standard_normal((rows, 64), np.float32)
    return pa.table({"v": vector_array(values), "w": vector_array(-values)})


@pytest.fixture
def dataset(tmp_path):
    return lance.write_dataset(table(30), tmp_path / "data", max_rows_per_file=10)


def test_the_version_stays_pinned_while_the_callers_handle_writes(dataset):
    sources = [Source.open(dataset, "v"), Source.open(dataset.uri, "v")]
    dataset.delete("_rowid < 5")
    dataset.insert(table(3))
    for source in [*sources, *pickle.loads(pickle.dumps(sources))]:
        assert (source.version, source.snapshot.reopened().version) == (1, 3)
        assert len(read_all(source).row_ids) == source.num_rows == 30
        assert source.at_version(2).num_rows == 25
    assert Source.open(dataset.checkout_version(2), "v").version == 2
    with pytest.raises(StorageError, match="version 9"):
        sources[0].at_version(9)


def test_a_handles_default_scan_options_hide_no_rows(dataset):
    handle = lance.dataset(dataset.uri, default_scan_options={"filter": "_rowid < 2", "limit": 1})
    handle.delete("_rowid = 5")
    assert len(read_all(Source.open(handle, "v")).row_ids) == 29


def test_a_handle_on_a_branch_reads_that_branch_in_any_process(dataset):
    lance.write_dataset(table(4, seed=1), dataset.create_branch("trial/a"), mode="append")
    dataset.insert(table(4, seed=2))
    branch = dataset.checkout_version(("trial/a", 2))
    assert assert_matches_lance(branch, "v") == {"scanner": 30, "pages": 4}
    source = Source.open(branch, "v")
    assert source.identity != Source.open(dataset, "v").identity
    assert Source.open(source.uri, "v").identity == source.identity
    expected = read_all(source)
    copy = pickle.loads(pickle.dumps(source))
    assert_holds(read_all(copy), expected.row_ids, expected.vectors, [])
    dataset.insert(table(1))
    assert copy.snapshot.reopened().version == source.snapshot.reopened().version == 2


def test_a_dataset_in_memory_is_read_through_its_handle():
    assert assert_matches_lance(lance.write_dataset(table(30), "memory://"), "v") == {"scanner": 30}


def test_every_spelling_of_a_path_is_the_same_source(tmp_path, monkeypatch):
    path = tmp_path / "é %20#?[x]"
    lance.write_dataset(table(30), path)
    (tmp_path / "link").symlink_to(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    spellings = [path, path.as_uri(), f"{path}/", path.name, f"x/../{path.name}", f"~/{path.name}"]
    sources = [Source.open(each, "v") for each in (*spellings, lance.dataset(path.name), "link")]
    monkeypatch.chdir("/")
    assert {source.uri for source in sources[:-1]} == {str(path)}
    assert len({source.identity for source in sources}) == 1
    for source in sources:
        assert read_all(pickle.loads(pickle.dumps(source))).paths == {"pages": 30}


def test_a_relative_handle_is_not_confused_with_another_dataset(tmp_path, monkeypatch):
    for name in "ab":
        lance.write_dataset(table(3), tmp_path / name / "data")
    monkeypatch.chdir(tmp_path / "a")
    handle = lance.dataset("data")
    monkeypatch.chdir(tmp_path / "b")
    with pytest.raises(InvalidArgumentError, match="absolute path"):
        Source.open(handle, "v")


def test_identity_differs_whenever_the_rows_could(dataset):
    first = Source.open(dataset, "v")
    sources = [first, Source.open(dataset, "w"), Source.open(dataset, "v", fragment_ids=[0])]
    sources.append(Source.open(dataset, "v", fragment_ids=[1]))
    dataset.delete("_rowid = 1")
    sources.append(Source.open(dataset, "v"))
    assert sources[-1].at_version(1).identity == first.identity
    shutil.rmtree(dataset.uri)
    sources.append(
        Source.open(lance.write_dataset(table(30), dataset.uri, max_rows_per_file=10), "v")
    )
    assert len({source.identity for source in sources}) == len(sources)


def test_a_worker_refuses_a_dataset_that_was_removed_or_recreated(dataset):
    pickled = pickle.dumps(Source.open(dataset, "v"))
    shutil.rmtree(dataset.uri)
    with pytest.raises(StorageError, match="cannot find version 1"):
        read_all(pickle.loads(pickled))
    lance.write_dataset(table(30, seed=1), dataset.uri, max_rows_per_file=10)
    with pytest.raises(StorageError, match="cannot find version 1"):
        read_all(pickle.loads(pickled))


def test_a_pickle_does_not_grow_with_the_fragments(tmp_path):
    sizes = []
    for name, rows in (("a", 1), ("b", 100)):
        source = Source.open(
            lance.write_dataset(table(rows), tmp_path / name, max_rows_per_file=1), "v"
        )
        read_all(source)
        sizes.append(len(pickle.dumps(source)))
    assert sizes[1] < sizes[0] + 16


@pytest.mark.parametrize("where", [".", "absent", "data/data"])
def test_a_missing_dataset_is_named(dataset, tmp_path, where):
    with pytest.raises(InvalidArgumentError, match=f"no Lance dataset at {tmp_path}"):
        Source.open(tmp_path / where, "v")


@pytest.mark.parametrize("uri", [None, "", table(1), Path("s3://bucket/data")], ids=type)
def test_what_is_not_a_location_is_refused(uri):
    with pytest.raises(InvalidArgumentError, match="pass"):
        Source.open(uri, "v")


def test_fragment_ids_choose_fragments_in_dataset_order(dataset):
    source = Source.open(dataset, "v", fragment_ids=np.array([2, 0]))
    assert (source.fragment_ids, source.num_rows) == ((0, 2), 20)
    assert (read_all(source).row_ids >> np.uint64(32)).tolist() == [0] * 10 + [2] * 10
    assert take_all(source, [9, 10]).row_ids.tolist() == [9, 2 << 32]


@pytest.mark.parametrize(
    ("fragment_ids", "message"),
    [
        ([], "is empty"),
        ([1, 1], r"repeats \[1\]"),
        ([0, 7], r"holds \[7\].*are \[0, 1, 2\]"),
        ([-1], "-1"),
        ([0.0], "whole number"),
        ([True], "whole number"),
        (1, "must be a list"),
        ("01", "must be a list"),
    ],
)
def test_bad_fragment_ids_are_refused(dataset, fragment_ids, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Source.open(dataset, "v", fragment_ids=fragment_ids)


def test_empty_fragments_and_datasets_give_no_work(dataset):
    fragments = [each.metadata for each in dataset.get_fragments()]
    empty = lance.fragment.FragmentMetadata(3, [], 0)
    operation = lance.LanceOperation.Overwrite(dataset.lance_schema, [fragments[0], empty])
    dataset = lance.LanceDataset.commit(dataset, operation, read_version=1)
    source = Source.open(dataset, "v")
    assert [span.rows for shard in source.shards(99) for span in shard] == [10]
    assert len(take_all(source, [0, 9]).row_ids) == 2
    dataset.delete("true")
    source = Source.open(dataset, "v")
    assert (source.num_vectors, source.shards(9), source.pick(np.arange(0), 9)) == (0, [], [])
