"""The CPU implementation of the backend contract."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Encoded, KernelCache, Memory, Queries, SearchShape
from lance_cuvs.backends.cpu.clusters import VALUES_PER_TASK, HostPartitions
from lance_cuvs.backends.cpu.graph_steps import HostSteps, steps_bytes
from lance_cuvs.backends.cpu.sample import HostSample
from lance_cuvs.backends.cpu.searcher import HostQueries, searching_memory
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers.base import NARROWEST_CODED, Coder
from lance_cuvs.numerics.arrays import Floats, mapped, slices
from lance_cuvs.numerics.nearest import Nearest, scratch_bytes
from lance_cuvs.numerics.screening import as_points, screen, widened
from lance_cuvs.runtime.device import CPU, Device, DeviceRows
from lance_cuvs.runtime.threads import Threads, open_threads, single_threaded_blas
from lance_cuvs.training.contract import Trained, TrainingOptions
from lance_cuvs.training.groups import Grouping, Groups
from lance_cuvs.training.hubs import poll_bytes
from lance_cuvs.training.stages import train_model

_GROUP_LANES = 4
"""The most groups trained at once. One alone would leave the threads idle between its steps."""


class CpuBackend:
    name = "cpu"
    preference = 100
    group_size = 256
    kernel_cache: KernelCache | None = None
    caveats: tuple[str, ...] = ()
    searching_memory = staticmethod(searching_memory)

    def devices(self) -> list[Device]:
        return [CPU]

    def prepare(self, shape: ModelShape | SearchShape, device: Device) -> None:
        """Do nothing: the CPU needs no preparation."""

    def training_memory(
        self, shape: ModelShape, rows: int, codebook_rows: int, threads: int
    ) -> Memory:
        sample = rows * (shape.row_bytes + 24)
        residuals = 12 * codebook_rows * (shape.dimension + shape.sub_spaces.count)
        model = 5 * _float64_model_bytes(shape)
        grouping = Grouping.of(shape.num_partitions, rows, self.group_size)
        grouped = min(threads, _GROUP_LANES) * grouping.most_rows if grouping else 0
        scratch = max(residuals, poll_bytes(shape, rows), grouped * (shape.row_bytes + 40))
        return Memory(sample + scratch + model + threads * _thread_bytes(shape))

    def encoding_memory(self, shape: ModelShape, batch_rows: int, lanes: int) -> Memory:
        lane = batch_rows * (shape.row_bytes + shape.code_bytes + 8) + _thread_bytes(shape)
        return Memory(
            3 * _float64_model_bytes(shape) + 8 * shape.quantizer.coder_values + lanes * lane
        )

    def linking_memory(self, shape: ModelShape, rows: int) -> Memory:
        return Memory(steps_bytes(shape, rows))

    @contextmanager
    def trainer(self, shape: ModelShape, capacity: int, device: Device) -> Iterator[_Trainer]:
        with single_threaded_blas():
            yield _Trainer(shape, np.empty((capacity, shape.dimension), shape.dtype))

    @contextmanager
    def load(self, model: Model, device: Device) -> Iterator[_LoadedModel]:
        with single_threaded_blas():
            partitions = Nearest(widened(model.centroids)[None], by_dot=model.metric.by_dot)
            yield _LoadedModel(model.shape, partitions, model.quantizer.coder(model, np))

    @contextmanager
    def load_queries(self, queries: Queries, device: Device) -> Iterator[HostQueries]:
        with single_threaded_blas():
            yield HostQueries(queries)

    @contextmanager
    def graph_steps(self, rows: int, device: Device, most_bytes: int) -> Iterator[HostSteps]:
        with single_threaded_blas():
            yield HostSteps()


def _float64_model_bytes(shape: ModelShape) -> int:
    return 8 * (shape.num_partitions + shape.sub_spaces.size) * shape.components


def _thread_bytes(shape: ModelShape) -> int:
    arrays = 8 if shape.quantizer.codes == "search" else 6
    return arrays * 8 * VALUES_PER_TASK + scratch_bytes(shape.components)


class HostLoader:
    def __init__(self, sample: Floats, batch_rows: int) -> None:
        self._sample = sample
        self.buffer = mapped((batch_rows, sample.shape[1]), sample.dtype)

    def store(self, count: int, offset: int) -> None:
        self._sample[offset : offset + count] = self.buffer[:count]


@dataclass
class _Trainer:
    shape: ModelShape
    sample: Floats

    @contextmanager
    def loader(self, batch_rows: int) -> Iterator[HostLoader]:
        yield HostLoader(self.sample, batch_rows)

    @contextmanager
    def partitions(self, rows: int, size: int, threads: int) -> Iterator[HostPartitions]:
        with open_threads(threads) as opened:
            yield HostPartitions(self.sample[:rows], self.shape, opened)

    def train(self, rows: int, options: TrainingOptions) -> Trained:
        grouping = Grouping.of(self.shape.num_partitions, rows, CpuBackend.group_size)
        with open_threads(options.threads) as threads:
            partitions = HostPartitions(self.sample[:rows], self.shape, threads)
            opener, lanes = partial(self._group, threads), min(threads.count, _GROUP_LANES)
            groups = Groups(grouping, lanes, lambda: nullcontext(opener)) if grouping else None
            trained = train_model(partitions, self.shape, options, groups)
        sample = HostSample(self.sample[:rows], partitions, self.shape, options.threads)
        return replace(trained, sample=sample)

    @contextmanager
    def _group(
        self, threads: Threads, points: NDArray[np.int32], size: int
    ) -> Iterator[HostPartitions]:
        yield HostPartitions(self.sample[points], self.shape, threads)


@dataclass
class _LoadedModel:
    shape: ModelShape
    partitions: Nearest
    coder: Coder

    @contextmanager
    def encoder(self, batch_rows: int) -> Iterator[_Encoder]:
        yield _Encoder(self, mapped((batch_rows, self.shape.dimension), self.shape.dtype))


@dataclass
class _Encoder:
    model: _LoadedModel
    buffer: Floats

    def encode(self, rows: int | DeviceRows) -> Encoded:
        assert isinstance(rows, int), "rows on a GPU are downloaded for this backend"
        shape = self.model.shape
        status = screen(self.buffer[:rows], shape.metric)
        partition_ids = np.zeros(rows, np.uint32)
        codes = np.zeros((rows, shape.code_bytes), np.uint8)
        rechecked = 0
        valid = np.flatnonzero(status == 0)
        stride = max(1, VALUES_PER_TASK // max(shape.components, NARROWEST_CODED))
        for part in slices(len(valid), stride):
            block = valid[part]
            points = as_points(self.buffer[block], shape.metric)
            (labels,), settled = self.model.partitions.find(points[None])
            partition_ids[block], settled_codes = labels, None
            if shape.code_bytes:
                codes[block], settled_codes = self.model.coder.encode(points, labels)
            rechecked += int((settled if settled_codes is None else settled | settled_codes).sum())
        return Encoded(partition_ids, codes, status, rechecked)
