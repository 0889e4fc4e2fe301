"""Centroid updates. A stable counting sort groups each cluster's members, which are then added
in a fixed order: floating-point atomics would give other bytes on every run.

Arrays are `[subspace][...]`, and subspace `p` is columns `p * width` onwards of the points.
"""

import math

import numpy as np

from lance_cuvs.backends.cuda.cost_bounds import LARGEST_HALF
from lance_cuvs.numerics.screening import MIN_LENGTH
from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.ptx import (
    WARP,
    Address,
    F32s,
    F64s,
    I32Address,
    I32s,
    Int,
    cuda,
    device,
)
from lance_cuvs_jit.tiling import BLOCK_THREADS, BLOCK_WARPS

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def rank_members(
    labels: I32s,
    count: Int,
    size: Int,
    chunks: Int,
    chunk_rows: Int,
    tallies: I32Address,
    ranks: I32s,
) -> None:
    """Rank the points within their clusters, a warp per chunk. `tallies` must start at zero."""
    subspace, first = cuda.blockIdx.x // chunks, cuda.blockIdx.x % chunks * chunk_rows
    lane = cuda.threadIdx.x
    for start in range(first, min(first + chunk_rows, count), 32):
        point = start + lane
        label = labels[subspace * count + point] if point < count else ptx.i32(-1)
        peers = cuda.match_any_sync(WARP, label)
        leader, before = cuda.ffs(peers) - 1, ptx.i32(0)
        if lane == leader and point < count:
            tally = tallies + (cuda.blockIdx.x * size + label) * 4
            before = ptx.atomic_add(tally, cuda.popc(peers))
        before = cuda.shfl_sync(WARP, before, leader)
        if point < count:
            ranks[subspace * count + point] = before + cuda.popc(peers & ((1 << lane) - 1))


def count_members(
    subspaces: Int,
    size: Int,
    chunks: Int,
    tallies: I32s,
    cursors: I32Address,
    counts: I32s,
    starts: I32s,
) -> None:
    """Turn a cluster's tallies into offsets and claim room from zeroed `cursors`, a thread each."""
    index = cuda.blockIdx.x * BLOCK_THREADS + cuda.threadIdx.x
    if index >= subspaces * size:
        return
    subspace, total = index // size, 0
    for chunk in range(chunks):
        at = (subspace * chunks + chunk) * size + index % size
        tallies[at], total = total, total + tallies[at]
    counts[index] = total
    starts[index] = ptx.atomic_add(cursors + subspace * 4, total)


def order_members(
    labels: I32s,
    count: Int,
    size: Int,
    chunks: Int,
    chunk_rows: Int,
    tallies: I32s,
    ranks: I32s,
    starts: I32s,
    order: I32s,
) -> None:
    """List the points cluster by cluster in `order`, a block per chunk."""
    subspace, first = cuda.blockIdx.x // chunks, cuda.blockIdx.x % chunks * chunk_rows
    for point in range(first + cuda.threadIdx.x, min(first + chunk_rows, count), BLOCK_THREADS):
        label = labels[subspace * count + point]
        place = starts[subspace * size + label] + tallies[cuda.blockIdx.x * size + label]
        order[subspace * count + place + ranks[subspace * count + point]] = point


@device
def _component(
    data: int, itemsize: int, dimension: int, inv_norms: F64s, unit: int, row: int, j: int
) -> float:
    value = ptx.load_float(data + (row * dimension + j) * itemsize, itemsize)
    return value * inv_norms[row] if unit else value


def find_means(
    data: Address,
    itemsize: Int,
    count: Int,
    dimension: Int,
    inv_norms: F64s,
    unit: Int,
    width: Int,
    size: Int,
    column_bits: Int,
    slices: Int,
    counts: I32s,
    starts: I32s,
    order: I32s,
    centroids: F64s,
    means: F64s,
    errors: F64s,
    improvements: F64s,
) -> None:
    """Find means and errors, a block per cluster and slice of `2**column_bits <= 32` columns."""
    shifts = cuda.shared.array(BLOCK_THREADS, np.float64)
    squares = cuda.shared.array(BLOCK_THREADS, np.float64)
    thread, columns = cuda.threadIdx.x, 1 << column_bits
    cluster = cuda.blockIdx.x // slices
    subspace, members = cluster // size, counts[cluster]
    j = cuda.blockIdx.x % slices * columns + (thread & (columns - 1))
    first, stride = subspace * count + starts[cluster], BLOCK_THREADS >> column_bits
    centre, shift, square = 0.0, 0.0, 0.0
    if j < width:
        centre, column = centroids[cluster * width + j], subspace * width + j
        for start in range(thread >> column_bits, members, 4 * stride):
            for i in range(4):  # without a branch, so that the four loads overlap
                member = start + i * stride
                row = order[first + min(member, members - 1)]
                # Offsets from the centroid keep their precision however far away the origin is.
                offset = (
                    _component(data, itemsize, dimension, inv_norms, unit, row, column) - centre
                )
                offset = offset if member < members else 0.0
                shift += offset
                square += offset * offset
    shifts[thread], squares[thread] = shift, square
    cuda.syncthreads()
    if thread >= 32:
        return
    shift, square = 0.0, 0.0
    if thread < columns:
        for other in range(thread, BLOCK_THREADS, columns):
            shift += shifts[other]
            square += squares[other]
        shift /= max(members, 1)
        if j < width:
            means[cluster * width + j] = centre + shift
    square, moved = ptx.warp_sum(square, 32), ptx.warp_sum(shift * shift, 32)
    if thread == 0:
        errors[cuda.blockIdx.x], improvements[cuda.blockIdx.x] = square, moved * members


def place_centroids(
    data: Address,
    itemsize: Int,
    count: Int,
    dimension: Int,
    inv_norms: F64s,
    unit: Int,
    width: Int,
    old_size: Int,
    size: Int,
    subspaces: Int,
    donors: I32s,
    ranks: I32s,
    weights: F32s,
    starts: I32s,
    order: I32s,
    means: F64s,
    spherical: Int,
    centroids: F64s,
) -> None:
    """Carry out a `Placement`, a warp per centroid. With no old clusters, `ranks` are points."""
    index = cuda.blockIdx.x * BLOCK_WARPS + (cuda.threadIdx.x >> 5)
    if index >= subspaces * size:
        return
    subspace, lane, weight = index // size, cuda.threadIdx.x & 31, weights[index]
    donor, row = subspace * old_size + donors[index], ranks[index]
    if old_size and weight > 0:
        row = order[subspace * count + starts[donor] + row]
    squares = 0.0
    for j in range(lane, width, 32):
        # `means` may be `centroids` itself; then only a warp's own is read.
        value = means[donor * width + j] if weight < 1 else 0.0
        if weight > 0:
            member = _component(
                data, itemsize, dimension, inv_norms, unit, row, subspace * width + j
            )
            value = member + (1.0 - weight) * (value - member)
        elif weight < 0:
            value += weight * (centroids[index * width + j] - value)
        centroids[index * width + j] = value
        squares += value * value
    length = math.sqrt(ptx.warp_sum(squares, 32))
    for j in range(lane, width, 32):
        value = centroids[index * width + j]
        if spherical:
            value = value / length if length >= MIN_LENGTH else 0.0
        if itemsize < 8:  # as the model will be stored, whose range an overshoot could pass
            largest = LARGEST_HALF if itemsize == 2 else _LARGEST_FLOAT
            value = ptx.rounded(max(min(value, largest), -largest), itemsize)
        centroids[index * width + j] = value
