"""Kills, full disks, rival builds and writers that run twice."""

import os
import resource
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import killed_builds
import lance
import pytest

import made_up
from lance_cuvs.artifact import StoredArtifact, saved_training
from lance_cuvs.lance_io import storage
from lance_cuvs.runtime.errors import ArtifactConflictError, InvalidArtifactError, StorageError
from lance_cuvs.runtime.report import Report

IMPORTABLE = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}


def state(root):
    """Which artifact is accepted at `root`, given that we and Lance agree on it."""
    try:
        artifact = StoredArtifact.load(root)
    except InvalidArtifactError:
        with pytest.raises(ValueError, match="not found"):
            lance.dataset(root)
        return "none"
    artifact.check_files()
    assert lance.dataset(root).count_rows() == artifact.report.rows_indexed
    return "new" if artifact.training.num_bits == 8 else "old"


@pytest.mark.parametrize("job", ["build", "resume", "overwrite", "download"])
def test_a_kill_at_any_step_leaves_a_whole_artifact_or_none_and_can_be_repeated(tmp_path, job):
    template = tmp_path / "template"
    template.mkdir()
    if job == "resume":
        made_up.abandoned(template, [1])
    elif job == "overwrite":
        made_up.built(template, 2, training=made_up.training(num_bits=4))
    elif job == "download":
        made_up.built(tmp_path / "original")
    command = [sys.executable, killed_builds.__file__, job, template, tmp_path / "runs"]
    subprocess.run(command, env=IMPORTABLE, check=True, timeout=120)

    roots = sorted((tmp_path / "runs").iterdir())
    states = [state(root) for root in roots]
    assert states == sorted(states, key=["old", "none", "new"].index)
    assert states[0] == ("old" if job == "overwrite" else "none")
    assert states.count("none") > 4
    assert states[-1] == "new"
    for root, before in zip(roots, states, strict=True):
        recorded = sum(path.read_text().count("\n") for path in root.glob("*/receipts/*"))
        if before == "none" and recorded:
            with made_up.opened(root) as build:
                assert len(build.receipts) == recorded
        artifact = killed_builds.run(job, root)
        assert state(root) == "new"
        made_up.assert_complete(lance.dataset(root))
        if before != "new":
            assert artifact.files == sorted(made_up.contents(root))


def test_another_process_keeps_a_build_out_only_while_it_lives(tmp_path):
    script = (
        "import made_up, sys; build = made_up.opened(sys.argv[1]);"
        "build.record(made_up.write(build.writer, 1)); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], env=IMPORTABLE, **pipes
    ) as rival:
        assert rival.stdout.readline()
        before = made_up.contents(tmp_path)
        with pytest.raises(ArtifactConflictError, match="Another build"):
            made_up.opened(tmp_path, overwrite=True, training=made_up.training(1))
        assert made_up.contents(tmp_path) == before
        rival.kill()
    with made_up.opened(tmp_path) as build:
        assert list(build.receipts) == [1]


def test_of_racing_threads_exactly_one_goes_ahead(tmp_path):
    start = threading.Barrier(6)

    def attempt(_):
        start.wait()
        try:
            return made_up.opened(tmp_path / "out", overwrite=True)
        except ArtifactConflictError:
            return None

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, list(pool.map(attempt, range(6))))
    with winner:
        made_up.finish(winner)
    assert state(tmp_path / "out") == "new"


def test_a_build_whose_directory_was_removed_cannot_touch_its_successor(tmp_path):
    with made_up.opened(tmp_path / "out") as first:
        shutil.rmtree(tmp_path / "out")
        assert not first.writer.reachable()
        with made_up.opened(tmp_path / "out", training=made_up.training(1)) as second:
            assert second.writer.reachable()
            assert not first.writer.reachable()
            late = made_up.write(first.writer, 0)
            with pytest.raises(ArtifactConflictError, match="lost its lock"):
                first.record(late)
            with pytest.raises(InvalidArtifactError, match="another build"):
                second.record(late)
            assert made_up.finish(second).files == sorted(
                made_up.contents(tmp_path / "out").keys() - {"_lance_cuvs/lock"}
            )


def test_repeated_and_late_writes_change_nothing(tmp_path):
    with made_up.opened(tmp_path) as build:
        first = made_up.write(build.writer, 0)
        build.record(first)
        build.record(first)
        build.record(made_up.write(build.writer, 0, made_up.shard(7)))
        made_up.write(build.writer, 1, made_up.shard(8))
        artifact = made_up.finish(build)
    assert artifact.files == sorted(made_up.contents(tmp_path))
    late = made_up.write(build.writer, 2, made_up.shard(9))
    with pytest.raises(InvalidArtifactError, match="already ended"):
        build.record(late)
    made_up.built(tmp_path).check_files()
    made_up.assert_complete(lance.dataset(tmp_path))


def test_a_commit_needs_every_shard_and_no_other(tmp_path):
    receipts = made_up.abandoned(tmp_path, [0, 2])
    with made_up.opened(tmp_path) as build:
        with pytest.raises(InvalidArtifactError, match="shard 1 is missing"):
            build.commit(3, Report("cpu"))
        with pytest.raises(InvalidArtifactError, match="shard 2 is one too many"):
            build.commit(1, Report("cpu"))
        (tmp_path / receipts[2].file.name).unlink()
        with pytest.raises(InvalidArtifactError, match=receipts[2].file.name):
            made_up.finish(build)
    assert state(tmp_path) == "none"
    made_up.built(tmp_path)
    made_up.assert_complete(lance.dataset(tmp_path))


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("step", ["write", "record", "commit"])
def test_running_out_of_room_is_one_storage_error_and_can_be_resumed(tmp_path, step):
    made_up.built(tmp_path, training=made_up.training(1))
    with made_up.opened(tmp_path, overwrite=True) as build:
        build.record(made_up.write(build.writer, 0))
        receipt, large = made_up.write(build.writer, 1), made_up.shard(1, rows=300_000)
        attempts = {
            "write": lambda: made_up.write(build.writer, 1, large),
            "record": lambda: build.record(receipt),
            "commit": lambda: build.commit(1, Report("cpu")),
        }
        (journal,) = tmp_path.glob("*/receipts/*")
        room = journal.stat().st_size + 20
        with pytest.raises(StorageError, match="too large") as caught, files_limited_to(room):
            attempts[step]()
    assert caught.value.__context__ is None
    assert state(tmp_path) == "none"
    with made_up.opened(tmp_path, overwrite=True) as build:
        assert list(build.receipts) == [0]
        build.record(made_up.write(build.writer, 1))
    with made_up.opened(tmp_path) as build:
        assert list(build.receipts) == [0, 1]
        artifact = made_up.finish(build)
    assert artifact.files == sorted(made_up.contents(tmp_path))


def test_an_overwrite_that_fails_at_once_does_not_offer_the_old_model(tmp_path):
    made_up.built(tmp_path, training=made_up.training(1))
    with pytest.raises(StorageError), files_limited_to(100):
        made_up.opened(tmp_path, overwrite=True)
    assert state(tmp_path) == "none"
    assert saved_training(tmp_path) is None
    made_up.built(tmp_path, overwrite=True).check_files()


def test_a_failed_flush_prevents_the_commit(tmp_path, monkeypatch):
    def sync(path):
        if path.suffix == ".lance":
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(storage, "sync", sync)
    with pytest.raises(StorageError, match="No space") as caught:
        made_up.built(tmp_path)
    assert caught.value.errno == 28
    assert state(tmp_path) == "none"
