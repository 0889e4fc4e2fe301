"""Builds with many partitions, each in a new process: time, memory, recall and query time."""

import argparse
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import lance
import numpy as np

import lance_cuvs
from benchmarks.__main__ import apart
from benchmarks.ours import shown
from benchmarks.run import peak_memory
from benchmarks.workloads import NPROBES, QUERIES, WORKLOADS, Workload, query_ms

_TIMED_QUERIES = 30


def build(workload: Workload, args: argparse.Namespace, seed: int) -> str:
    if args.flat:
        import lance_cuvs_jit.backend

        lance_cuvs_jit.backend.GROUP_SIZE = 1 << 30
    options = {"metric_type": workload.metric, "backend": args.backend}
    # A tiny training first loads the libraries.
    lance_cuvs.train_ivf(workload.uri, "vector", num_partitions=2, sample_rate=2, **options)
    options |= {"memory_limit": args.memory_limit, "seed": seed, **workload.sizes}
    dataset, figures = lance.dataset(workload.uri), dict[str, float]()
    with peak_memory(figures, on_gpu=args.backend != "cpu"):
        started = time.perf_counter()
        segment = lance_cuvs.build_segment(dataset, "vector", **options)
        dataset.commit_existing_index_segments(**segment.commit_options(dataset))
        figures["seconds"] = time.perf_counter() - started
    trained = segment.training.report
    figures |= {stage: segment.report.seconds[stage] for stage in ("train", "encode", "write")}
    figures |= {stage: trained.seconds[stage] for stage in ("sample", "train_ivf", "train_pq")}
    return f"{shown([figures])} {trained.iterations} {trained.notes + segment.report.notes}"


def search(workload: Workload, args: argparse.Namespace, nprobes: int) -> str:
    settings = {"nprobes": nprobes}
    settings |= {"refine_factor": args.refine_factor} if args.refine_factor else {}
    recall, dataset = workload.recall(args.queries, **settings), lance.dataset(workload.uri)
    queries = workload.queries()[: min(args.queries, _TIMED_QUERIES)]
    # The first round loads the partitions that these queries probe.
    times = [[query_ms(dataset, each, **settings) for each in queries] for _ in range(2)]
    return f"nprobes={nprobes} recall={recall:.4f} warm_ms={np.median(times[1]):.3g}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.partitions", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="where to keep the dataset")
    add("--workload", choices=WORKLOADS, default="narrow")
    add("--partitions", type=int, nargs="+", help="by default the workload's")
    add("--backend", default="jit")
    add("--flat", action="store_true", help="train jit's partitions in one level")
    add("--memory-limit")
    add("--seeds", type=int, nargs="+", default=[0])
    add("--nprobes", type=int, nargs="*", default=[NPROBES])
    add("--refine-factor", type=int)
    add("--queries", type=int, default=QUERIES)
    args = parser.parse_args()
    workload = replace(WORKLOADS[args.workload], folder=args.folder.absolute())
    workload.ensure_written()
    for count, seed in product(args.partitions or [workload.num_partitions], args.seeds):
        sized = replace(workload, num_partitions=count)
        print(sized.name, count, apart(build, sized, args, seed), flush=True)
        for nprobes in args.nprobes:
            print(" ", search(sized, args, nprobes), flush=True)
        sized.drop_index()


if __name__ == "__main__":
    main()
