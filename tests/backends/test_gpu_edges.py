"""Names of devices, forked processes, broken libraries, and copies that CUDA may still read."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lance_cuvs
from conftest import FLAVOURS
from lance_cuvs.backends.flavours import flavour
from lance_cuvs.backends.request import Request
from samples import blobs, model_near, write

UUID = "0a1b2c3d-0000-4000-8000-000000000000"
FORKING = """
import multiprocessing, sys, numpy as np, lance_cuvs as lc
def encode():
    model = lc.IvfPqTrainingOutput.from_arrays(
        np.eye(4), np.ones((2, 16, 2)), metric_type="l2", num_bits=4)
    try:
        print(len(lc.encode_vectors(np.eye(4), training=model, backend=sys.argv[1])), flush=True)
    except lc.BackendUnavailableError as error:
        print(error.reason, error, flush=True)
if sys.argv[2] == "ours":
    encode()
else:
    from cuda.bindings import driver
    driver.cuInit(0)
child = multiprocessing.get_context("fork").Process(target=encode)
child.start()
child.join()
"""


@pytest.mark.parametrize("name", [f"MIG-{UUID}", f"mig-{UUID.upper()}", f"GPU-{UUID}", "1"])
def test_a_mig_instance_is_found_by_the_name_that_nvidia_smi_gives_it(name):
    found = [lance_cuvs.Device("GPU-other", 0, "A"), lance_cuvs.Device(f"GPU-{UUID}", 1, "B")]
    assert Request.parse("gpu", name).allowed(found) == found[1:]


@pytest.mark.parametrize("starter", ["ours", "another library"])
def test_a_child_that_was_forked_after_cuda_started_is_told_to_spawn(gpu_backend, starter):
    command = [sys.executable, "-c", FORKING, gpu_backend, starter]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert said[-1].startswith("device_failed") and '"spawn"' in said[-1]


@pytest.mark.each_environment
@pytest.mark.parametrize("name", FLAVOURS)
def test_any_error_of_a_flavours_libraries_is_a_reason_to_pass_it_over(monkeypatch, name):
    monkeypatch.setattr(type(flavour(name)), "devices", lambda _: {}["a symbol"])
    assert name not in {each for device in lance_cuvs.devices() for each in device.flavours}
    vectors = blobs(300, 8)
    with pytest.raises(lance_cuvs.BackendUnavailableError, match="a symbol"):
        lance_cuvs.encode_vectors(vectors, training=model_near(vectors), backend=name)


@pytest.mark.gpu
def test_an_upload_takes_any_strides_and_is_over_when_it_returns(workspace):
    values = np.arange(1 << 22, dtype=np.int32).reshape(2048, -1)
    pointer = workspace.allocate(values.nbytes)
    pinned = workspace.pinned(values.shape, np.int32)
    pinned[:] = values
    for given, expected in ((values.T, values.T), (pinned, values)):
        workspace.upload(pointer, given)
        if given is pinned:
            pinned[-1] = 0
        np.testing.assert_array_equal(workspace.fetch(pointer, values.shape, np.int32), expected)


@pytest.mark.gpu
def test_only_contiguous_pinned_memory_can_be_queued(workspace):
    pinned, pointer = workspace.pinned((4, 4), np.int32), workspace.allocate(64)
    workspace.queue_upload(pointer, pinned[1:])
    for wrong in (pinned.copy(), pinned[:, :2]):
        with pytest.raises(ValueError, match="pinned"):
            workspace.queue_upload(pointer, wrong)
        with pytest.raises(ValueError, match="pinned"):
            workspace.queue_download(wrong, pointer)


@pytest.mark.parametrize("pins", [0, 3])
@pytest.mark.parametrize("index_type", ["IVF_PQ", "IVF_HNSW_SQ"])
def test_a_system_that_pins_little_gives_the_same_results(
    gpu_backend, tmp_path, monkeypatch, caplog, pins, index_type
):
    """Only the refusal is made up: the copies from pageable memory are CUDA's own."""
    from cuda.bindings import driver

    vectors = blobs(40_000, 64)
    uri, options = write(tmp_path / "d", vectors), {"backend": gpu_backend}

    def results(model):
        segment = lance_cuvs.build_segment(uri, training=model, batch_size=3000, **options)
        nearest = lance_cuvs.nearest_exact(uri, "vector", vectors[:50], **options)
        files = sorted(Path(uri, "_indices", segment.uuid).iterdir())
        return [path.read_bytes() for path in files], nearest.to_pydict()

    register, calls = driver.cuMemHostRegister, itertools.count()
    refusal = (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
    with monkeypatch.context() as patch, caplog.at_level("INFO", "lance_cuvs"):
        patch.setattr(
            driver, "cuMemHostRegister", lambda *a: register(*a) if next(calls) < pins else refusal
        )
        model = lance_cuvs.train_ivf(uri, index_type=index_type, num_partitions=8, **options)
        unpinned = results(model)
    assert "Could not pin" in caplog.text
    assert unpinned == results(model)
    if gpu_backend == "jit":
        again = lance_cuvs.train_ivf(uri, index_type=index_type, num_partitions=8, **options)
        assert again.ivf_centroids() == model.ivf_centroids()
