"""What an index is apart from its rows: its spec, its centroids and its quantizer.

`Model` is the form that the backends see: NumPy arrays, and no device handles.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from lance_cuvs.graph.levels import GraphParams
from lance_cuvs.numerics.arrays import Floats, value_bytes
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.screening import MAX_MAGNITUDE
from lance_cuvs.runtime.arguments import MAX_DIMENSION, MAX_PARTITIONS
from lance_cuvs.runtime.errors import InvalidArgumentError, InvalidModelError

if TYPE_CHECKING:
    from lance_cuvs.lance_io.source import VectorColumn
    from lance_cuvs.model.quantizers.base import Quantizer, SubSpaces
    from lance_cuvs.model.quantizers.search_codes.loss import SearchLoss

_GRAPHS_AND_BITS_FORMAT = 5


@dataclass(frozen=True)
class ModelShape:
    """Everything about a model but its values."""

    metric: Metric
    num_partitions: int
    quantizer: Quantizer
    dtype: np.dtype[Any]
    graph: GraphParams | None = None

    def __post_init__(self) -> None:
        if self.dimension > MAX_DIMENSION or self.num_partitions > MAX_PARTITIONS:
            raise InvalidArgumentError(
                f"{self.num_partitions:,} partitions of {self.dimension:,} dimensions are past "
                f"the limits of {MAX_PARTITIONS:,} and {MAX_DIMENSION:,}; use fewer."
            )

    @property
    def index_type(self) -> str:
        plain = self.quantizer.index_type
        return plain.replace("IVF_", "IVF_HNSW_") if self.graph else plain

    @property
    def dimension(self) -> int:
        return self.quantizer.dimension

    @property
    def components(self) -> int:
        """The numbers that a row is compared by: its `dimension` values, or their bits."""
        return self.metric.components(self.dimension)

    @property
    def row_bytes(self) -> int:
        return self.dimension * self.dtype.itemsize

    @property
    def sub_spaces(self) -> SubSpaces:
        return self.quantizer.sub_spaces

    @property
    def fields(self) -> list[pa.Field]:
        return self.quantizer.fields(pa.from_numpy_dtype(self.dtype))

    @cached_property
    def code_bytes(self) -> int:
        return sum(value_bytes(field.type) for field in self.fields)

    @property
    def encoded_bytes(self) -> int:
        """The bytes of a row in a shard: its id, its partition and its code."""
        return 8 + 4 + self.code_bytes

    def split(self, codes: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
        """Split `(rows, code bytes)` codes into a view of each field's bytes."""
        ends = np.cumsum([value_bytes(field.type) for field in self.fields])
        return np.split(codes, ends[:-1], axis=1)


@dataclass(frozen=True, eq=False)
class Model:
    metric: Metric
    centroids: NDArray[Any]
    """The partitions' centroids, `(partitions, dimension)`, C-contiguous. Bytes, for hamming."""
    quantizer: Quantizer
    codebook: NDArray[Any]
    """What the quantizer has learnt or drawn, C-contiguous."""
    loss: SearchLoss | None = None
    """The loss that search codes minimise. Only encoding needs it; Lance knows nothing of it."""
    graph: GraphParams | None = None
    """The parameters of the partitions' graphs, in a type that has them."""

    @cached_property
    def shape(self) -> ModelShape:
        count, dtype = len(self.centroids), self.centroids.dtype
        return ModelShape(self.metric, count, self.quantizer, dtype, self.graph)

    @property
    def format_version(self) -> int:
        """The lowest of our formats, for models and for artifacts, that holds this model."""
        if self.graph or self.metric.on_bits:
            return _GRAPHS_AND_BITS_FORMAT
        return self.quantizer.format_version

    def fingerprint(self) -> str:
        """Return a digest that is equal for models with the same values in the same shape."""
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        described = f"{self.metric} {self.centroids.dtype.name} {self.codebook.shape}"
        digest = hashlib.sha256((described + self.quantizer.label).encode())
        digest.update(self.centroids.data)
        digest.update(self.codebook.data)
        if self.loss is not None:
            digest.update(self.loss.plain_bytes())
        if self.graph:
            digest.update(f"HNSW {self.graph.m} {self.graph.ef_construction}".encode())
        return digest.hexdigest()

    def stored_as(self, dtype: DTypeLike) -> Model:
        """Round to the element type of a column, as Lance will store and search the model."""
        if self.metric.on_bits:
            return self
        centroids, codebook = rounded("centroids", self.centroids, dtype), self.codebook
        if self.quantizer.sub_spaces.count:  # codewords
            codebook = rounded("codebook", codebook, dtype)
        return replace(self, centroids=centroids, codebook=codebook)

    def for_column(self, column: VectorColumn) -> Model:
        """Return the model as an index of this column stores it, or raise if it does not fit."""
        column.metric(self.metric)
        return self.for_vectors(f"column {column.path!r}", column.dimension, column.dtype)

    def for_vectors(self, what: str, dimension: int, dtype: DTypeLike) -> Model:
        if dimension != self.centroids.shape[1]:
            raise InvalidModelError(
                f"The model has dimension {self.centroids.shape[1]}, but {what} has {dimension}; "
                "train a model on these vectors."
            )
        if self.metric.on_bits != (dtype == np.uint8):
            raise InvalidModelError(
                f"The model is for {self.metric} distance, but {what} has type {np.dtype(dtype)}; "
                "hamming takes uint8 on the host, and the other metrics take floats."
            )
        return self if self.centroids.dtype == dtype else self.stored_as(dtype)


def rounded(name: str, values: Floats, dtype: Any) -> Floats:
    largest = max(float(values.max()), -float(values.min()))
    if not np.isfinite(largest):
        raise InvalidModelError(f"NaN or infinity in the {name}; a model must be finite.")
    if largest > min(float(np.finfo(np.dtype(dtype)).max), MAX_MAGNITUDE):
        raise InvalidModelError(
            f"A magnitude of {largest:.3g} in the {name} cannot be represented in a "
            f"{np.dtype(dtype).name} index; scale the vectors down, or use a wider column type."
        )
    return np.ascontiguousarray(values, dtype)
