"""Models and shards of random values: an artifact stores whatever it is given."""

from pathlib import Path

import numpy as np

from lance_cuvs.artifact import ArtifactWriter, Origin
from lance_cuvs.model.trained import IvfPqTrainingOutput
from lance_cuvs.runtime.report import Report

PARTITIONS, DIMENSION, SUB_VECTORS, SHARD_ROWS, SHARDS = 5, 8, 4, 100, 3
ORIGIN = Origin("/nowhere/source.lance", 3, "identity", "vector", None)


def training(seed=0, metric="l2", num_bits=8, partitions=PARTITIONS, dtype="float32"):
    random = np.random.default_rng(seed)
    return IvfPqTrainingOutput.from_arrays(
        random.normal(size=(partitions, DIMENSION)).astype(dtype),
        random.normal(size=(SUB_VECTORS, 2**num_bits, DIMENSION // SUB_VECTORS)).astype(dtype),
        metric_type=metric,
        num_bits=num_bits,
    )


def shard(index, code_bytes=SUB_VECTORS, rows=SHARD_ROWS, partitions=PARTITIONS):
    random = np.random.default_rng(index)
    return (
        np.arange(index * rows, (index + 1) * rows, dtype=np.uint64),
        random.integers(0, partitions, rows, np.uint32),
        random.integers(0, 256, (rows, code_bytes), np.uint8),
    )


def opened(uri, **changes):
    settings = {
        "origin": ORIGIN,
        "training": training(),
        "overwrite": False,
        "storage_options": None,
        "origin_at": None,
        "shard_rows": SHARD_ROWS,
    }
    return ArtifactWriter(uri, **settings | changes)


def write(writer, index, columns=None):
    columns = columns or shard(index)
    counts = {"source_rows": len(columns[0]) + 1, "left_out": {"null": 1}, "rechecked": 2}
    return writer.write(index, *columns, **counts)[0]


def finish(build, code_bytes=SUB_VECTORS):
    for index in range(SHARDS):
        if index not in build.receipts:
            build.record(write(build.writer, index, shard(index, code_bytes)))
    return build.commit(SHARDS, Report("cpu", rows_indexed=SHARDS * SHARD_ROWS))


def built(uri, code_bytes=SUB_VECTORS, **changes):
    with opened(uri, **changes) as build:
        return build.finished or finish(build, code_bytes)


def abandoned(uri, indices=(0, 2), **changes):
    with opened(uri, **changes) as build:
        receipts = {index: write(build.writer, index) for index in indices}
        for receipt in receipts.values():
            build.record(receipt)
    return receipts


def expected(code_bytes=SUB_VECTORS):
    """Row ids, partition ids and codes of a whole artifact, by row id."""
    parts = [shard(index, code_bytes) for index in range(SHARDS)]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def assert_complete(dataset):
    table = dataset.to_table().sort_by("row_id")
    row_ids, partition_ids, codes = expected()
    assert table["row_id"].to_pylist() == row_ids.tolist()
    assert table["__ivf_part_id"].to_pylist() == partition_ids.tolist()
    assert table["__pq_code"].to_pylist() == codes.tolist()


def contents(root):
    files = (path for path in Path(root).rglob("*") if path.is_file())
    return {str(path.relative_to(root)): path.read_bytes() for path in files}
