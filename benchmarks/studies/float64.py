"""Count each `jit` kernel's float64 instructions with Nsight Compute, and price them for an L4."""

import argparse
import csv
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
from cuda.bindings import driver

import lance_cuvs
from benchmarks.studies.resident import Resident
from benchmarks.workloads import WORKLOADS, Workload
from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.base import Learnt
from lance_cuvs.training.groups import start_from

ROWS = 1 << 19
# Hopper converts to and from float64 in the second pipe, among other work: an upper bound.
_PIPES = ["sm__inst_executed_pipe_fp64.sum", "sm__inst_executed_pipe_xu.sum"]
_L4_LANES_PER_NS = 58 * 2 * 2.04
"""Its multiprocessors, the float64 lanes of each, and its clock in GHz."""


def work(workload: Workload) -> None:
    """One encoding and one step of the partitions, between the profiler's start and stop."""
    sample = Resident(workload, ROWS)
    shape, trained = sample.shape, sample.train(4, lambda *_: None)
    learnt = Learnt(trained.centroids, trained.codewords, np.empty((0, 0)), 0)
    centroids, codebook = shape.quantizer.trained(shape, learnt)
    model = Model(shape.metric, centroids, shape.quantizer, codebook).stored_as(shape.dtype)
    training = lance_cuvs.IvfTrainingOutput.from_model(model, lance_cuvs.Report("jit"))
    size = shape.num_partitions
    with sample.trainer() as trainer, trainer.partitions(ROWS, size, 1) as partitions:
        start_from(partitions, trained.centroids, size, np.random.default_rng(0))
        partitions.step()
        driver.cuProfilerStart()
        lance_cuvs.encode_vectors(sample.vectors, training=training, backend="jit")
        partitions._assign = lambda: None  # whose kernels have just been counted
        partitions.step()
        driver.cuProfilerStop()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.float64", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="narrow")
    parser.add_argument("--index-type", choices=["IVF_PQ", "IVF_RQ"], default="IVF_PQ")
    parser.add_argument("--profiled", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.profiled:
        return work(replace(WORKLOADS[args.workload], index_type=args.index_type))
    profiler = ["ncu", "--csv", "--clock-control=none", "--profile-from-start=off"]
    ours = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--profiled"]
    output = subprocess.check_output([*profiler, "--metrics", ",".join(_PIPES), *ours], text=True)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for line in csv.DictReader(each for each in output.splitlines() if each.startswith('"')):
        warps = float(line["Metric Value"].replace(",", ""))
        counts[line["Kernel Name"]][line["Metric Name"]] += 32 * warps / ROWS
    for kernel, lanes in counts.items():
        print(
            f"{kernel}: for each row {lanes[_PIPES[0]]:,.0f} operations and at most "
            f"{lanes[_PIPES[1]]:,.0f} conversions, {lanes.total() / _L4_LANES_PER_NS:.1f} ns"
        )


if __name__ == "__main__":
    main()
