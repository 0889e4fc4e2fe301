"""Released Lance finalizes our artifacts, and agrees with them."""

import json
import os
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest

import lance_cuvs
from histories import lance_rows, random_history, vector_array
from lance_oracle import lance_codes, read_index
from reference import arrays_of, assert_encoded, squared_error
from samples import METRICS, blobs, digest_of, finalize, model_near, rows_of, write
from searching import recall


def build(uri, column="vector", *, backend, **options):
    settings = {"num_partitions": 8, "num_sub_vectors": 8, "max_iters": 5, **options}
    training = lance_cuvs.train_ivf_pq(uri, column, backend=backend, **settings)
    return lance_cuvs.build_ivf_pq_artifact(
        uri, column, training=training, artifact_uri=f"{uri}-artifact", backend=backend
    )


def search(dataset, query, column="vector", **options):
    nearest = {"column": column, "q": query, "k": 10, **options}
    return dataset.to_table(columns=["_distance"], with_row_id=True, nearest=nearest)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("metric", METRICS)
def test_lance_stores_our_codes_and_computes_the_same(tmp_path, backend, metric, bits):
    rng = np.random.default_rng(0)
    vectors = rng.uniform(-1, 1, (2000, 64)) * 10 ** rng.uniform(-2, 2, (2000, 1))
    uri = write(tmp_path / "source", vectors.astype(np.float32), max_rows_per_file=700)
    before = digest_of(uri)

    artifact = build(uri, backend=backend, metric_type=metric, num_bits=bits)

    assert digest_of(uri) == before
    row_ids, partition_ids, codes = rows_of(artifact)
    stored = read_index(finalize(uri, artifact), "ours")
    np.testing.assert_array_equal(stored.row_ids, row_ids)
    np.testing.assert_array_equal(stored.partition_ids, partition_ids)
    np.testing.assert_array_equal(stored.codes, codes)
    theirs = lance_codes(lance.dataset(uri), "vector", *arrays_of(artifact.training), metric, bits)
    np.testing.assert_array_equal(theirs.row_ids, row_ids)
    differing = (theirs.partition_ids != partition_ids) | (theirs.codes != codes).any(axis=1)
    assert differing.mean() <= (0.01 if backend == "prebuilt" else 0.002)  # Lance is float32


def test_the_artifact_is_a_sorted_dataset_that_describes_itself(tmp_path, monkeypatch, backend):
    monkeypatch.setenv("LANCE_CUVS_SHARD_ROWS", "600")
    monkeypatch.chdir(tmp_path)
    vectors, calls = blobs(2000, 32), []
    uri = write(tmp_path / "source", vectors)
    artifact = lance_cuvs.build_ivf_pq_artifact(
        Path(uri), "vector", training=model_near(vectors), artifact_uri="./out/", batch_size=100,
        backend=backend, progress=lambda *call: calls.append(call),
    )  # fmt: skip

    assert (artifact.artifact_uri, artifact.dataset_version) == ("./out/", 1)
    assert {os.path.relpath(path, "out") for path in digest_of("out")} == set(artifact.files)
    fragments = lance.dataset("out").get_fragments()
    assert len(fragments) == 4
    for fragment in fragments:
        assert (np.diff(fragment.to_table()["__ivf_part_id"].to_numpy().astype(int)) >= 0).all()
    assert calls == [("encode", done, 2000) for done in range(100, 2001, 100)]
    report = json.loads(artifact.report.to_json())
    assert (report["backend"], report["fallback_reason"]) == (backend, None)
    assert (report["rows_indexed"], report["rows_left_out"]) == (2000, 0)
    assert report["partition_sizes"] == np.bincount(rows_of(artifact)[1], minlength=8).tolist()
    assert report["bytes_uploaded"] == (0 if backend == "cpu" else vectors.nbytes)
    assert [device["rows"] for device in report["devices"]] == [2000]
    assert 0 < report["seconds"]["encode"] <= report["seconds"]["total"]
    assert lance_cuvs.IvfPqArtifactOutput.load("out").report == artifact.report


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_any_model_is_rounded_to_the_column_and_survives_optimizing(tmp_path, backend, dtype):
    vectors = blobs(4096, 32, dtype)
    uri, training = write(tmp_path / "source", vectors), model_near(blobs(4096, 32), sub_vectors=16)
    artifact = lance_cuvs.build_ivf_pq_artifact(
        uri, "vector", training=training, artifact_uri=tmp_path / "artifact", backend=backend
    )
    assert arrays_of(artifact.training)[1].dtype == dtype
    assert_encoded(vectors, training, *rows_of(artifact)[1:], backend)
    finalize(uri, artifact)
    write(uri, vectors[:50] + 9, mode="append")
    lance.dataset(uri).optimize.optimize_indices()
    found = search(lance.dataset(uri), vectors[0] + 9, nprobes=8, refine_factor=20)
    assert found["_rowid"][0].as_py() == 1 << 32


def test_dot_distances_track_the_raw_vectors(tmp_path, backend):
    vectors = blobs(8192, 32, count=16, spread=0.1) + 3
    uri = write(tmp_path / "source", vectors)
    artifact = build(uri, backend=backend, metric_type="dot", num_partitions=16, num_sub_vectors=16)
    found = search(finalize(uri, artifact), vectors[0], nprobes=16, k=200)
    true = 1 - vectors[found["_rowid"].to_numpy()] @ vectors[0]
    np.testing.assert_allclose(found["_distance"], true, rtol=0.01)
    np.testing.assert_allclose(np.linalg.norm(arrays_of(artifact.training)[0], axis=1), 1, 1e-6)


def test_quality_is_no_worse_than_lances_own_build(tmp_path, backend):
    vectors = blobs(7000, 40, count=60)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors, queries = vectors[:5000], vectors[5000:]
    uri, sizes = write(tmp_path / "source", vectors), {"num_partitions": 16, "num_sub_vectors": 10}
    artifact = build(uri, backend=backend, max_iters=50, **sizes)
    finalize(uri, artifact)
    ours = recall(uri, queries)

    lance.dataset(uri).create_index("vector", "IVF_PQ", name="ours", replace=True, **sizes)
    assert ours >= recall(uri, queries) - 0.02  # Lance's build has no seed, and varies by 0.005
    builder = lance.indices.IndicesBuilder(lance.dataset(uri), "vector")
    ivf = builder.train_ivf(16, sample_rate=256)
    codebook = builder.train_pq(ivf, 10, sample_rate=19).codebook.flatten().to_numpy()
    theirs = lance_cuvs.IvfPqTrainingOutput.from_arrays(
        ivf.centroids, codebook.reshape(10, 256, 4), metric_type="l2", num_bits=8
    )
    encoded = lance_codes(lance.dataset(uri), "vector", *arrays_of(theirs))
    their_error = squared_error(vectors, theirs, encoded.partition_ids, encoded.codes)
    assert squared_error(vectors, artifact.training, *rows_of(artifact)[1:]) < 1.05 * their_error


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("seed", range(16))
def test_any_history_gives_the_rows_of_lances_own_index(tmp_path, monkeypatch, backend, seed):
    monkeypatch.setenv("LANCE_CUVS_SHARD_ROWS", "97")
    history = random_history(str(tmp_path / "source"), seed)
    dataset, column = history.dataset, history.column
    row_ids, vectors, _ = lance_rows(dataset, column)
    finite = np.isfinite(vectors).all(axis=1)
    training = model_near(vectors[finite], partitions=3, sub_vectors=1)
    artifact = lance_cuvs.build_ivf_pq_artifact(
        dataset, column, training=training, artifact_uri=tmp_path / "artifact", batch_size=40,
        backend=backend,
    )  # fmt: skip

    found, partition_ids, codes = rows_of(artifact)
    order = np.argsort(row_ids[finite])
    np.testing.assert_array_equal(found, row_ids[finite][order])
    assert_encoded(vectors[finite][order], training, partition_ids, codes, backend)
    assert len(found) + artifact.report.rows_left_out == dataset.count_rows()
    options = {k: v for k, v in artifact.index_options().items() if not k.startswith("precomp")}
    dataset.create_index(**options, name="theirs")
    np.testing.assert_array_equal(read_index(lance.dataset(dataset.uri), "theirs").row_ids, found)


def nested(lists):
    return pa.StructArray.from_arrays([lists], ["a.b"])


def tensors(lists):
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [16]), lists)


@pytest.mark.parametrize(
    ("name", "column", "wrap"),
    [
        ("select", "select", None),
        ("Größe der-Zeile", "Größe der-Zeile", None),
        ("1); drop table t; --", "1); drop table t; --", None),
        ("row_id", "row_id", None),
        ("s", "s.`a.b`", nested),
        ("tensor", "tensor", tensors),
    ],
)
def test_awkward_columns_finalize_and_search(tmp_path, backend, name, column, wrap):
    vectors, uri = blobs(600, 16), str(tmp_path / "source")
    lists = vector_array(vectors)
    lance.write_dataset(pa.table({name: wrap(lists) if wrap else lists}), uri)
    artifact = build(uri, column, backend=backend)
    assert_encoded(vectors, artifact.training, *rows_of(artifact)[1:], backend)
    found = search(finalize(uri, artifact), vectors[5], artifact.column, nprobes=8)
    assert 5 in found["_rowid"].to_pylist()


def test_multivectors_give_a_row_for_each_inner_vector(tmp_path, backend):
    counts = np.random.default_rng(0).integers(0, 9, 300)
    counts[10] = 150
    vectors, uri = blobs(counts.sum(), 16), str(tmp_path / "source")
    column = pa.ListArray.from_arrays(np.r_[0, counts.cumsum()], vector_array(vectors))
    lance.write_dataset(pa.table({"vector": column}), uri)
    with pytest.raises(lance_cuvs.InvalidArgumentError, match="cosine"):
        lance_cuvs.train_ivf_pq(uri, "vector", backend=backend)
    training = lance_cuvs.train_ivf_pq(uri, "vector", metric_type="cosine", backend=backend)
    assert training.report.rows_indexed == len(vectors)
    artifact = lance_cuvs.build_ivf_pq_artifact(
        uri, "vector", training=training, artifact_uri=tmp_path / "artifact", batch_size=64,
        backend=backend,
    )  # fmt: skip

    row_ids, partition_ids, codes = rows_of(artifact)  # one partition, so in the source's order
    np.testing.assert_array_equal(row_ids, np.repeat(np.arange(300), counts))
    assert_encoded(vectors, training, partition_ids, codes, backend)
    assert artifact.report.left_out_reasons == {"null": (counts == 0).sum()}
    found = search(finalize(uri, artifact), [list(each) for each in column[10].as_py()[:3]])
    assert found["_rowid"][0].as_py() == 10


def test_an_open_dataset_pins_its_version(tmp_path, backend):
    vectors = blobs(900, 16)
    uri = write(tmp_path / "source", vectors[:500])
    pinned = lance.dataset(uri)
    write(uri, vectors[500:], mode="append")
    training = lance_cuvs.train_ivf_pq(pinned, "vector", backend=backend)
    artifact = lance_cuvs.build_ivf_pq_artifact(
        pinned, "vector", training=training, artifact_uri=tmp_path / "artifact", backend=backend
    )
    assert (artifact.dataset_version, training.report.rows_indexed) == (1, 500)
    assert finalize(uri, artifact).stats.index_stats("ours")["num_unindexed_rows"] == 400


def test_source_model_and_artifact_can_all_live_on_s3(tmp_path, s3, backend):
    vectors, remote = blobs(1000, 64), {"storage_options": s3.options}
    uri = write(s3.uri(f"{backend}-source"), vectors, **remote)
    lance_cuvs.train_ivf_pq(uri, "vector", backend=backend, max_iters=3, **remote).save(
        s3.uri(f"{backend}-model"), **remote
    )
    training = lance_cuvs.IvfPqTrainingOutput.load(s3.uri(f"{backend}-model"), **remote)
    artifact = lance_cuvs.build_ivf_pq_artifact(
        uri, "vector", training=training, artifact_uri=s3.uri(f"{backend}-artifact"),
        backend=backend, **remote,
    )  # fmt: skip

    with pytest.raises(lance_cuvs.InvalidArtifactError, match="download"):
        artifact.index_options()
    local = artifact.download(tmp_path / "local")
    assert_encoded(vectors, training, *rows_of(local)[1:], backend)
    lance.dataset(uri, **remote).create_index(**local.index_options())
    assert 5 in search(lance.dataset(uri, **remote), vectors[5])["_rowid"].to_pylist()
    secrets = [value for name, value in s3.options.items() if "key" in name]
    written = b"".join(Path(path).read_bytes() for path in digest_of(tmp_path / "local"))
    assert secrets and not any(secret.encode() in written for secret in secrets)
