"""Training. cuVS finds every nearest centroid, and its balanced k-means makes the first guess."""

from __future__ import annotations

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import cupy
import numpy as np
from cuvs.neighbors import ivf_pq
from numpy.typing import NDArray

from lance_cuvs.backends.cuda.launching import DeviceArray
from lance_cuvs.backends.cuda.sample import DeviceSample
from lance_cuvs.backends.cuda.workspace import Workspace, open_workspace
from lance_cuvs.model import ModelShape
from lance_cuvs.numerics.scaler import EXAMPLES, Scaler
from lance_cuvs.numerics.screening import unit_rows
from lance_cuvs.runtime.device import DeviceRows
from lance_cuvs.training.contract import Trained, TrainingOptions
from lance_cuvs.training.evenness import even_out
from lance_cuvs.training.kmeans import repair
from lance_cuvs.training.stages import fit_codewords, fit_partitions, serve_hubs
from lance_cuvs.training.weighting import codebook_points
from lance_cuvs_full import kernels, native
from lance_cuvs_full.arrays import (
    FARTHEST_CENTROID,
    DeviceScaler,
    allocated,
    device_copy,
    reporting_failures,
)
from lance_cuvs_full.clusters import CuvsPartitions, gather
from lance_cuvs_full.codebook import open_codebook

_BALANCED_ITERATIONS = 10
# An iteration this size takes an H100 about 10 ms, so the shared loop is affordable. With few
# partitions it is also needed: balanced k-means alone lost 0.02 of recall on GPT-2's embeddings.
_OPERATIONS_FOR_THE_LOOP = 2.5e11


class CuvsTrainer(DeviceSample):
    """A training sample on the GPU, from which cuVS trains a model."""

    @contextmanager
    def partitions(self, rows: int, size: int, threads: int) -> Iterator[CuvsPartitions]:
        sample, shape = self.rows.slice(0, rows), replace(self.shape, num_partitions=size)
        with open_workspace(self.device) as workspace, reporting_failures("training"):
            room = workspace.allocate(4 * rows * shape.dimension)
            scaler, points = _scaled_rows(workspace, sample, room, unit=shape.metric.by_direction)
            resources = native.resources_on(workspace)
            yield CuvsPartitions(workspace, resources, sample, points, scaler, shape)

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


def _scaled_rows(
    workspace: Workspace, sample: DeviceRows, room: int, unit: bool
) -> tuple[Scaler, Any]:
    """Scale the sample into `room`, as unit rows if `unit`; return the scaler and the points."""
    picks = np.linspace(0, sample.count - 1, EXAMPLES).astype(int).tolist()
    starts = [sample.slice(row, row + 1).pointer for row in picks]
    rows = np.stack([workspace.fetch(at, (sample.dimension,), sample.dtype) for at in starts])
    scaler = Scaler.fit((unit_rows(rows) if unit else rows)[None])
    device_scaler = DeviceScaler.of(
        workspace, scaler.centre, scaler.scale, normalize=unit, clamp=FARTHEST_CENTROID
    )
    return scaler, device_scaler.apply(sample, room)


class _Training:
    """One run of training. Points, centroids and codewords stay scaled until the model is made."""

    def __init__(
        self, workspace: Workspace, sample: DeviceRows, shape: ModelShape, options: TrainingOptions
    ) -> None:
        self._workspace, self._sample, self._shape = workspace, sample, shape
        self._options, self._rng = options, np.random.default_rng(options.seed)
        self._resources = native.resources_on(workspace)
        self._scaled = workspace.allocate(4 * sample.count * shape.dimension)
        self._iterations: dict[str, int] = {}

    def run(self) -> Trained:
        shape, workspace, marks = self._shape, self._workspace, [time.perf_counter()]
        scaler, points = _scaled_rows(
            workspace, self._sample, self._scaled, unit=shape.metric.by_direction
        )
        partitions = CuvsPartitions(workspace, self._resources, self._sample, points, scaler, shape)
        sizes = self._fit(partitions, points)
        centroids = partitions.stored()
        marks.append(time.perf_counter())

        codewords = np.empty(shape.sub_spaces.shape)
        if codewords.size:
            codewords = self._codewords(partitions, scaler, points)
            marks.append(time.perf_counter())
        seconds = dict(zip(self._iterations, np.diff(marks).tolist(), strict=True))
        return Trained(centroids, codewords, sizes, self._iterations, seconds)

    def _codewords(
        self, partitions: CuvsPartitions, scaler: Scaler, points: Any
    ) -> NDArray[np.float64]:
        """Choose the codebook's rows, train it on them, and return its codewords unscaled."""
        shape, workspace = self._shape, self._workspace
        less: tuple[Any, Any] = partitions.labels, partitions.on_device
        if by_dot := shape.metric.by_dot:  # codes are of the vectors, not of residuals
            scaler, points = _scaled_rows(workspace, self._sample, self._scaled, unit=False)
            less = None, device_copy(workspace, -scaler.centre * scaler.scale)  # the origin

        def squares_of(chosen: NDArray[np.int32]) -> NDArray[np.float64]:
            out = DeviceArray.empty(workspace, len(chosen), np.float64)
            kernels.run(
                "square_offsets", count=len(chosen), points=points, dimension=shape.dimension,
                chosen=DeviceArray.of(workspace, chosen, np.int32), labels=less[0],
                centroids=less[1], out=out,
            )  # fmt: skip
            return workspace.fetch(out.pointer, (len(chosen),), np.float64)

        most = self._options.codebook_rows
        rows = codebook_points(shape, len(points), most, squares_of, self._rng, self._options.notes)
        quantized = allocated(workspace, (len(rows), shape.dimension), np.float32)
        if not by_dot:
            return self._codebook(gather(workspace, points, rows, quantized, *less)) / scaler.scale
        codebook = self._codebook(gather(workspace, points, rows, quantized)) / scaler.scale
        return codebook + scaler.centre.reshape(shape.sub_spaces.count, 1, -1)

    def _fit(self, partitions: CuvsPartitions, points: Any) -> NDArray[np.int64]:
        """Fit the partitions' centroids, and return the partitions' sizes."""
        shape, options, size = self._shape, self._options, self._shape.num_partitions
        is_small = 2 * points.size * size <= _OPERATIONS_FOR_THE_LOOP
        if options.centroids is not None or options.on_bits or is_small:
            step, self._iterations["train_ivf"] = fit_partitions(
                partitions, shape, options, self._rng
            )
            return step.counts[0]
        self._iterations["train_ivf"] = iterations = min(options.max_iters, _BALANCED_ITERATIONS)
        partitions.adopt_scaled(self._balanced(points, iterations))
        if partitions.is_crowded():
            sizes = repair(partitions, partitions.step(), self._rng).counts[0]
        else:
            sizes = np.bincount(partitions.assign(), minlength=size)
        if shape.graph:
            return even_out(partitions, partitions.step(), shape.metric, self._rng).counts[0]
        served = serve_hubs(partitions, sizes, options, self._rng)
        return served.counts[0] if served else sizes

    def _codebook(self, points: Any) -> NDArray[np.float64]:
        """Return the scaled codewords that k-means finds for these points."""
        with open_codebook(self._workspace, self._resources, points, self._shape) as codes:
            self._iterations["train_pq"] = fit_codewords(
                codes, self._shape, self._options.max_iters, self._rng
            )
            return codes.centroids()

    def _balanced(self, points: Any, iterations: int) -> NDArray[np.float64]:
        """Return the scaled centroids that cuVS's own balanced k-means finds."""
        # This build's codebook is thrown away, so it is one sub-vector, trained on few rows.
        parameters = ivf_pq.IndexParams(
            n_lists=self._shape.num_partitions,
            pq_dim=1,
            pq_bits=8,
            kmeans_n_iters=iterations,
            kmeans_trainset_fraction=1.0,
            max_train_points_per_pq_code=4,
            add_data_on_build=False,
        )
        index = ivf_pq.build(parameters, points)
        # `index.centers` is a view whose strides the bindings report wrongly.
        return cupy.asarray(index.centers_padded).get()[:, : points.shape[1]].astype(np.float64)
