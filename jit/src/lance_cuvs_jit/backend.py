"""The implementation of the backend contract with our own kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Queries, SearchShape
from lance_cuvs.backends.cuda.bit_encoder import BitModel
from lance_cuvs.backends.cuda.driver import gpus
from lance_cuvs.backends.cuda.graph_sizes import linking_memory
from lance_cuvs.backends.cuda.graph_steps import DeviceSteps
from lance_cuvs.backends.cuda.launching import DeviceArray, row_arguments
from lance_cuvs.backends.cuda.sample import DeviceSample
from lance_cuvs.backends.cuda.searcher import DeviceQueries, searching_memory
from lance_cuvs.backends.cuda.workspace import open_workspace
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.runtime.device import Device, DeviceRows
from lance_cuvs.training.contract import Trained, TrainingOptions
from lance_cuvs.training.groups import Grouping, Groups
from lance_cuvs.training.stages import train_model
from lance_cuvs_jit import cache
from lance_cuvs_jit.clusters import GROUP_LANES, GROUP_SIZE, DevicePartitions, training_memory
from lance_cuvs_jit.compiler import ARCHITECTURES
from lance_cuvs_jit.encoder import JitModel, encoding_memory
from lance_cuvs_jit.launcher import (
    Kernels,
    graph_launcher,
    kernels_for,
    search_launcher,
)
from lance_cuvs_jit.sample import JitSample
from lance_cuvs_jit.toolchain import toolchain


class JitBackend:
    name = "jit"
    preference = 10
    group_size = GROUP_SIZE
    kernel_cache = cache.DiskCache()
    caveats: tuple[str, ...] = ()
    training_memory = staticmethod(training_memory)
    encoding_memory = staticmethod(encoding_memory)
    linking_memory = staticmethod(linking_memory)
    searching_memory = staticmethod(searching_memory)

    def devices(self) -> list[Device]:
        return gpus(toolchain().cuda[0], ARCHITECTURES[0])

    def prepare(self, shape: ModelShape | SearchShape, device: Device) -> None:
        if isinstance(shape, SearchShape):
            search_launcher(device)
            return
        if shape.metric.on_bits:
            search_launcher(device)
        else:
            kernels_for(device, shape.quantizer)
        if shape.graph:
            graph_launcher(device)

    @contextmanager
    def trainer(self, shape: ModelShape, capacity: int, device: Device) -> Iterator[_Trainer]:
        with open_workspace(device) as workspace:
            yield _Trainer(workspace, shape, capacity, device)

    @contextmanager
    def load(self, model: Model, device: Device) -> Iterator[JitModel | BitModel]:
        with open_workspace(device) as workspace:
            if model.metric.on_bits:
                yield BitModel(workspace, search_launcher(device), model, device)
            else:
                yield JitModel(workspace, model, device)

    @contextmanager
    def load_queries(self, queries: Queries, device: Device) -> Iterator[DeviceQueries]:
        with open_workspace(device) as workspace:
            yield DeviceQueries(workspace, search_launcher(device), queries, device)

    @contextmanager
    def graph_steps(self, rows: int, device: Device, most_bytes: int) -> Iterator[DeviceSteps]:
        with open_workspace(device) as workspace:
            yield DeviceSteps(
                workspace, partial(graph_launcher(device), workspace), rows, most_bytes
            )


class _Trainer(DeviceSample):
    @cached_property
    def _kernels(self) -> Kernels:
        return kernels_for(self.device, self.shape.quantizer)

    @contextmanager
    def partitions(self, rows: int, size: int, threads: int) -> Iterator[DevicePartitions]:
        with open_workspace(self.device) as workspace:
            shape = replace(self.shape, num_partitions=size)
            yield DevicePartitions(self._kernels, workspace, self.rows.slice(0, rows), shape)

    def train(self, rows: int, options: TrainingOptions) -> Trained:
        kernels, shape = self._kernels, self.shape
        partitions = DevicePartitions(kernels, self.workspace, self.rows.slice(0, rows), shape)
        grouping = Grouping.of(shape.num_partitions, rows, GROUP_SIZE)
        lane = nullcontext(self._group)
        groups = Groups(grouping, GROUP_LANES, lambda: lane) if grouping else None
        trained = train_model(partitions, shape, options, groups)
        if shape.quantizer.codes != "search":
            return trained
        sample = JitSample(kernels, self.workspace, shape, partitions.quantized_arguments())
        return replace(trained, sample=sample)

    @contextmanager
    def _group(self, points: NDArray[np.int32], size: int) -> Iterator[DevicePartitions]:
        count, shape = len(points), replace(self.shape, num_partitions=size)
        with open_workspace(self.device) as lane:
            out = DeviceArray.empty(lane, count * shape.dimension, shape.dtype)
            self._kernels.launch(
                lane, "gather_quantized", count, **row_arguments(self.rows), inv_norms=None,
                labels=None, centroids=None, unit=False, residual=False, scale=1.0,
                chosen=DeviceArray.of(lane, points, np.int32), out=out,
                out_itemsize=shape.dtype.itemsize,
            )  # fmt: skip
            rows = DeviceRows.packed(out.pointer, count, shape.dimension, shape.dtype)
            yield DevicePartitions(self._kernels, lane, rows, shape)
