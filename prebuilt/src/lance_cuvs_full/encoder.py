"""Encoding: codewords by cuVS's IVF-PQ transform, and any other code by CuPy.

The transform finds the partitions too. But it always quantizes residuals, and for dot Lance decodes
a PQ code as the vector itself. So for dot its index has one zero centroid, and the partitions come
from k-means prediction, as they do where there are no codewords. The index of a crowded model has
one zero centroid too, and is given residuals.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import cupy
import numpy as np
from cuvs.cluster import kmeans
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Encoded
from lance_cuvs.backends.cuda.arrays import extent
from lance_cuvs.backends.cuda.launching import DeviceArray, Transfer
from lance_cuvs.backends.cuda.workspace import Workspace, open_workspace
from lance_cuvs.model import Model
from lance_cuvs.numerics.arrays import slices
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.scaler import Scaler
from lance_cuvs.runtime.device import Device, DeviceRows
from lance_cuvs.runtime.errors import InvalidModelError
from lance_cuvs_full import native
from lance_cuvs_full.array_thread import ArrayThread, open_array_thread
from lance_cuvs_full.arrays import (
    FARTHEST_CENTROID,
    DeviceScaler,
    device_copy,
    reporting_failures,
    view,
)
from lance_cuvs_full.crowding import ExactAssigner, is_crowded
from lance_cuvs_full.memory import CALLS_AT_ONCE, coding_rows, result_bytes, transform_rows

# With a scale this far below the scaler's own, ordinary distances would underflow float32.
_MOST_SHRINKAGE = 1e-13


def _within_range(scale: NDArray[np.float64], *offsets: NDArray[np.float64]) -> NDArray[np.float64]:
    """Lower the scale until no component of the model is too far out for float32."""
    farthest = max(float(np.abs(each).max()) for each in offsets)
    shrinkage = min(1.0, FARTHEST_CENTROID / (farthest * float(scale.max()) or 1))
    if shrinkage < _MOST_SHRINKAGE:
        raise InvalidModelError(
            f"The model has components up to {farthest:.3g} beside far smaller ones, a range "
            'that cuVS cannot represent in float32; use backend="jit" or "cpu".'
        )
    return scale * shrinkage


@contextmanager
def open_model(model: Model, device: Device) -> Iterator[CuvsModel]:
    with ExitStack() as stack, reporting_failures("using the model"):
        workspaces = [stack.enter_context(open_workspace(device)) for _ in range(CALLS_AT_ONCE)]
        yield CuvsModel(stack, workspaces, model, device)


class _Prediction:
    """An assigner by cuVS's k-means prediction. `centroids` are centred, but not yet scaled."""

    def __init__(
        self, workspace: Workspace, metric: Metric, scaler: Scaler, centroids: NDArray[np.float64]
    ) -> None:
        self._by_dot, scale = metric.by_dot, _within_range(scaler.scale, centroids)
        self._device_scaler = DeviceScaler.of(
            workspace, scaler.centre, scale,
            normalize=metric.by_direction, refuse_zero=metric.normalises,
        )  # fmt: skip
        biases = [centroids @ scaler.centre.T * scale * scale] if self._by_dot else []
        self._centroids = device_copy(workspace, np.hstack([centroids * scale, *biases]))

    def scaled(self, rows: DeviceRows, scratch: int, status: DeviceArray) -> Any:
        return self._device_scaler.apply(rows, scratch, status=status, spare_column=self._by_dot)

    def assign(self, resources: native.Resources, scaled: Any, labels: Any) -> None:
        metric = "inner_product" if self._by_dot else "sqeuclidean"
        parameters = kmeans.KMeansParams(
            n_clusters=len(self._centroids), metric=metric, hierarchical=True
        )
        kmeans.predict(
            parameters, scaled, self._centroids, labels=labels.view(np.int32), resources=resources
        )


class _ArrayCoder:
    """A quantizer's array code, run by CuPy."""

    def __init__(self, model: Model, thread: ArrayThread) -> None:
        self._shape, self._thread = model.shape, thread
        self._coder = thread.run(partial(model.quantizer.coder, model, cupy))

    def encode(self, rows: DeviceRows, labels: Any, codes: Any) -> None:
        """Write the rows' codes. Bad rows are coded too, as whatever their NaNs make of them."""
        lowest, size = extent(rows)
        memory = cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(lowest, size, None), rows.pointer - lowest
        )
        strides = (rows.row_stride, rows.column_stride)
        vectors = cupy.ndarray((rows.count, rows.dimension), rows.dtype, memory, strides)
        self._thread.run(partial(self._encode, vectors, labels, codes))

    def close(self) -> None:
        """Give the model's arrays back to the thread's pool, before that is emptied."""
        del self._coder

    def _encode(self, vectors: Any, labels: Any, codes: Any) -> None:
        for part in slices(len(vectors), coding_rows(self._shape)):
            points = vectors[part].astype(np.float64, order="C")
            if self._shape.metric.normalises:
                points /= cupy.sqrt((points * points).sum(axis=1, keepdims=True))
            codes[part] = self._coder.encode(points, labels[part])[0]


class CuvsModel:
    def __init__(
        self, stack: ExitStack, workspaces: list[Workspace], model: Model, device: Device
    ) -> None:
        self.shape, self.device, workspace = model.shape, device, workspaces[0]
        self._idle = [native.resources_on(each) for each in workspaces]
        self._turns = threading.Semaphore(len(workspaces))
        centroids = model.centroids.astype(np.float64)
        by_dot, has_codewords = model.metric.by_dot, self.shape.sub_spaces.count > 0
        scaler = Scaler.fit(centroids[None], by_dot)
        centroids = centroids * scaler.dot_factor - scaler.centre
        self._prediction = self._exact = None
        if is_crowded(centroids):
            self._exact = ExactAssigner(workspace, self.shape)
            self._exact.use(model.centroids.astype(np.float64))
        if by_dot or not has_codewords:
            self._prediction = _Prediction(workspace, model.metric, scaler, centroids)
        self._array_coder = None
        if not has_codewords:
            thread = stack.enter_context(open_array_thread(device))
            self._array_coder = stack.enter_context(closing(_ArrayCoder(model, thread)))
            return
        codebook = model.codebook.astype(np.float64)
        if by_dot or self._exact:
            scaler = Scaler.fit(codebook)
            centroids, codebook = centroids[:1] * 0, codebook - scaler.centre[:, None]
        scale = _within_range(scaler.scale, centroids, codebook)
        cosine = model.metric.normalises
        self._device_scaler = DeviceScaler.of(
            workspace, scaler.centre, scale, normalize=cosine, refuse_zero=cosine
        )
        parts = native.index_parts(centroids * scale[0], codebook * scale[:, None, None])
        held = (device_copy(workspace, each) for each in parts)
        index = native.precomputed_index(self._idle[-1], self.shape.sub_spaces.bits, *held)
        self._index = stack.enter_context(index)

    @contextmanager
    def _resources(self) -> Iterator[native.Resources]:
        """Lend the most recently used cuVS resources, so that few lanes grow few pools."""
        with self._turns:
            resources = self._idle.pop()
            try:
                yield resources
            finally:
                self._idle.append(resources)

    def encode_into(self, rows: DeviceRows, scratch: int, results: list[DeviceArray]) -> None:
        """Write the rows' partition ids, codes and statuses."""
        parts, status = [*slices(rows.count, transform_rows(self.shape))], results[2]
        labels = view(results[0].pointer, (rows.count,), np.uint32)
        codes = view(results[1].pointer, (rows.count, self.shape.code_bytes), np.uint8)
        if self._array_coder is None:
            found = labels
            if self._exact and not self._prediction:
                less = self._exact.assign(rows, labels)
                scaled = self._device_scaler.apply(rows, scratch, status=status, less=less)
                found = view(scratch + scaled.nbytes, labels.shape, np.uint32)  # all zeros
            else:
                scaled = self._device_scaler.apply(rows, scratch, status=status)
            with self._resources() as resources:
                for part in parts:
                    native.transform(resources, self._index, scaled[part], found[part], codes[part])
        if prediction := self._prediction:
            scaled = prediction.scaled(rows, scratch, status)
            if self._exact:
                self._exact.assign(rows, labels)
            else:
                with self._resources() as resources:
                    for part in parts:
                        prediction.assign(resources, scaled[part], labels[part])
                    resources.sync()
        if self._array_coder and self.shape.code_bytes:
            self._array_coder.encode(rows, labels, codes)

    @contextmanager
    def encoder(self, batch_rows: int) -> Iterator[_Encoder]:
        with open_workspace(self.device) as lane:
            yield _Encoder(self, lane, batch_rows)


class _Encoder:
    def __init__(self, model: CuvsModel, lane: Workspace, batch_rows: int) -> None:
        self._model, self._lane, shape = model, lane, model.shape
        self.buffer = lane.pinned((batch_rows, shape.dimension), shape.dtype)
        self._uploaded = lane.allocate(self.buffer.nbytes)
        self._scratch = lane.allocate(4 * batch_rows * (shape.dimension + 1))
        self._results = Transfer(lane, batch_rows * result_bytes(shape), parts=3)

    def encode(self, rows: int | DeviceRows) -> Encoded:
        lane, shape = self._lane, self._model.shape
        if isinstance(rows, int):
            lane.queue_upload(self._uploaded, self.buffer[:rows])
            lane.sleep_until_done()
            rows = DeviceRows.packed(self._uploaded, rows, shape.dimension, shape.dtype)
        count = rows.count
        results = self._results.carve(
            (count, np.uint32), (count * shape.code_bytes, np.uint8), (count, np.uint8)
        )
        with reporting_failures("encoding"):
            self._model.encode_into(rows, self._scratch, results)
        partition_ids, codes, status = self._results.download(*results)
        lane.wait()
        return Encoded(partition_ids, codes.reshape(count, shape.code_bytes), status)
