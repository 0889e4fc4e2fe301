"""Each row's shortlist of centroids, from the tensor cores, with no matrix of scores in memory.

A warp scores *slabs* of 16 rows. Of each 8 centroids a lane holds four sums: rows `lane / 4` and
8 below it, by centroids `2 * (lane % 4)` and the next. So a lane's four running leaders per slab
are those of two groups for two rows, and lanes never need to compare notes.
"""

import numpy as np

from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.ptx import (
    F32Address,
    F32s,
    I32Address,
    I32s,
    Int,
    Kernel,
    Registers,
    cuda,
    device,
    i32,
)
from lance_cuvs_jit.tiling import GROUPS, PADDING_BIAS, PANEL_BYTES, NearestTiling


@device
def _clear(best: Registers, second: Registers, tiles: Registers, slabs: int) -> None:
    for i in range(4 * slabs):
        best[i] = second[i] = PADDING_BIAS
        tiles[i] = 0


@device
def _start_from_biases(sums: Registers, first: int, eights: int, biases: int) -> None:
    for j in range(eights):
        even, odd = ptx.load2(biases + (cuda.threadIdx.x & 3) * 8 + j * 32)
        sums[first + 4 * j] = sums[first + 4 * j + 2] = even
        sums[first + 4 * j + 1] = sums[first + 4 * j + 3] = odd


@device
def _keep_leaders(
    sums: Registers,
    first: int,
    eights: int,
    tile: int,
    best: Registers,
    second: Registers,
    tiles: Registers,
    i: int,
) -> None:
    leader, runner_up = best[i], second[i]
    for j in range(eights):
        score = ptx.tag(sums[first + 4 * j], j)
        runner_up = max(runner_up, min(leader, score))
        leader = max(leader, score)
    tiles[i] = i32(tile) if leader != best[i] else tiles[i]
    best[i], second[i] = leader, runner_up


@device
def _keep_slab(
    sums: Registers,
    slab: int,
    eights: int,
    tile: int,
    best: Registers,
    second: Registers,
    tiles: Registers,
) -> None:
    # Spelt out: as one loop this is too long to be unrolled, and `sums` would leave registers.
    first = slab * eights * 4
    _keep_leaders(sums, first, eights, tile, best, second, tiles, 4 * slab)
    _keep_leaders(sums, first + 1, eights, tile, best, second, tiles, 4 * slab + 1)
    _keep_leaders(sums, first + 2, eights, tile, best, second, tiles, 4 * slab + 2)
    _keep_leaders(sums, first + 3, eights, tile, best, second, tiles, 4 * slab + 3)


@device
def _write_shortlists(
    best: Registers,
    second: Registers,
    tiles: Registers,
    slabs: int,
    tile_size: int,
    first_row: int,
    best_out: F32s,
    second_out: F32s,
    labels_out: I32s,
) -> None:
    lane = cuda.threadIdx.x & 31
    for i in range(4 * slabs):
        group = (lane & 3) * 2 + (i & 1)
        slot = (first_row + (i >> 1) * 8 + (lane >> 2)) * GROUPS + group
        best_out[slot], second_out[slot] = best[i], second[i]
        labels_out[slot] = tiles[i] * tile_size + ptx.tag_of(best[i]) * GROUPS + group


def specialised(tiling: NearestTiling) -> Kernel:
    return _warpgroup_kernel(tiling) if tiling.family == "hopper" else _warp_kernel(tiling)


def _warp_kernel(tiling: NearestTiling) -> Kernel:
    """Build the `mma.sync` kernel: two slabs a warp.

    With one stage, copies do not overlap products.
    """
    rows, size, stage_bytes = tiling.rows, tiling.centroids, tiling.stage_bytes
    threads, eights, overlapped = tiling.threads, size // 8, tiling.family != "turing"
    copy, multiply = (ptx.copy16_async, ptx.mma) if overlapped else (ptx.copy16, ptx.mma_in_halves)

    @device
    def fetch(stage: int, row_panel: int, centroid_panel: int) -> None:
        at = cuda.threadIdx.x * 16
        for offset in range(0, rows * PANEL_BYTES, threads * 16):
            copy(stage + at + offset, row_panel + at + offset)
        for offset in range(0, size * PANEL_BYTES, threads * 16):
            copy(stage + rows * PANEL_BYTES + at + offset, centroid_panel + at + offset)

    @device
    def add_step(sums: Registers, stage: int, step: int) -> None:
        lane, warp = cuda.threadIdx.x & 31, cuda.threadIdx.x >> 5
        a_at = stage + (warp * 32 + (lane & 15)) * PANEL_BYTES
        a_at += ((2 * step + (lane >> 4)) ^ (lane & 7)) * 16
        b_at = stage + (rows + (lane & 7) + (lane >> 4) * 8) * PANEL_BYTES
        b_at += ((2 * step + ((lane >> 3) & 1)) ^ (lane & 7)) * 16
        a0, a1, a2, a3 = ptx.load_matrices(a_at)
        a4, a5, a6, a7 = ptx.load_matrices(a_at + 16 * PANEL_BYTES)
        for j in range(0, eights, 2):
            b0, b1, b2, b3 = ptx.load_matrices(b_at + j * 8 * PANEL_BYTES)
            multiply(sums, 4 * j, (a0, a1, a2, a3, b0, b1))
            multiply(sums, 4 * j + 4, (a0, a1, a2, a3, b2, b3))
            multiply(sums, 4 * (eights + j), (a4, a5, a6, a7, b0, b1))
            multiply(sums, 4 * (eights + j) + 4, (a4, a5, a6, a7, b2, b3))

    def nearest(
        row_panels: I32Address,
        padded_rows: Int,
        centroid_panels: I32Address,
        padded_centroids: Int,
        num_centroids: Int,
        num_panels: Int,
        biases: F32Address,
        best_out: F32s,
        second_out: F32s,
        labels_out: I32s,
    ) -> None:
        sums = cuda.local.array(size, np.float32)
        best, second = cuda.local.array(8, np.float32), cuda.local.array(8, np.float32)
        tiles = cuda.local.array(8, np.int32)
        _clear(best, second, tiles, 2)
        first_row = cuda.blockIdx.x * rows
        mine = row_panels + first_row * PANEL_BYTES
        stage = ptx.shared_memory() + 0
        other = stage + stage_bytes
        num_tiles = (num_centroids + size - 1) // size
        if overlapped:
            fetch(stage, mine, centroid_panels)
        for tile in range(num_tiles):
            _start_from_biases(sums, 0, eights, biases + tile * size * 4)
            _start_from_biases(sums, 4 * eights, eights, biases + tile * size * 4)
            for panel in range(num_panels):
                if overlapped:
                    ptx.await_copies()
                cuda.syncthreads()  # no warp still reads the stage that is refilled next
                next_tile, next_panel = tile, panel + overlapped
                if next_panel == num_panels:
                    next_tile, next_panel = tile + 1, 0
                if next_tile < num_tiles:
                    theirs = next_panel * padded_centroids + next_tile * size
                    fetch(
                        other if overlapped else stage,
                        mine + next_panel * padded_rows * PANEL_BYTES,
                        centroid_panels + theirs * PANEL_BYTES,
                    )
                if not overlapped:
                    cuda.syncthreads()
                add_step(sums, stage, 0)
                add_step(sums, stage, 1)
                add_step(sums, stage, 2)
                add_step(sums, stage, 3)
                if overlapped:
                    stage, other = other, stage
            _keep_slab(sums, 0, eights, tile, best, second, tiles)
            _keep_slab(sums, 1, eights, tile, best, second, tiles)
        first_row += (cuda.threadIdx.x >> 5) * 32
        _write_shortlists(best, second, tiles, 2, size, first_row, best_out, second_out, labels_out)

    return nearest


def _warpgroup_kernel(tiling: NearestTiling) -> Kernel:
    """Build the `wgmma` kernel: one slab a warp, and one more warp keeps a ring of stages full.

    Warpgroups wait only for the ring, so one ranks its scores while another multiplies.
    """
    rows, size, stages = tiling.rows, tiling.centroids, tiling.stages
    stage_bytes, resident_bytes = tiling.stage_bytes, tiling.resident_bytes
    row_bytes, centroid_bytes = rows * PANEL_BYTES, size * PANEL_BYTES
    resident, warps, eights, num_sums = resident_bytes > 0, rows // 16, size // 8, size // 2
    add_panel = ptx.panel_product(size)
    # Offsets of the barriers: a stage was filled, a stage was read, the resident rows arrived.
    filled = resident_bytes + stages * stage_bytes
    drained, arrived = filled + 8 * stages, filled + 16 * stages

    @device
    def produce(
        base: int,
        mine: int,
        padded_rows: int,
        theirs: int,
        padded_centroids: int,
        num_tiles: int,
        num_panels: int,
    ) -> None:
        if resident:
            ptx.barrier_expect(base + arrived, num_panels * row_bytes)
            for panel in range(num_panels):
                source = mine + panel * padded_rows * PANEL_BYTES
                ptx.copy_bulk(base + panel * row_bytes, source, row_bytes, base + arrived)
        slot, parity = 0, 1  # waiting on parity 1 passes at once for a new barrier
        for tile in range(num_tiles):
            for panel in range(num_panels):
                stage, barrier = (
                    base + resident_bytes + slot * stage_bytes,
                    base + filled + 8 * slot,
                )
                ptx.barrier_wait(base + drained + 8 * slot, parity)
                ptx.barrier_expect(barrier, stage_bytes)
                source = theirs + (panel * padded_centroids + tile * size) * PANEL_BYTES
                ptx.copy_bulk(stage, source, centroid_bytes, barrier)
                if not resident:
                    source = mine + panel * padded_rows * PANEL_BYTES
                    ptx.copy_bulk(stage + centroid_bytes, source, row_bytes, barrier)
                slot, parity = (0, parity ^ 1) if slot == stages - 1 else (slot + 1, parity)

    def nearest(
        row_panels: I32Address,
        padded_rows: Int,
        centroid_panels: I32Address,
        padded_centroids: Int,
        num_centroids: Int,
        num_panels: Int,
        biases: F32Address,
        best_out: F32s,
        second_out: F32s,
        labels_out: I32s,
    ) -> None:
        base = (ptx.shared_memory() + 1023) & -1024
        lane = cuda.threadIdx.x & 31
        warp = cuda.shfl_sync(ptx.WARP, cuda.threadIdx.x >> 5, 0)  # provably uniform
        first_row = cuda.blockIdx.x * rows
        num_tiles = (num_centroids + size - 1) // size
        if cuda.threadIdx.x == 0:
            for slot in range(stages):
                ptx.barrier_init(base + filled + 8 * slot, 1)
                ptx.barrier_init(base + drained + 8 * slot, warps * 32)
            ptx.barrier_init(base + arrived, 1)
            ptx.publish_barriers()
        cuda.syncthreads()
        if warp == warps:
            if lane == 0:
                mine = row_panels + first_row * PANEL_BYTES
                produce(
                    base,
                    mine,
                    padded_rows,
                    centroid_panels,
                    padded_centroids,
                    num_tiles,
                    num_panels,
                )
            return

        sums = cuda.local.array(num_sums, np.float32)
        best, second = cuda.local.array(4, np.float32), cuda.local.array(4, np.float32)
        tiles = cuda.local.array(4, np.int32)
        _clear(best, second, tiles, 1)
        if resident:
            ptx.barrier_wait(base + arrived, 0)
        slot, parity = 0, 0
        for tile in range(num_tiles):
            _start_from_biases(sums, 0, eights, biases + tile * size * 4)
            for panel in range(num_panels):
                stage = base + resident_bytes + slot * stage_bytes
                own = base + panel * row_bytes if resident else stage + centroid_bytes
                own += (warp >> 2) * 64 * PANEL_BYTES
                ptx.barrier_wait(base + filled + 8 * slot, parity)
                add_panel(sums, 0, (ptx.panel_descriptor(own), ptx.panel_descriptor(stage)))
                ptx.barrier_arrive(base + drained + 8 * slot)
                slot, parity = (0, parity ^ 1) if slot == stages - 1 else (slot + 1, parity)
            _keep_slab(sums, 0, eights, tile, best, second, tiles)
        first_row += warp * 16
        _write_shortlists(best, second, tiles, 1, size, first_row, best_out, second_out, labels_out)

    return nearest
