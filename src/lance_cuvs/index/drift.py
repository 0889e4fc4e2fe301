"""Drift: how much worse a model fits the rows that came after its training than the older ones.

A row's error is its squared distance from its centroid. The typical errors of new and old rows are
compared both as they are and over the distance to nearby rows, and the worse counts.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.lance_io.source import Picks, Source, spans
from lance_cuvs.lance_io.source.drawing import draw_positions
from lance_cuvs.model.index_types import plain_type
from lance_cuvs.numerics.arrays import Floats, slices
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.nearest import Scores
from lance_cuvs.numerics.screening import RowStatus, as_points, screen, unit_rows, widened
from lance_cuvs.runtime.errors import InvalidModelError
from lance_cuvs.runtime.threads import each_block, each_file, single_threaded_blas
from lance_cuvs.segment.hints import PastDrift

_TABLE_ROWS, _NEW_ROWS = 1024, 512
_FEWEST_ROWS = 16
_BLOCK_ROWS = 256
_FLOOR = 0.05
"""The share of the typical error added to each distance, so duplicates' zeros cannot decide."""
_SPOILT = 0.1
"""The share of a row's length that clipping must take for the row to count as spoilt."""
_OPTIMISM = 4
"""A model fits its training rows better by about this number, divided by the rows per centroid."""


@dataclass(frozen=True)
class Drift:
    value: float
    """How much worse the model fits the new rows than the old: 0.2 is 20% worse."""
    least: float
    """A lower bound on the drift: two standard errors below `value`."""
    clipped_rows: int = 0
    """About how many new rows IVF_SQ's bounds spoil, beyond the old rows' share."""


_UNKNOWN = Drift(0.0, 0.0)


@dataclass(frozen=True)
class Drifts:
    added: Drift
    """The drift of all the rows that came after training."""
    latest: Drift
    hints: dict[str, str]
    """The hints that record the model's age and drift, for a new segment with the same model."""


def measure_drift(index: OpenIndex, latest_rows: int = 0) -> Drifts:
    """Measure the drift of all rows since training, and of the newest `latest_rows`.

    A drift is zero where there are too few rows to tell.

    Rows that lie closer together need a smaller error for the same recall, which is why errors are
    also taken as shares of the distance to the nearest of a sample of the table.
    """
    rows, added = index.source.num_rows, index.age.added_rows
    past = PastDrift.from_hints(index.entry.hints)
    overall = replace(_UNKNOWN, clipped_rows=min(past.clipped_rows, added))
    unknown = Drifts(overall, _UNKNOWN, index.age.as_hints() | past.as_hints())
    if min(added, rows - added) < _FEWEST_ROWS:
        return unknown
    recent = max(added - past.rows, 0)
    counts = sorted({added, recent, latest_rows} - {0})
    rng, none = np.random.default_rng(0), np.empty(0, np.int64)
    table = draw_positions(rng, rows, _TABLE_ROWS, none)
    positions = np.split(table, table.searchsorted([rows - added, rows - (recent or added)]))
    positions += [rows - each + draw_positions(rng, each, _NEW_ROWS, none) for each in counts]
    old, between, rest, *groups = (_read(index, each) for each in positions)
    if len(old) < _FEWEST_ROWS:
        return unknown

    references = np.concatenate([old, between, rest])
    oldest, later, *after = _logs([old, between, *groups], references, index)
    oldest += math.log1p(_OPTIMISM * index.num_partitions / max(index.age.trained_rows, 1))
    newest = {
        count: logs
        for count, logs in zip(counts, after, strict=True)
        if logs.shape[1] >= _FEWEST_ROWS
    }
    if recent in newest:
        since, _ = _compared(np.hstack([oldest, later]), newest[recent])
        past = past.with_rows(recent, since, older_rows=rows - recent)
    overall = latest = _UNKNOWN
    if added in newest:
        excess, error = _compared(oldest, newest[added])
        overall = _drift(np.maximum(excess, past.excess) if past.rows else excess, error)
        # Record the excess less its error, or the hints would keep the unluckiest measurement.
        past = past._replace(excess=np.maximum(excess - error, past.excess))
    for count, sample in zip(counts, groups, strict=True):
        clipped = round(count * _excess_clipped(index, old, sample))
        past = past._replace(clipped_rows=min(max(clipped, past.clipped_rows), added))
    overall = replace(overall, clipped_rows=past.clipped_rows)
    if latest_rows in newest:
        latest = _drift(*_compared(oldest, newest[latest_rows]))
    return Drifts(overall, latest, index.age.as_hints() | past.as_hints())


def _excess_clipped(index: OpenIndex, old: Floats, new: Floats) -> float:
    """Return the share of new rows that IVF_SQ's bounds spoil, less that of the old rows.

    It is 0 where chance could explain the difference.
    """
    if plain_type(index.entry.index_type) != "IVF_SQ" or not len(new):
        return 0.0
    try:
        low, high = index.largest.model.codebook[0]
    except InvalidModelError:
        return 0.0

    def are_spoilt(points: Floats) -> Floats:
        kept = points.clip(low, high)
        lost, left = (np.square(each).sum(axis=1) for each in (points - kept, kept - kept.mean()))
        return np.asarray(lost > _SPOILT**2 * left)

    excess, error = _compared(are_spoilt(old)[None], are_spoilt(new)[None])
    return float(excess[0]) if excess[0] > error[0] else 0.0


def _logs(samples: list[Floats], references: Floats, index: OpenIndex) -> list[Floats]:
    """Return the logarithms of each sample's errors, plain and relative, as `(2, rows)`."""
    errors, gaps = _distances(np.concatenate(samples), references, index)
    floor = _FLOOR * float(np.median(errors) or errors.mean() or 1)
    logs = np.log([errors + floor, (errors + floor) / (gaps + floor)])
    return np.split(logs, np.cumsum([len(each) for each in samples[:-1]]), axis=1)


def _compared(old: Floats, new: Floats) -> tuple[Floats, Floats]:
    """Return, for each comparison, the mean of `new` less that of `old`, and 2 standard errors."""
    variance = old.var(axis=1) / old.shape[1] + new.var(axis=1) / new.shape[1]
    return new.mean(axis=1) - old.mean(axis=1), 2 * np.sqrt(variance)


def _drift(excess: Floats, error: Floats) -> Drift:
    return Drift(*np.expm1(np.clip([excess.max(), (excess - error).max()], 0, 100)).tolist())


def _read(index: OpenIndex, positions: NDArray[np.int64]) -> Floats:
    """Read the valid rows at these positions, which count the table's rows from the oldest."""
    source, rows = index.source, index.source.num_rows
    by_age = {each: source.fragment_rows[each] for each in index.turnover.fragments_by_age}
    picks = spans.group(positions, by_age, max_rows=rows, window=rows)
    empty = np.empty((0, index.metric.components(source.column.dimension)))
    return np.concatenate([empty, *each_file(partial(_take, source, index.metric), picks)])


def _take(source: Source, metric: Metric, picks: Picks) -> Floats:
    """Read the picked rows that are valid, as points. A multivector gives only its first vector."""
    buffer = np.empty((max(picks.rows, 256), source.column.dimension), source.column.dtype)
    parts = []
    for batch in source.read(picks, buffer):
        _, firsts = np.unique(batch.row_ids, return_index=True)
        valid = screen(buffer[firsts], metric) == RowStatus.VALID
        parts.append(as_points(buffer[firsts[valid]], metric))
    return np.concatenate(parts)


def _distances(measured: Floats, references: Floats, index: OpenIndex) -> Floats:
    """Return each point's squared distances to its centroid and to the nearest reference.

    The result is `(2, points)`. A reference that is a copy of the point is passed over.
    """
    centroids, by_dot = widened(index.largest.centroids), index.metric.by_dot
    to_centroids, to_references = Scores(centroids, by_dot), Scores(references)
    keys, reference_keys = (
        np.array([hash(point.tobytes()) for point in each]) for each in (measured, references)
    )

    def measure(block: slice) -> Floats:
        points = measured[block]
        own = centroids[to_centroids.best(points)]
        if by_dot:  # a centroid is only a direction
            own = unit_rows(own)
            own *= np.maximum(np.vecdot(points, own), 0)[:, None]
        scores = to_references.of(to_references.narrowed(points))
        scores[keys[block, None] == reference_keys] = -np.inf
        others = references[scores.argmax(axis=1)]
        return np.asarray(np.square([points - own, points - others]).sum(axis=2))

    blocks = slices(len(measured), _BLOCK_ROWS)
    with single_threaded_blas(), each_block(measure, blocks) as parts:
        return np.hstack(list(parts))
