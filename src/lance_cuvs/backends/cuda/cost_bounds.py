"""Float16 points whose costs on the GPU never exceed the true ones, and so can rule rows out.

A vector `x` becomes the point `x' = (x - centre) * scale`. The top-k kernel takes two points'
product from their biases. By distance a bias would be `|x'|^2 / 2`, and by dot product zero. Here
each is lowered by its point's share of the most that float16 and the tensor cores can lose.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Queries
from lance_cuvs.numerics.pairs import Pairs, Vectors, costs_of
from lance_cuvs.numerics.scaler import EXAMPLES, TYPICAL_LENGTH, Scaler, typical_length

LARGEST_HALF = 65504.0
OUTLIER_BIAS = -1e35
"""The bias of a vector that float16 cannot hold. It is below every ceiling."""
NO_ROW = 0xFFFF_FFFF
"""The lower half of a ceiling's key, which is above that of any row."""
LOWEST_CEILING, HIGHEST_CEILING = -1e30, 3e38
_FLOAT32_ERROR = 2.0**-21
"""What rounding the biases and adding them in float32 can lose, as a share of the terms."""


@dataclass(frozen=True)
class Narrowing:
    """How vectors become points. A bias is `square * |x'|^2 - linear * |x'| - constant`."""

    centre: NDArray[np.float64]
    scale: float
    square: float = 0.5
    linear: float = 0.0
    constant: float = 0.0


class CostBounds:
    """The narrowing of one search's queries and rows, and how a threshold carries over to points.

    A query's *ceiling* is `threshold * scale * slope + offset`, rounded up: no row within the
    threshold has a higher cost as a point.
    """

    def __init__(self, queries: Queries) -> None:
        vectors = queries.vectors
        some = vectors[:: -(-len(vectors) // EXAMPLES)].points()
        scaler = Scaler.fit((queries.examples.points() if len(queries.examples) else some)[None])
        centre, scale, width = scaler.centre[0], float(scaler.scale[0]), some.shape[1]
        # Each factor is rounded to 11 bits, and tensor cores truncate each float32 addition.
        error = 1.01 * (2.0**-10 + (width + 64) * 2.0**-23)
        underflow = width**0.5 * 2.0**-25
        with np.errstate(all="ignore"):
            if queries.shape.metric.by_dot:  # a query's length changes no ranking
                vectors = vectors.of_unit_length()
                assert vectors.factors is not None
                self.slopes = vectors.factors * TYPICAL_LENGTH
                self.queries = Narrowing(np.zeros(width), TYPICAL_LENGTH, square=0.0)
                linear = (error + _FLOAT32_ERROR) * TYPICAL_LENGTH + 2 * underflow
                self.rows = Narrowing(centre, scale, 0.0, linear, 3 * underflow * TYPICAL_LENGTH)
                offsets = _centring_offsets(vectors, centre * scale * TYPICAL_LENGTH)
            else:
                self.slopes, offsets = np.full(len(vectors), scale / 2), np.zeros(1)
                # For any ratio r, |q| |x| <= (|q|^2 / r + |x|^2 r) / 2. It is tight at |q| / |x|.
                length = float(typical_length(((some - centre) * scale)[None])[0])
                ratio = float(np.clip(length / TYPICAL_LENGTH, 1e-2, 1e2))
                squares = (0.5 - _FLOAT32_ERROR - error * each / 2 for each in (1 / ratio, ratio))
                self.queries, self.rows = (
                    Narrowing(centre, scale, each, 2 * underflow, underflow**2) for each in squares
                )
            # Costs may also underflow in float64.
            self.offsets = offsets + width * 2.0**-1073 * scale * self.slopes + 1e-30
        self.query_factors = vectors.factors


def _centring_offsets(unit: Vectors, centre: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return what centring the rows adds to each query's costs, rounded up."""
    pairs = Pairs(np.arange(len(unit), dtype=np.int32), np.zeros(len(unit), np.int32))
    rounding = (len(centre) + 8) * 2.0**-50 * float(np.linalg.norm(centre))
    return rounding - costs_of(pairs, unit, Vectors(centre[None]), by_dot=True)
