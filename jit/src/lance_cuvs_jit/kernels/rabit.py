"""RaBitQ codes, by the rules in `lance_cuvs.model.quantizers.rq.coding`.

A block is one warp and codes one row, whose direction stays in shared memory as float32. Each lane
tries another stretch on the whole row, so that the search needs no sums across lanes.
"""

import math

from lance_cuvs.model.quantizers.rq.coding import CONFIDENCE, LARGEST_FACTOR
from lance_cuvs.model.quantizers.rq.packing import BLOCK
from lance_cuvs.model.quantizers.rq.rotation import ROUNDS
from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.codes import Rows, quantized
from lance_cuvs_jit.kernels.ptx import (
    WARP,
    Address,
    F32s,
    F64s,
    I32s,
    Int,
    Real,
    U8s,
    cuda,
    device,
    f32,
    i32,
)

_HALF, _HALF_ROOT = f32(0.5), f32(math.sqrt(0.5))


@device
def _load_direction(rows: Rows, row: int, work: int) -> float:
    """Load a row's unit residual into shared memory, and return the residual's length."""
    lane, dimension, squares = cuda.threadIdx.x, rows[5], 0.0
    for j in range(lane, dimension, 32):
        value = quantized(rows, row, j)
        squares += value * value
    length = math.sqrt(ptx.warp_sum(squares, 32))
    inv_norm = 1 / length if length > 0 else 0.0
    for j in range(lane, dimension, 32):
        ptx.store_shared(work + 4 * j, quantized(rows, row, j) * inv_norm)
    return length


@device
def _butterfly(first: int, second: int, factor: float) -> None:
    a, b = ptx.load_shared(first), ptx.load_shared(second)
    ptx.store_shared(first, (a + b) * factor)
    ptx.store_shared(second, (a - b) * factor)


@device
def _hadamard(start: int, window: int) -> None:
    """Apply a Hadamard transform: across lanes by shuffles, then down each lane's shared bank."""
    lane, factor = cuda.threadIdx.x, f32(1) / math.sqrt(f32(window))
    mine = start + 4 * lane
    for j in range(0, window, 32):
        value = ptx.load_shared(mine + 4 * j) * factor if lane < window else f32(0)
        for stage in range(5):
            other = cuda.shfl_xor_sync(WARP, value, 1 << stage)
            if 1 << stage < window:
                value = other - value if lane & 1 << stage else other + value
        if lane < window:
            ptx.store_shared(mine + 4 * j, value)
    span = 32
    while span < window:
        for j in range(0, window >> 1, 32):
            first = mine + 4 * (j + (j & -span))
            _butterfly(first, first + 4 * span, f32(1))
        span *= 2


@device
def _rotate(work: int, signs: F32s, dimension: int, window: int) -> None:
    lane, half = cuda.threadIdx.x, dimension >> 1
    for number in range(ROUNDS):
        for j in range(lane, dimension, 32):
            at = work + 4 * j
            ptx.store_shared(at, ptx.load_shared(at) * signs[number * dimension + j])
        cuda.syncthreads()
        _hadamard(work + 4 * (dimension - window) * (number & 1), window)
        cuda.syncthreads()
        if window < dimension:
            for j in range(lane, half, 32):
                _butterfly(work + 4 * j, work + 4 * (j + half), _HALF_ROOT)
            cuda.syncthreads()


@device
def _level(stretched: float, top: float) -> float:
    return min(ptx.floor(stretched), top) + _HALF


@device
def _best_stretch(work: int, dimension: int, top: float, first: float, last: float) -> float:
    lane, largest = cuda.threadIdx.x, f32(1e-9)
    for j in range(lane, dimension, 32):
        largest = max(largest, abs(ptx.load_shared(work + 4 * j)))
    for stage in range(5):
        largest = max(largest, cuda.shfl_xor_sync(WARP, largest, 1 << stage))
    first, last = first / largest, last / largest
    stretch = first + (last - first) * (f32(lane) + _HALF) / f32(32)
    squares, along = f32(0), f32(0)
    for j in range(0, dimension, 4):
        for value in ptx.load4_shared(work + 4 * j):
            stretched = stretch * abs(value)
            miss = _level(stretched, top) - stretched
            squares += miss * miss
            along += miss * abs(value)
    projected = stretch + along
    tangent = (squares - along * along) / (projected * projected)
    stretch = min(max((f32(1) + tangent) * projected, first), last)
    for stage in range(5):
        rival = cuda.shfl_xor_sync(WARP, tangent, 1 << stage)
        theirs = cuda.shfl_xor_sync(WARP, stretch, 1 << stage)
        if rival < tangent or (rival == tangent and theirs < stretch):
            tangent, stretch = rival, theirs
    return stretch


@device
def _store_factors(
    out: U8s,
    at: int,
    count: int,
    base: float,
    weighted: float,
    along: float,
    dot_centroid: float,
    error: float,
) -> None:
    """Store `add`, `scale` and, if `count` is 3, `error`: a byte per lane, as `at` is unaligned."""
    scale = -weighted / along if along > 0 else 0.0
    add = base - scale * dot_centroid
    if not (abs(add) <= LARGEST_FACTOR and max(abs(scale), error) <= LARGEST_FACTOR):
        add, scale, error = LARGEST_FACTOR, 0.0, 0.0
    lane = cuda.threadIdx.x
    if lane < 4 * count:
        factor = add if lane < 4 else scale if lane < 8 else error
        out[at + lane] = ptx.bits_of(factor) >> 8 * (lane & 3)


@device
def _store_extras(work: int, sources: I32s, extra_bits: int, size: int, out: U8s, at: int) -> None:
    block_bytes = i32(8 * extra_bits)
    for byte in range(cuda.threadIdx.x, size, 32):
        block, packed = ptx.quotient(byte, block_bytes), 0
        for bit in range(8):
            source = sources[8 * (byte - block * block_bytes) + bit]
            value = i32(ptx.load_shared(work + 4 * (block * BLOCK + (source >> 3))))
            packed |= (value >> (source & 7) & 1) << bit
        out[at + byte] = packed


def code_rabit(
    data: Address,
    row_stride: Int,
    stride: Int,
    itemsize: Int,
    count: Int,
    dimension: Int,
    status: U8s,
    inv_norms: F64s,
    unit: Int,
    labels: I32s,
    centroids: F64s,
    rotated_centroids: F32s,
    by_dot: Int,
    signs: F32s,
    window: Int,
    extra_bits: Int,
    first_stretch: Real,
    last_stretch: Real,
    bit_sources: I32s,
    code_bytes: Int,
    out: U8s,
) -> None:
    row, lane, work = cuda.blockIdx.x, cuda.threadIdx.x, ptx.shared_memory()
    if status[row]:
        return
    rows = (
        data, row_stride, stride, itemsize, count, dimension, inv_norms, labels, centroids, unit, 1,
    )  # fmt: skip
    length = _load_direction(rows, row, work)
    _rotate(work, signs, dimension, window)
    top, stretch = f32((1 << extra_bits) - 1), f32(0)
    if extra_bits:
        stretch = _best_stretch(work, dimension, top, f32(first_stretch), f32(last_stretch))
    cuda.syncthreads()

    # Products of the direction, and of the rotated centroid, with the two grid points.
    along = dot_centroid = along_extra = dot_centroid_extra = outward = f32(0)
    at, centroid = row * code_bytes, labels[row] * dimension
    for start in range(0, (dimension + BLOCK - 1) & -BLOCK, 32):
        j, positive, stored = start + lane, False, f32(0)
        if j < dimension:
            value, centre = ptx.load_shared(work + 4 * j), rotated_centroids[centroid + j]
            positive, level = ptx.bits_of(value) >= 0, _level(stretch * abs(value), top)
            signed = centre if positive else -centre
            along += _HALF * abs(value)
            dot_centroid += _HALF * signed
            along_extra += level * abs(value)
            dot_centroid_extra += level * signed
            outward += value * centre
            stored = level - _HALF if positive else top + _HALF - level
        ptx.store_shared(work + 4 * j, stored)
        word = cuda.ballot_sync(WARP, positive)
        if lane < 4 and start + 8 * lane < dimension:
            out[at + (start >> 3) + lane] = word >> 8 * lane
    cuda.syncthreads()

    weighted = length if by_dot else 2 * length
    base = 1 - length * ptx.warp_sum(outward, 32) if by_dot else length * length
    along, dot_centroid = ptx.warp_sum(along, 32), ptx.warp_sum(dot_centroid, 32)
    tangents = max(dimension / (4.0 * along * along) - 1, 0.0) if along > 0 else 0.0
    error = weighted * CONFIDENCE * math.sqrt(tangents / (dimension - 1))
    at += dimension >> 3
    _store_factors(out, at, 3, base, weighted, along, dot_centroid, error)
    if extra_bits:
        size = code_bytes - (dimension >> 3) - 20
        _store_extras(work, bit_sources, extra_bits, size, out, at + 12)
        along_extra = ptx.warp_sum(along_extra, 32)
        dot_centroid_extra = ptx.warp_sum(dot_centroid_extra, 32)
        _store_factors(out, at + 12 + size, 2, base, weighted, along_extra, dot_centroid_extra, 0.0)
