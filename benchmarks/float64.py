"""Count each `jit` kernel's float64 instructions with Nsight Compute, and price them for an L4."""

import argparse
import csv
import subprocess
import sys
from collections import Counter, defaultdict

import numpy as np
from cuda.bindings import driver

import lance_cuvs
from benchmarks.workloads import WORKLOADS, Workload, draw
from lance_cuvs.arguments import parse_metric
from lance_cuvs.backends.contract import TrainingOptions
from lance_cuvs.backends.training import train_model
from lance_cuvs.cuda.arrays import borrow
from lance_cuvs.cuda.workspace import open_workspace
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.quantizers import QUANTIZERS
from lance_cuvs.quantizers.base import Learnt
from lance_cuvs_jit.clusters import DevicePartitions
from lance_cuvs_jit.launcher import kernels_for

ROWS = 1 << 19
# Hopper converts to and from float64 in the second pipe, among other work: an upper bound.
_PIPES = ["sm__inst_executed_pipe_fp64.sum", "sm__inst_executed_pipe_xu.sum"]
_L4_LANES_PER_NS = 58 * 2 * 2.04
"""Its multiprocessors, the float64 lanes of each, and its clock in GHz."""


def work(workload: Workload, index_type: str) -> None:
    """One encoding and one step of the partitions, between the profiler's start and stop."""
    vectors, kind = draw(ROWS, workload.dimension, seed=1), QUANTIZERS[index_type]
    sample, device = borrow("sample", vectors.__cuda_array_interface__)
    quantizer = kind.create(workload.dimension, {**kind.defaults, **workload.sizes})
    metric = parse_metric(workload.metric)
    shape = ModelShape(metric, workload.num_partitions, quantizer, sample.dtype)
    with open_workspace(device) as workspace:
        partitions = DevicePartitions(kernels_for(device, quantizer), workspace, sample, shape)
        options = TrainingOptions(1 << 16, 4, 0, lambda *_: None, lambda: None)
        trained = train_model(partitions, shape, options)
        learnt = Learnt(trained.centroids, trained.codewords, np.empty((0, 0)), 0)
        centroids, codebook = quantizer.trained(shape, learnt)
        model = Model(metric, centroids, quantizer, codebook).stored_as(shape.dtype)
        training = lance_cuvs.IvfTrainingOutput.from_model(model, lance_cuvs.Report("jit"))
        driver.cuProfilerStart()
        lance_cuvs.encode_vectors(vectors, training=training, backend="jit")
        partitions._assign = lambda: None  # whose kernels have just been counted
        partitions.step()
        driver.cuProfilerStop()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.float64", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="narrow")
    parser.add_argument("--index-type", choices=["IVF_PQ", "IVF_RQ"], default="IVF_PQ")
    parser.add_argument("--profiled", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.profiled:
        return work(WORKLOADS[args.workload], args.index_type)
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
