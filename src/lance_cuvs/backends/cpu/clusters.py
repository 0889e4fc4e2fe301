"""The k-means step on the host. No result depends on the number of threads."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import ModelShape
from lance_cuvs.numerics.arrays import Floats, slices, sub_vectors
from lance_cuvs.numerics.nearest import Nearest, strides_of
from lance_cuvs.numerics.scaler import Scaler
from lance_cuvs.numerics.screening import inverse_norms, unit_rows
from lance_cuvs.runtime.threads import Threads
from lance_cuvs.training.kmeans import Placement, Step

VALUES_PER_TASK = 1 << 19
# A task lasts from a millisecond, which repays handing it out, to a tenth of a second, for Ctrl-C.
_FEWEST_PRODUCTS_PER_TASK, _MOST_PRODUCTS_PER_TASK = 1 << 25, 1 << 32


def split_members(
    placement: Placement, subspace: int, labels: NDArray[np.integer], size: int
) -> NDArray[np.intp]:
    """Return the member that each split of a subspace names, from labels of `size` clusters."""
    splits = subspace, placement.weights[subspace] > 0
    donors, is_donor = placement.donors[splits], np.zeros(size, bool)
    is_donor[donors] = True
    rows = np.flatnonzero(is_donor[labels])
    labels = labels[rows].astype(np.min_scalar_type(size - 1))  # radix-sorted
    order = np.argsort(labels, kind="stable")
    firsts = labels[order].searchsorted(donors.astype(labels.dtype))
    return rows[order[firsts + placement.ranks[splits]]]


class _HostClusters:
    """K-means clusters of `(subspaces, points, width)` points on the host."""

    _centroids: NDArray[np.float64]
    _means: NDArray[np.float64]
    """The cluster means that the last `step` found, for `place`."""
    _inv_norms: NDArray[np.float64] | None = None
    """The factors that scale the points to unit length, or None to leave them as they are."""
    _by_dot = False

    def __init__(self, points: Floats, threads: Threads) -> None:
        self.num_subspaces, self.num_points, self._width = points.shape
        self._points, self._threads = points, threads
        self._task_rows = max(1, VALUES_PER_TASK // self._width)
        self._labels = np.zeros(points.shape[:2], np.uint32)
        self._rechecked = 0

    def _values(
        self, subspaces: NDArray[np.integer] | int, rows: NDArray[np.integer]
    ) -> NDArray[np.float64]:
        values = self._points[subspaces, rows].astype(np.float64, copy=False)
        return values if self._inv_norms is None else values * self._inv_norms[rows, None]

    def _inv_norms_of(self, rows: slice) -> NDArray[np.float64] | None:
        return None if self._inv_norms is None else self._inv_norms[rows]

    def _finished(self, centroids: NDArray[np.float64]) -> NDArray[np.float64]:
        return centroids

    def seed(self, points: NDArray[np.int32]) -> None:
        seeds = self._values(np.arange(self.num_subspaces)[:, None], points)
        self._centroids = self._finished(seeds)

    def centroids(self) -> NDArray[np.float64]:
        return self._centroids

    def _nearest(self) -> Nearest:
        return Nearest(self._centroids, self._by_dot)

    def _assign(self, then: Callable[[slice], object]) -> None:
        """Label every point, and call `then` with each run of labelled rows, in order."""
        nearest, per_row = self._nearest(), self._centroids[0].size + 32 * self._width

        def assign(task: tuple[int, slice]) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
            subspace, rows = task
            return nearest.find(
                self._points[subspace, None, rows], self._inv_norms_of(rows), subspace
            )

        share = self.num_subspaces * self.num_points * per_row // self._threads.count + per_row
        products = min(max(share, _FEWEST_PRODUCTS_PER_TASK), _MOST_PRODUCTS_PER_TASK)
        parts = slices(self.num_points, max(products // per_row, 64))
        tasks, self._rechecked = [*product(range(self.num_subspaces), parts)], 0
        # Copied here, because a task that did so would queue for the GIL twice more.
        for task, (labels, settled) in zip(tasks, self._threads.map(assign, tasks), strict=True):
            self._labels[task] = labels[0]
            self._rechecked += int(np.count_nonzero(settled))
        then(slice(None))

    def step(self) -> Step:
        counts = np.zeros(self._centroids.shape[:2], np.int64)
        shifts, errors = np.zeros(self._centroids.shape), np.zeros(counts.shape)
        self._assign(partial(self._add_members, counts, shifts, errors))
        improvements = np.empty(counts.shape)

        def finish(part: slice) -> None:
            shift = shifts[:, part]
            shift /= np.maximum(counts[:, part, None], 1)
            improvements[:, part] = counts[:, part] * np.vecdot(shift, shift)
            shift += self._centroids[:, part]

        self._in_parts(finish, counts.shape[1])
        self._means = shifts
        return Step(counts, errors, improvements)

    def _add_members(
        self, counts: NDArray[np.int64], shifts: Floats, errors: Floats, rows: slice
    ) -> None:
        """Add points to their clusters' sums. Tasks split by cluster, so sums keep point order."""
        from lance_cuvs.numerics import kernels
        from lance_cuvs.numerics.compiler import run

        points, size = self._points[:, rows], counts.shape[1]

        def add(task: tuple[int, slice]) -> None:
            subspace, clusters = task
            run(
                kernels.add_members, points=points[subspace], row_stride=strides_of(points)[1],
                count=points.shape[1], width=self._width, inv_norms=self._inv_norms_of(rows),
                labels=self._labels[subspace, rows], first=clusters.start, last=clusters.stop,
                centroids=self._centroids[subspace], counts=counts[subspace],
                shifts=shifts[subspace], errors=errors[subspace],
            )  # fmt: skip

        ranges = min(self._threads.count // self.num_subspaces, points[0].size // VALUES_PER_TASK)
        parts = [*slices(size, -(-size // max(ranges, 1)))]
        self._threads.map(add, product(range(self.num_subspaces), parts))

    def place(self, placement: Placement) -> None:
        means = self._centroids if placement.frozen else self._means
        centroids = np.empty((*placement.donors.shape, self._width))
        members = np.zeros(placement.donors.shape, np.intp)

        def find(subspace: int) -> None:
            found = split_members(placement, subspace, self._labels[subspace], means.shape[1])
            members[subspace, placement.weights[subspace] > 0] = found

        self._threads.map(find, np.flatnonzero((placement.weights > 0).any(axis=1)).tolist())

        def place(part: slice) -> None:
            weights = placement.weights[:, part].astype(np.float64)
            placed = means[np.arange(self.num_subspaces)[:, None], placement.donors[:, part]]
            if (weights < 0).any():
                placed += weights.clip(max=0)[:, :, None] * (self._centroids[:, part] - placed)
            splits = np.nonzero(weights > 0)
            values = self._values(splits[0], members[:, part][splits])
            placed[splits] = values + (1 - weights[splits][:, None]) * (placed[splits] - values)
            centroids[:, part] = self._finished(placed)

        self._in_parts(place, centroids.shape[1])
        self._centroids = centroids

    def _in_parts(self, work: Callable[[slice], None], size: int) -> None:
        self._threads.map(work, slices(size, max(self._task_rows // self.num_subspaces, 1)))


class HostPartitions(_HostClusters):
    def __init__(self, sample: Floats, shape: ModelShape, threads: Threads) -> None:
        super().__init__(sample[None], threads)
        self._shape, self._by_dot = shape, shape.metric.by_dot
        if shape.metric.by_direction:
            blocks = [sample[rows] for rows in slices(len(sample), self._task_rows)]
            self._inv_norms = np.concatenate(threads.map(inverse_norms, blocks))

    def _finished(self, centroids: NDArray[np.float64]) -> NDArray[np.float64]:
        if self._by_dot:
            centroids = unit_rows(centroids)
        largest = float(np.finfo(self._shape.dtype).max)  # which an overshoot could pass
        return centroids.clip(-largest, largest).astype(self._shape.dtype).astype(np.float64)

    def stored(self) -> NDArray[np.float64]:
        return np.asarray(self._centroids[0])

    def adopt(self, centroids: NDArray[np.float64]) -> None:
        self._centroids = np.ascontiguousarray(self._finished(centroids[None]))

    def rechecked(self) -> int:
        return self._rechecked

    def assignment(self) -> NDArray[np.uint32]:
        return np.asarray(self._labels[0])

    def quantized(self, rows: NDArray[np.int32]) -> NDArray[np.float64]:
        if self._by_dot:
            return self._points[0, rows].astype(np.float64)
        return np.asarray(self._values(0, rows) - self._centroids[0, self._labels[0, rows]])

    def quantized_squares(self, points: NDArray[np.int32]) -> NDArray[np.float64]:
        def measure(part: slice) -> NDArray[np.float64]:
            values = self.quantized(points[part])
            return np.asarray(np.vecdot(values, values))

        return np.concatenate(self._threads.map(measure, slices(len(points), self._task_rows)))

    def codebook_clusters(self, points: NDArray[np.int32]) -> HostCodebook:
        spaces = self._shape.sub_spaces
        quantized = np.empty((spaces.count, len(points), spaces.width))

        def fill(part: slice) -> None:
            quantized[:, part] = sub_vectors(self.quantized(points[part]), spaces.count)

        self._threads.map(fill, slices(len(points), self._task_rows))
        return HostCodebook(quantized, self._threads)


class HostCodebook(_HostClusters):
    _scaler: Scaler
    """The scaler, fitted to the seeds."""

    def seed(self, points: NDArray[np.int32]) -> None:
        super().seed(points)
        self._scaler = Scaler.fit(self._centroids)

    def _nearest(self) -> Nearest:
        """Return an inexact search: which of two nearly tied codewords wins does not matter."""
        return Nearest(self._centroids, scaler=self._scaler, is_exact=False)
