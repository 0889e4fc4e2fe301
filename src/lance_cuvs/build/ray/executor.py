"""The Ray executor: actors read and write shards, and the driver assigns and records them."""

from __future__ import annotations

import logging
import math
import pickle
import signal
import time
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.request import Request
from lance_cuvs.build.encode.executor import StartedEncoding
from lance_cuvs.build.encode.plan import SHARDS_IN_FLIGHT
from lance_cuvs.build.encode.shard_log import ShardLog
from lance_cuvs.build.encode.shards import EncodingJob, Shard
from lance_cuvs.build.resources import Resources
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model import ModelShape
from lance_cuvs.runtime.device import CPU
from lance_cuvs.runtime.errors import BackendUnavailableError, FallbackWarning, InvalidArgumentError
from lance_cuvs.runtime.report import DeviceReport, Report

try:
    import ray
except ImportError as error:
    raise BackendUnavailableError(
        "no_ray",
        f'executor="ray" needs Ray ({error}); run `pip install ray`, or install lance-cuvs-core '
        "with its extra, lance-cuvs-core[ray].",
    ) from None

from lance_cuvs.build.ray.linking import RayLinking
from lance_cuvs.build.ray.pool import ActorPool, Member, wait_seconds
from lance_cuvs.build.ray.worker import JobHandle, Slot

_MAX_WORKER_CPUS = 8
_GATHER_SECONDS = 5.0


@contextmanager
def ray_executor(resources: Resources) -> Iterator[RayExecutor]:
    """Open an executor on the cluster at `ray_address`, or else on the one already joined."""
    with _joined(resources.ray_address) if resources.ray_address else nullcontext():
        yield RayExecutor(resources)


def _joined(address: str) -> AbstractContextManager[object]:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        connection = ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise BackendUnavailableError(
            "no_ray",
            f"Could not connect to Ray ({str(error).rstrip('.')}); start a cluster with `ray "
            "start --head`, or name one with ray_address.",
        ) from error
    if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray's own would exit with no clean-up
        signal.signal(signal.SIGTERM, on_sigterm)
    return connection


class RayExecutor:
    def __init__(self, resources: Resources) -> None:
        wait_seconds()
        if not ray.is_initialized():
            raise InvalidArgumentError(
                'executor="ray" uses the cluster that this process is connected to, and there is '
                "none; call ray.init() first, or pass ray_address."
            )
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        self._passed_over: dict[str, str] = {}
        self._fallback_reason: str | None = None
        self._warned = False
        if resources.request.backend != "cpu" and not gpus:
            absent = "The Ray cluster has no GPU; add a node with one (see `ray status`)."
            if resources.request.backend != "auto":
                raise BackendUnavailableError("no_device", absent)
            self._fallback_reason, self._passed_over = "no_device", {"gpu": absent}
            resources = replace(resources, request=Request("cpu", {}))
        slots = _cpu_slots(nodes) if resources.request.backend == "cpu" else [Slot(gpus=1)] * gpus
        self._resources = resources
        self._slots = slots[:1] if resources.shard_strategy == "single" else slots

    def start(self, source: Source, shape: ModelShape, shard_rows: int) -> StartedEncoding:
        # An actor of its own: `run` may never follow, and must then leave no GPU reserved.
        with ActorPool(self._resources, self._slots[-1:], self._placed) as pool:
            pool.call(pool.members[0], "fit", source, shape, shard_rows)
            while (answer := pool.answer()) is None:
                pass
        member, shard_rows = answer
        assert member.where is not None
        return StartedEncoding(shard_rows, partial(self._run, member.where))

    def _run(
        self, planned: Report, job: EncodingJob, shards: Sequence[Shard], shard_log: ShardLog
    ) -> Report:
        with ActorPool(self._resources, self._slots[: len(shards)], self._placed) as pool:
            if shards:
                # As bytes, or the model's arrays would arrive as read-only views of Ray's store.
                handle = JobHandle(ray.put(pickle.dumps(job)), max(each.rows for each in shards))
                _encode(pool, handle, shards, shard_log)
        return self._report(pool.members, planned)

    def start_linking(self, shape: ModelShape, sizes: NDArray[np.int64]) -> RayLinking:
        pool = ActorPool(self._resources, self._slots[: len(sizes)], self._placed)
        return RayLinking(pool, partial(self._report, pool.members, Report("cpu")))

    def _placed(self, where: Report) -> None:
        self._passed_over |= where.passed_over
        self._fallback_reason = self._fallback_reason or where.fallback_reason
        if where.backend == "cpu" and self._passed_over and not self._warned:
            self._warned = True
            causes = " ".join(dict.fromkeys(self._passed_over.values()))
            message = f"A Ray worker is running on the CPU. {causes}"
            warnings.warn(message, FallbackWarning, stacklevel=1)

    def _report(self, members: list[Member], planned: Report) -> Report:
        started = [each for each in members if each.where or each.failure]
        busiest = max(started, key=lambda each: each.rows).where if started else None
        notes = [note for each in started if each.where for note in each.where.notes]
        if restarted := sum(each.restarted for each in started):
            notes.append(f"Ray restarted {restarted} of {len(members)} workers.")
        if absent := len(members) - len(started):
            notes.append(f"{absent} of {len(members)} workers had not started by the end.")
        return Report(
            backend=(busiest or planned).backend,
            devices=[_device_report(*each) for each in enumerate(started)],
            fallback_reason=self._fallback_reason,
            passed_over=self._passed_over,
            notes=list(dict.fromkeys(notes)),
        )


def _encode(pool: ActorPool, job: JobHandle, shards: Sequence[Shard], shard_log: ShardLog) -> None:
    waiting, unwritten, begin_at = deque(shards), len(shards), math.inf
    opened: set[Member] = set()
    for member in pool.members:
        pool.call(member, "open", job)
    while unwritten:
        if answer := pool.answer():
            member, written = answer
            if member not in opened:
                opened.add(member)
                begin_at = min(begin_at, time.monotonic() + _GATHER_SECONDS)
            else:
                shard = member.shards.pop(written.receipt.index)
                shard_log.record(written)
                member.rows += written.receipt.rows
                member.bytes_uploaded += written.tally.bytes_uploaded
                unwritten -= 1
                shard_log.advance(shard.index, shard.rows)
        for member in pool.members:
            while member.failure and member.shards:
                waiting.appendleft(member.shards.popitem()[1])
        # Waiting a little for the rest lets a node that cannot reach the data say so at the start.
        if time.monotonic() > begin_at or opened.issuperset(pool.working):
            _hand_out(pool, job, waiting, [each for each in pool.working if each in opened])


def _hand_out(pool: ActorPool, job: JobHandle, waiting: deque[Shard], ready: list[Member]) -> None:
    for held in range(SHARDS_IN_FLIGHT):  # nobody gets a second before everybody has one
        for member in ready:
            if waiting and len(member.shards) == held:
                shard = waiting.popleft()
                member.shards[shard.index] = shard
                pool.call(member, "encode", job, shard)


def _cpu_slots(nodes: list[dict[str, float]]) -> list[Slot]:
    """Return CPU actors' slots: at least two on a node that has the cores, largest node first."""
    slots = []
    for cpus in sorted((int(node.get("CPU", 0)) for node in nodes), reverse=True):
        each = min(max(cpus // 2, 1), _MAX_WORKER_CPUS)
        slots += [Slot(cpus=each)] * (cpus // each)
    if not slots:
        raise BackendUnavailableError(
            "no_device", "The Ray cluster offers no CPU; add a node that does (see `ray status`)."
        )
    return slots


def _device_report(number: int, member: Member) -> DeviceReport:
    device = member.where.devices[0] if member.where else DeviceReport("worker", "Ray worker")
    on_gpu = member.where is not None and device.id != CPU.id
    return replace(
        device,
        id=device.id if on_gpu else f"{device.id}-{number}",
        rows=member.rows,
        bytes_uploaded=member.bytes_uploaded,
        seconds=member.seconds,
        failure=None if member.failure is None else str(member.failure),
    )
