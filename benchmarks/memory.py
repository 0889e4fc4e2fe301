"""Peak memory: of encoding to an artifact as rows grow tenfold, and of whole builds."""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import lance

import lance_cuvs
from benchmarks.__main__ import apart
from benchmarks.ours import shown
from benchmarks.run import peak_memory
from benchmarks.workloads import WORKLOADS, Workload


def measured(workload: Workload, backend: str, job: Callable[..., str]) -> str:
    """A tiny training first loads the libraries."""
    options = {"metric_type": workload.metric, **workload.sizes, "backend": backend}
    options["index_type"] = workload.index_type
    training = lance_cuvs.train_ivf(workload.uri, "vector", sample_rate=2, max_iters=1, **options)
    figures: dict[str, float] = {}
    with peak_memory(figures, on_gpu=backend != "cpu"):
        started = time.perf_counter()
        label = job(workload, training, options)
        figures["seconds"] = time.perf_counter() - started
    workload.drop_index()
    return f"{label}: {shown([figures])}"


def encode(
    workload: Workload, training: Any, options: dict[str, Any], fragments: int | None
) -> str:
    ids = list(lance.dataset(workload.uri).fragment_ids())[:fragments]
    with tempfile.TemporaryDirectory(dir=workload.folder) as out:
        artifact = lance_cuvs.build_ivf_pq_artifact(
            workload.uri, "vector", training=training, artifact_uri=out, fragment_ids=ids,
            backend=options["backend"],
        )  # fmt: skip
    return f"{artifact.report.rows_indexed:,} rows to an artifact"


def index(workload: Workload, _: Any, options: dict[str, Any], limit: int | None) -> str:
    dataset = lance.dataset(workload.uri)
    segment = lance_cuvs.build_segment(
        dataset, "vector", memory_limit=limit, host_memory_limit=limit, **options
    )
    dataset.commit_existing_index_segments(**segment.commit_options(dataset))
    limits = f"limits of {limit / 2**30:.3g} GiB" if limit else "default limits"
    return f"{segment.report.rows_indexed:,} rows to an index, {limits} {segment.report.notes}"


JOBS = {
    "encode-fragment": partial(encode, fragments=1),
    "encode": partial(encode, fragments=None),
    "index": partial(index, limit=None),
    "index-limited": partial(index, limit=1 << 30),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="narrow")
    parser.add_argument("--index-type", default="IVF_PQ")
    parser.add_argument("--backend", default="gpu")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--folder", type=Path, required=True, help="where to keep the dataset")
    args = parser.parse_args()
    workload = replace(
        WORKLOADS[args.workload], folder=args.folder.absolute(), index_type=args.index_type
    )
    apart(workload.ensure_written)
    for name in args.jobs:
        print(apart(measured, workload, args.backend, JOBS[name]), flush=True)


if __name__ == "__main__":
    main()
