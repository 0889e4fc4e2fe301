"""IVF_FLAT: the vector itself, or for cosine the unit vector, in the column's element type."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers.base import Codes, Learnt, Placer, Quantizer
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.screening import widened

LANCES_ROUNDINGS = 16
"""Rounding errors allowed in Lance's codes, as it scales rows to length 1 in the column's type."""


@dataclass(frozen=True)
class FlatQuantizer(Quantizer):
    index_type = "IVF_FLAT"

    def __str__(self) -> str:
        return "whole vectors"

    @property
    def codebook_shape(self) -> tuple[int, ...]:
        return 0, 1

    def trained(self, shape: ModelShape, learnt: Learnt) -> tuple[Floats, Floats]:
        return learnt.centroids, np.empty(self.codebook_shape)

    def fields(self, element: pa.DataType) -> list[pa.Field]:
        return [pa.field("flat", pa.list_(element, self.dimension), nullable=False)]

    def coder(self, model: Model, xp: ModuleType) -> _Vectors:
        return _Vectors(model)

    def checker(self, model: Model) -> _Vectors:
        return _Vectors(model)

    def lenient_checker(self, model: Model) -> _Vectors:
        return _Vectors(model, LANCES_ROUNDINGS)

    def decoder(self, model: Model) -> _Vectors:
        return _Vectors(model)

    def placer(self, model: Model, partition: int) -> Placer:
        if model.metric.on_bits:
            return Placer(partial(np.unpackbits, axis=1))
        return super().placer(model, partition)


@dataclass(frozen=True)
class NoCodes(FlatQuantizer):
    """A quantizer with empty codes, for encoders that are asked only for partitions."""

    @property
    def coding(self) -> str:
        return "none"

    def fields(self, element: pa.DataType) -> list[pa.Field]:
        return []


def rounding_error(points: NDArray[np.float64], shape: ModelShape) -> NDArray[np.float64]:
    """How far each component may be from the point, once it is in the column's element type."""
    if not shape.metric.normalises:
        return np.zeros_like(points)
    precision = np.finfo(shape.dtype)
    return np.abs(points) * max(float(precision.eps), 1e-13) + float(precision.smallest_subnormal)


class _Vectors:
    def __init__(self, model: Model, roundings: int = 1) -> None:
        self._roundings = roundings
        self._shape, self.by_dot = model.shape, model.metric.by_dot

    def encode(self, points: Any, partition_ids: Any) -> tuple[Any, None]:
        if self._shape.metric.on_bits:
            return np.packbits(points.astype(np.uint8), axis=1), None
        return points.astype(self._shape.dtype, order="C").view(np.uint8), None

    def faults(
        self, points: NDArray[np.float64], partition_ids: NDArray[np.uint32], codes: Codes
    ) -> NDArray[np.bool_]:
        allowed = self._roundings * rounding_error(points, self._shape)
        close = np.abs(self.rows(codes) - points) <= allowed
        return np.asarray(~close.all(axis=1))

    def rows(self, codes: Codes) -> Floats:
        if self._shape.metric.on_bits:
            return widened(codes)
        return codes.view(self._shape.dtype)

    def queries(self, queries: NDArray[np.float64], partition: int) -> NDArray[np.float64]:
        return queries
