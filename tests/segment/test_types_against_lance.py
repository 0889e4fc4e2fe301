"""Each type beside Lance's own build from the same model."""

import json

import lance
import numpy as np
import pytest
from lance.file import LanceFileReader

import audits
import lance_cuvs
from audits import commit
from lance_oracle import described_files, read_index
from rabit_reference import decoded, rotated, sines
from reference import assert_encoded, centroids_of, points_of
from samples import METRICS, blobs, model_near, with_codebook, write

pytestmark = pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
DTYPES = [np.float32, np.float16, np.float64]
CODES = [*(("IVF_RQ", bits) for bits in range(1, 10)), ("IVF_SQ", 8), ("IVF_FLAT", None)]
# Every width meets every metric, and takes its turn at the float types and the dimensions.
CASES = [
    (*code, metric, DTYPES[(at + turn) % 3], [72, 64, 200, 24][(at + 2 * turn) % 4])
    for at, code in enumerate(CODES)
    for turn, metric in enumerate(METRICS)
]


def build_in_lance(dataset, training):
    """Returns the model that Lance used: it takes no bounds from outside."""
    options = {"metric": training.metric_type, "ivf_centroids": training.ivf_centroids()}
    if training.index_type == "IVF_RQ":
        rotation = {
            "fast_rotation_signs": training.to_model().codebook.ravel().tolist(),
            "code_dim": training.ivf_centroids().type.list_size, "num_bits": training.num_bits,
            "rotation_type": "fast", "packed": False, "query_estimator": "raw_query",
        }  # fmt: skip
        options |= {"num_bits": training.num_bits, "rabitq_model": json.dumps(rotation)}
    dataset.create_index("vector", training.index_type, replace=True, **options)
    if training.index_type != "IVF_SQ":
        return training
    (uuid,) = audits.segment_uuids(dataset, "vector_idx")
    schema = LanceFileReader(f"{dataset.uri}/_indices/{uuid}/auxiliary.idx").metadata().schema
    bounds = json.loads(json.loads(schema.metadata[b"storage_metadata"])[0])["bounds"]
    return with_codebook(training, np.array([[bounds["start"], bounds["end"]]]))


def searched(dataset, queries, rows, metric):
    """Recall@10, and the root mean square error of the distances reported for the 100 nearest."""
    queries = points_of(queries, metric)
    costs = 1 - queries @ rows.T
    if metric != "dot":
        costs = np.square(queries).sum(1)[:, None] + np.square(rows).sum(1) - 2 * queries @ rows.T
    if metric == "cosine" and dataset.describe_indices()[0].index_type == "IVF_FLAT":
        costs /= 2
    nearest = {"column": "vector", "q": queries, "k": 100, "nprobes": 99}
    found = dataset.to_table(["_distance"], with_row_id=True, nearest=nearest)
    found = found.sort_by([("query_index", "ascending"), ("_distance", "ascending")])
    ids, distances = (found[name].to_numpy().reshape(-1, 100) for name in ("_rowid", "_distance"))
    hits = (ids[:, :10, None] == costs.argsort()[:, None, :10]).any(axis=2)
    errors = distances - np.take_along_axis(costs, ids.astype(int), axis=1)
    return hits.mean(), np.sqrt(np.square(errors).mean())


@pytest.mark.parametrize(("index_type", "bits", "metric", "dtype", "dimension"), CASES)
def test_a_segment_is_as_lances_own(
    tmp_path, monkeypatch, backend, index_type, bits, metric, dtype, dimension
):
    monkeypatch.setenv("LANCE_CUVS_SHARD_ROWS", "250")
    monkeypatch.setattr("lance_cuvs.build.writing_plan._PAGE_BYTES", 20_000)
    queries, vectors = np.split(blobs(1300, dimension, dtype), [500])
    dataset, points = lance.dataset(write(tmp_path, vectors)), points_of(vectors, metric)
    training = model_near(vectors, metric, 9, bits=bits, index_type=index_type)
    training = build_in_lance(dataset, training)
    files, theirs = described_files(dataset, "vector_idx"), read_index(dataset, "vector_idx")
    their_recall, their_error = searched(dataset, queries, points, metric)

    commit(dataset, lance_cuvs.build_segment(dataset, "vector", training=training, backend=backend))

    ours = read_index(dataset, "vector_idx")
    assert_encoded(vectors, training, ours.partition_ids, ours.codes, backend)
    # Lance does its own arithmetic in the column's type.
    slack = 0.02 if dtype is np.float16 else 0.002
    same = ours.partition_ids == theirs.partition_ids
    assert (ours.row_ids == theirs.row_ids).all() and same.mean() >= 1 - slack - 0.002
    if same.all():
        assert described_files(dataset, "vector_idx") == files
    our_codes, their_codes = ours.codes[same], theirs.codes[same]
    if index_type == "IVF_RQ":
        our_grid, their_grid = (
            decoded(each, dimension, bits)[-1][0] for each in (our_codes, their_codes)
        )
        assert ((our_grid > 0) != (their_grid > 0)).mean() <= slack / 20
        residuals = (points - centroids_of(training)[ours.partition_ids])[same]
        residuals = rotated(residuals, training.to_model().codebook)
        assert sines(residuals, our_grid).mean() <= 1.02 * sines(residuals, their_grid).mean()
    elif metric != "cosine":
        np.testing.assert_array_equal(our_codes, their_codes)
    elif index_type == "IVF_SQ":
        assert np.abs(our_codes.astype(int) - their_codes).mean() <= 3 * slack
    else:
        np.testing.assert_allclose(our_codes.view(dtype), their_codes.view(dtype), slack, 1e-7)
    recall, error = searched(dataset, queries, points, metric)
    assert error <= 1.1 * their_error + 1e-6 + (index_type == "IVF_FLAT") * slack / 100
    assert recall >= their_recall - 0.015
