"""IVF_SQ: each component of the vector as a byte, between one pair of bounds for all."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers.base import Codes, Learnt, Placer, Quantizer
from lance_cuvs.model.quantizers.flat import LANCES_ROUNDINGS, rounding_error
from lance_cuvs.model.quantizers.sq.bounds import TOP, chosen_bounds, summaries
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric


@dataclass(frozen=True)
class ScalarQuantizer(Quantizer):
    """IVF_SQ. The codebook is the bounds, `[[low, high]]`."""

    index_type = "IVF_SQ"
    defaults: ClassVar = {"num_bits": 8}
    bit_choices = (8,)
    observed_rows = 1 << 16

    def __str__(self) -> str:
        return "8 bits a component"

    @property
    def codebook_shape(self) -> tuple[int, ...]:
        return 1, 2

    @classmethod
    def oldest_reader(cls, metric: Metric) -> int:
        return 9 if metric.by_dot else 0

    def observe(self, rows: Floats, metric: Metric) -> Floats:
        return summaries(rows, metric)

    def trained(self, shape: ModelShape, learnt: Learnt) -> tuple[Floats, Floats]:
        bounds = chosen_bounds(learnt.observed, self.dimension, shape.metric)
        return learnt.centroids, np.array([bounds])

    def fields(self, element: pa.DataType) -> list[pa.Field]:
        return [pa.field("__sq_code", pa.list_(pa.uint8(), self.dimension))]

    def coder(self, model: Model, xp: ModuleType) -> _Levels:
        return _Levels(model)

    def checker(self, model: Model) -> _Levels:
        return _Levels(model)

    def lenient_checker(self, model: Model) -> _Levels:
        return _Levels(model, LANCES_ROUNDINGS)

    def decoder(self, model: Model) -> _Levels:
        return _Levels(model)

    def placer(self, model: Model, partition: int) -> Placer:
        low, high = model.codebook[0].tolist()
        return Placer(np.asarray, -low * TOP / (high - low))


class _Levels:
    def __init__(self, model: Model, roundings: int = 1) -> None:
        self._roundings = roundings
        self._shape, self.by_dot = model.shape, model.metric.by_dot
        self._low, self._high = model.codebook[0].tolist()

    def encode(self, points: Any, partition_ids: Any) -> tuple[Any, None]:
        if self._shape.metric.normalises:  # as Lance holds a unit vector
            points = points.astype(self._shape.dtype).astype(np.float64)
        return self._coded(points), None

    def faults(
        self, points: NDArray[np.float64], partition_ids: NDArray[np.uint32], codes: Codes
    ) -> NDArray[np.bool_]:
        blur = self._roundings * rounding_error(points, self._shape)
        blur += 1e-13 * (self._high - self._low)
        wrong = (codes < self._coded(points - blur)) | (codes > self._coded(points + blur))
        return np.asarray(wrong.any(axis=1))

    def rows(self, codes: Codes) -> Floats:
        return codes.astype(np.float32)

    def queries(self, queries: NDArray[np.float64], partition: int) -> NDArray[np.float64]:
        """Code the queries as Lance does. Under dot it does not, and the bounds change no rank."""
        return queries if self.by_dot else self._coded(queries).astype(np.float64)

    def _coded(self, points: Any) -> Any:
        return levels_of(points, self._low, self._high)


def levels_of(points: Any, low: float, high: float) -> Any:
    """Return the points' SQ codes. Lance truncates rather than rounds, for queries as well."""
    levels = points - low
    levels *= TOP
    with np.errstate(over="ignore"):
        levels /= high - low
    return levels.clip(0, TOP, out=levels).astype(np.uint8, order="C")
