"""The steps of a graph's construction on a GPU. Each flavour has kernels of the same names."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.cuda.allocator import Allocator
from lance_cuvs.backends.cuda.graph_sizes import (
    PANEL_WIDTH,
    SCANNED_ROWS,
    STAGING_BYTES,
    THREADS,
    TILE,
    least_device_bytes,
    panels_of,
)
from lance_cuvs.backends.cuda.launching import DeviceArray
from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.graph.checks import are_below
from lance_cuvs.graph.steps import CANDIDATES, EMPTY, Among, Cells, Frame, Pruning
from lance_cuvs.numerics.arrays import mapped, slices
from lance_cuvs.runtime.errors import DeviceError
from lance_cuvs.runtime.threads import run_blocks

Launch = Callable[..., None]
"""A function that queues a kernel, as `launch(name, blocks, **arguments)`."""

_WARPS = THREADS // 32


@dataclass(frozen=True)
class DevicePoints:
    count: int
    dimension: int
    values: DeviceArray
    halves: DeviceArray
    biases: DeviceArray
    weights: DeviceArray
    origin: DeviceArray | None

    @property
    def panels(self) -> int:
        return panels_of(self.dimension)

    def described(self) -> dict[str, Any]:
        """Return the arguments by which a kernel reads or writes all of this."""
        arrays = {name: getattr(self, name) for name in ("halves", "biases", "weights")}
        return {"points": self.values, "panels": self.panels, **arrays}


@dataclass(frozen=True)
class DeviceLists:
    keys: DeviceArray
    count: int
    length: int


class DeviceSteps:
    def __init__(self, workspace: Workspace, launch: Launch, rows: int, most_bytes: int) -> None:
        """Make steps for up to `rows` rows, which take at most `most_bytes` of the GPU."""
        self._workspace, self._launch = workspace, launch
        self._memory = Allocator(workspace, most_bytes - least_device_bytes(rows))

    def scanned_rows(self, rows: int) -> int:
        return SCANNED_ROWS

    def points(self, blocks: Iterable[NDArray[Any]], count: int, frame: Frame) -> DevicePoints:
        dimension, done = len(frame.centre), 0
        origin = None
        if frame.origin is not None:
            origin = self._uploaded(np.pad(frame.origin, (0, -dimension % PANEL_WIDTH)))
        points, centre = self._empty_points(count, dimension, origin), self._uploaded(frame.centre)
        staging = self._memory.small(min(4 * count * dimension, STAGING_BYTES), np.uint8)
        for block in blocks:
            for part in slices(len(block), staging.size // block[0].nbytes):
                rows = block[part]
                self._workspace.upload(staging.pointer, rows)
                self._launch(
                    "store_points", -(-len(rows) // _WARPS), rows=staging, itemsize=rows.itemsize,
                    count=len(rows), dimension=dimension, centre=centre, first=done,
                    by_dot=origin is not None, origin=origin, **points.described(),
                )  # fmt: skip
                done += len(rows)
        self._memory.free(staging, centre)
        return points

    def means(self, points: DevicePoints, cells: Cells) -> DevicePoints:
        means = self._empty_points(len(cells.starts) - 1, points.dimension, points.origin)
        members, starts = map(self._uploaded, cells)
        self._launch(
            "average_points", -(-means.count // _WARPS), source=points.values, members=members,
            starts=starts, count=means.count, by_dot=means.origin is not None, origin=means.origin,
            **means.described(),
        )  # fmt: skip
        self._memory.free(members, starts)
        return means

    def free(self, points: DevicePoints) -> None:
        self._memory.free(points.values, points.halves, points.biases, points.weights)

    def nearest_labels(self, points: DevicePoints, centres: DevicePoints) -> NDArray[np.int32]:
        lists = self._empty_lists(points.count, 1)
        self._keep_nearest(points, points.halves, centres, centres.halves, lists, Among.ALL)
        labels = self._downloaded(lists, 1, centres.count)[:, 0]
        if labels.min() < 0:
            raise DeviceError("The GPU found no centre for a row of a graph; repeat the call.")
        return labels

    def nearest(
        self, points: DevicePoints, targets: DevicePoints, width: int, among: Among
    ) -> DeviceLists:
        lists = self._empty_lists(points.count, width)
        self._keep_nearest(points, points.biases, targets, targets.biases, lists, among)
        return lists

    def nearest_in_cells(
        self,
        points: DevicePoints,
        cells: Cells,
        probes: DeviceLists,
        among: Among,
        on_probe: Callable[[], object],
    ) -> DeviceLists:
        count, num_cells, memory = points.count, len(cells.starts) - 1, self._memory
        # By rank, as the nearest cell leaves the others little to add.
        labels = memory.large(probes.length * count, np.int32)
        self._launch(
            "rank_probes", -(-labels.size // THREADS), lists=probes.keys, count=count,
            length=probes.length, labels=labels,
        )  # fmt: skip
        memory.free(probes.keys)
        lists, tiles = self._empty_lists(count, CANDIDATES), count // TILE + num_cells
        members, starts = map(self._uploaded, cells)
        askers, tile_cells = memory.small(tiles * TILE, np.int32), memory.small(tiles, np.int32)
        counts = memory.small(num_cells + 1, np.int32)  # the last is that of the tiles
        # In one round a row is in one tile, so no two threads share a list.
        for rank in range(probes.length):
            own = labels.after(rank * count)
            grouping = {"labels": own, "count": count, "counts": counts}
            for array, byte in ((counts, 0), (askers, 0xFF), (tile_cells, 0xFF)):
                self._workspace.fill(array.pointer, array.nbytes, byte)
            self._launch("count_askers", -(-count // THREADS), **grouping)
            self._launch(
                "lay_tiles", -(-num_cells // THREADS), counts=counts, num_cells=num_cells,
                tile_cells=tile_cells,
            )  # fmt: skip
            self._launch("place_askers", -(-count // THREADS), **grouping, askers=askers)
            self._keep_nearest(
                points, points.biases, points, points.biases, lists, among,
                askers=askers, tile_cells=tile_cells, members=members, starts=starts,
            )  # fmt: skip
            self._workspace.wait()
            on_probe()
        memory.free(labels, members, starts, askers, tile_cells, counts)
        return lists

    def prune(self, points: DevicePoints, lists: DeviceLists, pruning: Pruning) -> DeviceLists:
        self._launch(
            "prune", lists.count, **points.described(), lists=lists.keys, **pruning._asdict()
        )
        return lists

    def link_back(self, lists: DeviceLists) -> DeviceLists:
        # The copy is the one to be read, as it may lie on the host, where atomics are very slow.
        copy = self._memory.large(lists.keys.size, np.int64)
        self._workspace.copy(copy.pointer, lists.keys.pointer, copy.nbytes)
        blocks = -(-copy.size // THREADS)
        self._launch("link_back", blocks, lists=copy, count=lists.count, both=lists.keys)
        self._memory.free(copy)
        return lists

    def rows_of(self, lists: DeviceLists, width: int) -> NDArray[np.int32]:
        return self._downloaded(lists, width, lists.count)

    def _keep_nearest(
        self,
        points: DevicePoints,
        biases: DeviceArray,
        targets: DevicePoints,
        target_biases: DeviceArray,
        lists: DeviceLists,
        among: Among,
        **cells: DeviceArray,
    ) -> None:
        blocks = cells["tile_cells"].size if cells else -(-points.count // TILE)
        self._launch(
            "keep_nearest", blocks, points=points.values, biases=biases, count=points.count,
            targets=targets.values, target_biases=target_biases, num_targets=targets.count,
            panels=points.panels, among=among, in_cells=bool(cells),
            **cells or dict.fromkeys(["askers", "tile_cells", "members", "starts"]),
            by_place=False, lists=lists.keys, length=lists.length,
        )  # fmt: skip

    def _downloaded(self, lists: DeviceLists, width: int, limit: int) -> NDArray[np.int32]:
        """Download and free the lists. They are checked, as the host will use them as addresses."""
        rows = mapped((lists.count, width), np.int32)
        staging = self._memory.small(min(rows.size, STAGING_BYTES // 4), np.int32)
        parts = [*slices(lists.count, staging.size // width)]
        run_blocks(lambda part: rows[part].fill(0), parts)  # CUDA would fault them in
        for part in parts:
            out = rows[part]
            self._launch(
                "list_rows", -(-out.size // THREADS), lists=lists.keys, first=part.start,
                count=len(out), length=lists.length, width=width, out=staging,
            )  # fmt: skip
            self._workspace.download(out, staging.pointer)
        self._memory.free(staging, lists.keys)
        if not are_below(rows, limit):
            raise DeviceError("The GPU listed a row that a graph lacks; repeat the call.")
        return rows

    def _empty_points(self, count: int, dimension: int, origin: DeviceArray | None) -> DevicePoints:
        values = self._memory.large(count * panels_of(dimension) * PANEL_WIDTH, np.float16)
        halves, biases, weights = (self._memory.small(count, np.float32) for _ in range(3))
        return DevicePoints(count, dimension, values, halves, biases, weights, origin)

    def _empty_lists(self, count: int, length: int) -> DeviceLists:
        keys = self._memory.large(count * length, np.int64)
        self._workspace.fill(keys.pointer, keys.nbytes, EMPTY & 0xFF)
        return DeviceLists(keys, count, length)

    def _uploaded(self, values: NDArray[Any]) -> DeviceArray:
        array = self._memory.small(values.size, values.dtype)
        self._workspace.upload(array.pointer, values)
        return array
