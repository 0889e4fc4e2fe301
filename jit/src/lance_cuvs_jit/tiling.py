"""The sizes that the kernels and their launches must agree on.

Rows and centroids reach the tensor cores as float16 *panels*: panel `p` holds components
`64p` to `64p + 63` of every vector, 128 bytes each, with the 16-byte chunks of vector `v`
permuted by `chunk ^ (v % 8)`. A straight copy of any run of vectors into shared memory is then
free of bank conflicts, and is the layout that Hopper's `wgmma` expects.
"""

from __future__ import annotations

from dataclasses import dataclass

from lance_cuvs.backends.cuda.graph_sizes import TILE
from lance_cuvs.graph.steps import CANDIDATES

PANEL_WIDTH = 64
PANEL_BYTES = 2 * PANEL_WIDTH
PADDING = 256
"""Panels hold a multiple of this many vectors, so that no tile is partial."""
PADDING_BIAS = -3e38
"""The bias of padding: below any real one, but finite, as a tagged infinity is a NaN."""

GROUPS = 8
"""The groups of centroids, by `index % 8`. A row's shortlist has the two best scores of each."""

RESCAN_ROWS = 16

BLOCK_THREADS = 256
BLOCK_WARPS = BLOCK_THREADS // 32

CODE_THREADS = 64
CODE_ROWS = 4 * CODE_THREADS
CODES_AT_ONCE = 16
CODE_COMPONENTS = 32
"""The longest sub-vector that stays in shared memory; longer ones are fetched in pieces."""
CODE_PITCH = CODE_ROWS + 4

DESCENT_THREADS = 32
DESCENT_ROWS = 2 * DESCENT_THREADS
BAND, BAND_STEP = 32, 8
"""The most components in a band of sub-vectors, and how many errors are multiplied in at once."""
DESCENT_STAGE_BYTES = 5120
"""Shared memory for staging codewords: half the table of an 8-component, 8-bit sub-vector."""

STRIP = 16
"""The targets whose costs a warp of `keep_nearest` passes through shared memory at once."""


@dataclass(frozen=True)
class NearestTiling:
    family: str
    """`turing`, `ampere` or `hopper`: the oldest architecture with the instructions used."""
    rows: int
    centroids: int
    stages: int
    resident_panels: int = 0
    """The most panels of rows that a block loads once and keeps; zero if it keeps none."""

    @property
    def threads(self) -> int:
        # Hopper: a warpgroup for each 64 rows, and a warp that copies. Else a warp for each 32.
        return self.rows * 2 + 32 if self.family == "hopper" else self.rows

    @property
    def resident_bytes(self) -> int:
        return self.resident_panels * self.rows * PANEL_BYTES

    @property
    def stage_bytes(self) -> int:
        return (self.centroids + (0 if self.resident_panels else self.rows)) * PANEL_BYTES

    @property
    def shared_bytes(self) -> int:
        alignment_and_barriers = 1024 + 256 if self.family == "hopper" else 0
        return self.resident_bytes + self.stages * self.stage_bytes + alignment_and_barriers


@dataclass(frozen=True)
class GraphTiling:
    """How one of the two kernels of a graph that multiply is laid out."""

    family: str
    stages: int
    shared_bytes: int
    blocks: int
    """How many blocks should fit on a multiprocessor, which bounds a thread's registers."""

    @classmethod
    def of_top_k(cls, family: str) -> GraphTiling:
        family, stages, blocks = ("turing", 1, 1) if family == "turing" else ("ampere", 2, 2)
        # Beside the stages: two tiles' targets and biases, and each warp's strip.
        return cls(family, stages, TILE * (2 * stages * PANEL_BYTES + 16 + 4 * STRIP), blocks)

    @classmethod
    def of_pruning(cls, family: str) -> GraphTiling:
        return cls(cls.of_top_k(family).family, 1, CANDIDATES * PANEL_BYTES, blocks=8)


def families_for(capability: tuple[int, int]) -> list[str]:
    """The kernel families that run on an architecture, fastest first."""
    runs = {"hopper": capability == (9, 0), "ampere": capability >= (8, 0), "turing": True}
    return [family for family, supported in runs.items() if supported]


def nearest_tiling(family: str, dimension: int) -> NearestTiling:
    if family == "turing":
        return NearestTiling(family, rows=128, centroids=128, stages=1)
    if family == "ampere":  # 96 KiB, the most that sm_86, sm_89 and sm_120 allow
        return NearestTiling(family, rows=256, centroids=128, stages=2)
    if dimension <= 4 * PANEL_WIDTH:
        return NearestTiling(family, rows=256, centroids=128, stages=5, resident_panels=4)
    return NearestTiling(family, rows=128, centroids=256, stages=4)


def blocks_of(count: int, size: int) -> int:
    return -(-count // size)


def padded(count: int, size: int = PADDING) -> int:
    return blocks_of(count, size) * size


def panel_bytes(count: int, dimension: int) -> int:
    return padded(count) * blocks_of(dimension, PANEL_WIDTH) * PANEL_BYTES
