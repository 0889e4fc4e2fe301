"""Builds that are killed, interrupted or fail, and the same call made again."""

import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import lance
import numpy as np
import pytest

import lance_cuvs
from samples import assert_same_rows, blobs, model_near, write

ROWS, SHARD_ROWS = 24_000, 1000
BUILD = """
import sys, lance_cuvs
source, model, artifact, backend = sys.argv[1:]
lance_cuvs.build_ivf_pq_artifact(
    source, "vector", training=lance_cuvs.IvfPqTrainingOutput.load(model), artifact_uri=artifact,
    batch_size=250, backend=backend, progress=lambda _, done, total: print(done, flush=True),
)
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

    def start(self):
        self.training.save(f"{self.source}.model")
        arguments = [self.source, f"{self.source}.model", self.artifact, self.backend]
        return subprocess.Popen([sys.executable, "-c", BUILD, *arguments], stdout=subprocess.PIPE)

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


@pytest.mark.parametrize("seed", range(int(os.environ.get("LANCE_CUVS_KILLS", 3))))
def test_a_kill_at_any_moment_resumes(job, seed):
    rng = np.random.default_rng(seed)
    moment = min(rng.integers(1.2 * ROWS), ROWS)  # a sixth of them fall around the commit
    with job.start() as process:
        seen = next(done for done in map(int, process.stdout) if done >= moment)
        time.sleep(rng.uniform(0, 0.02))
        process.kill()
    committed = job.accepted()

    artifact = job.build()

    assert committed or artifact.report.resumed_rows >= seen - 2 * SHARD_ROWS
    job.assert_whole(artifact)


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

    from lance_cuvs.cuda.workspace import Workspace, using

    pointers, allocate = [], Workspace.allocate
    monkeypatch.setattr(
        Workspace, "allocate", lambda *given: pointers.append(allocate(*given)) or pointers[-1]
    )
    job.interrupt(after=ROWS // 2)
    with using(lance_cuvs.devices()[0]):
        answers = {driver.cuMemGetAddressRange(pointer)[0] for pointer in pointers}
    assert pointers and driver.CUresult.CUDA_SUCCESS not in answers
