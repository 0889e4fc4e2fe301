"""Training through `ivf_pq.build`, on a sample that is centred and scaled first."""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
from cuvs.neighbors import ivf_pq
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.backends.contract import Trained, TrainingOptions
from lance_cuvs.backends.frame import Frame
from lance_cuvs.backends.screening import unit_rows
from lance_cuvs.cuda.sample import DeviceSample
from lance_cuvs.cuda.workspace import Workspace, open_workspace
from lance_cuvs.device import DeviceRows
from lance_cuvs.model import Model
from lance_cuvs_full.arrays import FARTHEST_CENTROID, Framing, reporting_failures
from lance_cuvs_full.encoder import CuvsModel
from lance_cuvs_full.memory import result_bytes

_LANDMARKS = 32

Parts = tuple[NDArray[np.float64], NDArray[np.float64]]
"""Centroids and a codebook."""


class CuvsTrainer(DeviceSample):
    def train(self, rows: int, options: TrainingOptions) -> Trained:
        started, iterations = (
            time.perf_counter(),
            min(options.max_iters, int(os.environ.get("CUVS_ITERS", 20))),
        )
        # On the main thread the bindings would take over Ctrl-C, and swallow it.
        with ThreadPoolExecutor(1, "lance-cuvs-train") as pool:
            job = pool.submit(self._train, self.rows.slice(0, rows), iterations, options)
            model, sizes = job.result()
        for stage in ("train_ivf", "train_pq"):
            options.progress(stage, options.max_iters, options.max_iters)
        counts = {"train_ivf": iterations, "train_pq": iterations}
        return Trained(model, sizes, counts, {"train": time.perf_counter() - started})

    def _train(
        self, sample: DeviceRows, iterations: int, options: TrainingOptions
    ) -> tuple[Model, NDArray[np.int64]]:
        shape = self.shape
        with open_workspace(self.device) as workspace, reporting_failures("training"):
            scratch = workspace.allocate(4 * sample.count * (shape.dimension + 1))

            def build(unit: bool, partitions: int, sub_vectors: int, bits: int) -> Parts:
                parameters = ivf_pq.IndexParams(
                    n_lists=partitions,
                    pq_dim=sub_vectors,
                    pq_bits=bits,
                    kmeans_n_iters=iterations,
                    kmeans_trainset_fraction=1.0,
                    max_train_points_per_pq_code=-(-options.codebook_rows // shape.num_codes),
                    add_data_on_build=False,
                )
                return _built(workspace, parameters, sample, unit, scratch)

            sizes = shape.num_sub_vectors, shape.num_bits
            if shape.metric is Metric.DOT:
                # Partitions are of directions; codes are of the vectors, not of residuals.
                fewest = 8 // shape.num_bits  # sub-vectors, as that codebook is thrown away
                centroids = unit_rows(build(True, shape.num_partitions, fewest, shape.num_bits)[0])
                mean, codebook = build(False, 1, *sizes)
                codebook += mean.reshape(shape.num_sub_vectors, 1, -1)
            else:
                unit = shape.metric is Metric.COSINE
                centroids, codebook = build(unit, shape.num_partitions, *sizes)
            model = Model(shape.metric, centroids, codebook).stored_as(shape.dtype)
            results = workspace.allocate(sample.count * result_bytes(shape))
            CuvsModel(workspace, model, self.device).encode_into(sample, scratch, results)
            labels = workspace.fetch(results, (sample.count,), np.uint32)
        return model, np.bincount(labels, minlength=shape.num_partitions)


def _built(
    workspace: Workspace,
    parameters: ivf_pq.IndexParams,
    sample: DeviceRows,
    unit: bool,
    scratch: int,
) -> Parts:
    picks = np.linspace(0, sample.count - 1, _LANDMARKS).astype(int).tolist()
    landmarks = np.stack(
        [
            workspace.fetch(sample.slice(row, row + 1).pointer, (sample.dimension,), sample.dtype)
            for row in picks
        ]
    )
    frame = Frame.around((unit_rows(landmarks) if unit else landmarks)[None])
    framing = Framing.of(
        workspace, frame.centre, frame.scale, normalize=unit, clamp=FARTHEST_CENTROID
    )
    index = ivf_pq.build(parameters, framing.apply(sample, scratch))
    # `index.centers` is a view whose strides the bindings report wrongly.
    centroids = cupy.asarray(index.centers_padded).get()[:, : sample.dimension]
    codebook = cupy.asarray(index.pq_centers).get().swapaxes(1, 2)
    return centroids / frame.scale + frame.centre, codebook / frame.scale
