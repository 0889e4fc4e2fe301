"""Training on cuVS's balanced k-means, followed by plain passes that cuVS assigns.

The balanced kind is quick, but alone it left recall on GPT-2's embeddings 0.02 to 0.03 lower.
"""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np
from cuvs.cluster import kmeans
from cuvs.neighbors import ivf_pq
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.backends.contract import Trained, TrainingOptions
from lance_cuvs.backends.frame import Frame
from lance_cuvs.backends.screening import unit_rows
from lance_cuvs.cuda.sample import DeviceSample
from lance_cuvs.cuda.workspace import Workspace, open_workspace
from lance_cuvs.device import DeviceRows
from lance_cuvs.model import Model, ModelShape
from lance_cuvs_full import kernels, native
from lance_cuvs_full.arrays import FARTHEST_CENTROID, Framing, holding, reporting_failures, view
from lance_cuvs_full.memory import transform_rows

_LANDMARKS = 32
_BALANCED_ITERATIONS = 10
_CODEBOOK_ITERATIONS = 2
_CODEBOOK_PASSES = 25
_OPERATIONS_FOR_PASSES = 2.5e12  # about a tenth of a second on an H100


class CuvsTrainer(DeviceSample):
    def train(self, rows: int, options: TrainingOptions) -> Trained:
        def run() -> Trained:
            with open_workspace(self.device) as workspace, reporting_failures("training"):
                return _Training(workspace, self.rows.slice(0, rows), self.shape, options).run()

        # On the main thread the bindings would take over Ctrl-C, and swallow it.
        with ThreadPoolExecutor(1, "lance-cuvs-train") as pool:
            trained = pool.submit(run).result()
        for stage in trained.iterations:
            options.progress(stage, options.max_iters, options.max_iters)
        return trained


class _Training:
    """Points, centroids and codewords are in a frame until the model is made."""

    def __init__(
        self, workspace: Workspace, sample: DeviceRows, shape: ModelShape, options: TrainingOptions
    ) -> None:
        self._workspace, self._sample, self._shape, self._options = (
            workspace,
            sample,
            shape,
            options,
        )
        self._framed = workspace.allocate(4 * sample.count * shape.dimension)
        self._labels = view(workspace.allocate(4 * sample.count), (sample.count,), np.int32)
        clusters = max(shape.num_partitions, shape.num_codes)
        self._sums = workspace.allocate(8 * clusters * (shape.dimension + shape.num_sub_vectors))
        self._iterations: dict[str, int] = {}

    def run(self) -> Trained:
        shape, marks = self._shape, [time.perf_counter()]
        self._resources = native.resources_on(self._workspace)
        try:
            frame, points = self._in_frame(unit=shape.metric is not Metric.L2)
            framed_centroids = self._partitions(frame, points)
            centroids = framed_centroids / frame.scale + frame.centre
            marks.append(time.perf_counter())
            if shape.metric is Metric.DOT:  # codes are of the vectors, not of residuals
                frame, points = self._in_frame(unit=False)
                codebook = self._codebook(points, None) / frame.scale
                codebook += frame.centre.reshape(shape.num_sub_vectors, 1, -1)
            else:
                codebook = self._codebook(points, framed_centroids) / frame.scale
            marks.append(time.perf_counter())
        finally:
            del self._resources  # while their context and stream exist
        labels = self._workspace.fetch(self._labels.data.ptr, self._labels.shape, np.int32)
        return Trained(
            Model(shape.metric, centroids, codebook).stored_as(shape.dtype),
            np.bincount(labels, minlength=shape.num_partitions),
            self._iterations,
            dict(zip(self._iterations, np.diff(marks).tolist(), strict=True)),
        )

    def _in_frame(self, unit: bool) -> tuple[Frame, Any]:
        sample, workspace = self._sample, self._workspace
        picks = np.linspace(0, sample.count - 1, _LANDMARKS).astype(int).tolist()
        starts = [sample.slice(row, row + 1).pointer for row in picks]
        rows = np.stack([workspace.fetch(at, (sample.dimension,), sample.dtype) for at in starts])
        frame = Frame.around((unit_rows(rows) if unit else rows)[None])
        framing = Framing.of(
            workspace, frame.centre, frame.scale, normalize=unit, clamp=FARTHEST_CENTROID
        )
        return frame, framing.apply(sample, self._framed)

    def _partitions(self, frame: Frame, points: Any) -> NDArray[np.float64]:
        """Also leaves the sample's labels in place."""
        shape, most = self._shape, self._options.max_iters
        balanced = min(most, _BALANCED_ITERATIONS)
        # This build's codebook is thrown away, so it is the smallest that cuVS will make.
        centroids, _ = self._build(points, shape.num_partitions, 8 // shape.num_bits, balanced, 4)
        affordable = int(_OPERATIONS_FOR_PASSES / (2 * points.size * shape.num_partitions))
        passes = min(most - balanced, affordable)
        self._iterations["train_ivf"] = balanced + passes
        on_device, step = holding(self._workspace, centroids), transform_rows(shape)
        parameters = kmeans.KMeansParams(n_clusters=shape.num_partitions, hierarchical=True)
        for done in range(passes + 1):
            if done:
                centroids = self._means(points, self._labels, centroids[None])[0]
            if shape.metric is Metric.DOT:  # among unit centroids, nearest is largest product
                directions = unit_rows(centroids / frame.scale + frame.centre)
                centroids = (directions - frame.centre) * frame.scale
            self._refill(on_device, centroids)
            for part in (slice(start, start + step) for start in range(0, len(points), step)):
                kmeans.predict(
                    parameters, points[part], on_device, labels=self._labels[part],
                    resources=self._resources,
                )  # fmt: skip
            native.wait(self._resources)
        return centroids

    def _codebook(self, points: Any, centroids: NDArray[np.float64] | None) -> NDArray[np.float64]:
        shape, workspace, options = self._shape, self._workspace, self._options
        count, dimension = options.codebook_rows, shape.dimension
        chosen = np.random.default_rng(options.seed).choice(len(points), count, replace=False)
        residuals = view(workspace.allocate(4 * count * dimension), (count, dimension), np.float32)
        kernels.run(
            "gather_residuals", count, points.data.ptr, dimension,
            workspace.holding(chosen, np.int32), self._labels.data.ptr,
            0 if centroids is None else workspace.holding(centroids, np.float32), residuals.data.ptr,
        )  # fmt: skip
        balanced = min(options.max_iters, _CODEBOOK_ITERATIONS)
        per_code = -(-count // shape.num_codes)
        mean, codebook = self._build(residuals, 1, shape.num_sub_vectors, balanced, per_code)
        codebook += mean.reshape(shape.num_sub_vectors, 1, -1)
        passes = min(options.max_iters - balanced, _CODEBOOK_PASSES)
        self._iterations["train_pq"] = balanced + passes

        parts = [holding(workspace, each) for each in native.index_parts(0 * mean, codebook)]
        zeros = view(workspace.allocate(4 * count), (count,), np.uint32)
        codes = view(
            workspace.allocate(count * shape.code_bytes), (count, shape.code_bytes), np.uint8
        )
        with native.precomputed_index(self._resources, shape.num_bits, *parts) as index:
            for _ in range(passes):
                native.transform(self._resources, index, residuals, zeros, codes)
                codebook = self._means(residuals, codes, codebook)
                self._refill(parts[0], codebook.swapaxes(1, 2))  # the index only borrows it
        return codebook

    def _build(
        self, points: Any, partitions: int, sub_vectors: int, iterations: int, rows_per_code: int
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        parameters = ivf_pq.IndexParams(
            n_lists=partitions,
            pq_dim=sub_vectors,
            pq_bits=self._shape.num_bits,
            kmeans_n_iters=iterations,
            kmeans_trainset_fraction=1.0,
            max_train_points_per_pq_code=rows_per_code,
            add_data_on_build=False,
        )
        index = ivf_pq.build(parameters, points)
        # `index.centers` is a view whose strides the bindings report wrongly.
        centroids = cupy.asarray(index.centers_padded).get()[:, : points.shape[1]]
        codebook = cupy.asarray(index.pq_centers).get().swapaxes(1, 2)
        return centroids.astype(np.float64), codebook.astype(np.float64)

    def _means(self, points: Any, labels: Any, old: NDArray[np.float64]) -> NDArray[np.float64]:
        """`old` is `(parts, clusters, width)`; an empty cluster keeps its place."""
        parts, size, width = old.shape
        self._workspace.zero(self._sums, 8 * parts * size * (width + 1))
        self._workspace.wait()
        bits = 32 if labels is self._labels else self._shape.num_bits
        kernels.run(
            "add_members", len(points), points.data.ptr, parts, width, labels.data.ptr, bits, size,
            self._sums,
        )  # fmt: skip
        sums = self._workspace.fetch(self._sums, (parts, size, width + 1), np.float64)
        return np.divide(sums[..., :-1], sums[..., -1:], out=old.copy(), where=sums[..., -1:] > 0)

    def _refill(self, on_device: Any, values: NDArray[np.float64]) -> None:
        self._workspace.upload(on_device.data.ptr, np.ascontiguousarray(values, np.float32))
        self._workspace.wait()
