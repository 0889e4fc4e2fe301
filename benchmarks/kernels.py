"""Time each `jit` kernel on a resident training sample, and peers that are installed."""

import statistics
import time
import timeit
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest import mock

from cuda.bindings import driver

import lance_cuvs
from benchmarks import peers
from benchmarks.workloads import WORKLOADS, Workload, draw
from lance_cuvs.arguments import parse_metric
from lance_cuvs.backends.contract import TrainingOptions
from lance_cuvs.backends.training import train_model
from lance_cuvs.cuda.arrays import borrow
from lance_cuvs.cuda.driver import checked
from lance_cuvs.cuda.workspace import Workspace, open_workspace
from lance_cuvs.model import ModelShape
from lance_cuvs.quantizers.pq import ProductQuantizer
from lance_cuvs_jit.clusters import DevicePartitions
from lance_cuvs_jit.launcher import Kernels, kernels_for


@contextmanager
def timing_launches(times: dict[str, list[float]]) -> Iterator[None]:
    launch = Kernels.launch

    def timed(kernels: Kernels, workspace: Workspace, name: str, *args: int, **more: Any) -> None:
        start, end = (checked(driver.cuEventCreate(0), "timing") for _ in range(2))
        driver.cuEventRecord(start, workspace.stream)
        launch(kernels, workspace, name, *args, **more)
        driver.cuEventRecord(end, workspace.stream)
        workspace.wait()
        times[name].append(checked(driver.cuEventElapsedTime(start, end), "timing"))

    with mock.patch.object(Kernels, "launch", timed):
        yield


def profile(workload: Workload) -> None:
    count, dimension = 256 * workload.num_partitions, workload.dimension
    vectors = draw(count, dimension, seed=1)
    sample, device = borrow("sample", vectors.__cuda_array_interface__)
    quantizer = ProductQuantizer(dimension, 8, workload.num_sub_vectors)
    shape = ModelShape(
        parse_metric(workload.metric), workload.num_partitions, quantizer, sample.dtype
    )
    times: dict[str, list[float]] = defaultdict(list)
    by_stage: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def collect(stage: str, done: int, total: int) -> None:
        for name, launches in times.items():
            by_stage[stage][name].append(launches[-1])
        times.clear()

    def train() -> float:
        started = time.perf_counter()
        with open_workspace(device) as workspace:
            clusters = DevicePartitions(kernels_for(device, quantizer), workspace, sample, shape)
            trained = train_model(
                clusters, shape, TrainingOptions(1 << 16, 50, 0, collect, lambda: None)
            )
        by_stage["iterations"] = trained.iterations
        return time.perf_counter() - started

    seconds = statistics.median(train() for _ in range(3))
    with timing_launches(times):
        train()
    print(f"{workload.name}: training takes {seconds:.3f} s, {by_stage.pop('iterations')}")
    if find_spec("cuvs"):
        print(f"  cuVS, 20 iterations: {_cuvs_seconds(vectors, workload):.3f} s")
    for stage, kernels in by_stage.items():
        shown = (f"{name} {statistics.median(each):.2f}" for name, each in kernels.items())
        print(f"  {stage}, ms: {', '.join(shown)}")
    operations = 2 * count * dimension * workload.num_partitions
    rivals = {"nearest": statistics.median(by_stage["train_ivf"]["nearest"])}
    if find_spec("flash_kmeans"):
        rivals["Flash-KMeans"] = _flash_kmeans_ms(vectors, workload.num_partitions)
    for name, ms in rivals.items():
        print(f"  {name}: {ms:.2f} ms, {operations / ms / 1e9:.0f} TFLOP/s", flush=True)


def _cuvs_seconds(vectors: Any, workload: Workload) -> float:
    from cuvs.neighbors import ivf_pq

    rows, parameters = peers.as_cuvs_needs(vectors.copy(), workload), peers.cuvs_settings(workload)
    return statistics.median(
        timeit.repeat(lambda: ivf_pq.build(parameters, rows), number=1, repeat=3)
    )


def _flash_kmeans_ms(vectors: Any, num_partitions: int) -> float:
    import torch
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton
    from triton.testing import do_bench

    rows = torch.as_tensor(vectors, device="cuda").half()[None]
    centroids, squares = rows[:, :num_partitions].clone(), rows.float().square().sum(-1)
    return do_bench(lambda: euclid_assign_triton(rows, centroids, squares), return_mode="median")


if __name__ == "__main__":
    print(lance_cuvs.devices()[0].name)
    for name in ("narrow", "wide"):
        profile(WORKLOADS[name])
