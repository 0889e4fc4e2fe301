"""Every backend against the float64 reference."""

import json

import numpy as np
import pyarrow as pa
import pytest

import lance_cuvs
from histories import vector_array
from reference import assert_encoded, squared_error
from samples import CODES, METRICS, OnGpu, blobs, encoded, model_near, write

DTYPES = [np.float16, np.float32, np.float64]
GRID_SHAPES = [(10, 2, 3), (96, 12, 130), (300, 20, 300)]  # dimension, sub-vectors, partitions


@pytest.mark.parametrize("location", ["host", pytest.param("device", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", GRID_SHAPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("index_type", "bits"), CODES)
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.pairwise
def test_parity_grid(request, backend, metric, index_type, bits, dtype, shape, location):
    dimension, sub_vectors, partitions = shape
    dimension += -dimension % 8 * (index_type == "IVF_RQ")
    vectors = blobs(261, dimension, dtype)
    training = model_near(vectors, metric, partitions, sub_vectors, bits, index_type=index_type)
    vectors[[3, 260], [0, -1]] = np.nan, -np.inf
    vectors[7] = 0
    given = vector_array(vectors) if bits == 4 else vectors
    if location == "device":
        given = OnGpu(request.getfixturevalue("workspace"), vectors)

    partition_ids, codes, valid = encoded(given, training, backend)

    assert np.flatnonzero(~valid).tolist() == ([3, 7, 260] if metric == "cosine" else [3, 260])
    assert_encoded(vectors[valid], training, partition_ids[valid], codes[valid], backend)


@pytest.mark.parametrize(
    ("dimension", "sub_vectors", "partitions"),
    [
        (416, 208, 17), (2048, 8, 9), (768, 64, 700), (1000, 8, 257), (300, 20, 1), (10, 2, 2),
        (4096, 1024, 5), (1, 1, 4), (257, 1, 129), (256, 4, 1025), (66, 2, 8),
    ],
)  # fmt: skip
def test_any_shape_matches_the_reference(backend, dimension, sub_vectors, partitions):
    vectors = blobs(70, dimension)
    training = model_near(vectors, "l2", partitions, sub_vectors)
    assert_encoded(vectors, training, *encoded(vectors, training, backend)[:2], backend)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("dtype", "offset", "scale"),
    [
        (np.float32, 1e4, 1), (np.float32, 0, 1e-30), (np.float32, 0, 1e30),
        (np.float32, 1e22, 1e19), (np.float64, 1e9, 1), (np.float64, 0, 1e-100),
        (np.float64, 1e100, 1e97), (np.float16, 100, 1), (np.float16, 0, 1e-4),
        (np.float16, 0, 5e3),
    ],
)  # fmt: skip
def test_offset_and_scale_change_nothing(backend, metric, dtype, offset, scale, index_type):
    vectors = (blobs(400, 48, np.float64) * scale + offset).astype(dtype)
    training = model_near(vectors, metric, 40, 6, index_type=index_type)
    partition_ids, codes, valid = encoded(vectors, training, backend)
    assert valid.all()
    assert_encoded(vectors, training, partition_ids, codes, backend)


@pytest.mark.parametrize(
    ("seed", "index_type"),
    [*enumerate(["IVF_PQ"] * 24 + ["IVF_RQ"] * 12 + ["IVF_SQ", "IVF_FLAT"] * 3)],
)
def test_wild_mixtures_of_magnitude_stay_exact(exact_backend, seed, index_type):
    """Tight far blobs, outliers and rows of every size at once defeat any single scaler."""
    rng = np.random.default_rng(seed)
    sub_vectors, width = 2 * int(rng.integers(1, 5)), int(rng.choice([1, 3, 8, 33, 70]))
    width *= 4 if index_type == "IVF_RQ" else 1
    rows, dtype = int(rng.integers(1, 600)), [np.float32, np.float64][seed % 2]
    spread = 10.0 ** rng.integers(-6, 1)
    vectors = blobs(rows + 50, sub_vectors * width, np.float64, seed=seed, count=4, spread=spread)
    wild = rng.random(len(vectors)) < rng.choice([0.02, 0.3])
    vectors[wild] *= 10.0 ** rng.integers(-30, 30, (wild.sum(), 1))
    vectors = vectors.astype(dtype)
    partitions, bits = int(rng.integers(1, 400)), int(rng.choice([4, 8]))
    training = model_near(
        vectors, METRICS[seed % 3], partitions, sub_vectors, bits, seed, index_type
    )
    assert_encoded(vectors[:rows], training, *encoded(vectors[:rows], training, exact_backend)[:2])


@pytest.mark.parametrize("metric", ["l2", "dot"])
def test_exact_ties_go_to_the_lowest_index(exact_backend, metric):
    rng = np.random.default_rng(0)
    vectors, centroids = (rng.integers(-2, 3, (n, 8)).astype(np.float32) for n in (500, 300))
    codebook = rng.integers(-2, 3, (4, 256, 2)).astype(np.float32)
    training = lance_cuvs.IvfPqTrainingOutput.from_arrays(
        centroids, codebook, metric_type=metric, num_bits=8
    )
    table = lance_cuvs.encode_vectors(vectors, training=training, backend=exact_backend)
    partition_ids, codes, _ = encoded(vectors, training, exact_backend)

    distances = np.square(vectors[:, None] - centroids).sum(2)
    costs = -vectors @ centroids.T if metric == "dot" else distances
    wanted = costs.argmin(1)
    np.testing.assert_array_equal(partition_ids, wanted)
    points = vectors if metric == "dot" else vectors - centroids[wanted]
    np.testing.assert_array_equal(
        codes, np.square(points.reshape(-1, 4, 1, 2) - codebook).sum(3).argmin(2)
    )
    tied = (costs == costs.min(1, keepdims=True)).sum(1) > 1
    report = json.loads(table.schema.metadata[b"lance_cuvs.report"])
    assert report["rows_rechecked"] >= tied.sum() > 0


def test_scaling_a_row_leaves_its_cosine_code_alone(backend, index_type):
    vectors = blobs(300, 64)
    training = model_near(vectors, "cosine", 8, 8, index_type=index_type)
    for plain, scaled in zip(
        *(encoded(vectors * n, training, backend) for n in (1, 4)), strict=True
    ):
        np.testing.assert_array_equal(plain, scaled)


@pytest.mark.filterwarnings("error", "ignore:Under dot, Lance.s optimize_indices")
@pytest.mark.parametrize("metric", METRICS)
def test_a_model_from_one_backend_encodes_on_another(tmp_path, backend, other_backend, metric):
    vectors = blobs(1500, 32) + 50
    training = lance_cuvs.train_ivf_pq(
        write(tmp_path / "source", vectors), "vector", metric_type=metric, num_partitions=10,
        num_sub_vectors=8, num_bits=4, backend=backend,
    )  # fmt: skip
    training.save(tmp_path / "model")
    loaded = lance_cuvs.IvfPqTrainingOutput.load(tmp_path / "model")
    partition_ids, codes, _ = encoded(vectors, loaded, other_backend)

    assert training.report.backend == backend
    assert_encoded(vectors, training, partition_ids, codes, other_backend)
    untrained = model_near(vectors, metric, 10, 8, 4)
    baseline = squared_error(vectors, untrained, *encoded(vectors, untrained, "cpu")[:2])
    assert squared_error(vectors, training, partition_ids, codes) < 0.75 * baseline


VIEWS = {
    "every other row": lambda array: array[::2, :16],
    "every other column": lambda array: array[:, ::2],
    "reversed": lambda array: array[::-1, 31:15:-1],
    "transposed": lambda array: array[:16].T,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("location", ["host", pytest.param("device", marks=pytest.mark.gpu)])
def test_strided_arrays_are_read_as_they_look(request, backend, location, view, index_type):
    base = blobs(200, 32)
    training = model_near(view(base), index_type=index_type)
    on_host = location == "host"
    given = view(base) if on_host else OnGpu(request.getfixturevalue("workspace"), base, view)
    assert_encoded(view(base), training, *encoded(given, training, backend)[:2], backend)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_other_libraries_arrays_are_read_in_place(gpu_backend, library):
    module, vectors = pytest.importorskip(library), blobs(300, 16)
    given = module.asarray(vectors) if library == "cupy" else module.as_tensor(vectors).cuda()
    training = model_near(vectors)
    table = lance_cuvs.encode_vectors(given * 1, training=training, backend=gpu_backend)
    assert json.loads(table.schema.metadata[b"lance_cuvs.report"])["bytes_uploaded"] == 0
    assert_encoded(vectors, training, *encoded(given, training, gpu_backend)[:2], gpu_backend)


def test_arrow_nulls_slices_and_chunks_are_honoured(backend, index_type):
    vectors = blobs(60, 16)
    training, nulls = model_near(vectors, index_type=index_type), np.arange(60) % 7 == 0
    lists = vector_array(vectors, nulls)
    partition_ids, codes, valid = encoded(
        pa.chunked_array([lists[5:20], lists[20:]]), training, backend
    )
    np.testing.assert_array_equal(valid, ~nulls[5:])
    assert_encoded(vectors[5:][valid], training, partition_ids[valid], codes[valid], backend)
    assert not codes[~valid].any()


def test_no_vectors_give_no_rows(backend, index_type):
    training = model_near(blobs(60, 16), index_type=index_type)
    assert encoded(np.empty((0, 16), np.float32), training, backend)[1].shape == (
        0,
        training.to_model().shape.code_bytes,
    )
