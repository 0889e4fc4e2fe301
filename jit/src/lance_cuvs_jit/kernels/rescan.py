"""The exact leader of a crowded group: one whose second score is also too close to call.

The shortlist does not say which centroid has that score. So the tensor cores score the group again,
for 16 such rows at once, and float64 sees only the few centroids that reach a row's floor.
"""

import math

import numpy as np

from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.ptx import (
    WARP,
    Address,
    F32s,
    F64s,
    I32Address,
    I32s,
    Int,
    Registers,
    cuda,
    device,
)
from lance_cuvs_jit.tiling import BLOCK_WARPS, GROUPS, PADDING, PANEL_BYTES, RESCAN_ROWS

_PLACES = BLOCK_WARPS * RESCAN_ROWS
_EIGHTS = PADDING // GROUPS // 8
"""The runs of eight centroids that a warp scores at once. Its sums are laid out as in `nearest`."""
_SUMS = 4 * _EIGHTS


@device
def _chunk(panels: int, padded: int, vector: int, half_panel: int) -> tuple[int, int, int, int]:
    """Load a lane's 8 components. Their order does not matter, as both factors have the same."""
    chunk = ((half_panel & 1) * 4 + (cuda.threadIdx.x & 3)) ^ (vector & 7)
    at = panels + ((half_panel >> 1) * padded + vector) * PANEL_BYTES + chunk * 16
    return ptx.load4_words(at)  # type: ignore[no-any-return]


@device
def _member(first: int, lane: int, i: int) -> int:
    """Return the centroid that a lane's `i`th sum scores."""
    return first + ((i >> 2) * 8 + (lane & 3) * 2 + (i & 1)) * GROUPS


@device
def _hits(sums: Registers, upper_floor: float, lower_floor: float) -> int:
    hits = 0
    for i in range(_SUMS):
        hits |= (not sums[i] < (lower_floor if i & 2 else upper_floor)) << i
    return hits


def rescan(
    data: Address,
    row_stride: Int,
    stride: Int,
    itemsize: Int,
    count: Int,
    dimension: Int,
    inv_norms: F64s,
    row_panels: I32Address,
    padded_rows: Int,
    centroid_panels: I32Address,
    padded_centroids: Int,
    num_centroids: Int,
    num_panels: Int,
    biases: F32s,
    centroids: F64s,
    by_dot: Int,
    floors: F32s,
    crowds: I32s,
    crowd_sizes: I32s,
    shortlist: I32s,
) -> None:
    """Write each crowded group's exact leader to the shortlist.

    A block takes rows of one group's crowd, and its warps divide the group's centroids.
    """
    costs, winners = cuda.shared.array(_PLACES, np.float64), cuda.shared.array(_PLACES, np.int32)
    sums = cuda.local.array(_SUMS, np.float32)
    group, lane, warp = cuda.blockIdx.x % GROUPS, cuda.threadIdx.x & 31, cuda.threadIdx.x >> 5
    size, step = crowd_sizes[group], cuda.gridDim.x // GROUPS * RESCAN_ROWS
    for start in range(cuda.blockIdx.x // GROUPS * RESCAN_ROWS, size, step):
        # Each of the first 16 lanes keeps the best so far for its own row.
        own = crowds[group * padded_rows + min(start + (lane & 15), size - 1)]
        upper = cuda.shfl_sync(WARP, own, lane >> 2)
        lower = cuda.shfl_sync(WARP, own, (lane >> 2) + 8)
        cost, label = math.inf, shortlist[own * GROUPS + group] + 0
        for first in range(warp * PADDING + group, padded_centroids, BLOCK_WARPS * PADDING):
            for i in range(_SUMS):
                sums[i] = biases[_member(first, lane, i)]
            for half in range(2 * num_panels):
                u0, u1, u2, u3 = _chunk(row_panels, padded_rows, upper, half)
                l0, l1, l2, l3 = _chunk(row_panels, padded_rows, lower, half)
                for j in range(_EIGHTS):
                    centroid = first + (8 * j + (lane >> 2)) * GROUPS
                    b0, b1, b2, b3 = _chunk(centroid_panels, padded_centroids, centroid, half)
                    ptx.mma_in_halves(sums, 4 * j, (u0, l0, u1, l1, b0, b1))
                    ptx.mma_in_halves(sums, 4 * j, (u2, l2, u3, l3, b2, b3))
            hits = _hits(sums, floors[upper], floors[lower])
            while cuda.any_sync(WARP, hits != 0):
                finder = cuda.ffs(cuda.ballot_sync(WARP, hits != 0)) - 1
                i = cuda.ffs(cuda.shfl_sync(WARP, hits, finder)) - 1
                hits &= hits - (lane == finder)
                place, candidate = (finder >> 2) + (i & 2) * 4, _member(first, finder, i)
                row, total = cuda.shfl_sync(WARP, own, place), 0.0
                if candidate >= num_centroids or start + place >= size:
                    continue
                for j in range(lane, dimension, 32):
                    value = ptx.load_float(data + row * row_stride + j * stride, itemsize)
                    component = centroids[candidate * dimension + j]
                    offset = value * inv_norms[row] - component
                    total += -value * component if by_dot else offset * offset
                total = ptx.warp_sum(total, 32)
                if lane == place and (total < cost or (total == cost and candidate < label)):
                    cost, label = total, candidate

        if lane < RESCAN_ROWS:
            costs[warp * RESCAN_ROWS + lane], winners[warp * RESCAN_ROWS + lane] = cost, label
        cuda.syncthreads()
        if cuda.threadIdx.x < min(RESCAN_ROWS, size - start):
            for at in range(lane + RESCAN_ROWS, _PLACES, RESCAN_ROWS):
                if costs[at] < cost or (costs[at] == cost and winners[at] < label):
                    cost, label = costs[at], winners[at]
            shortlist[own * GROUPS + group] = label
        cuda.syncthreads()
