"""Exact search of a source: lanes read its rows, and offer them to a backend's queries."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Backend, LoadedQueries, Queries, Searcher, SearchShape
from lance_cuvs.backends.cpu.multivectors import MultivectorQueries
from lance_cuvs.backends.request import Request
from lance_cuvs.backends.selector import Choice, choose
from lance_cuvs.build.resources import Resources
from lance_cuvs.build.tally import Tally
from lance_cuvs.lance_io.source import Job, Source
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.multivectors import Multivectors, multivector_costs
from lance_cuvs.numerics.pairs import Pairs, Vectors, costs_of
from lance_cuvs.numerics.ranking import Entries
from lance_cuvs.runtime.device import Device
from lance_cuvs.runtime.lanes import Lanes
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.report import DeviceReport, Report
from lance_cuvs.runtime.threads import single_threaded_blas
from lance_cuvs.search.candidates import Candidates, Rows, whole_rows
from lance_cuvs.search.plan import SearchPlan, cpu_seconds, plan_search

_ON_THE_CPU = "Multivectors are compared on the CPU."


@dataclass(frozen=True)
class ExactSearch:
    candidates: Candidates
    queries: NDArray[Any] | Multivectors
    """The valid queries, as `(queries, dimension)`, or for a column of multivectors as such."""
    k: int
    max_distance: float = np.inf

    @property
    def source(self) -> Source:
        return self.candidates.source

    @property
    def metric(self) -> Metric:
        return self.candidates.metric

    @property
    def matrix(self) -> NDArray[Any]:
        """The queries, for a caller that has refused multivectors."""
        assert not isinstance(self.queries, Multivectors)
        return self.queries

    @property
    def shape(self) -> SearchShape:
        queries = self.queries
        values = queries.vectors.values if isinstance(queries, Multivectors) else queries
        return self.candidates.shape(len(values), self.k, values.dtype)

    def run(
        self, backend: Backend, device: Device, plan: SearchPlan, on_rows: Callable[[int], object]
    ) -> tuple[Entries, Tally]:
        """Return each query's nearest rows. `on_rows` gets how many rows have been read so far."""
        source, tally = self.source, Tally()
        tasks = source.all_tasks(
            max(int(plan.batch_rows * self.shape.row_bytes / source.row_bytes), 1)
        )
        # Shuffled, because in sorted data each batch could beat all before it.
        order = np.random.default_rng(0).permutation(len(tasks))
        with single_threaded_blas(), self._loaded(backend, device) as loaded:
            with (
                source.read_ahead(plan.ahead_bytes) as ahead,
                Lanes(plan.lanes, partial(loaded.searcher, plan.batch_rows)) as lanes,
            ):
                for part in lanes.map(self._offer, ahead.begin(tasks[at] for at in order)):
                    tally.add(part)
                    on_rows(tally.rows_read.total())
            best = loaded.best()
        if self.max_distance < np.inf:
            best = best.at(self.metric.distances(best.costs) <= self.max_distance)
        return best, tally

    def _loaded(self, backend: Backend, device: Device) -> AbstractContextManager[LoadedQueries]:
        highest = self.metric.highest_cost(self.max_distance)
        if isinstance(self.queries, Multivectors):
            return nullcontext(MultivectorQueries(self.shape, self.queries, highest))
        vectors, examples = Vectors.of(self.queries, self.metric), self.candidates.examples
        return backend.load_queries(Queries(self.shape, vectors, examples, highest), device)

    def _offer(self, job: Job, searcher: Searcher) -> Tally:
        tally, started = Tally(), time.perf_counter()
        batches = self.candidates.read(job, searcher.buffer, tally)
        for row_ids, values in whole_rows(batches) if self.source.column.multivector else batches:
            rows = Vectors.of(values, self.metric)
            with tally.timing("lanes_computing"):
                tally.rechecked += searcher.offer(rows, row_ids)
        tally.seconds["lanes_reading"] = time.perf_counter() - started - sum(tally.seconds.values())
        return tally

    def costs(self, pairs: Pairs, rows: Rows, *, by_dot: bool) -> NDArray[np.float64]:
        """Price pairs of a query and one of these valid rows. Multivectors repeat their ids."""
        vectors = Vectors.of(rows[1], self.metric)
        if isinstance(self.queries, Multivectors):
            return multivector_costs(pairs, self.queries, Multivectors.by_row(vectors, rows[0])[0])
        return costs_of(pairs, Vectors.of(self.queries, self.metric), vectors, by_dot=by_dot)


def search_exactly(
    search: ExactSearch, resources: Resources, progress: Progress
) -> tuple[Entries, Report]:
    """Find each query's `k` nearest rows, and return them with the search's report.

    Costs are squared distances (between unit vectors, for cosine), or minus dot products.
    """
    source, shape, started = search.source, search.shape, time.perf_counter()
    request = Request("cpu", {}) if source.column.multivector else resources.request
    choice = choose(request, shape, cpu_seconds(shape, source.num_rows))
    device = choice.devices[0]
    budget, remedy = resources.limits.budget(device), "pass fewer queries or a lower k"
    plan = plan_search(choice.backend, shape, device, budget, source, remedy)
    best, tally = search.run(
        choice.backend, device, plan, lambda rows: progress("search", rows, source.num_rows)
    )
    tally.seconds["total"] = time.perf_counter() - started
    tally.traffic.update(source.meter.since_last())
    return best, _report(search, choice, tally)


def _report(search: ExactSearch, choice: Choice, tally: Tally) -> Report:
    device, rows = choice.devices[0], tally.rows_compared
    tally.bytes_uploaded = 0 if device.index is None else rows * search.shape.row_bytes
    used = DeviceReport(device.id, device.name, rows, tally.bytes_uploaded, tally.seconds["total"])
    # A backend's caveats are about training and encoding.
    notes = [_ON_THE_CPU] if search.source.column.multivector else []
    return tally.added_to(choice.report([used]), rows_indexed=rows, notes=notes)
