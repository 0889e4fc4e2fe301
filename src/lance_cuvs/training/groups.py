"""Many partitions in two levels: the sample is cut into groups, and each is clustered alone.

A row then meets only its own group's centroids, and only one group need be on a device at a time.
A few flat iterations mend the seams between the groups.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.nearest import Scores
from lance_cuvs.runtime.lanes import Lanes
from lance_cuvs.training.kmeans import (
    Partitions,
    Step,
    claims_to_grow,
    even_out,
    iterate,
    run_kmeans,
    share_centroids,
)
from lance_cuvs.training.weighting import evenly_drawn

_GROUP_ITERATIONS, _MOST_FLAT_ITERATIONS = 10, 10
_TOLERANCE = 3e-3
"""The tolerance of the flat iterations. Real embeddings take about five, clean clusters two."""
_FEWEST_GROUPS, _MOST_GROUPS, _FEWEST_CENTROIDS = 8, 64, 16
"""Limits on grouping. More groups, unless memory needs them, cost more in seams than they save."""
_HEADROOM = 2.5
"""A group's most rows, as a multiple of the mean. A larger group is thinned, and only the flat
iterations see all of its rows."""
_ROWS_PER_CELL, _FEWEST_CELLS, _CELL_ITERATIONS = 256, 64, 8
_CENTROIDS_PER_CELL = 16
_FEWEST_SEEDS = 128
_FIRST_SEEDS = 256

Opener = Callable[[NDArray[np.int32], int], AbstractContextManager[Partitions]]
"""A function that opens clusters of some points of the sample, with room for so many centroids."""


@dataclass(frozen=True)
class Grouping:
    count: int
    most_rows: int
    """The most rows in a group."""

    @classmethod
    def of(
        cls, num_partitions: int, rows: int, group_size: int, room: int | None = None
    ) -> Grouping | None:
        """Choose the groups, or return None where one level is as good. A backend is quickest with
        `group_size` centroids in a group, and has `room` for that many rows."""
        count = min(num_partitions // group_size, _MOST_GROUPS)
        if count < _FEWEST_GROUPS:
            count = 0
        if room is not None:
            needed = min(int(_HEADROOM * rows / room) + 1, num_partitions // _FEWEST_CENTROIDS)
            count = max(count, needed, 1)
        return cls(count, min(int(_HEADROOM * rows / count), rows, room or rows)) if count else None

    def cells(self, num_partitions: int) -> int:
        return min(max(num_partitions // _CENTROIDS_PER_CELL, 4 * self.count), num_partitions)


@dataclass(frozen=True)
class Groups:
    grouping: Grouping
    lanes: int
    open_lane: Callable[[], AbstractContextManager[Opener]]


def most_centroids(num_partitions: int, group_size: int) -> int:
    """Return the most centroids that a lane is likely to hold: the cells, or a large group's."""
    return min(max(num_partitions // _CENTROIDS_PER_CELL, 4 * group_size), num_partitions)


def start_from(
    partitions: Partitions, centroids: NDArray[np.float64], most: int, rng: np.random.Generator
) -> None:
    """Set the centroids of `partitions`, which has room for `most`. It is seeded first, to show it
    where the points lie."""
    partitions.seed(evenly_drawn(partitions.num_points, min(most, _FIRST_SEEDS), rng)[None])
    partitions.adopt(centroids)


def run_two_levels(
    partitions: Partitions,
    groups: Groups,
    size: int,
    max_iters: int,
    rng: np.random.Generator,
    on_iteration: Callable[[int], object],
) -> tuple[Step, int]:
    """Fit the centroids by groups, then flat. Return their assignment and the iterations run."""
    inside = min(_GROUP_ITERATIONS, -(-max_iters // 4))
    shares = _divide(partitions, groups, size, max_iters, rng)
    fitted = _fit_each(
        groups, shares, inside, lambda done: on_iteration(inside * done // len(shares))
    )
    shares.clear()
    # Where the groups had too few distinct rows, copies stand in. They are empty, and so move.
    partitions.adopt(np.resize(np.concatenate(fitted), (size, fitted[0].shape[1])))
    del fitted
    step, flat = iterate(
        partitions, partitions.step(), balanced=True, rng=rng,
        max_iters=min(_MOST_FLAT_ITERATIONS, max_iters - inside), tolerance=_TOLERANCE,
        on_iteration=lambda done: on_iteration(inside + done),
    )  # fmt: skip
    if max_iters - inside < _MOST_FLAT_ITERATIONS:  # too few to split what the seams swelled
        step = even_out(partitions, step, _MOST_FLAT_ITERATIONS, rng)
    return step, inside + flat


class _Share(NamedTuple):
    points: NDArray[np.int32]
    size: int
    rng: np.random.Generator
    """The group's own generator, so that the order in which the lanes run changes nothing."""


def _divide(
    partitions: Partitions, groups: Groups, size: int, max_iters: int, rng: np.random.Generator
) -> list[_Share]:
    """Divide the sample and the centroids among groups made of small cells, which follow the data.
    One k-means cell a group would cut through clusters, and cost real embeddings 0.02 of recall."""
    count, most_rows = groups.grouping.count, groups.grouping.most_rows
    coarse = []
    for wanted in (count, groups.grouping.cells(size)):
        rows = min(_ROWS_PER_CELL * max(wanted, _FEWEST_CELLS), most_rows)
        points = evenly_drawn(partitions.num_points, rows, rng)
        coarse.append(_Share(points, min(wanted, rows), *rng.spawn(1)))
    centres, cells = _fit_each(groups, coarse, min(_CELL_ITERATIONS, max_iters), lambda done: None)
    start_from(partitions, cells, size, rng)
    step = partitions.step()
    home_of = Scores(centres).best(cells).astype(np.min_scalar_type(count))  # to be radix-sorted

    counts = np.bincount(home_of, step.counts[0], count).astype(np.int64)
    claims = np.bincount(home_of, claims_to_grow(step), count)
    sizes = share_centroids(claims, np.minimum(counts, most_rows), size).tolist()
    order = np.argsort(home_of[partitions.assignment()], kind="stable").astype(np.int32)
    members = np.split(order, counts.cumsum()[:-1])
    shares = [
        _Share(points[evenly_drawn(len(points), most_rows, rng)], share, own)
        for points, share, own in zip(members, sizes, rng.spawn(count), strict=True)
        if share
    ]
    return sorted(shares, key=lambda share: -share.size)  # so that the lanes finish together


def _fit_each(
    groups: Groups, shares: list[_Share], max_iters: int, on_done: Callable[[int], object]
) -> list[NDArray[np.float64]]:
    ended, fitted = threading.Event(), []

    def check(done: int) -> None:
        if ended.is_set():  # or Ctrl-C would wait for whole groups
            raise CancelledError

    def fit(share: _Share, open_group: Opener) -> NDArray[np.float64]:
        with open_group(share.points, share.size) as group:
            run_kmeans(
                group, share.size, balanced=True, fewest_seeds=_FEWEST_SEEDS, max_iters=max_iters,
                rng=share.rng, on_iteration=check,
            )  # fmt: skip
            return group.stored()

    with Lanes(groups.lanes, groups.open_lane) as lanes:
        try:
            for centroids in lanes.map(fit, shares):
                fitted.append(centroids)
                on_done(len(fitted))
        finally:
            ended.set()
    return fitted
