"""What makes an index type: every one is centroids, and a way to code a row."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.errors import InvalidArgumentError

if TYPE_CHECKING:
    from lance_cuvs.model import Model, ModelShape
    from lance_cuvs.numerics.arrays import Floats

Codes = NDArray[np.uint8]
"""Codes as `(rows, code bytes)`. A row has the values of its quantizer's `fields`, in order."""


@dataclass(frozen=True)
class SubSpaces:
    """The sub-spaces that k-means trains a codebook in: `count`, each of `size` codewords."""

    count: int = 0
    size: int = 0
    width: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, self.size, self.width

    @property
    def bits(self) -> int:
        return self.size.bit_length() - 1


@dataclass(frozen=True)
class Learnt:
    """What training found."""

    centroids: NDArray[Any]
    codewords: Floats
    """The trained codewords, in the shape of `Quantizer.sub_spaces`."""
    observed: Floats
    """What `Quantizer.observe` made of rows from all over the sample."""
    seed: int
    are_given: bool = False
    """Whether the centroids are the caller's, and so must stay as they are."""


NARROWEST_CODED = 64
"""The least dimension to plan a `Coder`'s scratch for: a narrower row can take as much."""


class Coder(Protocol):
    """An encoder in array code. Points are valid float64 rows, of unit length for cosine."""

    def encode(self, points: Any, partition_ids: Any) -> tuple[Any, NDArray[np.bool_] | None]:
        """Return the codes, and which rows were settled in float64, or None if none can be."""


class CodeChecker(Protocol):
    def faults(
        self, points: NDArray[np.float64], partition_ids: NDArray[np.uint32], codes: Codes
    ) -> NDArray[np.bool_]:
        """Flag the codes that are wrong for their points and partitions by more than rounding."""


class Decoder(Protocol):
    """A map of codes and queries to the vectors whose distance or dot product Lance ranks by."""

    by_dot: bool

    def rows(self, codes: Codes) -> Floats: ...

    def queries(self, queries: NDArray[np.float64], partition: int) -> NDArray[np.float64]: ...


class Placer(NamedTuple):
    """A map of one partition's codes to points that lie as the coded vectors do, up to scale."""

    points: Callable[[Codes], NDArray[Any]]
    """A function that returns floats, or bytes."""
    origin: NDArray[np.float64] | float = 0.0
    """The point of the zero vector, from which dot products are taken."""


@dataclass(frozen=True)
class Quantizer(ABC):
    """An index type and its code size. What it learns or draws is the model's `codebook`."""

    index_type: ClassVar[str]
    defaults: ClassVar[Mapping[str, int | None]] = {}
    """The arguments that apply to this type, and their defaults. None means set by dimension."""
    bit_choices: ClassVar[Sequence[int]] = ()
    code_choices: ClassVar[Sequence[str]] = ("nearest",)
    codes: ClassVar[str] = "nearest"
    """How a row's code is chosen."""
    format_version: ClassVar[int] = 2
    """The lowest of our formats, for models and for artifacts, that holds this type."""
    shard_column: ClassVar[str] = "code"
    group_rows: ClassVar[int | None] = 1
    """How many rows `interleave` mixes at a time, from a partition's first on. None means all."""
    observed_rows: ClassVar[int] = 0
    """About how many rows of the sample `observe` is shown."""

    dimension: int
    num_bits: int | None = None
    num_sub_vectors: int | None = None

    @classmethod
    def check_options(cls, options: Mapping[str, Any]) -> None:
        """Refuse what is wrong for this type whatever the column."""
        index_type = options.get("index_type", cls.index_type)
        for name in ("num_sub_vectors", "num_bits"):
            if name in options and name not in cls.defaults:
                takes = f"takes only {', '.join(cls.defaults)}" if cls.defaults else "has no sizes"
                raise InvalidArgumentError(
                    f"{name}={options[name]} does not apply to {index_type}, which {takes}; "
                    "leave it out, or choose another index_type."
                )
        if options.get("codes") not in (None, *cls.code_choices):
            raise InvalidArgumentError(
                f'codes="{options["codes"]}" does not apply to {index_type}; leave it out, or '
                'use index_type="IVF_PQ" or "IVF_HNSW_PQ".'
            )
        bits = options.get("num_bits")
        if "num_bits" in options and not (isinstance(bits, Integral) and bits in cls.bit_choices):
            first, *others = cls.bit_choices
            choices = (
                f"{first} to {others[-1]}" if others[1:] else " or ".join(map(str, cls.bit_choices))
            )
            raise InvalidArgumentError(
                f"num_bits={bits!r} is not supported for {index_type}; use {choices}."
            )

    @classmethod
    def create(cls, dimension: int, options: Mapping[str, Any]) -> Self:
        """Make a quantizer from `options`, which have a value or None for each of `defaults`."""
        return cls(dimension, **{name: options[name] for name in cls.defaults})

    @classmethod
    def restored(cls, dimension: int, num_bits: int | None, codebook: NDArray[Any]) -> Self:
        """Make the quantizer of a saved model, which has the codebook as a matrix."""
        return cls(dimension, num_bits)

    @abstractmethod
    def __str__(self) -> str:
        """Describe the code size in words."""

    @property
    def coding(self) -> str:
        """The name of the coder that a flavour needs: one of `CODINGS`."""
        return f"{self.index_type}:search" if self.codes == "search" else self.index_type

    @property
    def label(self) -> str:
        """The text that a fingerprint covers beside the model's arrays."""
        return f" {self.index_type} {self.dimension} {self.num_bits}"

    @property
    def sub_spaces(self) -> SubSpaces:
        return SubSpaces()

    @property
    def coding_seconds(self) -> float:
        """The time that one core takes to code a row, beside finding its centroid and codewords."""
        return 0.0

    @property
    def coder_values(self) -> int:
        """The number of values that the array coder holds, beside the model's own."""
        return 0

    @property
    @abstractmethod
    def codebook_shape(self) -> tuple[int, ...]: ...

    def observe(self, rows: Floats, metric: Metric) -> Floats:
        """Return what `trained` needs of each of these valid rows, whose memory will be reused."""
        return rows.copy()

    @abstractmethod
    def trained(self, shape: ModelShape, learnt: Learnt) -> tuple[Floats, NDArray[Any]]:
        """Make the model's centroids and codebook from what training found."""

    def warnings(self, model: Model, observed: Floats) -> list[str]:
        """Return warnings if Lance will serve these rows poorly with this type."""
        return []

    @abstractmethod
    def fields(self, element: pa.DataType) -> list[pa.Field]:
        """List the columns of Lance's index file after `_rowid`, for that element type."""

    def interleave(self, first_field: Codes, sizes: NDArray[np.int64]) -> None:  # noqa: B027
        """Put the bytes of partitions of these sizes in the order that Lance searches."""

    def deinterleave(self, first_field: Codes, sizes: NDArray[np.int64]) -> None:  # noqa: B027
        """Undo `interleave`, in place."""

    @classmethod
    def lance_miscodes(cls, metric: Metric) -> bool:
        """Whether Lance's own upkeep gives new rows wrong codes."""
        return False

    @classmethod
    def oldest_reader(cls, metric: Metric) -> int:
        """Return the first major release of Lance that searches the type rightly."""
        return 0

    @abstractmethod
    def coder(self, model: Model, xp: ModuleType) -> Coder:
        """Make a coder in `xp`, NumPy or CuPy. Coders and checkers are thread-safe."""

    @abstractmethod
    def checker(self, model: Model) -> CodeChecker: ...

    def lenient_checker(self, model: Model) -> CodeChecker:
        """Make a checker that also passes the codes of Lance's own encoder."""
        return self.checker(model)

    @abstractmethod
    def decoder(self, model: Model) -> Decoder: ...

    def placer(self, model: Model, partition: int) -> Placer:
        """Make the map from a partition's codes to the points that its graph links."""
        return Placer(self.decoder(model).rows)
