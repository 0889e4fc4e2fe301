"""Encoding's peak memory and time as rows grow tenfold, and a whole build under a tight limit."""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import lance

import lance_cuvs
from benchmarks.__main__ import own_process
from benchmarks.run import peak_memory
from benchmarks.workloads import WORKLOADS, Workload


def build(workload: Workload, backend: str, fragments: int | None, limit: int | None) -> str:
    """With a limit, training is measured too. A tiny build first loads the libraries."""
    options = {"backend": backend, "memory_limit": limit, "host_memory_limit": limit}
    ids = [each.fragment_id for each in lance.dataset(workload.uri).get_fragments()][:fragments]

    def train(**sizes: int) -> lance_cuvs.IvfPqTrainingOutput:
        return lance_cuvs.train_ivf_pq(
            workload.uri,
            "vector",
            metric_type=workload.metric,
            **workload.sizes,
            **sizes,
            **options,
        )

    training, figures = train(sample_rate=2, max_iters=1), {}
    with (
        tempfile.TemporaryDirectory(dir=workload.folder) as out,
        peak_memory(figures, on_gpu=backend != "cpu"),
    ):
        started = time.perf_counter()
        artifact = lance_cuvs.build_ivf_pq_artifact(
            workload.uri, "vector", training=train() if limit else training, artifact_uri=out,
            fragment_ids=ids, **options,
        )  # fmt: skip
        figures["seconds"] = time.perf_counter() - started
    shown = " ".join(f"{key}={value:.3g}" for key, value in figures.items())
    limited = f", limits {limit / 2**30:.3g} GiB" if limit else ""
    return f"{artifact.report.rows_indexed:,} rows{limited}: {shown}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="narrow")
    parser.add_argument("--backend", default="gpu")
    parser.add_argument("--folder", type=Path, required=True, help="where to keep the dataset")
    args = parser.parse_args()
    workload = replace(WORKLOADS[args.workload], folder=args.folder.absolute())
    with own_process() as process:
        process.submit(workload.ensure_written).result()
    for fragments, limit in ((1, None), (None, None), (None, workload.size // 4)):
        with own_process() as process:
            print(
                process.submit(build, workload, args.backend, fragments, limit).result(), flush=True
            )


if __name__ == "__main__":
    main()
