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
    """Waits for the poll for hubs, which the host holds meanwhile."""
    threads: int = 1
    """The most that a backend which computes on the host may use."""
    centroids: Floats | None = None
    """Centroids to use instead of training any."""
    notes: list[str] = field(default_factory=list)
    """Takes a sentence for the report from each refinement that changed the model."""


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
