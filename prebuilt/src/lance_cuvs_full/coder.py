"""A quantizer's array code, run by CuPy."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from lance_cuvs.arguments import Metric
from lance_cuvs.arrays import runs
from lance_cuvs.cuda.arrays import extent
from lance_cuvs.device import DeviceRows
from lance_cuvs.model import Model
from lance_cuvs_full.memory import coding_rows


class ArrayCoder:
    """One lane codes at a time: they share the scratch, and would only queue for the GIL."""

    def __init__(self, model: Model) -> None:
        self._shape, self._lock = model.shape, threading.Lock()
        self._pool = cupy.cuda.MemoryPool()  # the default one is the caller's, and keeps memory
        self._stream = cupy.cuda.Stream(non_blocking=True)
        with self._turn():
            self._coder = model.quantizer.coder(model, cupy)

    def encode(self, rows: DeviceRows, labels: Any, codes: Any) -> None:
        """Bad rows are coded too, as whatever their NaNs make of them."""
        lowest, size = extent(rows)
        memory = cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(lowest, size, None), rows.pointer - lowest
        )
        strides = (rows.row_stride, rows.column_stride)
        vectors = cupy.ndarray((rows.count, rows.dimension), rows.dtype, memory, strides)
        with self._turn():
            for part in runs(rows.count, coding_rows(self._shape)):
                points = vectors[part].astype(np.float64, order="C")
                if self._shape.metric is Metric.COSINE:
                    points /= cupy.sqrt((points * points).sum(axis=1, keepdims=True))
                codes[part] = self._coder.encode(points, labels[part])[0]

    def close(self) -> None:
        del self._coder
        self._pool.free_all_blocks()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock, self._stream, cupy.cuda.using_allocator(self._pool.malloc):
            yield
            self._stream.synchronize()
