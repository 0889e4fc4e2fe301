"""Sizes past 32-bit indices and grid limits."""

import lance
import numpy as np
import pytest

import lance_cuvs
from lance_cuvs.backends.flavours import flavour
from reference import assert_encoded
from samples import blobs, model_near, rows_of, write


@pytest.mark.parametrize("metric", ["l2", "dot"])  # cuVS finds their partitions by different calls
def test_rows_times_partitions_in_one_batch_past_two_to_the_32(gpu_backend, metric):
    vectors, backend = blobs(70_000, 8), flavour(gpu_backend)
    training = model_near(vectors, metric, partitions=65_536, sub_vectors=2)
    model, device = training.to_model(), backend.devices()[0]
    backend.prepare(model.shape, device)
    with backend.load(model, device) as loaded, loaded.encoder(len(vectors)) as encoder:
        encoder.buffer[:] = vectors
        batch = encoder.encode(len(vectors))
        checked = np.r_[:100, -100:0]
        partition_ids, codes = batch.partition_ids[checked], batch.codes[checked]
    assert checked[-100] % len(vectors) * training.num_partitions > 1 << 32
    assert_encoded(vectors[checked], training, partition_ids, codes, gpu_backend)


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
def test_partitions_past_the_grid_limit(tmp_path, gpu_backend):
    vectors = blobs(600_000, 8, spread=2)
    uri = write(tmp_path / "source", vectors)
    training = lance_cuvs.train_ivf_pq(
        uri, "vector", num_partitions=263_000, max_iters=1, num_sub_vectors=2, backend=gpu_backend
    )
    artifact = lance_cuvs.build_ivf_pq_artifact(
        uri, "vector", training=training, artifact_uri=tmp_path / "artifact", backend=gpu_backend
    )
    _, partition_ids, codes = rows_of(artifact)
    assert partition_ids.max() > 262_144
    assert_encoded(vectors[-100:], training, partition_ids[-100:], codes[-100:], gpu_backend)


def test_rows_times_dimension_past_two_to_the_31(tmp_path, gpu_backend):
    rows, block = 2_200_000, blobs(10_007, 1024, np.float16)
    vectors = np.resize(block, (rows, 1024))
    vectors[-1000:] += 4  # only the rows past the limit lie here
    uri = write(tmp_path / "source", vectors)
    training = lance_cuvs.train_ivf_pq(
        uri, "vector", num_partitions=256, num_sub_vectors=8, num_bits=4, sample_rate=10_000,
        max_iters=3, backend=gpu_backend,
    )  # fmt: skip
    artifact = lance_cuvs.build_ivf_pq_artifact(
        uri, "vector", training=training, artifact_uri=tmp_path / "artifact", batch_size=rows,
        backend=gpu_backend, memory_limit="24GiB", host_memory_limit="24GiB",
    )  # fmt: skip

    _, partition_ids, codes = rows_of(artifact)
    assert training.report.rows_indexed == lance.dataset(uri).count_rows() == rows
    moved = np.abs(np.bincount(partition_ids, minlength=256) - training.report.partition_sizes)
    assert moved.sum() <= (rows / 100 if gpu_backend == "prebuilt" else 0)
    assert_encoded(vectors[-1000:], training, partition_ids[-1000:], codes[-1000:], gpu_backend)
