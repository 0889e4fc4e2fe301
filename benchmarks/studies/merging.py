"""The driver's time to merge stored shards into a segment: `python -m benchmarks.studies.merging`.

A billion rows are shrunk, with their shards and windows, so that the reads stay as many. Two
scales then tell the cost of a read from that of a byte.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs
from lance_cuvs.artifact import ShardWriter
from lance_cuvs.artifact.root import Root
from lance_cuvs.artifact.shard_file import StoredShard
from lance_cuvs.backends.memory import DEFAULTS, Budget
from lance_cuvs.build.encode.plan import MAX_SHARD_ROWS
from lance_cuvs.build.writing_plan import plan_writing
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.segment.writer import Contents, write_files

PARTITIONS, SUB_VECTORS = 32_768, 16


def measure(folder: Path, rows: int, shrinkage: int) -> None:
    rng, root = np.random.default_rng(0), Root(folder / "shards", None)
    partitions, shard_rows = PARTITIONS // shrinkage, MAX_SHARD_ROWS // shrinkage
    model = lance_cuvs.IvfPqTrainingOutput.from_arrays(
        rng.random((partitions, 128)), rng.random((SUB_VECTORS, 256, 8)), metric_type="l2",
        num_bits=8,
    ).to_model()  # fmt: skip
    columns = (
        np.arange(shard_rows, dtype=np.uint64),
        rng.integers(partitions, size=shard_rows, dtype=np.uint32),
        rng.integers(256, size=(shard_rows, SUB_VECTORS), dtype=np.uint8),
    )
    writer, runs = ShardWriter(root, "0" * 16, model.shape), []
    for index in range(rows // MAX_SHARD_ROWS):
        receipt, _ = writer.write(index, *columns, source_rows=shard_rows, left_out={}, rechecked=0)
        runs.append(StoredShard(root, receipt, model.shape))
    sizes = np.bincount(columns[1], minlength=partitions) * len(runs)
    plan = plan_writing(model.shape, sizes, Budget(DEFAULTS))
    plan = replace(plan, window_rows=plan.window_rows // shrinkage)
    plan = replace(plan, page_rows=min(plan.page_rows, plan.window_rows // 16))
    snapshot = Snapshot.open(lance.write_dataset(pa.table({"id": [0]}), folder / "table"), None)

    started = time.perf_counter()
    write_files(snapshot, Contents(model, runs, sizes, True), plan, lambda _: None)
    seconds, reads = time.perf_counter() - started, len(runs) * sizes.sum() // plan.window_rows
    counts = f"{sizes.sum():,} rows, {len(runs):,} shards, {reads:,} reads"
    print(f"1/{shrinkage}: {counts}: {seconds:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.merging", description=__doc__)
    parser.add_argument("--rows", type=int, default=10**9)
    parser.add_argument("--shrinkages", type=int, nargs="+", default=[64, 8])
    args = parser.parse_args()
    for shrinkage in args.shrinkages:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), args.rows, shrinkage)


if __name__ == "__main__":
    main()
