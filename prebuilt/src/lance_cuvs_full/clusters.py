"""The k-means step, with cuVS assigning the points. Points and centroids are scaled."""

from __future__ import annotations

from typing import Any

import numpy as np
from cuvs.cluster import kmeans
from numpy.typing import NDArray

from lance_cuvs.backends.cpu.clusters import split_members
from lance_cuvs.backends.cuda.launching import DeviceArray
from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.model import ModelShape
from lance_cuvs.numerics.scaler import Scaler
from lance_cuvs.numerics.screening import unit_rows
from lance_cuvs.runtime.device import DeviceRows
from lance_cuvs.training.kmeans import Placement, Step
from lance_cuvs_full import kernels
from lance_cuvs_full.arrays import allocated, refill
from lance_cuvs_full.crowding import ExactAssigner, is_crowded
from lance_cuvs_full.memory import transform_rows
from lance_cuvs_full.native import Resources


def find_means(
    workspace: Workspace, points: Any, labels: Any, bits: int, centroids: Any, sums: Any, used: int
) -> tuple[Step, NDArray[np.float64]]:
    """Return the step of the first `used` clusters, and their means' offsets from `centroids`.

    `centroids` are `(parts, clusters, width)`. `sums` is `(parts, clusters, width + 2)`, and takes
    the members' summed offsets, count and squares.
    """
    parts, size, width = sums.shape
    workspace.fill(sums.data.ptr, sums.nbytes)
    workspace.wait()
    kernels.run(
        "add_members", count=len(points), points=points, parts=parts, width=width - 2,
        labels=labels, label_bits=bits, size=size, centroids=centroids, sums=sums,
    )  # fmt: skip
    found = workspace.fetch(sums.data.ptr, sums.shape, np.float64)[:, :used]
    counts = found[..., -2].astype(np.int64)
    shifts = found[..., :-2] / np.maximum(counts, 1)[..., None]
    return Step(counts, found[..., -1], counts * np.vecdot(shifts, shifts)), shifts


def gather(workspace: Workspace, points: Any, rows: NDArray[Any], out: Any, *less: Any) -> Any:
    """Copy rows to the start of `out`, or their residuals if `less` is labels and centroids."""
    labels, centroids = less or (None, None)
    kernels.run(
        "gather_rows", count=len(rows), points=points, dimension=points.shape[1],
        chosen=DeviceArray.of(workspace, rows, np.int32), labels=labels, centroids=centroids,
        out=out,
    )  # fmt: skip
    return out[: len(rows)]


class CuvsPartitions:
    num_subspaces = 1
    _centroids: NDArray[np.float64]
    # What the last `step` found, for `place`.
    _host_labels: NDArray[np.int32]
    _means: NDArray[np.float64]

    def __init__(
        self,
        workspace: Workspace,
        resources: Resources,
        sample: DeviceRows,
        points: Any,
        scaler: Scaler,
        shape: ModelShape,
    ) -> None:
        self._workspace, self._resources, self._points = workspace, resources, points
        self._scaler, self._shape, self.num_points = scaler, shape, len(points)
        size, dimension = shape.num_partitions, shape.dimension
        self.labels = allocated(workspace, (len(points),), np.int32)
        self.on_device = allocated(workspace, (size, dimension), np.float32)
        self._members = allocated(workspace, (size, dimension), np.float32)
        self._sample, self._exact = sample, ExactAssigner(workspace, shape)
        self._sums = allocated(workspace, (size, dimension + 2), np.float64)

    def stored(self) -> NDArray[np.float64]:
        centroids = self._centroids / self._scaler.scale + self._scaler.centre
        largest = float(np.finfo(self._shape.dtype).max)
        return np.asarray(centroids.clip(-largest, largest).astype(self._shape.dtype), np.float64)

    def adopt(self, centroids: NDArray[np.float64]) -> None:
        self.adopt_scaled((centroids - self._scaler.centre) * self._scaler.scale)

    def adopt_scaled(self, centroids: NDArray[np.float64]) -> None:
        if self._shape.metric.by_dot:  # among unit centroids, nearest is largest product
            centre, scale = self._scaler.centre, self._scaler.scale
            centroids = (unit_rows(centroids / scale + centre) - centre) * scale
        self._centroids = centroids
        refill(self._workspace, self.on_device, centroids)

    def seed(self, points: NDArray[np.int32]) -> None:
        self.adopt_scaled(self._rows(points[0]))

    def centroids(self) -> NDArray[np.float64]:
        return self._centroids[None]

    def is_crowded(self) -> bool:
        return is_crowded(self._centroids)

    def assign(self) -> NDArray[np.int32]:
        if self.is_crowded():
            self._exact.use(self.stored())
            self._exact.assign(self._sample, self.labels)
        else:
            self._predict()
        return self.assignment()

    def assignment(self) -> NDArray[np.int32]:
        return self._workspace.fetch(self.labels.data.ptr, self.labels.shape, np.int32)

    def _predict(self) -> None:
        size, step = len(self._centroids), transform_rows(self._shape)
        parameters = kmeans.KMeansParams(n_clusters=size, hierarchical=True)
        for part in (slice(start, start + step) for start in range(0, self.num_points, step)):
            kmeans.predict(
                parameters, self._points[part], self.on_device[:size], labels=self.labels[part],
                resources=self._resources,
            )  # fmt: skip
        self._resources.sync()

    def step(self) -> Step:
        self._host_labels, size = self.assign(), len(self._centroids)
        sums = self._sums[None, :size]
        step, (shifts,) = find_means(
            self._workspace, self._points, self.labels, 32, self.on_device, sums, size
        )
        self._means = self._centroids.astype(np.float32) + shifts
        return step

    def place(self, placement: Placement) -> None:
        donors, weights = placement.donors[0], placement.weights[0]
        centroids = (self._centroids if placement.frozen else self._means)[donors]
        if (past := weights < 0).any():
            centroids[past] += weights[past, None] * (self._centroids - self._means)[past]
        if (slots := np.flatnonzero(weights > 0)).size:
            members = self._rows(split_members(placement, 0, self._host_labels, len(self._means)))
            centroids[slots] = members + (1 - weights[slots, None]) * (centroids[slots] - members)
        self.adopt_scaled(centroids)

    def _rows(self, points: NDArray[Any]) -> NDArray[np.float64]:
        found = gather(self._workspace, self._points, points, self._members)
        return self._workspace.fetch(found.data.ptr, found.shape, np.float32).astype(np.float64)
