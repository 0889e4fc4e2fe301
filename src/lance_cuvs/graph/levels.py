"""A partition's graph as Lance stores it, and Lance's parameters for one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.runtime.arguments import whole_number
from lance_cuvs.runtime.errors import InvalidArgumentError

MAX_LEVELS = 7
"""Lance's `max_level`."""
LEAST_M, _MOST_BUILT_M = 4, 64
_MAX_EF_CONSTRUCTION = 1 << 16
MAX_ROWS = 1 << 27
"""The most rows in a partition, so that a place in any list of rows fits 32 bits."""


@dataclass(frozen=True)
class GraphParams:
    m: int = 20
    """A row has up to `2 m` neighbours, at most 64. Each level has an `m`-th of the one below."""
    ef_construction: int = 150
    """The effort of finding a row's neighbours."""

    def __post_init__(self) -> None:
        # Lance searches with lower values, but fails when it later merges the index.
        whole_number("m", self.m, least=LEAST_M)
        whole_number("ef_construction", self.ef_construction, most=_MAX_EF_CONSTRUCTION)
        if self.ef_construction < self.m:
            raise InvalidArgumentError(
                f"ef_construction={self.ef_construction} is below m={self.m}; raise it."
            )

    @property
    def built_m(self) -> int:
        """The `m` of our graphs. A higher one only steers those that Lance builds for the index."""
        return min(self.m, _MOST_BUILT_M)

    def __str__(self) -> str:
        return f"graphs with m={self.m} and ef_construction={self.ef_construction}"


class Level(NamedTuple):
    """One level of a graph. A row is named by its position in the partition, on every level."""

    members: NDArray[np.int32]
    """The level's rows, ascending."""
    neighbours: NDArray[np.int32]
    """A list for each member, with -1 in the places after its last neighbour."""


class Graph(NamedTuple):
    entry_point: int
    levels: list[Level]
    """The levels from the bottom, which has every row. An empty partition has none."""

    @property
    def rows(self) -> int:
        return len(self.levels[0].members) if self.levels else 0
