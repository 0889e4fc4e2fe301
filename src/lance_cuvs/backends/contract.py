"""What a backend must do. Metric, element type, code width and input location are data.

A flavour registers a `Backend` class in the `lance_cuvs.backends` entry-point group. Each
context manager here is entered, used and left on one thread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.device import Device, DeviceRows
from lance_cuvs.model import Floats, Model, ModelShape

if TYPE_CHECKING:
    from lance_cuvs.backends.hubs import Votes
    from lance_cuvs.backends.kmeans import Partitions

Progress = Callable[[str, int, int], object]
"""Called with `(stage, done, total)`."""


class RowStatus(IntEnum):
    VALID = 0
    NON_FINITE = 1
    ZERO_NORM = 2
    """Under cosine only."""
    TOO_LARGE = 3
    """Finite, but with a length past `MAX_MAGNITUDE`."""


@dataclass(frozen=True)
class Memory:
    """Bytes on the host and on the GPU."""

    host: int = 0
    device: int = 0


@dataclass(frozen=True)
class Encoded:
    """One batch, in host arrays that the encoder's next call may overwrite.

    Partition ids and codes mean nothing where the status is not `VALID`.
    """

    partition_ids: NDArray[np.uint32]
    codes: NDArray[np.uint8]
    """`(rows, code bytes)`: each row's values of `ModelShape.fields`, one after another."""
    status: NDArray[np.uint8]
    rechecked: int = 0


class Encoder(Protocol):
    """One lane's buffers and stream."""

    buffer: Floats
    """`(batch rows, dimension)` in the model's element type; pinned for a GPU."""

    def encode(self, rows: int | DeviceRows) -> Encoded:
        """Encode that many leading rows of `buffer`, or at most as many rows on the GPU."""


class LoadedModel(Protocol):
    """A model on one device, shared by that device's lanes."""

    def encoder(self, batch_rows: int) -> AbstractContextManager[Encoder]: ...


class Loader(Protocol):
    """One lane's way into the training sample."""

    buffer: Floats

    def store(self, count: int, offset: int) -> None:
        """Make the leading `count` rows of `buffer`, all valid, the sample's from `offset` on."""


@dataclass(frozen=True)
class TrainingOptions:
    codebook_rows: int
    """The most points that the codebook is trained on."""
    max_iters: int
    seed: int
    progress: Progress
    votes: Callable[[], Votes | None]
    """Waits for the poll for hubs, which the host holds meanwhile."""
    threads: int = 1
    """The most that a backend which computes on the host may use."""
    centroids: Floats | None = None
    """To use instead of training any."""


SHORTLIST = 8
Pricer = Callable[[Model | None], Floats]
"""Each pair's cost, times any factor: as Lance would find it by a model's codes, or else truly."""


class TrainedSample(Protocol):
    """The sample in its final partitions, from which search codes are learnt."""

    num_points: int

    def labels(self, points: NDArray[np.int32]) -> NDArray[np.uint32]: ...

    def quantized(self, points: NDArray[np.int32], scale: float) -> NDArray[np.float32]:
        """What PQ codes of these rows, times `scale`."""

    def pricer(
        self, queries: NDArray[np.float64], points: NDArray[np.int32], scale: float
    ) -> Pricer:
        """For `(queries, neighbours)` points. `scale` brings what is quantized to about 1."""

    def shortlists(
        self, queries: NDArray[np.float64], chunks: list[NDArray[np.int32]]
    ) -> Iterator[tuple[NDArray[np.float32], NDArray[np.intp]]]:
        """For each chunk of points, `(queries, SHORTLIST)` scores and places in the chunk.

        Each is about the best among the places with one remainder by `SHORTLIST`. A higher score
        is a nearer row, whatever its chunk.
        """


@dataclass(frozen=True)
class Trained:
    centroids: Floats
    codewords: Floats
    """For the shape's `sub_spaces`, which may be none."""
    partition_sizes: NDArray[np.int64]
    """Within the sample."""
    iterations: dict[str, int]
    seconds: dict[str, float]
    rechecked: int = 0
    sample: TrainedSample | None = None
    """Needed for search codes. It lasts as long as the trainer."""


class Trainer(Protocol):
    def loader(self, batch_rows: int) -> AbstractContextManager[Loader]: ...

    def train(self, rows: int, options: TrainingOptions) -> Trained:
        """Train on the first `rows` rows that were stored."""


class DeviceTrainer(Trainer, Protocol):
    def partitions(self, rows: int, size: int, threads: int) -> AbstractContextManager[Partitions]:
        """Up to `size` clusters of the first `rows` rows. Afterwards others may be stored."""


class Sieve(Protocol):
    """One lane's first pass of an exact search."""

    buffer: Floats

    def sift(
        self, count: int, limits: NDArray[np.float64]
    ) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        """The status of each leading row of `buffer`, and which of them are shortlisted.

        A valid row is rejected only if its cost provably exceeds every query's limit, which may
        be infinite. The cost is the squared distance (between unit vectors, for cosine), or
        minus the dot product.
        """


class LoadedQueries(Protocol):
    def sieve(self, batch_rows: int) -> AbstractContextManager[Sieve]: ...


@dataclass(frozen=True)
class Queries:
    metric: Metric
    vectors: NDArray[np.float64]
    """`(queries, dimension)`, finite; of unit length for cosine."""
    landmarks: Floats
    """A few valid rows of the column, in its element type: they show its position and scale."""


@dataclass(frozen=True)
class CacheInfo:
    directory: str
    kernels: int
    bytes: int
    max_bytes: int
    architectures: list[str]


class KernelCache(Protocol):
    def warm(
        self, capability: tuple[int, int], dimensions: list[int], codings: list[str]
    ) -> None: ...

    def info(self) -> CacheInfo: ...

    def clear(self) -> None: ...


class Backend(Protocol):
    name: str
    kernel_cache: KernelCache | None
    preference: int
    """`auto` tries flavours in rising order of this; the faster has the lower number."""
    group_size: int
    """The centroids in a group, when there are so many that they are trained in two levels."""
    caveats: tuple[str, ...]
    """Promises of the contract that this backend cannot keep, for the report."""

    def devices(self) -> list[Device]:
        """At least one device, or `BackendUnavailableError` with the cause and the remedy."""

    def prepare(self, shape: ModelShape, device: Device) -> None:
        """Get ready for a job, or decline it with `BackendUnavailableError`."""

    def training_memory(
        self, shape: ModelShape, rows: int, codebook_rows: int, threads: int
    ) -> Memory:
        """The peak for a sample of `rows`, loaders aside."""

    def encoding_memory(self, shape: ModelShape, batch_rows: int, lanes: int) -> Memory:
        """The peak for a loaded model and its encoders. With no lanes, the most for the model."""

    def trainer(
        self, shape: ModelShape, capacity: int, device: Device
    ) -> AbstractContextManager[DeviceTrainer]: ...

    def load(self, model: Model, device: Device) -> AbstractContextManager[LoadedModel]: ...

    def load_queries(
        self, queries: Queries, device: Device
    ) -> AbstractContextManager[LoadedQueries]: ...
