"""The steps of a graph's construction, on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.cpu import graph_kernels
from lance_cuvs.graph.construction import sorted_by_label
from lance_cuvs.graph.steps import (
    CANDIDATES,
    EMPTY,
    LEAST_SQUARE,
    MIXER,
    ROW_MASK,
    Among,
    Cells,
    Frame,
    Pruning,
    early_share,
)
from lance_cuvs.model import ModelShape
from lance_cuvs.numerics.arrays import mapped, slices
from lance_cuvs.numerics.compiler import run, vector_lanes
from lance_cuvs.numerics.kernels import block_targets, tile_rows
from lance_cuvs.runtime.threads import run_blocks, stage_threads

Keys = NDArray[np.int64]

_SCANNED_ROWS, _CHEAP_PAIRS = 8192, 1 << 30
_CACHED_VALUES = 1 << 17
_PAIRED_COMPONENTS = 1 << 15
"""The most components for which a product of two byte rows cannot overflow int32."""
_FINEST_UNIT = 2.0**-7
"""The finest step in which int16 can hold a mean of bytes."""
_TASK_ROWS, _TASKS_AT_ONCE = 1024, 8


@dataclass
class HostPoints:
    rows: NDArray[Any]
    """Padded with zeros to whole registers: bytes, their means as int16, or float32."""
    unit: float
    """The size of one stored step: a fraction for means in int16, and otherwise 1."""
    frame: Frame
    halves: NDArray[np.float32]
    biases: NDArray[np.float32]
    weights: NDArray[np.float32]

    @classmethod
    def of(cls, rows: NDArray[Any], frame: Frame, unit: float = 1.0) -> HostPoints:
        halves, biases, weights = np.ones((3, len(rows)), np.float32)

        def describe(part: slice) -> None:
            points = rows[part] - frame.centre
            points *= unit
            halves[part] = biases[part] = np.vecdot(points, points) / 2
            if frame.origin is not None:
                vectors = points - frame.origin
                biases[part] = points @ frame.origin
                weights[part] = 1 / np.maximum(np.vecdot(vectors, vectors), LEAST_SQUARE)

        run_blocks(describe, slices(len(rows), max(2 * _CACHED_VALUES // rows.shape[1], 1)))
        return cls(rows, unit, frame, halves, biases, weights)

    @property
    def in_pairs(self) -> bool:
        return self.rows.dtype.kind != "f" and self.rows.shape[1] <= _PAIRED_COMPONENTS

    @property
    def width(self) -> int:
        """The words of a point, as the kernels count them."""
        return int(self.rows.shape[1]) // (2 if self.in_pairs else 1)

    @property
    def centre(self) -> NDArray[Any]:
        return self.frame.centre.astype(np.int16) if self.in_pairs else self.frame.centre


class HostSteps:
    @staticmethod
    def scanned_rows(rows: int) -> int:
        return max(_SCANNED_ROWS, _CHEAP_PAIRS // max(rows, 1))

    def points(self, blocks: Iterable[NDArray[Any]], count: int, frame: Frame) -> HostPoints:
        dimension, rows, done = len(frame.centre), None, 0
        for block in blocks:
            if rows is None:
                register = vector_lanes() * (2 if block.dtype == np.uint8 else 1)
                rows = mapped((count, dimension + -dimension % register), block.dtype)
            rows[done : (done := done + len(block)), : block.shape[1]] = block
        assert rows is not None
        padding = (0, rows.shape[1] - dimension)
        origin = None if frame.origin is None else np.pad(frame.origin, padding)
        centre = np.pad(frame.centre, padding)
        return HostPoints.of(rows, frame._replace(centre=centre, origin=origin))

    def means(self, points: HostPoints, cells: Cells) -> HostPoints:
        count, centre = len(cells.starts) - 1, points.frame.centre
        if count == len(cells.members):
            return HostPoints.of(points.rows[cells.members], points.frame)
        means = np.empty((count, len(centre)), np.float32)

        def average(part: slice) -> None:
            for cell in range(count)[part]:
                members = cells.members[cells.starts[cell] : cells.starts[cell + 1]]
                means[cell] = points.rows[members].mean(axis=0, dtype=np.float32) - centre

        run_blocks(average, slices(count, 32))
        frame = points.frame._replace(centre=np.zeros_like(centre))
        if not points.in_pairs:
            return HostPoints.of(means, frame)
        unit = max(len(centre) / _PAIRED_COMPONENTS, _FINEST_UNIT)
        return HostPoints.of(np.rint(means / unit).astype(np.int16), frame, unit)

    def free(self, points: HostPoints) -> None:
        points.rows = points.rows[:0].copy()

    def nearest_labels(self, points: HostPoints, centres: HostPoints) -> NDArray[np.int32]:
        keys = _exhaustively(points, centres, 1, Among.ALL, by_distance=True)
        return _rows_of(keys[:, 0])

    def nearest(self, points: HostPoints, targets: HostPoints, width: int, among: Among) -> Keys:
        return _exhaustively(points, targets, width, among)

    def nearest_in_cells(
        self,
        points: HostPoints,
        cells: Cells,
        probes: Keys,
        among: Among,
        on_probe: Callable[[], object],
    ) -> Keys:
        # The nearest cell first, as it leaves the others little to add.
        run_blocks(lambda part: probes[part].sort(), slices(len(probes), 16 * _TASK_ROWS))
        lists = _empty_lists(len(probes), CANDIDATES)
        # In one round a row is in one task, so no two threads share a list.
        for column in probes.T:
            labels = _rows_of(column)
            ends = np.bincount(labels, minlength=len(cells.starts) - 1).cumsum()
            askers = sorted_by_label(labels)
            _offer(points, askers, ends, points, cells, lists, among, by_distance=False)
            on_probe()
        return lists

    def prune(self, points: HostPoints, lists: Keys, pruning: Pruning) -> Keys:
        count, width = len(points.rows), points.width

        def prune(part: slice) -> None:
            lists[part].sort()
            run(
                graph_kernels.prune, rows=points.rows, centre=points.centre, width=width,
                halves=points.halves, biases=points.biases, weights=points.weights,
                first=part.start, last=min(part.stop, count), lists=lists, **pruning._asdict(),
                scratch=np.empty((pruning.keep + 1, width), np.float32),
                by_differences=1 if points.frame.by_differences else None,
            )  # fmt: skip

        run_blocks(prune, slices(count, _TASK_ROWS))
        return lists

    def link_back(self, lists: Keys) -> Keys:
        count, both = len(lists), mapped(lists.shape, np.int64)

        def link(part: slice) -> None:
            both[part] = lists[part]
            first, last, _ = part.indices(count)
            run(
                graph_kernels.link_back, lists=lists, count=count, first=first, last=last, both=both
            )

        # Each part reads every list, so there are no more than threads.
        run_blocks(link, slices(count, max(-(-count // stage_threads()), _TASK_ROWS)))
        return both

    def rows_of(self, lists: Keys, width: int) -> NDArray[np.int32]:
        rows = mapped((len(lists), width), np.int32)

        def convert(part: slice) -> None:
            keys = lists[part, :width]
            rows[part] = np.where(keys < EMPTY, _rows_of(keys.T, part.start).T, -1)

        run_blocks(convert, slices(len(lists), 4 * _TASK_ROWS))
        return rows


def steps_bytes(shape: ModelShape, rows: int) -> int:
    """Return the most memory that a partition's points, lists and threads take."""
    are_bytes = shape.metric.on_bits or shape.quantizer.index_type == "IVF_SQ"
    point = (shape.components + 2 * vector_lanes()) * (1 if are_bytes else 4)
    lists = 2 * 8 * CANDIDATES
    early = (point + lists) // early_share(shape.metric)
    scratch = 32 * max(_CACHED_VALUES, tile_rows() * shape.components)
    return rows * (point + max(early, lists) + 48) + stage_threads() * scratch


def _exhaustively(
    points: HostPoints, targets: HostPoints, width: int, among: Among, *, by_distance: bool = False
) -> Keys:
    count, lists = len(points.rows), _empty_lists(len(points.rows), width)
    every = Cells(np.arange(len(targets.rows), dtype=np.int32), np.array([0, len(targets.rows)]))
    askers = np.arange(count, dtype=np.int32)
    _offer(points, askers, np.array([count]), targets, every, lists, among, by_distance=by_distance)
    return lists


def _offer(
    points: HostPoints,
    askers: NDArray[np.int32],
    ends: NDArray[np.int64],
    targets: HostPoints,
    cells: Cells,
    lists: Keys,
    among: Among,
    *,
    by_distance: bool,
) -> None:
    """Offer each cell's members to its askers, which lie up to its place in `ends`."""
    bounds = np.union1d(ends, np.arange(0, ends[-1], _TASK_ROWS))
    asked = ends.searchsorted(bounds[:-1], "right")
    tasks = np.column_stack([bounds[:-1], bounds[1:], cells.starts[asked], cells.starts[asked + 1]])
    width, tile = points.width, tile_rows()
    chunk = max(_CACHED_VALUES // width // tile, 1) * tile
    by_differences = points.frame.by_differences and (by_distance or points.frame.origin is None)

    def offer(part: slice) -> None:
        run(
            graph_kernels.keep_nearest, asker_rows=points.rows, asker_centre=points.centre,
            asker_biases=points.halves if by_distance else points.biases, askers=askers,
            target_rows=targets.rows, target_centre=targets.centre, target_unit=targets.unit,
            target_biases=targets.halves if by_distance else targets.biases, targets=cells.members,
            width=width, tasks=tasks[part], num_tasks=len(tasks[part]),
            among=among.value, lists=lists, length=lists.shape[1], chunk=chunk,
            scratch=np.empty(chunk * (width + 1) + block_targets() * width, np.float32),
            by_differences=1 if by_differences else None,
        )  # fmt: skip

    at_once = min(max(len(tasks) // (8 * stage_threads()), 1), _TASKS_AT_ONCE)
    run_blocks(offer, slices(len(tasks), at_once))


def _empty_lists(count: int, width: int) -> Keys:
    lists = mapped((count, width), np.int64)
    run_blocks(lambda part: lists[part].fill(EMPTY), slices(count, 16 * _TASK_ROWS))
    return lists


def _rows_of(keys: Keys, first: int = 0) -> NDArray[np.int32]:
    """Return the rows in keys. Along the last axis, they are of the lists from `first` on."""
    owners = np.arange(first, first + keys.shape[-1])
    return ((keys ^ owners * MIXER) & ROW_MASK).astype(np.int32)
