"""The training sample on the host, once it has its partitions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.cpu.clusters import VALUES_PER_TASK, HostPartitions
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers.search_codes.descent import Descent
from lance_cuvs.numerics.arrays import Floats, slices
from lance_cuvs.numerics.nearest import Scores
from lance_cuvs.numerics.scaler import Scaler
from lance_cuvs.numerics.screening import as_points
from lance_cuvs.runtime.threads import each_file
from lance_cuvs.training.contract import SHORTLIST, Pricer

_ROWS_PER_TASK = 1024


class HostSample:
    def __init__(
        self, rows: Floats, partitions: HostPartitions, shape: ModelShape, threads: int
    ) -> None:
        self._rows, self._partitions, self._metric = rows, partitions, shape.metric
        self._threads, self.num_points = threads, len(rows)
        self._task_rows = min(max(VALUES_PER_TASK // shape.dimension, 1), _ROWS_PER_TASK)

    def labels(self, points: NDArray[np.int32]) -> NDArray[np.uint32]:
        return self._partitions.assignment()[points]

    def quantized(self, points: NDArray[np.int32], scale: float) -> NDArray[np.float32]:
        scaled = np.empty((len(points), self._rows.shape[1]), np.float32)

        def fill(part: slice) -> None:
            with np.errstate(over="ignore"):
                scaled[part] = self._partitions.quantized(points[part]) * scale

        self._in_tasks(fill, len(points), self._task_rows)
        return scaled

    def pricer(
        self, queries: NDArray[np.float64], points: NDArray[np.int32], scale: float
    ) -> Pricer:
        distinct, places = np.unique(points, return_inverse=True)
        by_dot, labels = self._metric.by_dot, self.labels(distinct)
        centroids = self._partitions.stored()

        def price(model: Model | None) -> Floats:
            if model is None:
                rows = self.quantized(distinct, scale)
            else:
                rows = self._decoded(model, distinct, scale)

            def costs(some: slice) -> Floats:
                asked, found = queries[some, None], rows[places[some]]
                with np.errstate(over="ignore", invalid="ignore"):
                    if by_dot:
                        return np.asarray(-np.vecdot(asked, found))
                    found -= (asked - centroids[labels[places[some]]]) * scale
                    return np.asarray(np.vecdot(found, found))

            length = max(self._task_rows // points.shape[1], 1)
            return np.concatenate(self._in_tasks(costs, len(queries), length))

        return price

    def _decoded(
        self, model: Model, points: NDArray[np.int32], scale: float
    ) -> NDArray[np.float32]:
        coder = Descent(model, np.float32) if model.loss else model.quantizer.coder(model, np)
        decoder = model.quantizer.decoder(model)
        rows = np.empty((len(points), self._rows.shape[1]), np.float32)

        def fill(part: slice) -> None:
            codes, _ = coder.encode(self._points(points[part]), self.labels(points[part]))
            with np.errstate(over="ignore"):
                rows[part] = decoder.rows(codes) * np.float64(scale)

        self._in_tasks(fill, len(points), self._task_rows)
        return rows

    def shortlists(
        self, queries: NDArray[np.float64], chunks: list[NDArray[np.int32]]
    ) -> Iterator[tuple[NDArray[np.float32], NDArray[np.intp]]]:
        by_dot = self._metric.by_dot
        scaler = Scaler.fit(self._points(chunks[0])[None], by_dot)
        narrow = None
        for chunk in chunks:
            # Neighbours may lie side by side, so groups interleave. The last few rows have none.
            order = np.arange(len(chunk) // SHORTLIST * SHORTLIST).reshape(-1, SHORTLIST).T.ravel()
            scorer = Scores(self._points(chunk[order]), by_dot, scaler)
            narrow = scorer.narrowed(queries) if narrow is None else narrow
            best, places = self._shortlist(scorer, narrow, len(order))
            yield best, order[places]

    def _shortlist(
        self, scorer: Scores, narrow: NDArray[np.float32], count: int
    ) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
        length = count // SHORTLIST

        def search(part: slice) -> tuple[NDArray[np.float32], NDArray[np.intp]]:
            scores = scorer.of(narrow[part])
            groups = scores.reshape(-1, SHORTLIST, length)
            places = groups.argmax(axis=2) + length * np.arange(SHORTLIST)
            return np.take_along_axis(scores, places, axis=1), places

        found = self._in_tasks(search, len(narrow), max(VALUES_PER_TASK // count, 64))
        best, places = (np.concatenate(each) for each in zip(*found, strict=True))
        return best, places

    def _points(self, points: NDArray[np.int32]) -> NDArray[np.float64]:
        return as_points(self._rows[points], self._metric)

    def _in_tasks(self, work: Callable[[slice], Any], count: int, length: int) -> list[Any]:
        return each_file(work, slices(count, length), self._threads)
