"""Rounding of rows and centroids into float16 panels, measuring exactly how much is lost."""

import math

from lance_cuvs.backends.cuda.cost_bounds import LARGEST_HALF
from lance_cuvs.numerics.screening import MAX_MAGNITUDE, MIN_LENGTH, RowStatus
from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.ptx import (
    WARP,
    Address,
    F32Address,
    F32s,
    F64Address,
    F64s,
    I32s,
    Int,
    Real,
    U8s,
    cuda,
    device,
    f32,
)
from lance_cuvs_jit.tiling import BLOCK_WARPS, PADDING_BIAS, PANEL_WIDTH

_NON_FINITE, _ZERO_NORM = int(RowStatus.NON_FINITE), int(RowStatus.ZERO_NORM)
_TOO_LARGE = int(RowStatus.TOO_LARGE)
_LARGEST_HALF = f32(LARGEST_HALF)
_LARGEST_BIAS = 1e37


@device
def _narrow(
    source: int,
    stride: int,
    itemsize: int,
    width: int,
    factor: float,
    centre: F64s,
    scale: float,
    panels: I32s,
    index: int,
    padded: int,
    dimension: int,
) -> tuple[float, float, float, float]:
    """Write one scaled vector to the panels with one warp, as zeros from `width` on.

    Return a lane's share of four sums over the scaled vector: its squared length, its product with
    the centre, and in float32 its squared length and its squared rounding error.
    """
    lane = cuda.threadIdx.x & 31
    word = index * 32 + (((lane >> 2) ^ (index & 7)) << 2) + (lane & 3)
    squares, dot_centre, rough, lost = 0.0, 0.0, f32(0), f32(0)
    for first in range(0, dimension, PANEL_WIDTH):
        j = first + 2 * lane
        a, b = 0.0, 0.0
        if j < width:
            a = (ptx.load_float(source + j * stride, itemsize) * factor - centre[j]) * scale
            dot_centre += a * centre[j]
        if j + 1 < width:
            b = (
                ptx.load_float(source + (j + 1) * stride, itemsize) * factor - centre[j + 1]
            ) * scale
            dot_centre += b * centre[j + 1]
        squares += a * a + b * b
        rough += f32(a) * f32(a) + f32(b) * f32(b)
        pair, kept_a, kept_b = ptx.to_halves(
            min(max(f32(a), -_LARGEST_HALF), _LARGEST_HALF),
            min(max(f32(b), -_LARGEST_HALF), _LARGEST_HALF),
        )
        lost += (f32(a) - kept_a) * (f32(a) - kept_a) + (f32(b) - kept_b) * (f32(b) - kept_b)
        panels[word] = pair
        word += padded * 32
    return squares, dot_centre, rough, lost


def screen_rows(
    data: Address,
    row_stride: Int,
    stride: Int,
    itemsize: Int,
    count: Int,
    dimension: Int,
    normalize: Int,
    refuse_zero: Int,
    status: U8s,
    inv_norms: F64s,
) -> None:
    """Find each row's status and inverse norm (1 unless `normalize`), a warp per row."""
    row = cuda.blockIdx.x * BLOCK_WARPS + (cuda.threadIdx.x >> 5)
    if row >= count:
        return
    source, lane = data + row * row_stride, cuda.threadIdx.x & 31
    verdict, inv_norm, is_finite = 0, 1.0, True
    if itemsize < 8 and not normalize:  # none can be too large, and most GPUs are slow at float64
        for j in range(lane, dimension, 32):
            is_finite &= abs(ptx.load_single(source + j * stride, itemsize)) < f32(math.inf)
    else:
        squares = 0.0
        for j in range(lane, dimension, 32):
            value = ptx.load_float(source + j * stride, itemsize)
            squares += value * value
        squares = ptx.warp_sum(squares, 32)
        if not squares <= MAX_MAGNITUDE * MAX_MAGNITUDE:
            verdict = _TOO_LARGE
            for j in range(lane, dimension, 32):
                is_finite &= abs(ptx.load_float(source + j * stride, itemsize)) < math.inf
        elif squares < MIN_LENGTH * MIN_LENGTH:
            verdict, inv_norm = _ZERO_NORM if refuse_zero else 0, 0.0 if normalize else 1.0
        elif normalize:
            inv_norm = 1 / math.sqrt(squares)
    if cuda.any_sync(WARP, not is_finite):
        verdict = _NON_FINITE
    if lane == 0:
        status[row], inv_norms[row] = verdict, inv_norm


def narrow_rows(
    data: Address,
    row_stride: Int,
    stride: Int,
    itemsize: Int,
    count: Int,
    dimension: Int,
    status: U8s,
    inv_norms: F64s,
    centre: F64s,
    scale: Real,
    panels: I32s,
    padded: Int,
    lengths: F32s,
    losses: F32s,
) -> None:
    """Write rows as float16 panels, a warp per row. Bad rows and padding become zeros."""
    row = cuda.blockIdx.x * BLOCK_WARPS + (cuda.threadIdx.x >> 5)
    width, inv_norm = 0, 0.0
    if row < count and status[row] == 0:
        width, inv_norm = dimension, inv_norms[row]
    source = data + row * row_stride
    _, _, squares, lost = _narrow(
        source, stride, itemsize, width, inv_norm, centre, scale, panels, row, padded, dimension
    )
    squares, lost = ptx.warp_sum(squares, 32), math.sqrt(ptx.warp_sum(lost, 32))
    if cuda.threadIdx.x & 31 == 0:
        lengths[row] = math.sqrt(squares)
        losses[row] = lost


def narrow_centroids(
    centroids: F64Address,
    count: Int,
    dimension: Int,
    by_dot: Int,
    dot_factor: Real,
    centre: F64s,
    scale: Real,
    panels: I32s,
    padded: Int,
    lengths: F32s,
    biases: F32s,
    maxima: F32Address,
) -> None:
    """Write float64 centroids as float16 panels, a warp per centroid.

    `maxima` must start at zero, and gets the largest length, loss and bias.
    """
    index = cuda.blockIdx.x * BLOCK_WARPS + (cuda.threadIdx.x >> 5)
    width = dimension if index < count else 0
    source = centroids + index * dimension * 8
    squares, dot_centre, _, lost = _narrow(
        source, 8, 8, width, dot_factor, centre, scale, panels, index, padded, dimension
    )
    squares, dot_centre = ptx.warp_sum(squares, 32), ptx.warp_sum(dot_centre, 32) * scale
    lost = math.sqrt(ptx.warp_sum(lost, 32))
    if cuda.threadIdx.x & 31 == 0:
        bias = dot_centre if by_dot else -squares / 2
        kept = f32(min(max(bias, -_LARGEST_BIAS), _LARGEST_BIAS))
        biases[index] = kept if index < count else f32(PADDING_BIAS)
        lengths[index] = math.sqrt(squares)
        ptx.atomic_max(maxima, math.sqrt(squares))
        ptx.atomic_max(maxima + 4, lost)
        ptx.atomic_max(maxima + 8, abs(bias) if abs(bias) < _LARGEST_BIAS else math.inf)
