"""The first pass of an exact search on a GPU, by the graph's top-k kernel.

Each query lists the rows of a batch that have the lowest bounds on their costs, a few more than
`k`. Once the host has ranked those, a query is *crowded* if its list was full and its last row may
still be within its threshold, as among near copies. Only such queries ask again, with longer lists.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Memory, Queries, SearchShape
from lance_cuvs.backends.cuda.cost_bounds import NO_ROW, CostBounds
from lance_cuvs.backends.cuda.graph_sizes import STAGING_BYTES, THREADS, TILE
from lance_cuvs.backends.cuda.launching import DeviceArray
from lance_cuvs.backends.cuda.points import Launcher, Points, point_bytes, uploaded
from lance_cuvs.backends.cuda.workspace import Workspace, open_workspace
from lance_cuvs.numerics.arrays import slices
from lance_cuvs.numerics.pairs import Pairs, Vectors, surplus_copies
from lance_cuvs.runtime.device import Device

_GROWTH = 8
_FEWEST_PLACES, _MOST_PLACES = 1 << 18, 1 << 22
_LOWEST_KEY = np.iinfo(np.int64).min


def _first_length(k: int) -> int:
    return k + 4 + k // 8


def _places(shape: SearchShape, batch_rows: int) -> int:
    """Return the places of all a lane's lists. One query may need one for every row."""
    wanted = max(shape.queries * _first_length(shape.k), _FEWEST_PLACES)
    return max(min(wanted, _MOST_PLACES, shape.queries * batch_rows), batch_rows)


def searching_memory(shape: SearchShape, batch_rows: int, lanes: int) -> Memory:
    places, point = _places(shape, batch_rows), point_bytes(shape.components)
    batch = batch_rows * (shape.row_bytes + 16)
    host = lanes * (batch + 32 * places + 64 * shape.queries)
    lane = batch + batch_rows * point + 16 * places + 24 * shape.queries
    return Memory(host, shape.queries * point + 2 * STAGING_BYTES + lanes * lane)


class DeviceQueries:
    def __init__(
        self, workspace: Workspace, launch: Launcher, queries: Queries, device: Device
    ) -> None:
        self.launch, self.shape, self._device = launch, queries.shape, device
        self.bounds = CostBounds(queries)
        vectors, values = self.bounds.vectors, self.bounds.vectors.values
        self.points = Points(workspace, launch, len(vectors), self.bounds.queries)
        rows = min(max(STAGING_BYTES // max(values[0].nbytes, 8), 1), len(vectors))
        staged = DeviceArray.empty(workspace, rows * values.shape[1], values.dtype)
        factors = None if vectors.factors is None else DeviceArray.empty(workspace, rows, "f8")
        for part in slices(len(vectors), rows):
            uploaded(workspace, staged, values[part])
            if factors and vectors.factors is not None:
                uploaded(workspace, factors, vectors.factors[part])
            self.points.store(part.start, len(values[part]), staged, factors)
        workspace.wait()  # the lanes' streams do not wait for this one

    @contextmanager
    def shortlister(self, batch_rows: int) -> Iterator[_Shortlister]:
        with open_workspace(self._device) as lane:
            yield _Shortlister(self, lane, batch_rows)


class _Shortlister:
    def __init__(self, queries: DeviceQueries, lane: Workspace, batch_rows: int) -> None:
        self._queries, self._lane, shape = queries, lane, queries.shape
        self._launch = partial(queries.launch, lane)
        self.buffer = lane.pinned((batch_rows, shape.dimension), shape.dtype)
        self._points = Points(lane, queries.launch, batch_rows, queries.bounds.rows)
        count, places = shape.queries, _places(shape, batch_rows)
        self._uploaded, self._factors = DeviceArray.several(
            lane, (self.buffer.size, shape.dtype), (batch_rows, np.float64)
        )
        self._lists, self._ceilings, self._tops = DeviceArray.several(
            lane, *((size, np.int64) for size in (places, count, count))
        )
        self._pair_lists, self._pair_rows, self._num_pairs = DeviceArray.several(
            lane, *((size, np.int32) for size in (places, places, 1))
        )
        self._askers, self._tile_cells, self._members, self._starts = DeviceArray.several(
            lane, *((size, np.int32) for size in (count + TILE, count // TILE + 1, batch_rows, 2))
        )

    def shortlists(
        self, rows: Vectors, row_ids: NDArray[np.uint64], thresholds: NDArray[np.float64]
    ) -> Iterator[Pairs]:
        lane, shape, bounds = self._lane, self._queries.shape, self._queries.bounds
        factors = None if rows.factors is None else uploaded(lane, self._factors, rows.factors)
        lane.queue_upload(self._uploaded.pointer, rows.values)
        self._points.store(0, len(rows), self._uploaded, factors)
        lane.sleep_until_done()  # other lanes lower the thresholds meanwhile

        asking = np.arange(shape.queries, dtype=np.int32)
        members = np.arange(len(rows), dtype=np.int32)
        tops, length = np.full(len(asking), _LOWEST_KEY), _first_length(shape.k)
        while True:
            length = min(length, len(members))
            for part in slices(len(asking), self._lists.size // length):
                ceilings = bounds.ceilings(thresholds, asking[part])
                yield self._listed(asking[part], members, length, ceilings, tops[part])
            is_crowded = (tops & NO_ROW != NO_ROW) & (length < len(members))
            is_crowded[is_crowded] = tops[is_crowded] < bounds.ceilings(
                thresholds, asking[is_crowded]
            )
            if not is_crowded.any():
                return
            if len(members) == len(rows):
                members = np.delete(members, surplus_copies(rows.values, row_ids, shape.k))
            asking, tops, length = asking[is_crowded], tops[is_crowded], length * _GROWTH

    def _listed(
        self,
        asking: NDArray[np.int32],
        members: NDArray[np.int32],
        length: int,
        ceilings: NDArray[np.int64],
        tops: NDArray[np.int64],
    ) -> Pairs:
        """List `length` members under each ceiling, and return those that are past `tops`.

        `tops` then gets each list's highest key, which is its ceiling unless the list is full.
        """
        lane, count, cell = self._lane, len(asking), {}
        if count < self._queries.shape.queries or len(members) < self._points.count:
            askers = np.pad(asking, (0, -count % TILE), constant_values=-1)
            cell = {
                "askers": uploaded(lane, self._askers, askers),
                "tile_cells": uploaded(lane, self._tile_cells, np.zeros(len(askers) // TILE)),
                "members": uploaded(lane, self._members, members),
                "starts": uploaded(lane, self._starts, np.array([0, len(members)])),
            }
        uploaded(lane, self._ceilings, ceilings)
        uploaded(lane, self._tops, tops)
        lane.fill(self._num_pairs.pointer, self._num_pairs.nbytes)
        lists = {"lists": self._lists, "count": count, "length": length}
        self._launch("fill_lists", -(-count * length // THREADS), **lists, keys=self._ceilings)
        self._queries.points.keep_nearest(lane, self._points, self._lists, length, **cell)
        self._launch(
            "list_pairs", -(-count // THREADS), **lists, tops=self._tops, num_pairs=self._num_pairs,
            pair_lists=self._pair_lists, pair_rows=self._pair_rows,
        )  # fmt: skip
        lane.sleep_until_done()
        lane.download(tops, self._tops.pointer)
        size = (int(lane.fetch(self._num_pairs.pointer, (), np.int32)),)
        places, rows = (
            lane.fetch(each.pointer, size, np.int32) for each in (self._pair_lists, self._pair_rows)
        )
        return Pairs(asking[places] if cell else places, rows)
