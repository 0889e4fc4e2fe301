import os
import pickle
import shutil
import signal
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import lance
import pytest
from local_ray import (
    WAIT,
    becomes_idle,
    local_ray,
    made_up_job,
    once,
    rows_of,
    run_out_of_patience,
    start_workers_together,
    stored_rows,
    workers,
)

import lance_cuvs
from audits import commit
from graphs import read_graphs
from s3_server import ACCESS_KEY, SECRET_KEY

WORKERS_KEYS = {"AWS_ACCESS_KEY_ID": "dummy-other-id", "AWS_SECRET_ACCESS_KEY": "dummy-other-key"}
KILLED_DRIVER = """
import os, pickle, signal, sys, ray
job, artifact_uri, address = pickle.load(sys.stdin.buffer)
ray.init(address=address, _node_ip_address="127.0.0.1")
def progress(stage, done, total):
    if done > total // 3:
        os.kill(os.getpid(), signal.SIGKILL)
job.build(artifact_uri, progress=progress, shard_strategy="single")
"""


@pytest.fixture(scope="module")
def ray():
    with local_ray(**WORKERS_KEYS) as connected:
        yield connected


@pytest.fixture(scope="module")
def job(ray, tmp_path_factory):
    return made_up_job(tmp_path_factory.mktemp("ray"))


def test_cpu_workers_give_the_rows_progress_and_report_of_one_build(job, tmp_path):
    seen = []
    with pytest.warns(lance_cuvs.FallbackWarning, match="cluster has no GPU") as caught:
        artifact = job.build(tmp_path, backend="auto", progress=lambda *call: seen.append(call))
    assert [each.category for each in caught].count(lance_cuvs.FallbackWarning) == 1
    assert rows_of(artifact).equals(job.expected)
    assert seen == sorted(set(seen)) and seen[-1] == ("encode", job.total, job.total)
    report = artifact.report
    assert (report.backend, report.fallback_reason) == ("cpu", "no_device")
    assert report.left_out_reasons == {"non_finite": 1}
    assert [device.id for device in report.devices] == ["cpu-0", "cpu-1"]
    assert all(device.rows and device.seconds for device in report.devices)
    assert sum(each.rows for each in report.devices) == sum(report.partition_sizes) == job.total - 1


def test_a_killed_worker_is_restarted_and_no_row_is_lost_or_repeated(ray, job, tmp_path):
    kill = once(lambda: os.kill(min(workers(ray)), signal.SIGKILL))
    artifact = job.build(tmp_path, progress=kill, shard_strategy="single")
    assert rows_of(artifact).equals(job.expected)
    assert [device.rows for device in artifact.report.devices] == [job.total - 1]
    assert "Ray restarted 1 of 1 workers." in artifact.report.notes


def test_losing_the_last_worker_for_good_is_an_error(ray, job, tmp_path, monkeypatch):
    monkeypatch.setattr("lance_cuvs.build.ray.pool.MAX_RESTARTS", 0)
    kill = once(lambda: os.kill(min(workers(ray)), signal.SIGKILL))
    with pytest.raises(lance_cuvs.DeviceError, match=r"A Ray worker failed.*resume"):
        job.build(tmp_path, progress=kill, shard_strategy="single")


def test_the_shards_of_a_silent_worker_go_to_the_other(ray, job, tmp_path, monkeypatch):
    def freeze():
        pid, actor_id = workers(ray).popitem()
        frozen.append(pid)
        os.kill(pid, signal.SIGSTOP)
        run_out_of_patience(monkeypatch, [actor_id])

    frozen = []
    try:
        artifact = job.build(tmp_path, progress=once(freeze))
    finally:
        with suppress(IndexError, ProcessLookupError):
            os.kill(frozen[0], signal.SIGCONT)
    assert rows_of(artifact).equals(job.expected)
    (failure,) = [device.failure for device in artifact.report.devices if device.failure]
    assert "did not answer" in failure


def test_shards_that_run_twice_count_once(ray, job, tmp_path, monkeypatch):
    from lance_cuvs.build.encode.shard_log import ShardLog
    from lance_cuvs.build.ray.pool import ActorPool

    def call_twice(pool, member, method, *arguments):
        if method == "encode":
            repeats[arguments[1].index] = member.actor.encode.remote(*arguments)
        call(pool, member, method, *arguments)

    def record_both(shard_log, written):
        repeated = ray.get(repeats[written.receipt.index]).value
        surplus.append(tmp_path / repeated.receipt.file.name)
        assert surplus[-1].exists()
        record(shard_log, written)
        record(shard_log, repeated)

    call, record, repeats, surplus = ActorPool.call, ShardLog.record, {}, []
    monkeypatch.setattr(ActorPool, "call", call_twice)
    monkeypatch.setattr(ShardLog, "record", record_both)
    artifact = job.build(tmp_path, shard_strategy="single")
    assert rows_of(artifact).equals(job.expected)
    assert artifact.report.rows_indexed == sum(artifact.report.partition_sizes) == job.total - 1
    assert len(surplus) == len(lance.dataset(tmp_path).get_fragments())
    assert not any(path.exists() for path in surplus)


def test_a_killed_driver_resumes_on_either_executor(ray, job, tmp_path):
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_DRIVER],
        input=pickle.dumps((job, tmp_path / "ray", ray.get_runtime_context().gcs_address)),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
    )
    assert killed.returncode == -signal.SIGKILL
    assert becomes_idle(ray)
    shutil.copytree(tmp_path / "ray", tmp_path / "local")
    for executor in ("ray", "local"):
        artifact = job.build(tmp_path / executor, executor=executor, shard_strategy="single")
        assert artifact.report.resumed_rows > 0
        assert rows_of(artifact).equals(job.expected)


def test_the_command_joins_the_cluster_at_an_address(ray, job, tmp_path):
    job.training.save(tmp_path / "model")
    words = ["encode", job.uri, "--model", tmp_path / "model", "-o", tmp_path / "a"]
    words += ["--backend=cpu", "--executor=ray", "--shard-strategy=single"]
    words += ["--ray-address", ray.get_runtime_context().gcs_address]
    subprocess.run([sys.executable, "-m", "lance_cuvs", *words], check=True)
    artifact = lance_cuvs.IvfPqArtifactOutput.load(tmp_path / "a")
    assert artifact.report.devices[0].id == "cpu-0" and rows_of(artifact).equals(job.expected)
    assert becomes_idle(ray)


def test_artifacts_of_fragments_add_up_to_one_build(job, tmp_path):
    on_ray = job.build(tmp_path / "a", fragment_ids=[0, 2], shard_strategy="single")
    local = job.build(tmp_path / "b", fragment_ids=[1], executor="local")
    assert rows_of(on_ray, local).equals(job.expected)


def test_a_segment_from_workers_is_that_of_one_process(job, tmp_path):
    dataset = lance.write_dataset(lance.dataset(job.uri).to_table(), tmp_path / "source")
    options = {"index_type": "IVF_PQ", "num_partitions": 4, "max_iters": 2, "backend": "cpu"}
    built = []
    for place in ({}, {"executor": "ray", "artifact_uri": tmp_path / "shards"}):
        segment = lance_cuvs.build_segment(dataset, "vector", **options, **place)
        built.append(stored_rows(commit(dataset, segment), segment))
    assert segment.report.devices[0].id == "cpu-0"
    assert built[0] == built[1]
    lance_cuvs.IvfPqArtifactOutput.load(tmp_path / "shards").verify()


@pytest.mark.parametrize("remote", ["source", "artifact_uri"])
def test_storage_that_only_the_driver_reaches_is_an_error_at_the_start(
    job, s3, tmp_path, monkeypatch, remote
):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    keyless = {name: value for name, value in s3.options.items() if "key" not in name}
    keyless["client_max_retries"] = "0"
    uri, target = job.uri, s3.uri("ray/private-artifact")
    if remote == "source":
        uri, target = copy_to(s3, job, "ray/private-source"), tmp_path / "artifact"
    seen = []
    with pytest.raises(lance_cuvs.StorageError, match=f"Ray worker on .* {remote};") as caught:
        job.build(
            target,
            uri=uri,
            storage_options=keyless,
            shard_strategy="single",
            progress=lambda *call: seen.append(call),
        )
    assert not any(key in str(caught.value) for key in (SECRET_KEY, *WORKERS_KEYS.values()))
    assert not seen and not list(tmp_path.iterdir())


def test_an_error_of_a_worker_arrives_as_itself(ray, job, tmp_path, capfd):
    with pytest.raises(lance_cuvs.InvalidDataError, match=r"^The row with _rowid") as caught:
        job.build(tmp_path, filter_nan=False, shard_strategy="single")
    assert type(caught.value) is lance_cuvs.InvalidDataError
    assert caught.value.__context__ is None
    assert becomes_idle(ray)
    assert "ShardActor" not in "".join(capfd.readouterr())


def test_ctrl_c_during_progress_stops_the_actors(ray, job, tmp_path):
    with pytest.raises(KeyboardInterrupt) as still_held:
        job.build(tmp_path, progress=once(lambda: signal.raise_signal(signal.SIGINT)))
    assert becomes_idle(ray), still_held


def test_a_busy_cluster_gives_what_is_free_or_an_error(ray, job, tmp_path, monkeypatch):
    taken = [ray.util.placement_group([{"CPU": 1}]) for _ in range(2)]
    try:
        assert all(group.wait(30) for group in taken)
        with monkeypatch.context() as patch:
            patch.setenv(WAIT, "1")
            with pytest.raises(lance_cuvs.DeviceError, match=r"no worker in 1 s.*1 free CPU"):
                job.build(tmp_path)
        assert not list(tmp_path.iterdir())
        ray.util.remove_placement_group(taken.pop())
        monkeypatch.setattr("lance_cuvs.build.ray.executor._GATHER_SECONDS", 0)
        artifact = job.build(tmp_path)
    finally:
        for group in taken:
            ray.util.remove_placement_group(group)
    assert rows_of(artifact).equals(job.expected)
    assert "1 of 2 workers had not started by the end." in artifact.report.notes


@pytest.mark.parametrize("name", ["gpu", "jit", "prebuilt"])
def test_a_named_backend_is_refused_by_a_cluster_without_gpus(job, tmp_path, name):
    with warnings.catch_warnings():
        warnings.simplefilter("error", lance_cuvs.FallbackWarning)
        with pytest.raises(lance_cuvs.BackendUnavailableError, match="cluster has no GPU"):
            job.build(tmp_path, backend=name)


def test_a_list_of_devices_is_refused(job, tmp_path):
    with pytest.raises(lance_cuvs.InvalidArgumentError, match="Ray assigns the GPUs"):
        job.build(tmp_path, backend="auto", devices=[0])


def copy_to(s3, job, name):
    """With the same row ids."""
    session = lance.file.LanceFileSession(s3.uri(name), storage_options=s3.options)
    for path in Path(job.uri).rglob("*.*"):
        session.upload_file(path, str(path.relative_to(job.uri)))
    return s3.uri(name)


@pytest.mark.parametrize("kills", [False, True])
def test_workers_share_the_graphs_and_give_those_of_one_host(
    ray, job, tmp_path, monkeypatch, kills
):
    start_workers_together(ray, monkeypatch, most=2)
    kill = once(lambda: os.kill(min(workers(ray)), signal.SIGKILL))
    options = {"index_type": "IVF_HNSW_RQ", "num_partitions": 30, "backend": "cpu"}
    shared = lance_cuvs.build_segment(
        job.uri, executor="ray", artifact_uri=tmp_path, **options,
        progress=lambda stage, *at: kills and stage == "link" and kill(stage, *at),
    )  # fmt: skip
    single = lance_cuvs.build_segment(job.uri, **options)
    assert "2 devices shared the graphs." in shared.report.notes
    assert ("Ray restarted 1 of 2 workers." in shared.report.notes) == kills
    assert [*read_graphs(job.uri, shared.uuid)] == [*read_graphs(job.uri, single.uuid)]
