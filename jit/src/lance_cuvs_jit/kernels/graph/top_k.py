"""Each asker's cheapest targets, from the tensor cores, with no matrix of costs in memory.

A thread owns one asker's heap. Costs stay in registers, where nearly all are found to be above the
heap's highest. Only a *strip* of 16 targets in which one is not goes through shared memory.
"""

from math import inf
from typing import Any

import numpy as np

from lance_cuvs.backends.cuda.graph_sizes import ARITY, TILE
from lance_cuvs.graph.steps import Among
from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.graph.keys import cost_of, key_of
from lance_cuvs_jit.kernels.graph.products import products_for
from lance_cuvs_jit.kernels.ptx import (
    Address,
    F32s,
    I32s,
    I64s,
    Int,
    Kernel,
    Registers,
    cuda,
    device,
    f32,
    i32,
)
from lance_cuvs_jit.tiling import PANEL_BYTES, STRIP, GraphTiling

_EARLIER = Among.EARLIER.value


@device
def _replace_worst(lists: I64s, first: int, length: int, key: int) -> int:
    """Put a key in place of the highest of a heap, which is its first. Return the new highest."""
    at, highest = 0, key
    while True:
        rising, child = key, 0
        if ARITY * at + 1 < length:
            for number in range(1, ARITY + 1):
                place = min(ARITY * at + number, length - 1)
                other = lists[first + place]
                child = place if other > rising else child
                rising = max(other, rising)
        lists[first + at] = rising
        highest = max(highest, rising)
        if child == 0:
            return highest
        at = child


@device
def _to_costs(sums: Registers, strip: int, biases_at: int, own: Registers, worst: Registers) -> int:
    """Turn a strip's products into costs. Return the strip's bit if any may enter a heap."""
    at = biases_at + strip * STRIP * 4 + (cuda.threadIdx.x & 3) * 8
    b0, b1 = ptx.load2_shared(at)
    b2, b3 = ptx.load2_shared(at + 32)
    enters = False
    for r in range(4):
        i = 16 * strip + 2 * r
        c0, c1 = (own[r] + b0) - sums[i], (own[r] + b1) - sums[i + 1]
        c2, c3 = (own[r] + b2) - sums[i + 8], (own[r] + b3) - sums[i + 9]
        sums[i], sums[i + 1], sums[i + 8], sums[i + 9] = c0, c1, c2, c3
        enters |= min(min(c0, c1), min(c2, c3)) <= worst[r]
    return 1 << strip if cuda.any_sync(ptx.WARP, enters) else 0


@device
def _place(strip_at: int, row: int, column: int) -> int:
    """The address of a staged cost. Neither a column nor a lane's share meets a bank twice."""
    return strip_at + column * 128 + ((row + 4 * (column & 6)) & 31) * 4


@device
def _stage(sums: Registers, strip: int, wanted: int, strip_at: int) -> None:
    if strip == wanted:
        lane = cuda.threadIdx.x & 31
        for i in range(16):
            row, column = (lane >> 2) + 4 * (i & 6), (i & 8) + 2 * (lane & 3) + (i & 1)
            ptx.store_shared(_place(strip_at, row, column), sums[16 * strip + i])


def specialised(tiling: GraphTiling) -> Kernel:
    gather, arrive, add_panel = products_for(tiling.family, TILE)
    overlapped, stage_bytes = tiling.stages > 1, 2 * TILE * PANEL_BYTES
    biases_offset = tiling.stages * stage_bytes
    targets_offset, strips_offset = biases_offset + 8 * TILE, biases_offset + 16 * TILE

    @device
    def listed(in_cells: int, rows: I32s, place: int) -> int:
        return i32(rows[place] if in_cells else place)

    @device
    def fetch_side(
        stage: int, panel: int, pitch: int, in_cells: int, rows: I32s, first: int, last: int
    ) -> None:
        """Gather a panel of the listed rows from `first` on. Past `last`, or for -1, any do."""
        for step in range(8):
            slot = (cuda.threadIdx.x >> 3) + 16 * step
            row = listed(in_cells, rows, min(i32(first + slot), i32(last - 1)))
            gather(stage, slot, panel + max(row, i32(0)) * pitch)

    @device
    def fetch(stage: int, sides: Any, in_cells: int, pitch: int, tile: int, panel: int) -> None:
        points, askers, last_asker, targets, members, last = sides
        at, theirs = panel * PANEL_BYTES, stage + TILE * PANEL_BYTES
        fetch_side(stage, points + at, pitch, in_cells, askers, cuda.blockIdx.x * TILE, last_asker)
        fetch_side(theirs, targets + at, pitch, in_cells, members, tile, last)

    def keep_nearest(
        points: Address,
        biases: F32s,
        count: Int,
        targets: Address,
        target_biases: F32s,
        num_targets: Int,
        panels: Int,
        among: Int,
        in_cells: Int,
        askers: I32s,
        tile_cells: I32s,
        members: I32s,
        starts: I32s,
        by_place: Int,
        lists: I64s,
        length: Int,
    ) -> None:
        """Offer all targets to a tile of points; or `in_cells`, a cell's to a tile of `askers`.

        With `by_place`, lists are in the askers' order, and no key is mixed with its owner.
        """
        thread, lane, first_asker = cuda.threadIdx.x, cuda.threadIdx.x & 31, cuda.blockIdx.x * TILE
        first, last = i32(0), i32(num_targets)
        if in_cells:
            cell = tile_cells[cuda.blockIdx.x]
            if cell < 0:
                return
            first, last = starts[cell], starts[cell + 1]
        asker = listed(in_cells, askers, first_asker + thread)
        own_list = i32(first_asker + thread if by_place else asker)
        highest, limit, bias = 0, f32(-inf), f32(0)
        if 0 <= asker < count:
            highest, bias = lists[own_list * length], biases[asker]
            limit = cost_of(highest)
        sums = cuda.local.array(TILE, np.float32)
        own, worst = cuda.local.array(4, np.float32), cuda.local.array(4, np.float32)
        for r in range(4):
            own[r] = cuda.shfl_sync(ptx.WARP, bias, (lane >> 2) + 8 * r)
            worst[r] = cuda.shfl_sync(ptx.WARP, limit, (lane >> 2) + 8 * r)

        base, pitch = ptx.shared_memory(), i32(panels * PANEL_BYTES)
        strip_at = base + strips_offset + (thread >> 5) * 32 * STRIP * 4

        sides = (
            points,
            askers,
            i32(first_asker + TILE if in_cells else count),
            targets,
            members,
            last,
        )
        stage, half = i32(base), i32(0)
        if overlapped:
            fetch(stage, sides, in_cells, pitch, first, 0)
        for tile in range(first, last, i32(TILE)):
            # Two halves take turns, as another warp may still be ranking the last tile.
            half = i32(half ^ 4 * TILE)
            biases_at, targets_at = base + biases_offset + half, base + targets_offset + half
            target = listed(in_cells, members, min(i32(tile + thread), i32(last - 1)))
            bias = target_biases[target] if tile + thread < last else f32(inf)
            ptx.store_shared(biases_at + 4 * thread, bias)
            ptx.store_shared(targets_at + 4 * thread, ptx.float_of(target))
            for i in range(TILE):
                sums[i] = 0
            for panel in range(i32(panels)):
                other = i32(2 * base + stage_bytes - stage) if overlapped else stage
                if not overlapped:
                    cuda.syncthreads()
                    fetch(stage, sides, in_cells, pitch, tile, panel)
                arrive()  # also, no warp still reads the stage that is filled next
                next_tile, next_panel = tile + 0, panel + 1
                if next_panel == panels:
                    next_tile, next_panel = tile + TILE, 0
                if overlapped and next_tile < last:
                    fetch(other, sides, in_cells, pitch, next_tile, next_panel)
                add_panel(sums, stage, stage + TILE * PANEL_BYTES)
                stage = other

            # Spelt out: as loops these would not be unrolled, and `sums` would leave registers.
            strips = _to_costs(sums, 0, biases_at, own, worst)
            strips |= _to_costs(sums, 1, biases_at, own, worst)
            strips |= _to_costs(sums, 2, biases_at, own, worst)
            strips |= _to_costs(sums, 3, biases_at, own, worst)
            strips |= _to_costs(sums, 4, biases_at, own, worst)
            strips |= _to_costs(sums, 5, biases_at, own, worst)
            strips |= _to_costs(sums, 6, biases_at, own, worst)
            strips |= _to_costs(sums, 7, biases_at, own, worst)
            while strips:
                strip = cuda.ffs(i32(strips)) - 1
                strips &= strips - 1
                _stage(sums, 0, strip, strip_at)
                _stage(sums, 1, strip, strip_at)
                _stage(sums, 2, strip, strip_at)
                _stage(sums, 3, strip, strip_at)
                _stage(sums, 4, strip, strip_at)
                _stage(sums, 5, strip, strip_at)
                _stage(sums, 6, strip, strip_at)
                _stage(sums, 7, strip, strip_at)
                cuda.syncwarp()
                close = 0
                for column in range(STRIP):
                    close |= (ptx.load_shared(_place(strip_at, lane, column)) <= limit) << column
                while close:
                    column = cuda.ffs(i32(close)) - 1
                    close &= close - 1
                    target = ptx.bits_of(ptx.load_shared(targets_at + 4 * (strip * STRIP + column)))
                    cost = ptx.load_shared(_place(strip_at, lane, column))
                    key = key_of(cost, target, 0 if by_place else asker)
                    is_barred = (
                        target >= asker if among == _EARLIER else (among != 0) & (target == asker)
                    )
                    if key < highest and not is_barred:
                        highest = _replace_worst(lists, own_list * length, length, key)
                        limit = cost_of(highest)
                cuda.syncwarp()
                for r in range(4):
                    worst[r] = cuda.shfl_sync(ptx.WARP, limit, (lane >> 2) + 8 * r)

    return keep_nearest
