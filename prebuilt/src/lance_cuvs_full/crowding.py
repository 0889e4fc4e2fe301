"""Centroids that lie too close together for cuVS, as in tight clusters that are far apart.

cuVS expands squared distances, at worst in TF32. It would share the rows among such centroids at
random, and leave some empty. A slower search in float64 takes its place.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.cuda.launching import DeviceArray, row_arguments
from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.model import ModelShape
from lance_cuvs.runtime.device import DeviceRows
from lance_cuvs_full import kernels

_PROBES = 32
_CLOSEST = 2.0**-12
"""The squared gap that makes centroids close, over their squared distance from the centre."""


def is_crowded(scaled: NDArray[np.float64]) -> bool:
    """Return whether a quarter of some sampled centroids have another within `_CLOSEST`."""
    step, squares = -(-len(scaled) // _PROBES), np.vecdot(scaled, scaled)
    gaps = squares[::step, None] + squares - 2 * scaled[::step] @ scaled.T
    is_close = gaps < _CLOSEST * squares[::step, None]
    return bool((is_close.sum(axis=1) > 1).mean() >= 0.25)  # each is close to itself


class ExactAssigner:
    def __init__(self, workspace: Workspace, shape: ModelShape) -> None:
        self._workspace, self._metric = workspace, shape.metric
        self._columns = DeviceArray.empty(
            workspace, shape.num_partitions * shape.dimension, np.float64
        )
        self._size = 0

    def use(self, centroids: NDArray[np.float64]) -> None:
        """Upload the centroids, unscaled, as the model stores them."""
        self._workspace.upload(self._columns.pointer, centroids.T)
        self._size = len(centroids)

    def assign(self, rows: DeviceRows, labels: Any) -> dict[str, Any]:
        """Fill `labels`, and return the arguments by which a kernel finds a row's centroid."""
        found = {"labels": labels.view(np.int32), "columns": self._columns, "size": self._size}
        kernels.run(
            "nearest_exactly", **row_arguments(rows), **found,
            normalize=self._metric.normalises, by_dot=self._metric.by_dot,
        )  # fmt: skip
        return found
