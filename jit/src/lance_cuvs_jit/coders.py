"""Each index type's part of the model on the GPU, and the launch of its kernel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from lance_cuvs.arguments import Metric
from lance_cuvs.backends.frame import Frame, repeated
from lance_cuvs.cuda.launching import DeviceArray, row_arguments
from lance_cuvs.cuda.workspace import Workspace
from lance_cuvs.device import DeviceRows
from lance_cuvs.model import Model, ModelShape
from lance_cuvs_jit.codewords import CodeTable
from lance_cuvs_jit.launcher import Kernels


@dataclass(frozen=True)
class Batch:
    """Rows that have been screened and assigned, and the place for their codes."""

    rows: DeviceRows
    status: DeviceArray
    gains: DeviceArray
    centroids: DeviceArray
    labels: DeviceArray
    rechecked: DeviceArray
    codes: DeviceArray

    def arguments(self, metric: Metric) -> dict[str, Any]:
        """What every coder's kernel takes."""
        screened = {"status": self.status, "gains": self.gains, "unit": metric is Metric.COSINE}
        return row_arguments(self.rows) | screened | {"out": self.codes}


class Coder(Protocol):
    def __init__(self, kernels: Kernels, workspace: Workspace, model: Model) -> None: ...

    @staticmethod
    def memory(shape: ModelShape) -> int: ...

    def encode(self, lane: Workspace, batch: Batch) -> None: ...


class _ProductCoder:
    def __init__(self, kernels: Kernels, workspace: Workspace, model: Model) -> None:
        self._shape, codebook = model.shape, model.codebook.astype(np.float64)
        self._table = CodeTable(kernels, workspace, model.shape.sub_spaces)
        workspace.upload(self._table.values.pointer, codebook)
        self._table.use_frame(Frame.around(codebook), repeated(codebook))
        self._table.refresh(model.shape.sub_spaces.size)

    @staticmethod
    def memory(shape: ModelShape) -> int:
        return CodeTable.memory(shape.sub_spaces)

    def encode(self, lane: Workspace, batch: Batch) -> None:
        metric = self._shape.metric
        self._table.encode(
            lane, **batch.arguments(metric),
            labels=batch.labels, centroids=batch.centroids, residual=metric is not Metric.DOT,
            code_bytes=self._shape.code_bytes, rechecked=batch.rechecked,
        )  # fmt: skip


CODERS: dict[str, type[Coder]] = {"IVF_PQ": _ProductCoder}
