"""The distance metrics, and what each implies for partitioning and coding a row."""

from __future__ import annotations

import math
from enum import StrEnum
from typing import Self

from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.runtime.arguments import one_of


class Metric(StrEnum):
    """A distance by which Lance searches.

    Code asks for a property and does not compare metrics, and each names those that it has.
    """

    normalises: bool
    """Whether rows are compared and coded at length 1, so that a zero row is invalid."""
    by_dot: bool
    """Whether the best row has the largest dot product, and not the least squared distance."""
    by_direction: bool
    """Whether a row's partition depends only on its direction."""
    codes_residuals: bool
    """Whether IVF_PQ codes a row's offset from its centroid, and not the row."""
    on_bits: bool
    """Whether a row is bytes, each bit of which is a component of 0 or 1."""

    L2 = "L2", "codes_residuals"
    COSINE = "Cosine", "normalises", "by_direction", "codes_residuals"
    DOT = "Dot", "by_dot", "by_direction"
    HAMMING = "Hamming", "on_bits"

    def __new__(cls, name: str, *properties: str) -> Self:
        metric = str.__new__(cls, name)
        metric._value_ = name
        for each in cls.__annotations__:
            setattr(metric, each, each in properties)
        return metric

    def components(self, dimension: int) -> int:
        """Return the components of a row that has `dimension` values."""
        return 8 * dimension if self.on_bits else dimension

    def distances(self, costs: Floats) -> Floats:
        """Convert a search's costs, squared distances or minus dot products, to Lance's."""
        if self.by_dot:
            return 1 + costs
        return costs / 2 if self.normalises else costs

    def highest_cost(self, distance: float) -> float:
        """Return a cost above any that `distances` rounds to at most `distance`."""
        if self.by_dot:
            return distance - 1 + (abs(distance) + 1) * 2.0**-50
        return math.nextafter(distance * 2 if self.normalises else distance, math.inf)


_SPELLINGS = {each.lower(): each for each in Metric} | {"euclidean": Metric.L2}


def parse_metric(metric_type: object) -> Metric:
    return _SPELLINGS[one_of("metric_type", metric_type, list(_SPELLINGS))]
