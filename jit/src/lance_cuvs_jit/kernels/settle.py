"""Each row's partition from its shortlist: at once where the lead is safe, else in float64."""

import math

from lance_cuvs.backends.cuda.cost_bounds import LARGEST_HALF
from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.ptx import (
    WARP,
    Address,
    F32s,
    F64s,
    I32Address,
    I32s,
    Int,
    U8s,
    cuda,
    device,
    f32,
    i32,
)
from lance_cuvs_jit.tiling import BLOCK_THREADS, GROUPS

_COMPONENTS_PER_CHECK = 64


@device
def _score_error(
    length: float, loss: float, longest: float, bias: float, maxima: F32s, dimension: int
) -> float:
    """The most that a row's score can be out by, for any centroid no longer than `longest`."""
    centroid_loss = maxima[1]
    if longest < f32(LARGEST_HALF):  # unclamped, so only rounding and underflow lost anything
        rounding = longest * f32(2.0**-11) + math.sqrt(f32(dimension)) * f32(2.0**-25)
        centroid_loss = min(centroid_loss, rounding)
    # Tensor cores truncate each float32 addition; the 64 covers the tag and float32 inputs.
    adding = f32(dimension + 64) * f32(2.0**-23) * ((length + loss) * longest + bias)
    return f32(1.01) * (loss * longest + (length + loss) * centroid_loss + adding) + f32(1e-30)


@device
def better_of_warp(cost: float, label: int, hop: int) -> tuple[float, int]:
    """Return the least cost among lanes a multiple of `hop` apart, with its lowest label."""
    while hop < 32:
        other_cost = cuda.shfl_xor_sync(WARP, cost, hop)
        other_label = cuda.shfl_xor_sync(WARP, label, hop)
        if other_cost < cost or (other_cost == cost and other_label < label):
            cost, label = other_cost, other_label
        hop *= 2
    return cost, label


@device
def _try_four(
    source: int,
    stride: int,
    itemsize: int,
    inv_norm: float,
    centroids: F64s,
    dimension: int,
    by_dot: int,
    candidate: int,
    cost: float,
    label: int,
) -> tuple[float, int]:
    """Try four candidates (negative for none), eight lanes each; return the warp's new leader."""
    total = 0.0 if candidate >= 0 else math.inf
    first = 0
    # A distance only grows, so most candidates are dropped after a few components.
    while first < dimension and cuda.any_sync(WARP, total <= (1e308 if by_dot else cost)):
        part = 0.0
        if candidate >= 0:
            last = min(first + _COMPONENTS_PER_CHECK, dimension)
            for j in range(first + (cuda.threadIdx.x & 7), last, 8):
                value = ptx.load_float(source + j * stride, itemsize)
                component = centroids[candidate * dimension + j]
                offset = value * inv_norm - component
                part += -value * component if by_dot else offset * offset
        total += ptx.warp_sum(part, 8)
        first += _COMPONENTS_PER_CHECK
    if candidate >= 0 and (total < cost or (total == cost and candidate < label)):
        cost, label = total, candidate
    return better_of_warp(cost, label, 8)


def find_close(
    count: Int,
    dimension: Int,
    status: U8s,
    lengths: F32s,
    losses: F32s,
    num_centroids: Int,
    by_dot: Int,
    centroid_lengths: F32s,
    maxima: F32s,
    best: F32s,
    second: F32s,
    shortlist: I32s,
    floors: F32s,
    close_groups: U8s,
    crowds: I32s,
    crowd_sizes: I32Address,
    padded_rows: Int,
    labels: I32s,
    rechecked: U8s,
) -> None:
    """Label the rows whose lead is safe, a thread per shortlist entry, padding included.

    Any other row gets a floor, which the true winner's score reaches, and a bit for each group
    whose best score reaches it. The row joins a group's crowd if the second score does too.
    """
    slot = cuda.blockIdx.x * BLOCK_THREADS + cuda.threadIdx.x
    row, lane = slot >> 3, cuda.threadIdx.x & 31
    top, leader = best[slot], shortlist[slot]
    for hop in (1, 2, 4):
        other = cuda.shfl_xor_sync(WARP, top, hop)
        other_leader = cuda.shfl_xor_sync(WARP, leader, hop)
        if other > top or (other == top and other_leader < leader):
            top, leader = other, other_leader

    longest, bias = maxima[0], maxima[2]
    if not by_dot:
        # By the triangle inequality no longer centroid is nearer than the leader.
        longest = min(longest, f32(2) * lengths[row] + centroid_lengths[leader])
        bias = longest * longest / f32(2) if longest < f32(1e18) else f32(math.inf)
    floor = top - f32(2) * _score_error(lengths[row], losses[row], longest, bias, maxima, dimension)
    valid = row < count and status[row] == 0
    # Negated, so that a bound that overflowed to NaN keeps every candidate.
    close = valid and not best[slot] < floor and shortlist[slot] < num_centroids
    crowded = close and not second[slot] < floor
    close_lanes, crowded_lanes = cuda.ballot_sync(WARP, close), cuda.ballot_sync(WARP, crowded)

    if crowded:
        place = ptx.atomic_add(crowd_sizes + (lane & 7) * 4, 1)
        crowds[(lane & 7) * padded_rows + place] = row
    if lane & 7 == 0 and row < count:
        groups = (close_lanes >> lane) & 255
        labels[row], floors[row], close_groups[row] = leader if valid else i32(0), floor, groups
        rechecked[row] = (crowded_lanes >> lane) & 255 != 0 or groups & (groups - 1) != 0


def settle(
    data: Address,
    row_stride: Int,
    stride: Int,
    itemsize: Int,
    count: Int,
    dimension: Int,
    inv_norms: F64s,
    centroids: F64s,
    by_dot: Int,
    shortlist: I32s,
    close_groups: U8s,
    crowd_sizes: I32s,
    labels: I32s,
    rechecked: U8s,
) -> None:
    """Label each rechecked row with the best leader of its close groups. A warp takes 32 rows.

    It also empties the crowds, for the next call.
    """
    own, lane = cuda.blockIdx.x * BLOCK_THREADS + cuda.threadIdx.x, cuda.threadIdx.x & 31
    if own < GROUPS:
        crowd_sizes[own] = 0
    waiting = cuda.ballot_sync(WARP, own < count and rechecked[own] != 0)
    waiting &= WARP  # numba widens the ballot with its sign
    while waiting:
        row = own - lane + cuda.ffs(waiting) - 1
        waiting &= waiting - 1
        left, cost, label = close_groups[row] + 0, 1e308, 0
        while left:
            mine = 0
            for quarter in range(4):
                mine = left if quarter == lane >> 3 else mine
                left &= left - 1
            candidate = shortlist[row * GROUPS + cuda.ffs(mine) - 1] if mine else -1
            cost, label = _try_four(
                data + row * row_stride, stride, itemsize, inv_norms[row], centroids, dimension,
                by_dot, candidate, cost, label,
            )  # fmt: skip
        if lane == 0:
            labels[row] = label
