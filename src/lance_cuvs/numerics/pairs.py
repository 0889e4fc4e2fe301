"""Pairs of a query and a row, and their costs in float64, which decide every exact search."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import slices
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.screening import widened
from lance_cuvs.runtime.threads import run_blocks

_VALUES_PER_TASK = 1 << 23


class Pairs(NamedTuple):
    """Positions among the queries and among the rows."""

    queries: NDArray[np.signedinteger]
    rows: NDArray[np.signedinteger]


@dataclass(frozen=True)
class Vectors:
    """Valid vectors, kept in their own element type, which for bits is uint8."""

    values: NDArray[Any]
    factors: NDArray[np.float64] | None = None
    """What each is multiplied by before it is compared, which for cosine is its inverse norm."""

    def __post_init__(self) -> None:
        assert self.values.flags.c_contiguous

    @classmethod
    def of(cls, values: NDArray[Any], metric: Metric) -> Vectors:
        vectors = cls(np.ascontiguousarray(values))
        return vectors.of_unit_length() if metric.normalises else vectors

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: slice | NDArray[np.integer]) -> Vectors:
        values = np.ascontiguousarray(self.values[index])
        return Vectors(values, None if self.factors is None else self.factors[index].copy())

    def of_unit_length(self) -> Vectors:
        """Return the vectors with their inverse norms as factors. A zero vector's is 0."""
        from lance_cuvs.numerics import compiler, search_kernels

        factors, width = np.empty(len(self)), self.values.shape[1]

        def find(part: slice) -> None:
            rows, out = self.values[part], factors[part]
            compiler.run(
                search_kernels.find_inverse_norms, rows=rows, count=len(rows), width=width, out=out
            )

        run_blocks(find, slices(len(self), max(_VALUES_PER_TASK // width, 1)))
        return Vectors(self.values, factors)

    def points(self) -> NDArray[np.float64]:
        """Return the vectors as they are compared."""
        points = widened(self.values)
        if self.factors is not None:
            points *= self.factors[:, None]
        return points


def costs_of(pairs: Pairs, queries: Vectors, rows: Vectors, *, by_dot: bool) -> NDArray[np.float64]:
    """Return the pairs' squared distances, or minus their dot products."""
    from lance_cuvs.numerics import compiler, search_kernels

    costs, width = np.empty(len(pairs.rows)), rows.values.shape[1]
    assert queries.values.shape[1] == width
    assert (queries.values.itemsize == 1) == (rows.values.itemsize == 1)

    def price(part: slice) -> None:
        asking, offered = (np.ascontiguousarray(each[part], np.int32) for each in pairs)
        if asking.view(np.uint32).max() >= len(queries) or offered.view(np.uint32).max() >= len(
            rows
        ):
            raise IndexError("a pair names a query or a row that does not exist")
        compiler.run(
            search_kernels.price_pairs, queries=queries.values, query_factors=queries.factors,
            rows=rows.values, row_factors=rows.factors, width=width, by_dot=1 if by_dot else None,
            pair_queries=asking, pair_rows=offered, count=len(asking), costs=costs[part],
        )  # fmt: skip

    run_blocks(price, slices(len(costs), max(_VALUES_PER_TASK // max(width, 64), 1)))
    return costs
