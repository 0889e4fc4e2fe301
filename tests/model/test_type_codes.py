"""Every backend's IVF_RQ, IVF_SQ and IVF_FLAT codes against the float64 reference."""

import numpy as np
import pyarrow as pa
import pytest

import lance_cuvs
from lance_cuvs.model.quantizers.rq.packing import interleave_signs
from lance_oracle import ungrouped
from reference import assert_encoded, centroids_of, points_of
from samples import METRICS, blobs, encoded, model_near


def rabit_model(vectors, metric="l2", bits=5, partitions=5):
    return model_near(vectors, metric, partitions, bits=bits, index_type="IVF_RQ")


def assert_right(vectors, training, backend):
    """By the reference, and by the checker that verification uses."""
    partition_ids, codes, valid = encoded(vectors, training, backend)
    assert valid.all()
    assert_encoded(vectors, training, partition_ids, codes, backend)
    model, points = training.to_model(), points_of(vectors, training.metric_type)
    assert not model.quantizer.checker(model).faults(points, partition_ids, codes).any()


@pytest.mark.parametrize("dimension", [8, 16, 24, 56, 64, 72, 128, 136, 384, 1000, 1032, 2048])
def test_every_rq_width_at_every_kind_of_dimension(backend, dimension):
    vectors = blobs(40, dimension)
    for bits in range(1, 10):
        assert_right(
            vectors, rabit_model(vectors, METRICS[(bits + dimension // 8) % 3], bits), backend
        )


def test_the_widest_rq_vectors(backend):
    vectors = blobs(9, 12_288)
    assert_right(vectors, rabit_model(vectors, partitions=2), backend)


@pytest.mark.parametrize("index_type", ["IVF_SQ", "IVF_FLAT"])
@pytest.mark.parametrize("dimension", [1, 3, 33, 257, 5000])
def test_sq_and_flat_take_any_dimension(backend, index_type, dimension):
    for metric, dtype in zip(METRICS, ["f2", "f4", "f8"], strict=True):
        vectors = blobs(37, dimension, dtype)
        assert_right(vectors, model_near(vectors, metric, 3, index_type=index_type), backend)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bits", [1, 2, 5, 9])
@pytest.mark.parametrize("metric", METRICS)
def test_residuals_that_are_zero_or_have_one_component(backend, metric, bits):
    training = rabit_model(blobs(50, 64), metric, bits)
    centroids = centroids_of(training)
    vectors = np.vstack(
        [centroids, centroids[0] + np.eye(64, dtype="f4") / 8, np.ones((1, 64), "f4")]
    )
    assert_right(vectors, training, backend)


@pytest.mark.parametrize("scale", [2.0**-17, 2.0**-40, 2.0**40])
def test_rq_codes_do_not_depend_on_the_scale(backend, scale):
    vectors = blobs(100, 72)
    plain, scaled = (
        lance_cuvs.encode_vectors(each, training=rabit_model(each), backend=backend).flatten()
        for each in (vectors, vectors * np.float32(scale))
    )
    for name in ("code._rabit_codes", "code.__blocked_ex_codes"):
        assert plain[name] == scaled[name]


def test_encode_vectors_gives_lances_columns():
    vectors = blobs(20, 16, np.float16)
    vectors[3] = np.nan
    found = {}
    for index_type in ("IVF_RQ", "IVF_SQ", "IVF_FLAT"):
        training = model_near(vectors[4:], bits=1, index_type=index_type)
        found[index_type] = lance_cuvs.encode_vectors(vectors, training=training, backend="cpu")[
            "code"
        ]
    names = ["_rabit_codes", "__add_factors", "__scale_factors", "__error_factors"]
    assert [field.name for field in found["IVF_RQ"].type] == names
    assert found["IVF_SQ"].type == pa.list_(pa.uint8(), 16)
    assert found["IVF_FLAT"].to_pylist() == np.nan_to_num(vectors).tolist()


@pytest.mark.parametrize("seed", range(10))
def test_each_partitions_signs_are_grouped_by_themselves(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([0, 1, 31, 32, 33, 64, 100], rng.integers(1, 6)) + (seed % 2)
    sizes[0] = sizes[0] or 32
    signs = rng.integers(256, size=(sizes.sum(), rng.integers(1, 7)), dtype=np.uint8)
    interleave_signs(stored := signs.copy(), sizes)
    stored = np.split(stored, sizes.cumsum()[:-1])
    np.testing.assert_array_equal(np.vstack([*map(ungrouped, stored)]), signs)
