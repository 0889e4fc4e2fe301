"""What an exact search needs around the graph's top-k kernel: points before, and pairs after."""

import math

import numpy as np

from lance_cuvs.backends.cuda.cost_bounds import LARGEST_HALF, NO_ROW, OUTLIER_BIAS
from lance_cuvs.backends.cuda.graph_sizes import PANEL_WIDTH, THREADS
from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.ptx import (
    Address,
    F32s,
    F64s,
    I32Address,
    I32s,
    I64s,
    Int,
    Real,
    cuda,
)


def store_vectors(
    vectors: Address,
    itemsize: Int,
    factors: F64s,
    has_factors: Int,
    count: Int,
    dimension: Int,
    centre: F64s,
    scale: Real,
    square: Real,
    linear: Real,
    constant: Real,
    first: Int,
    points: Address,
    panels: Int,
    biases: F32s,
) -> None:
    """Write vectors as a `Narrowing` says, a warp for each. Bytes hold 8 components, as bits."""
    row = (cuda.blockIdx.x * THREADS + cuda.threadIdx.x) >> 5
    if row >= count:
        return
    width, factor = panels * PANEL_WIDTH, factors[row] if has_factors else 1.0
    squares, fits = 0.0, True
    for j in range(cuda.threadIdx.x & 31, width, 32):
        value = 0.0
        if j < dimension:
            at = row * dimension + j
            if itemsize == 1:
                value = np.float64(ptx.load_byte(vectors + (at >> 3)) >> (7 - (j & 7)) & 1)
            else:
                value = ptx.product(ptx.load_float(vectors + at * itemsize, itemsize), factor)
            value = (value - centre[j]) * scale
        if not abs(value) <= LARGEST_HALF:
            value, fits = 0.0, False
        squares += value * value
        ptx.store_float(points + 2 * ((first + row) * width + j), value, 2)
    squares, fits = ptx.warp_sum(squares, 32), cuda.all_sync(ptx.WARP, fits)
    if cuda.threadIdx.x & 31 == 0:
        bias = square * squares - linear * math.sqrt(squares) - constant
        biases[first + row] = bias if fits else OUTLIER_BIAS


def fill_lists(lists: I64s, count: Int, length: Int, keys: I64s) -> None:
    at = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if at < count * length:
        lists[at] = keys[ptx.quotient(at, length)]


def list_pairs(
    lists: I64s,
    count: Int,
    length: Int,
    tops: I64s,
    num_pairs: I32Address,
    pair_lists: I32s,
    pair_rows: I32s,
) -> None:
    """Append the rows whose keys are past their list's `tops`, and set those to the highest."""
    own = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if own >= count:
        return
    first, top, found = own * length, tops[own], 0
    tops[own] = lists[first]
    for at in range(first, first + length):
        found += lists[at] > top and lists[at] & NO_ROW != NO_ROW
    if found:
        pair = ptx.atomic_add(num_pairs, found)
        for at in range(first, first + length):
            if lists[at] > top and lists[at] & NO_ROW != NO_ROW:
                pair_lists[pair], pair_rows[pair] = own, lists[at] & NO_ROW
                pair += 1
