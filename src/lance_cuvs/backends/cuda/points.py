"""Vectors as float16 points, for the graph's top-k kernel to search outside a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lance_cuvs.backends.cuda.cost_bounds import Narrowing
from lance_cuvs.backends.cuda.graph_sizes import PANEL_WIDTH, THREADS, TILE, panels_of
from lance_cuvs.backends.cuda.launching import DeviceArray
from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.graph.steps import Among

Launcher = Callable[..., None]
"""A function that queues a kernel, as `launch(workspace, name, blocks, **arguments)`."""

_EVERY_ROW = dict.fromkeys(["askers", "tile_cells", "members", "starts"])


def point_bytes(components: int) -> int:
    return 2 * PANEL_WIDTH * panels_of(components) + 4


class Points:
    """Room for `capacity` points, which one workspace writes and any may search with."""

    def __init__(
        self, workspace: Workspace, launch: Launcher, capacity: int, narrowing: Narrowing
    ) -> None:
        self._workspace, self._launch, self._narrowing = workspace, launch, narrowing
        self.count, self._panels = 0, panels_of(len(narrowing.centre))
        self._values = DeviceArray.empty(workspace, capacity * self._panels * PANEL_WIDTH, "f2")
        self._biases = DeviceArray.empty(workspace, capacity, np.float32)
        self._centre = DeviceArray.of(workspace, narrowing.centre, np.float64)

    def store(self, count: int, vectors: DeviceArray, factors: DeviceArray | None = None) -> None:
        """Queue the narrowing of `count` packed vectors, in place of the points so far."""
        narrowing, self.count = self._narrowing, count
        self._launch(
            self._workspace, "store_vectors", -(-32 * count // THREADS), vectors=vectors,
            itemsize=vectors.dtype.itemsize, factors=factors, has_factors=factors is not None,
            count=count, dimension=self._centre.size, centre=self._centre, scale=narrowing.scale,
            square=narrowing.square, linear=narrowing.linear, constant=narrowing.constant,
            points=self._values, panels=self._panels, biases=self._biases,
        )  # fmt: skip

    def keep_nearest(
        self, lane: Workspace, targets: Points, lists: DeviceArray, length: int, **cell: Any
    ) -> None:
        """Queue a search that offers the targets to each point's list. Ties go to the first.

        With a `cell`, only its `askers` have lists, in their order, and only its `members` count.
        """
        blocks = cell["tile_cells"].size if cell else -(-self.count // TILE)
        self._launch(
            lane, "keep_nearest", blocks, points=self._values, biases=self._biases,
            count=self.count, targets=targets._values, target_biases=targets._biases,
            num_targets=targets.count, panels=self._panels, among=Among.ALL, in_cells=bool(cell),
            **cell or _EVERY_ROW, by_place=True, lists=lists, length=length,
        )  # fmt: skip
