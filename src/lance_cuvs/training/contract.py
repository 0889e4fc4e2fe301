"""What training is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import Model
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.training.hubs import Votes


@dataclass(frozen=True)
class TrainingOptions:
    codebook_rows: int
    """The most points that the codebook is trained on."""
    max_iters: int
    seed: int
    progress: Progress
    votes: Callable[[], Votes | None]
    """A function that waits for the poll for hubs, which runs on the host beside training."""
    threads: int = 1
    """The most threads that a backend which computes on the host may use."""
    centroids: Floats | None = None
    """Centroids to use instead of training any."""
    notes: list[str] = field(default_factory=list)
    """The report's notes, to which each refinement that changed the model adds a sentence."""
    on_bits: bool = False
    """Whether every component is 0 or 1, as those of the centroids then must be."""


SHORTLIST = 8
Pricer = Callable[[Model | None], Floats]
"""A function that gives the cost of each pair of query and row, up to a common factor: as Lance
would find it by a model's codes, or exactly for None."""


class TrainedSample(Protocol):
    """The sample in its final partitions, from which search codes are learnt."""

    num_points: int

    def labels(self, points: NDArray[np.int32]) -> NDArray[np.uint32]: ...

    def quantized(self, points: NDArray[np.int32], scale: float) -> NDArray[np.float32]:
        """Return the vectors that PQ quantizes for these rows, times `scale`."""

    def pricer(
        self, queries: NDArray[np.float64], points: NDArray[np.int32], scale: float
    ) -> Pricer:
        """Make a pricer of `(queries, neighbours)` points.

        `scale` brings the vectors that are quantized to a length of about 1.
        """

    def shortlists(
        self, queries: NDArray[np.float64], chunks: list[NDArray[np.int32]]
    ) -> Iterator[tuple[NDArray[np.float32], NDArray[np.intp]]]:
        """Yield each chunk's best scores and their places in it, both `(queries, SHORTLIST)`.

        Each is about the best among the places with one remainder by `SHORTLIST`. A higher score
        is a nearer row, whatever its chunk.
        """


@dataclass(frozen=True)
class Trained:
    centroids: Floats
    codewords: Floats
    """The codewords of the shape's `sub_spaces`, which may be none."""
    partition_sizes: NDArray[np.int64]
    """The number of the sample's rows in each partition."""
    iterations: dict[str, int]
    seconds: dict[str, float]
    rechecked: int = 0
    sample: TrainedSample | None = None
    """The sample, which search codes are learnt from. It lasts as long as the trainer."""
