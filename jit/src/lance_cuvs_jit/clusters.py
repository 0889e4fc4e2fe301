"""The k-means step on the GPU. Only a few numbers per cluster ever reach the host."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Memory
from lance_cuvs.backends.cuda.launching import DeviceArray, Transfer, row_arguments
from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.model import ModelShape
from lance_cuvs.model.quantizers.base import SubSpaces
from lance_cuvs.numerics.scaler import Scaler
from lance_cuvs.runtime.device import DeviceRows
from lance_cuvs.training.groups import Grouping, most_centroids
from lance_cuvs.training.hubs import poll_bytes
from lance_cuvs.training.kmeans import Placement, Step
from lance_cuvs_jit.assigner import Assigner, CentroidTable
from lance_cuvs_jit.codewords import CodeTable, staged_values
from lance_cuvs_jit.launcher import Kernels
from lance_cuvs_jit.sample import sample_memory
from lance_cuvs_jit.tiling import BLOCK_THREADS, BLOCK_WARPS, blocks_of, padded

GROUP_SIZE, GROUP_LANES = 2048, 3
"""The centroids in a group, and the groups trained at once.

A group's step takes the GPU about as long as the host, so a few groups overlap.
"""
_MAX_TALLIES = 1 << 24


def _chunk_rows(subspaces: int, points: int, size: int) -> int:
    """Size the counting sort's chunks: short ones are quick, but each needs a tally per cluster."""
    most_chunks = min(256, max(1, _MAX_TALLIES // (subspaces * size)))
    return max(1024, padded(blocks_of(points, most_chunks), 32))


def _column_bits(width: int) -> int:
    return min(5, (width - 1).bit_length())


def _result_bytes(width: int) -> int:
    """Return the bytes of a cluster's count, and its error and improvement per column slice."""
    return 4 + 16 * blocks_of(width, 1 << _column_bits(width))


def training_memory(shape: ModelShape, rows: int, codebook_rows: int, threads: int) -> Memory:
    dimension, size, spaces = shape.dimension, shape.num_partitions, shape.sub_spaces
    codebook = 8 * codebook_rows * (dimension + 7) + 4 * staged_values(spaces, codebook_rows)
    codebook += CodeTable.memory(spaces)
    codebook += (
        _memory(spaces.count, codebook_rows, spaces.size, spaces.width) if spaces.count else 0
    )
    searching = sample_memory(shape, rows) if shape.quantizer.codes == "search" else 0
    grouped = 0
    if grouping := Grouping.of(size, rows, GROUP_SIZE):
        most = most_centroids(size, GROUP_SIZE)
        grouped = GROUP_LANES * _partitions_memory(shape, grouping.most_rows, most)
    host = 16 * (size + spaces.size) * dimension + 8 * rows + poll_bytes(shape, rows)
    return Memory(host, _partitions_memory(shape, rows, size) + max(grouped, codebook + searching))


def _partitions_memory(shape: ModelShape, rows: int, size: int) -> int:
    sample = rows * (shape.row_bytes + 6) + Assigner.memory(rows, shape.dimension)
    return (
        sample
        + CentroidTable.memory(size, shape.dimension)
        + _memory(1, rows, size, shape.dimension)
    )


def _memory(subspaces: int, points: int, size: int, width: int) -> int:
    chunks = blocks_of(points, _chunk_rows(subspaces, points, size))
    return subspaces * (12 * points + size * (4 * chunks + 8 * width + 16 + _result_bytes(width)))


class _DeviceClusters:
    """K-means clusters on the GPU, whose centroids a subclass owns.

    Subspace `p` is the `p`th run of columns of `points`.
    """

    _centroids: DeviceArray
    _inv_norms: DeviceArray | None = None
    """The factors that scale the points to unit length, or None to leave them as they are."""
    _spherical = False

    def __init__(
        self, kernels: Kernels, workspace: Workspace, points: DeviceRows, subspaces: int, size: int
    ) -> None:
        self._kernels, self._workspace, self._points = kernels, workspace, points
        self.num_subspaces, self.num_points = subspaces, points.count
        self._width, self._size = points.dimension // subspaces, 0
        self._chunk_rows = _chunk_rows(subspaces, points.count, size)
        self._chunks = blocks_of(points.count, self._chunk_rows)
        self._launch = partial(kernels.launch, workspace)
        empty, clusters = partial(DeviceArray.empty, workspace), subspaces * size
        self._labels, self._ranks, self._order = (
            empty(subspaces * points.count, np.int32) for _ in range(3)
        )
        self._tallies = empty(clusters * self._chunks + subspaces + 4, np.int32)
        self._starts = empty(clusters, np.int32)
        self._means = empty(clusters * self._width, np.float64)
        self._placement = empty(3 * clusters, np.int32)
        self._results = Transfer(workspace, clusters * _result_bytes(self._width), parts=3)

    def _seeded(self, seeds: NDArray[np.float64]) -> None:
        raise NotImplementedError

    def _assign(self) -> None:
        raise NotImplementedError

    def _point_arguments(self) -> dict[str, Any]:
        arguments = row_arguments(self._points)
        del arguments["row_stride"], arguments["stride"]  # the points are packed
        unit = self._inv_norms is not None
        return arguments | {"inv_norms": self._inv_norms, "unit": unit, "width": self._width}

    def seed(self, points: NDArray[np.int32]) -> None:
        self.place(Placement(np.zeros_like(points), points, np.ones(points.shape, np.float32)))
        self._seeded(self.centroids())

    def place(self, placement: Placement) -> None:
        count, size = placement.donors.size, placement.donors.shape[1]
        parts = (placement.donors, placement.ranks, placement.weights)
        packed = np.stack([each.view(np.int32) for each in parts])
        self._workspace.upload(self._placement.pointer, packed)
        donors, ranks, weights = (
            DeviceArray(self._placement.pointer + at * each.nbytes, each.dtype, count)
            for at, each in enumerate(parts)
        )
        self._launch(
            "place_centroids", blocks_of(count, BLOCK_WARPS), **self._point_arguments(),
            old_size=self._size, size=size, subspaces=self.num_subspaces, donors=donors,
            ranks=ranks, weights=weights, starts=self._starts, order=self._order,
            means=self._centroids if placement.frozen else self._means, spherical=self._spherical,
            centroids=self._centroids,
        )  # fmt: skip
        self._size = size

    def centroids(self) -> NDArray[np.float64]:
        shape = (self.num_subspaces, self._size, self._width)
        return self._workspace.fetch(self._centroids.pointer, shape, np.float64)

    def step(self) -> Step:
        shape = (self.num_subspaces, self._size)
        clusters, bits = self.num_subspaces * self._size, _column_bits(self._width)
        slices = blocks_of(self._width, 1 << bits)
        sliced = (clusters * slices, np.float64)
        errors, improvements, counts = self._results.carve(sliced, sliced, (clusters, np.int32))
        self._assign()
        self._group_members(counts)
        self._launch(
            "find_means", clusters * slices, **self._point_arguments(),
            size=self._size, column_bits=bits, slices=slices, counts=counts, starts=self._starts,
            order=self._order, centroids=self._centroids, means=self._means, errors=errors,
            improvements=improvements,
        )  # fmt: skip
        *sums, members = self._results.download(errors, improvements, counts)
        self._workspace.wait()
        # With one slice, einsum would return a view of the reused buffer.
        totals = (np.einsum("pcs->pc", each.reshape(*shape, slices)).copy() for each in sums)
        return Step(members.reshape(shape).astype(np.int64), *totals)

    def _group_members(self, counts: DeviceArray) -> None:
        subspaces, size, chunks = self.num_subspaces, self._size, self._chunks
        tallies, cursors = self._tallies.carve(
            (subspaces * chunks * size, np.int32), (subspaces, np.int32)
        )
        self._workspace.fill(tallies.pointer, cursors.pointer + cursors.nbytes - tallies.pointer)
        sorting: dict[str, Any] = {
            "labels": self._labels, "count": self.num_points, "size": size, "chunks": chunks,
            "chunk_rows": self._chunk_rows, "tallies": tallies, "ranks": self._ranks,
        }  # fmt: skip
        self._launch("rank_members", subspaces * chunks, **sorting)
        self._launch(
            "count_members", blocks_of(subspaces * size, BLOCK_THREADS),
            subspaces=subspaces, size=size, chunks=chunks, tallies=tallies, cursors=cursors,
            counts=counts, starts=self._starts,
        )  # fmt: skip
        self._launch(
            "order_members", subspaces * chunks, **sorting, starts=self._starts, order=self._order
        )


class DevicePartitions(_DeviceClusters):
    def __init__(
        self, kernels: Kernels, workspace: Workspace, sample: DeviceRows, shape: ModelShape
    ) -> None:
        super().__init__(kernels, workspace, sample, 1, shape.num_partitions)
        self._shape, self._spherical = shape, shape.metric.by_dot
        self._table = CentroidTable(
            kernels, workspace, shape.num_partitions, shape.dimension, self._spherical
        )
        self._centroids = self._table.values
        self._rechecked, status = (
            DeviceArray.empty(workspace, sample.count, np.uint8) for _ in range(2)
        )
        self._assigner = Assigner(kernels, workspace, sample.count, shape.dimension)
        self._assigner.screen(sample, status, shape.metric)
        if shape.metric.by_direction:
            self._inv_norms = self._assigner.inv_norms

    def _seeded(self, seeds: NDArray[np.float64]) -> None:
        self._table.use_scaler(Scaler.fit(seeds, self._spherical))
        self._assigner.narrow(self._table)

    def _assign(self) -> None:
        self._table.refresh(self._size)
        self._assigner.assign(self._table, self._labels, self._rechecked)

    def rechecked(self) -> int:
        flags = self._workspace.fetch(self._rechecked.pointer, (self.num_points,), np.uint8)
        return int(np.count_nonzero(flags))

    def stored(self) -> NDArray[np.float64]:
        return np.asarray(self.centroids()[0])

    def adopt(self, centroids: NDArray[np.float64]) -> None:
        self._table.upload(centroids, self._shape.dtype)
        self._size = len(centroids)

    def assignment(self) -> NDArray[np.int32]:
        return self._workspace.fetch(self._labels.pointer, (self.num_points,), np.int32)

    def quantized_squares(self, points: NDArray[np.int32]) -> NDArray[np.float64]:
        out = DeviceArray.empty(self._workspace, len(points), np.float64)
        self._launch(
            "square_quantized", blocks_of(len(points), BLOCK_WARPS), **self.quantized_arguments(),
            chosen=DeviceArray.of(self._workspace, points, np.int32), num_chosen=len(points),
            out=out,
        )  # fmt: skip
        return self._workspace.fetch(out.pointer, (len(points),), np.float64)

    def codebook_clusters(self, points: NDArray[np.int32]) -> DeviceCodebook:
        count, dimension = len(points), self._shape.dimension
        out = DeviceArray.empty(self._workspace, count * dimension, np.float64)
        self._launch(
            "gather_quantized", count, **self.quantized_arguments(),
            chosen=DeviceArray.of(self._workspace, points, np.int32), scale=1.0, out=out,
            out_itemsize=out.dtype.itemsize,
        )  # fmt: skip
        rows = DeviceRows.packed(out.pointer, count, dimension, out.dtype)
        return DeviceCodebook(self._kernels, self._workspace, rows, self._shape.sub_spaces)

    def quantized_arguments(self) -> dict[str, Any]:
        """Return the arguments by which a kernel finds the vector that is quantized for a row."""
        metric = self._shape.metric
        return row_arguments(self._points) | {
            "inv_norms": self._inv_norms, "labels": self._labels, "centroids": self._centroids,
            "unit": metric.normalises, "residual": metric.codes_residuals,
        }  # fmt: skip


class DeviceCodebook(_DeviceClusters):
    def __init__(
        self, kernels: Kernels, workspace: Workspace, points: DeviceRows, spaces: SubSpaces
    ) -> None:
        super().__init__(kernels, workspace, points, spaces.count, spaces.size)
        self._table = CodeTable(kernels, workspace, spaces)
        self._centroids = self._table.values
        self._staged = DeviceArray.empty(workspace, staged_values(spaces, points.count), np.float32)
        self._none_repeated = np.zeros((spaces.count, spaces.size), bool)

    def _seeded(self, seeds: NDArray[np.float64]) -> None:
        self._table.use_scaler(Scaler.fit(seeds), self._none_repeated)

    def _assign(self) -> None:
        self._table.refresh(self._size)
        self._table.assign(self._points, self._labels, self._staged)
