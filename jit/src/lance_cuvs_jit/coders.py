"""Each index type's part of the model on the GPU, and the launch of its kernel."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from lance_cuvs.backends.cuda.launching import DeviceArray, row_arguments
from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers.rq.coding import rotated_centroids, stretch_range
from lance_cuvs.model.quantizers.rq.packing import BLOCK, bit_sources
from lance_cuvs.model.quantizers.rq.rotation import ROUNDS, signs_of, window_of
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.scaler import Scaler, duplicates
from lance_cuvs.runtime.device import DeviceRows
from lance_cuvs_jit.codewords import CodeTable
from lance_cuvs_jit.descent import DescentTables
from lance_cuvs_jit.launcher import Kernels
from lance_cuvs_jit.tiling import BLOCK_WARPS, blocks_of, padded


@dataclass(frozen=True)
class AssignedRows:
    """Rows that have been screened and assigned, and the place for their codes."""

    rows: DeviceRows
    status: DeviceArray
    inv_norms: DeviceArray
    centroids: DeviceArray
    labels: DeviceArray
    rechecked: DeviceArray
    codes: DeviceArray
    scratch: DeviceArray | None

    def arguments(self, metric: Metric) -> dict[str, Any]:
        """Return the arguments that every coder's kernel takes."""
        screened = {
            "status": self.status,
            "inv_norms": self.inv_norms,
            "unit": metric.normalises,
        }
        return row_arguments(self.rows) | screened | {"out": self.codes}


class Coder(Protocol):
    def __init__(self, kernels: Kernels, workspace: Workspace, model: Model) -> None: ...

    @staticmethod
    def memory(shape: ModelShape) -> int: ...

    def encode(self, lane: Workspace, batch: AssignedRows) -> None: ...


class _ProductCoder:
    def __init__(self, kernels: Kernels, workspace: Workspace, model: Model) -> None:
        self._shape, codebook = model.shape, model.codebook.astype(np.float64)
        self._table = CodeTable(kernels, workspace, model.shape.sub_spaces)
        workspace.upload(self._table.values.pointer, codebook)
        self._table.use_scaler(Scaler.fit(codebook), duplicates(codebook))
        self._table.refresh(model.shape.sub_spaces.size)

    @staticmethod
    def memory(shape: ModelShape) -> int:
        return CodeTable.memory(shape.sub_spaces)

    def encode(self, lane: Workspace, batch: AssignedRows) -> None:
        metric = self._shape.metric
        self._table.encode(
            lane, **batch.arguments(metric),
            labels=batch.labels, centroids=batch.centroids, residual=metric.codes_residuals,
            code_bytes=self._shape.code_bytes, rechecked=batch.rechecked, staged=batch.scratch,
        )  # fmt: skip


class _SearchCoder:
    def __init__(self, kernels: Kernels, workspace: Workspace, model: Model) -> None:
        assert model.loss is not None
        self._metric, self._tables = model.metric, DescentTables(kernels, workspace, model.shape)
        self._tables.use(model, model.loss)

    @staticmethod
    def memory(shape: ModelShape) -> int:
        return DescentTables.memory(shape)

    def encode(self, lane: Workspace, batch: AssignedRows) -> None:
        rows = batch.arguments(self._metric)
        del rows["status"]  # a bad row gets some code too
        self._tables.encode(
            lane, **rows, labels=batch.labels, centroids=batch.centroids,
            residual=self._metric.codes_residuals, chosen=None, num_chosen=0,
            scratch=batch.scratch,
        )  # fmt: skip


class _RabitCoder:
    def __init__(self, kernels: Kernels, workspace: Workspace, model: Model) -> None:
        self._kernels, self._shape, hold = kernels, model.shape, partial(DeviceArray.of, workspace)
        extra_bits = (model.quantizer.num_bits or 1) - 1
        first, last = stretch_range(extra_bits, model.shape.dimension)
        self._arguments: dict[str, Any] = {
            "rotated_centroids": hold(rotated_centroids(model), np.float32),
            "by_dot": model.metric.by_dot,
            "signs": hold(signs_of(model.codebook), np.float32),
            "window": window_of(model.shape.dimension),
            "extra_bits": extra_bits,
            "first_stretch": first,
            "last_stretch": last,
            "bit_sources": hold(bit_sources(extra_bits), np.int32) if extra_bits else None,
            "code_bytes": model.shape.code_bytes,
        }

    @staticmethod
    def memory(shape: ModelShape) -> int:
        return 4 * (shape.num_partitions + ROUNDS) * shape.dimension

    def encode(self, lane: Workspace, batch: AssignedRows) -> None:
        self._kernels.launch(
            lane, "code_rabit", batch.rows.count, shared=4 * padded(self._shape.dimension, BLOCK),
            **batch.arguments(self._shape.metric), **self._arguments,
            labels=batch.labels, centroids=batch.centroids,
        )  # fmt: skip


class _FlatCoder:
    _kernel = "code_flat"

    def __init__(self, kernels: Kernels, workspace: Workspace, model: Model) -> None:
        self._kernels, self._metric = kernels, model.metric
        self._arguments: dict[str, Any] = {}

    @staticmethod
    def memory(shape: ModelShape) -> int:
        return 0

    def encode(self, lane: Workspace, batch: AssignedRows) -> None:
        blocks, arguments = blocks_of(batch.rows.count, BLOCK_WARPS), batch.arguments(self._metric)
        self._kernels.launch(lane, self._kernel, blocks, **arguments, **self._arguments)


class _NoCoder(_FlatCoder):
    def encode(self, lane: Workspace, batch: AssignedRows) -> None:
        """Do nothing: only the partitions were asked for."""


class _ScalarCoder(_FlatCoder):
    _kernel = "code_scalar"

    def __init__(self, kernels: Kernels, workspace: Workspace, model: Model) -> None:
        super().__init__(kernels, workspace, model)
        self._arguments["low"], self._arguments["high"] = model.codebook[0].tolist()


CODERS: dict[str, type[Coder]] = {
    "IVF_PQ": _ProductCoder,
    "IVF_PQ:search": _SearchCoder,
    "IVF_RQ": _RabitCoder,
    "IVF_SQ": _ScalarCoder,
    "IVF_FLAT": _FlatCoder,
    "none": _NoCoder,
}
