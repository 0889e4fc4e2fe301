"""What earlier releases stored. Each sample opens, verifies, resumes and becomes an index."""

import shutil
from dataclasses import replace

import lance
import pytest

import audits
import lance_cuvs
from audits import RELEASED, assert_right, build, commit
from lance_cuvs import IvfPqArtifactOutput, IvfPqTrainingOutput
from lance_cuvs.artifact import records
from samples import assert_same_rows, digest_of, write


@pytest.fixture
def dataset(tmp_path):
    """A copy of the samples' source, with the samples beside it."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    return lance.dataset(tmp_path / "vectors.lance")


def follow_the_source(folder, dataset):
    """Work resumes only for the path that it recorded, which the copy does not have."""
    for path in folder.glob("_lance_cuvs/*.json"):
        kind = records.Plan if path.stem == "plan" else records.Manifest
        document = records.from_json(kind, path.read_bytes(), "")
        assert records.to_json(document) == path.read_bytes()
        plan = getattr(document, "plan", document)
        moved = replace(plan, origin=replace(plan.origin, uri=dataset.uri))
        path.write_bytes(
            records.to_json(moved if plan is document else replace(document, plan=moved))
        )
    return folder


def encode(dataset, folder, training):
    return lance_cuvs.build_ivf_pq_artifact(
        dataset.uri, "v", training=training, artifact_uri=folder, backend="cpu"
    )


@pytest.mark.parametrize("way", ["write_segment", "create_index"])
def test_an_artifact_of_format_1_verifies_and_becomes_an_index(tmp_path, dataset, way):
    artifact = IvfPqArtifactOutput.load(tmp_path / "artifact")
    artifact.verify(dataset_uri=dataset)
    if way == "create_index":
        dataset.create_index(**artifact.index_options(dataset_uri=dataset))
    else:
        commit(dataset, artifact.write_segment(dataset_uri=dataset))
    assert_right(dataset)
    assert audits.unindexed(dataset) == 0


def test_repeating_a_finished_build_of_format_1_returns_it_as_it_is(tmp_path, dataset):
    folder = follow_the_source(tmp_path / "artifact", dataset)
    training, before = IvfPqTrainingOutput.load(folder), digest_of(folder)
    assert_same_rows(encode(dataset, folder, training), encode(dataset, tmp_path / "new", training))
    assert_right(commit(dataset, build(dataset, training=None, artifact_uri=folder)))
    assert digest_of(folder) == before


@pytest.mark.parametrize("call", ["build_ivf_pq_artifact", "build_segment"])
def test_an_unfinished_build_of_format_1_resumes(tmp_path, dataset, call):
    folder = follow_the_source(tmp_path / "unfinished", dataset)
    if call == "build_segment":
        segment = build(dataset, training=None, artifact_uri=folder)
    else:
        segment = encode(dataset, folder, IvfPqTrainingOutput.load(folder)).write_segment()
    assert segment.report.resumed_rows == 3 * 49
    IvfPqArtifactOutput.load(folder).verify()
    assert_right(commit(dataset, segment))


def test_a_saved_model_of_format_1_builds_an_index(tmp_path):
    path = RELEASED.parent / "model.arrow"
    training = IvfPqTrainingOutput.load(path)
    centroids = training.to_model().centroids
    dataset = lance.dataset(write(tmp_path, centroids, column="v"))
    segment = build(dataset, training=training)
    assert segment.report.partition_sizes == [1] * len(centroids)
    assert audits.unindexed(commit(dataset, segment)) == 0


@pytest.mark.parametrize("index_type", ["IVF_RQ", "IVF_SQ", "IVF_FLAT"])
def test_an_artifact_and_a_model_of_format_2_become_segments(dataset, index_type):
    artifact = IvfPqArtifactOutput.load(RELEASED.parents[1] / "2" / index_type)
    artifact.verify(dataset_uri=dataset)
    assert_right(commit(dataset, artifact.write_segment(dataset_uri=dataset)))
    assert_right(commit(dataset, build(dataset, training=artifact.training)))
    assert dataset.describe_indices()[0].index_type == index_type


def test_an_artifact_and_a_model_of_format_5_become_graphs(dataset):
    artifact = IvfPqArtifactOutput.load(RELEASED.parents[1] / "5")
    artifact.verify(dataset_uri=dataset)
    assert_right(commit(dataset, artifact.write_segment(dataset_uri=dataset)))
    (index,) = dataset.describe_indices()
    assert (index.index_type, index.details["hnsw"]["max_connections"]) == ("IVF_HNSW_SQ", 6)
