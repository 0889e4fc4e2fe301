"""Models and artifacts on a real S3 server."""

import pickle
import traceback
from contextlib import ExitStack
from dataclasses import replace

import lance
import numpy as np
import pytest

import made_up
from lance_cuvs.artifact import StoredArtifact, locks, saved_training
from lance_cuvs.lance_io import storage
from lance_cuvs.model.trained import IvfPqTrainingOutput
from lance_cuvs.runtime.errors import ArtifactConflictError, InvalidArtifactError, StorageError
from lance_cuvs.runtime.report import DeviceReport, Report


@pytest.fixture
def uri(s3, tmp_path):
    return s3.uri(f"{tmp_path.name}/artifact")


def names(s3, uri):
    return sorted(storage.RemoteFolder(uri, s3.options).names())


@pytest.mark.parametrize("name", ["model", "a b/c%20d é#1"])
def test_a_model_is_saved_and_loaded(s3, name):
    assert storage.read_file(s3.uri(name), s3.options) is None
    made_up.training().save(s3.uri(name), storage_options=s3.options)
    loaded = IvfPqTrainingOutput.load(s3.uri(name), storage_options=s3.options)
    assert loaded.ivf_centroids() == made_up.training().ivf_centroids()


@pytest.mark.parametrize("suffix", ["", "/", " a%20b é"])
def test_a_build_resumes_commits_and_downloads(s3, uri, tmp_path, suffix):
    uri += suffix
    receipts = made_up.abandoned(uri, storage_options=s3.options)
    assert saved_training(uri, s3.options).num_partitions == made_up.PARTITIONS
    with pytest.raises(InvalidArtifactError, match="unfinished"):
        StoredArtifact.load(uri, s3.options)
    with pytest.raises(ValueError, match="not found"):
        lance.dataset(uri, storage_options=s3.options)

    with made_up.opened(uri, storage_options=s3.options) as build:
        assert build.receipts == receipts
        assert build.partition_sizes.sum() == 2 * made_up.SHARD_ROWS
        writer = pickle.loads(pickle.dumps(build.writer))
        assert writer.reachable()
        made_up.write(writer, 0)
        made_up.finish(build)

    artifact = made_up.built(uri, storage_options=s3.options)
    assert artifact.files == names(s3, uri)
    made_up.assert_complete(lance.dataset(uri, storage_options=s3.options))
    assert sum(len(row_ids) for _, row_ids, _, _ in artifact.shard_rows()) == 300
    assert not artifact.is_local
    with pytest.raises(InvalidArtifactError, match="download"):
        artifact.index_options()
    local = artifact.download(tmp_path)
    assert local.index_options()["precomputed_shuffle_buffers_path"] == str(tmp_path / "data")
    made_up.assert_complete(lance.dataset(tmp_path))


def test_a_shard_of_many_blocks_is_checked_and_overwritten(s3, uri):
    with made_up.opened(uri, storage_options=s3.options) as build:
        receipt = made_up.write(build.writer, 0, made_up.shard(0, rows=700_000))
        build.record(receipt)
        artifact = build.commit(1, Report("cpu"))
    artifact.check_files()
    data = np.frombuffer(storage.read_file(f"{uri}/{receipt.file.name}", s3.options), "u1").copy()
    data[9_000_000] ^= 1
    storage.write_file(f"{uri}/{receipt.file.name}", data.tobytes(), s3.options)
    with pytest.raises(InvalidArtifactError, match="altered"):
        artifact.check_files()
    assert made_up.built(uri, storage_options=s3.options, overwrite=True).files == names(s3, uri)


def test_no_key_reaches_a_file_a_report_or_a_repr(s3, uri, tmp_path):
    keys = [s3.options["aws_access_key_id"], s3.options["aws_secret_access_key"]]
    origin = replace(made_up.ORIGIN, uri=f"s3://{keys[0]}:{keys[1]}@tests/source?token={keys[1]}")
    report = Report("cpu", [DeviceReport("0", "cpu", failure=str(keys))], notes=[str(keys)])
    with made_up.opened(uri, storage_options=s3.options, origin=origin) as build:
        artifact = build.commit(0, report)
        seen = [repr(each) for each in (build, build.writer, artifact, artifact.report)]
    artifact.download(tmp_path)
    assert artifact.origin.uri == "s3://tests/source"
    assert not [key for key in keys if key in str([seen, made_up.contents(tmp_path)])]


@pytest.mark.parametrize("wrong", ["aws_access_key_id", "aws_secret_access_key"])
def test_refused_keys_are_a_storage_error_that_does_not_quote_them(s3, uri, wrong):
    options = s3.options | {wrong: "mistyped-key", "client_max_retries": "0"}
    for attempt in (
        lambda: made_up.opened(uri, storage_options=options),
        lambda: StoredArtifact.load(uri, options),
        lambda: storage.read_file(uri, options),
        lambda: storage.write_file(uri, b"data", options),
    ):
        with pytest.raises(StorageError, match=uri) as caught:
            attempt()
        text = "".join(traceback.format_exception(caught.value))
        assert options["aws_access_key_id"] not in text
        assert options["aws_secret_access_key"] not in text


def test_foreign_objects_are_refused_but_neighbours_are_not(s3, uri):
    storage.write_file(f"{uri}-2/notes.txt", b"mine", s3.options)
    made_up.built(uri, storage_options=s3.options)
    with pytest.raises(ArtifactConflictError, match=r"notes\.txt"):
        made_up.opened(f"{uri}-2", storage_options=s3.options, overwrite=True)
    assert names(s3, f"{uri}-2") == ["notes.txt"]


@pytest.mark.parametrize("name", ["sets/source", "sets/source/", "sets/source/in", "sets", ""])
def test_a_prefix_that_overlaps_the_source_is_refused(s3, name):
    origin = replace(made_up.ORIGIN, uri=s3.uri("sets/source"))
    with pytest.raises(ArtifactConflictError, match="source dataset"):
        made_up.opened(s3.uri(name), storage_options=s3.options, origin=origin, overwrite=True)


def test_a_live_build_keeps_another_out(s3, uri):
    with made_up.opened(uri, storage_options=s3.options) as build:
        with pytest.raises(ArtifactConflictError, match="Another build"):
            made_up.opened(uri, storage_options=s3.options, overwrite=True)
        made_up.finish(build).check_files()


def test_a_silent_build_is_taken_over_and_can_no_longer_commit(s3, uri, monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 3600)
    with ExitStack() as stack:
        stalled = stack.enter_context(made_up.opened(uri, storage_options=s3.options))
        stalled.record(made_up.write(stalled.writer, 0))
        monkeypatch.setattr(locks, "SILENCE_SECONDS", 0.3)
        monkeypatch.setattr(locks.time, "sleep", lambda _: None)
        successor = stack.enter_context(made_up.opened(uri, storage_options=s3.options))
        assert list(successor.receipts) == [0]
        with pytest.raises(ArtifactConflictError, match="lost its lock"):
            stalled.record(made_up.write(stalled.writer, 1))
        with pytest.raises(ArtifactConflictError, match="lost its lock"):
            stalled.commit(1, Report("cpu"))
        artifact = made_up.finish(successor)
    assert artifact.files == names(s3, uri)
    made_up.assert_complete(lance.dataset(uri, storage_options=s3.options))
