"""The error that a row's likely queries will see in its code.

With `e = reconstruction - x`, a query `q` finds the squared distance to `x` out by
`|e|^2 - 2 (q - x) . e`, or minus the dot product out by `-q . e`. Write `q - x`, or for dot the
unit `q`, as a `query_mean` that follows from the row, plus noise of one `covariance`. Then

    loss = 4 e' covariance e + weight * (|e|^2 - 2 query_mean . e - target)^2,

without the `|e|^2` for dot. The first term is the error's variance. The second is its mean, which
does no harm where neighbouring rows share it. ScaNN's anisotropic loss (Guo et al., 2020) is a
special case.

Both stored forms are zlib streams, little-endian. They begin with float64 values: `scale`,
`weight`, the gain, `slopes`, `targets` and `intercept`. The whole loss goes on with the covariance
in float32. The summary has instead each component's standard deviation and each factor's step, in
float32, and then the correlation's leading factors as `(dimension, factors)` signed bytes.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import Floats

SWEEPS = 2
FARTHEST = 1e4
"""The limit at which scaled components are clamped, so that a loss stays within float32."""
SHORTEST = 1e-6
_SCALARS = 9
_SUMMARY_BYTES = 32 << 10
_FEWEST_FACTORS, _POWER_STEPS = 4, 3


@dataclass(frozen=True, eq=False)
class SearchLoss:
    """The parameters of the loss that search codes minimise.

    With `r` the vector to quantize times `scale`, `n` its length, and `c` its centroid:

    query_mean = (slopes[0] + slopes[1] / n) * r + slopes[2] * c + intercept
    target = targets[0] + targets[1] * n + targets[2] * n^2
    """

    scale: float
    slopes: NDArray[np.float64]
    intercept: NDArray[np.float64]
    covariance: NDArray[np.float32]
    weight: float
    targets: NDArray[np.float64]
    gain: float = 0.0
    """The recall@10 gained over the nearest codes, on held-out rows."""

    @classmethod
    def of_nearest(cls, dimension: int, scale: float) -> SearchLoss:
        """Return the loss under which the best codes are the nearest ones."""
        identity = np.eye(dimension, dtype=np.float32)
        return cls(scale, np.zeros(3), np.zeros(dimension), identity, 0.0, np.zeros(3))

    def query_mean_and_target(self, scaled: Floats, centroids: Floats) -> tuple[Floats, Floats]:
        lengths = np.minimum(np.sqrt(np.vecdot(scaled, scaled)), FARTHEST)
        query_mean = self.slopes[2] * centroids + self.intercept
        query_mean += (self.slopes[0] + self.slopes[1] / (lengths + SHORTEST))[:, None] * scaled
        return clamped(query_mean), np.polyval(self.targets[::-1], lengths)

    def plain_bytes(self) -> bytes:
        return self._terms() + self.covariance.astype("<f4", copy=False).tobytes()

    def to_bytes(self) -> bytes:
        return zlib.compress(self.plain_bytes(), 0)  # for its checksum

    @classmethod
    def from_bytes(cls, stored: bytes, dimension: int) -> SearchLoss:
        """Parse a whole stored loss. Like `from_summary`, raises `ValueError` if it is damaged."""
        terms, rest = _parsed(stored, dimension)
        return replace(terms, covariance=np.frombuffer(rest, "<f4").reshape(dimension, dimension))

    def summary(self) -> bytes:
        """Serialise the loss in about 32 KiB, the covariance as 8-bit factors and a diagonal."""
        dimension = len(self.covariance)
        count = min(max(_SUMMARY_BYTES // dimension, _FEWEST_FACTORS), dimension)
        spreads = np.sqrt(self.covariance.diagonal())
        correlation = self.covariance / np.outer(spreads, spreads)
        basis = np.random.default_rng(0).standard_normal((dimension, count), np.float32)
        for _ in range(_POWER_STEPS):
            basis = np.linalg.qr(correlation @ basis).Q
        variances, turn = np.linalg.eigh(basis.T @ correlation @ basis)
        # The rest of the spectrum becomes the diagonal, and so comes off every factor.
        floor = (dimension - variances.sum()) / max(dimension - count, 1)
        factors = basis @ turn * np.sqrt(np.maximum(variances - max(floor, variances[0] / 2), 0))
        steps = np.abs(factors).max(axis=0) / 127 + 1e-30
        levels = np.round(factors / steps).astype(np.int8)
        floats = np.r_[spreads, steps].astype("<f4")
        return zlib.compress(self._terms() + floats.tobytes() + levels.tobytes())

    @classmethod
    def from_summary(cls, stored: bytes, dimension: int) -> SearchLoss:
        terms, rest = _parsed(stored, dimension)
        count = (len(rest) - 4 * dimension) // (4 + dimension)
        floats = np.frombuffer(rest, "<f4", dimension + count).astype(np.float64)
        spreads, steps = floats[:dimension], floats[dimension:]
        levels = np.frombuffer(rest, np.int8, offset=4 * len(floats)).reshape(dimension, count)
        correlation = (levels * steps) @ (levels * steps).T
        np.fill_diagonal(correlation, np.maximum(correlation.diagonal() + 0.01, 1))
        covariance = correlation * np.outer(spreads, spreads)
        return replace(terms, covariance=covariance.astype(np.float32))

    def _terms(self) -> bytes:
        terms = np.r_[self.scale, self.weight, self.gain, self.slopes, self.targets, self.intercept]
        return bytes(terms.astype("<f8").data)


def clamped(values: Floats) -> Floats:
    return values.clip(-FARTHEST, FARTHEST)


def _parsed(stored: bytes, dimension: int) -> tuple[SearchLoss, bytes]:
    """Parse a stored loss. Return it without its covariance, and the bytes that hold that."""
    try:
        plain = zlib.decompress(stored)
    except zlib.error as error:
        raise ValueError(f"its search loss is damaged ({error})") from error
    terms = np.frombuffer(plain, "<f8", _SCALARS + dimension)
    scale, weight, gain = terms[:3].tolist()
    lacking = np.empty(0, np.float32)
    loss = SearchLoss(scale, terms[3:6], terms[_SCALARS:], lacking, weight, terms[6:_SCALARS], gain)
    return loss, plain[terms.nbytes :]
