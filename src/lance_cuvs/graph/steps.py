"""What a backend does for a graph's construction. Its arrays stay wherever it keeps them.

A pair of points has a *cost*: their two biases, less their product. By distance a bias is half the
squared length, so the cost is half the squared distance. By dot product it makes up for centring.

A list holds *keys*: 64-bit integers, with the bits of a float32 cost above the other row's number.
That number is mixed with the list's own, so that equal rows do not all choose the same neighbours.
No two keys of a list are equal, so no result depends on the order in which threads run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.metric import Metric

Points = TypeVar("Points")
Lists = TypeVar("Lists")

CANDIDATES = 64
"""The length of the list of nearest rows from which a row's neighbours are chosen."""
EMPTY = 0x7F7F_7F7F_7F7F_7F7F
"""The key in an unused place of a list. It has a higher cost than any pair."""
MIXER, ROW_MASK = 0x9E37_79B1, 0x7FFF_FFFF
"""Row `r` has the number `(r ^ owner * MIXER) & ROW_MASK` in the list of row `owner`."""
LEAST_SQUARE = 1e-12
"""The squared length that stands for a zero vector's, when rows are inverted."""


def early_share(metric: Metric) -> int:
    """Return `n`, where one row in `n` is *early*: it gets long edges, which leave its cluster.

    Under hamming all are, or searches end in the wrong cluster more often than in Lance's graph.
    `n` is never above `m`, so every row of the upper levels is early.
    """
    return 1 if metric.on_bits else 4


class Among(IntEnum):
    """Which targets a point may list: any, any but its own number, or only those below that."""

    ALL, OTHERS, EARLIER = range(3)


class Frame(NamedTuple):
    """Where a partition's points lie."""

    centre: NDArray[np.float32]
    """What is subtracted from each stored row, to make it a point."""
    origin: NDArray[np.float64] | None
    """The point of the zero vector, if rows are compared by dot product."""
    by_differences: bool = False
    """Whether distances come from differences, as products would round them away. CPU only."""


class Cells(NamedTuple):
    """Groups of points: cell `c` has `members[starts[c] : starts[c + 1]]`. None is empty."""

    members: NDArray[np.int32]
    starts: NDArray[np.int32]

    @classmethod
    def singly(cls, rows: NDArray[np.int32]) -> Cells:
        return cls(rows, np.arange(len(rows) + 1, dtype=np.int32))


class Pruning(NamedTuple):
    """How a row's neighbours are chosen. Going outwards, it keeps each candidate that none hides.

    A kept row hides a candidate if it is `alpha` times nearer to that, by squared distance, than
    the row itself is. Under dot, distances are those of the rows inverted in the unit sphere.
    """

    alpha: float
    fill: int
    """The fewest to keep: the nearest of the hidden make up for any lack."""
    keep: int


class Steps(Protocol[Points, Lists]):
    """One thread's steps. Each takes over the lists that it is given."""

    def scanned_rows(self, rows: int) -> int:
        """Return how many of `rows` to compare each with, at the default `ef_construction`."""

    def points(self, blocks: Iterable[NDArray[Any]], count: int, frame: Frame) -> Points:
        """Store `count` rows of bytes, or of float32 within float16's range."""

    def means(self, points: Points, cells: Cells) -> Points: ...

    def free(self, points: Points) -> None: ...

    def nearest_labels(self, points: Points, centres: Points) -> NDArray[np.int32]:
        """Return each point's nearest centre, by distance whatever the metric."""

    def nearest(self, points: Points, targets: Points, width: int, among: Among) -> Lists:
        """List each point's `width` cheapest targets."""

    def nearest_in_cells(
        self,
        points: Points,
        cells: Cells,
        probes: Lists,
        among: Among,
        on_probe: Callable[[], object],
    ) -> Lists:
        """List each point's cheapest `CANDIDATES`, within the cells that `probes` lists for it."""

    def prune(self, points: Points, lists: Lists, pruning: Pruning) -> Lists:
        """Prune lists of `CANDIDATES` places. What is kept comes first, in order of cost."""

    def link_back(self, lists: Lists) -> Lists:
        """Add to each pruned list the rows that list its owner, as far as the cheapest fit."""

    def rows_of(self, lists: Lists, width: int) -> NDArray[np.int32]:
        """Return the rows in each list's first `width` places, padded with -1."""
