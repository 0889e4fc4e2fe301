"""Training in two levels, and on a sample that does not fit a device."""

import errno
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from test_training import DISTRIBUTIONS

import lance_cuvs
from conftest import FLAVOURS
from lance_cuvs.backends.contract import Memory
from lance_cuvs.backends.cpu.backend import CpuBackend
from lance_cuvs.backends.flavours import flavour
from lance_cuvs.backends.memory import Budget, Limits
from lance_cuvs.backends.selector import choose
from lance_cuvs.build.encode.plan import plan_encoding
from lance_cuvs.build.train.plan import plan_streaming, plan_training
from lance_cuvs.build.writing_plan import plan_writing, writing_budget
from lance_cuvs.model import ModelShape
from lance_cuvs.model.quantizers.pq import ProductQuantizer
from lance_cuvs.model.spec import default_partitions
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.device import CPU
from lance_cuvs.training.kmeans import share_centroids
from quality_data import bits
from reference import arrays_of
from samples import METRICS, blobs, encoded, write
from searching import SIZES, flat_data

QUICK = {"num_sub_vectors": 2, "num_bits": 4}


def group_by(monkeypatch, size):
    monkeypatch.setattr(CpuBackend, "group_size", size)
    if "jit" in FLAVOURS:
        monkeypatch.setattr("lance_cuvs_jit.backend.GROUP_SIZE", size)


def with_room_for(monkeypatch, most):
    """As if a device held only that many rows."""

    def plan(backend, shape, budget, rows, codebook_rows):
        return plan_training(backend, shape, budget, min(rows, most), codebook_rows)

    for module in ("sample_place", "plan"):
        monkeypatch.setattr(f"lance_cuvs.build.train.{module}.plan_training", plan)


def without_hubs(vectors, metric):
    """Serving the long rows would trade error for recall."""
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True) if metric == "dot" else vectors


def error_of(vectors, training):
    """The mean squared distance to the nearest centroid, in float64."""
    points, centroids = vectors.astype(np.float64), arrays_of(training)[0]
    if training.metric_type != "L2":
        points /= np.linalg.norm(points, axis=1, keepdims=True)
    nearest = ((centroids**2).sum(axis=1) - 2 * points @ centroids.T).min(axis=1)
    return (nearest + (points**2).sum(axis=1)).mean()


def assert_sizes_are_true(vectors, training, backend):
    sizes = np.bincount(encoded(vectors, training, "cpu")[0], minlength=training.num_partitions)
    moved = np.abs(sizes - training.report.partition_sizes).sum()
    assert moved <= (len(vectors) / 100 if backend == "prebuilt" else 0)
    return sizes


@pytest.mark.parametrize("metric", METRICS)
def test_two_levels_fit_as_well_as_one(tmp_path, monkeypatch, exact_backend, metric):
    vectors = without_hubs(blobs(12_000, 24, count=40), metric)
    uri = write(tmp_path, vectors)
    options = {"metric_type": metric, "num_partitions": 256, "backend": exact_backend, **QUICK}
    group_by(monkeypatch, 256)
    flat = lance_cuvs.train_ivf(uri, "vector", **options)
    group_by(monkeypatch, 32)
    calls = []
    grouped = lance_cuvs.train_ivf(uri, "vector", progress=lambda *at: calls.append(at), **options)
    again = lance_cuvs.train_ivf(uri, "vector", **options)

    prints = [each.to_model().fingerprint() for each in (flat, grouped, again)]
    assert prints[0] != prints[1] == prints[2]
    assert error_of(vectors, grouped) < 1.02 * error_of(vectors, flat)
    assert_sizes_are_true(vectors, grouped, exact_backend)
    done = [done for stage, done, _ in calls if stage == "train_ivf"]
    assert done == sorted(done) and done[-1] == 50


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("draw", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_groups_are_filled_and_balanced(tmp_path, monkeypatch, exact_backend, draw, streamed):
    vectors = draw(np.random.default_rng(0)).astype(np.float32)
    group_by(monkeypatch, 16)
    with_room_for(monkeypatch, 2100 if streamed else len(vectors))
    training = lance_cuvs.train_ivf(
        write(tmp_path, vectors), "vector", num_partitions=128, backend=exact_backend, **QUICK
    )
    sizes = assert_sizes_are_true(vectors, training, exact_backend)
    assert sizes.min() > 0 and sizes.max() < 6 * sizes.mean()


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("max_iters", [1, 50])
@pytest.mark.parametrize(("distinct", "copies"), [(128, 0), (128, 3000), (1, 500), (40, 500)])
def test_groups_of_few_distinct_rows(
    tmp_path, monkeypatch, exact_backend, distinct, copies, max_iters
):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((distinct, 8), np.float32)
    vectors = np.vstack([vectors, vectors[rng.integers(min(distinct, 3), size=copies)]])
    group_by(monkeypatch, 16)
    training = lance_cuvs.train_ivf(
        write(tmp_path, rng.permutation(vectors)), "vector", num_partitions=128,
        max_iters=max_iters, backend=exact_backend, **QUICK,
    )  # fmt: skip
    assert training.report.iterations["train_ivf"] <= max_iters
    assert np.count_nonzero(assert_sizes_are_true(vectors, training, exact_backend)) == distinct


@pytest.mark.parametrize("seed", range(20))
def test_centroids_are_shared_by_load_within_each_groups_rows(seed):
    rng = np.random.default_rng(seed)
    most = rng.integers(0, rng.choice([4, 1000]), 30)
    loads, total = rng.lognormal(0, 2, 30), int(rng.integers(30, 3000))
    sizes = share_centroids(loads, most, total)
    assert sizes.sum() == min(total, most.sum())
    assert (np.minimum(most, 1) <= sizes).all() and (sizes <= most).all()


@pytest.mark.filterwarnings("error", "ignore:Under dot, Lance.s optimize_indices")
@pytest.mark.parametrize(
    ("metric", "index_type", "dtype", "partitions"),
    [("l2", "IVF_PQ", "f4", 200), ("cosine", "IVF_RQ", "f2", 200), ("dot", "IVF_PQ", "f8", 20)],
)
def test_a_streamed_sample_fits_as_well_as_a_resident_one(
    tmp_path, monkeypatch, backend, metric, index_type, dtype, partitions
):
    vectors = without_hubs(blobs(12_000, 24, dtype, count=10), metric)
    uri, options = write(tmp_path, vectors), QUICK.copy() if index_type == "IVF_PQ" else {}
    options |= {"index_type": index_type, "metric_type": metric, "num_partitions": partitions}
    options |= {"sample_rate": 1000, "backend": backend}
    resident = lance_cuvs.train_ivf(uri, "vector", **options)
    with_room_for(monkeypatch, 3000)
    streamed = lance_cuvs.train_ivf(uri, "vector", **options)

    assert any("streamed" in note for note in streamed.report.notes)
    assert streamed.report.rows_indexed == len(vectors)
    assert error_of(vectors, streamed) < 1.02 * error_of(vectors, resident)
    assert_sizes_are_true(vectors, streamed, backend)


def test_a_streamed_sample_of_bits_gives_centroids_of_bits(tmp_path, monkeypatch, backend):
    rows = bits(6000, 16)
    with_room_for(monkeypatch, 1500)
    model = lance_cuvs.train_ivf(write(tmp_path, rows), num_partitions=24, backend=backend)
    assert any("streamed" in note for note in model.report.notes)
    distances = np.bitwise_count(rows[:, None] ^ model.to_model().centroids).sum(axis=2)
    assert distances.min(axis=1).mean() < 0.11 * 128  # a tenth of each row's bits are noise


def test_search_codes_are_learnt_from_a_streamed_sample(tmp_path, monkeypatch, exact_backend):
    with_room_for(monkeypatch, 2100)
    training = lance_cuvs.train_ivf_pq(
        write(tmp_path, flat_data(4000)[0]), "vector", **SIZES, codes="search",
        backend=exact_backend,
    )  # fmt: skip
    assert any("streamed" in note for note in training.report.notes)
    assert training.search_gain > 0.01


@pytest.fixture(scope="module")
def oversized(tmp_path_factory):
    """Of 123 MB."""
    return write(tmp_path_factory.mktemp("oversized"), np.tile(blobs(1000, 512), (60, 1)))


def train_within(uri, backend, **limits):
    return lance_cuvs.train_ivf_pq(
        uri, "vector", num_partitions=64, sample_rate=1000, max_iters=1, backend=backend, **QUICK,
        **limits,
    )  # fmt: skip


@pytest.mark.filterwarnings("error")
def test_a_sample_past_the_memory_limit_is_used_whole(oversized, backend):
    setting = "host_memory_limit" if backend == "cpu" else "memory_limit"
    report = train_within(oversized, backend, **{setting: "200MiB"}).report
    assert report.rows_indexed == sum(report.partition_sizes) == 60_000
    where = "a temporary file" if backend == "cpu" else "the host's memory"
    assert f"The training sample was streamed from {where}." in report.notes


def test_a_sample_with_no_room_anywhere_is_reduced_with_a_warning(oversized, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100e6))
    with pytest.warns(lance_cuvs.QualityWarning, match="reduced from 60,000 to 41,503.*TMPDIR"):
        train_within(oversized, "cpu", host_memory_limit="200MiB")


def test_with_no_temporary_folder_the_sample_is_reduced(oversized, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.warns(lance_cuvs.QualityWarning, match="reduced from 60,000"):
        train_within(oversized, "cpu", host_memory_limit="200MiB")


def test_a_codebook_that_saw_few_rows_is_warned_of(tmp_path, monkeypatch):
    with_room_for(monkeypatch, 1000)
    with pytest.warns(lance_cuvs.QualityWarning, match="codebook was trained on only 1,000 rows"):
        train_within(write(tmp_path, blobs(5000, 8)), "cpu")


@pytest.mark.parametrize("mebibytes", [110, 130, 160, 256, 1024])
@pytest.mark.parametrize("dimension", [8, 128, 768])
def test_streaming_starves_no_stage(pretend_cores, dimension, mebibytes):
    pretend_cores(16)
    shape = ModelShape(Metric.L2, 64, ProductQuantizer(dimension, 8, 8), np.dtype(np.float32))
    backend, budget = CpuBackend(), Budget(Memory(mebibytes << 20))
    resident = plan_training(backend, shape, budget, 300_000, 1 << 16)
    if plan := plan_streaming(backend, shape, [CPU], budget, 300_000, 1 << 16, 10**12):
        assert plan.codebook.sample_rows > 0.9 * min(resident.sample_rows, 1 << 17)
        assert plan.sampling.batch_rows == resident.batch_rows
    assert mebibytes < 1024 or min(plan.sampling.threads, plan.group.threads) >= 4


def test_a_disk_that_fills_is_an_error_that_names_it(oversized, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("os.posix_fallocate", full)
    with pytest.raises(lance_cuvs.StorageError, match=r"No space left.*TMPDIR"):
        train_within(oversized, "cpu", host_memory_limit="200MiB")


def test_groups_spread_over_devices_and_give_the_same_model(tmp_path, monkeypatch, exact_backend):
    def several(request, shape, seconds):
        choice = choose(request, shape, seconds)
        twins = [replace(choice.devices[0], id=f"twin-{number}") for number in range(count)]
        return replace(choice, devices=twins)

    uri, models = write(tmp_path, blobs(12_000, 24)), []
    with_room_for(monkeypatch, 2100)
    monkeypatch.setattr("lance_cuvs.build.train.choose", several)
    monkeypatch.setattr(
        "lance_cuvs.build.train.sample_place.training_devices", lambda *given: given[-1]
    )
    for count in (1, 3):  # noqa: B007
        options = {"num_partitions": 256, "backend": exact_backend, **QUICK}
        models.append(lance_cuvs.train_ivf(uri, "vector", **options))
    assert models[0].to_model().fingerprint() == models[1].to_model().fingerprint()
    used = models[1].report.devices
    assert [device.id for device in used] == ["twin-0", "twin-1", "twin-2"]
    assert exact_backend == "cpu" or sum(device.bytes_uploaded > 0 for device in used) > 1
    alone = lance_cuvs.build_segment(uri, "vector", shard_strategy="single", **options)
    assert len(alone.training.report.devices) == 1


@pytest.mark.parametrize("name", FLAVOURS)
def test_a_million_wide_partitions_fit_the_default_limits(monkeypatch, pretend_cores, name):
    shape = ModelShape(Metric.COSINE, 10**6, ProductQuantizer(768, 8, 96), np.dtype(np.float32))
    backend, gpu, rows = flavour(name), lance_cuvs.Device("GPU-0", 0, "Test"), 256 * 10**6
    monkeypatch.setattr("lance_cuvs.backends.memory.free_host_memory", lambda: 120 << 30)
    pretend_cores(16)
    monkeypatch.setattr("lance_cuvs.backends.cuda.workspace.free_memory", lambda _: 79 << 30)

    budget = Limits().budget(gpu, may_grow=True)
    streaming = plan_streaming(backend, shape, [gpu], budget, rows, 1 << 16, 10**12)
    assert (streaming.sampling.sample_rows, streaming.in_file) == (rows, True)
    assert (
        streaming.grouping(shape, rows).most_rows
        >= 2 * rows / streaming.grouping(shape, rows).count
    )

    budget = Limits().budget(gpu, model=backend.encoding_memory(shape, 0, 0))
    sizes = {"num_vectors": 4 * 10**9, "batch_size": None, "shard_rows": 1 << 19}
    plan = plan_encoding(backend, shape, gpu, budget, **sizes)
    assert plan == replace(
        plan_encoding(backend, shape, gpu, Budget(Memory(1 << 40, 1 << 40)), **sizes),
        spare_host_bytes=plan.spare_host_bytes,
    )
    assert (
        plan_writing(shape, np.full(10**6, 4000), writing_budget(shape, Limits())).page_rows
        > 10_000
    )


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
def test_no_json_lists_very_many_partitions(tmp_path):
    vectors, rng = blobs(300, 2), np.random.default_rng(0)
    uri, root = write(tmp_path / "source", vectors), tmp_path / "artifact"
    training = lance_cuvs.IvfPqTrainingOutput.from_arrays(
        rng.standard_normal((70_000, 2)), rng.random((2, 256, 1)), metric_type="l2", num_bits=8
    )
    training = replace(training, report=replace(training.report, partition_sizes=[*range(70_000)]))
    built = lance_cuvs.build_ivf_pq_artifact(
        uri, "vector", training=training, artifact_uri=root, backend="cpu"
    )
    copy = lance_cuvs.IvfPqArtifactOutput.load(built.download(tmp_path / "copy").artifact_uri)

    manifest = (tmp_path / "copy/_lance_cuvs/manifest.json").read_text()
    assert len(manifest) < 5000 and '"format_version":4' in manifest
    stored = pa.ipc.open_file(training.to_bytes())
    assert len(stored.schema.metadata[b"lance_cuvs.model"]) < 5000
    assert copy.training.report == training.report
    sizes = np.bincount(encoded(vectors, copy.training, "cpu")[0], minlength=70_000)
    assert copy.report.to_dict()["partition_sizes"] == sizes.tolist()
    assert copy.write_segment(uri).report.rows_indexed == 300

    (root / "_lance_cuvs/partition_sizes.bin").write_bytes(bytes(8 * 70_000))
    with pytest.raises(lance_cuvs.InvalidArtifactError, match=r"partition_sizes\.bin"):
        lance_cuvs.IvfPqArtifactOutput.load(root)


@pytest.mark.parametrize(
    ("rows", "partitions"), [(0, 1), (10**6, 244), (5 * 10**7, 12_207), (10**9, 63_245)]
)
def test_the_default_number_of_partitions(rows, partitions):
    assert default_partitions(rows, None) == partitions


@pytest.mark.filterwarnings("error")
def test_few_iterations_still_leave_groups_balanced(tmp_path, monkeypatch):
    vectors = np.random.default_rng(0).standard_normal((4000, 256), np.float32)
    group_by(monkeypatch, 64)
    training = lance_cuvs.train_ivf(
        write(tmp_path, vectors), "vector", index_type="IVF_FLAT", num_partitions=512, max_iters=2,
        backend="cpu",
    )  # fmt: skip
    assert max(training.report.partition_sizes) < 6 * len(vectors) / 512
