"""Which rows a codebook is trained on, and how often each.

K-means lowers the mean squared error, and so spends codewords on a few long residuals. Recall
depends on a row's error beside the distances between its neighbours, for which the length of its
residual stands in. Under dot, the longest rows are most of the answers.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import ModelShape

MOST_REPEATS = 4
"""The most points that a small sample may yield, as a multiple of its rows."""
_CANDIDATES_PER_POINT = 2
_FEWEST_ROWS_PER_CODEWORD = 8
_LIGHTEST, _HEAVIEST = 1 / 16, 4.0
_NOTABLE = 0.1
_ALIKE = 1.35
_NEARLY_ONE = 0.7
"""The weight from which a row is never left out, so that ordinary data keeps all its rows."""


def codebook_points(
    shape: ModelShape,
    sample_rows: int,
    most: int,
    squares_of: Callable[[NDArray[np.int32]], NDArray[np.float64]],
    rng: np.random.Generator,
    notes: list[str],
) -> NDArray[np.int32]:
    """Draw at most `most` rising places in the sample, some of them several times.

    `squares_of` gives the squared length of what is quantized. A large change adds to `notes`.
    """
    candidates = evenly_drawn(sample_rows, _CANDIDATES_PER_POINT * most, rng)
    if len(candidates) >= _FEWEST_ROWS_PER_CODEWORD * shape.sub_spaces.size:
        squares = squares_of(candidates)
        copies = _by_length(squares) if shape.metric.by_dot else _by_density(squares, rng)
        candidates = candidates.repeat(copies)
        if (moved := np.abs(copies / len(candidates) - 1 / len(copies)).sum() / 2) >= _NOTABLE:
            favoured = "long vectors" if shape.metric.by_dot else "rows near their centroids"
            notes.append(
                f"The codebook's training gave {moved:.0%} more of its weight to {favoured}."
            )
    return candidates[evenly_drawn(len(candidates), most, rng)]


def evenly_drawn(total: int, most: int, rng: np.random.Generator) -> NDArray[np.int32]:
    """Draw one place from each of `most` even runs, or every place if `total` is no more."""
    if total <= most:
        return np.arange(total, dtype=np.int32)
    bounds = np.arange(most + 1) * total // most
    return (bounds[:-1] + rng.random(most) * np.diff(bounds)).astype(np.int32)


def _quantile(values: NDArray[np.float64], share: float) -> float:
    return float(np.quantile(values[:: -(-len(values) // 8191)], share))


def _by_length(squares: NDArray[np.float64]) -> NDArray[np.intp]:
    long = max(_quantile(squares, 0.9), 1.01 * _quantile(squares, 0.5))
    return np.where(squares > long, MOST_REPEATS, 1)


def _by_density(squares: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.intp]:
    if not (typical := _quantile(squares, 0.5)) > 0:  # most rows are their centroid
        return np.ones(len(squares), np.intp)
    # Residuals of about the typical length differ by chance, and not by their surroundings.
    alike = squares.clip(typical / _ALIKE, typical * _ALIKE)
    heaviest = 1 if _are_on_a_line(squares) else _HEAVIEST
    weights = alike / squares.clip(alike / heaviest, alike / _LIGHTEST)
    weights *= np.clip(_NEARLY_ONE / _quantile(weights, 0.1), 1, MOST_REPEATS)
    kept = rng.random(len(weights)) * _NEARLY_ONE < weights
    return np.maximum(weights.round(), kept).astype(np.intp)


def _are_on_a_line(squares: NDArray[np.float64]) -> bool:
    """Whether the residuals fill one dimension, as where a column dwarfs the others.

    Many are then very short by chance: the share below a length is in proportion to that length.
    """
    slopes = [_quantile(squares, share) ** 0.5 / share for share in (0.01, 0.1, 0.5, 0.9)]
    return max(slopes) < 2 * min(slopes)
