"""Sub-vectors to their nearest codewords, all sub-spaces in one launch."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.backends.frame import Frame
from lance_cuvs.cuda.workspace import Workspace
from lance_cuvs.device import DeviceRows
from lance_cuvs.model import ModelShape
from lance_cuvs_jit.assigner import described
from lance_cuvs_jit.launcher import Kernels
from lance_cuvs_jit.tiling import CODE_COMPONENTS, CODE_PITCH, CODE_ROWS, blocks_of


def residuals_of(
    rows: DeviceRows, metric: Metric, gains: int, labels: int, centroids: int
) -> tuple[int, ...]:
    """The arguments from which kernels work out what Lance quantizes for a row."""
    unit, residual = metric is Metric.COSINE, metric is not Metric.DOT
    return (*described(rows), gains, labels, centroids, int(unit), int(residual))


class CodeTable:
    """A float64 codebook at `values`, and its float32 copy in a frame."""

    def __init__(self, kernels: Kernels, workspace: Workspace, shape: ModelShape) -> None:
        self._kernels, self._workspace, self._shape = kernels, workspace, shape
        self.values = workspace.allocate(8 * shape.sub_spaces.size * shape.dimension)
        self._table = workspace.allocate(
            4 * shape.sub_spaces.size * (shape.dimension + shape.sub_spaces.count)
        )

    @staticmethod
    def memory(shape: ModelShape) -> int:
        return (12 * shape.sub_spaces.size + 8) * (shape.dimension + shape.sub_spaces.count)

    def use_frame(self, frame: Frame, repeated: NDArray[np.bool_]) -> None:
        self._centre = self._workspace.holding(frame.centre, np.float64)
        self._scales = self._workspace.holding(frame.scale, np.float64)
        self._repeated = self._workspace.holding(repeated, np.uint8)

    def refresh(self, count: int) -> None:
        """Narrow `values`, which holds `count` codewords for each sub-vector."""
        self._count, shape = count, self._shape
        self._kernels.launch(
            self._workspace, "tabulate_codes", shape.sub_spaces.count,
            self.values, count, shape.sub_spaces.width, self._repeated, self._centre, self._scales,
            self._table, shape.sub_spaces.size,
        )  # fmt: skip

    def assign(self, points: DeviceRows, labels: int) -> None:
        """For training: write `(sub-vectors, points)` int32 labels, leaving near ties be."""
        as_they_are = (*described(points), 0, 0, 0, 0, 0)
        outputs = (1, labels, 0, self._shape.sub_spaces.count, 1, 0, 0, 0)
        self._find(
            self._workspace, points.count, self._shape.sub_spaces.count, as_they_are, outputs
        )

    def encode(
        self,
        lane: Workspace,
        count: int,
        residuals: tuple[int, ...],
        status: int,
        rechecked: int,
        codes: int,
    ) -> None:
        code_bytes, per_byte = self._shape.code_bytes, 8 // self._shape.sub_spaces.bits
        outputs = (0, 0, self.values, code_bytes, per_byte, status, rechecked, codes)
        self._find(lane, count, code_bytes, residuals, outputs)

    def _find(
        self,
        lane: Workspace,
        count: int,
        blocks_per_tile: int,
        inputs: tuple[int, ...],
        outputs: tuple[int, ...],
    ) -> None:
        width = self._shape.sub_spaces.width
        self._kernels.launch(
            lane, "find_codes", blocks_of(count, CODE_ROWS) * blocks_per_tile,
            *inputs, width, self._count, self._centre, self._scales, self._table,
            self._shape.sub_spaces.size, *outputs,
            shared=4 * CODE_PITCH * min(width, CODE_COMPONENTS),
        )  # fmt: skip
