"""Encoding shards on this host's devices. Each takes the next when free, which balances them."""

from __future__ import annotations

import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.selector import Choice, choose
from lance_cuvs.build.costs import cpu_seconds, worthwhile_devices
from lance_cuvs.build.encode.executor import StartedEncoding
from lance_cuvs.build.encode.shard_log import ShardLog
from lance_cuvs.build.encode.shards import (
    DEVICE_FAULTS,
    EncodingJob,
    Shard,
    ShardEncoder,
    plan_worker,
    shard_encoder,
)
from lance_cuvs.build.link.local import LocalLinking
from lance_cuvs.build.resources import Resources
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model import ModelShape
from lance_cuvs.runtime.report import DeviceReport, Report


class LocalExecutor:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources

    def start(self, source: Source, shape: ModelShape, shard_rows: int) -> StartedEncoding:
        choice = choose(self._resources.request, shape, cpu_seconds(shape, source.num_vectors))
        strategy = self._resources.shard_strategy
        count = 1 if strategy == "single" else len(choice.devices)
        if strategy == "auto" and count > 1:
            count = worthwhile_devices(shape, source.num_vectors, count)
        choice = replace(choice, devices=choice.devices[:count])
        worker = plan_worker(
            self._resources, choice, 0, source, shape, shard_rows, fixed_shards=False
        )
        spare_host_bytes = count * worker.plan.spare_host_bytes
        return StartedEncoding(worker.plan.shard_rows, partial(self._run, choice), spare_host_bytes)

    def start_linking(self, shape: ModelShape, sizes: NDArray[np.int64]) -> LocalLinking:
        return LocalLinking.start(self._resources, shape, sizes)

    def _run(
        self, choice: Choice, job: EncodingJob, shards: Sequence[Shard], shard_log: ShardLog
    ) -> Report:
        return choice.report(DevicePool(choice, self._resources, job, shards, shard_log).run())


class DevicePool:
    """Encodes shards with a thread for each device.

    The calling thread reports progress and takes Ctrl-C.
    """

    def __init__(
        self,
        choice: Choice,
        resources: Resources,
        job: EncodingJob,
        shards: Sequence[Shard],
        shard_log: ShardLog,
    ) -> None:
        self._choice, self._resources = choice, resources
        self._job, self._shard_log = job, shard_log
        self._reports = [DeviceReport(device.id, device.name) for device in choice.devices]
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._encoders: list[ShardEncoder] = []
        self._waiting = deque(shards)
        self._shard_rows = max((shard.rows for shard in shards), default=1)
        self._running, self._stopping = 0, False

    def run(self) -> list[DeviceReport]:
        with ThreadPoolExecutor(len(self._reports), "lance-cuvs-device") as pool:
            try:
                # A second round is for the shards of a device that failed after the others left.
                while self._waiting:
                    slots = [at for at, each in enumerate(self._reports) if each.failure is None]
                    self._running = len(slots)
                    for slot in slots:
                        outcome = pool.submit(self._serve, slot)
                        outcome.add_done_callback(partial(self._post, self._ended, slot))
                    while self._running:
                        self._events.get()()
            finally:
                self._stopping = True
                for encoder in self._encoders:
                    encoder.stop()
        return self._reports

    def _post(self, handler: Callable[..., object], *arguments: object) -> None:
        self._events.put(partial(handler, *arguments))

    def _ended(self, slot: int, outcome: Future[None]) -> None:
        self._running -= 1
        try:
            outcome.result()
        except DEVICE_FAULTS as error:
            self._reports[slot] = replace(self._reports[slot], failure=str(error))
            if all(report.failure is not None for report in self._reports):
                raise

    def _credit(self, slot: int, rows: int, uploaded: int, seconds: float) -> None:
        old = self._reports[slot]
        self._reports[slot] = replace(
            old,
            rows=old.rows + rows,
            bytes_uploaded=old.bytes_uploaded + uploaded,
            seconds=old.seconds + seconds,
        )

    def _serve(self, slot: int) -> None:
        job, started = self._job, time.perf_counter()
        try:
            worker = plan_worker(
                self._resources, self._choice, slot, job.source, job.model.shape, self._shard_rows,
                fixed_shards=True, reserved_bytes=job.reserved_bytes,
            )  # fmt: skip
            in_flight = worker.plan.shards_in_flight
            with (
                shard_encoder(job, worker) as encoder,
                ThreadPoolExecutor(in_flight, "lance-cuvs-shard") as pool,
            ):
                self._encoders.append(encoder)
                feeders = [pool.submit(self._feed, slot, encoder) for _ in range(in_flight)]
            for feeder in feeders:
                feeder.result()
        finally:
            self._post(self._credit, slot, 0, 0, time.perf_counter() - started)

    def _feed(self, slot: int, encoder: ShardEncoder) -> None:
        while not self._stopping:
            try:
                shard = self._waiting.popleft()
            except IndexError:
                return
            try:
                on_rows = partial(self._post, self._shard_log.advance, shard.index)
                written = encoder.encode(shard, on_rows)
                self._shard_log.record(written)
            except BaseException as error:
                encoder.stop()
                self._post(self._shard_log.restart, shard.index)
                self._waiting.appendleft(shard)
                if isinstance(error, CancelledError):  # the cause surfaces from elsewhere
                    return
                raise
            self._post(self._credit, slot, written.receipt.rows, written.tally.bytes_uploaded, 0)
