"""A quantizer's array code, run by CuPy."""

from __future__ import annotations

from functools import partial
from typing import Any

import cupy
import numpy as np

from lance_cuvs.backends.cuda.arrays import extent
from lance_cuvs.model import Model
from lance_cuvs.numerics.arrays import slices
from lance_cuvs.runtime.device import DeviceRows
from lance_cuvs_full.array_thread import ArrayThread
from lance_cuvs_full.memory import coding_rows


class ArrayCoder:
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
