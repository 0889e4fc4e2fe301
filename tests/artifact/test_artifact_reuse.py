"""What a build resumes, returns, replaces or refuses to touch."""

import errno
import os
from dataclasses import replace

import lance
import numpy as np
import pyarrow as pa
import pytest

import made_up
from lance_cuvs.artifact import saved_training
from lance_cuvs.runtime.errors import ArtifactConflictError, StorageError
from made_up import ORIGIN

LATER = replace(ORIGIN, version=4, identity="later")
OTHER_WORK = {
    "another model": {"training": made_up.training(1)},
    "another column": {"origin": replace(ORIGIN, column="other")},
    "another source": {"origin": replace(ORIGIN, uri="/nowhere/else.lance")},
    "other fragment_ids": {"origin": replace(ORIGIN, fragment_ids=(0,))},
    "other data": {"origin": replace(ORIGIN, identity="recreated")},
    "version 3 of the source, not 4": {"origin": LATER},
}


def test_the_same_call_resumes_with_the_first_calls_shard_size(tmp_path):
    receipts = made_up.abandoned(tmp_path, [0, 2])
    respelt = replace(ORIGIN, uri="file:///nowhere/./source.lance/")
    with made_up.opened(tmp_path, shard_rows=7, origin=respelt) as build:
        assert (build.finished, build.receipts) == (None, receipts)
        assert build.shard_rows == made_up.SHARD_ROWS
        partition_ids = np.concatenate([made_up.shard(index)[1] for index in receipts])
        np.testing.assert_array_equal(build.partition_sizes, np.bincount(partition_ids))
        made_up.finish(build)
    made_up.assert_complete(lance.dataset(tmp_path))


def test_an_empty_shard_is_resumed_too(tmp_path):
    with made_up.opened(tmp_path) as build:
        receipt = made_up.write(build.writer, 0, made_up.shard(0, rows=0))
        build.record(receipt)
    with made_up.opened(tmp_path) as build:
        assert build.receipts == {0: receipt}


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-9] + b"x" + data[-8:]]
)
@pytest.mark.parametrize("victim", ["data/*-000002-*", "*/receipts/*", "*/model*"])
def test_damage_to_unfinished_work_costs_only_the_damaged_shard(tmp_path, victim, damage):
    made_up.abandoned(tmp_path, [0, 2])
    (path,) = tmp_path.glob(victim)
    path.write_bytes(damage(path.read_bytes()))
    with made_up.opened(tmp_path) as build:
        assert list(build.receipts) == ([0, 2] if "model" in victim else [0])
        assert build.partition_sizes.sum() == len(build.receipts) * made_up.SHARD_ROWS
        build.record(made_up.write(build.writer, 2))
    with made_up.opened(tmp_path) as build:
        assert list(build.receipts) == [0, 2]
        assert build.partition_sizes.sum() == 2 * made_up.SHARD_ROWS
        made_up.finish(build).check_files()
    made_up.assert_complete(lance.dataset(tmp_path))


def test_work_on_an_older_version_is_finished_at_that_version(tmp_path):
    receipts = made_up.abandoned(tmp_path)
    for gone_or_changed in ({}, {3: replace(ORIGIN, identity="recreated")}):
        with pytest.raises(ArtifactConflictError, match="version 3"):
            made_up.opened(tmp_path, origin=LATER, origin_at=gone_or_changed.get)
    with made_up.opened(tmp_path, origin=LATER, origin_at={3: ORIGIN}.get) as build:
        assert (build.origin, build.receipts) == (ORIGIN, receipts)
        assert made_up.finish(build).origin == ORIGIN
    with pytest.raises(ArtifactConflictError, match="version 3"):
        made_up.opened(tmp_path, origin=LATER, origin_at={3: ORIGIN}.get)


@pytest.mark.parametrize("earlier", [made_up.abandoned, made_up.built])
@pytest.mark.parametrize("difference", OTHER_WORK)
def test_other_work_is_never_reused_and_goes_only_with_overwrite(tmp_path, earlier, difference):
    earlier(tmp_path)
    before = made_up.contents(tmp_path)
    with pytest.raises(ArtifactConflictError, match=f"{difference}.*overwrite=True"):
        made_up.opened(tmp_path, **OTHER_WORK[difference])
    assert made_up.contents(tmp_path) == before
    with made_up.opened(tmp_path, overwrite=True, **OTHER_WORK[difference]) as build:
        assert (build.finished, build.receipts) == (None, {})
        artifact = made_up.finish(build)
    assert artifact.files == sorted(made_up.contents(tmp_path))


def test_a_damaged_plan_needs_overwrite(tmp_path):
    made_up.abandoned(tmp_path)
    (tmp_path / "_lance_cuvs/plan.json").write_text("")
    with pytest.raises(ArtifactConflictError, match=r"damaged.*overwrite=True"):
        made_up.opened(tmp_path)
    made_up.built(tmp_path, overwrite=True).check_files()


def test_a_finished_artifact_is_returned_as_it_is_unless_overwritten(tmp_path):
    first = made_up.built(tmp_path)
    before = made_up.contents(tmp_path)
    with made_up.opened(tmp_path) as build:
        assert (build.finished.files, build.finished.report) == (first.files, first.report)
        assert made_up.contents(tmp_path) == before
    assert made_up.built(tmp_path, overwrite=True).files != first.files


def test_the_model_of_finished_or_unfinished_work_is_offered(tmp_path):
    assert saved_training(tmp_path / "out", None) is None
    for work in (made_up.abandoned, made_up.built):
        work(tmp_path / "out")
        saved = saved_training(tmp_path / "out", None)
        assert saved.to_model().fingerprint() == made_up.training().to_model().fingerprint()


@pytest.mark.parametrize("earlier", [lambda _: None, made_up.abandoned, made_up.built])
@pytest.mark.parametrize("name", ["notes.txt", ".hidden", "data/0.lance", "_lance_cuvs/mine.json"])
def test_foreign_files_are_always_refused(tmp_path, earlier, name):
    earlier(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    for overwrite in (False, True):
        with pytest.raises(ArtifactConflictError, match=name):
            made_up.opened(tmp_path, overwrite=overwrite)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_file_a_dataset_and_a_link_are_foreign(tmp_path):
    (tmp_path / "file").write_text("mine")
    lance.write_dataset(pa.table({"a": pa.array([], pa.int8())}), tmp_path / "dataset")
    (tmp_path / "linked").mkdir()
    (tmp_path / "empty").mkdir()
    (tmp_path / "linked/data").symlink_to(tmp_path / "empty")
    before = sorted(tmp_path.rglob("*"))
    for name in ("file", "dataset", "linked"):
        with pytest.raises(ArtifactConflictError, match="empty directory"):
            made_up.opened(tmp_path / name, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_file_that_appears_during_the_build_is_left_alone(tmp_path):
    with made_up.opened(tmp_path) as build:
        (tmp_path / "data").mkdir()
        (tmp_path / "data/mine.lance").write_text("mine")
        made_up.finish(build)
    assert (tmp_path / "data/mine.lance").read_text() == "mine"


@pytest.mark.parametrize("source", ["sets/source", "link", "URI"])
@pytest.mark.parametrize(
    ("spelt", "relation"),
    [
        ("sets/source/", "is"),
        ("link", "is"),
        ("sets/source/new/deep", "lies inside"),
        ("new/../link/new", "lies inside"),
        ("link/data/new", "lies inside"),
        ("big-disk/new", "lies inside"),
        ("sets", "contains"),
        ("link/..", "contains"),
    ],
)
def test_a_place_that_overlaps_the_source_is_refused(
    tmp_path, monkeypatch, source, spelt, relation
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sets/source").mkdir(parents=True)
    (tmp_path / "big-disk").mkdir()
    (tmp_path / "sets/source/data").symlink_to(tmp_path / "big-disk")
    (tmp_path / "link").symlink_to("sets/source")
    origin = replace(ORIGIN, uri=(tmp_path / "sets/source").as_uri() if source == "URI" else source)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(ArtifactConflictError, match=f"{relation} the source"):
        made_up.opened(spelt, origin=origin, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before
    with made_up.opened("sets/source.artifact", origin=origin) as beside:
        assert beside.writer.reachable()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_is_named_with_the_remedy(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(StorageError, match=r"has no locks.*option flock"):
        made_up.built(tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
