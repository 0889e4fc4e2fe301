"""Makes searches probe the partitions that hold hubs.

In many dimensions, a few vectors near the data's mean can be close neighbours of almost every
query: among GPT-2's 50,257 tokens, fifty are half of all L2 neighbours. Their centroid is no nearer
to a query than any other, so their partition is often missed. Moving that centroid towards the
mean ranks it earlier for every query, and changes few assignments.
"""

from __future__ import annotations

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.model import ModelShape

_VOTERS = 256
_VOTES_OF_A_HUB = 12
_FEWEST_CANDIDATES = 1024
"""So that an ordinary vector gets a quarter of a vote at most."""
_MOST_CANDIDATES = 8192
_MOST_VALUES = 1 << 22
_PULLS = (0.5, 0.25)
"""Shares of the way to the mean. The first that keeps the hub in its partition is taken."""


class Movable(Protocol):
    num_points: int

    def centroids(self) -> NDArray[np.float64]: ...

    def rows(self, points: NDArray[np.int32]) -> NDArray[np.float64]:
        """A copy of these points, in the coordinates of the centroids."""

    def adopt(self, centroids: NDArray[np.float64]) -> None:
        """Replace the centroids by these, `(clusters, width)`."""


def polled_rows(shape: ModelShape, rows: int) -> int:
    """How many of a sample's rows are looked at; none where too few would fit."""
    if shape.metric is Metric.DOT:  # its centroids have unit length, so cannot be moved inwards
        return 0
    count = min(rows, _VOTERS + min(_MOST_CANDIDATES, _MOST_VALUES // shape.dimension))
    return count if count >= _VOTERS + _FEWEST_CANDIDATES else 0


def poll_bytes(shape: ModelShape, rows: int) -> int:
    return 8 * polled_rows(shape, rows) * (shape.dimension + _VOTERS)


def favour_hubs(partitions: Movable, shape: ModelShape, rng: np.random.Generator) -> bool:
    """Return whether any centroid was moved."""
    if not (count := polled_rows(shape, partitions.num_points)):
        return False
    rows = partitions.rows(rng.choice(partitions.num_points, count, False).astype(np.int32))
    mean = rows.mean(axis=0)
    rows -= mean
    voters, candidates = rows[:_VOTERS], rows[_VOTERS:]
    choices = _nearest(voters, candidates)
    # A vote counts only from afar: the voter is no duplicate or close fellow of its choice.
    chosen = candidates[choices]
    afar = np.vecdot(voters - chosen, voters - chosen) > np.vecdot(chosen, chosen)
    hubs = candidates[np.bincount(choices[afar], minlength=len(candidates)) >= _VOTES_OF_A_HUB]
    if not len(hubs):
        return False
    centroids = partitions.centroids()[0].copy()
    offsets, moved = centroids - mean, False
    for home, hub in dict(zip(_nearest(hubs, offsets).tolist(), hubs, strict=True)).items():
        start = offsets[home].copy()
        for pull in _PULLS:
            offsets[home] = (1 - pull) * start
            if _nearest(hub[None], offsets)[0] == home:
                centroids[home], moved = mean + offsets[home], True
                break
        else:
            offsets[home] = start
    if moved:
        partitions.adopt(centroids)
    return moved


def _nearest(points: NDArray[np.float64], targets: NDArray[np.float64]) -> NDArray[np.intp]:
    scores = points @ targets.T
    scores -= np.vecdot(targets, targets) / 2
    return scores.argmax(axis=1)
