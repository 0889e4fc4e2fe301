"""Products of gathered points on the tensor cores, a panel at a time.

A warp multiplies 32 rows by all the columns. Of each 8 columns a lane holds `2 * (lane % 4)` and
the next, for the rows `lane / 4 + 8 * r`, with `r` from 0 to 3.
"""

from collections.abc import Callable
from typing import NamedTuple

from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.ptx import Registers, cuda, device
from lance_cuvs_jit.tiling import PANEL_BYTES


class Products(NamedTuple):
    gather: Callable[[int, int, int], None]
    arrive: Callable[[], None]
    add_panel: Callable[[Registers, int, int], None]


def products_for(family: str, columns: int) -> Products:
    eights, is_async = columns // 8, family != "turing"
    copy, multiply = (ptx.copy16_async, ptx.mma) if is_async else (ptx.copy16, ptx.mma_in_halves)

    @device
    def gather(stage: int, slot: int, panel: int) -> None:
        """Copy this thread's eighth of a panel to a slot, in the layout of tiling.py."""
        chunk = cuda.threadIdx.x & 7
        copy(stage + slot * PANEL_BYTES + (chunk ^ (slot & 7)) * 16, panel + chunk * 16)

    @device
    def arrive() -> None:
        """Wait until all that the block has gathered is there."""
        if is_async:
            ptx.await_copies()
        cuda.syncthreads()

    @device
    def add_step(sums: Registers, rows_at: int, columns_at: int, step: int) -> None:
        lane, warp = cuda.threadIdx.x & 31, cuda.threadIdx.x >> 5
        a_at = rows_at + (warp * 32 + (lane & 15)) * PANEL_BYTES
        a_at += ((2 * step + (lane >> 4)) ^ (lane & 7)) * 16
        b_at = columns_at + ((lane & 7) + (lane >> 4) * 8) * PANEL_BYTES
        b_at += ((2 * step + ((lane >> 3) & 1)) ^ (lane & 7)) * 16
        a0, a1, a2, a3 = ptx.load_matrices(a_at)
        a4, a5, a6, a7 = ptx.load_matrices(a_at + 16 * PANEL_BYTES)
        for j in range(0, eights, 2):
            b0, b1, b2, b3 = ptx.load_matrices(b_at + j * 8 * PANEL_BYTES)
            multiply(sums, 8 * j, (a0, a1, a2, a3, b0, b1))
            multiply(sums, 8 * j + 4, (a4, a5, a6, a7, b0, b1))
            multiply(sums, 8 * j + 8, (a0, a1, a2, a3, b2, b3))
            multiply(sums, 8 * j + 12, (a4, a5, a6, a7, b2, b3))

    @device
    def add_panel(sums: Registers, rows_at: int, columns_at: int) -> None:
        """Add to `sums[8 * eight + 2 * r + column % 2]`."""
        add_step(sums, rows_at, columns_at, 0)
        add_step(sums, rows_at, columns_at, 1)
        add_step(sums, rows_at, columns_at, 2)
        add_step(sums, rows_at, columns_at, 3)

    return Products(gather, arrive, add_panel)
