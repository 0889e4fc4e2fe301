"""Codes by coordinate descent on the search loss, on the host.

The first sweep chooses each codeword as if the later sub-vectors had no error, which ends lower
than starting from the nearest codes. The next chooses each again, given all the others. `jit`
chooses in float32, so the checker repeats the choice with near ties broken at random, and allows
slightly more loss.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.base import Codes
from lance_cuvs.model.quantizers.pq import packed, unpacked
from lance_cuvs.model.quantizers.search_codes.loss import SWEEPS, SearchLoss, clamped
from lance_cuvs.numerics.arrays import Floats, slices, sub_vectors

_SCORES_PER_BLOCK = 1 << 17
_ROUNDING = 2.0**-18
"""How far float32 may move a score, as a share of its terms."""
_RETRIES, _LEEWAY = 48, 1.02


class Codewords(NamedTuple):
    """The codewords, centred and scaled, with what each adds to the loss by itself."""

    centre: NDArray[np.float64]
    """The median of the codewords, `(dimension,)`, unscaled."""
    values: Floats
    variances: NDArray[np.float64]
    squares: NDArray[np.float64]
    """Each codeword's squared length, or zero for dot."""

    @classmethod
    def of(cls, model: Model, loss: SearchLoss) -> Codewords:
        codebook = model.codebook.astype(np.float64)
        count, size, width = codebook.shape
        centre = np.sort(codebook, axis=1)[:, size // 2]
        values = clamped((codebook - centre[:, None]) * loss.scale)
        parts = np.arange(count)
        blocks = loss.covariance.reshape(count, width, count, width)[parts, :, parts]
        squares = np.vecdot(values, values) * (not model.metric.by_dot)
        return cls(centre.ravel(), values, 4 * np.vecdot(values @ blocks, values), squares)


class _Rows(NamedTuple):
    values: Floats
    """The vectors to quantize, centred and scaled as the codewords are."""
    query_mean: Floats
    target: Floats

    def at(self, rows: slice | NDArray[np.intp]) -> _Rows:
        return _Rows(*(each[rows] for each in self))


class Descent:
    """The coder and checker of search codes. In float64, batching decides no near tie."""

    def __init__(self, model: Model, dtype: DTypeLike = np.float64) -> None:
        assert model.loss is not None
        self._model, self._loss, self._dtype = model, model.loss, dtype
        self._by_distance, self._spaces = not model.metric.by_dot, model.shape.sub_spaces
        self._words = words = Codewords.of(model, model.loss)
        self._covariance = model.loss.covariance.astype(dtype)
        self._values = words.values.astype(dtype)
        columns, ones = words.values.swapaxes(1, 2), np.ones_like(words.squares)
        self._variance_table = np.concatenate([columns, words.variances[:, None]], 1, dtype=dtype)
        self._mean_table = np.concatenate(
            [columns, words.squares[:, None], ones[:, None]], 1, dtype=dtype
        )

    def encode(self, points: Floats, partition_ids: NDArray[np.uint32]) -> tuple[Codes, None]:
        return packed(self._descend(self._rows(points, partition_ids)), self._spaces), None

    def faults(
        self, points: NDArray[np.float64], partition_ids: NDArray[np.uint32], codes: Codes
    ) -> NDArray[np.bool_]:
        """Flag the codes whose loss exceeds that of every descent, however near ties fall."""
        rows, rng = self._rows(points, partition_ids), np.random.default_rng(0)
        stored, suspects = self._losses(rows, unpacked(codes, self._spaces)), np.arange(len(codes))
        for attempt in range(_RETRIES):
            some = rows.at(suspects)
            reached = self._losses(some, self._descend(some, rng if attempt else None))
            suspects = suspects[stored[suspects] > _LEEWAY * reached + 1e-30]
            if not len(suspects):
                break
        return np.isin(np.arange(len(codes)), suspects)

    def _rows(self, points: Floats, partition_ids: NDArray[np.uint32]) -> _Rows:
        loss, centroids = self._loss, self._model.centroids[partition_ids].astype(np.float64)
        quantized = points - centroids if self._by_distance else points
        with np.errstate(over="ignore"):
            query_mean, target = loss.query_mean_and_target(quantized * loss.scale, centroids)
        values = clamped((quantized - self._words.centre) * loss.scale)
        return _Rows(
            *(each.astype(self._dtype, copy=False) for each in (values, query_mean, target))
        )

    def _means(self, errors: Floats, query_mean: Floats) -> Floats:
        return np.asarray(np.vecdot(errors, self._by_distance * errors - 2 * query_mean))

    def _losses(self, rows: _Rows, words: NDArray[np.uint8]) -> Floats:
        errors = self._values[np.arange(self._spaces.count), words].reshape(rows.values.shape)
        errors -= rows.values
        means = self._means(errors, rows.query_mean) - rows.target
        variances = 4 * np.vecdot(errors @ self._covariance, errors)
        return np.asarray(variances + self._loss.weight * means**2)

    def _descend(self, rows: _Rows, jitter: np.random.Generator | None = None) -> NDArray[np.uint8]:
        """Choose the rows' codewords by descent; return their numbers, `(rows, sub-vectors)`."""
        blocks = slices(len(rows.values), _SCORES_PER_BLOCK // self._spaces.size)
        return np.concatenate([self._descend_block(rows.at(each), jitter) for each in blocks])

    def _descend_block(self, rows: _Rows, jitter: np.random.Generator | None) -> NDArray[np.uint8]:
        (count, size, width), length = self._spaces.shape, len(rows.values)
        root = float(self._loss.weight) ** 0.5
        errors, words = np.zeros_like(rows.values), np.empty((length, count), np.uint8)
        by_part = [sub_vectors(each, count) for each in (rows.values, rows.query_mean, errors)]
        means = np.zeros(length, self._dtype)
        costs, excess = np.empty((2, length, size), self._dtype)
        pulls, terms = (np.ones((length, width + more), self._dtype) for more in (1, 2))
        terms[:, width] = root
        for sweep in range(SWEEPS):
            for part, (values, query_mean, error) in enumerate(zip(*by_part, strict=True)):
                own = slice(part * width, (part + 1) * width)
                known = slice(None if sweep else own.stop)
                means -= self._means(error, query_mean)
                error[...] = -values  # as if the codeword were zero
                pulls[:, :width] = 8 * (errors[:, known] @ self._covariance[own, known].T)
                target = rows.target * (1 if sweep else (part + 1) / count)
                terms[:, :width] = -2 * root * (self._by_distance * values + query_mean)
                terms[:, -1] = root * (means + self._means(error, query_mean) - target)
                np.matmul(pulls, self._variance_table[part], out=costs)
                np.matmul(terms, self._mean_table[part], out=excess)
                if jitter:
                    sizes = np.abs(pulls) @ np.abs(self._variance_table[part])
                    sizes += 2 * np.abs(excess) * (np.abs(terms) @ np.abs(self._mean_table[part]))
                    costs += sizes * jitter.uniform(-_ROUNDING, _ROUNDING, sizes.shape)
                costs += np.square(excess, out=excess)
                words[:, part] = costs.argmin(axis=1)
                error += self._values[part].take(words[:, part], axis=0)
                means += self._means(error, query_mean)
        return words
