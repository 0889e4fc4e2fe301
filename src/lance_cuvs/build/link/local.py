"""Linking a segment on this host, whose devices share the partitions."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.selector import Choice, choose
from lance_cuvs.build.costs import linking_seconds
from lance_cuvs.build.encode.shards import DEVICE_FAULTS
from lance_cuvs.build.link.linker import MOST_LANES, Linker
from lance_cuvs.build.link.partitions import LinkingJob
from lance_cuvs.build.resources import Resources
from lance_cuvs.graph.levels import Graph
from lance_cuvs.model import ModelShape
from lance_cuvs.runtime.report import DeviceReport, Report

OnRows = Callable[[int], object]
Graphs = Generator[Graph, None, None]

_REPORT_SECONDS = 0.2


class Linking(Protocol):
    """The planned linking of one segment, on this host or on a cluster."""

    def graphs(self, job: LinkingJob, on_rows: OnRows) -> Graphs:
        """Yield the partitions' graphs in order. `on_rows` gets about how many rows are linked."""

    def report(self) -> Report:
        """Say where the graphs were built."""


@dataclass
class LocalLinking:
    """The linking of a segment on this host. Each device takes the next partition when free."""

    choice: Choice
    linkers: list[Linker]
    _failures: dict[int, str] = field(default_factory=dict)
    _rows: dict[int, int] = field(default_factory=dict)

    @classmethod
    def start(
        cls, resources: Resources, shape: ModelShape, sizes: NDArray[np.int64]
    ) -> LocalLinking:
        """Plan the linking of partitions of these sizes, or raise if it cannot run."""
        choice = choose(resources.request, shape, linking_seconds(shape, sizes))
        count = 1 if resources.shard_strategy == "single" else max(int(np.count_nonzero(sizes)), 1)
        if resources.shard_strategy == "auto":  # a GPU links a million rows while another starts
            count = min(count, max(int(sizes.sum()) >> 20, 1))
        choice = replace(choice, devices=choice.devices[:count])
        largest, slots = int(sizes.max()), range(len(choice.devices))
        return cls(
            choice, [Linker.plan(choice, at, resources.limits, shape, largest) for at in slots]
        )

    def report(self) -> Report:
        devices = [
            DeviceReport(each.id, each.name, self._rows.get(at, 0), failure=self._failures.get(at))
            for at, each in enumerate(self.choice.devices)
        ]
        notes = sorted({note for each in self.linkers for note in each.notes})
        return replace(self.choice.report(devices), notes=notes)

    def graphs(self, job: LinkingJob, on_rows: OnRows) -> Graphs:
        """Yield the partitions' graphs in order. The calling thread reports, and takes Ctrl-C."""
        free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for lane in range(MOST_LANES):
            for slot in (at for at, each in enumerate(self.linkers) if lane < each.lanes):
                free.put(slot)
        workers, shares = free.qsize(), np.zeros(len(job.sizes))
        is_stopping, lock = threading.Event(), threading.Lock()

        def link(partition: int) -> Graph:
            def on_share(share: float) -> None:
                if is_stopping.is_set():
                    raise CancelledError
                shares[partition] = max(share, shares[partition])

            while True:
                slot = free.get()
                if slot in self._failures and len(self._failures) < len(self.linkers):
                    continue  # another device has a lane, or will give one back
                try:
                    graph = self.linkers[slot].graph(job, partition, on_share)
                except BaseException as error:
                    if isinstance(error, DEVICE_FAULTS):
                        self._failures[slot] = str(error)
                        if len(self._failures) < len(self.linkers):
                            continue
                    free.put(slot)
                    raise
                with lock:
                    self._rows[slot] = self._rows.get(slot, 0) + graph.rows
                shares[partition] = 1
                free.put(slot)
                return graph

        waiting, ahead = iter(range(len(job.sizes))), deque[Future[Graph]]()
        with ThreadPoolExecutor(workers, "lance-cuvs-link") as pool:
            try:
                ahead.extend(pool.submit(link, each) for each in islice(waiting, workers))
                while ahead:
                    while not wait([ahead[0]], _REPORT_SECONDS).done:
                        on_rows(int(shares @ job.sizes))
                    ahead.extend(pool.submit(link, each) for each in islice(waiting, 1))
                    yield ahead.popleft().result()
            finally:
                is_stopping.set()
                pool.shutdown(cancel_futures=True)
