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

from lance_cuvs.arguments import Metric
from lance_cuvs.cuda.launching import DeviceArray
from lance_cuvs.cuda.sample import DeviceSample
from lance_cuvs.cuda.workspace import Workspace, open_workspace
from lance_cuvs.device import DeviceRows
from lance_cuvs.kmeans.contract import Trained, TrainingOptions
from lance_cuvs.kmeans.emphasis import codebook_points
from lance_cuvs.kmeans.loop import OVERSHOOT, repair
from lance_cuvs.kmeans.training import fit_partitions, serve_hubs
from lance_cuvs.model import ModelShape
from lance_cuvs.quantizers.base import SubSpaces
from lance_cuvs.scaler import EXAMPLES, Scaler
from lance_cuvs.screening import unit_rows
from lance_cuvs_full import kernels, native
from lance_cuvs_full.arrays import (
    FARTHEST_CENTROID,
    DeviceScaler,
    allocated,
    device_copy,
    refill,
    reporting_failures,
)
from lance_cuvs_full.clusters import CuvsPartitions, gather, member_sums

_BALANCED_ITERATIONS = 10
_CODEBOOK_ITERATIONS = 2
_CODEBOOK_PASSES = 25
# An iteration this size takes an H100 about 10 ms, so the shared loop is affordable. With few
# partitions it is also needed: balanced k-means alone lost 0.02 of recall on GPT-2's embeddings.
_OPERATIONS_FOR_THE_LOOP = 2.5e11


class CuvsTrainer(DeviceSample):
    @contextmanager
    def partitions(self, rows: int, size: int, threads: int) -> Iterator[CuvsPartitions]:
        sample, shape = self.rows.slice(0, rows), replace(self.shape, num_partitions=size)
        with open_workspace(self.device) as workspace, reporting_failures("training"):
            room = workspace.allocate(4 * rows * shape.dimension)
            scaler, points = _scaled_rows(
                workspace, sample, room, unit=shape.metric is not Metric.L2
            )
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
    picks = np.linspace(0, sample.count - 1, EXAMPLES).astype(int).tolist()
    starts = [sample.slice(row, row + 1).pointer for row in picks]
    rows = np.stack([workspace.fetch(at, (sample.dimension,), sample.dtype) for at in starts])
    scaler = Scaler.fit((unit_rows(rows) if unit else rows)[None])
    device_scaler = DeviceScaler.of(
        workspace, scaler.centre, scaler.scale, normalize=unit, clamp=FARTHEST_CENTROID
    )
    return scaler, device_scaler.apply(sample, room)


class _Training:
    """Points, centroids and codewords stay scaled until the model is made."""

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
            workspace, self._sample, self._scaled, unit=shape.metric is not Metric.L2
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
        shape, workspace = self._shape, self._workspace
        less: tuple[Any, Any] = partitions.labels, partitions.on_device
        if by_dot := shape.metric is Metric.DOT:  # codes are of the vectors, not of residuals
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
        rows = codebook_points(shape, len(points), most, squares_of, self._rng)
        rows = self._rng.permutation(rows)  # cuVS takes evenly spaced rows
        quantized = allocated(workspace, (len(rows), shape.dimension), np.float32)
        if not by_dot:
            return self._codebook(gather(workspace, points, rows, quantized, *less)) / scaler.scale
        codebook = self._codebook(gather(workspace, points, rows, quantized)) / scaler.scale
        return codebook + scaler.centre.reshape(shape.sub_spaces.count, 1, -1)

    def _fit(self, partitions: CuvsPartitions, points: Any) -> NDArray[np.int64]:
        """Return the sizes of the partitions."""
        shape, options, size = self._shape, self._options, self._shape.num_partitions
        if options.centroids is not None or 2 * points.size * size <= _OPERATIONS_FOR_THE_LOOP:
            step, self._iterations["train_ivf"] = fit_partitions(
                partitions, shape, options, self._rng
            )
            return step.counts[0]
        self._iterations["train_ivf"] = iterations = min(options.max_iters, _BALANCED_ITERATIONS)
        # This build's codebook is thrown away, so it is one sub-vector, trained on few rows.
        partitions.adopt_scaled(self._build(points, size, SubSpaces(1, 256), iterations, 4)[0])
        if partitions.is_crowded():
            sizes = repair(partitions, partitions.step(), self._rng).counts[0]
        else:
            sizes = np.bincount(partitions.assign(), minlength=size)
        served = serve_hubs(partitions, sizes, options, self._rng)
        return served.counts[0] if served else sizes

    def _codebook(self, points: Any) -> NDArray[np.float64]:
        """cuVS trains sub-vectors one after another, but assigns them all at once."""
        shape, workspace, most = self._shape, self._workspace, self._options.max_iters
        balanced, per_code = (
            min(most, _CODEBOOK_ITERATIONS),
            -(-len(points) // shape.sub_spaces.size),
        )
        mean, codebook = self._build(points, 1, shape.sub_spaces, balanced, per_code)
        codebook += mean.reshape(shape.sub_spaces.count, 1, -1)
        passes = min(most - balanced, _CODEBOOK_PASSES)
        self._iterations["train_pq"] = balanced + passes

        parts = [device_copy(workspace, each) for each in native.index_parts(0 * mean, codebook)]
        zeros = allocated(workspace, (len(points),), np.uint32)
        codes = allocated(workspace, (len(points), shape.code_bytes), np.uint8)
        scratch = allocated(
            workspace, (*codebook.shape[:2], shape.sub_spaces.width + 2), np.float64
        )
        with native.precomputed_index(self._resources, shape.sub_spaces.bits, *parts) as index:
            for left in reversed(range(passes)):
                native.transform(self._resources, index, points, zeros, codes)
                sums = member_sums(workspace, points, codes, shape.sub_spaces.bits, None, scratch)
                members, means = sums[..., -2:-1], codebook.copy()
                np.divide(sums[..., :-2], members, means, where=members > 0)
                codebook = means + OVERSHOOT * (left > 1) * (means - codebook)
                refill(workspace, parts[0], codebook.swapaxes(1, 2))  # the index only borrows it
        return codebook

    def _build(
        self, points: Any, partitions: int, spaces: SubSpaces, iterations: int, rows_per_code: int
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        parameters = ivf_pq.IndexParams(
            n_lists=partitions,
            pq_dim=spaces.count,
            pq_bits=spaces.bits,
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
