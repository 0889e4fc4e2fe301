"""Choosing a type, and its model as users hold it."""

import json
import pickle
import shutil

import lance
import numpy as np
import pytest

import audits
import lance_cuvs
from audits import commit
from lance_cuvs import (
    InvalidArgumentError,
    IvfPqArtifactOutput,
    IvfPqTrainingOutput,
    IvfTrainingOutput,
)
from samples import blobs, model_near, write

VECTORS = blobs(400, 16)
QUICK = {"max_iters": 2, "backend": "cpu"}


@pytest.fixture
def dataset(tmp_path):
    return lance.dataset(write(tmp_path / "source", VECTORS))


def code_size(training):
    return training.index_type, training.num_bits, training.num_sub_vectors


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("ivf_pq", ("IVF_PQ", 8, 2)),
        ("Ivf_Rq", ("IVF_RQ", 5, None)),
        (" ivf_sq", ("IVF_SQ", 8, None)),
        ("IVF_FLAT", ("IVF_FLAT", None, None)),
    ],
)
def test_a_model_saves_pickles_and_serves_as_training(tmp_path, dataset, given, wanted):
    training = lance_cuvs.train_ivf(dataset, "vector", index_type=given, **QUICK)
    training.save(tmp_path / "model")
    loaded = [each.load(tmp_path / "model") for each in (IvfTrainingOutput, IvfPqTrainingOutput)]

    for each in (*loaded, pickle.loads(pickle.dumps(training))):
        assert code_size(each) == wanted and each.report == training.report
        assert isinstance(each, IvfPqTrainingOutput) == (wanted[0] == "IVF_PQ")
        assert each.to_model().fingerprint() == training.to_model().fingerprint()
    commit(dataset, lance_cuvs.build_segment(dataset, "vector", training=loaded[0], backend="cpu"))
    assert dataset.describe_indices()[0].index_type == wanted[0]
    again = lance_cuvs.train_ivf(
        dataset, "vector", index_type=given, backend="cpu", **training.report.options
    )
    assert again.to_model().fingerprint() == training.to_model().fingerprint()


def test_the_seed_draws_the_rotation(dataset):
    first, again, other = (
        lance_cuvs.train_ivf(dataset, "vector", index_type="IVF_RQ", seed=seed, **QUICK)
        .to_model()
        .codebook
        for seed in (0, 0, 1)
    )
    assert first.tolist() == again.tolist() != other.tolist()


@pytest.mark.parametrize("call", [lance_cuvs.train_ivf, lance_cuvs.build_segment])
@pytest.mark.parametrize(
    ("dimension", "options", "message"),
    [
        (16, {"index_type": "CAGRA"}, "IVF_PQ, IVF_RQ, IVF_SQ, IVF_FLAT, IVF_HNSW_PQ"),
        (16, {"index_type": "IVF_RQ", "num_bits": 10}, "num_bits=10.*1 to 9"),
        (16, {"index_type": "IVF_RQ", "num_bits": True}, "num_bits=True"),
        (16, {"index_type": "IVF_RQ", "num_bits": np.array([1, 2])}, "num_bits=array.*1 to 9"),
        (16, {"index_type": "IVF_RQ", "num_sub_vectors": 2}, "does not apply to IVF_RQ.*num_bits"),
        (16, {"index_type": "IVF_SQ", "num_bits": 4}, "num_bits=4.*use 8"),
        (16, {"index_type": "IVF_FLAT", "num_bits": 8}, "does not apply to IVF_FLAT"),
        (16, {"num_bits": 5}, "IVF_PQ; use 8 or 4"),
        (12, {"index_type": "IVF_RQ"}, "multiple of 8.*have 12.*IVF_SQ"),
        (12, {"index_type": "IVF_HNSW_RQ"}, "IVF_HNSW_RQ need.*have 12.*IVF_HNSW_SQ"),
        (12_296, {"index_type": "IVF_RQ"}, "up to 12,288"),
    ],
)
def test_what_does_not_apply_is_refused_before_any_read(
    tmp_path, call, dimension, options, message
):
    uri = write(tmp_path, blobs(10, dimension))
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(InvalidArgumentError, match=message):
        call(uri, "vector", backend="cpu", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"index_type": "ivf_sq"}, r"index_type=IVF_RQ \(not IVF_SQ\)"),
        ({"num_bits": 3}, r"num_bits=5 \(not 3\)"),
        ({"num_sub_vectors": 2}, "num_sub_vectors=2 does not apply"),
    ],
)
def test_options_may_not_contradict_a_model(dataset, options, message):
    training = model_near(VECTORS, index_type="IVF_RQ")
    with pytest.raises(InvalidArgumentError, match=message):
        lance_cuvs.build_segment(dataset, "vector", training=training, **options)


@pytest.mark.parametrize(
    ("live", "sizes", "given", "wanted"),
    [
        ("IVF_RQ", {"num_bits": 3}, {}, ("IVF_RQ", 3, None)),
        ("IVF_RQ", {"num_bits": 3}, {"index_type": "ivf_rq"}, ("IVF_RQ", 3, None)),
        ("IVF_RQ", {"num_bits": 3}, {"num_bits": 7}, ("IVF_RQ", 7, None)),
        ("IVF_RQ", {"num_bits": 4}, {"index_type": "IVF_PQ"}, ("IVF_PQ", 8, 2)),
        ("IVF_PQ", {"num_bits": 4, "num_sub_vectors": 8}, {}, ("IVF_PQ", 4, 8)),
        ("IVF_SQ", {}, {}, ("IVF_SQ", 8, None)),
        ("IVF_FLAT", {}, {}, ("IVF_FLAT", None, None)),
        ("IVF_HNSW_RQ", {"num_bits": 3}, {}, ("IVF_HNSW_RQ", 3, None)),
        ("IVF_HNSW_SQ", {}, {"index_type": "IVF_RQ"}, ("IVF_RQ", 5, None)),
    ],
)
def test_a_rebuild_is_like_the_live_index(dataset, live, sizes, given, wanted):
    dataset.create_index("vector", live, num_partitions=1, **sizes)
    for options in (given, {}):  # over Lance's index, and then over ours
        segment = lance_cuvs.build_segment(dataset, "vector", **options, **QUICK)
        assert code_size(segment.training) == wanted
        assert audits.segment_uuids(commit(dataset, segment), "vector_idx") == [segment.uuid]


def test_live_sizes_that_we_do_not_build_are_not_replaced_unasked(dataset):
    dataset.create_index("vector", "IVF_HNSW_SQ", num_partitions=1, ef_construction=70_000)
    with pytest.raises(InvalidArgumentError, match=r"ef_construction=70,?000 is past the limit"):
        lance_cuvs.build_segment(dataset, "vector", **QUICK)


@pytest.mark.parametrize("index_type", ["IVF_RQ", "IVF_SQ", "IVF_FLAT"])
def test_a_single_row_is_enough_without_codewords(tmp_path, backend, index_type):
    dataset = lance.dataset(write(tmp_path, VECTORS[:1]))
    commit(
        dataset, lance_cuvs.build_segment(dataset, "vector", index_type=index_type, backend=backend)
    )
    found = dataset.to_table(["_distance"], nearest={"column": "vector", "q": VECTORS[0], "k": 5})
    np.testing.assert_allclose(found["_distance"], [0], atol=1e-4)


def test_only_what_needs_the_newer_formats_is_written_in_them(tmp_path, dataset, index_type):
    work = tmp_path / "work"
    lance_cuvs.build_segment(dataset, "vector", index_type=index_type, artifact_uri=work, **QUICK)
    copy = IvfPqArtifactOutput.load(work).download(tmp_path / "copy")
    version = 1 if index_type == "IVF_PQ" else 2
    for folder in (work, tmp_path / "copy"):
        assert (
            json.loads((folder / "_lance_cuvs/manifest.json").read_text())["format_version"]
            == version
        )
    assert f'"format_version": {version}'.encode() in copy.training.to_bytes()
    if version == 2:
        with pytest.raises(lance_cuvs.InvalidArtifactError, match="write_segment"):
            copy.index_options()
        with pytest.raises(lance_cuvs.ArtifactConflictError, match=f"index_type={index_type}"):
            lance_cuvs.build_segment(dataset, "vector", index_type="IVF_PQ", artifact_uri=work)
    commit(dataset, copy.write_segment())
    assert dataset.describe_indices()[0].index_type == index_type
