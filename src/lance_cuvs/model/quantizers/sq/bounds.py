"""The bounds of IVF_SQ. Narrower ones give every row finer steps, but clip some rows.

Lance takes a sample's extremes, so one far row can leave all others a level or two. Clipping has
its own danger: a row that it makes shorter than the rest comes near to every query.
"""

from __future__ import annotations

import numpy as np

from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric

TOP = 255

_MOST_OUTLIERS = 4
_FAR = 2.0
"""A row is far if it lies this many times as far from the middle as the usual rows."""
_SHORT_ROWS = 0.05
_HARMLESS = 0.25
"""The squared length that clipping may take from any row, so that unit vectors can be clipped too.
It is in standard deviations of the squared distance between two unrelated rows."""
_CLIPPING_WEIGHT = 16
"""The weight of a clipping error. A clipped component is about four times the typical size, and
counts that much in a distance."""
_DIGITS = 12  # Lance's JSON reader can move a longer number by a rounding error


def summaries(rows: Floats, metric: Metric) -> Floats:
    """Return the minimum, maximum, mean and root mean square of each row's components."""
    dimension = rows.shape[1]
    lengths = np.sqrt(np.einsum("rw,rw->r", rows, rows, dtype=np.float64))
    means = np.einsum("rw->r", rows, dtype=np.float64) / dimension
    found = np.column_stack([rows.min(axis=1), rows.max(axis=1), means, lengths / dimension**0.5])
    return found / lengths[:, None] if metric.normalises else found


def chosen_bounds(observed: Floats, dimension: int, metric: Metric) -> tuple[float, float]:
    """Choose IVF_SQ's low and high bound from the `summaries` of sampled rows."""
    lows, highs, means, sizes = observed.T
    middle = np.median(means)
    reaches = np.maximum(highs - middle, middle - lows)
    usual_reach = np.sort(reaches)[-1 - min(_MOST_OUTLIERS, len(reaches) // 10)]
    kept = (reaches <= _FAR * usual_reach) | (usual_reach == 0)
    for rows in (observed, observed[kept]):
        if exact := _exact_bounds(rows, dimension):
            return exact
    if metric.by_dot:  # the longest rows are the results, so only outliers are clipped
        return _stored(lows[kept].min(), highs[kept].max())

    squares = dimension * np.maximum(sizes * sizes - middle * (2 * means - middle), 0)
    ordinary = squares <= _FAR**2 * np.median(squares)
    room = np.where(ordinary, np.maximum(squares - np.quantile(squares, _SHORT_ROWS), 0), np.inf)
    room += _HARMLESS * 2 * np.median(squares) / dimension**0.5
    kept |= ordinary
    # A row whose error is a typical row's length is lost to searches, so more does not count.
    ruinous = float(np.sqrt(np.median(squares))) or np.inf
    return _stored(*_least_error(lows[kept], highs[kept], room[kept], middle, dimension, ruinous))


def _exact_bounds(observed: Floats, dimension: int) -> tuple[float, float] | None:
    """Return bounds that code byte-sized whole numbers, such as SIFT's, exactly; else None."""
    lows, highs, means, _ = observed.T
    low, width = float(lows.min()), float(highs.max() - lows.min())
    values = np.r_[lows, highs, means * dimension]
    if not 1 <= width <= TOP or np.abs(values - values.round()).max() > 1e-6:
        return None
    levels_apart = 1 << int(TOP / width).bit_length() - 1  # a power of two divides exactly
    return low, low + TOP / levels_apart


def _least_error(
    lows: Floats, highs: Floats, room: Floats, middle: float, dimension: int, ruinous: float
) -> tuple[float, float]:
    """Return the bounds that minimise a row's mean error length, by clipping the farthest rows.

    By the squared error, or without the ceiling `ruinous`, a few far rows would decide. No row may
    lose more than its `room` of squared length around `middle`.
    """
    order = np.argsort(np.maximum(highs - middle, middle - lows))
    lowest, highest = np.minimum.accumulate(lows[order]), np.maximum.accumulate(highs[order])
    counts = np.unique(np.geomspace(1, len(lows) / 2 + 1, 48).astype(int))
    choices: list[tuple[float, float, float]] = []
    for low, high in zip(lowest[-counts], highest[-counts], strict=True):
        clipped = np.flatnonzero((lows < low) | (highs > high))
        below, above = np.maximum(low - lows[clipped], 0), np.maximum(highs[clipped] - high, 0)
        lost = below * (below + 2 * (middle - low)) + above * (above + 2 * (high - middle))
        if choices and (low >= high or (lost > room[clipped]).any()):
            break
        stepping = dimension * ((high - low) / TOP) ** 2 / 12
        errors = np.sqrt(stepping + _CLIPPING_WEIGHT * (below * below + above * above))
        errors = np.minimum(errors, ruinous + stepping**0.5)
        choices.append((errors.sum() + (len(lows) - len(clipped)) * stepping**0.5, low, high))
    _, low, high = min(choices)
    return low, high


def _stored(low: float, high: float) -> tuple[float, float]:
    if low == high:
        high = low + (abs(low) or 1)
    short_low, short_high = (float(f"{each:.{_DIGITS}g}") for each in (low, high))
    is_close = max(abs(short_low - low), abs(short_high - high)) < (high - low) / TOP
    return (short_low, short_high) if is_close else (float(low), float(high))
