"""Each row's partition from its shortlist: at once where the lead is safe, else in float64."""

import math

from lance_cuvs_jit.kernels import ptx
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
from lance_cuvs_jit.tiling import BLOCK_THREADS, GROUPS

_COMPONENTS_PER_CHECK = 64


@device
def score_error(
    length: float, loss: float, reach: float, bias: float, limits: F32s, dimension: int
) -> float:
    """The most that a row's score can be out by, for any centroid no longer than `reach`."""
    centroid_loss = limits[1]
    if reach < f32(65504):  # nothing was clamped, so only rounding and underflow lost anything
        rounding = reach * f32(2.0**-11) + math.sqrt(f32(dimension)) * f32(2.0**-25)
        centroid_loss = min(centroid_loss, rounding)
    # Tensor cores truncate each float32 addition; the 64 covers the tag and float32 inputs.
    adding = f32(dimension + 64) * f32(2.0**-23) * ((length + loss) * reach + bias)
    return f32(1.01) * (loss * reach + (length + loss) * centroid_loss + adding) + f32(1e-30)


@device
def better_of_warp(cost: float, label: int, hop: int) -> tuple[float, int]:
    """The least cost among lanes a multiple of `hop` apart; ties go to the lowest label."""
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
    gain: float,
    centroids: F64s,
    dimension: int,
    by_dot: int,
    candidate: int,
    cost: float,
    label: int,
) -> tuple[float, int]:
    """Each eight lanes measure one candidate (none if negative) against the warp's leader."""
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
                offset = value * gain - component
                part += -value * component if by_dot else offset * offset
        total += ptx.warp_sum(part, 8)
        first += _COMPONENTS_PER_CHECK
    if candidate >= 0 and (total < cost or (total == cost and candidate < label)):
        cost, label = total, candidate
    return better_of_warp(cost, label, 8)


def settle(
    data: Address,
    row_stride: Int,
    stride: Int,
    itemsize: Int,
    count: Int,
    dimension: Int,
    status: U8s,
    gains: F64s,
    lengths: F32s,
    losses: F32s,
    centroids: F64s,
    num_centroids: Int,
    by_dot: Int,
    centroid_lengths: F32s,
    limits: F32s,
    best: F32s,
    second: F32s,
    shortlist: I32s,
    labels: I32s,
    rechecked: U8s,
) -> None:
    """A thread per shortlist entry, padding included; a warp settles its four rows together."""
    slot = cuda.blockIdx.x * BLOCK_THREADS + cuda.threadIdx.x
    row, lane = slot >> 3, cuda.threadIdx.x & 31
    top, leader = best[slot], shortlist[slot]
    for hop in (1, 2, 4):
        other = cuda.shfl_xor_sync(WARP, top, hop)
        other_leader = cuda.shfl_xor_sync(WARP, leader, hop)
        if other > top or (other == top and other_leader < leader):
            top, leader = other, other_leader

    reach, bias = limits[0], limits[2]
    if not by_dot:
        # By the triangle inequality no longer centroid is nearer than the leader.
        reach = min(reach, f32(2) * lengths[row] + centroid_lengths[leader])
        bias = reach * reach / f32(2) if reach < f32(1e18) else f32(math.inf)
    floor = top - f32(2) * score_error(lengths[row], losses[row], reach, bias, limits, dimension)
    valid = row < count and status[row] == 0
    # Negated, so that a bound that overflowed to NaN keeps every candidate.
    close = valid and not best[slot] < floor and shortlist[slot] < num_centroids
    crowded = close and not second[slot] < floor
    close_lanes, crowded_lanes = cuda.ballot_sync(WARP, close), cuda.ballot_sync(WARP, crowded)

    for first_lane in range(0, 32, GROUPS):
        entries, groups = (close_lanes >> first_lane) & 255, (crowded_lanes >> first_lane) & 255
        unsure = groups != 0 or entries & (entries - 1) != 0
        owner = (slot - lane + first_lane) >> 3
        label = 0
        if unsure:
            source, gain, cost = data + owner * row_stride, gains[owner], 1e308
            # Rounds -2 and -1 try the groups' leaders; round g, the whole of a crowded group g.
            for turn in range(-2, GROUPS):
                if turn >= 0 and not (groups >> turn) & 1:
                    continue
                for start in range(turn, num_centroids if turn >= 0 else turn + 1, 4 * GROUPS):
                    candidate = start + (lane >> 3) * GROUPS
                    if turn < 0:
                        group = (turn + 2) * 4 + (lane >> 3)
                        listed = (entries >> group) & 1
                        candidate = shortlist[owner * GROUPS + group] if listed else -1
                    if candidate >= num_centroids:
                        candidate = -1
                    cost, label = _try_four(
                        source, stride, itemsize, gain, centroids, dimension, by_dot, candidate,
                        cost, label,
                    )  # fmt: skip
        if lane == first_lane and row < count:
            labels[row] = i32(label) if unsure else leader if valid else i32(0)
            rechecked[row] = unsure


def mark_within(
    count: Int,
    dimension: Int,
    by_dot: Int,
    status: U8s,
    lengths: F32s,
    losses: F32s,
    limits: F32s,
    largest_bias: Real,
    best: F32s,
    marks: U8s,
) -> None:
    """A thread per row, scored against queries whose biases include their limits (see `Sieve`)."""
    row = cuda.blockIdx.x * BLOCK_THREADS + cuda.threadIdx.x
    if row >= count:
        return
    top, length = best[row * GROUPS], lengths[row]
    for group in range(1, GROUPS):
        top = max(top, best[row * GROUPS + group])
    needed = f32(0) if by_dot else length * length / f32(2)
    error = score_error(
        length, losses[row], limits[0], f32(largest_bias) + needed, limits, dimension
    )
    marks[row] = status[row] == 0 and not top + error < needed
