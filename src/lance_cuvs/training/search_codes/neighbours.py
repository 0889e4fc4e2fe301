"""The neighbours of queries within the training sample."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.training.contract import SHORTLIST, TrainedSample
from lance_cuvs.training.weighting import evenly_drawn

_CHUNKS = 31
GROUPS = _CHUNKS * SHORTLIST
MOST_SEARCHED = 1 << 20


def chunk_rows(sample_rows: int) -> int:
    return -(-min(sample_rows, MOST_SEARCHED) // _CHUNKS)


def neighbours(
    sample: TrainedSample,
    queries: NDArray[np.float64],
    own: NDArray[np.int32] | None,
    rng: np.random.Generator,
) -> NDArray[np.int32]:
    """Find each query's best row in each group of the sample: `(queries, GROUPS)`, nearest first.

    The first few are the true neighbours, but for one that shares a group with another. Place `i`
    stands for `GROUPS / (GROUPS - i)` rows. A query's `own` row comes last.
    """
    searched = evenly_drawn(sample.num_points, MOST_SEARCHED, rng)
    chunks = [searched[first::_CHUNKS] for first in range(_CHUNKS)]
    found = list(sample.shortlists(queries, chunks))
    scores = np.hstack([best for best, _ in found])
    points = np.hstack([chunk[places] for chunk, (_, places) in zip(chunks, found, strict=True)])
    if own is not None:
        scores[points == own[:, None]] = -np.inf
    return np.take_along_axis(points, np.argsort(-scores, axis=1), axis=1)
