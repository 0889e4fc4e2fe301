"""Evening out the partitions of a type with graphs.

Lance's `optimize_indices` builds every graph again on the CPU, even with no new rows, unless the
`target_partition_size` is within 4 times of every partition's size. k-means alone can give outliers
a partition that is far smaller.
"""

from __future__ import annotations

import numpy as np

from lance_cuvs.numerics.metric import Metric
from lance_cuvs.training.kmeans import Partitions, Step

_LEAST, _MOST = 1 / 3, 2.5
"""The bounds on a partition's size over the mean, which is near any target that the user chose.

The rest of Lance's range is left for chance and for growth.
"""
_NUDGE = 0.02
"""How far the halves of a split lie from its centroid, as a share of its rows' usual distance."""
_BIT_NUDGE = 0.25
"""The same for each bit, which flips about one in 40 when the halves are rounded."""
_MOST_MOVES = 64


def even_out(partitions: Partitions, step: Step, metric: Metric, rng: np.random.Generator) -> Step:
    """Move the smallest partitions' centroids, to cut the largest in halves.

    No k-means follows, as that would draw them back to the outliers.
    """
    best = step, partitions.stored().copy()
    for _ in range(_MOST_MOVES):
        if _evenness(step) >= 1:
            return step
        sizes, centroids = step.counts[0], partitions.stored().astype(np.float64)
        order, mean = np.argsort(sizes, kind="stable"), sizes.mean()
        for small, large in zip(order[: len(order) // 2], order[::-1], strict=False):
            if sizes[small] >= _LEAST * mean and sizes[large] <= _MOST * mean:
                break
            centre, way = centroids[large].copy(), rng.standard_normal(centroids.shape[1])
            if metric.by_dot:  # the halves must stay equally long
                way -= centre * (way @ centre) / (centre @ centre or 1)
            distance = np.sqrt(step.errors[0, large] / sizes[large])
            way *= _BIT_NUDGE if metric.on_bits else _NUDGE * distance / (np.linalg.norm(way) or 1)
            centroids[small], centroids[large] = centre + way, centre - way
        partitions.adopt(centroids)
        step = partitions.step()
        if _evenness(step) > _evenness(best[0]):
            best = step, partitions.stored().copy()
    partitions.adopt(best[1])  # copies of one row cannot be cut
    return partitions.step()


def _evenness(step: Step) -> float:
    """Score the partitions' sizes: higher is more even, and from 1 on all are within the bounds."""
    shares = step.counts / step.counts.mean()
    return float(min(shares.min() / _LEAST, _MOST / shares.max()))
