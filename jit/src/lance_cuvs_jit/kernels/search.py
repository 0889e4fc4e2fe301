"""What an exact search needs around the graph's top-k kernel: points before, and float64 after."""

import math
from typing import Any

import numpy as np

from lance_cuvs.backends.cuda.cost_bounds import (
    HIGHEST_CEILING,
    LARGEST_HALF,
    LOWEST_CEILING,
    NO_ROW,
    OUTLIER_BIAS,
)
from lance_cuvs.backends.cuda.graph_sizes import PANEL_WIDTH, THREADS
from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.graph.keys import key_of
from lance_cuvs_jit.kernels.ptx import (
    Address,
    F32s,
    F64s,
    I32Address,
    I32s,
    I64s,
    Int,
    Real,
    U8s,
    cuda,
    device,
    f32,
    i32,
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
        ptx.store_float(points + 2 * (row * width + j), value, 2)
    squares, fits = ptx.warp_sum(squares, 32), cuda.all_sync(ptx.WARP, fits)
    if cuda.threadIdx.x & 31 == 0:
        bias = square * squares - linear * math.sqrt(squares) - constant
        biases[row] = bias if fits else OUTLIER_BIAS


@device
def _ceiling(threshold: float, scale: float, slope: float, offset: float) -> int:
    """Return a key above that of every row within the threshold (see `CostBounds`)."""
    limit = threshold * scale * slope
    limit += abs(limit) * 2.0**-40 + offset
    limit += abs(limit) * 2.0**-22
    limit = max(limit, LOWEST_CEILING) if limit < HIGHEST_CEILING else HIGHEST_CEILING  # or NaN
    return key_of(f32(limit), 0, 0) | NO_ROW


def fill_lists(
    lists: I64s,
    count: Int,
    length: Int,
    in_cells: Int,
    askers: I32s,
    thresholds: F64s,
    scale: Real,
    slopes: F64s,
    offsets: F64s,
) -> None:
    """Fill each list with its query's ceiling, which another lane may be lowering."""
    at = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if at < count * length:
        place = ptx.quotient(at, length)
        query = askers[place] if in_cells else place
        lists[at] = _ceiling(thresholds[query], scale, slopes[query], offsets[query])


@device
def _term(query: Any, row: Any, j: int, by_dot: int) -> float:
    """Return one component's share of a cost. A vector is `(address, itemsize, factor)`."""
    one = ptx.product(ptx.load_float(query[0] + j * query[1], query[1]), query[2])
    other = ptx.product(ptx.load_float(row[0] + j * row[1], row[1]), row[2])
    return ptx.product(-one, other) if by_dot else ptx.product(one - other, one - other)


@device
def _cost(query: Any, row: Any, dimension: int, by_dot: int) -> float:
    """Return a pair's cost, added up in the order of the CPU's kernel, so that the two agree."""
    total, whole, j = 0.0, dimension & -32, cuda.threadIdx.x & 31
    if row[1] == 1:
        for at in range(j, dimension, 32):
            total += cuda.popc(i32(ptx.load_byte(query[0] + at) ^ ptx.load_byte(row[0] + at)))
        return ptx.warp_sum(total, 32)
    while j + 96 < whole:  # four at a time, so that their loads overlap
        first, second = _term(query, row, j, by_dot), _term(query, row, j + 32, by_dot)
        third, fourth = _term(query, row, j + 64, by_dot), _term(query, row, j + 96, by_dot)
        total, j = total + first + second + third + fourth, j + 128
    for at in range(j, whole, 32):
        total += _term(query, row, at, by_dot)
    total = ptx.warp_sum(total, 32)
    for at in range(whole, dimension):
        total += _term(query, row, at, by_dot)
    return total


@device
def _is_worse(cost: float, row_id: int, other_cost: float, other_id: int) -> bool:
    return cost > other_cost or (cost == other_cost and row_id > other_id)


@device
def _offer(costs: F64s, ids: I64s, first: int, k: int, cost: float, row_id: int) -> None:
    """Put a row in place of the worst of a binary heap, if it is better."""
    if not _is_worse(costs[first], ids[first], cost, row_id):
        return
    at = first
    while 2 * (at - first) + 1 < k:
        child = 2 * at - first + 1
        if child + 1 < first + k:
            child += _is_worse(costs[child + 1], ids[child + 1], costs[child], ids[child])
        if not _is_worse(costs[child], ids[child], cost, row_id):
            break
        costs[at], ids[at] = costs[child], ids[child]
        at = child
    costs[at], ids[at] = cost, row_id


def rank_lists(
    lists: I64s,
    count: Int,
    length: Int,
    in_cells: Int,
    askers: I32s,
    thresholds: F64s,
    scale: Real,
    slopes: F64s,
    offsets: F64s,
    queries: Address,
    query_itemsize: Int,
    query_factors: F64s,
    k: Int,
    kept_costs: F64s,
    kept_ids: I64s,
    rows: Address,
    itemsize: Int,
    row_factors: F64s,
    row_ids: I64s,
    has_factors: Int,
    dimension: Int,
    by_dot: Int,
    is_again: Int,
    tops: I64s,
    is_priced: U8s,
    num_crowded: I32Address,
    crowded: I32s,
) -> None:
    """Price each list's rows, a warp for a list, and offer them to its query's heap.

    `tops` keeps each query's highest key, so that a longer list skips what was offered before.
    """
    place, lane = (cuda.blockIdx.x * THREADS + cuda.threadIdx.x) >> 5, cuda.threadIdx.x & 31
    if place >= count:
        return
    query = askers[place] if in_cells else place
    threshold, slope, offset, top = thresholds[query], slopes[query], offsets[query], tops[query]
    ceiling, factor = _ceiling(threshold, scale, slope, offset), 1.0
    if has_factors:
        factor = query_factors[query]
    asking = queries + query * dimension * query_itemsize, query_itemsize, factor
    for end in range(length, 0, -32):  # the lowest keys lie last
        own = lists[place * length + end - 1 - lane] if lane < end else NO_ROW
        is_new = (own & NO_ROW != NO_ROW) & ((own > top) | (is_again == 0))
        while cuda.any_sync(ptx.WARP, is_new & (own < ceiling)):
            chosen = cuda.ffs(i32(cuda.ballot_sync(ptx.WARP, is_new & (own < ceiling)))) - 1
            row, is_new = cuda.shfl_sync(ptx.WARP, i32(own), chosen), is_new & (lane != chosen)
            factor = row_factors[row] if has_factors else 1.0
            offered = rows + row * dimension * itemsize, itemsize, factor
            cost = _cost(asking, offered, dimension, by_dot)
            if lane == 0:
                _offer(kept_costs, kept_ids, query * k, k, cost, row_ids[row])
                threshold, is_priced[row] = kept_costs[query * k], 1
            threshold = cuda.shfl_sync(ptx.WARP, threshold, 0)
            ceiling = _ceiling(threshold, scale, slope, offset)
    cuda.syncwarp()  # every lane has read what the first now writes
    if lane == 0:
        top = lists[place * length]
        thresholds[query], tops[query] = threshold, top
        if top & NO_ROW != NO_ROW and top < ceiling:
            crowded[ptx.atomic_add(num_crowded, 1)] = query
