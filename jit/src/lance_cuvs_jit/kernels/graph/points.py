"""Writing points in float16, with the sums that their costs need. A warp takes a point."""

import numpy as np

from lance_cuvs.backends.cuda.graph_sizes import PANEL_WIDTH, THREADS
from lance_cuvs.graph.steps import LEAST_SQUARE
from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.ptx import Address, F32s, F64s, I32s, Int, Registers, cuda, device, f32


@device
def _store(at: int, value: float, j: int, by_dot: int, origin: F64s, sums: Registers) -> None:
    """Store a component, and add it to the squares of the point and its vector, and to its bias."""
    ptx.store_float(at, value, 2)
    value = ptx.rounded(value, 2)
    sums[0] += value * value
    if by_dot:
        sums[1] += (value - origin[j]) * (value - origin[j])
        sums[2] += value * origin[j]


@device
def _describe(
    row: int, by_dot: int, sums: Registers, halves: F32s, biases: F32s, weights: F32s
) -> None:
    half = ptx.warp_sum(sums[0], 32) / 2
    square, bias = ptx.warp_sum(sums[1], 32), ptx.warp_sum(sums[2], 32)
    if cuda.threadIdx.x & 31 == 0:
        halves[row], biases[row] = half, bias if by_dot else half
        weights[row] = 1 / max(square, LEAST_SQUARE) if by_dot else 1.0


def store_points(
    rows: Address,
    itemsize: Int,
    count: Int,
    dimension: Int,
    centre: F32s,
    first: Int,
    by_dot: Int,
    origin: F64s,
    points: Address,
    panels: Int,
    halves: F32s,
    biases: F32s,
    weights: F32s,
) -> None:
    row = (cuda.blockIdx.x * THREADS + cuda.threadIdx.x) >> 5
    if row >= count:
        return
    width, sums = panels * PANEL_WIDTH, cuda.local.array(3, np.float64)
    sums[0] = sums[1] = sums[2] = 0
    for j in range(cuda.threadIdx.x & 31, width, 32):
        value = f32(0)
        if j < dimension:
            at = rows + (row * dimension + j) * itemsize
            value = (f32(ptx.load_byte(at)) if itemsize == 1 else ptx.load(at)) - centre[j]
        _store(points + 2 * ((first + row) * width + j), np.float64(value), j, by_dot, origin, sums)
    _describe(first + row, by_dot, sums, halves, biases, weights)


def average_points(
    source: Address,
    members: I32s,
    starts: I32s,
    count: Int,
    by_dot: Int,
    origin: F64s,
    points: Address,
    panels: Int,
    halves: F32s,
    biases: F32s,
    weights: F32s,
) -> None:
    cell = (cuda.blockIdx.x * THREADS + cuda.threadIdx.x) >> 5
    if cell >= count:
        return
    width, sums = panels * PANEL_WIDTH, cuda.local.array(3, np.float64)
    sums[0] = sums[1] = sums[2] = 0
    first, last = starts[cell], starts[cell + 1]
    # A mean only steers the search, so a large cell's is taken over some of its members.
    step = max((last - first) // 256, 1)
    for j in range(cuda.threadIdx.x & 31, width, 32):
        total, taken = f32(0), 0
        for member in range(first, last, step):
            total += ptx.load_single(source + 2 * (members[member] * width + j), 2)
            taken += 1
        mean = np.float64(total / f32(taken))
        _store(points + 2 * (cell * width + j), mean, j, by_dot, origin, sums)
    _describe(cell, by_dot, sums, halves, biases, weights)
