"""Building a graph from matrix products, where Lance inserts one row after another.

On level 0 a row keeps some of its nearest rows, and each of those links back. That alone would trap
a search in any large cluster. So a share of the rows is put in random order, and each is also
linked with its nearest *earlier* ones: the first rows get long edges, as they do by insertion. The
levels above are the very first rows, with only such edges.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.graph.edges import add_both_ways
from lance_cuvs.graph.levels import MAX_LEVELS, Graph, GraphParams, Level
from lance_cuvs.graph.reach import SPARE_PLACES, connect
from lance_cuvs.graph.steps import CANDIDATES, Among, Cells, Pruning, Steps, early_share
from lance_cuvs.numerics.metric import Metric

_EARLIER_SCAN_SHARE, _EARLIER_STEP = 4, 8
_ITERATIONS, _SAMPLE_RATE = 3, 64
_SMALLEST_CELL = 128
_LARGEST_CELL = 2
"""The most rows in a cell, over the mean. It bounds the work, whatever the data."""


class Probing(NamedTuple):
    cells: int
    probes: int

    @classmethod
    def of(cls, rows: int, scanned: int) -> Probing | None:
        """Plan to compare each row with about `scanned`. None if all pairs cost little more."""
        scanned = max(scanned, 1024)
        if rows <= 2 * scanned:
            return None
        # Small cells find more, but leave tiles partly empty, and finding them has its own cost.
        cell_rows = max(_SMALLEST_CELL, scanned // CANDIDATES, math.isqrt(rows) // 2)
        return cls(rows // cell_rows, min(max(scanned // cell_rows, 4), CANDIDATES))


class Sizes(NamedTuple):
    """How many edges of each kind a row gets. benchmarks/graphs.py and binary.py check them."""

    nearest: Pruning
    crowded: Pruning
    """For a row that too many link to. It leaves places for long edges."""
    earlier: Pruning
    """For long edges. An `alpha` of 1 makes the rows of one cluster link to different clusters."""
    width: int
    upper: Pruning
    """For the levels above 0, where a search pays for each edge at each step. So `alpha` is low,
    but at 1 a row's own cluster would hide most of the edges that leave it."""

    @classmethod
    def of(cls, params: GraphParams, metric: Metric) -> Sizes:
        def scaled(at_20: int, least: int) -> int:
            return max(at_20 * params.built_m // 20, least)

        width = min(2 * params.built_m, CANDIDATES)
        near, denser = 4 * width // 5 - (width < 16), max(params.built_m / 20, 1) ** 0.2
        alpha, fill = 1.08, scaled(10, 2)  # where hubs hide all other rows, few would be left
        if metric.by_dot:  # hidden rows are of no use, and the longest need room for long edges
            alpha, fill, near = 1.03, 0, near - near // 5
        return cls(
            nearest=Pruning(alpha * denser, fill, min(scaled(24, 4), near)),
            crowded=Pruning(denser, near, near),
            earlier=Pruning(1.0, fill, scaled(12, 3)),
            width=width,
            upper=Pruning(1.1 if metric.by_dot or metric.on_bits else 1.02, 0, near),
        )


@dataclass(frozen=True)
class Construction:
    steps: Steps[Any, Any]
    params: GraphParams
    metric: Metric
    rng: np.random.Generator
    on_share: Callable[[float], object]
    """Called often, with the share of the work that is done. It may raise, to stop the work."""

    def graph(self, points: Any, rows: int) -> Graph:
        steps, sizes = self.steps, Sizes.of(self.params, self.metric)
        order = self._sample(rows, -(-rows // early_share(self.metric)))
        scanned = self._scanned_rows(rows)
        earlier = self._earlier_neighbours(
            points, order, sizes.earlier, scanned // _EARLIER_SCAN_SHARE
        )

        lists = self._candidates(points, rows, Among.OTHERS, Probing.of(rows, scanned))
        lists = steps.prune(points, lists, sizes.nearest)
        lists = steps.prune(points, steps.link_back(lists), sizes.crowded)
        bottom = steps.rows_of(lists, sizes.width)
        # The longest first: where a list has no room for all, those lead out of its cluster.
        add_both_ways(bottom, order, earlier[:, ::-1], sizes.width - SPARE_PLACES)
        connect(bottom, int(order[0]))

        levels = [Level(np.arange(rows, dtype=np.int32), bottom)]
        while (rows := rows // self.params.built_m) > 1 and len(levels) < MAX_LEVELS:
            levels.append(self._upper_level(points, order[:rows], sizes.upper, scanned))
        return Graph(int(order[0]), levels)

    def _upper_level(
        self, points: Any, members: NDArray[np.int32], pruning: Pruning, scanned: int
    ) -> Level:
        steps, count = self.steps, len(members)
        own = steps.means(points, Cells.singly(members))
        lists = self._candidates(own, count, Among.EARLIER, Probing.of(count, scanned))
        lists = steps.link_back(steps.prune(own, lists, pruning))
        lists = steps.prune(own, lists, pruning)
        places, ascending = steps.rows_of(lists, pruning.keep), members.argsort()
        steps.free(own)
        return Level(members[ascending], np.append(members, np.int32(-1))[places[ascending]])

    def _earlier_neighbours(
        self, points: Any, order: NDArray[np.int32], pruning: Pruning, scanned: int
    ) -> NDArray[np.int32]:
        """Link each of these rows to some before it. Rows are named by their place in `order`."""
        kept, size = np.empty((len(order), pruning.keep), np.int32), len(order)
        while True:
            early = self.steps.means(points, Cells.singly(order[:size]))
            probing = Probing.of(size, scanned)
            candidates = self._candidates(early, size, Among.EARLIER, probing)
            kept[:size] = self.steps.rows_of(
                self.steps.prune(early, candidates, pruning), pruning.keep
            )
            self.steps.free(early)
            if probing is None:
                return kept
            size //= _EARLIER_STEP  # the cells of so many hold too few of the very first

    def _scanned_rows(self, rows: int) -> int:
        usual = GraphParams().ef_construction
        return self.steps.scanned_rows(rows) * self.params.ef_construction // usual

    def _candidates(self, points: Any, rows: int, among: Among, probing: Probing | None) -> Any:
        """List each point's nearest: among all where they are few, else in its nearest cells."""
        steps = self.steps
        self.on_share(0)
        if probing is None:
            return steps.nearest(points, points, CANDIDATES, among)
        cells = self._cells(points, rows, probing.cells)
        centres, count = steps.means(points, cells), min(probing.probes, len(cells.starts) - 1)
        probes = steps.nearest(points, centres, count, Among.ALL)
        steps.free(centres)
        shares = iter(np.arange(1, count + 1) / (count + 1) * (among == Among.OTHERS))
        return steps.nearest_in_cells(
            points, cells, probes, among, lambda: self.on_share(next(shares))
        )

    def _cells(self, points: Any, rows: int, count: int) -> Cells:
        """Cluster the points into about `count` cells, by a few steps of k-means on a sample."""
        steps, chosen = self.steps, self._sample(rows, min(_SAMPLE_RATE * count, rows))
        sample = steps.means(points, Cells.singly(chosen))
        centres = steps.means(points, Cells.singly(chosen[:count]))
        for _ in range(_ITERATIONS):
            cells = _grouped(steps.nearest_labels(sample, centres), count)
            steps.free(centres)
            centres = steps.means(sample, cells)
        cells = _grouped(steps.nearest_labels(points, centres), count)
        steps.free(sample)
        steps.free(centres)
        return cells

    def _sample(self, rows: int, count: int) -> NDArray[np.int32]:
        return self.rng.choice(rows, count, replace=False).astype(np.int32)


def sorted_by_label(labels: NDArray[np.integer]) -> NDArray[np.int32]:
    """Return the stable order of the labels. NumPy sorts values much faster than it finds one."""
    keys = labels.astype(np.int64) << 32 | np.arange(len(labels))
    keys.sort()
    return keys.astype(np.int32)


def _grouped(labels: NDArray[np.int32], count: int) -> Cells:
    """Group points by label. Groups of far over a `count`-th of them are cut into equal cells."""
    sizes, mean = np.bincount(labels), -(-len(labels) // count)
    pieces = np.where(sizes > _LARGEST_CELL * mean, sizes // mean, sizes > 0)
    groups = np.repeat(np.arange(len(sizes)), pieces)
    places = np.arange(len(groups)) - (pieces.cumsum() - pieces)[groups]
    starts = (sizes.cumsum() - sizes)[groups] + sizes[groups] * places // pieces[groups]
    return Cells(sorted_by_label(labels), np.append(starts, len(labels)).astype(np.int32))
