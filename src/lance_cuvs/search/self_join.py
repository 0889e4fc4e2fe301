"""Every row's exact neighbours: the table is searched once for each block of its own rows."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Generator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Memory, SearchShape
from lance_cuvs.backends.memory import Limits
from lance_cuvs.backends.selector import Choice, choose
from lance_cuvs.build.encode.plan import halvings
from lance_cuvs.build.resources import Resources
from lance_cuvs.build.tally import Tally
from lance_cuvs.build.train.residence import Needs, keep_resident
from lance_cuvs.lance_io.source import Task
from lance_cuvs.numerics.arrays import mapped
from lance_cuvs.runtime.device import CPU, Device
from lance_cuvs.runtime.lanes import Lanes
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.report import DeviceReport, Report
from lance_cuvs.search.candidates import Candidates, Rows
from lance_cuvs.search.exact import ExactSearch
from lance_cuvs.search.plan import SearchPlan, cpu_seconds, plan_search, ranking_bytes

_GPU_BLOCK_ROWS, _CPU_BLOCK_ROWS = 1 << 17, 1 << 13
_SEARCHES_PER_GPU = 2
"""While one search of a GPU starts or ends, the other keeps it busy."""
_SMALL_BLOCK_ROWS = 1 << 14
"""Where two searches would have smaller blocks, one gets all the memory, and makes fewer passes."""
_READERS, _FEWEST_TASK_ROWS = 8, 256
_HOST_BYTES_PER_GPU = 3 << 30
"""What each further GPU adds to the default `host_memory_limit`."""
_PRODUCTS_PER_GPU = 1e14
"""The work that repays starting another GPU."""


class Edges(NamedTuple):
    row_ids: NDArray[np.uint64]
    neighbours: NDArray[np.uint64]
    costs: NDArray[np.float64]


@dataclass(frozen=True)
class _Plan:
    block_rows: int
    devices: list[Device]
    """The device of each search that runs at once."""
    search: SearchPlan


class SelfJoin:
    def __init__(
        self, candidates: Candidates, k: int, max_distance: float, resources: Resources
    ) -> None:
        """Choose the backend, and refuse a search that does not fit in memory."""
        self._candidates, self._max_distance = candidates, max_distance
        self._limits = resources.limits
        self._rows = candidates.most_rows
        self._k = min(k, self._rows)
        shape = candidates.shape(self._rows, self._k + 1)
        choice = choose(resources.request, shape, cpu_seconds(shape, self._rows))
        worthwhile = int(self._rows**2 * shape.components / _PRODUCTS_PER_GPU) + 1
        self._choice: Choice = replace(choice, devices=choice.devices[:worthwhile])
        self._plan(self._limits)

    def report(self) -> Report:
        """Say where the search runs."""
        devices = [DeviceReport(each.id, each.name) for each in self._choice.devices]
        return replace(self._choice.report(devices), notes=[])

    def edges(self, progress: Progress) -> Generator[Edges]:
        """Yield the rows' neighbours in the table's order, a block of rows at a time."""
        candidates, is_stopping = self._candidates, threading.Event()
        source, backend = candidates.source, self._choice.backend

        def check(_: int) -> None:
            if is_stopping.is_set():
                raise CancelledError

        def search(block: Rows, device: Device) -> tuple[int, Edges]:
            row_ids, vectors = block
            exact = ExactSearch(candidates, vectors, self._k + 1, self._max_distance)
            best, _ = exact.run(backend, device, plan.search, check)
            best = best.at(best.row_ids != row_ids[best.queries])
            best = best.at(best.places() < self._k)
            return len(row_ids), Edges(row_ids[best.queries], best.row_ids, best.costs)

        with ExitStack() as stack:
            atexit.register(stack.close)  # a reader that is left unfinished has searches running
            stack.callback(atexit.unregister, stack.close)
            if source.is_remote:
                keep_resident(stack, source, CPU, self._limits, Needs(Memory(), 1), progress)
            plan = self._plan(self._limits.beside(source.shelf))
            turns, done = cycle(plan.devices), 0
            blocks = stack.enter_context(closing(self._blocks(plan)))
            lanes = stack.enter_context(Lanes(len(plan.devices), lambda: nullcontext(next(turns))))
            stack.callback(is_stopping.set)
            progress("search", done, self._rows)
            for rows, edges in lanes.map(search, blocks, lead=len(plan.devices)):
                done += rows
                progress("search", done, self._rows)
                yield edges
            if done < self._rows:  # some were invalid
                progress("search", self._rows, self._rows)

    def _plan(self, limits: Limits) -> _Plan:
        if self._choice.devices[0].index is None:
            return self._plan_searches(limits, 1, _CPU_BLOCK_ROWS)
        return self._plan_searches(limits, _SEARCHES_PER_GPU, _GPU_BLOCK_ROWS)

    def _plan_searches(self, limits: Limits, each: int, most: int) -> _Plan:
        """Plan `each` searches a device, with the largest blocks that leave room for the lanes."""
        backend, devices = self._choice.backend, self._choice.devices
        searches = each * len(devices)
        more = Memory(_HOST_BYTES_PER_GPU * (len(devices) - 1) // searches)
        budgets = [limits.budget(device, model=more, sharing=searches) for device in devices]
        on_device = min(budget.allowed.device for budget in budgets) // each
        budget = replace(budgets[0], allowed=replace(budgets[0].allowed, device=on_device))

        def waiting(shape: SearchShape) -> int:
            """A search's share of the block that waits, the one being read, and the caller's."""
            return 2 * ranking_bytes(shape) // searches

        def need(shape: SearchShape) -> Memory:
            least = backend.searching_memory(shape, _FEWEST_TASK_ROWS, 1)
            held = ranking_bytes(shape) + waiting(shape)
            return Memory(least.host + 2 * held, 3 * least.device // 2)

        rounds = -(-self._rows // (searches * most))
        even = self._candidates.shape(-(-self._rows // (searches * rounds)), self._k + 1)
        small = replace(even, queries=min(even.queries, _SMALL_BLOCK_ROWS))
        if each > 1 and not budget.covers(need(small)):
            return self._plan_searches(limits, 1, most)
        shape = budget.fit(even, need, "queries", halvings(even.queries, _FEWEST_TASK_ROWS))
        left = budget.with_host(budget.allowed.host - waiting(shape))
        search = plan_search(backend, shape, devices[0], left, self._candidates.source, "lower k")
        return _Plan(shape.queries, devices * each, search)

    def _blocks(self, plan: _Plan) -> Generator[Rows]:
        """Yield the rows that have neighbours, in order. Only the last block is short."""
        candidates, size = self._candidates, plan.block_rows
        column = candidates.source.column
        task_rows = min(max(size // (2 * _READERS), _FEWEST_TASK_ROWS), plan.search.batch_rows)

        def empty(rows: int) -> NDArray[Any]:
            return mapped((rows, column.dimension), column.dtype)

        def read(task: Task, buffer: NDArray[Any]) -> list[Rows]:
            return [(ids, rows.copy()) for ids, rows in candidates.read(task, buffer, Tally())]

        row_ids, vectors, used = np.empty(size, np.uint64), empty(size), 0
        with Lanes(_READERS, lambda: nullcontext(empty(task_rows))) as readers:
            batches = readers.map(read, candidates.source.all_tasks(task_rows), _READERS)
            for ids, rows in chain.from_iterable(batches):
                start = 0
                while count := min(len(ids) - start, size - used):
                    row_ids[used : used + count] = ids[start : start + count]
                    vectors[used : used + count] = rows[start : start + count]
                    start, used = start + count, used + count
                    if used == size:
                        yield row_ids, vectors
                        row_ids, vectors, used = np.empty(size, np.uint64), empty(size), 0
        if used:
            yield row_ids[:used], vectors[:used]
