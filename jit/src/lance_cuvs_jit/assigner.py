"""Rows to their exact best centroid: narrow both, shortlist, settle. Pointers are `int`s."""

from __future__ import annotations

import numpy as np

from lance_cuvs.arguments import Metric
from lance_cuvs.backends.frame import Frame
from lance_cuvs.cuda.workspace import Workspace
from lance_cuvs.device import DeviceRows
from lance_cuvs_jit.launcher import Kernels
from lance_cuvs_jit.tiling import (
    BLOCK_THREADS,
    BLOCK_WARPS,
    GROUPS,
    PANEL_WIDTH,
    blocks_of,
    padded,
    panel_bytes,
)


def described(rows: DeviceRows) -> tuple[int, ...]:
    """The leading arguments of the kernels that read rows."""
    strides = (rows.row_stride, rows.column_stride)
    return (rows.pointer, *strides, rows.dtype.itemsize, rows.count, rows.dimension)


class CentroidTable:
    """Up to `capacity` float64 centroids at `values`, and their float16 copy in a frame."""

    def __init__(
        self, kernels: Kernels, workspace: Workspace, capacity: int, dimension: int, by_dot: bool
    ) -> None:
        self._kernels, self._workspace = kernels, workspace
        self.dimension, self.by_dot, self.count = dimension, by_dot, 0
        self.values = workspace.allocate(8 * capacity * dimension)
        self.panels = workspace.allocate(panel_bytes(capacity, dimension))
        self.lengths = workspace.allocate(4 * padded(capacity))
        self.biases = workspace.allocate(4 * padded(capacity))
        self.limits = workspace.allocate(12)

    @staticmethod
    def memory(capacity: int, dimension: int) -> int:
        return (
            8 * (capacity + 1) * dimension + panel_bytes(capacity, dimension) + 8 * padded(capacity)
        )

    def use_frame(self, frame: Frame) -> None:
        self.centre = self._workspace.holding(frame.centre, np.float64)
        self.scale, self._gain = float(frame.scale[0]), frame.gain

    def refresh(self, count: int) -> None:
        """Narrow the first `count` of `values`."""
        self.count = count
        self._workspace.zero(self.limits, 12)
        self._kernels.launch(
            self._workspace, "narrow_centroids", padded(count) // BLOCK_WARPS,
            self.values, count, self.dimension, int(self.by_dot), self._gain, self.centre,
            self.scale, self.panels, padded(count), self.lengths, self.biases, self.limits,
        )  # fmt: skip


class Assigner:
    """Scratch for up to `capacity` rows. Call `screen`, `narrow`, then `assign`, once or often."""

    def __init__(
        self, kernels: Kernels, workspace: Workspace, capacity: int, dimension: int
    ) -> None:
        self._kernels, self._workspace = kernels, workspace
        self._panels = workspace.allocate(panel_bytes(capacity, dimension))
        slots = padded(capacity)
        self.gains = workspace.allocate(8 * slots)
        self._lengths, self._losses = (workspace.allocate(4 * slots) for _ in range(2))
        self._shortlists = [workspace.allocate(4 * GROUPS * slots) for _ in range(3)]

    @staticmethod
    def memory(capacity: int, dimension: int) -> int:
        return panel_bytes(capacity, dimension) + (16 + 12 * GROUPS) * padded(capacity)

    def screen(self, rows: DeviceRows, status: int, metric: Metric) -> None:
        self._rows, self._status = rows, status
        normalize, refuse_zero = metric is not Metric.L2, metric is Metric.COSINE
        self._kernels.launch(
            self._workspace, "screen_rows", blocks_of(rows.count, BLOCK_WARPS),
            *described(rows), int(normalize), int(refuse_zero), status, self.gains,
        )  # fmt: skip

    def narrow(self, table: CentroidTable) -> None:
        slots = padded(self._rows.count)
        self._kernels.launch(
            self._workspace, "narrow_rows", slots // BLOCK_WARPS,
            *described(self._rows), self._status, self.gains, table.centre, table.scale,
            self._panels, slots, self._lengths, self._losses,
        )  # fmt: skip

    def shortlist(self, table: CentroidTable, biases: int) -> None:
        tiling, slots = self._kernels.tiling, padded(self._rows.count)
        self._kernels.launch(
            self._workspace, "nearest", slots // tiling.rows,
            self._panels, slots, table.panels, padded(table.count), table.count,
            blocks_of(table.dimension, PANEL_WIDTH), biases, *self._shortlists,
            shared=tiling.shared_bytes,
        )  # fmt: skip

    def assign(self, table: CentroidTable, labels: int, rechecked: int) -> None:
        """Write an int32 label, and a byte that says if float64 was needed, for each row."""
        self.shortlist(table, table.biases)
        self._kernels.launch(
            self._workspace, "settle", blocks_of(self._rows.count * GROUPS, BLOCK_THREADS),
            *described(self._rows), self._status, self.gains, self._lengths, self._losses,
            table.values, table.count, int(table.by_dot), table.lengths, table.limits,
            *self._shortlists, labels, rechecked,
        )  # fmt: skip

    def mark_within(
        self, table: CentroidTable, biases: int, largest_bias: float, marks: int
    ) -> None:
        """Write a byte for each row: whether it may be within some query's limit."""
        self.shortlist(table, biases)
        count = self._rows.count
        self._kernels.launch(
            self._workspace, "mark_within", blocks_of(count, BLOCK_THREADS),
            count, table.dimension, int(table.by_dot), self._status, self._lengths, self._losses,
            table.limits, largest_bias, self._shortlists[0], marks,
        )  # fmt: skip
