"""Rows as cuVS needs them: screened, centred and scaled, in contiguous float32.

cuVS checks no input, uses a label as an address, and expands squared distances, which loses
everything far from the origin.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np
from cuvs.common.exceptions import CuvsException
from numpy.typing import ArrayLike, DTypeLike

from lance_cuvs.backends.contract import RowStatus
from lance_cuvs.cuda.workspace import Workspace
from lance_cuvs.device import DeviceRows
from lance_cuvs.errors import DeviceError
from lance_cuvs.model import MAX_MAGNITUDE, MIN_LENGTH

FARTHEST_CENTROID = 1e9
FARTHEST_ROW = 1e16
"""Components are clamped here, where float32 squares still add up and every centroid ties."""

_ROWS_PER_BLOCK = 8
FRAME_ROWS = cupy.RawKernel(
    rf"""
__device__ double load(const char* at, long long itemsize) {{
    if (itemsize == 8) return *(const double*)at;
    if (itemsize == 4) return *(const float*)at;
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(*(const unsigned short*)at));
    return value;
}}

extern "C" __global__ void frame_rows(
        const char* data, long long row_stride, long long stride, long long itemsize,
        long long count, long long dimension, long long normalize, long long refuse_zero,
        const double* centre, const double* scale, double clamp,
        float* out, long long pitch, unsigned char* status) {{
    long long row = blockIdx.x * {_ROWS_PER_BLOCK}LL + threadIdx.x / 32;
    if (row >= count) return;
    int lane = threadIdx.x % 32;
    data += row * row_stride;
    double squares = 0;
    bool finite = true;
    for (int j = lane; j < dimension; j += 32) {{
        double value = load(data + j * stride, itemsize);
        squares += value * value;
        finite = finite && isfinite(value);
    }}
    for (int hop = 1; hop < 32; hop *= 2) squares += __shfl_xor_sync(~0u, squares, hop);
    bool zero = squares < {MIN_LENGTH**2!r};
    int verdict = !__all_sync(~0u, finite) ? {RowStatus.NON_FINITE:d}
        : squares > {MAX_MAGNITUDE**2!r} ? {RowStatus.TOO_LARGE:d}
        : zero && refuse_zero ? {RowStatus.ZERO_NORM:d} : 0;
    if (lane == 0 && status) status[row] = verdict;
    double gain = !normalize ? 1.0 : zero ? 0.0 : 1 / sqrt(squares);
    for (int j = lane; j < pitch; j += 32) {{
        double value = 1;  // a spare column picks up a bias
        if (j < dimension)
            value = (load(data + j * stride, itemsize) * gain - centre[j]) * scale[j];
        out[row * pitch + j] = verdict ? 0.0 : fmin(fmax(value, -clamp), clamp);
    }}
}}
""",
    "frame_rows",
)


def view(pointer: int, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """A CuPy array over memory that a workspace owns, and frees however a job ends."""
    memory = cupy.cuda.UnownedMemory(pointer, math.prod(shape) * np.dtype(dtype).itemsize, None)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def holding(workspace: Workspace, values: ArrayLike) -> Any:
    return view(workspace.holding(np.asarray(values), np.float32), np.shape(values), np.float32)


@contextmanager
def reporting_failures(doing: str) -> Iterator[None]:
    try:
        yield
    except (
        CuvsException,
        cupy.cuda.runtime.CUDARuntimeError,
        cupy.cuda.driver.CUDADriverError,
        cupy.cuda.memory.OutOfMemoryError,
    ) as error:
        raise DeviceError(f"cuVS failed while {doing}: {str(error).splitlines()[0]}") from error


@dataclass
class Framing:
    """`(row - centre) * scale` on the device, of rows first made of unit length if `normalize`."""

    centre: int
    scale: int
    normalize: bool
    refuse_zero: bool = False
    clamp: float = FARTHEST_ROW

    @classmethod
    def of(
        cls, workspace: Workspace, centre: np.ndarray, scale: ArrayLike, **options: Any
    ) -> Framing:
        scales = np.broadcast_to(np.reshape(scale, (-1, 1)), centre.shape)
        pointers = workspace.holding(centre, np.float64), workspace.holding(scales, np.float64)
        return cls(*pointers, **options)

    def apply(
        self, rows: DeviceRows, out: int, *, status: int = 0, spare_column: bool = False
    ) -> Any:
        """Write to `out` and wait, as cuVS heeds no stream but its own. Bad rows become zeros."""
        pitch = rows.dimension + spare_column
        integers = (
            rows.pointer, rows.row_stride, rows.column_stride, rows.dtype.itemsize, rows.count,
            rows.dimension, self.normalize, self.refuse_zero, self.centre, self.scale,
        )  # fmt: skip
        outputs = map(np.int64, (out, pitch, status))
        with cupy.cuda.Stream.ptds as stream:
            FRAME_ROWS(
                (-(-rows.count // _ROWS_PER_BLOCK),),
                (32 * _ROWS_PER_BLOCK,),
                (*map(np.int64, integers), np.float64(self.clamp), *outputs),
            )
            stream.synchronize()
        return view(out, (rows.count, pitch), np.float32)
