"""The backend contract on the host."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.arrays import runs
from lance_cuvs.backends.contract import (
    Encoded,
    KernelCache,
    Memory,
    Queries,
    Trained,
    TrainingOptions,
)
from lance_cuvs.backends.cpu.clusters import VALUES_PER_TASK, HostPartitions
from lance_cuvs.backends.cpu.nearest import Nearest, scratch_bytes
from lance_cuvs.backends.cpu.sample import HostSample
from lance_cuvs.backends.cpu.threads import single_threaded_blas
from lance_cuvs.backends.hubs import poll_bytes
from lance_cuvs.backends.screening import as_points, screen
from lance_cuvs.backends.training import train_model
from lance_cuvs.device import CPU, Device, DeviceRows
from lance_cuvs.model import Floats, Model, ModelShape
from lance_cuvs.quantizers.base import NARROWEST_CODED, Coder


class CpuBackend:
    name = "cpu"
    preference = 100
    kernel_cache: KernelCache | None = None
    caveats: tuple[str, ...] = ()

    def devices(self) -> list[Device]:
        return [CPU]

    def startup_seconds(self, shape: ModelShape, device: Device) -> float:
        return 0.0

    def prepare(self, shape: ModelShape, device: Device) -> None:
        """Every shape is ready at once."""

    def training_memory(
        self, shape: ModelShape, rows: int, codebook_rows: int, threads: int
    ) -> Memory:
        sample = rows * (shape.row_bytes + 24)
        residuals = 12 * codebook_rows * (shape.dimension + shape.sub_spaces.count)
        model = 5 * _float64_model_bytes(shape)
        scratch = max(residuals, poll_bytes(shape, rows))
        return Memory(sample + scratch + model + threads * _thread_bytes(shape))

    def encoding_memory(self, shape: ModelShape, batch_rows: int, lanes: int) -> Memory:
        lane = batch_rows * (shape.row_bytes + shape.code_bytes + 8) + _thread_bytes(shape)
        return Memory(
            3 * _float64_model_bytes(shape) + 8 * shape.quantizer.coder_values + lanes * lane
        )

    @contextmanager
    def trainer(self, shape: ModelShape, capacity: int, device: Device) -> Iterator[_Trainer]:
        with single_threaded_blas():
            yield _Trainer(shape, np.empty((capacity, shape.dimension), shape.dtype))

    @contextmanager
    def load(self, model: Model, device: Device) -> Iterator[_LoadedModel]:
        with single_threaded_blas():
            partitions = Nearest(model.centroids[None], by_dot=model.metric is Metric.DOT)
            yield _LoadedModel(model.shape, partitions, model.quantizer.coder(model, np))

    @contextmanager
    def load_queries(self, queries: Queries, device: Device) -> Iterator[_LoadedQueries]:
        with single_threaded_blas():
            yield _LoadedQueries(queries)


def _float64_model_bytes(shape: ModelShape) -> int:
    return 8 * (shape.num_partitions + shape.sub_spaces.size) * shape.dimension


def _thread_bytes(shape: ModelShape) -> int:
    arrays = 8 if shape.quantizer.codes == "search" else 3
    return arrays * 8 * VALUES_PER_TASK + max(
        scratch_bytes(1, shape.num_partitions),
        scratch_bytes(shape.sub_spaces.count, shape.sub_spaces.size),
    )


@dataclass
class _Loader:
    sample: Floats
    buffer: Floats

    def store(self, count: int, offset: int) -> None:
        self.sample[offset : offset + count] = self.buffer[:count]


@dataclass
class _Trainer:
    shape: ModelShape
    sample: Floats

    @contextmanager
    def loader(self, batch_rows: int) -> Iterator[_Loader]:
        yield _Loader(self.sample, np.empty((batch_rows, self.shape.dimension), self.shape.dtype))

    def train(self, rows: int, options: TrainingOptions) -> Trained:
        with ThreadPoolExecutor(options.threads, "lance-cuvs-kmeans") as pool:
            partitions = HostPartitions(self.sample[:rows], self.shape, pool)
            trained = train_model(partitions, self.shape, options)
        sample = HostSample(self.sample[:rows], partitions, self.shape, options.threads)
        return replace(trained, sample=sample)


@dataclass
class _LoadedModel:
    shape: ModelShape
    partitions: Nearest
    coder: Coder

    @contextmanager
    def encoder(self, batch_rows: int) -> Iterator[_Encoder]:
        yield _Encoder(self, np.empty((batch_rows, self.shape.dimension), self.shape.dtype))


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
        stride = max(1, VALUES_PER_TASK // max(shape.dimension, NARROWEST_CODED))
        for part in runs(len(valid), stride):
            block = valid[part]
            points = as_points(self.buffer[block], shape.metric)
            (labels,), settled = self.model.partitions.find(points[None])
            codes[block], settled_codes = self.model.coder.encode(points, labels)
            partition_ids[block] = labels
            rechecked += int((settled if settled_codes is None else settled | settled_codes).sum())
        return Encoded(partition_ids, codes, status, rechecked)


@dataclass
class _LoadedQueries:
    queries: Queries

    @contextmanager
    def sieve(self, batch_rows: int) -> Iterator[_Sieve]:
        landmarks = self.queries.landmarks
        yield _Sieve(
            self.queries.metric, np.empty((batch_rows, landmarks.shape[1]), landmarks.dtype)
        )


@dataclass
class _Sieve:
    """Rejects no valid row: the ranking that follows on the host is the same arithmetic."""

    metric: Metric
    buffer: Floats

    def sift(
        self, count: int, limits: NDArray[np.float64]
    ) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        status = screen(self.buffer[:count], self.metric)
        return status, status == 0
