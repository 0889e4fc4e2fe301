"""Choosing a row's neighbours. A block takes a row, and a thread one of its candidates."""

import numpy as np

from lance_cuvs.graph.steps import CANDIDATES, EMPTY
from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.graph.keys import cost_of, row_of
from lance_cuvs_jit.kernels.graph.products import products_for
from lance_cuvs_jit.kernels.ptx import Address, F32s, I64s, Int, Kernel, Real, cuda, f32, i32
from lance_cuvs_jit.tiling import PANEL_BYTES, GraphTiling


def specialised(tiling: GraphTiling) -> Kernel:
    gather, arrive, add_panel = products_for(tiling.family, CANDIDATES)

    def prune(
        points: Address,
        panels: Int,
        halves: F32s,
        biases: F32s,
        weights: F32s,
        lists: I64s,
        alpha: Real,
        fill: Int,
        keep: Int,
    ) -> None:
        words = cuda.shared.array(CANDIDATES, np.int64)
        ordered, rows = (
            cuda.shared.array(CANDIDATES, np.int64),
            cuda.shared.array(CANDIDATES, np.int32),
        )
        half, own = (
            cuda.shared.array(CANDIDATES, np.float32),
            cuda.shared.array(CANDIDATES, np.float32),
        )
        owner, thread, lane = cuda.blockIdx.x, cuda.threadIdx.x, cuda.threadIdx.x & 31
        key = words[thread] = lists[owner * CANDIDATES + thread]
        cuda.syncthreads()
        rank = 0
        for other in range(CANDIDATES):
            rank += (words[other] < key) | ((words[other] == key) & (other < thread))
        ordered[rank] = key
        filled = cuda.syncthreads_count(i32(key < EMPTY))
        if filled <= fill:
            lists[owner * CANDIDATES + rank] = key
            return

        key = ordered[thread]
        row = rows[thread] = row_of(key, owner) if key < EMPTY else owner
        product = biases[owner] + biases[row] - cost_of(key)
        half[thread] = halves[row]
        own[thread] = weights[owner] * max(halves[owner] + halves[row] - product, f32(0))

        stage, sums = ptx.shared_memory(), cuda.local.array(CANDIDATES, np.float32)
        for i in range(CANDIDATES):
            sums[i] = 0
        for panel in range(panels):
            cuda.syncthreads()
            for step in range(8):
                slot = (thread >> 3) + 8 * step
                gather(stage, slot, points + (rows[slot] * panels + panel) * PANEL_BYTES)
            arrive()
            add_panel(sums, stage, stage)

        # For each candidate, a bit for each that it hides.
        hidden = cuda.local.array(4, np.int64)
        for r in range(4):
            i = (thread & 32) + (lane >> 2) + 8 * r
            weight, hidden[r] = f32(alpha) * weights[rows[i]], 0
            for at in range(CANDIDATES // 4):
                j = 8 * (at >> 1) + 2 * (lane & 3) + (at & 1)
                between = max(half[i] + half[j] - sums[8 * (at >> 1) + 2 * r + (at & 1)], f32(0))
                hidden[r] |= np.int64(weight * between <= own[j]) << j
        for r in range(4):
            bits = hidden[r] | cuda.shfl_xor_sync(ptx.WARP, hidden[r], 1)
            bits |= cuda.shfl_xor_sync(ptx.WARP, bits, 2)
            if lane & 3 == 0:
                words[(thread & 32) + (lane >> 2) + 8 * r] = bits
        cuda.syncthreads()

        present = -1 if filled == CANDIDATES else (1 << filled) - 1
        left, kept = present, 0
        for _ in range(keep):
            if left:
                nearest = left & -left
                kept |= nearest
                left &= ~(nearest | words[cuda.ffs(nearest) - 1])
        for _ in range(cuda.popc(kept), fill):
            left = present & ~kept
            kept |= left & -left
        if kept >> thread & 1:
            place = cuda.popc(kept & ~(-1 << thread))
            lists[owner * CANDIDATES + place] = key
        if thread >= cuda.popc(kept):
            lists[owner * CANDIDATES + thread] = EMPTY

    return prune
