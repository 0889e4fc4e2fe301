"""The k-means step on the host."""

from __future__ import annotations

from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.arrays import runs, sub_vectors
from lance_cuvs.backends.cpu.nearest import Nearest
from lance_cuvs.backends.kmeans import Placement, Step
from lance_cuvs.backends.screening import unit_rows
from lance_cuvs.model import Floats, ModelShape

# Tasks are cut by size alone, so that sums do not depend on the number of threads.
VALUES_PER_TASK = 1 << 19
_VALUES_IN_A_LONG_RUN = 8192  # reduceat goes column by column, and is 8 times slower on long runs


class _HostClusters:
    """Points are `(problems, points, width)`."""

    def __init__(self, points: Floats, pool: Executor) -> None:
        self.num_problems, self.num_points, width = points.shape
        self._points = points
        self._pool = pool
        self._task_rows = max(1, VALUES_PER_TASK // width)
        self._labels = np.zeros(points.shape[:2], np.uint32)
        self._order = np.empty(points.shape[:2], np.int32)

    def _values(self, problem: int, rows: NDArray[np.integer]) -> NDArray[np.float64]:
        return self._points[problem].take(rows, axis=0).astype(np.float64, copy=False)

    def _finished(self, centroids: NDArray[np.float64]) -> NDArray[np.float64]:
        return centroids

    def _assign(self) -> None:
        raise NotImplementedError

    def seed(self, points: NDArray[np.int32]) -> None:
        chosen = [self._values(problem, rows) for problem, rows in enumerate(points)]
        self._centroids = self._finished(np.stack(chosen))

    def centroids(self) -> NDArray[np.float64]:
        return self._centroids

    def step(self) -> Step:
        self._assign()
        counts = np.stack(list(self._pool.map(self._sort, range(self.num_problems))))
        self._starts = np.cumsum(counts, axis=1) - counts
        shifts, errors = np.zeros_like(self._centroids), np.zeros(counts.shape)
        tasks = [
            (problem, part)
            for problem in range(self.num_problems)
            for part in runs(self.num_points, self._task_rows)
        ]
        for problem, present, sums, squares in self._pool.map(self._sum, tasks):
            shifts[problem, present] += sums
            errors[problem, present] += squares
        shifts /= np.maximum(counts, 1)[:, :, None]
        self._means = self._centroids + shifts
        return Step(counts, errors, counts * np.vecdot(shifts, shifts))

    def _sort(self, problem: int) -> NDArray[np.int64]:
        size = self._centroids.shape[1]
        labels = self._labels[problem].astype(np.min_scalar_type(size - 1))  # radix-sorted
        self._order[problem] = np.argsort(labels, kind="stable")
        return np.bincount(labels, minlength=size)

    def _sum(self, task: tuple[int, slice]) -> tuple[int, NDArray[np.uint32], Floats, Floats]:
        problem, part = task
        rows = self._order[problem, part]
        labels = self._labels[problem].take(rows)
        # Offsets from the centroid keep their precision however far away the origin is.
        offsets = self._values(problem, rows)
        offsets -= self._centroids[problem].take(labels, axis=0)
        firsts = np.flatnonzero(np.r_[True, labels[1:] != labels[:-1]])
        squares = np.add.reduceat(np.einsum("rw,rw->r", offsets, offsets), firsts)
        if offsets.size < _VALUES_IN_A_LONG_RUN * len(firsts):
            sums = np.add.reduceat(offsets, firsts)
        else:
            sums = np.stack([np.einsum("rw->w", run) for run in np.split(offsets, firsts[1:])])
        return problem, labels[firsts], sums, squares

    def place(self, placement: Placement) -> None:
        means = self._centroids if placement.frozen else self._means
        centroids = means[np.arange(self.num_problems)[:, None], placement.donors]
        if (past := placement.weights < 0).any():
            centroids[past] += placement.weights[past, None] * (self._centroids - means)[past]
        for problem in np.flatnonzero((placement.weights > 0).any(axis=1)).tolist():
            slots = np.flatnonzero(placement.weights[problem] > 0)
            firsts = self._starts[problem, placement.donors[problem, slots]]
            rows = self._order[problem, firsts + placement.ranks[problem, slots]]
            members = self._values(problem, rows)
            rest = 1 - placement.weights[problem, slots, None].astype(np.float64)
            centroids[problem, slots] = members + rest * (centroids[problem, slots] - members)
        self._centroids = self._finished(centroids)


class HostPartitions(_HostClusters):
    def __init__(self, sample: Floats, shape: ModelShape, pool: Executor) -> None:
        super().__init__(sample[None], pool)
        self._shape = shape
        self._rechecked = 0

    def _values(self, problem: int, rows: NDArray[np.integer]) -> NDArray[np.float64]:
        values = super()._values(problem, rows)
        return values if self._shape.metric is Metric.L2 else unit_rows(values)

    def _finished(self, centroids: NDArray[np.float64]) -> NDArray[np.float64]:
        if self._shape.metric is Metric.DOT:
            centroids = unit_rows(centroids)
        largest = float(np.finfo(self._shape.dtype).max)  # which an overshoot could pass
        return centroids.clip(-largest, largest).astype(self._shape.dtype).astype(np.float64)

    def _assign(self) -> None:
        nearest = Nearest(self._centroids, by_dot=self._shape.metric is Metric.DOT)

        def assign(rows: slice) -> int:
            points = self._points[:, rows]
            if self._shape.metric is Metric.COSINE:
                points = unit_rows(points)
            self._labels[:, rows], settled = nearest.find(points)
            return int(settled.sum())

        self._rechecked = sum(self._pool.map(assign, runs(self.num_points, self._task_rows)))

    def stored(self) -> NDArray[np.float64]:
        return np.asarray(self._centroids[0])

    def adopt(self, centroids: NDArray[np.float64]) -> None:
        self._centroids = self._finished(centroids[None])

    def rechecked(self) -> int:
        return self._rechecked

    @property
    def labels(self) -> NDArray[np.uint32]:
        return np.asarray(self._labels[0])

    def quantized(self, rows: NDArray[np.int32]) -> NDArray[np.float64]:
        if self._shape.metric is Metric.DOT:
            return self._points[0, rows].astype(np.float64)
        return np.asarray(self._values(0, rows) - self._centroids[0, self._labels[0, rows]])

    def quantized_squares(self, points: NDArray[np.int32]) -> NDArray[np.float64]:
        def measure(part: slice) -> NDArray[np.float64]:
            values = self.quantized(points[part])
            return np.asarray(np.vecdot(values, values))

        return np.concatenate([*self._pool.map(measure, runs(len(points), self._task_rows))])

    def codebook_clusters(self, points: NDArray[np.int32]) -> HostCodebook:
        spaces = self._shape.sub_spaces
        quantized = np.empty((spaces.count, len(points), spaces.width))

        def fill(part: slice) -> None:
            quantized[:, part] = sub_vectors(self.quantized(points[part]), spaces.count)

        list(self._pool.map(fill, runs(len(points), self._task_rows)))
        return HostCodebook(quantized, self._pool)


class HostCodebook(_HostClusters):
    """Assigns in float32: which of two nearly tied codewords a point pulls on does not matter."""

    def seed(self, points: NDArray[np.int32]) -> None:
        super().seed(points)
        nearest, (problems, count, width) = Nearest(self._centroids), self._points.shape
        self._frame = nearest.frame
        self._narrow = np.empty((problems, count, width + 1), np.float32)
        length = max(1, self._task_rows // problems)

        def narrow(rows: slice) -> None:
            self._narrow[:, rows] = nearest.narrowed(self._points[:, rows])

        list(self._pool.map(narrow, runs(count, length)))

    def _assign(self) -> None:
        nearest = Nearest(self._centroids, frame=self._frame)

        def assign(problem: int) -> None:
            self._labels[problem] = nearest.guess(problem, self._narrow[problem])

        list(self._pool.map(assign, range(self.num_problems)))
