"""The backend contract. Metric, element type, code width and input location are data.

A flavour registers a `Backend` class in the `lance_cuvs.backends` entry-point group. Each
context manager here is entered and left on one thread. A `LoadedModel`, `LoadedQueries` or
`Trainer` is shared by the lanes meanwhile, and what a lane opens from one is that lane's alone.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.graph.steps import Steps
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.pairs import Vectors
from lance_cuvs.numerics.ranking import Entries
from lance_cuvs.runtime.device import Device, DeviceRows
from lance_cuvs.training.contract import Trained, TrainingOptions
from lance_cuvs.training.kmeans import Partitions


@dataclass(frozen=True)
class Memory:
    """Bytes on the host and on the GPU."""

    host: int = 0
    device: int = 0


@dataclass(frozen=True)
class Encoded:
    """An encoded batch, in host arrays that the encoder's next call may overwrite.

    Partition ids and codes mean nothing where the status is not `VALID`.
    """

    partition_ids: NDArray[np.uint32]
    codes: NDArray[np.uint8]
    """The `(rows, code bytes)` codes: each row's `ModelShape.fields`, one after another."""
    status: NDArray[np.uint8]
    rechecked: int = 0


class Encoder(Protocol):
    """One lane's encoder, with its own buffers and stream."""

    buffer: Floats
    """The input rows, `(batch rows, dimension)` in the model's element type; pinned for a GPU."""

    def encode(self, rows: int | DeviceRows) -> Encoded:
        """Encode the first `rows` of `buffer`, or rows on the GPU, no more than `buffer` holds."""


class LoadedModel(Protocol):
    """A model on one device, shared by that device's lanes."""

    def encoder(self, batch_rows: int) -> AbstractContextManager[Encoder]: ...


class Loader(Protocol):
    """One lane's writer of rows into the training sample."""

    buffer: Floats

    def store(self, count: int, offset: int) -> None:
        """Copy the first `count` rows of `buffer`, all valid, into the sample at `offset`."""


class Trainer(Protocol):
    def loader(self, batch_rows: int) -> AbstractContextManager[Loader]: ...

    def train(self, rows: int, options: TrainingOptions) -> Trained:
        """Train on the first `rows` rows that were stored."""


class DeviceTrainer(Trainer, Protocol):
    def partitions(self, rows: int, size: int, threads: int) -> AbstractContextManager[Partitions]:
        """Open up to `size` clusters of the first `rows` rows. Other rows may be stored later."""


@dataclass(frozen=True)
class SearchShape:
    """The sizes of an exact search. The dimension and the element type are the column's."""

    metric: Metric
    dimension: int
    dtype: np.dtype[Any]
    queries: int
    k: int
    query_itemsize: int = 8

    @property
    def row_bytes(self) -> int:
        return self.dimension * self.dtype.itemsize

    @property
    def query_bytes(self) -> int:
        return self.dimension * self.query_itemsize

    @property
    def components(self) -> int:
        return self.metric.components(self.dimension)


@dataclass(frozen=True)
class Queries:
    shape: SearchShape
    vectors: Vectors
    examples: Vectors
    """A few rows of the column, or none. They show its position and scale."""
    highest: float = np.inf
    """The cost above which a row is no neighbour."""


class Searcher(Protocol):
    """One lane of an exact search."""

    buffer: NDArray[Any]

    def offer(self, rows: Vectors, row_ids: NDArray[np.uint64]) -> int:
        """Rank valid rows, which lie at the start of `buffer`. Return how many needed float64."""


class LoadedQueries(Protocol):
    def searcher(self, batch_rows: int) -> AbstractContextManager[Searcher]: ...

    def best(self) -> Entries:
        """Return each query's `k` cheapest of the rows offered, by `numerics.pairs.costs_of`.

        They come query by query, cheapest first, with ties by row id.
        """


@dataclass(frozen=True)
class CacheInfo:
    directory: str
    kernels: int
    bytes: int
    max_bytes: int
    architectures: list[str]


class KernelCache(Protocol):
    def warm(
        self,
        capability: tuple[int, int],
        dimensions: list[int],
        codings: list[str],
        *,
        graphs: bool,
    ) -> None: ...

    def info(self) -> CacheInfo: ...

    def clear(self) -> None: ...


class Backend(Protocol):
    name: str
    kernel_cache: KernelCache | None
    preference: int
    """The rank in which `auto` tries this flavour; the faster has the lower number."""
    group_size: int
    """The centroids in a group, when there are so many that they are trained in two levels."""
    caveats: tuple[str, ...]
    """Promises of the contract that this backend cannot keep, for the report."""

    def devices(self) -> list[Device]:
        """Return one or more devices, or raise `BackendUnavailableError` with cause and remedy."""

    def prepare(self, shape: ModelShape | SearchShape, device: Device) -> None:
        """Get ready for a job, or decline it with `BackendUnavailableError`."""

    def training_memory(
        self, shape: ModelShape, rows: int, codebook_rows: int, threads: int
    ) -> Memory:
        """Estimate the peak memory of training on a sample of `rows`, loaders aside."""

    def encoding_memory(self, shape: ModelShape, batch_rows: int, lanes: int) -> Memory:
        """Estimate the peak memory of a loaded model and its encoders.

        With no lanes, return the most that the model itself can need.
        """

    def linking_memory(self, shape: ModelShape, rows: int) -> Memory:
        """Estimate the peak memory of the steps of a graph of `rows` rows."""

    def searching_memory(self, shape: SearchShape, batch_rows: int, lanes: int) -> Memory:
        """Estimate the peak memory of loaded queries and their searchers, but for a `Ranking`."""

    def trainer(
        self, shape: ModelShape, capacity: int, device: Device
    ) -> AbstractContextManager[DeviceTrainer]: ...

    def load(self, model: Model, device: Device) -> AbstractContextManager[LoadedModel]: ...

    def load_queries(
        self, queries: Queries, device: Device
    ) -> AbstractContextManager[LoadedQueries]: ...

    def graph_steps(
        self, rows: int, device: Device, most_bytes: int
    ) -> AbstractContextManager[Steps[Any, Any]]:
        """Open steps for `rows` rows. What is past a GPU's `most_bytes` lies on the host."""
