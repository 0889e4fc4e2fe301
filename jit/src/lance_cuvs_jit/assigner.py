"""Assignment of rows to their exact best centroid: narrow to float16, shortlist, settle."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lance_cuvs.backends.cuda.launching import DeviceArray, row_arguments
from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.numerics.arrays import Floats, slices
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.scaler import Scaler
from lance_cuvs.runtime.device import DeviceRows
from lance_cuvs_jit.launcher import Kernels
from lance_cuvs_jit.tiling import (
    BLOCK_THREADS,
    BLOCK_WARPS,
    GROUPS,
    PANEL_WIDTH,
    RESCAN_ROWS,
    blocks_of,
    padded,
    panel_bytes,
)

VALUES_PER_UPLOAD = 1 << 18
_RESCAN_BLOCKS = 128
"""The most `rescan` blocks for each group: enough to fill a large GPU."""


class CentroidTable:
    """Up to `capacity` float64 centroids in `values`, and their scaled float16 copy.

    Call `use_scaler` once, and `refresh` whenever `values` has changed.
    """

    centre: DeviceArray
    scale: float
    _dot_factor: float

    def __init__(
        self, kernels: Kernels, workspace: Workspace, capacity: int, dimension: int, by_dot: bool
    ) -> None:
        self._kernels, self._workspace = kernels, workspace
        self.dimension, self.by_dot, self.count = dimension, by_dot, 0
        empty = partial(DeviceArray.empty, workspace)
        self.values = empty(capacity * dimension, np.float64)
        self.panels = empty(panel_bytes(capacity, dimension) // 4, np.int32)
        self.lengths, self.biases = (empty(padded(capacity), np.float32) for _ in range(2))
        self.maxima = empty(3, np.float32)

    @staticmethod
    def memory(capacity: int, dimension: int) -> int:
        return (
            8 * (capacity + 1) * dimension + panel_bytes(capacity, dimension) + 8 * padded(capacity)
        )

    def upload(self, centroids: Floats, rounded_to: DTypeLike = np.float64) -> None:
        """Upload centroids in pieces, as a float64 copy of a million would fill gigabytes."""
        for part in slices(len(centroids), max(VALUES_PER_UPLOAD // self.dimension, 1)):
            values = centroids[part].astype(rounded_to).astype(np.float64, copy=False)
            place = self.values.pointer + 8 * part.start * self.dimension
            self._workspace.upload(place, values)

    def use_scaler(self, scaler: Scaler) -> None:
        self.centre = DeviceArray.of(self._workspace, scaler.centre, np.float64)
        self.scale, self._dot_factor = float(scaler.scale[0]), scaler.dot_factor

    def refresh(self, count: int) -> None:
        """Rebuild the float16 copy of the first `count` centroids in `values`."""
        self.count = count
        self._workspace.fill(self.maxima.pointer, self.maxima.nbytes)
        self._kernels.launch(
            self._workspace, "narrow_centroids", padded(count) // BLOCK_WARPS,
            centroids=self.values, count=count, dimension=self.dimension, by_dot=self.by_dot,
            dot_factor=self._dot_factor, centre=self.centre, scale=self.scale, panels=self.panels,
            padded=padded(count), lengths=self.lengths, biases=self.biases, maxima=self.maxima,
        )  # fmt: skip


class Assigner:
    """An assigner of up to `capacity` rows. Call `screen`, `narrow`, then `assign` once or more."""

    # The rows that were last screened.
    _count: int
    _status: DeviceArray
    _screened: dict[str, Any]

    def __init__(
        self, kernels: Kernels, workspace: Workspace, capacity: int, dimension: int
    ) -> None:
        self._tiling, self._launch = kernels.tiling, partial(kernels.launch, workspace)
        empty, slots = partial(DeviceArray.empty, workspace), padded(capacity)
        self._panels = empty(panel_bytes(capacity, dimension) // 4, np.int32)
        self.inv_norms = empty(slots, np.float64)
        self._lengths, self._losses, self._floors = (empty(slots, np.float32) for _ in range(3))
        self._best, self._second = (empty(GROUPS * slots, np.float32) for _ in range(2))
        self._shortlist, self._crowds = (empty(GROUPS * slots, np.int32) for _ in range(2))
        self._close_groups, self._crowd_sizes = empty(slots, np.uint8), empty(GROUPS, np.int32)
        workspace.fill(self._crowd_sizes.pointer, self._crowd_sizes.nbytes)

    @staticmethod
    def memory(capacity: int, dimension: int) -> int:
        return panel_bytes(capacity, dimension) + (21 + 16 * GROUPS) * padded(capacity)

    def screen(self, rows: DeviceRows, status: DeviceArray, metric: Metric) -> None:
        self._count, self._status = rows.count, status
        self._screened = row_arguments(rows) | {"status": status, "inv_norms": self.inv_norms}
        self._launch(
            "screen_rows", blocks_of(rows.count, BLOCK_WARPS), **self._screened,
            normalize=metric.by_direction, refuse_zero=metric.normalises,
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
        """Download each row's best score in each group, and the centroid that has it."""
        shape = self._count, GROUPS
        return (
            workspace.fetch(self._best.pointer, shape, np.float32),
            workspace.fetch(self._shortlist.pointer, shape, np.int32),
        )

    def assign(self, table: CentroidTable, labels: DeviceArray, rechecked: DeviceArray) -> None:
        """Write each row's label, and whether float64 was needed."""
        self.shortlist(table, table.biases)
        count, slots = self._count, padded(self._count)
        rows = {name: value for name, value in self._screened.items() if name != "status"}
        listed: dict[str, Any] = {
            "by_dot": table.by_dot,
            "shortlist": self._shortlist,
            "crowd_sizes": self._crowd_sizes,
        }
        crowds: dict[str, Any] = {
            "crowds": self._crowds,
            "floors": self._floors,
            "padded_rows": slots,
        }
        results: dict[str, Any] = {
            "close_groups": self._close_groups,
            "labels": labels,
            "rechecked": rechecked,
        }
        self._launch(
            "find_close", blocks_of(count * GROUPS, BLOCK_THREADS), **listed, **crowds, **results,
            count=count, dimension=table.dimension, status=self._status, lengths=self._lengths,
            losses=self._losses, num_centroids=table.count, centroid_lengths=table.lengths,
            maxima=table.maxima, best=self._best, second=self._second,
        )  # fmt: skip
        self._launch(
            "rescan", GROUPS * min(blocks_of(count, RESCAN_ROWS), _RESCAN_BLOCKS), **rows, **listed,
            **crowds, row_panels=self._panels, centroid_panels=table.panels,
            padded_centroids=padded(table.count), num_centroids=table.count,
            num_panels=blocks_of(table.dimension, PANEL_WIDTH), biases=table.biases,
            centroids=table.values,
        )  # fmt: skip
        self._launch(
            "settle", blocks_of(count, BLOCK_THREADS), **rows, **listed, **results,
            centroids=table.values,
        )  # fmt: skip
