"""The distance metrics, and what each implies for partitioning and coding a row."""

from __future__ import annotations

from enum import StrEnum
from typing import Self

from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.runtime.arguments import one_of


class Metric(StrEnum):
    """A distance by which Lance searches.

    Code asks for a property and does not compare metrics, so a new one has to state them all.
    """

    normalises: bool
    """Whether rows are compared and coded at length 1, so that a zero row is invalid."""
    by_dot: bool
    """Whether the best row has the largest dot product, and not the least squared distance."""
    by_direction: bool
    """Whether a row's partition depends only on its direction."""
    codes_residuals: bool
    """Whether IVF_PQ codes a row's offset from its centroid, and not the row."""

    L2 = "L2", False, False, False, True
    COSINE = "Cosine", True, False, True, True
    DOT = "Dot", False, True, True, False

    def __new__(cls, name: str, *properties: bool) -> Self:
        metric = str.__new__(cls, name)
        metric._value_ = name
        metric.normalises, metric.by_dot, metric.by_direction, metric.codes_residuals = properties
        return metric

    def distances(self, costs: Floats) -> Floats:
        """Convert a search's costs, squared distances or minus dot products, to Lance's."""
        if self.by_dot:
            return 1 + costs
        return costs / 2 if self.normalises else costs


_SPELLINGS = {"l2": Metric.L2, "euclidean": Metric.L2, "cosine": Metric.COSINE, "dot": Metric.DOT}


def parse_metric(metric_type: object) -> Metric:
    return _SPELLINGS[one_of("metric_type", metric_type, list(_SPELLINGS))]
