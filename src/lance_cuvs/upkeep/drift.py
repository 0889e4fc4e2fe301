"""How much worse a model fits the rows that came after its training than those before."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric
from lance_cuvs.backends.contract import RowStatus
from lance_cuvs.backends.cpu.nearest import Nearest
from lance_cuvs.backends.screening import as_points, screen, unit_rows
from lance_cuvs.model import Floats
from lance_cuvs.run.sampling import draw_positions
from lance_cuvs.source import Picks, Source
from lance_cuvs.threads import each_file
from lance_cuvs.upkeep.index import OpenIndex

_TABLE_ROWS, _NEW_ROWS = 1024, 512
_FEWEST_ROWS = 16
_FLOOR = 0.05
"""Of the typical error. It keeps duplicates, whose distances are zero, from deciding."""
_OPTIMISM = 4
"""A model fits the rows that it was trained on better, by about this over the rows a centroid."""


@dataclass(frozen=True)
class Drift:
    value: float
    """0.2 is 20% worse."""
    least: float
    """Two standard errors lower."""


@dataclass(frozen=True)
class _Sample:
    points: NDArray[np.float64]
    row_ids: NDArray[np.uint64]


def measure_drift(index: OpenIndex) -> Drift:
    """From a sample of fixed size. Zero where either kind of row is too scarce to tell.

    A row's error is its squared distance from its centroid. Rows that lie closer together need a
    smaller one for the same recall, so errors are also compared as shares of the distance to the
    nearest of a sample of the table, and the worse of the two comparisons counts.
    """
    rows, added = index.source.num_rows, index.age.added_rows
    if min(added, rows - added) < _FEWEST_ROWS:
        return Drift(0.0, 0.0)
    rng, none = np.random.default_rng(0), np.empty(0, np.int64)
    table = draw_positions(rng, rows, _TABLE_ROWS, none)
    new = rows - added + draw_positions(rng, added, _NEW_ROWS, none)
    old, landmarks, newest = _read(index, [*np.split(table, [table.searchsorted(new[0])]), new])
    if min(len(old.points), len(newest.points)) < _FEWEST_ROWS:
        return Drift(0.0, 0.0)

    measured, landmarks = _joined([old, newest]), _joined([old, landmarks])
    errors = _errors(measured.points, index.largest.centroids, index.metric)
    floor = _FLOOR * float(np.median(errors) or errors.mean() or 1)
    plain = np.log(errors + floor)
    relative = plain - np.log(_gaps(measured, landmarks) + floor)
    excess, error = max(_difference(each, len(old.points)) for each in (plain, relative))
    excess -= math.log1p(_OPTIMISM * index.num_partitions / max(index.age.trained_rows, 1))
    return Drift(*(math.expm1(min(max(each, 0), 100)) for each in (excess, excess - 2 * error)))


def _read(index: OpenIndex, groups: list[NDArray[np.int64]]) -> list[_Sample]:
    """The valid rows at each group's positions, which count the table's rows from the oldest."""
    source, (first, later) = index.source, index.fragments_by_age
    fragment_ids = [*first, *later]
    starts = np.cumsum([0, *(source.fragment_rows[each] for each in fragment_ids)])
    work = []
    for group, positions in enumerate(groups):
        places = starts.searchsorted(positions, "right") - 1
        for at in np.unique(places):
            work.append((group, Picks(fragment_ids[at], positions[places == at] - starts[at])))
    taken = each_file(lambda each: _take(source, index.metric, each[1]), work)
    empty = _Sample(np.empty((0, source.column.dimension)), np.empty(0, np.uint64))
    return [
        _joined([empty, *(part for (at, _), part in zip(work, taken, strict=True) if at == group)])
        for group in range(len(groups))
    ]


def _take(source: Source, metric: Metric, picks: Picks) -> _Sample:
    """Of a multivector, one vector."""
    buffer = np.empty((max(picks.rows, 256), source.column.dimension), source.column.dtype)
    parts = []
    for batch in source.take(picks, buffer):
        row_ids, firsts = np.unique(batch.row_ids, return_index=True)
        valid = screen(buffer[firsts], metric) == RowStatus.VALID
        parts.append(_Sample(as_points(buffer[firsts[valid]], metric), row_ids[valid]))
    return _joined(parts)


def _joined(parts: list[_Sample]) -> _Sample:
    points, row_ids = [each.points for each in parts], [each.row_ids for each in parts]
    return _Sample(np.concatenate(points), np.concatenate(row_ids))


def _errors(points: NDArray[np.float64], centroids: Floats, metric: Metric) -> Floats:
    by_dot = metric is Metric.DOT
    nearest = centroids[Nearest(centroids[None], by_dot).find(points[None])[0][0]]
    if by_dot:  # a centroid is only a direction
        directions = unit_rows(nearest)
        nearest = directions * np.maximum(np.vecdot(points, directions), 0)[:, None]
    return np.asarray(np.square(points - nearest).sum(axis=1))


def _gaps(measured: _Sample, landmarks: _Sample) -> Floats:
    """The squared distance from each point to the nearest landmark that is another row."""
    centre = landmarks.points.mean(axis=0)
    points, others = measured.points - centre, landmarks.points - centre
    costs = points @ (-2 * others.T)
    costs += np.vecdot(others, others)
    costs[measured.row_ids[:, None] == landmarks.row_ids] = np.inf
    return np.asarray(np.square(points - others[costs.argmin(axis=1)]).sum(axis=1))


def _difference(values: Floats, count: int) -> tuple[float, float]:
    """How far the mean of the rest exceeds that of the first `count`, and its standard error."""
    first, rest = np.split(values, [count])
    error = math.sqrt(first.var() / len(first) + rest.var() / len(rest))
    return float(rest.mean() - first.mean()), error
