"""The sizes that both flavours' graph kernels and their launches must agree on.

On a GPU a point is float16, padded with zeros to whole *panels* of 64 components. Kernels gather
one panel of many points at a time into shared memory.
"""

from __future__ import annotations

from lance_cuvs.backends.contract import Memory
from lance_cuvs.graph.steps import CANDIDATES, early_share
from lance_cuvs.model import ModelShape

SCANNED_ROWS = 96 << 10
PANEL_WIDTH = 64
TILE = 128
"""The askers in a block of `keep_nearest`, one to a thread, and the targets it takes at once."""
ARITY = 8
"""The children of a key in a list's heap. It lies in global memory, so it had best be shallow."""
THREADS = 256
"""The threads in a block of the kernels that multiply nothing."""
KERNEL_THREADS = {
    "keep_nearest": TILE,
    "prune": CANDIDATES,
    **dict.fromkeys(["link_back", "list_rows", "rank_probes", "count_askers"], THREADS),
    **dict.fromkeys(["lay_tiles", "place_askers", "store_points", "average_points"], THREADS),
    **dict.fromkeys(["store_vectors", "fill_lists", "rank_lists"], THREADS),
}
STAGING_BYTES = 8 << 20
"""The GPU's buffer for rows on their way in, and for neighbours on their way out."""


def panels_of(dimension: int) -> int:
    return -(-dimension // PANEL_WIDTH)


def least_device_bytes(rows: int) -> int:
    """Return the bytes of a partition's arrays that always lie on the GPU."""
    return 32 * rows + 2 * STAGING_BYTES


def linking_memory(shape: ModelShape, rows: int) -> Memory:
    """Return the most that a partition takes: its points, and the lists of two steps."""
    point, lists = 2 * PANEL_WIDTH * panels_of(shape.components), 2 * 8 * CANDIDATES
    # Before those, the early rows have a copy and lists, or k-means has its sample.
    early = (point + lists) // early_share(shape.metric)
    return Memory(0, rows * (point + max(early, lists)) + least_device_bytes(rows))
