"""Hubs: rows that are close neighbours of almost every query, and finding out if a sample has any.

By distance they are the rows near the mean, and by dot product the long ones. Among GPT-2's 50,257
tokens, fifty are half of all L2 neighbours. In a poll, some rows of the sample act as queries, or
voters, and vote for their nearest neighbours. If a few rows get many votes, `ascent` moves their
centroids after k-means. docs/performance.md has what that gains.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import ModelShape
from lance_cuvs.numerics.arrays import Floats, slices
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.scaler import EXAMPLES, Scaler
from lance_cuvs.numerics.screening import as_points, unit_rows

Singles = NDArray[np.float32]

_FEWEST_POLLED, _MOST_POLLED, _MOST_VALUES = 1280, 8192, 1 << 22
_FIRST_VOTERS, _VOTERS, _VOTES = 256, 2560, 4
HELD_OUT = 5
"""The stride of the held-out voters, which only score the ascent's steps and do not steer them."""
_THIN = 16
_HUBNESS = 5.0
"""The threshold for hubs: how many times more often than by chance two voters choose the same row.
Ordinary embeddings have 1 to 3."""
MOST_MOVED, MOST_PROBES = 64, 16
FARTHEST = 1e8
SCORES_PER_BLOCK = 1 << 19


def polled_rows(shape: ModelShape, rows: int) -> int:
    """Return how many of a sample's rows are polled for hubs.

    None are if too few would fit, or if there is one partition or more than could be polled, for
    which the climb would outlast training.
    """
    count = min(rows, _MOST_POLLED, _MOST_VALUES // shape.dimension)
    return count if count >= _FEWEST_POLLED and 1 < shape.num_partitions <= _MOST_POLLED else 0


def poll_bytes(shape: ModelShape, rows: int) -> int:
    columns = min(shape.num_partitions, MOST_MOVED + MOST_PROBES)
    count = polled_rows(shape, rows)
    return count * (12 * shape.dimension + 32 * columns + 4 * _FIRST_VOTERS)


@dataclass(frozen=True)
class Votes:
    rows: Singles
    """The polled rows, as `(value - centre) * scale`. For dot they have unit length, which changes
    no partition or probe."""
    centre: Floats | float
    scale: float
    by_dot: bool
    choices: NDArray[np.intp]
    """The neighbours that each voter chose, `(voters, votes)`. The voters are the first rows."""
    is_thin: bool
    """Whether the poll missed most hubs, so the held-out voters chose among rows of their own."""


class PolledRows:
    """Evenly spaced rows of a sample, kept on the host as the sample is read."""

    def __init__(self, shape: ModelShape, sample_rows: int) -> None:
        count = polled_rows(shape, sample_rows)
        self._places = np.arange(count) * sample_rows // max(count, 1)
        self._rows = np.empty((count, shape.dimension), shape.dtype)

    def keep(self, rows: Floats, offset: int) -> None:
        wanted = slice(*self._places.searchsorted([offset, offset + len(rows)]))
        self._rows[wanted] = rows[self._places[wanted] - offset]

    def among_first(self, count: int) -> Floats:
        return self._rows[: self._places.searchsorted(count)]


def poll(polled: Floats, table_rows: int, metric: Metric, seed: int) -> Votes | None:
    """Poll these valid rows of the column. Return the votes, or None if there are no hubs."""
    if len(polled) < _FEWEST_POLLED:
        return None
    by_dot, order = metric.by_dot, np.random.default_rng([seed, 3]).permutation(len(polled))
    scaler = Scaler.fit(as_points(polled[order[:EXAMPLES]], metric)[None], by_dot)
    centre = 0.0 if by_dot else scaler.centre[0]
    scale = scaler.dot_factor if by_dot else float(scaler.scale[0])
    rows = np.empty(polled.shape, np.float32)
    for block in slices(len(rows), max(SCORES_PER_BLOCK // 4 // rows.shape[1], 1)):
        rows[block] = narrowed(as_points(polled[order[block]], metric), centre, scale)
    if not _has_hubs(rows, by_dot):
        return None
    is_thin = table_rows > _THIN * len(rows)
    choices = _best_others(rows, min(_VOTERS, len(rows)), _VOTES, by_dot, is_thin)
    if by_dot:
        rows, scale = unit_rows(rows).astype(np.float32), 1.0
    return Votes(rows, centre, scale, by_dot, choices, is_thin)


def narrowed(vectors: Floats, centre: Floats | float, scale: float) -> Singles:
    with np.errstate(over="ignore"):
        moved = np.subtract(vectors, centre, dtype=np.float64)
        moved *= scale
        return moved.clip(-FARTHEST, FARTHEST, out=moved).astype(np.float32)


def biases_of(targets: Singles, by_dot: bool) -> Singles:
    return np.asarray(np.vecdot(targets, targets) * (0 if by_dot else -0.5))


def _best_others(
    rows: Singles, voters: int, votes: int, by_dot: bool, apart: bool = False
) -> NDArray[np.intp]:
    choices, biases = np.empty((voters, votes), np.intp), biases_of(rows, by_dot)
    for block in slices(voters, _FIRST_VOTERS):
        scores = rows[block] @ rows.T
        scores += biases
        places = np.arange(len(scores))
        scores[places, places + block.start] = -np.inf
        if apart:
            held_out = (places + block.start) % HELD_OUT == 0
            scores[held_out[:, None] != (np.arange(len(rows)) % 3 == 0)] = -np.inf
        for vote in range(votes):
            choices[block, vote] = scores.argmax(axis=1)
            scores[places, choices[block, vote]] = -np.inf
    return choices


def _has_hubs(rows: Singles, by_dot: bool) -> bool:
    votes = np.bincount(_best_others(rows, _FIRST_VOTERS, 1, by_dot)[:, 0])
    return bool(votes @ (votes - 1) > _HUBNESS * _FIRST_VOTERS**2 / len(rows))
