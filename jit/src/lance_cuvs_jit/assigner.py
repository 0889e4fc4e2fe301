"""Rows to their exact best centroid: narrow both, shortlist, settle."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.backends.frame import Frame
from lance_cuvs.cuda.launching import DeviceArray, row_arguments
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


class CentroidTable:
    """Up to `capacity` float64 centroids in `values`, and their float16 copy in a frame."""

    def __init__(
        self, kernels: Kernels, workspace: Workspace, capacity: int, dimension: int, by_dot: bool
    ) -> None:
        self._kernels, self._workspace = kernels, workspace
        self.dimension, self.by_dot, self.count = dimension, by_dot, 0
        empty = partial(DeviceArray.empty, workspace)
        self.values = empty(capacity * dimension, np.float64)
        self.panels = empty(panel_bytes(capacity, dimension) // 4, np.int32)
        self.lengths, self.biases = (empty(padded(capacity), np.float32) for _ in range(2))
        self.limits = empty(3, np.float32)

    @staticmethod
    def memory(capacity: int, dimension: int) -> int:
        return (
            8 * (capacity + 1) * dimension + panel_bytes(capacity, dimension) + 8 * padded(capacity)
        )

    def use_frame(self, frame: Frame) -> None:
        self.centre = DeviceArray.of(self._workspace, frame.centre, np.float64)
        self.scale, self._gain = float(frame.scale[0]), frame.gain

    def refresh(self, count: int) -> None:
        """Narrow the first `count` of `values`."""
        self.count = count
        self._workspace.zero(self.limits.pointer, self.limits.nbytes)
        self._kernels.launch(
            self._workspace, "narrow_centroids", padded(count) // BLOCK_WARPS,
            centroids=self.values, count=count, dimension=self.dimension, by_dot=self.by_dot,
            gain=self._gain, centre=self.centre, scale=self.scale, panels=self.panels,
            padded=padded(count), lengths=self.lengths, biases=self.biases, limits=self.limits,
        )  # fmt: skip


class Assigner:
    """Scratch for up to `capacity` rows. Call `screen`, `narrow`, then `assign`, once or often."""

    def __init__(
        self, kernels: Kernels, workspace: Workspace, capacity: int, dimension: int
    ) -> None:
        self._tiling, self._launch = kernels.tiling, partial(kernels.launch, workspace)
        empty, slots = partial(DeviceArray.empty, workspace), padded(capacity)
        self._panels = empty(panel_bytes(capacity, dimension) // 4, np.int32)
        self.gains = empty(slots, np.float64)
        self._lengths, self._losses = (empty(slots, np.float32) for _ in range(2))
        self._best, self._second = (empty(GROUPS * slots, np.float32) for _ in range(2))
        self._shortlist = empty(GROUPS * slots, np.int32)

    @staticmethod
    def memory(capacity: int, dimension: int) -> int:
        return panel_bytes(capacity, dimension) + (16 + 12 * GROUPS) * padded(capacity)

    def screen(self, rows: DeviceRows, status: DeviceArray, metric: Metric) -> None:
        self._count, self._status = rows.count, status
        self._screened: dict[str, Any] = row_arguments(rows) | {
            "status": status,
            "gains": self.gains,
        }
        self._launch(
            "screen_rows", blocks_of(rows.count, BLOCK_WARPS), **self._screened,
            normalize=metric is not Metric.L2, refuse_zero=metric is Metric.COSINE,
        )  # fmt: skip

    def narrow(self, table: CentroidTable) -> None:
        slots = padded(self._count)
        self._launch(
            "narrow_rows", slots // BLOCK_WARPS, **self._screened,
            centre=table.centre, scale=table.scale, panels=self._panels, padded=slots,
            lengths=self._lengths, losses=self._losses,
        )  # fmt: skip

    def shortlist(self, table: CentroidTable, biases: DeviceArray) -> None:
        tiling, slots = self._tiling, padded(self._count)
        self._launch(
            "nearest", slots // tiling.rows, shared=tiling.shared_bytes,
            row_panels=self._panels, padded_rows=slots, centroid_panels=table.panels,
            padded_centroids=padded(table.count), num_centroids=table.count,
            num_panels=blocks_of(table.dimension, PANEL_WIDTH), biases=biases,
            best_out=self._best, second_out=self._second, labels_out=self._shortlist,
        )  # fmt: skip

    def fetch_shortlist(
        self, workspace: Workspace
    ) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
        """Each row's best score in each group, and whose it is."""
        shape = self._count, GROUPS
        return (
            workspace.fetch(self._best.pointer, shape, np.float32),
            workspace.fetch(self._shortlist.pointer, shape, np.int32),
        )

    def assign(self, table: CentroidTable, labels: DeviceArray, rechecked: DeviceArray) -> None:
        """Write each row's label, and whether float64 was needed."""
        self.shortlist(table, table.biases)
        self._launch(
            "settle", blocks_of(self._count * GROUPS, BLOCK_THREADS), **self._screened,
            lengths=self._lengths, losses=self._losses, centroids=table.values,
            num_centroids=table.count, by_dot=table.by_dot, centroid_lengths=table.lengths,
            limits=table.limits, best=self._best, second=self._second, shortlist=self._shortlist,
            labels=labels, rechecked=rechecked,
        )  # fmt: skip

    def mark_within(
        self, table: CentroidTable, biases: DeviceArray, largest_bias: float, marks: DeviceArray
    ) -> None:
        """Write for each row whether it may be within some query's limit."""
        self.shortlist(table, biases)
        self._launch(
            "mark_within", blocks_of(self._count, BLOCK_THREADS),
            count=self._count, dimension=table.dimension, by_dot=table.by_dot, status=self._status,
            lengths=self._lengths, losses=self._losses, limits=table.limits,
            largest_bias=largest_bias, best=self._best, marks=marks,
        )  # fmt: skip
