"""The driver's time and memory for very many shards: `python -m benchmarks.studies.many_shards`.

Shards are tiny, so that what is left is the cost of having one. Each build runs in a new process.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
from tests.cluster.local_ray import local_ray

import lance_cuvs

SHARD_ROWS, DIMENSION, PARTITIONS = 16, 16, 256


def measure(folder: Path, executor: str, shards: int) -> str:
    training = lance_cuvs.IvfPqTrainingOutput.load(folder / "model.arrow")
    build = lance_cuvs.build_ivf_pq_artifact  # imported before the clock starts
    with local_ray() if executor == "ray" else nullcontext():
        os.environ["LANCE_CUVS_SHARD_ROWS"] = str(SHARD_ROWS)  # `local_ray` sets its own
        before, started, cpu_started = _peak_mib(), time.perf_counter(), time.process_time()
        artifact = build(
            folder / "source",
            "vector",
            artifact_uri=folder / executor,
            training=training,
            backend="cpu",
            executor=executor,
        )
        seconds, cpu = time.perf_counter() - started, time.process_time() - cpu_started
        peak = _peak_mib()
    written = lance.dataset(artifact.artifact_uri)
    if (len(written.get_fragments()), written.count_rows()) != (shards, shards * SHARD_ROWS):
        raise RuntimeError(f"The {executor} build did not write {shards:,} full shards.")
    commit = seconds - artifact.report.seconds["total"]
    return (
        f"| {executor} | {seconds:.1f} | {commit:.1f} | {cpu:.1f} | {1000 * cpu / shards:.2f} "
        f"| {before:.0f} | {peak:.0f} |"
    )


def _peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def write_inputs(folder: Path, shards: int) -> None:
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((shards * SHARD_ROWS, DIMENSION), np.float32)
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), DIMENSION)
    table = pa.table({"vector": column})
    lance.write_dataset(table, folder / "source", max_rows_per_file=1024 * SHARD_ROWS)
    centroids = rng.standard_normal((PARTITIONS, DIMENSION), np.float32)
    codebook = rng.standard_normal((2, 256, DIMENSION // 2), np.float32)
    lance_cuvs.IvfPqTrainingOutput.from_arrays(
        centroids, codebook, metric_type="L2", num_bits=8
    ).save(folder / "model.arrow")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=10_000)
    parser.add_argument("--executor", choices=["local", "ray"], help="by default, both")
    arguments = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
    ):
        fresh.submit(write_inputs, Path(scratch), arguments.shards).result()
        print("| Executor | Wall s | Commit s | CPU s | CPU ms a shard | MiB before | Peak MiB |")
        print("|---|---|---|---|---|---|---|")
        for executor in [arguments.executor] if arguments.executor else ["local", "ray"]:
            row = fresh.submit(measure, Path(scratch), executor, arguments.shards).result()
            print(row, flush=True)


if __name__ == "__main__":
    main()
