"""Time each `jit` kernel on a resident training sample, and peers that are installed."""

import argparse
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
from benchmarks.studies.resident import Resident
from benchmarks.workloads import WORKLOADS, Workload
from lance_cuvs.backends.cuda.driver import checked
from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs_jit.launcher import Kernels

_TIMED_ITERATIONS = 10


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


def profile(workload: Workload, rounds: int) -> None:
    count, dimension = min(256 * workload.num_partitions, workload.rows), workload.dimension
    sample = Resident(workload, count)
    times: dict[str, list[float]] = defaultdict(list)
    by_stage: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def collect(stage: str, done: int, total: int) -> None:
        for name, launches in times.items():
            by_stage[stage][name].append(launches[-1])
        times.clear()

    sample.train(1, collect)  # loads the kernels
    totals = []
    for _ in range(rounds):
        started = time.perf_counter()
        trained = sample.train(50, collect)
        totals.append(time.perf_counter() - started)
    seconds = statistics.median(totals)
    # In one level, so that every launch is of all the rows.
    with timing_launches(times), mock.patch("lance_cuvs_jit.backend.GROUP_SIZE", 1 << 30):
        sample.train(_TIMED_ITERATIONS, collect)
    print(f"{workload.name}: training takes {seconds:.3f} s, {trained.iterations}")
    if find_spec("cuvs"):
        print(f"  cuVS, 20 iterations: {_cuvs_seconds(sample.vectors, workload, rounds):.3f} s")
    for stage, kernels in by_stage.items():
        shown = (f"{name} {statistics.median(each):.2f}" for name, each in kernels.items())
        print(f"  {stage}, ms: {', '.join(shown)}")
    operations = 2 * count * dimension * workload.num_partitions
    rivals = {"nearest": statistics.median(by_stage["train_ivf"]["nearest"])}
    if find_spec("flash_kmeans"):
        rivals["Flash-KMeans"] = _flash_kmeans_ms(sample.vectors, workload.num_partitions)
    for name, ms in rivals.items():
        print(f"  {name}: {ms:.2f} ms, {operations / ms / 1e9:.0f} TFLOP/s", flush=True)


def _cuvs_seconds(vectors: Any, workload: Workload, rounds: int) -> float:
    from cuvs.neighbors import ivf_pq

    rows, parameters = peers.as_cuvs_needs(vectors.copy(), workload), peers.cuvs_settings(workload)
    return statistics.median(
        timeit.repeat(lambda: ivf_pq.build(parameters, rows), number=1, repeat=rounds)
    )


def _flash_kmeans_ms(vectors: Any, num_partitions: int) -> float:
    import torch
    from flash_kmeans.assign_euclid_triton import euclid_assign_triton
    from triton.testing import do_bench

    rows = torch.as_tensor(vectors, device="cuda").half()[None]
    centroids, squares = rows[:, :num_partitions].clone(), rows.float().square().sum(-1)
    return do_bench(lambda: euclid_assign_triton(rows, centroids, squares), return_mode="median")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.kernels", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["narrow", "wide"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(lance_cuvs.devices()[0].name)
    for name in args.workloads:
        profile(WORKLOADS[name], args.rounds)


if __name__ == "__main__":
    main()
