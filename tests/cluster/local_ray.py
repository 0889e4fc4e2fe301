"""A real Ray cluster on loopback, and the builds that its results are compared with."""

import importlib
import os
import secrets
import signal
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import lance
import numpy as np
import pyarrow as pa
import pytest

import lance_cuvs

SHARD_ROWS = 100
WAIT = "LANCE_CUVS_RAY_WAIT_SECONDS"
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On every system, this is what keeps Ray from trading 127.0.0.1 for an outside address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Or Ray would make a token, and keep it in the home directory.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
    "AWS_EC2_METADATA_DISABLED": "true",
}


@contextmanager
def local_ray(num_gpus=0, **environment):
    """Two CPUs. Gives the `ray` module, connected."""
    expected = "jit" in os.environ.get("LANCE_CUVS_EXPECT_FLAVOURS", "")
    # Not under pytest's tmp_path, which is too long for Ray's Unix sockets.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        for name, value in {**ENVIRONMENT, **environment}.items():
            patch.setenv(name, value)
        ray = (importlib.import_module if expected else pytest.importorskip)("ray")
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        # Even with the dashboard and statistics off, this server asks cloud metadata addresses.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        try:
            ray.init(
                address="local",
                num_cpus=2,
                num_gpus=num_gpus,
                resources={"TPU": 0},  # describing one is a metadata look-up too
                include_dashboard=False,
                object_store_memory=100 << 20,
                _node_ip_address="127.0.0.1",
                _temp_dir=scratch,
            )
            patch.setenv("LANCE_CUVS_SHARD_ROWS", str(SHARD_ROWS))
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def another_node(ray):
    """One more CPU for the cluster of `local_ray`, on its settings.

    Gives what kills the node, and returns the workers that were on it.
    """
    head = ray._private.worker.global_worker.node
    parameters = ray._private.parameter.RayParams(
        gcs_address=head.gcs_address,
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        include_log_monitor=False,
        object_store_memory=100 << 20,
        node_ip_address="127.0.0.1",
        temp_dir=head.get_temp_dir_path(),
        node_manager_port=0,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    node = ray._private.node.Node(parameters, head=False)

    def kill():
        lost = workers(ray, node.node_id)
        node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
        # They outlive their node by up to a second, which is enough to finish a small build.
        for pid in lost:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return lost

    try:
        ray._private.services.wait_for_node(node.gcs_address, node.plasma_store_socket_name, 60)
        yield kill
    finally:
        kill()


@dataclass
class Job:
    uri: str
    training: lance_cuvs.IvfPqTrainingOutput
    expected: pa.Table
    """The rows of a single local build."""
    total: int

    def build(self, artifact_uri, **options):
        options = {"executor": "ray", "backend": "cpu", "training": self.training, **options}
        uri = options.pop("uri", self.uri)
        return lance_cuvs.build_ivf_pq_artifact(uri, "vector", artifact_uri=artifact_uri, **options)


def made_up_job(folder, rows=3000):
    """Three fragments, with deleted rows and one that is not finite."""
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((rows, 32), np.float32)
    codebook = rng.standard_normal((4, 256, 8), np.float32)
    training = lance_cuvs.IvfPqTrainingOutput.from_arrays(
        vectors[:8], codebook, metric_type="L2", num_bits=8
    )
    vectors[1234, 5] = np.nan
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 32)
    table = pa.table({"id": np.arange(rows), "vector": column})
    dataset = lance.write_dataset(table, folder / "source", max_rows_per_file=rows // 3)
    dataset.delete("id % 97 = 0")
    job = Job(str(folder / "source"), training, None, dataset.count_rows())
    job.expected = rows_of(job.build(folder / "single", executor="local"))
    assert len(job.expected) == job.total - 1
    return job


def rows_of(*artifacts, storage_options=None):
    """As Lance reads them."""
    datasets = [
        lance.dataset(each.artifact_uri, storage_options=storage_options) for each in artifacts
    ]
    return pa.concat_tables(each.to_table() for each in datasets).sort_by("row_id")


def workers(ray, node_id=None):
    """The id of each actor, by its process id."""
    alive = [each for each in ray._private.state.actors().values() if each["State"] == "ALIVE"]
    here = [each for each in alive if node_id in (None, each["Address"]["NodeID"])]
    return {each["Pid"]: each["ActorID"] for each in here}


def run_out_of_patience(monkeypatch, actor_ids):
    """With these actors alone: on a busy machine, a lower limit would drop healthy ones too."""
    from lance_cuvs.build.ray.pool import ActorPool, wait_seconds

    def check_late(pool):
        for member in pool.members:
            if member.actor._actor_id.hex() in actor_ids:
                member.pinged_at -= wait_seconds()
        check(pool)

    check = ActorPool._check_pings
    monkeypatch.setattr(ActorPool, "_check_pings", check_late)


def becomes_idle(ray):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        if not workers(ray) and ray.available_resources().get("CPU") == 2:
            return True
        time.sleep(0.05)
    return False


def once(action):
    """A `progress` that acts after the first shard, when most are still to come."""
    pending = [action]
    return lambda stage, done, total: pending and pending.pop()()


def start_workers_together(ray, monkeypatch, most):
    """No worker gets work before all of a pool, or `most` of them, have started."""
    from lance_cuvs.build.ray.pool import ActorPool

    def started(pool):
        enter(pool)
        pings = [member.ping for member in pool.members]
        ray.wait(pings, num_returns=min(len(pings), most), timeout=60)
        pool._check_pings()
        return pool

    enter = ActorPool.__enter__
    monkeypatch.setattr(ActorPool, "__enter__", started)


def stored_rows(dataset, segment, storage_options=None):
    """A segment's row ids and codes in the order of its file, as Lance reads them."""
    path = f"{dataset.uri}/_indices/{segment.uuid}/auxiliary.idx"
    return lance.file.LanceFileReader(path, storage_options).read_all().to_table()
