import shutil
import warnings
from datetime import timedelta
from pathlib import Path

import lance
import numpy as np
import pytest

import lance_cuvs
from histories import random_history, vector_array
from lance_cuvs import (
    InvalidArtifactError,
    IvfPqArtifactOutput,
    IvfPqTrainingOutput,
    StaleSourceWarning,
)
from lance_cuvs.artifact import ArtifactWriter, StoredArtifact
from quality_data import METRICS, built, multivectors, normal, written
from reference import points_of
from samples import encoded, model_near

pytestmark = pytest.mark.filterwarnings(
    "error::lance_cuvs.StaleSourceWarning", "ignore::lance_cuvs.QualityWarning"
)
SECOND = 1 << 32  # the first row id of the second fragment, which is the second shard


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setenv("LANCE_CUVS_SHARD_ROWS", "200")


@pytest.fixture
def dataset(tmp_path):
    rows = normal(600)
    rows[210], rows[211] = np.nan, 0
    column = vector_array(rows, np.arange(600) == 212)
    dataset = written(tmp_path / "source", column, max_rows_per_file=200)
    dataset.delete("id = 213")
    return dataset


@pytest.fixture
def artifact(dataset, tmp_path):
    return built(dataset, tmp_path / "artifact")


def forged(artifact, change, training=None):
    """A copy with valid checksums, after `change` has edited its list of shards in place."""
    stored, uri = StoredArtifact.load(artifact.artifact_uri), f"{artifact.artifact_uri}-forged"
    shards = [[each[np.argsort(rows[0])] for each in rows] for _, *rows in stored.shard_rows()]
    change(shards)
    with ArtifactWriter(
        uri, origin=stored.origin, training=training or stored.training, overwrite=False,
        storage_options=None, origin_at=None, shard_rows=stored.shard_size,
    ) as build:  # fmt: skip
        for index, columns in enumerate(shards):
            counts = {"source_rows": len(columns[0]), "left_out": {}, "rechecked": 0}
            build.record(build.writer.write(index, *columns, **counts)[0])
        build.commit(len(shards), stored.report)
    return IvfPqArtifactOutput.load(uri)


def training_of(centroids, codebook):
    return IvfPqTrainingOutput.from_arrays(centroids, codebook, metric_type="l2", num_bits=8)


def keeping(positions):
    def change(shards):
        shards[1] = [column[positions(len(column))] for column in shards[1]]

    return change


def setting(column, position, value):
    def change(shards):
        shards[1][column][position] = value(shards[1][column][position])

    return change


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("num_bits", [4, 8])
def test_what_a_backend_builds_verifies(dataset, tmp_path, backend, metric, num_bits):
    assert built(dataset, tmp_path / "a", metric, num_bits, backend).verify() is None


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("dtype", "scale", "offset"), [("f2", 1, 0), ("f4", 1, 1e3), ("f4", 1e-25, 0), ("f8", 1e100, 0)]
)
@pytest.mark.pairwise
def test_hard_values_verify_until_the_codes_are_mixed_up(
    tmp_path, backend, metric, dtype, scale, offset, index_type
):
    dataset = written(tmp_path / "source", normal(400, dtype=dtype) * scale + offset)
    artifact = built(dataset, tmp_path / "a", metric, 4, backend, index_type=index_type)
    artifact.verify()
    with pytest.raises(InvalidArtifactError, match="wrong code"):
        forged(artifact, setting(2, slice(None), lambda codes: codes[::-1].copy())).verify()


@pytest.mark.parametrize("seed", range(4))
def test_any_history_verifies(tmp_path, seed):
    history = random_history(tmp_path / "source", seed, steps=4, dimension=8)
    assert built(history.dataset, tmp_path / "a", "l2", 4, column=history.column).verify() is None


def test_a_segment_is_held_to_its_own_fragments(dataset, tmp_path):
    assert built(dataset, tmp_path / "a", fragment_ids=[0, 2]).verify() is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            keeping(lambda rows: np.r_[0:5, 6:rows]),
            rf": rows are missing \(_rowid {SECOND + 5}\)\.",
        ),
        (keeping(lambda rows: np.r_[0:rows, 5]), rf": rows are repeated \(_rowid {SECOND + 5}\)\."),
        (keeping(lambda rows: np.r_[0:0]), r"missing .* and at least 192 more"),
        (setting(0, 5, lambda _: SECOND + 6), rf"missing .*{SECOND + 5}.*repeated .*{SECOND + 6}"),
        (setting(0, 5, lambda _: 77 << 32), rf"foreign.*\(_rowid {77 << 32}\)"),
        (setting(0, 5, lambda _: SECOND + 10), rf"foreign.*\(_rowid {SECOND + 10}\)"),
        (setting(0, 5, lambda _: SECOND + 12), rf"foreign.*\(_rowid {SECOND + 12}\)"),
        (setting(0, 5, lambda _: SECOND + 13), rf"foreign.*\(_rowid {SECOND + 13}\)"),
        (lambda shards: shards.pop(), rf"missing \(_rowid {2 << 32}, "),
        (lambda shards: shards.append(shards[0]), r"from elsewhere \(_rowid 0, 1, "),
        (setting(1, 5, lambda old: (old + 1) % 8), rf"wrong partition \(_rowid {SECOND + 5}\)\."),
        (setting(2, (5, 3), lambda old: old ^ 1), rf"wrong code \(_rowid {SECOND + 5}\)\."),
    ],
)
def test_wrong_rows_under_valid_checksums_are_named(artifact, change, message):
    with pytest.raises(InvalidArtifactError, match=message):
        forged(artifact, change).verify()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("index_type", ["IVF_RQ", "IVF_SQ", "IVF_FLAT"])
def test_a_fault_in_any_column_of_a_code_is_found(metric, index_type):
    vectors = normal(40, 64)
    training = model_near(vectors, metric, index_type=index_type)
    model, (partition_ids, codes, _) = training.to_model(), encoded(vectors, training, "cpu")
    checker, points = model.quantizer.checker(model), points_of(vectors, metric)
    assert not checker.faults(points, partition_ids, codes).any()
    for at in range(len(model.shape.fields)):
        flipped, cleared = codes.copy(), codes.copy()
        model.shape.split(flipped)[at][:, 2] ^= 8  # in a float, about a twentieth of its size
        model.shape.split(cleared)[at][:] = 0
        for wrong in (flipped, cleared):
            # Not all: a twentieth of a factor that is near zero is within the rounding.
            assert checker.faults(points, partition_ids, wrong).mean() > 0.8


def test_codes_for_another_codebook_are_caught_by_a_sample(artifact, monkeypatch):
    monkeypatch.setattr("lance_cuvs.evaluation.verification._SAMPLE_VECTORS", 6)
    model = artifact.training.to_model()
    other = training_of(model.centroids, model.codebook[::-1])
    with pytest.raises(InvalidArtifactError, match="wrong code"):
        forged(artifact, lambda shards: None, other).verify()


@pytest.mark.parametrize(("gap", "is_tie"), [(1e-4, True), (0.1, False)])
def test_a_near_tie_may_go_either_way_with_the_code_that_follows(tmp_path, gap, is_tie):
    rows = normal(400, 4)
    rows[:, 0] = gap
    dataset, codebook = written(tmp_path / "source", rows), normal(512, 2).reshape(2, 256, 2)

    def encoded(name, centroids):
        training = training_of(np.float32(centroids), codebook)
        return lance_cuvs.build_ivf_pq_artifact(
            dataset, "v", artifact_uri=tmp_path / name, training=training, backend="cpu"
        )

    both = encoded("both", [[-1, 0, 0, 0], [1, 0, 0, 0]]).training
    runner_up = forged(encoded("left", [[-1, 0, 0, 0], [9, 0, 0, 0]]), lambda shards: None, both)
    if is_tie:
        assert runner_up.verify() is None
    else:
        with pytest.raises(InvalidArtifactError, match="wrong partition"):
            runner_up.verify()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (keeping(lambda rows: np.r_[0 : rows - 1]), r"missing \(_rowid 399\)"),
        (keeping(lambda rows: np.r_[0:rows, rows - 1]), r"repeated \(_rowid 399\)"),
        (keeping(lambda rows: np.r_[0 : rows - 1, rows - 2]), r"wrong .*\(_rowid 399\)"),
    ],
)
def test_a_multivector_needs_an_entry_for_each_of_its_vectors(
    tmp_path, change, message, index_type
):
    artifact = built(
        written(tmp_path / "source", multivectors(400)),
        tmp_path / "a",
        "cosine",
        index_type=index_type,
    )
    artifact.verify()
    with pytest.raises(InvalidArtifactError, match=message):
        forged(artifact, change).verify()


def test_an_altered_file_is_named(artifact):
    file = next(Path(artifact.artifact_uri, "data").iterdir())
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(InvalidArtifactError, match=file.name):
        artifact.verify()


def test_a_moved_source_is_found_by_dataset_uri(dataset, artifact, tmp_path):
    shutil.move(dataset.uri, tmp_path / "moved")
    with pytest.raises(InvalidArtifactError, match="pass its new place as dataset_uri"):
        artifact.verify()
    artifact.verify(dataset_uri=tmp_path / "moved")


@pytest.mark.parametrize("renamed", [False, True])
def test_a_recreated_source_is_refused(dataset, artifact, renamed):
    table = lance.dataset(dataset.uri, version=1).to_table()
    shutil.rmtree(dataset.uri)
    table = table.rename_columns(["w" if renamed else "v", "id"])
    again = lance.write_dataset(table, dataset.uri, max_rows_per_file=200)
    with pytest.raises(InvalidArtifactError, match=r"version 2 .* is gone"):
        artifact.verify()
    again.delete("id = 213")
    with pytest.raises(InvalidArtifactError, match="was recreated, or is another"):
        artifact.verify()


def test_a_version_that_was_cleaned_up_is_refused(dataset, artifact):
    dataset.delete("id = 0")
    dataset.cleanup_old_versions(timedelta(0))
    with pytest.raises(InvalidArtifactError, match=r"version 2 .* is gone"):
        artifact.verify()


@pytest.mark.parametrize(
    "change",
    [
        lambda dataset: dataset.insert(dataset.head(3)),
        lambda dataset: dataset.delete("id = 0"),
        lambda dataset: dataset.optimize.compact_files(),
        lambda dataset: dataset.drop_columns(["v"]),
    ],
)
def test_a_source_that_has_moved_on_is_a_warning_about_finalizing(dataset, artifact, change):
    change(dataset)
    with pytest.warns(StaleSourceWarning, match=r"Finalize on .*version=2\)") as caught:
        artifact.verify()
    assert caught[0].filename == __file__
    with pytest.warns(StaleSourceWarning):
        artifact.verify(dataset_uri=dataset.checkout_version(2))


def test_finalizing_is_not_worth_a_warning(dataset, artifact):
    dataset.create_index(**artifact.index_options())
    assert dataset.version > artifact.dataset_version
    with warnings.catch_warnings(action="error"):
        artifact.verify()


def test_storage_options_reach_verify_and_evaluate(s3):
    dataset = written(s3.uri("quality/source"), normal(300), storage_options=s3.options)
    uri = built(dataset, s3.uri("quality/artifact"), storage_options=s3.options).artifact_uri
    artifact = IvfPqArtifactOutput.load(uri, storage_options=s3.options)
    artifact.verify()
    recall = artifact.evaluate(nprobes=8, refine_factor=30, num_queries=5, backend="cpu")["recall"]
    assert recall.to_pylist() == [1]
