"""No Ray, no connection, and GPUs that a cluster offers but does not have."""

import sys

import pytest
from local_ray import local_ray, made_up_job, rows_of

import lance_cuvs


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return made_up_job(tmp_path_factory.mktemp("absent"))


def test_without_ray_the_error_says_how_to_install_it(job, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "lance_cuvs.build.ray.executor", raising=False)
    with pytest.raises(lance_cuvs.BackendUnavailableError, match=r"pip install ray.*core\[ray\]"):
        job.build(tmp_path)


def test_only_auto_falls_back_on_workers_whose_gpu_is_missing(job, tmp_path):
    with local_ray(num_gpus=2, CUDA_VISIBLE_DEVICES="98,99") as ray:
        with pytest.raises(lance_cuvs.BackendUnavailableError) as refusal:
            job.build(tmp_path, backend="gpu")
        assert not list(tmp_path.iterdir())
        with pytest.warns(lance_cuvs.FallbackWarning) as caught:
            artifact = job.build(tmp_path, backend="auto")
    assert [each.category for each in caught].count(lance_cuvs.FallbackWarning) == 1
    assert artifact.report.fallback_reason == refusal.value.reason
    assert (artifact.report.backend, len(artifact.report.devices)) == ("cpu", 2)
    assert rows_of(artifact).equals(job.expected)

    with pytest.raises(lance_cuvs.InvalidArgumentError, match=r"call ray\.init\(\) first"):
        job.build(tmp_path)
    assert not ray.is_initialized()
