"""Made-up vectors, models and datasets, and reading results back."""

import hashlib
from dataclasses import replace
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs
from histories import vector_array
from lance_cuvs.graph.levels import GraphParams
from lance_cuvs.model import Model
from lance_cuvs.model.quantizers import QUANTIZERS
from lance_cuvs.numerics.metric import parse_metric
from lance_oracle import side_by_side

METRICS = ["l2", "cosine", "dot"]
INDEX_TYPES = ["IVF_PQ", "IVF_RQ", "IVF_SQ", "IVF_FLAT"]
CODES = [("IVF_PQ", 8), ("IVF_PQ", 4), ("IVF_RQ", 5), ("IVF_SQ", 8), ("IVF_FLAT", None)]


def blobs(rows, dimension, dtype=np.float32, *, seed=0, count=20, spread=0.5):
    rng = np.random.default_rng(seed)
    centres = rng.standard_normal((count, dimension))
    drawn = centres[rng.integers(count, size=rows)]
    return (drawn + spread * rng.standard_normal((rows, dimension))).astype(dtype)


def model_near(
    vectors, metric="l2", partitions=8, sub_vectors=4, bits=None, seed=0, index_type="IVF_PQ"
):
    """An untrained model of the data's own position and scale, with many close calls."""
    if "HNSW" in index_type:
        plain = index_type.replace("_HNSW", "")
        trained = model_near(vectors, metric, partitions, sub_vectors, bits, seed, plain)
        return trained.from_model(replace(trained.to_model(), graph=GraphParams()), trained.report)
    rng = np.random.default_rng(seed)
    points = vectors.astype(np.float64)
    if metric == "cosine":
        points /= np.linalg.norm(points, axis=1, keepdims=True)

    def between(count):
        ends = points[rng.integers(len(points), size=(2, count))]
        return ends[0] + rng.uniform(0.1, 0.9, (count, 1)) * (ends[1] - ends[0])

    if index_type != "IVF_PQ":
        centroids, dimension = between(partitions).astype(vectors.dtype), vectors.shape[1]
        bits, codebook = {
            "IVF_RQ": (bits or 5, rng.integers(256, size=(4, dimension // 8), dtype=np.uint8)),
            "IVF_SQ": (
                8,
                np.quantile(points, [[1e-4, 1 - 1e-4]])
                + np.array([0, 1e-12 * np.abs(points).max()]),
            ),
            "IVF_FLAT": (None, np.empty((0, 1))),
        }[index_type]
        model = Model(
            parse_metric(metric), centroids, QUANTIZERS[index_type](dimension, bits), codebook
        )
        return lance_cuvs.IvfTrainingOutput.from_model(model, lance_cuvs.Report("external"))
    bits = bits or 8
    words = between(2**bits) - (0 if metric == "dot" else between(2**bits))
    codebook = words.reshape(2**bits, sub_vectors, -1).swapaxes(0, 1).astype(vectors.dtype)
    return lance_cuvs.IvfPqTrainingOutput.from_arrays(
        between(partitions).astype(vectors.dtype), codebook, metric_type=metric, num_bits=bits
    )


def with_codebook(training, codebook):
    return training.from_model(replace(training.to_model(), codebook=codebook), training.report)


def write(path, vectors, *, nulls=None, column="vector", **options):
    lance.write_dataset(pa.table({column: vector_array(vectors, nulls)}), str(path), **options)
    return str(path)


def matrix(lists):
    lists = lists.combine_chunks() if isinstance(lists, pa.ChunkedArray) else lists
    return lists.flatten().to_numpy().reshape(-1, lists.type.list_size)


def encoded(vectors, training, backend):
    """Partition ids, codes and validity."""
    table = lance_cuvs.encode_vectors(vectors, training=training, backend=backend)
    codes = side_by_side(table.select(["code"]).flatten().columns)
    return table["partition_id"].to_numpy(), codes, table["valid"].to_numpy()


def rows_of(artifact):
    """Row ids, partition ids and codes as Lance reads them, by row id."""
    table = lance.dataset(artifact.artifact_uri).to_table().sort_by("row_id")
    return table["row_id"].to_numpy(), table["__ivf_part_id"].to_numpy(), matrix(table.column(2))


def assert_same_rows(artifact, wanted, backend="cpu"):
    (ids, *found), (wanted_ids, *expected) = rows_of(artifact), rows_of(wanted)
    np.testing.assert_array_equal(ids, wanted_ids)
    differing = (found[0] != expected[0]) | (found[1] != expected[1]).any(axis=1)
    assert differing.mean() <= (0.01 if backend == "prebuilt" else 0)


def finalize(uri, artifact):
    lance.dataset(uri, version=artifact.dataset_version).create_index(
        **artifact.index_options(), name="ours", replace=True
    )
    return lance.dataset(uri)


def digest_of(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {
        str(path): (hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mtime_ns)
        for path in files
    }


class OnGpu:
    """A copy of a NumPy array, strides and all, behind the CUDA array interface."""

    def __init__(self, workspace, base, view=lambda array: array):
        pointer, shown = workspace.to_device(base, base.dtype), view(base)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shown.shape,
            "typestr": shown.dtype.str,
            "strides": shown.strides,
            "data": (pointer + shown.ctypes.data - base.ctypes.data, False),
        }
