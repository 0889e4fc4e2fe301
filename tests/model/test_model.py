import pickle

import numpy as np
import pyarrow as pa
import pytest

import lance_cuvs
from lance_cuvs import IvfPqTrainingOutput
from reference import arrays_of
from samples import blobs, encoded, model_near, write

CENTROIDS, CODEBOOK = arrays_of(model_near(blobs(100, 12), sub_vectors=4, bits=4))


def adopt(centroids=CENTROIDS, codebook=CODEBOOK, num_bits=4, **sizes):
    return IvfPqTrainingOutput.from_arrays(
        centroids, codebook, metric_type="dot", num_bits=num_bits, **sizes
    )


def assert_same(model, wanted):
    assert repr(model) == repr(wanted)
    assert model.ivf_centroids() == wanted.ivf_centroids()
    assert model.pq_codebook() == wanted.pq_codebook()
    assert model.report == wanted.report


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_four_bit_model_survives_saving_and_pickling(tmp_path, dtype):
    vectors = blobs(4096, 32, dtype)
    training = lance_cuvs.train_ivf_pq(
        write(tmp_path / "source", vectors), "vector", num_sub_vectors=8, num_bits=4, backend="cpu"
    )
    training.save(tmp_path / "new folder" / "model")
    assert_same(IvfPqTrainingOutput.load(str(tmp_path / "new folder" / "model")), training)
    assert_same(pickle.loads(pickle.dumps(training)), training)
    assert (arrays_of(training)[1].shape, arrays_of(training)[1].dtype) == ((8, 16, 4), dtype)
    assert encoded(vectors, training, "cpu")[1].shape == (4096, 4)


def test_from_arrays_takes_numpy_or_arrow_and_copies():
    centroids = np.asfortranarray(CENTROIDS)
    model = adopt(centroids)
    centroids[:] = 0
    assert_same(adopt(model.ivf_centroids(), model.pq_codebook()), model)
    assert_same(adopt(CENTROIDS, CODEBOOK.reshape(64, 3)), model)
    np.testing.assert_array_equal(arrays_of(model)[0], CENTROIDS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"centroids": CENTROIDS[0]}, r"shape \(12,\)"),
        ({"centroids": CENTROIDS[:0]}, r"shape \(0, 12\)"),
        ({"centroids": CENTROIDS * np.nan}, "NaN"),
        ({"codebook": CODEBOOK.swapaxes(1, 2)}, r"\(m, 16, 12 / m\)"),
        ({"codebook": CODEBOOK.reshape(3, 16, 4)}, "even"),
        ({"num_bits": 8}, r"\(m, 256, 12 / m\)"),
    ],
)
def test_from_arrays_refuses_what_does_not_fit(options, message):
    with pytest.raises(lance_cuvs.InvalidInputError, match=message):
        adopt(**options)


def test_a_codebook_typed_as_lance_types_it_needs_its_sub_vectors():
    as_lance, count = pa.FixedSizeListArray.from_arrays(CODEBOOK.ravel(), 12), len(CODEBOOK)
    with pytest.raises(lance_cuvs.InvalidModelError, match=r"ambiguous.*pass num_sub_vectors"):
        adopt(codebook=as_lance)
    assert_same(adopt(codebook=as_lance, num_sub_vectors=count), adopt())
    assert adopt(codebook=as_lance, num_bits=4, num_sub_vectors=2).num_sub_vectors == 2
    with pytest.raises(lance_cuvs.InvalidModelError, match=f"is {count} sub-vectors"):
        adopt(num_sub_vectors=12)


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_a_codebook_can_be_a_tensor_array(axes):
    laid_out = np.ascontiguousarray(CODEBOOK.transpose(axes)).transpose(axes)
    assert_same(adopt(codebook=pa.FixedShapeTensorArray.from_numpy_ndarray(laid_out)), adopt())


@pytest.mark.parametrize("seed", range(40))
def test_damage_never_gives_other_values(tmp_path, seed):
    rng, model = np.random.default_rng(seed), adopt()
    stored = bytearray(model.to_bytes())
    at = int(rng.integers(len(stored)))
    stored[at] ^= 1 << int(rng.integers(8))
    (tmp_path / "model").write_bytes(stored[:at] if seed % 4 == 0 else stored)
    try:
        loaded = IvfPqTrainingOutput.load(tmp_path / "model")
    except lance_cuvs.InvalidModelError as error:
        assert str(tmp_path / "model") in str(error)
    else:
        assert loaded.to_model().fingerprint() == model.to_model().fingerprint()


def test_newer_and_absent_models_are_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr("lance_cuvs.model.quantizers.pq.ProductQuantizer.format_version", 99)
        adopt().save(tmp_path / "model")
    with pytest.raises(lance_cuvs.InvalidModelError, match=r"format 99.*upgrade"):
        IvfPqTrainingOutput.load(tmp_path / "model")
    with pytest.raises(lance_cuvs.InvalidModelError, match="no model file"):
        IvfPqTrainingOutput.load(tmp_path / "absent")
