"""Rows or queries of several vectors each, and Lance's distance between two of them.

Each of a query's vectors finds its nearest in the row, by cosine, and their costs are added up.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import expanded
from lance_cuvs.numerics.pairs import Pairs, Vectors, costs_of

_PAIRS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Multivectors:
    """Groups of valid vectors. None is empty."""

    vectors: Vectors
    starts: NDArray[np.int64]
    """Where each group begins, and then where the last ends."""

    @classmethod
    def of(cls, groups: Sequence[NDArray[Any]]) -> Multivectors:
        starts = np.cumsum([0, *map(len, groups)])
        return cls(Vectors(np.concatenate(groups)).of_unit_length(), starts)

    @classmethod
    def by_row(
        cls, vectors: Vectors, owners: NDArray[np.uint64]
    ) -> tuple[Multivectors, NDArray[np.uint64]]:
        """Group vectors by their runs of equal row ids. Return the groups and their ids."""
        firsts = np.flatnonzero(np.diff(owners, prepend=owners[:1] + 1))
        return cls(vectors, np.r_[firsts, len(owners)]), owners[firsts]

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, group: int) -> NDArray[np.float64]:
        return self.vectors[self.starts[group] : self.starts[group + 1]].points()

    @property
    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.starts)

    def parts(self, vectors: int) -> Iterator[tuple[slice, NDArray[np.float32], NDArray[np.int64]]]:
        """Yield whole groups, about `vectors` at a time: which, their points, and their starts."""
        for part in _runs(self.sizes, vectors):
            starts = self.starts[part.start : part.stop + 1]
            points = self.vectors[starts[0] : starts[-1]].points().astype(np.float32)
            yield part, points, starts[:-1] - starts[0]


def multivector_costs(
    pairs: Pairs, queries: Multivectors, rows: Multivectors
) -> NDArray[np.float64]:
    """Return the pairs' costs in float64, which are twice Lance's distances."""
    asking, offered = queries.sizes[pairs.queries], rows.sizes[pairs.rows]
    costs = np.empty(len(asking))
    for part in _runs(asking * offered, _PAIRS_AT_ONCE):
        own = expanded(queries.starts[pairs.queries[part]], asking[part])
        counts = np.repeat(offered[part], asking[part])
        firsts = np.repeat(rows.starts[pairs.rows[part]], asking[part])
        between = Pairs(np.repeat(own, counts), expanded(firsts, counts))
        every = costs_of(between, queries.vectors, rows.vectors, by_dot=False)
        nearest = np.minimum.reduceat(every, counts.cumsum() - counts)
        # `bincount` adds in order, so that copies of a row tie.
        owners = np.repeat(np.arange(part.stop - part.start), asking[part])
        costs[part] = np.bincount(owners, nearest)
    return costs


def _runs(sizes: NDArray[np.int64], total: int) -> list[slice]:
    """Cut items into runs whose sizes add up to about `total`."""
    _, firsts = np.unique((sizes.cumsum() - sizes) // total, return_index=True)
    return [slice(*ends) for ends in pairwise([*firsts.tolist(), len(sizes)])]
