"""Lengths and validity of rows on the host."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric

MAX_MAGNITUDE = 1e150
"""The greatest valid length of a row. Beyond it, squared distances overflow float64."""
MIN_LENGTH = 1e-145
"""The least length that gives a vector a direction. Below it, squares underflow float64."""


class RowStatus(IntEnum):
    VALID = 0
    NON_FINITE = 1
    ZERO_NORM = 2
    """A row shorter than `MIN_LENGTH`, which is invalid only under cosine."""
    TOO_LARGE = 3
    """A finite row that is longer than `MAX_MAGNITUDE`."""


def screen(rows: Floats, metric: Metric) -> NDArray[np.uint8]:
    """Each row's `RowStatus`."""
    status = np.zeros(len(rows), np.uint8)
    if metric.on_bits:
        return status
    with np.errstate(all="ignore"):
        # One quick pass clears nearly every row; only the rest are looked at closely.
        if rows.dtype == np.float16:
            largest = (rows.view(np.uint16) & 0x7FFF).max(axis=1)
            ordinary = (largest > 0) & (largest < 0x7C00)
        else:
            squares = np.vecdot(rows, rows).astype(np.float64)
            ordinary = (squares >= MIN_LENGTH**2) & (squares <= MAX_MAGNITUDE**2)
        if not ordinary.all():
            status[~ordinary] = _examined(rows[~ordinary].astype(np.float64), metric)
    return status


def _examined(rows: NDArray[np.float64], metric: Metric) -> NDArray[np.int64]:
    squares = np.vecdot(rows, rows)
    return np.select(
        [
            ~np.isfinite(rows).all(axis=1),
            squares > MAX_MAGNITUDE**2,
            (squares < MIN_LENGTH**2) & metric.normalises,
        ],
        [RowStatus.NON_FINITE, RowStatus.TOO_LARGE, RowStatus.ZERO_NORM],
        RowStatus.VALID,
    )


def unit_rows(rows: Floats) -> NDArray[np.float64]:
    """Scale finite rows to length 1, in float64. Zero rows stay zero."""
    unit = rows.astype(np.float64)
    lengths = np.sqrt(np.vecdot(unit, unit))
    unit /= np.where(lengths < MIN_LENGTH, np.inf, lengths)[..., None]
    return unit


def inverse_norms(rows: Floats) -> NDArray[np.float64]:
    """Return the factor that scales each row to length 1, or 0 for a zero row."""
    lengths = np.sqrt(np.einsum("...w,...w->...", rows, rows, dtype=np.float64))
    return np.asarray(1 / np.where(lengths < MIN_LENGTH, np.inf, lengths))


def as_points(rows: Floats, metric: Metric) -> NDArray[np.float64]:
    """Return valid rows as they are compared and coded: float64, of unit length for cosine."""
    return unit_rows(rows) if metric.normalises else widened(rows)


def widened(rows: NDArray[Any]) -> NDArray[np.float64]:
    """Return a float64 copy of rows. Bytes give their bits, whose squared distance is hamming's."""
    return (np.unpackbits(rows, axis=-1) if rows.dtype == np.uint8 else rows).astype(np.float64)
