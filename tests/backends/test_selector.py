"""Choosing a backend. Broken installations are tried for real in tests/installs."""

import json
import os
import subprocess
import sys
from concurrent.futures import Future
from contextlib import nullcontext
from importlib import metadata

import numpy as np
import pytest
from packaging.requirements import Requirement

import lance_cuvs
from conftest import FLAVOURS, with_gpu
from lance_cuvs.backends import flavours
from lance_cuvs.model import ModelShape
from lance_cuvs.model.quantizers.pq import ProductQuantizer
from lance_cuvs.numerics.metric import Metric
from samples import blobs, model_near, write

VECTORS = blobs(300, 16)
MODEL = model_near(VECTORS)
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
pytestmark = pytest.mark.each_environment


def run(program, **environment):
    command, settings = [sys.executable, "-c", program], {**os.environ, **environment}
    return subprocess.run(command, env=settings, capture_output=True, text=True, check=True)


def report_of(backend):
    table = lance_cuvs.encode_vectors(VECTORS, training=MODEL, backend=backend)
    return json.loads(table.schema.metadata[b"lance_cuvs.report"])


@pytest.mark.gpu
def test_only_the_expected_flavours_are_installed():
    if not (expected := os.environ.get("LANCE_CUVS_EXPECT_FLAVOURS")):
        pytest.skip("LANCE_CUVS_EXPECT_FLAVOURS is not set")
    assert sorted(expected.split(",")) == FLAVOURS


def test_importing_loads_no_flavour_and_no_cuda():
    program = "import sys; from lance_cuvs import *; print(*sys.modules)"
    roots = {name.partition(".")[0] for name in run(program).stdout.split()}
    assert "lance" in roots
    assert not roots & {"cuda", "numba", "cupy", "cuvs", "lance_cuvs_jit", "lance_cuvs_full", "ray"}


def test_a_call_that_finds_no_gpu_does_not_keep_its_rows():
    program = """
import gc, weakref, numpy as np, lance_cuvs as lc
def call(rows):
    print(len(lc.devices()))
    return weakref.ref(rows)
kept = call(np.eye(4))
gc.collect()
print(kept())
"""
    assert run(program, **NO_GPU).stdout.split() == ["0", "None"]


def test_auto_without_a_gpu_warns_once_and_names_never_fall_back(tmp_path):
    uri = write(tmp_path / "source", VECTORS)
    program = f"""
import lance_cuvs as lc
training = lc.train_ivf_pq({uri!r}, "vector", max_iters=1)
out = {uri + "2"!r}
report = lc.build_ivf_pq_artifact({uri!r}, "vector", training=training, artifact_uri=out).report
print(report.backend, report.fallback_reason, lc.devices().reason, len(lc.devices()))
for name in ("gpu", "jit", "prebuilt"):
    try:
        lc.train_ivf_pq({uri!r}, "vector", backend=name)
    except lc.BackendUnavailableError as error:
        print(error.reason)
"""
    finished = run(program, **NO_GPU)
    backend, reason, listed, count, *refusals = finished.stdout.split()
    assert (backend, listed, count) == ("cpu", reason, "0")
    assert reason in ({"no_driver", "no_device"} if FLAVOURS else {"no_flavour"})
    named = [reason if name in FLAVOURS else "no_flavour" for name in ("jit", "prebuilt")]
    assert refusals == [reason, *named]
    assert finished.stderr.count("FallbackWarning: Running on the CPU") == 1


@pytest.mark.filterwarnings("error")
def test_the_environment_applies_only_where_the_argument_is_auto(monkeypatch):
    monkeypatch.setenv("LANCE_CUVS_BACKEND", "CPU")
    assert (report_of("auto")["backend"], report_of("auto")["fallback_reason"]) == ("cpu", None)
    monkeypatch.setenv("LANCE_CUVS_BACKEND", "tpu")
    assert report_of("cpu")["backend"] == "cpu"
    with pytest.raises(lance_cuvs.InvalidArgumentError, match="LANCE_CUVS_BACKEND='tpu'"):
        report_of("auto")


def test_an_old_driver_has_its_own_reason_and_remedy():
    pytest.importorskip("cuda.bindings")
    from lance_cuvs.backends.cuda.driver import require_driver

    require_driver(13000, 13)
    require_driver(13000, 12)
    with pytest.raises(lance_cuvs.BackendUnavailableError, match=r"12\.4.*cu12") as caught:
        require_driver(12040, 13)
    assert caught.value.reason == "driver_too_old"


def test_a_shape_past_an_old_cuvs_has_its_own_reason():
    cuvs = pytest.importorskip("lance_cuvs_full.versions").Cuvs
    shape = ModelShape(Metric.L2, 262_141, ProductQuantizer(8, 8, 2), np.dtype(np.float32))
    cuvs((26, 4), 13).require_shape(shape)
    with pytest.raises(lance_cuvs.BackendUnavailableError, match="lance-cuvs-jit") as caught:
        cuvs((26, 2), 13).require_shape(shape)
    assert caught.value.reason == "unsupported_shape"


@pytest.mark.filterwarnings("error::lance_cuvs.FallbackWarning")
def test_auto_keeps_a_small_job_on_the_cpu_quietly_and_gpu_does_not(gpu_backend):
    assert (report_of("auto")["backend"], report_of("auto")["fallback_reason"]) == (
        "cpu",
        "small_job",
    )
    assert report_of("gpu")["backend"] == FLAVOURS[0]


LARGE_JOB = """
import json, numpy as np, lance_cuvs as lc
rng = np.random.default_rng(0)
model = lc.IvfPqTrainingOutput.from_arrays(
    rng.random((20_000, 8), "f4"), rng.random((2, 256, 4), "f4"), metric_type="l2", num_bits=8)
{setup}
table = lc.encode_vectors(rng.random((4_000_000, 8), "f4"), training=model)
print(table.schema.metadata[b"lance_cuvs.report"].decode())
"""
BREAK_THE_COMPILER = """
from lance_cuvs_jit import compiler, launcher
launcher.kernel_specs = lambda *job: [compiler.KernelSpec("ptx", "to_ptx")]
"""
OUTGROW_CUVS = """
from lance_cuvs_full import backend, versions
backend.PrebuiltBackend.preference = 0
backend.installed = lambda: versions.Cuvs((26, 2), 13)
model = lc.IvfPqTrainingOutput.from_arrays(
    rng.random((262_141, 8), "f4"), rng.random((2, 256, 4), "f4"), metric_type="l2", num_bits=8)
"""


@pytest.mark.gpu
@pytest.mark.skipif(len(FLAVOURS) < 2, reason="needs both flavours")
@pytest.mark.parametrize(
    ("setup", "backend", "reason"),
    [
        ("", "jit", None),
        (BREAK_THE_COMPILER, "prebuilt", "compile_failed"),
        (OUTGROW_CUVS, "jit", "unsupported_shape"),
    ],
    ids=["whole", "a kernel does not compile", "too many partitions for cuVS"],
)
def test_auto_prefers_jit_and_then_the_other_flavour(setup, backend, reason):
    with_gpu(backend)
    finished = run(LARGE_JOB.format(setup=setup))
    report = json.loads(finished.stdout)
    assert (report["backend"], report["fallback_reason"]) == (backend, reason)
    assert "FallbackWarning" not in finished.stderr


@pytest.mark.skipif(not FLAVOURS, reason="needs a flavour")
def test_a_flavour_installs_and_runs_only_beside_its_own_version_of_the_core(monkeypatch):
    package = flavours.entry_points()[FLAVOURS[0]].dist
    assert f"lance-cuvs-core=={lance_cuvs.__version__}" in package.requires
    assert package.version == lance_cuvs.__version__
    monkeypatch.setattr(flavours, "_core_version", lambda: "9.9.9")
    with pytest.raises(lance_cuvs.BackendUnavailableError, match=r"core 9\.9\.9") as caught:
        report_of(FLAVOURS[0])
    assert caught.value.reason == "unsupported_version"


@pytest.mark.parametrize(
    ("release", "is_taken"),
    [("25.12.0", False), ("26.2.0", True), ("26.12.1", True), ("27.2.0", False)],
)
def test_cuvs_is_taken_to_the_end_of_the_abi_that_was_tested(monkeypatch, release, is_taken):
    versions = pytest.importorskip("lance_cuvs_full.versions")
    monkeypatch.setattr(versions, "_version_of", lambda _: release)
    with nullcontext() if is_taken else pytest.raises(lance_cuvs.BackendUnavailableError):
        assert versions.installed().cuda_major == 13
    extra = next(each for each in metadata.requires("lance-cuvs-full") if "cuvs-cu13" in each)
    assert Requirement(extra).specifier.contains(release) == is_taken


@pytest.mark.parametrize("name", FLAVOURS)
def test_a_gpu_that_is_too_old_is_ruled_out_before_any_work(monkeypatch, name):
    def discover(*capabilities):
        found = [
            lance_cuvs.Device(f"GPU-{at}", at, "Tesla", each)
            for at, each in enumerate(capabilities)
        ]
        (answer := Future()).set_result((13_000, found))
        monkeypatch.setattr(
            "lance_cuvs.backends.cuda.driver._discovery", lambda: (os.getpid(), answer)
        )

    discover((6, 1), (7, 5))
    assert [each.index for each in flavours.flavour(name).devices()] == [1]
    discover((6, 1))
    with pytest.warns(lance_cuvs.FallbackWarning, match="Tesla is older"):
        assert report_of("auto")["fallback_reason"] == "no_device"
