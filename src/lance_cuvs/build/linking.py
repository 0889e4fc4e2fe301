"""Building the graphs of a segment whose codes are written. Devices share the partitions."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Backend, Memory
from lance_cuvs.backends.cuda.graph_sizes import least_device_bytes
from lance_cuvs.backends.memory import Limits
from lance_cuvs.backends.selector import Choice, choose
from lance_cuvs.build.costs import linking_seconds
from lance_cuvs.build.encode.shards import DEVICE_FAULTS
from lance_cuvs.build.resources import Resources
from lance_cuvs.graph.construction import Construction
from lance_cuvs.graph.levels import MAX_ROWS, Graph
from lance_cuvs.graph.placing import EXAMPLES, Placing
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers.base import Codes
from lance_cuvs.numerics.arrays import slices
from lance_cuvs.runtime.device import Device
from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.lanes import Lanes
from lance_cuvs.runtime.report import DeviceReport, Report
from lance_cuvs.runtime.threads import each_block, single_threaded_blas, stage_threads
from lance_cuvs.segment.merge import PartitionSlices
from lance_cuvs.segment.reader import CodeReader

OnRows = Callable[[int], object]
Graphs = Generator[Graph, None, None]

_BLOCK_BYTES, _DECODED_VALUES = 8 << 20, 1 << 18
_DECODING_BYTES = 48 * _DECODED_VALUES
"""What one thread takes to decode rows, with the blocks that wait for the device."""
_MOST_LANES = 2
"""The partitions under way on one device: one keeps it busy, while the host reads or connects."""
_REPORT_SECONDS = 0.2
SPILL_NOTE = (
    "A partition's graph did not fit memory_limit, so the GPU worked on the host's memory, which "
    "is far slower; raise memory_limit, or num_partitions."
)


@dataclass(frozen=True)
class LinkingJob:
    """All that a worker needs to build a segment's graphs. It is pickled for Ray's workers."""

    snapshot: Snapshot
    uuid: str
    model: Model
    sizes: NDArray[np.int64]
    seed: int

    @cached_property
    def _reader(self) -> CodeReader:
        return CodeReader(self.snapshot, self.uuid, self.model)

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return self.sizes.cumsum() - self.sizes

    def codes_of(self, partition: int) -> list[Codes]:
        """Read a partition's codes, in blocks."""
        shape, reader = self.model.shape, self._reader
        most_rows = max(_BLOCK_BYTES // shape.encoded_bytes, 1)
        parts = PartitionSlices.of(self.sizes[[partition]], most_rows, shape.quantizer.group_rows)

        def read(at: int) -> Codes:
            start = int(self._starts[partition] + parts.starts[at])
            return reader.rows(start, parts.sizes[[at]])[1]

        with each_block(read, range(len(parts.sizes))) as blocks:
            return list(blocks)


@dataclass(frozen=True)
class Linker:
    """One device's means to build graphs."""

    backend: Backend
    device: Device
    lanes: int
    device_bytes: int
    """The GPU's memory for one lane."""
    threads: int
    spills: bool
    """Whether the largest partition's arrays lie partly in the host's memory."""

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
        beside = rows * (max(shape.encoded_bytes, 8 * shape.graph.m + 48) + 16 * shape.graph.m)
        lane = Memory(steps.host + beside + _DECODING_BYTES, steps.device)
        usual = limits.budget(device, sharing=sharing)
        lanes = _MOST_LANES if usual.covers(Memory(2 * lane.host, 2 * lane.device)) else 1
        # One partition is the least that can be done, so only a limit that was set binds it.
        budget = (
            usual if usual.covers(lane) else limits.budget(device, sharing=sharing, may_grow=True)
        )
        least = Memory(lane.host, lane.device and least_device_bytes(rows))
        if spills := lane.device > budget.allowed.device:
            least = replace(least, host=lane.host + lane.device - least.device)
        budget.require(f"The graph of a partition of {rows:,} rows", least, partitions="more")
        threads = 1 + max(budget.unreserved // lanes - least.host, 0) // _DECODING_BYTES
        device_bytes = budget.allowed.device // lanes
        return cls(backend, device, lanes, device_bytes, min(threads, stage_threads()), spills)

    def graph(self, job: LinkingJob, partition: int, on_share: Callable[[float], object]) -> Graph:
        model, rows = job.model, int(job.sizes[partition])
        assert model.graph is not None
        if not rows:
            return Graph(0, [])
        rng = np.random.default_rng([job.seed, partition])
        placer = model.quantizer.placer(model, partition)
        with (
            single_threaded_blas(),
            self.backend.graph_steps(rows, self.device, self.device_bytes) as steps,
        ):
            blocks = job.codes_of(partition)
            examples = placer.points(_examples(blocks, rng))
            placing = Placing.fit(examples, placer.origin if model.metric.by_dot else None)
            stored: Iterator[NDArray[Any]] = _drained(blocks)
            with Lanes(self.threads if examples.dtype != np.uint8 else 0, nullcontext) as lanes:
                if examples.dtype != np.uint8:
                    step = max(_DECODED_VALUES // model.shape.dimension, 1)
                    parts = (each[part] for each in stored for part in slices(len(each), step))
                    stored = lanes.map(lambda part, _: placing.stored(placer.points(part)), parts)
                points = steps.points(stored, rows, placing.frame)
            construction = Construction(steps, model.graph, model.metric.by_dot, rng, on_share)
            return construction.graph(points, rows)


def _examples(blocks: list[Codes], rng: np.random.Generator) -> Codes:
    """Draw about `EXAMPLES` codes from all over the blocks."""
    share = min(EXAMPLES / sum(map(len, blocks)), 1)
    drawn = (
        rng.choice(len(each), max(int(share * len(each)), 1), replace=False) for each in blocks
    )
    return np.concatenate([each[rows] for each, rows in zip(blocks, drawn, strict=True)])


def _drained(blocks: list[Codes]) -> Iterator[Codes]:
    """Yield the blocks in order, and keep none."""
    blocks.reverse()
    while blocks:
        yield blocks.pop()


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
        notes = [SPILL_NOTE] if any(each.spills for each in self.linkers) else []
        return replace(self.choice.report(devices), notes=notes)

    def graphs(self, job: LinkingJob, on_rows: OnRows) -> Graphs:
        """Yield the partitions' graphs in order. The calling thread reports, and takes Ctrl-C."""
        free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for lane in range(_MOST_LANES):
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
