import pickle

import lance
import numpy as np
import pyarrow as pa
import pytest

import lance_cuvs
from lance_cuvs import build_ivf_pq_artifact, train_ivf, train_ivf_pq
from reference import arrays_of, assert_encoded
from samples import METRICS, blobs, digest_of, model_near, rows_of, write

VECTORS = blobs(400, 12)
MODEL = model_near(VECTORS)


@pytest.fixture
def unreadable(tmp_path):
    """A dataset whose metadata is whole, so that only reading data can fail."""
    uri = write(tmp_path / "source", VECTORS)
    for path in (tmp_path / "source" / "data").iterdir():
        path.unlink()
    return uri


def build(uri, training=MODEL, **options):
    settings = {"artifact_uri": f"{uri}-artifact", "backend": "cpu", **options}
    return build_ivf_pq_artifact(uri, "vector", training=training, **settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric_type": "manhattan"}, "'manhattan'.*l2, cosine, dot, hamming, euclidean"),
        ({"metric_type": "hamming"}, "hamming.* is for uint8"),
        ({"num_bits": 6}, "num_bits=6.*8 or 4"),
        ({"num_sub_vectors": 5}, "num_sub_vectors=5.*1, 2, 3, 4, 6, 12"),
        ({"num_sub_vectors": 3, "num_bits": 4}, "even.*2, 4, 6, 12"),
        ({"num_partitions": 0}, "num_partitions=0"),
        ({"num_partitions": 2.5}, "num_partitions=2.5"),
        ({"num_partitions": 10**9}, "past the limit"),
        ({"num_partitions": 401}, "at least 401 valid rows.*has 400.*lower num_partitions"),
        ({"sample_rate": -1}, "sample_rate=-1"),
        ({"max_iters": True}, "max_iters=True"),
        ({"seed": "7"}, "seed='7'"),
        ({"filter_nan": "false"}, "filter_nan='false'"),
        ({"backend": "cuda"}, "'cuda'.*auto, gpu, cpu, jit, prebuilt"),
        ({"progress": "yes"}, "progress='yes'"),
        ({"memory_limit": "1,5GB"}, "memory_limit='1,5GB'.*2GiB"),
        ({"devices": [7]}, "'7'.*only 'cpu'"),
    ],
)
def test_training_arguments_are_refused_before_any_read(unreadable, options, message):
    with pytest.raises(lance_cuvs.LanceCuvsError, match=message) as caught:
        train_ivf_pq(unreadable, "vector", **{"backend": "cpu", **options})
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"training": "model.arrow"}, "IvfPqTrainingOutput.load"),
        ({"training": model_near(blobs(20, 16))}, "dimension 16.*'vector' has 12"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"shard_strategy": "all"}, "auto, single, forced"),
        ({"executor": "dask"}, "local, ray"),
        ({"artifact_uri": None}, "not a location"),
    ],
)
def test_build_arguments_are_refused_before_any_read(tmp_path, unreadable, options, message):
    with pytest.raises(lance_cuvs.InvalidInputError, match=message):
        build(unreadable, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_read_that_fails_is_an_error_and_not_missing_rows(unreadable, backend):
    with pytest.raises(lance_cuvs.StorageError):
        train_ivf_pq(unreadable, "vector", backend=backend)
    with pytest.raises(lance_cuvs.StorageError):
        build(unreadable, backend=backend)


@pytest.mark.parametrize("rows", [0, 255])
def test_too_few_rows_says_how_many_are_needed(tmp_path, rows):
    with pytest.raises(lance_cuvs.InvalidDataError, match=f"at least 256 valid rows.*has {rows}"):
        train_ivf_pq(write(tmp_path / "source", VECTORS[:rows]), "vector", backend="cpu")


@pytest.mark.parametrize("metric", METRICS)
def test_null_rows_are_neither_trained_on_nor_indexed(tmp_path, backend, metric, index_type):
    vectors, nulls = blobs(10_000, 16), np.random.default_rng(0).random(10_000) < 0.7
    vectors[nulls] = 1e6
    uri = write(tmp_path / "source", vectors, nulls=nulls)
    with pytest.warns(lance_cuvs.QualityWarning, match="70% of the .*rows were left out"):
        training = train_ivf(
            uri,
            "vector",
            metric_type=metric,
            num_partitions=2,
            max_iters=2,
            sample_rate=5000,
            index_type=index_type,
            backend=backend,
        )
        artifact = build(uri, training, backend=backend)

    assert training.report.rows_indexed == (~nulls).sum()
    assert (
        max(
            np.abs(each).max()
            for each in arrays_of(training)
            if each.size and each.dtype.kind == "f"
        )
        < 10
    )
    row_ids, *found = rows_of(artifact)
    np.testing.assert_array_equal(row_ids, np.flatnonzero(~nulls))
    assert_encoded(vectors[~nulls], training, *found, backend)
    assert artifact.report.left_out_reasons == {"null": nulls.sum()}


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("fault", ["null", "non_finite"])
def test_whole_batches_and_shards_can_be_left_out(
    tmp_path, monkeypatch, backend, fault, index_type
):
    monkeypatch.setenv("LANCE_CUVS_SHARD_ROWS", "1000")
    vectors, middle = blobs(3000, 64), np.arange(3000) // 1000 == 1
    training = model_near(vectors, index_type=index_type)
    vectors[middle] = np.nan
    nulls = middle if fault == "null" else None
    uri = write(tmp_path / "source", vectors, nulls=nulls, max_rows_per_file=1000)
    artifact = build(uri, training, backend=backend, batch_size=500)
    assert artifact.report.left_out_reasons == {fault: 1000}
    assert_encoded(vectors[~middle], training, *rows_of(artifact)[1:], backend)


def test_a_dataset_with_no_valid_row_is_an_error(tmp_path, backend, index_type):
    uri = write(tmp_path / "source", VECTORS[:, :8] * np.nan)
    with pytest.raises(lance_cuvs.InvalidDataError, match=r"has 0 \(left out: 400 non_finite"):
        train_ivf(uri, "vector", index_type=index_type, backend=backend)
    with pytest.raises(lance_cuvs.InvalidDataError, match="no valid rows"):
        build(uri, model_near(VECTORS[:, :8], index_type=index_type), backend=backend)


def test_cosine_leaves_out_zero_rows_but_not_partly_zero_ones(tmp_path, backend, index_type):
    vectors = blobs(4096, 32)
    vectors[:50], vectors[50:550, :8] = 0, 0
    uri = write(tmp_path / "source", vectors)
    training = train_ivf(
        uri,
        "vector",
        metric_type="cosine",
        max_iters=2,
        sample_rate=5000,
        index_type=index_type,
        backend=backend,
    )
    artifact = build(uri, training, backend=backend)
    assert artifact.report.left_out_reasons == training.report.left_out_reasons == {"zero_norm": 50}
    assert_encoded(vectors[50:], training, *rows_of(artifact)[1:], backend)


@pytest.mark.parametrize("fault", ["is null", "holds NaN", "is a zero vector"])
def test_filter_nan_false_names_the_row_until_it_is_deleted(tmp_path, backend, fault):
    vectors, training = VECTORS.copy(), model_near(VECTORS, "cosine")
    vectors[123] = {"is null": 1, "holds NaN": np.inf, "is a zero vector": 0}[fault]
    nulls = (np.arange(400) == 123) & (fault == "is null")
    uri, strict = write(tmp_path / "source", vectors, nulls=nulls), {"filter_nan": False}
    named = pytest.raises(lance_cuvs.InvalidDataError, match=f"_rowid 123 {fault}")
    with named:
        train_ivf_pq(uri, "vector", metric_type="cosine", backend=backend, **strict)
    with named:
        build(uri, training, backend=backend, **strict)
    build(uri, training, artifact_uri=tmp_path / "lenient")
    with named:
        build(uri, training, artifact_uri=tmp_path / "lenient", **strict)

    lance.dataset(uri).delete("_rowid = 123")
    assert build(uri, training, backend=backend, **strict).report.rows_indexed == 399


def test_magnitudes_that_cannot_be_represented_are_refused_by_name(tmp_path, backend, index_type):
    vectors = VECTORS[:, :8].astype(np.float64)
    vectors[77, 0] = 1e200
    uri = write(tmp_path / "source", vectors)
    with pytest.raises(lance_cuvs.InvalidDataError, match="_rowid 77 is longer than 1e\\+150"):
        train_ivf(uri, "vector", index_type=index_type, backend=backend)
    with pytest.raises(lance_cuvs.InvalidDataError, match="_rowid 77 is longer"):
        build(uri, model_near(VECTORS[:, :8], index_type=index_type), backend=backend)
    halves = write(tmp_path / "halves", VECTORS[:, :8].astype(np.float16))
    with pytest.raises(lance_cuvs.InvalidModelError, match="float16"):
        build(halves, model_near(VECTORS[:, :8] * 1e6, index_type=index_type), backend=backend)


def test_a_finished_artifact_is_returned_and_any_other_needs_overwrite(tmp_path):
    uri = write(tmp_path / "source", VECTORS)
    first = build(uri)
    before = digest_of(first.artifact_uri)
    assert build(uri).report == first.report
    with pytest.raises(lance_cuvs.ArtifactConflictError, match=r"another model.*overwrite=True"):
        build(uri, model_near(VECTORS, seed=1))
    write(uri, VECTORS, mode="append")
    with pytest.raises(lance_cuvs.ArtifactConflictError, match="version 1"):
        build(uri)
    assert digest_of(first.artifact_uri) == before
    assert build(uri, overwrite=True).report.rows_indexed == 800


def test_other_peoples_files_and_the_source_are_never_written_to(tmp_path):
    uri = write(tmp_path / "source", VECTORS)
    write(tmp_path / "theirs", VECTORS)
    (tmp_path / "link").symlink_to(uri)
    before = digest_of(tmp_path)
    for place in ("theirs", "source", "source/index", "link/index", "."):
        with pytest.raises(lance_cuvs.ArtifactConflictError):
            build(uri, artifact_uri=tmp_path / place, overwrite=True)
    assert digest_of(tmp_path) == before


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (VECTORS[0], r"shape \(12,\)"),
        (VECTORS[:, :8], "dimension 12.*has 8"),
        (VECTORS.astype(int), "int64.*float32"),
        ([[1.0], [1.0, 2.0]], "equally long"),
        (pa.table({"id": [1], "vector": [[1.0] * 12]}), "only its column of vectors"),
        (pa.array([[1.0] * 12, [1.0]]), "equally long"),
        (pa.array(["text"]), "object.*float32"),
    ],
)
def test_encode_vectors_says_what_is_wrong(vectors, message):
    with pytest.raises(lance_cuvs.InvalidInputError, match=message):
        lance_cuvs.encode_vectors(vectors, training=MODEL, backend="cpu")


def test_errors_pickle_for_workers():
    error = pickle.loads(
        pickle.dumps(lance_cuvs.BackendUnavailableError("no_driver", "None here."))
    )
    assert (error.reason, str(error)) == ("no_driver", "None here.")
