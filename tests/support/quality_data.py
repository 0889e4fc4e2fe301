"""Small datasets and artifacts, and exact neighbours by the plainest float64."""

import json

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs
from histories import lance_rows, vector_array

METRICS = ["l2", "cosine", "dot"]


def normal(rows, dimension=16, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal((rows, dimension)).astype(dtype)


def written(path, vectors, **options):
    column = vector_array(vectors) if isinstance(vectors, np.ndarray) else vectors
    return lance.write_dataset(pa.table({"v": column, "id": range(len(column))}), path, **options)


def multivectors(rows, dimension=16):
    counts = np.arange(rows) % 4
    offsets = pa.array(np.r_[0, np.cumsum(counts)], pa.int32())
    return pa.ListArray.from_arrays(offsets, vector_array(normal(counts.sum(), dimension)))


def built(
    dataset,
    path,
    metric="l2",
    num_bits=8,
    backend="cpu",
    column="v",
    index_type="IVF_PQ",
    **options,
):
    sizes = {
        "IVF_PQ": {"num_bits": num_bits, "num_sub_vectors": 4},
        "IVF_RQ": {"num_bits": num_bits},
    }
    training = lance_cuvs.train_ivf(
        dataset, column, index_type=index_type, metric_type=metric, num_partitions=8, max_iters=3,
        backend="cpu", **sizes.get(index_type, {}),
    )  # fmt: skip
    return lance_cuvs.build_ivf_pq_artifact(
        dataset, column, artifact_uri=path, training=training, backend=backend, **options
    )


def report_of(table):
    return lance_cuvs.Report.from_dict(json.loads(table.schema.metadata[b"lance_cuvs.report"]))


def bits(rows, size=8, seed=0, clusters=12):
    """Packed bits: each row is one of some patterns, with a tenth of its bits flipped."""
    patterns, rng = (
        np.random.default_rng(size).random((clusters, 8 * size)),
        np.random.default_rng(seed),
    )
    chosen = patterns[rng.integers(clusters, size=rows)] < 0.5
    return np.packbits(chosen ^ (rng.random(chosen.shape) < 0.1), axis=1)


def plain_distances(dataset, queries, metric, column="v", filter=None):
    """The valid rows' ids, and `(queries, rows)` costs and distances. None means every row."""
    row_ids, rows, _ = lance_rows(dataset, column)
    valid = np.isfinite(rows).all(axis=1) & (rows.any(axis=1) | (metric != "cosine"))
    if filter is not None:
        valid &= np.isin(row_ids, dataset.to_table([], filter=filter, with_row_id=True)["_rowid"])
    row_ids, rows = row_ids[valid], rows[valid].astype(np.float64)
    queries = rows if queries is None else np.asarray(queries, np.float64)
    if metric == "cosine":
        rows, queries = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (rows, queries))
    if metric == "hamming":
        rows, queries = (np.unpackbits(x.astype(np.uint8), axis=1) * 1.0 for x in (rows, queries))
    costs = np.array(
        [(-rows * q if metric == "dot" else np.square(rows - q)).sum(axis=1) for q in queries]
    )
    return row_ids, costs, {"cosine": costs / 2, "dot": 1 + costs}.get(metric, costs)


def plain_neighbours(dataset, queries, k, metric, column="v", filter=None):
    """Row ids and Lance's distances, each `(queries, k)`."""
    row_ids, costs, distances = plain_distances(dataset, queries, metric, column, filter)
    best = np.lexsort((np.broadcast_to(row_ids, costs.shape), costs))[:, :k]
    return row_ids[best], np.take_along_axis(distances, best, axis=1)


def lance_search(dataset, query, k, **settings):
    nearest = {"column": "v", "q": query, "k": k, **settings}
    return dataset.to_table(nearest=nearest, columns=["_distance"], with_row_id=True)
