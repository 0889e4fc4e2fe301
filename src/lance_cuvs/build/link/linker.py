"""Building one partition's graph on one device, within the memory limits."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lance_cuvs.backends.contract import Backend, Memory
from lance_cuvs.backends.cpu.backend import CpuBackend
from lance_cuvs.backends.cuda.graph_sizes import least_device_bytes
from lance_cuvs.backends.memory import Limits
from lance_cuvs.backends.selector import Choice
from lance_cuvs.build.link.partitions import DECODING_BYTES, LinkingJob, Partition
from lance_cuvs.graph.construction import Construction
from lance_cuvs.graph.levels import MAX_ROWS, Graph
from lance_cuvs.graph.steps import early_share
from lance_cuvs.model import ModelShape
from lance_cuvs.runtime.device import CPU, Device
from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.threads import single_threaded_blas, stage_threads

MOST_LANES = 2
"""The partitions under way on one device: one keeps it busy, while the host reads or connects."""
_on_the_cpu = threading.Lock()
_BLUR_NOTE = (
    "Many rows are over a hundred times nearer to their neighbours than to the middle of their "
    "partition. Matrix products would blur those, so the CPU built that graph from differences."
)
_SPILL_NOTE = (
    "A partition's graph did not fit memory_limit, so the GPU worked on the host's memory, which "
    "is far slower; raise memory_limit, or num_partitions."
)


@dataclass(frozen=True)
class Linker:
    """One device's means to build graphs."""

    backend: Backend
    device: Device
    lanes: int
    device_bytes: int
    """The GPU's memory for one lane."""
    threads: int
    limits: Limits
    notes: set[str]

    @classmethod
    def plan(
        cls, choice: Choice, slot: int, limits: Limits, shape: ModelShape, rows: int
    ) -> Linker:
        """Plan for partitions of up to `rows` rows, on one of the devices that share this host."""
        assert shape.graph is not None
        if rows > MAX_ROWS:
            raise InvalidArgumentError(
                f"A partition has {rows:,} rows, and a graph takes at most {MAX_ROWS:,}; raise "
                "num_partitions."
            )
        backend, device, sharing = choice.backend, choice.devices[slot], len(choice.devices)
        backend.prepare(shape, device)
        steps = backend.linking_memory(shape, rows)
        # The codes are gone before the lists come: this graph's, and two copies of the one before.
        lists = 8 * shape.graph.built_m
        building = lists + max(lists // early_share(shape.metric), 48)
        beside = rows * (max(shape.encoded_bytes, building) + 2 * lists)
        lane = Memory(steps.host + beside + DECODING_BYTES, steps.device)
        usual = limits.budget(device, sharing=sharing)
        lanes = MOST_LANES if usual.covers(Memory(2 * lane.host, 2 * lane.device)) else 1
        # One partition is the least that can be done, so only a limit that was set binds it.
        budget = (
            usual if usual.covers(lane) else limits.budget(device, sharing=sharing, may_grow=True)
        )
        least = Memory(lane.host, lane.device and least_device_bytes(rows))
        if spills := lane.device > budget.allowed.device:
            least = replace(least, host=lane.host + lane.device - least.device)
        budget.require(
            f"The graph of a partition of {rows:,} rows", least, remedy="use more partitions"
        )
        threads = 1 + max(budget.unreserved // lanes - least.host, 0) // DECODING_BYTES
        device_bytes = budget.allowed.device // lanes
        threads, notes = min(threads, stage_threads()), {_SPILL_NOTE} if spills else set()
        return cls(backend, device, lanes, device_bytes, threads, limits, notes)

    def graph(self, job: LinkingJob, partition: int, on_share: Callable[[float], object]) -> Graph:
        model, rows = job.model, int(job.sizes[partition])
        if not rows:
            return Graph(0, [])
        rng = np.random.default_rng([job.seed, partition])
        with single_threaded_blas():
            read = Partition.read(job, partition, rng)
            if not read.placing.frame.by_differences:
                return self._graph(read, rng, on_share)
            self.notes.add(_BLUR_NOTE)
            with _on_the_cpu:  # one at a time, as no lane planned for its memory
                on_cpu = Linker.plan(Choice(CpuBackend(), [CPU]), 0, self.limits, model.shape, rows)
                return on_cpu._graph(read, rng, on_share)

    def _graph(
        self, partition: Partition, rng: np.random.Generator, on_share: Callable[[float], object]
    ) -> Graph:
        model, rows = partition.model, partition.rows
        assert model.graph is not None
        with self.backend.graph_steps(rows, self.device, self.device_bytes) as steps:
            with partition.stored(self.threads) as stored:
                points = steps.points(stored, rows, partition.placing.frame)
            construction = Construction(steps, model.graph, model.metric, rng, on_share)
            return construction.graph(points, rows)
