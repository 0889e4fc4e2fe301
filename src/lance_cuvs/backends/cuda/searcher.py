"""Exact search on a GPU: the graph's top-k kernel shortlists, and float64 ranks.

Each query lists the rows of a batch that have the lowest bounds on their costs, a few more than
`k`. Once those are ranked, a query is *crowded* if its list was full and its last row may still be
within its threshold, as among near copies. Only such queries ask again, with longer lists.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Memory, Queries, SearchShape
from lance_cuvs.backends.cuda.cost_bounds import CostBounds
from lance_cuvs.backends.cuda.graph_sizes import THREADS, TILE
from lance_cuvs.backends.cuda.launching import DeviceArray, Transfer
from lance_cuvs.backends.cuda.points import Launcher, Points, point_bytes
from lance_cuvs.backends.cuda.workspace import Turns, Workspace, open_workspace
from lance_cuvs.numerics.arrays import slices
from lance_cuvs.numerics.copies import COPIES_ROW_BYTES, originals_of, surplus_copies
from lance_cuvs.numerics.pairs import Pairs, Vectors, costs_of
from lance_cuvs.numerics.ranking import Entries, Ranking
from lance_cuvs.runtime.device import Device

_GROWTH, _MOST_ON_HOST = 8, 16
_FEWEST_PLACES, _MOST_PLACES = 1 << 20, 1 << 23
_LANE_ROUNDING, _QUERIES_ROUNDING = 6 << 20, 10 << 20
"""What the driver adds by rounding each large array up to 2 MiB."""


def _first_length(k: int) -> int:
    return k + 4 + k // 8


def _places(shape: SearchShape, batch_rows: int) -> int:
    """Return the places of all a lane's lists. One query may need one for every row."""
    wanted = max(shape.queries * _first_length(shape.k), _FEWEST_PLACES)
    return max(min(wanted, _MOST_PLACES, shape.queries * batch_rows), batch_rows)


def searching_memory(shape: SearchShape, batch_rows: int, lanes: int) -> Memory:
    point, batch = point_bytes(shape.components), batch_rows * (shape.row_bytes + 24)
    lane = batch + batch_rows * point + 8 * _places(shape, batch_rows) + 16 * shape.queries
    host = (
        lanes * (batch + COPIES_ROW_BYTES * batch_rows)
        + (12 * lanes + COPIES_ROW_BYTES) * shape.queries
    )
    query = shape.query_bytes + point + 16 * shape.k + 40
    rounding = _QUERIES_ROUNDING + lanes * _LANE_ROUNDING
    return Memory(host, shape.queries * query + lanes * lane + rounding)


class DeviceQueries:
    """A search's queries on a GPU, each with the heap of its nearest rows so far."""

    def __init__(
        self, workspace: Workspace, launch: Launcher, queries: Queries, device: Device
    ) -> None:
        self.launch, self.shape, self.turns = launch, queries.shape, Turns(workspace)
        self._workspace, self._device, self._vectors = workspace, device, queries.vectors
        self.bounds = bounds = CostBounds(queries)
        self._ranking = ranking = Ranking(self.shape.queries, self.shape.k, queries.highest)

        def held(values: NDArray[Any] | None) -> DeviceArray | None:
            return None if values is None else DeviceArray.of(workspace, values, values.dtype)

        values = queries.vectors.values
        vectors = DeviceArray.of(workspace, values, values.dtype)
        self.points = Points(workspace, launch, len(values), bounds.queries)
        self.points.store(len(values), vectors, held(bounds.query_factors))
        self.limits = {
            "thresholds": held(ranking.thresholds), "scale": bounds.rows.scale,
            "slopes": held(bounds.slopes), "offsets": held(bounds.offsets),
        }  # fmt: skip
        """The arguments from which a kernel finds a query's ceiling."""
        self.heaps: dict[str, Any] = {
            "queries": vectors, "query_itemsize": values.itemsize, "k": self.shape.k,
            "query_factors": held(queries.vectors.factors), "kept_costs": held(ranking.costs),
            "kept_ids": held(ranking.row_ids),
        }  # fmt: skip
        workspace.wait()  # the lanes' streams do not wait for this one

    @contextmanager
    def searcher(self, batch_rows: int) -> Iterator[_Searcher]:
        with open_workspace(self._device) as lane:
            yield _Searcher(self, lane, batch_rows)

    def nearest_on_host(
        self, asking: NDArray[np.int32], rows: Vectors, row_ids: NDArray[np.uint64]
    ) -> NDArray[np.int32] | None:
        """Return the rows that are among the `k` nearest of any of these queries, if they are few.

        One warp would price a whole batch for a query that ties with all, as a zero vector can.
        """
        distinct, every = np.unique(self._originals[asking]), np.arange(len(rows), dtype=np.int32)
        if len(distinct) > _MOST_ON_HOST:
            return None
        nearest = []
        for query in distinct:
            pairs = Pairs(np.full_like(every, query), every)
            costs = costs_of(pairs, self._vectors, rows, by_dot=self.shape.metric.by_dot)
            nearest.append(every[np.lexsort((row_ids, costs))[: self.shape.k]])
        return np.unique(nearest)

    @cached_property
    def _originals(self) -> NDArray[np.intp]:
        return originals_of(self._vectors.values)

    def best(self) -> Entries:
        self._workspace.download(self._ranking.costs, self.heaps["kept_costs"].pointer)
        self._workspace.download(self._ranking.row_ids, self.heaps["kept_ids"].pointer)
        return self._ranking.best()


class _Searcher:
    def __init__(self, queries: DeviceQueries, lane: Workspace, batch_rows: int) -> None:
        self._queries, self._lane, shape = queries, lane, queries.shape
        self._launch, count = partial(queries.launch, lane), shape.queries
        self.buffer = lane.pinned((batch_rows, shape.dimension), shape.dtype)
        self._points = Points(lane, queries.launch, batch_rows, queries.bounds.rows)
        self._rows, self._factors, self._row_ids, self._lists, self._tops = DeviceArray.several(
            lane, (self.buffer.size, shape.dtype), (batch_rows, np.float64),
            *((size, np.int64) for size in (batch_rows, _places(shape, batch_rows), count)),
        )  # fmt: skip
        sizes = count, count + TILE, count // TILE + 1, batch_rows, 2
        self._crowded, *cell = DeviceArray.several(lane, *((size, np.int32) for size in sizes))
        self._cell = dict(zip(["askers", "tile_cells", "members", "starts"], cell, strict=True))
        self._results = Transfer(lane, 4 + batch_rows, parts=2)
        self._num_crowded, self._is_priced = self._results.carve((1, "i4"), (batch_rows, "u1"))

    def offer(self, rows: Vectors, row_ids: NDArray[np.uint64]) -> int:
        lane, shape, count = self._lane, self._queries.shape, len(rows)
        lane.upload(self._row_ids.pointer, row_ids)
        if rows.factors is not None:
            lane.upload(self._factors.pointer, rows.factors)
        lane.queue_upload(self._rows.pointer, rows.values)
        lane.fill(self._is_priced.pointer, self._is_priced.nbytes)
        self._points.store(count, self._rows, None if rows.factors is None else self._factors)

        asking, members = np.arange(shape.queries, dtype=np.int32), np.arange(count, dtype=np.int32)
        length, is_again = min(_first_length(shape.k), count), False
        while True:
            lane.fill(self._num_crowded.pointer, self._num_crowded.nbytes)
            for part in slices(len(asking), self._lists.size // length):
                self._rank(asking[part], members, length, is_again=is_again)
            num_crowded, is_priced = self._results.download(self._num_crowded, self._is_priced)
            lane.sleep_until_done()
            if not num_crowded[0] or length >= len(members):
                return int(np.count_nonzero(is_priced))
            asking = lane.fetch(self._crowded.pointer, (int(num_crowded[0]),), np.int32)
            if not is_again:
                members = np.delete(members, surplus_copies(rows.values, row_ids, shape.k))
            elif (nearest := self._queries.nearest_on_host(asking, rows, row_ids)) is not None:
                members, length = nearest, len(nearest)
            length, is_again = min(length * _GROWTH, len(members)), True

    def _rank(
        self, asking: NDArray[np.int32], members: NDArray[np.int32], length: int, *, is_again: bool
    ) -> None:
        """Queue the listing of `length` members for each of these queries, and their ranking."""
        lane, queries, shape, count = self._lane, self._queries, self._queries.shape, len(asking)
        cell = self._cell_of(asking, members) if is_again or count < shape.queries else {}
        lists = {
            "lists": self._lists, "count": count, "length": length, "in_cells": bool(cell),
            "askers": self._cell["askers"], **queries.limits,
        }  # fmt: skip
        self._launch("fill_lists", -(-count * length // THREADS), **lists)
        queries.points.keep_nearest(lane, self._points, self._lists, length, **cell)
        with queries.turns.taken(lane):  # all lanes rank into the same heaps
            self._launch(
                "rank_lists", -(-32 * count // THREADS), **lists, **queries.heaps, rows=self._rows,
                itemsize=shape.dtype.itemsize, row_factors=self._factors, row_ids=self._row_ids,
                has_factors=shape.metric.normalises, dimension=shape.dimension,
                by_dot=shape.metric.by_dot, is_again=is_again, tops=self._tops,
                is_priced=self._is_priced, num_crowded=self._num_crowded, crowded=self._crowded,
            )  # fmt: skip

    def _cell_of(
        self, asking: NDArray[np.int32], members: NDArray[np.int32]
    ) -> dict[str, DeviceArray]:
        askers = np.pad(asking, (0, -len(asking) % TILE), constant_values=-1)
        tile_cells, starts = np.zeros(len(askers) // TILE), np.array([0, len(members)])
        parts: list[NDArray[Any]] = [askers, tile_cells, members, starts]
        cell = {}
        for (name, room), values in zip(self._cell.items(), parts, strict=True):
            self._lane.upload(room.pointer, values.astype(np.int32))
            cell[name] = room._replace(size=len(values))
        return cell
