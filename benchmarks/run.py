"""One timed run of a contender, inside that contender's own process."""

import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import lance

import lance_cuvs
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Outcome:
    stages: dict[str, float] = field(default_factory=dict)
    finalizing: Callable[[], dict[str, Any]] | None = None
    """Gives the arguments of `create_index`, for a contender that stops at an artifact."""
    indexed: bool = False


@dataclass(frozen=True)
class Contender:
    work: Callable[[Workload, str], Outcome]
    on_gpu: bool = True
    slow: bool = False
    """Gets `--slow-rounds` runs in all, with none for warming up or for memory."""
    cold: bool = False
    imports: tuple[str, ...] = ()


def timed_run(
    contender: Contender,
    workload: Workload,
    *,
    finalize: bool = False,
    memory: bool = False,
    refine_factor: int | None = None,
    latencies: bool = True,
) -> dict[str, float]:
    figures: dict[str, float] = {}
    out = tempfile.mkdtemp(dir=workload.folder)
    for module in contender.imports:
        import_module(module)
    if contender.on_gpu and contender.slow:  # with no run to warm up, it would pay for the start
        _free_gpu_bytes(lance_cuvs.devices()[0])
    if contender.cold:
        workload.evict()
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, out)
        stack.callback(workload.drop_index)
        with ExitStack() as watching:
            if memory:
                watching.enter_context(peak_memory(figures, contender.on_gpu))
            started = time.perf_counter()
            outcome = contender.work(workload, out)
            figures |= {"seconds": time.perf_counter() - started, **outcome.stages}
        if finalize and outcome.finalizing:
            started = time.perf_counter()
            lance.dataset(workload.uri).create_index(**outcome.finalizing(), replace=True)
            figures["finalize"] = time.perf_counter() - started
        if finalize and (outcome.finalizing or outcome.indexed):
            figures["recall"] = workload.recall()
            figures["row_bytes"] = workload.index_bytes()
            if latencies:
                figures["first_ms"] = workload.first_query_ms()
                figures["warm_ms"] = workload.warm_query_ms()
            if refine_factor:
                figures["refined_recall"] = workload.recall(refine_factor=refine_factor)
                figures["refined_ms"] = workload.warm_query_ms(refine_factor=refine_factor)
    return figures


def _free_gpu_bytes(device: lance_cuvs.Device) -> int:
    from lance_cuvs.backends.cuda.workspace import free_memory

    return free_memory(device)


def host_bytes() -> int:
    """Resident memory, mapped files aside."""
    status = Path("/proc/self/status").read_text()
    return sum(int(each) << 10 for each in re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))


@contextmanager
def peak_memory(figures: dict[str, float], on_gpu: bool) -> Iterator[None]:
    """Poll for `host_gib`, the whole process, and `gpu_gib`, the growth of the GPU's use."""
    done, hosts, frees = threading.Event(), [], []

    def look() -> None:
        hosts.append(host_bytes())
        if on_gpu:
            frees.append(_free_gpu_bytes(device))

    def poll() -> None:
        while not done.wait(0.003):
            look()

    device = lance_cuvs.devices()[0] if on_gpu else None
    look()
    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    figures["host_gib"], figures["host_growth_gib"] = (
        max(hosts) / 2**30,
        (max(hosts) - hosts[0]) / 2**30,
    )
    if on_gpu:
        figures["gpu_gib"] = (frees[0] - min(frees)) / 2**30
