"""Each family of the nearest-centroid kernel, forced on whatever GPU there is.

This file is also what to run under compute-sanitizer.
"""

import json
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("lance_cuvs_jit")

import lance_cuvs
from conftest import with_gpu
from lance_cuvs_jit.tiling import families_for
from reference import assert_encoded
from samples import blobs, encoded, model_near, write
from searching import SIZES, assert_descended, flat_data, with_made_up_loss

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["turing", "ampere", "hopper"])
def family(request, monkeypatch):
    with_gpu("jit")
    if request.param not in families_for(lance_cuvs.devices()[0].compute_capability):
        pytest.skip(f"this GPU lacks the {request.param} instructions")
    monkeypatch.setenv("LANCE_CUVS_JIT_KERNEL", request.param)


@pytest.mark.parametrize(
    ("metric", "dtype", "dimension", "partitions", "sub_vectors", "bits"),
    [
        ("l2", np.float32, 128, 1100, 16, 8),
        ("cosine", np.float16, 330, 520, 6, 4),
        ("dot", np.float64, 7, 3, 1, 8),
    ],
)
def test_each_family_is_exact(family, metric, dtype, dimension, partitions, sub_vectors, bits):
    vectors = blobs(513, dimension, dtype)
    training = model_near(vectors, metric, partitions, sub_vectors, bits)
    assert_encoded(vectors, training, *encoded(vectors, training, "jit")[:2])

    # A broken shortlist could still be exact, by sending every row to float64.
    table = lance_cuvs.encode_vectors(vectors, training=training, backend="jit")
    assert json.loads(table.schema.metadata[b"lance_cuvs.report"])["rows_rechecked"] < 150


@pytest.mark.parametrize(
    ("metric", "dtype", "dimension", "partitions"),
    [("l2", "f4", 70, 2300), ("cosine", "f2", 200, 300), ("dot", "f8", 7, 37)],
)
def test_close_calls_within_one_group_are_exact(family, metric, dtype, dimension, partitions):
    rng = np.random.default_rng(0)
    # Far closer than float16 can tell, and each clump lies in one or two groups of the shortlist.
    clumps = rng.standard_normal((12, dimension))
    centroids = clumps[np.arange(partitions) % 12] + 0.003 * rng.normal(
        size=(partitions, dimension)
    )
    vectors = centroids[rng.integers(partitions, size=150)] + 0.003 * rng.normal(
        size=(150, dimension)
    )
    training = lance_cuvs.IvfPqTrainingOutput.from_arrays(
        centroids.astype(dtype), rng.normal(size=(1, 256, dimension)).astype(dtype),
        metric_type=metric, num_bits=8,
    )  # fmt: skip
    vectors = vectors.astype(dtype)
    assert_encoded(vectors, training, *encoded(vectors, training, "jit")[:2])
    table = lance_cuvs.encode_vectors(vectors, training=training, backend="jit")
    assert json.loads(table.schema.metadata[b"lance_cuvs.report"])["rows_rechecked"] > 50


@pytest.mark.parametrize(
    ("metric", "dtype", "dimension", "rq_bits"),
    [("l2", "f4", 128, 1), ("cosine", "f2", 72, 4), ("dot", "f8", 8, 9)],
)
@pytest.mark.parametrize("index_type", ["IVF_RQ", "IVF_SQ", "IVF_FLAT"])
def test_the_other_types_kernels(index_type, metric, dtype, dimension, rq_bits):
    vectors = blobs(37, dimension, dtype)
    training = model_near(vectors, metric, 3, bits=rq_bits, index_type=index_type)
    assert_encoded(vectors, training, *encoded(vectors, training, with_gpu("jit"))[:2])


@pytest.mark.parametrize("metric", ["l2", "dot"])
def test_training_and_searching_run_every_other_kernel(tmp_path, metric):
    vectors = blobs(1100, 36)
    uri, options = write(tmp_path / "source", vectors), {"metric_type": metric}
    training = lance_cuvs.train_ivf_pq(
        uri, "vector", num_partitions=70, num_sub_vectors=2, num_bits=4, max_iters=1,
        backend=with_gpu("jit"), **options,
    )  # fmt: skip
    sizes = np.bincount(encoded(vectors, training, "cpu")[0], minlength=70)
    assert sizes.tolist() == training.report.partition_sizes
    found, wanted = (
        lance_cuvs.nearest_exact(uri, "vector", vectors[:3], backend=name, **options)["_rowid"]
        for name in ("jit", "cpu")
    )
    assert found == wanted


def test_kernels_survive_their_context_being_destroyed():
    with_gpu("jit")
    program = """
import numpy as np, lance_cuvs as lc
from cuda.bindings import driver
rng = np.random.default_rng(0)
model = lc.IvfPqTrainingOutput.from_arrays(
    rng.random((9, 8)), rng.random((2, 256, 4)), metric_type="l2", num_bits=8)
vectors = rng.random((99, 8))
first = lc.encode_vectors(vectors, training=model, backend="jit")
assert driver.cuDevicePrimaryCtxReset(driver.cuDeviceGet(0)[1]) == (0,)
print(lc.encode_vectors(vectors, training=model, backend="jit").equals(first))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


@pytest.mark.parametrize(
    ("metric", "dtype", "dimension", "sub_vectors", "bits"),
    [("l2", "f4", 72, 9, 8), ("cosine", "f2", 42, 14, 4), ("dot", "f8", 64, 2, 8)],
)
def test_the_descent(metric, dtype, dimension, sub_vectors, bits):
    vectors = blobs(67, dimension, dtype)
    training = with_made_up_loss(vectors, metric, sub_vectors, bits)
    assert_descended(vectors, training, *encoded(vectors, training, with_gpu("jit"))[:2])


def test_training_search_codes_runs_its_kernels(tmp_path):
    uri, jit = write(tmp_path, flat_data(2100)[0]), with_gpu("jit")
    options = {**SIZES, "max_iters": 2, "codes": "search", "backend": jit}
    assert lance_cuvs.train_ivf_pq(uri, "vector", **options).search_gain > 0.01
