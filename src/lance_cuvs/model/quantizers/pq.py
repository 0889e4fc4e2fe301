"""IVF_PQ: each sub-vector of the residual, or for dot of the vector, as its nearest codeword."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers.base import CodeChecker, Coder, Codes, Learnt, Quantizer, SubSpaces
from lance_cuvs.numerics.arrays import Floats, sub_vectors, transpose_groups, untranspose_groups
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.nearest import Nearest
from lance_cuvs.numerics.scaler import Scaler
from lance_cuvs.numerics.ties import Targets
from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.wording import counted


@dataclass(frozen=True)
class ProductQuantizer(Quantizer):
    """IVF_PQ. The codebook is `(sub-vectors, codes, sub-dimension)`, of the centroids' dtype.

    At 4 bits the even sub-vector is the low nibble of a byte.
    """

    index_type = "IVF_PQ"
    defaults: ClassVar = {"num_sub_vectors": None, "num_bits": 8}
    bit_choices = (8, 4)
    code_choices = ("nearest", "search")
    group_rows = None
    format_version = 1
    shard_column = "__pq_code"  # where Lance's `create_index` looks

    num_bits: int = 8
    num_sub_vectors: int = 1

    def __post_init__(self) -> None:
        usable = sub_vector_choices(self.dimension, self.num_bits)
        if self.num_sub_vectors not in usable:
            even = " and be even for num_bits=4" if self.num_bits == 4 else ""
            remedy = f"one of {', '.join(map(str, usable))}" if usable else "num_bits=8"
            raise InvalidArgumentError(
                f"num_sub_vectors={self.num_sub_vectors} must divide the dimension, "
                f"{self.dimension}{even}; use {remedy}."
            )

    @classmethod
    def create(cls, dimension: int, options: Mapping[str, Any]) -> Self:
        bits = options["num_bits"]
        return cls(dimension, bits, options["num_sub_vectors"] or _one_bit_each(dimension, bits))

    @classmethod
    def restored(cls, dimension: int, num_bits: int | None, codebook: NDArray[Any]) -> Self:
        return cls(dimension, num_bits or 8, dimension // codebook.shape[1])

    def __str__(self) -> str:
        return f"{counted(self.num_sub_vectors, 'sub-vector')} of {self.num_bits} bits"

    @property
    def label(self) -> str:
        return ""  # format 1 has only the arrays, whose shapes say it all

    @property
    def sub_spaces(self) -> SubSpaces:
        count = self.num_sub_vectors
        return SubSpaces(count, 1 << self.num_bits, self.dimension // count)

    @property
    def codebook_shape(self) -> tuple[int, ...]:
        return self.sub_spaces.shape

    def trained(self, shape: ModelShape, learnt: Learnt) -> tuple[Floats, Floats]:
        return learnt.centroids, learnt.codewords

    def warnings(self, model: Model, observed: Floats) -> list[str]:
        if not self.lance_miscodes(model.metric):
            return []
        return [
            "Under dot, Lance's optimize_indices and LanceDB's optimize() give new rows of IVF_PQ "
            "wrong codes, which crowd the results. Choose another index_type, or add rows only by "
            "maintain_index or `lance-cuvs index`."
        ]

    def fields(self, element: pa.DataType) -> list[pa.Field]:
        code_bytes = self.num_sub_vectors * self.num_bits // 8
        return [pa.field("__pq_code", pa.list_(pa.uint8(), code_bytes))]

    def interleave(self, first_field: Codes, sizes: NDArray[np.int64]) -> None:
        transpose_groups(first_field, sizes)

    def deinterleave(self, first_field: Codes, sizes: NDArray[np.int64]) -> None:
        untranspose_groups(first_field, sizes)

    @classmethod
    def lance_miscodes(cls, metric: Metric) -> bool:
        return metric.by_dot  # it picks their codewords by dot product

    def coder(self, model: Model, xp: ModuleType) -> Coder:
        assert xp is np, "both flavours have their own way to the nearest codeword"
        return _Coder(model)

    def checker(self, model: Model) -> CodeChecker:
        return _CodeChecker(model)

    def decoder(self, model: Model) -> _Decoder:
        return _Decoder(model)


def sub_vector_choices(dimension: int, num_bits: int) -> list[int]:
    """The values of `num_sub_vectors` that split a vector evenly and fill whole bytes."""
    step = 8 // num_bits
    return [count for count in range(step, dimension + 1, step) if dimension % count == 0]


def _one_bit_each(dimension: int, num_bits: int) -> int:
    """Return the valid `num_sub_vectors` that is nearest to one bit of code per component."""
    choices = sub_vector_choices(dimension, num_bits) or [1]
    return min(reversed(choices), key=lambda count: abs(math.log(count * num_bits / dimension)))


def packed(words: NDArray[np.integer], spaces: SubSpaces) -> Codes:
    """Pack `(rows, sub-vectors)` codeword numbers into codes, two to a byte at 4 bits."""
    return (words if spaces.bits == 8 else words[:, 0::2] | words[:, 1::2] << 4).astype(np.uint8)


def unpacked(codes: Codes, spaces: SubSpaces) -> NDArray[np.uint8]:
    """Unpack codes into `(rows, sub-vectors)` codeword numbers."""
    if spaces.bits == 8:
        return codes
    return np.stack([codes & 15, codes >> 4], axis=2).reshape(len(codes), spaces.count)


class _Coder:
    def __init__(self, model: Model) -> None:
        self._model, self._codewords = model, Nearest(model.codebook)

    def encode(
        self, points: Floats, partition_ids: NDArray[np.uint32]
    ) -> tuple[Codes, NDArray[np.bool_]]:
        spaces = self._model.shape.sub_spaces
        if self._model.metric.codes_residuals:
            points = points - self._model.centroids[partition_ids]
        words, settled = self._codewords.find(sub_vectors(points, spaces.count))
        return packed(words.T, spaces), settled


class _CodeChecker:
    def __init__(self, model: Model) -> None:
        self._model, self._codewords = model, Targets(model.codebook, by_dot=False)
        self._centre = Scaler.fit(model.centroids[None]).centre

    def faults(
        self, points: NDArray[np.float64], partition_ids: NDArray[np.uint32], codes: Codes
    ) -> NDArray[np.bool_]:
        model, spaces = self._model, self._model.shape.sub_spaces
        # How far float32 may have moved each component before anything was compared.
        blur = np.abs(points) * model.metric.by_direction
        if model.metric.codes_residuals:
            centroids = model.centroids[partition_ids]
            blur += np.abs(points - self._centre) + np.abs(centroids - self._centre)
            points = points - centroids
        parts, blurs = (sub_vectors(each, spaces.count) for each in (points, blur))
        return self._codewords.beaten(parts, blurs, unpacked(codes, spaces).T)


class _Decoder:
    """Decodes PQ codes to their reconstructions, which Lance ranks at 4 bits as at 8."""

    def __init__(self, model: Model) -> None:
        self.by_dot = model.metric.by_dot
        self._centroids, self._spaces = model.centroids, model.shape.sub_spaces
        words = model.codebook.reshape(-1, self._spaces.width)
        self._words = words.astype(np.promote_types(words.dtype, np.float32))
        self._first_words = np.arange(self._spaces.count) * self._spaces.size

    def rows(self, codes: Codes) -> Floats:
        words = unpacked(codes, self._spaces) + self._first_words
        return self._words.take(words, axis=0).reshape(len(codes), -1)

    def queries(self, queries: NDArray[np.float64], partition: int) -> NDArray[np.float64]:
        return queries if self.by_dot else queries - self._centroids[partition]
