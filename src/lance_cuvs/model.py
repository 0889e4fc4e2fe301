"""An IVF_PQ model as the backends see it: NumPy arrays, and no device handles."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lance_cuvs.arguments import MAX_DIMENSION, MAX_PARTITIONS, Metric
from lance_cuvs.errors import InvalidArgumentError, InvalidModelError

Floats = NDArray[np.floating[Any]]

MAX_MAGNITUDE = 1e150
"""Beyond this, squared distances overflow float64."""
MIN_LENGTH = 1e-145
"""Below this, squares underflow float64, and a vector has no usable direction."""


@dataclass(frozen=True)
class ModelShape:
    """Everything about a model but its values."""

    metric: Metric
    dimension: int
    num_partitions: int
    num_sub_vectors: int
    num_bits: int
    dtype: np.dtype[Any]

    def __post_init__(self) -> None:
        if self.dimension > MAX_DIMENSION or self.num_partitions > MAX_PARTITIONS:
            raise InvalidArgumentError(
                f"{self.num_partitions:,} partitions of {self.dimension:,} dimensions are past "
                f"the limits of {MAX_PARTITIONS:,} and {MAX_DIMENSION:,}; use fewer."
            )
        usable = sub_vector_choices(self.dimension, self.num_bits)
        if self.num_sub_vectors not in usable:
            even = " and be even for num_bits=4" if self.num_bits == 4 else ""
            remedy = f"one of {', '.join(map(str, usable))}" if usable else "num_bits=8"
            raise InvalidArgumentError(
                f"num_sub_vectors={self.num_sub_vectors} must divide the dimension, "
                f"{self.dimension}{even}; use {remedy}."
            )

    @property
    def num_codes(self) -> int:
        return 1 << self.num_bits

    @property
    def sub_dimension(self) -> int:
        return self.dimension // self.num_sub_vectors

    @property
    def code_bytes(self) -> int:
        return self.num_sub_vectors * self.num_bits // 8

    @property
    def row_bytes(self) -> int:
        return self.dimension * self.dtype.itemsize


def sub_vector_choices(dimension: int, num_bits: int) -> list[int]:
    """The values of `num_sub_vectors` that split a vector evenly and fill whole bytes."""
    step = 8 // num_bits
    return [count for count in range(step, dimension + 1, step) if dimension % count == 0]


@dataclass(frozen=True, eq=False)
class Model:
    metric: Metric
    centroids: Floats
    """`(partitions, dimension)`, C-contiguous."""
    codebook: Floats
    """`(sub-vectors, codes, sub-dimension)`, C-contiguous, of the centroids' element type."""

    @property
    def shape(self) -> ModelShape:
        num_partitions, dimension = self.centroids.shape
        num_sub_vectors, num_codes, _ = self.codebook.shape
        num_bits = num_codes.bit_length() - 1
        return ModelShape(
            self.metric, dimension, num_partitions, num_sub_vectors, num_bits, self.centroids.dtype
        )

    def fingerprint(self) -> str:
        """Equal for two models exactly when they hold the same values in the same shape."""
        described = f"{self.metric} {self.centroids.dtype.name} {self.codebook.shape}"
        digest = hashlib.sha256(described.encode())
        digest.update(self.centroids.data)
        digest.update(self.codebook.data)
        return digest.hexdigest()

    def stored_as(self, dtype: DTypeLike) -> Model:
        """Round to the element type of a column, as Lance will store and search the model."""
        return Model(
            self.metric,
            _rounded("centroids", self.centroids, dtype),
            _rounded("codebook", self.codebook, dtype),
        )

    def fitted_to(self, what: str, dimension: int, dtype: DTypeLike) -> Model:
        if dimension != self.centroids.shape[1]:
            raise InvalidModelError(
                f"The model has dimension {self.centroids.shape[1]}, but {what} has {dimension}; "
                "train a model on these vectors."
            )
        return self if self.centroids.dtype == dtype else self.stored_as(dtype)


def _rounded(name: str, values: Floats, dtype: Any) -> Floats:
    largest = max(float(values.max()), -float(values.min()))
    if not np.isfinite(largest):
        raise InvalidModelError(f"NaN or infinity in the {name}; a model must be finite.")
    if largest > min(float(np.finfo(np.dtype(dtype)).max), MAX_MAGNITUDE):
        raise InvalidModelError(
            f"A magnitude of {largest:.3g} in the {name} cannot be represented in a "
            f"{np.dtype(dtype).name} index; scale the vectors down, or use a wider column type."
        )
    return np.ascontiguousarray(values, dtype)
