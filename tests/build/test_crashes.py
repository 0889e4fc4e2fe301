"""Builds that are killed, interrupted or fail, and the same call made again."""

import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass

import lance
import numpy as np
import pytest

import lance_cuvs
from audits import commit
from lance_oracle import read_index
from samples import assert_same_rows, blobs, digest_of, model_near, write

ROWS, SHARD_ROWS = 24_000, 1000
KILLS = int(os.environ.get("LANCE_CUVS_KILLS", 3))
BUILD = """
import os, signal, sys, threading, lance_cuvs
call, source, model, artifact, backend, stage, rows, delay = sys.argv[1:]
kill = threading.Timer(float(delay), os.kill, [os.getpid(), signal.SIGKILL])
def progress(now, done, total):
    if now == stage and done >= min(int(rows), total) and not kill.ident:
        kill.start()
        if not float(delay):
            kill.join()
getattr(lance_cuvs, call)(
    source, "vector", training=lance_cuvs.IvfPqTrainingOutput.load(model), batch_size=250,
    artifact_uri=artifact or None, backend=backend, progress=progress,
)
kill.join()
"""


@dataclass
class Job:
    source: str
    training: lance_cuvs.IvfPqTrainingOutput
    artifact: str
    backend: str

    def build(self, **options):
        settings = {"artifact_uri": self.artifact, "batch_size": 250, "backend": self.backend}
        return lance_cuvs.build_ivf_pq_artifact(
            self.source, "vector", **{"training": self.training, **settings, **options}
        )

    def kill(self, call, stage, rows, delay, *, artifact=True):
        """In another process, `delay` seconds after that stage has reported that many rows."""
        self.training.save(model := f"{self.source}.model")
        places = [self.source, model, self.artifact if artifact else ""]
        arguments = [call, *places, self.backend, stage, str(rows), str(delay)]
        killed = subprocess.run([sys.executable, "-c", BUILD, *arguments])
        assert killed.returncode == -signal.SIGKILL

    def interrupt(self, after):
        def progress(stage, done, total):
            if done >= after:
                raise ZeroDivisionError("from progress")

        with pytest.raises(ZeroDivisionError, match="from progress"):
            self.build(progress=progress)

    def accepted(self):
        verdicts = set()
        for opener in (lance_cuvs.IvfPqArtifactOutput.load, lance.dataset):
            try:
                verdicts.add(bool(opener(self.artifact)))
            except ValueError:
                verdicts.add(False)
        assert len(verdicts) == 1
        return verdicts.pop()

    def assert_whole(self, artifact):
        source = lance.dataset(self.source, version=artifact.dataset_version)
        unbroken = lance_cuvs.build_ivf_pq_artifact(
            source, "vector", training=self.training, artifact_uri=f"{self.artifact}-unbroken",
            backend=self.backend,
        )  # fmt: skip
        assert_same_rows(artifact, unbroken, self.backend)
        assert artifact.report.left_out_reasons == unbroken.report.left_out_reasons
        assert sum(artifact.report.partition_sizes) == unbroken.report.rows_indexed


@pytest.fixture
def job(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("LANCE_CUVS_SHARD_ROWS", str(SHARD_ROWS))
    vectors = blobs(ROWS, 64)
    training = model_near(vectors, partitions=32, sub_vectors=8)
    vectors[::500] = np.nan
    return Job(write(tmp_path / "source", vectors), training, str(tmp_path / "artifact"), backend)


@pytest.mark.kills
@pytest.mark.parametrize("seed", range(KILLS))
def test_a_kill_at_any_moment_resumes(job, seed):
    rng, is_at_the_commit = np.random.default_rng(seed), seed % 3 == 2
    rows = ROWS if is_at_the_commit else int(rng.integers(4 * SHARD_ROWS, ROWS // 2))
    job.kill("build_ivf_pq_artifact", "encode", rows, is_at_the_commit * rng.uniform(0, 0.03))
    committed = job.accepted()
    assert is_at_the_commit or not committed

    artifact = job.build()

    assert committed or artifact.report.resumed_rows >= rows - 2 * SHARD_ROWS
    assert is_at_the_commit or artifact.report.resumed_rows < ROWS
    job.assert_whole(artifact)


@pytest.mark.kills
@pytest.mark.parametrize("seed", range(KILLS))
def test_a_killed_rebuild_leaves_the_live_index_and_can_be_repeated(job, seed):
    """By turns while it encodes, while it writes, and while it writes with no artifact."""
    rng, stage, resumes = (
        np.random.default_rng(seed),
        "write" if seed % 3 else "encode",
        seed % 3 < 2,
    )
    options = {"training": job.training, "backend": job.backend}
    dataset = lance.dataset(job.source)
    commit(dataset, lance_cuvs.build_segment(dataset, "vector", **options))
    live, before = read_index(dataset, "vector_idx"), digest_of(job.source)
    rows = 1 if stage == "write" else int(rng.integers(4 * SHARD_ROWS, ROWS))
    job.kill("build_segment", stage, rows, (seed > 2) * rng.uniform(0, 0.005), artifact=resumes)

    after = digest_of(job.source)
    assert before.items() <= after.items()
    assert all("/_indices/" in path for path in after.keys() - before.keys())
    assert stage == "encode" or after != before
    segment = lance_cuvs.build_segment(
        dataset, "vector", artifact_uri=job.artifact if resumes else None, **options
    )
    assert stage == "write" or segment.report.resumed_rows >= rows - 2 * SHARD_ROWS
    rebuilt = read_index(commit(dataset, segment), "vector_idx")
    np.testing.assert_array_equal(rebuilt.row_ids, live.row_ids)
    differing = (rebuilt.partition_ids != live.partition_ids) | (rebuilt.codes != live.codes).any(1)
    assert differing.mean() <= (0.01 if job.backend == "prebuilt" else 0)


def test_ctrl_c_stops_a_build_that_then_resumes(job):
    def progress(stage, done, total):
        if done == 5000:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        job.build(progress=progress)
    assert not job.accepted()
    artifact = job.build()
    assert artifact.report.resumed_rows >= 5000 - 2 * SHARD_ROWS
    job.assert_whole(artifact)


def test_an_exception_from_progress_surfaces_and_ends_every_lane(job):
    job.interrupt(after=7 * 250)
    names = [thread.name for thread in threading.enumerate()]
    assert not [name for name in names if any(part in name for part in ("-lane", "-shard", "-dev"))]
    assert not job.accepted()
    calls = []
    artifact = job.build(progress=lambda stage, done, total: calls.append(done))
    assert calls == sorted(set(calls)) and calls[-1] == ROWS
    assert sum(artifact.report.rows_read.values()) == ROWS - artifact.report.resumed_rows
    job.assert_whole(artifact)


def test_a_source_that_moved_on_is_finished_at_the_pinned_version(job):
    job.interrupt(after=ROWS // 2)
    write(job.source, blobs(100, 64), mode="append")
    with pytest.warns(lance_cuvs.StaleSourceWarning, match="version 1.*now at version 2"):
        artifact = job.build()
    assert artifact.dataset_version == 1 and artifact.report.resumed_rows > 0
    job.assert_whole(artifact)


def test_work_for_another_model_is_never_reused(job):
    job.interrupt(after=ROWS // 2)
    job.training = model_near(blobs(500, 64), partitions=32, sub_vectors=8, seed=1)
    with pytest.raises(lance_cuvs.ArtifactConflictError, match="another model"):
        job.build()
    artifact = job.build(overwrite=True)
    assert artifact.report.resumed_rows == 0
    job.assert_whole(artifact)


def test_a_second_build_into_the_directory_is_refused(job):
    refusals = []

    def progress(stage, done, total):
        if not refusals:
            with pytest.raises(lance_cuvs.ArtifactConflictError) as caught:
                job.build(overwrite=True)
            refusals.append(caught.value)

    job.assert_whole(job.build(progress=progress))
    assert refusals


def test_a_failed_build_frees_its_gpu_memory(job, monkeypatch):
    if job.backend == "cpu":
        pytest.skip("has no GPU memory")
    from cuda.bindings import driver

    from lance_cuvs.backends.cuda.workspace import Workspace, using

    pointers, allocate = [], Workspace.allocate
    monkeypatch.setattr(
        Workspace, "allocate", lambda *given: pointers.append(allocate(*given)) or pointers[-1]
    )
    job.interrupt(after=ROWS // 2)
    with using(lance_cuvs.devices()[0]):
        answers = {driver.cuMemGetAddressRange(pointer)[0] for pointer in pointers}
    assert pointers and driver.CUresult.CUDA_SUCCESS not in answers
