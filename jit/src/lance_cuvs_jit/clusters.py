"""The k-means step on the GPU. Only a few numbers per cluster ever reach the host."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.backends.contract import Memory
from lance_cuvs.backends.frame import Frame
from lance_cuvs.backends.hubs import poll_bytes
from lance_cuvs.backends.kmeans import Placement, Step
from lance_cuvs.cuda.workspace import Workspace
from lance_cuvs.device import DeviceRows
from lance_cuvs.model import ModelShape
from lance_cuvs_jit.assigner import Assigner, CentroidTable, described
from lance_cuvs_jit.launcher import Kernels
from lance_cuvs_jit.quantizer import CodeTable, residuals_of
from lance_cuvs_jit.tiling import BLOCK_THREADS, BLOCK_WARPS, blocks_of, padded

_MAX_TALLIES = 1 << 24


def _chunk_rows(problems: int, points: int, size: int) -> int:
    """The counting sort's unit: short chunks are quick, but each needs a tally per cluster."""
    most_chunks = min(256, max(1, _MAX_TALLIES // (problems * size)))
    return max(1024, padded(blocks_of(points, most_chunks), 32))


def _column_bits(width: int) -> int:
    return min(5, (width - 1).bit_length())


def _result_bytes(width: int) -> int:
    """A cluster's count, and its error and gain in each slice of columns."""
    return 4 + 16 * blocks_of(width, 1 << _column_bits(width))


def training_memory(shape: ModelShape, rows: int, codebook_rows: int, threads: int) -> Memory:
    dimension, size = shape.dimension, shape.num_partitions
    sample = rows * (shape.row_bytes + 2) + Assigner.memory(rows, dimension)
    partitions = CentroidTable.memory(size, dimension) + _memory(1, rows, size, dimension)
    codebook = 8 * codebook_rows * (dimension + 1) + CodeTable.memory(shape)
    codebook += _memory(
        shape.sub_spaces.count, codebook_rows, shape.sub_spaces.size, shape.sub_spaces.width
    )
    model = 16 * (size + shape.sub_spaces.size) * dimension
    poll = poll_bytes(shape, rows)
    return Memory(host=model + 8 * rows + poll, device=sample + partitions + codebook + poll)


def _memory(problems: int, points: int, size: int, width: int) -> int:
    chunks = blocks_of(points, _chunk_rows(problems, points, size))
    return problems * (12 * points + size * (4 * chunks + 8 * width + 16 + _result_bytes(width)))


class _DeviceClusters:
    """Problem `p` is the `p`th run of columns of `points`. Subclasses own the centroids."""

    _centroids: int
    _gains = 0
    _spherical = False

    def __init__(
        self, kernels: Kernels, workspace: Workspace, points: DeviceRows, problems: int, size: int
    ) -> None:
        self._kernels, self._workspace, self._points = kernels, workspace, points
        self.num_problems, self.num_points = problems, points.count
        self._width, self._size = points.dimension // problems, 0
        self._chunk_rows = _chunk_rows(problems, points.count, size)
        self._chunks = blocks_of(points.count, self._chunk_rows)
        clusters = problems * size
        self._labels, self._ranks, self._order = (
            workspace.allocate(4 * problems * points.count) for _ in range(3)
        )
        self._tallies = workspace.allocate(4 * (clusters * self._chunks + problems))
        self._starts = workspace.allocate(4 * clusters)
        self._means = workspace.allocate(8 * clusters * self._width)
        self._placement = workspace.allocate(12 * clusters)
        self._host_results = workspace.pinned((clusters * _result_bytes(self._width),), np.uint8)
        self._results = workspace.allocate(self._host_results.nbytes)

    def _seeded(self, seeds: NDArray[np.float64]) -> None:
        raise NotImplementedError

    def _assign(self) -> None:
        raise NotImplementedError

    def _launch(self, name: str, blocks: int, *arguments: float) -> None:
        self._kernels.launch(self._workspace, name, blocks, *arguments)

    def _described(self) -> tuple[int, ...]:
        points = self._points
        matrix = (points.pointer, points.dtype.itemsize, points.count, points.dimension)
        return (*matrix, self._gains, int(self._gains != 0), self._width)

    def seed(self, points: NDArray[np.int32]) -> None:
        self.place(Placement(np.zeros_like(points), points, np.ones(points.shape, np.float32)))
        self._seeded(self.centroids())

    def place(self, placement: Placement) -> None:
        count, size = placement.donors.size, placement.donors.shape[1]
        packed = np.stack([placement.donors, placement.ranks, placement.weights.view(np.int32)])
        self._workspace.upload(self._placement, packed)  # pageable, so copied before this returns
        donors, ranks, weights = (self._placement + 4 * count * part for part in range(3))
        means = self._centroids if placement.frozen else self._means
        self._launch(
            "place_centroids", blocks_of(count, BLOCK_WARPS),
            *self._described(), self._size, size, self.num_problems, donors, ranks, weights,
            self._starts, self._order, means, int(self._spherical), self._centroids,
        )  # fmt: skip
        self._size = size

    def centroids(self) -> NDArray[np.float64]:
        shape = (self.num_problems, self._size, self._width)
        return self._workspace.fetch(self._centroids, shape, np.float64)

    def step(self) -> Step:
        shape = (self.num_problems, self._size)
        clusters, bits = self.num_problems * self._size, _column_bits(self._width)
        slices = blocks_of(self._width, 1 << bits)
        errors, gains, counts = (self._results + at * clusters * slices for at in (0, 8, 16))
        self._assign()
        self._group_members(counts)
        self._launch(
            "find_means", clusters * slices,
            *self._described(), self._size, bits, slices, counts, self._starts, self._order,
            self._centroids, self._means, errors, gains,
        )  # fmt: skip
        results = self._host_results[: clusters * _result_bytes(self._width)]
        self._workspace.download(results, self._results)
        self._workspace.wait()
        sums = np.einsum(
            "kpcs->kpc", results[: -4 * clusters].view(np.float64).reshape(2, *shape, -1)
        )
        sums = sums.copy()  # with one slice, einsum returns a view of the reused buffer
        return Step(results[-4 * clusters :].view(np.int32).reshape(shape).astype(np.int64), *sums)

    def _group_members(self, counts: int) -> None:
        problems, size, chunks = self.num_problems, self._size, self._chunks
        sorting = (self._labels, self.num_points, size, chunks, self._chunk_rows, self._tallies)
        tally_bytes = 4 * problems * chunks * size
        self._workspace.zero(self._tallies, tally_bytes + 4 * problems)
        self._launch("rank_members", problems * chunks, *sorting, self._ranks)
        self._launch(
            "count_members", blocks_of(problems * size, BLOCK_THREADS),
            problems, size, chunks, self._tallies, self._tallies + tally_bytes, counts,
            self._starts,
        )  # fmt: skip
        self._launch(
            "order_members", problems * chunks, *sorting, self._ranks, self._starts, self._order
        )


class DevicePartitions(_DeviceClusters):
    def __init__(
        self, kernels: Kernels, workspace: Workspace, sample: DeviceRows, shape: ModelShape
    ) -> None:
        super().__init__(kernels, workspace, sample, 1, shape.num_partitions)
        self._shape, self._spherical = shape, shape.metric is Metric.DOT
        self._table = CentroidTable(
            kernels, workspace, shape.num_partitions, shape.dimension, self._spherical
        )
        self._centroids = self._table.values
        self._rechecked = workspace.allocate(sample.count)
        self._assigner = Assigner(kernels, workspace, sample.count, shape.dimension)
        self._assigner.screen(sample, workspace.allocate(sample.count), shape.metric)
        if shape.metric is not Metric.L2:
            self._gains = self._assigner.gains

    def _seeded(self, seeds: NDArray[np.float64]) -> None:
        self._table.use_frame(Frame.around(seeds, self._spherical))
        self._assigner.narrow(self._table)

    def _assign(self) -> None:
        self._table.refresh(self._size)
        self._assigner.assign(self._table, self._labels, self._rechecked)

    def rechecked(self) -> int:
        flags = self._workspace.fetch(self._rechecked, (self.num_points,), np.uint8)
        return int(np.count_nonzero(flags))

    def rows(self, points: NDArray[np.int32]) -> NDArray[np.float64]:
        whole = (*described(self._points), self._gains, 0, 0, int(self._gains != 0), 0)
        found = self._gather(whole, points)
        return self._workspace.fetch(found.pointer, (found.count, found.dimension), np.float64)

    def adopt(self, centroids: NDArray[np.float64]) -> None:
        rounded = centroids.astype(self._shape.dtype).astype(np.float64)
        self._workspace.upload(self._centroids, rounded)  # pageable, so copied before this returns

    def codebook_clusters(self, points: NDArray[np.int32]) -> DeviceCodebook:
        shape = self._shape
        rows = residuals_of(self._points, shape.metric, self._gains, self._labels, self._centroids)
        return DeviceCodebook(self._kernels, self._workspace, self._gather(rows, points), shape)

    def _gather(self, rows: tuple[int, ...], points: NDArray[np.int32]) -> DeviceRows:
        count, dimension = len(points), self._shape.dimension
        pointer = self._workspace.allocate(8 * count * dimension)
        self._launch(
            "gather_quantized", count, *rows, self._workspace.holding(points, np.int32), pointer
        )
        return DeviceRows.packed(pointer, count, dimension, np.dtype(np.float64))


class DeviceCodebook(_DeviceClusters):
    def __init__(
        self, kernels: Kernels, workspace: Workspace, points: DeviceRows, shape: ModelShape
    ) -> None:
        super().__init__(kernels, workspace, points, shape.sub_spaces.count, shape.sub_spaces.size)
        self._table = CodeTable(kernels, workspace, shape)
        self._centroids = self._table.values
        self._none_repeated = np.zeros((shape.sub_spaces.count, shape.sub_spaces.size), bool)

    def _seeded(self, seeds: NDArray[np.float64]) -> None:
        self._table.use_frame(Frame.around(seeds), self._none_repeated)

    def _assign(self) -> None:
        self._table.refresh(self._size)
        self._table.assign(self._points, self._labels)
