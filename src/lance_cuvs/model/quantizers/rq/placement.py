"""Where rows lie beside their centroids, which decides how well Lance can rank RaBitQ codes."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import Model
from lance_cuvs.numerics.arrays import Floats, slices
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.screening import as_points

OBSERVED_ROWS = 128
_SHORT = 0.25
"""The length below which rows are short: beside unit centroids they lose about two bits."""
_LONG = 1e11
"""The length above which rows are too long: Lance's encoder overflows float32 from about 1e13."""
_OFF_CENTRE = 6
"""The ratio of a row's length to its residual's above which we warn. At 5 bits, Lance's default
search then has about 0.04 less recall than its accurate one."""
_STRAY_SHARE = 0.01
_SCORES_AT_ONCE = 1 << 19


def centroids_for_dot(rows: Floats, unit_centroids: Floats) -> Floats:
    """Shorten the centroids to where short rows lie along them, which leaves least residual.

    A code's error follows its residual, which would be mostly centroid. One length for all changes
    no row's partition and no search's probes. But when Lance splits a partition it makes unit
    centroids, which then draw most rows, so only a large gain is worth it.
    """
    if not (length := length_if_short(rows)):
        return unit_centroids
    points = as_points(rows[rows.any(axis=1)], Metric.DOT)
    along = np.median(np.vecdot(points, unit_centroids[nearest(points, unit_centroids)]))
    # Lance divides by the centroid's squared length, which magnifies the rounding of a factor.
    return unit_centroids * max(float(along), length / 8)


def warnings(model: Model, rows: Floats) -> list[str]:
    points = as_points(rows, model.metric)
    if are_too_long(points):
        return [
            f"Some vectors are longer than {_LONG:g}, so Lance's optimize_indices may give new "
            "rows wrong codes; let `lance-cuvs index` add them, or scale the vectors down."
        ]
    if model.metric.by_dot:
        if not (length := length_if_short(rows)):
            return []
        return [
            f"The vectors are short, about {length:.2g}, so this index loses recall if Lance's "
            "optimize_indices splits one of its partitions; rebuild it as the table grows, or "
            "scale the vectors up."
        ]
    own = model.centroids[nearest(points, model.centroids)]
    length, residual = map(_median_length, (points, points - own))
    if len(rows) < OBSERVED_ROWS or not 0 < _OFF_CENTRE * residual < length:
        return []
    return [
        f"The vectors are {length / residual:.0f} times as far from the origin as from their "
        "centroids, where Lance's default search of IVF_RQ loses recall; search with "
        'approx_mode="accurate" or a refine_factor, or use another index_type.'
    ]


def are_too_long(points: Floats) -> bool:
    """Whether more than a stray point is too long for Lance's own encoder."""
    return bool(np.mean(np.vecdot(points, points) > _LONG**2) > _STRAY_SHARE)


def length_if_short(rows: Floats) -> float:
    """The rows' median length if that is too short for dot, or else 0."""
    points = as_points(rows[rows.any(axis=1)], Metric.DOT)
    length = _median_length(points) if len(points) else 0
    return length if length < _SHORT else 0


def _median_length(points: NDArray[np.float64]) -> float:
    return float(np.median(np.sqrt(np.vecdot(points, points))))


def nearest(points: NDArray[np.float64], centroids: Floats) -> NDArray[np.intp]:
    """Return each point's nearest centroid. Among unit centroids, it is also the best by dot."""
    targets = centroids.astype(np.float64, copy=False)
    halves = np.vecdot(targets, targets) / 2
    parts = slices(len(points), max(_SCORES_AT_ONCE // len(targets), 1))
    return np.concatenate([(points[part] @ targets.T - halves).argmax(1) for part in parts])
