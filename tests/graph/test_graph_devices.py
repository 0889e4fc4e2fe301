"""Several devices sharing a segment's graphs. One device listed three times stands in for three."""

import threading
from contextlib import contextmanager
from dataclasses import replace

import lance
import pytest

import lance_cuvs
from graphs import read_graphs
from lance_cuvs.backends import selector
from lance_cuvs.backends.cpu.backend import CpuBackend
from lance_cuvs.backends.flavours import flavour
from lance_cuvs.build.link import local
from samples import blobs, model_near, write

VECTORS = blobs(3000, 16)
MODEL = model_near(VECTORS, partitions=12, index_type="IVF_HNSW_SQ")


class Watched:
    """A real backend that calls `before(device)` ahead of each graph."""

    def __init__(self, backend, before):
        self._backend, self._before = backend, before

    def __getattr__(self, name):
        return getattr(self._backend, name)

    @contextmanager
    def graph_steps(self, rows, device, most_bytes):
        self._before(device)
        with self._backend.graph_steps(rows, device, most_bytes) as steps:
            yield steps


@pytest.fixture
def build(tmp_path, monkeypatch, backend):
    uri, real = write(tmp_path, VECTORS), CpuBackend() if backend == "cpu" else flavour(backend)
    devices = [replace(real.devices()[0], id=name, name=name) for name in "abc"]

    def build(before=lambda device: None, shard_strategy="forced", **options):
        choice = selector.Choice(Watched(real, before), devices)
        monkeypatch.setattr(local, "choose", lambda *_: choice)
        segment = lance_cuvs.build_segment(
            lance.dataset(uri),
            training=MODEL,
            backend="cpu",
            shard_strategy=shard_strategy,
            **options,
        )
        return segment.report, [*read_graphs(uri, segment.uuid)]

    return build


def test_the_devices_work_at_once_and_give_the_graphs_of_one(build):
    seen, all_have_begun = set(), threading.Event()

    def wait_for_the_others(device):
        seen.add(device.id)
        if len(seen) == 3:
            all_have_begun.set()
        assert all_have_begun.wait(60)

    report, graphs = build(wait_for_the_others)
    assert "3 devices shared the graphs." in report.notes
    assert graphs == build(shard_strategy="single")[1]


def test_the_others_take_over_from_a_device_that_fails(build):
    def fail(device):
        if device.id != "c":
            raise lance_cuvs.DeviceError("it fell off the bus")

    report, graphs = build(fail)
    assert "a dropped out: it fell off the bus" in report.notes and graphs == build()[1]


@pytest.mark.parametrize("error", [lance_cuvs.DeviceError, ZeroDivisionError])
def test_a_failure_of_all_leaves_nothing(build, tmp_path, error):
    def fail(device):
        raise error("no luck")

    with pytest.raises(error, match="no luck"):
        build(fail)
    assert not (tmp_path / "_indices").exists()


def test_an_interruption_stops_the_lanes_and_leaves_nothing(build, tmp_path):
    interrupted, begun = threading.Event(), []

    def progress(stage, done, total):
        if stage == "link":
            interrupted.set()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(lambda device: (begun.append(device), interrupted.wait(60)), progress=progress)
    assert len(begun) <= 6 and not (tmp_path / "_indices").exists()
    assert not [each for each in threading.enumerate() if "link" in each.name]
