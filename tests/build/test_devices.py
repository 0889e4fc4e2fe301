"""Several real encoders sharing one build. One GPU listed twice stands in for two."""

import itertools
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import lance_cuvs
from lance_cuvs.backends import selector
from lance_cuvs.backends.cpu.backend import CpuBackend
from lance_cuvs.backends.flavours import flavour
from lance_cuvs.backends.request import Request
from lance_cuvs.build.costs import worthwhile_devices
from lance_cuvs.build.encode import local
from lance_cuvs.model import ModelShape
from lance_cuvs.model.quantizers.pq import ProductQuantizer
from samples import assert_same_rows, blobs, model_near, write

VECTORS = blobs(12_000, 32)
MODEL = model_near(VECTORS)


class Watched:
    """A real backend that calls `before(device)` ahead of each batch."""

    def __init__(self, backend, before):
        self._backend, self._before = backend, before

    def __getattr__(self, name):
        return getattr(self._backend, name)

    @contextmanager
    def load(self, model, device):
        with self._backend.load(model, device) as loaded:
            yield self._Loaded(loaded, lambda: self._before(device))

    class _Loaded:
        def __init__(self, loaded, before):
            self._loaded, self._before = loaded, before

        @contextmanager
        def encoder(self, batch_rows):
            with self._loaded.encoder(batch_rows) as encoder:
                encode = encoder.encode
                encoder.encode = lambda rows: (self._before(), encode(rows))[1]
                yield encoder


@pytest.fixture
def build(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("LANCE_CUVS_SHARD_ROWS", "500")
    uri, names = write(tmp_path / "source", VECTORS), itertools.count()
    real = CpuBackend() if backend == "cpu" else flavour(backend)
    devices = [replace(real.devices()[0], id=name) for name in "abc"]

    def build(before=lambda device: None, shard_strategy="forced", training=MODEL, **options):
        choice = selector.Choice(Watched(real, before), devices)
        monkeypatch.setattr(local, "choose", lambda *_: choice)
        return lance_cuvs.build_ivf_pq_artifact(
            uri, "vector", training=training, artifact_uri=tmp_path / str(next(names)),
            batch_size=250, shard_strategy=shard_strategy, **options,
        )  # fmt: skip

    return build


def test_a_slow_device_is_left_fewer_shards(build, backend):
    nearly_done, slow_has_begun = threading.Event(), threading.Event()

    def hold_back_a(device):
        if device.id == "a":
            slow_has_begun.set()
        assert (nearly_done if device.id == "a" else slow_has_begun).wait(60)

    def progress(stage, done, total):
        if done >= total - 1000:
            nearly_done.set()

    artifact = build(hold_back_a, progress=progress)

    rows = [device.rows for device in artifact.report.devices]
    assert 0 < rows[0] <= 1000 and sum(rows) == len(VECTORS)
    assert all(device.seconds > 0 for device in artifact.report.devices)
    assert_same_rows(artifact, build(shard_strategy="single"), backend)


def test_a_failed_devices_shards_go_to_the_others(build, backend, index_type):
    build = partial(build, training=model_near(VECTORS, index_type=index_type))
    batches, failed, calls = itertools.count(), threading.Event(), []

    def fail_b(device):
        if device.id != "b":
            assert failed.wait(60)
        elif next(batches) == 7:
            failed.set()
            raise lance_cuvs.DeviceError("fell off the bus")

    artifact = build(fail_b, progress=lambda stage, done, total: calls.append(done))

    assert [each.failure for each in artifact.report.devices] == [None, "fell off the bus", None]
    assert sum(device.rows for device in artifact.report.devices) == len(VECTORS)
    assert calls == sorted(calls) and calls[-1] == len(VECTORS)
    assert_same_rows(artifact, build(shard_strategy="single"), backend)


@pytest.mark.parametrize("error", [lance_cuvs.DeviceError("all gone"), KeyError("a bug")])
def test_a_failure_that_no_device_can_make_good_surfaces(build, error):
    def fail(device):
        raise error

    with pytest.raises(type(error)) as caught:
        build(fail)
    assert caught.value is error


def test_auto_adds_devices_only_where_they_repay_starting():
    shape = ModelShape(
        MODEL.to_model().metric, 2048, ProductQuantizer(768, 8, 96), np.dtype(np.float32)
    )
    counts = [worthwhile_devices(shape, rows, most=8) for rows in (10**6, 10**7, 10**9)]
    assert counts == [1, 2, 8]


def test_gpus_are_listed_and_can_be_named(tmp_path, monkeypatch, gpu_backend):
    first = lance_cuvs.devices()[0]
    assert first.id.startswith("GPU-") and first.name and first.memory > 1 << 30
    assert first.compute_capability >= (7, 0) and gpu_backend in first.flavours
    uri = write(tmp_path / "source", VECTORS[:300])

    def train(devices):
        return lance_cuvs.train_ivf_pq(uri, "vector", devices=devices, backend=gpu_backend)

    monkeypatch.setenv("LANCE_CUVS_DEVICES", f" {first.id.upper()}, ")
    assert train([0]).report.devices[0].id == first.id
    with pytest.raises(lance_cuvs.InvalidArgumentError, match=f"'99'.*{first.id}"):
        train([0, 99])


def test_the_callers_current_context_is_neither_needed_nor_changed(gpu_backend):
    from cuda.bindings import driver

    found = []

    def on_a_fresh_thread():
        found.append(int(driver.cuCtxGetCurrent()[1]))
        lance_cuvs.encode_vectors(VECTORS, training=MODEL, backend=gpu_backend)
        found.append(int(driver.cuCtxGetCurrent()[1]))

    thread = threading.Thread(target=on_a_fresh_thread)
    thread.start()
    thread.join()
    assert found == [0, 0]


GPUS = [lance_cuvs.Device(f"GPU-{index}f", index, "Test") for index in range(3)]


def test_both_allowlists_apply(monkeypatch):
    monkeypatch.setenv("LANCE_CUVS_DEVICES", "GPU-1f,2")
    assert Request.parse("gpu", [0, "2"]).allowed(GPUS) == GPUS[2:]
    assert Request.parse("gpu", GPUS[1]).allowed(GPUS) == GPUS[1:2]
    with pytest.raises(lance_cuvs.InvalidArgumentError, match="no device in common"):
        Request.parse("gpu", 0).allowed(GPUS)
    with pytest.raises(lance_cuvs.InvalidArgumentError, match="empty"):
        Request.parse("gpu", [])
