import os
import signal

import numpy as np
from local_ray import local_ray, made_up_job, once, rows_of, workers

import lance_cuvs
from graphs import read_graphs


def test_a_gpu_worker_gives_the_rows_of_one_build_even_if_killed(gpu_backend, tmp_path):
    with local_ray(num_gpus=1) as ray:
        job = made_up_job(tmp_path)
        kill = once(lambda: os.kill(min(workers(ray)), signal.SIGKILL))
        artifact = job.build(tmp_path / "artifact", backend=gpu_backend, progress=kill)

    report, rows = artifact.report, rows_of(artifact)
    (device,) = report.devices
    assert (report.backend, device.rows, device.failure) == (gpu_backend, job.total - 1, None)
    assert device.id in [each.id for each in lance_cuvs.devices()]
    assert device.bytes_uploaded > 0
    assert "Ray restarted 1 of 1 workers." in report.notes
    assert rows["row_id"].equals(job.expected["row_id"])
    pairs = zip(rows.to_pylist(), job.expected.to_pylist(), strict=True)
    differing = np.mean([ours != theirs for ours, theirs in pairs])
    assert differing <= (0.01 if gpu_backend == "prebuilt" else 0)


def test_a_gpu_worker_builds_the_graphs_of_one_host(gpu_backend, tmp_path):
    with local_ray(num_gpus=1):
        job = made_up_job(tmp_path)
        training = lance_cuvs.train_ivf(
            job.uri, "vector", index_type="IVF_HNSW_SQ", num_partitions=3, backend="cpu"
        )
        options = {"training": training, "backend": gpu_backend}
        on_ray = lance_cuvs.build_segment(
            job.uri, executor="ray", artifact_uri=tmp_path / "artifact", **options
        )
    single = lance_cuvs.build_segment(job.uri, **options)

    assert on_ray.report.backend == gpu_backend
    assert not [note for note in on_ray.report.notes if "the graphs from" in note]
    assert [*read_graphs(job.uri, on_ray.uuid)] == [*read_graphs(job.uri, single.uuid)]
