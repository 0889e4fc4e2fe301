"""IVF_SQ: each component of the vector as a byte, between one pair of bounds for all."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.model import Floats, Model, ModelShape
from lance_cuvs.quantizers.base import Codes, Learnt, Quantizer
from lance_cuvs.quantizers.flat import rounding_error

TOP = 255

_MOST_OUTLIERS = 4
_OUTLYING = 2.0
"""Times as far out as all rows but the few farthest."""
_DOT_WEIGHT = 8
"""The power of its length by which a row counts: by dot product, long rows are the results."""
_DIGITS = 12  # Lance's JSON reader can move a longer number by a rounding error


@dataclass(frozen=True)
class ScalarQuantizer(Quantizer):
    """The codebook is `[[low, high]]`."""

    index_type = "IVF_SQ"
    defaults: ClassVar = {"num_bits": 8}
    bit_choices = (8,)
    observed_rows = 1 << 16

    def __str__(self) -> str:
        return "8 bits a component"

    @property
    def codebook_shape(self) -> tuple[int, ...]:
        return 1, 2

    def observe(self, rows: Floats, metric: Metric) -> Floats:
        """Each row's least and greatest component, and its length."""
        lengths = np.sqrt(np.einsum("rw,rw->r", rows, rows, dtype=np.float64))
        observed = np.column_stack([rows.min(axis=1), rows.max(axis=1), lengths])
        return observed / lengths[:, None] if metric is Metric.COSINE else observed

    def trained(self, shape: ModelShape, learnt: Learnt) -> tuple[Floats, Floats]:
        lows, highs, lengths = _without_outliers(learnt.observed).T
        power = _DOT_WEIGHT if shape.metric is Metric.DOT else 0
        weights = (lengths / (lengths.max() or 1)) ** power
        low, high = _least_error(lows, highs, weights, self.dimension)
        rounded = [float(f"{each:.{_DIGITS}g}") for each in (low, high)]
        if rounded[1] - rounded[0] > 0.999 * (high - low):
            low, high = rounded
        if not low < high:  # all components are one value
            high = low + (abs(low) or 1)
        return learnt.centroids, np.array([[low, high]])

    def fields(self, element: pa.DataType) -> list[pa.Field]:
        return [pa.field("__sq_code", pa.list_(pa.uint8(), self.dimension))]

    def metadata(self, model: Model, interleaved: bool) -> tuple[dict[str, Any], list[Floats]]:
        low, high = model.codebook[0].tolist()
        return {"dim": self.dimension, "num_bits": 8, "bounds": {"start": low, "end": high}}, []

    def details(self) -> tuple[int, list[int]]:
        return 5, [8]

    def coder(self, model: Model, xp: ModuleType) -> _Levels:
        return _Levels(model)

    def judge(self, model: Model) -> _Levels:
        return _Levels(model)

    def estimator(self, model: Model) -> _Levels:
        return _Levels(model)


def _without_outliers(observed: Floats) -> Floats:
    extremes = observed[:, :2]
    reach = np.abs(extremes - np.median(extremes, axis=0).mean()).max(axis=1)
    ordinary = np.sort(reach)[-1 - min(_MOST_OUTLIERS, len(reach) // 10)]
    return observed[reach <= _OUTLYING * ordinary] if ordinary else observed


def _least_error(
    lows: Floats, highs: Floats, weights: Floats, dimension: int
) -> tuple[float, float]:
    """Clip as many rows at each end as gives the least mean length of a row's error.

    Narrower bounds give every row finer steps. By the squared error, a few far rows would decide.
    """
    clipped = np.unique(np.geomspace(1, len(lows) / 2 + 1, 24).astype(int)) - 1
    choices = np.column_stack([np.sort(lows)[clipped], np.sort(highs)[-1 - clipped]])

    def error(bounds: Floats) -> float:
        low, high = bounds
        stepping = dimension * ((high - low) / TOP) ** 2 / 12
        clipping = np.maximum(low - lows, 0) ** 2 + np.maximum(highs - high, 0) ** 2
        return float((weights * np.sqrt(stepping + clipping)).sum())

    low, high = min([each for each in choices if each[0] < each[1]] or choices, key=error)
    return float(low), float(high)


class _Levels:
    def __init__(self, model: Model) -> None:
        self._shape, self.by_dot = model.shape, model.metric is Metric.DOT
        self._low, self._high = model.codebook[0].tolist()

    def encode(self, points: Any, partition_ids: Any) -> tuple[Any, None]:
        if self._shape.metric is Metric.COSINE:  # as Lance holds a unit vector
            points = points.astype(self._shape.dtype).astype(np.float64)
        return self._coded(points), None

    def faults(
        self, points: NDArray[np.float64], partition_ids: NDArray[np.uint32], codes: Codes
    ) -> NDArray[np.bool_]:
        blur = rounding_error(points, self._shape) + 1e-13 * (self._high - self._low)
        wrong = (codes < self._coded(points - blur)) | (codes > self._coded(points + blur))
        return np.asarray(wrong.any(axis=1))

    def rows(self, codes: Codes) -> Floats:
        return codes.astype(np.float32)

    def queries(self, queries: NDArray[np.float64], partition: int) -> NDArray[np.float64]:
        """Lance codes the query too, except for dot, where the bounds change no row's rank."""
        return queries if self.by_dot else self._coded(queries).astype(np.float64)

    def _coded(self, points: Any) -> Any:
        """Lance truncates, and does so to queries as well."""
        levels = points - self._low
        levels *= TOP
        with np.errstate(over="ignore"):
            levels /= self._high - self._low
        return levels.clip(0, TOP, out=levels).astype(np.uint8, order="C")
