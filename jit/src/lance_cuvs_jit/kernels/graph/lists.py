"""Rearranging lists: probes into tiles of askers, edges both ways, and keys into rows."""

from lance_cuvs.backends.cuda.graph_sizes import THREADS, TILE
from lance_cuvs.graph.steps import CANDIDATES, EMPTY
from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.graph.keys import cost_of, key_of, row_of
from lance_cuvs_jit.kernels.ptx import Address, I32Address, I32s, I64s, Int, cuda


def rank_probes(lists: I64s, count: Int, length: Int, labels: I32s) -> None:
    """Write each row's cheapest cell, then each row's next, and so on. The lists must be full."""
    at = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    row = at // length
    if row < count:
        key, rank = lists[at], 0
        for other in range(row * length, (row + 1) * length):
            rank += lists[other] < key
        labels[rank * count + row] = row_of(key, row)


def count_askers(labels: I32s, count: Int, counts: I32Address) -> None:
    row = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if row < count:
        ptx.atomic_add(counts + 4 * labels[row], 1)


def lay_tiles(counts: I32Address, num_cells: Int, tile_cells: I32s) -> None:
    """Give each cell whole tiles, and turn its count of askers into the place of the first."""
    cell = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if cell < num_cells:
        askers = ptx.atomic_add(counts + 4 * cell, 0)
        tiles = (askers + TILE - 1) // TILE
        first = ptx.atomic_add(counts + 4 * num_cells, tiles)
        ptx.atomic_add(counts + 4 * cell, first * TILE - askers)
        for tile in range(first, first + tiles):
            tile_cells[tile] = cell


def place_askers(labels: I32s, count: Int, counts: I32Address, askers: I32s) -> None:
    row = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if row < count:
        askers[ptx.atomic_add(counts + 4 * labels[row], 1)] = row


def link_back(lists: I64s, count: Int, both: Address) -> None:
    """Insert each row in the sorted lists of those that it kept.

    Each place keeps the lesser of two keys and passes the other on, so any order ends the same.
    """
    at = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    row = at // CANDIDATES
    key = lists[at] if row < count else EMPTY
    if key == EMPTY:
        return
    other = row_of(key, row)
    key = key_of(cost_of(key), row, other)
    place, end = both + 8 * other * CANDIDATES, both + 8 * (other + 1) * CANDIDATES
    while place < end and ptx.load_changing(place) < key:  # keys only ever fall
        place += 8
    while place < end and key != EMPTY:
        earlier = ptx.atomic_min(place, key)
        key = EMPTY if earlier == key else max(earlier, key)
        place += 8


def list_rows(lists: I64s, first: Int, count: Int, length: Int, width: Int, out: I32s) -> None:
    at = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if at < count * width:
        owner = first + at // width
        key = lists[owner * length + at % width]
        out[at] = row_of(key, owner) if key < EMPTY else -1
