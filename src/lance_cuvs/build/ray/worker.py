"""What runs inside a Ray actor. Ray may restart one at any time, so each call stands alone."""

from __future__ import annotations

import math
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray

from lance_cuvs.artifact import ShardWriter
from lance_cuvs.backends.selector import Choice, choose
from lance_cuvs.build.encode.shards import (
    EncodingJob,
    Shard,
    ShardEncoder,
    Worker,
    plan_worker,
    shard_encoder,
)
from lance_cuvs.build.link.linker import Linker
from lance_cuvs.build.link.partitions import LinkingJob
from lance_cuvs.build.resources import Resources
from lance_cuvs.graph.levels import Graph
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model import ModelShape
from lance_cuvs.runtime.errors import FallbackWarning, LanceCuvsError, StorageError
from lance_cuvs.runtime.lanes import Lanes
from lance_cuvs.runtime.report import DeviceReport, Report

_FEWEST_GPU_LANES = 4


@dataclass(frozen=True)
class Slot:
    """What one actor reserves. A GPU actor takes no CPU, so busy cores cannot keep it out."""

    gpus: int = 0
    cpus: int = 0

    def count_on(self, node: dict[str, float]) -> int:
        """Return how many such actors fit on a node with these resources."""
        kind, each = ("GPU", self.gpus) if self.gpus else ("CPU", self.cpus)
        return int(node.get(kind, 0) // each)


@dataclass(frozen=True)
class Reply:
    where: Report | None
    """The backend and the device, once they are chosen."""
    restarted: bool
    value: Any = None
    error: LanceCuvsError | None = None
    """The call's error. If raised, Ray would log it, and wrap it in its own class and text."""


@dataclass(frozen=True)
class JobHandle:
    """A reference to the pickled job, sent with every call.

    Ray does not fetch a nested reference, so each actor fetches the job itself, once.
    """

    pickled: ray.ObjectRef
    most_rows: int
    """The rows of the largest shard, or of the largest partition."""


class ShardActor:
    def __init__(self, resources: Resources, slot: Slot, settings: dict[str, str]) -> None:
        # Ray can be told not to hide the other GPUs, and then all its workers would take the first.
        ours = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
        os.environ.update(settings, CUDA_VISIBLE_DEVICES=",".join(ours))
        warnings.simplefilter("ignore", FallbackWarning)  # the driver warns, once
        self._resources, self._slot = resources, slot
        with warnings.catch_warnings(action="ignore"):  # Ray warns of its own deprecated call
            self._restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._where: Report | None = None
        self._job: JobHandle | None = None
        self._linking: tuple[LinkingJob, Linker] | None = None
        # A thread of its own holds the encoder open, until the driver ends the process.
        self._holder = Lanes(1, self._opened).__enter__()

    def ping(self) -> None:
        """Show that the actor is alive. It answers even during another call."""

    def fit(self, source: Source, shape: ModelShape, shard_rows: int) -> Reply:
        """Reply with the most rows, up to `shard_rows`, that a shard can have on this worker."""
        plan = partial(self._worker, source, shape, shard_rows, fixed_shards=False)
        return self._reply(lambda: plan().plan.shard_rows)

    def open(self, job: JobHandle) -> Reply:
        return self._reply(lambda: self._encoder(job) is not None)

    def encode(self, job: JobHandle, shard: Shard) -> Reply:
        return self._reply(lambda: self._encoder(job).encode(shard, lambda rows: None))

    def link(self, job: JobHandle, partition: int) -> Reply:
        def work() -> Graph:
            linking, linker = self._linking = self._linking or self._plan_linking(job)
            graph = linker.graph(linking, partition, lambda share: None)
            assert self._where is not None
            self._where = replace(self._where, notes=sorted(linker.notes))
            return graph

        return self._reply(work)

    def _plan_linking(self, job: JobHandle) -> tuple[LinkingJob, Linker]:
        linking: LinkingJob = pickle.loads(ray.get(job.pickled))
        shape = linking.model.shape
        linker = Linker.plan(self._choice(shape), 0, self._resources.limits, shape, job.most_rows)
        return linking, linker

    def _reply(self, work: Callable[[], object]) -> Reply:
        try:
            value = work()
        except LanceCuvsError as error:
            return Reply(self._where, self._restarted, error=error)
        return Reply(self._where, self._restarted, value)

    def _encoder(self, job: JobHandle) -> ShardEncoder:
        self._job = job
        return self._holder.submit(lambda encoder: encoder).result()

    @contextmanager
    def _opened(self) -> Iterator[ShardEncoder]:
        assert self._job is not None
        job: EncodingJob = pickle.loads(ray.get(self._job.pickled))
        if not (isinstance(job.writer, ShardWriter) and job.writer.reachable()):
            raise StorageError(
                f"The Ray worker on {ray.util.get_node_ip_address()} cannot see the build at "
                "artifact_uri; use a file system that every node mounts at that path, or an "
                "object store with its credentials in storage_options."
            )
        worker = self._worker(job.source, job.model.shape, self._job.most_rows, fixed_shards=True)
        with shard_encoder(job, worker) as encoder:
            yield encoder

    def _worker(
        self, source: Source, shape: ModelShape, shard_rows: int, *, fixed_shards: bool
    ) -> Worker:
        host = ray.util.get_node_ip_address()
        try:
            source.shards(max(source.num_rows, 1))  # opens the version
        except StorageError as error:
            raise StorageError(
                f"The Ray worker on {host} cannot read the source; every node needs it at the "
                f"same path, or its credentials in storage_options. {error}"
            ) from None
        worker = plan_worker(
            self._resources, self._choice(shape), 0, source, shape, shard_rows,
            fixed_shards=fixed_shards,
        )  # fmt: skip
        fewest = 1 if worker.device.index is None else _FEWEST_GPU_LANES
        lanes = min(worker.plan.lanes, max(self._share_of_node()[1], fewest))
        return replace(worker, plan=replace(worker.plan, lanes=lanes))

    def _choice(self, shape: ModelShape) -> Choice:
        """Choose a device, and list it for each actor on the node, as they divide its memory."""
        # No job counts as small: the GPU is reserved already.
        choice, host = (
            choose(self._resources.request, shape, math.inf),
            ray.util.get_node_ip_address(),
        )
        device = choice.devices[0]
        self._where = choice.report([DeviceReport(device.id, f"{device.name} on {host}")])
        return replace(choice, devices=[device] * self._share_of_node()[0])

    def _share_of_node(self) -> tuple[int, int]:
        """Return how many actors like this one the node can hold, and the cores for each."""
        here = ray.get_runtime_context().get_node_id()
        node = next(each["Resources"] for each in ray.nodes() if each["NodeID"] == here)
        cores = int(node.get("CPU", 0) // node["GPU"]) if self._slot.gpus else self._slot.cpus
        return self._slot.count_on(node), cores
