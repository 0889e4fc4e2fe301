"""The descent, the saved loss and verification."""

import pickle
from pathlib import Path

import lance
import numpy as np
import pytest

import lance_cuvs
from conftest import FLAVOURS, with_gpu
from lance_cuvs import IvfPqArtifactOutput, IvfTrainingOutput
from lance_cuvs.model.quantizers.search_codes import with_loss
from lance_cuvs.model.quantizers.search_codes.loss import SearchLoss
from reference import points_of
from samples import METRICS, blobs, encoded, finalize, rows_of, write
from searching import assert_descended, losses, with_made_up_loss, words_of

SAMPLE = Path(__file__).parents[1] / "artifact/formats/3"


def without_loss(training):
    return IvfTrainingOutput.from_model(with_loss(training.to_model(), None), training.report)


@pytest.mark.parametrize("seed", range(12))
def test_codes_lessen_the_loss_for_any_shape(exact_backend, seed):
    rng = np.random.default_rng(seed)
    metric, bits, dtype = METRICS[seed % 3], (8, 4)[seed % 2], ["f4", "f2", "f8", "f4"][seed % 4]
    count, width = 2 * int(rng.integers(1, 6)), [1, 2, 3, 4, 5, 8, 8, 11, 16, 17, 31, 32][seed]
    vectors = blobs(int(rng.integers(130, 200)), count * width, dtype, seed=seed)
    training = with_made_up_loss(vectors, metric, count, bits, seed)

    labels, codes, _ = encoded(vectors, training, exact_backend)

    assert_descended(vectors, training, labels, codes)
    same_labels, nearest, _ = encoded(vectors, without_loss(training), "cpu")
    assert (labels == same_labels).all()
    ours, theirs = (losses(vectors, training, labels, words_of(c, bits)) for c in (codes, nearest))
    assert ours.mean() < theirs.mean()
    assert (codes == encoded(vectors, training, "cpu")[1]).all(axis=1).mean() > 0.9


def test_the_nearest_codes_are_a_special_case(exact_backend):
    vectors = blobs(300, 24)
    training = with_made_up_loss(vectors, "l2", 6, 8)
    plain = with_loss(training.to_model(), SearchLoss.of_nearest(24, 0.3))
    found = encoded(vectors, IvfTrainingOutput.from_model(plain, training.report), exact_backend)
    assert (found[1] == encoded(vectors, without_loss(training), "cpu")[1]).mean() > 0.999


def test_batches_and_bad_neighbours_change_no_code(tmp_path, exact_backend):
    vectors = blobs(700, 16, np.float64)
    training = with_made_up_loss(vectors, "l2", 4, 8)
    wanted = encoded(vectors, training, exact_backend)[1]
    vectors[5], vectors[6], vectors[8] = np.nan, 1e140, np.inf
    artifact = lance_cuvs.build_ivf_pq_artifact(
        write(tmp_path / "source", vectors), "vector", training=training, batch_size=37,
        artifact_uri=tmp_path / "work", backend=exact_backend,
    )  # fmt: skip
    ids, _, codes = rows_of(artifact)
    np.testing.assert_array_equal(codes[ids != 6], wanted[ids[ids != 6]])
    artifact.verify()


@pytest.mark.parametrize("metric", METRICS)
def test_the_judge_refuses_other_codes(metric):
    vectors = blobs(100, 16)
    training = with_made_up_loss(vectors, metric, 4, 8)
    model, (labels, codes, _) = training.to_model(), encoded(vectors, training, "cpu")
    checker, points = model.quantizer.checker(model), points_of(vectors, metric)
    assert checker.faults(points, labels, codes ^ np.array([0, 1, 0, 0], np.uint8)).mean() > 0.9
    assert checker.faults(points, labels, encoded(vectors, without_loss(training), "cpu")[1]).any()


def test_a_build_does_not_go_on_with_other_codes(tmp_path):
    vectors = blobs(300, 16)
    uri, training = write(tmp_path / "source", vectors), with_made_up_loss(vectors, "l2", 4, 8)
    options = {"artifact_uri": tmp_path / "work", "backend": "cpu"}
    artifact = lance_cuvs.build_ivf_pq_artifact(uri, "vector", training=training, **options)
    with pytest.raises(lance_cuvs.ArtifactConflictError):
        lance_cuvs.build_ivf_pq_artifact(uri, "vector", training=without_loss(training), **options)
    with pytest.raises(lance_cuvs.ArtifactConflictError, match=r"codes=search \(not nearest\)"):
        lance_cuvs.build_segment(uri, "vector", codes="nearest", **options)
    assert finalize(uri, artifact).describe_indices()[0].index_type == "IVF_PQ"


def test_the_loss_is_saved_with_the_model(tmp_path):
    training = with_made_up_loss(blobs(300, 16), "cosine", 4, 8)
    training.save(tmp_path / "model")
    for copy in (IvfTrainingOutput.load(tmp_path / "model"), pickle.loads(pickle.dumps(training))):
        assert copy.codes == "search" and "codes='search'" in repr(copy)
        assert copy.to_model().fingerprint() == training.to_model().fingerprint()
    stored = training.to_bytes()
    assert b'"format_version": 3' in stored
    assert b'"format_version": 1' in without_loss(training).to_bytes()
    at = stored.index(training.to_model().loss.covariance.tobytes())
    with pytest.raises(lance_cuvs.InvalidModelError, match="damaged"):
        IvfTrainingOutput.from_bytes(stored[:at] + b"\x55" + stored[at + 1 :], "it")


def test_a_stored_artifact_of_format_3_opens_with_the_codes_of_today():
    artifact = IvfPqArtifactOutput.load(SAMPLE)
    vectors = blobs(300, 16)
    assert artifact.training.codes == "search"
    _, labels, codes = rows_of(artifact)
    assert_descended(vectors, artifact.training, labels, codes)
    assert lance.dataset(str(SAMPLE)).count_rows() == 300


@pytest.mark.parametrize("dimension", [2, 32, 400])
def test_a_summary_is_small_and_close(dimension):
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((dimension, 20)) * rng.lognormal(size=(dimension, 1))
    covariance = factors @ factors.T
    covariance += 0.1 * np.diag(covariance.diagonal())
    terms = rng.random(3), rng.random(dimension), covariance.astype(np.float32), 0.1, rng.random(3)
    summary = SearchLoss(2.0, *terms).summary()
    found = SearchLoss.from_summary(summary, dimension)
    assert len(summary) < 40_000 and (found.intercept == terms[1]).all()
    ratios = np.linalg.eigvals(np.linalg.solve(covariance, found.covariance)).real
    assert ratios.min() > 0.5 and ratios.max() < 2


@pytest.mark.gpu
@pytest.mark.skipif("prebuilt" not in FLAVOURS, reason="needs the prebuilt flavour")
def test_prebuilt_declines():
    vectors = blobs(300, 16)
    with pytest.raises(lance_cuvs.BackendUnavailableError, match="only the nearest codewords"):
        encoded(vectors, with_made_up_loss(vectors, "l2", 4, 8), with_gpu("prebuilt"))
