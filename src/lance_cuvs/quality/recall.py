"""The recall that Lance will reach with an artifact, found by searching it as Lance does.

Lance probes the partitions whose centroids are nearest (by dot product, for dot), and keeps the
rows whose reconstructions are. Refining ranks more of them exactly, so it finds every true
neighbour among those.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric, whole_number
from lance_cuvs.artifact import StoredArtifact
from lance_cuvs.backends.contract import Progress
from lance_cuvs.backends.cpu.threads import single_threaded_blas
from lance_cuvs.backends.frame import Frame
from lance_cuvs.backends.selector import Request
from lance_cuvs.device import CPU, usable_cores
from lance_cuvs.errors import InvalidArgumentError, InvalidDataError
from lance_cuvs.model import Model
from lance_cuvs.quality.comparison import QUERIES_AT_ONCE, Comparison
from lance_cuvs.quality.exact import Search, require_room, search_exactly
from lance_cuvs.quality.judge import unpacked
from lance_cuvs.quality.nearest import NearestRows
from lance_cuvs.quality.ranking import Entries, Ranking
from lance_cuvs.run.lanes import Lanes
from lance_cuvs.run.memory import Limits
from lance_cuvs.run.vectors import REPORT_KEY

_MAX_THREADS = 8  # the steps are short, so more would only queue for the interpreter

_Piece = tuple[int, NDArray[np.uint64], NDArray[np.uint8]]
"""A partition, and the ids and codes of some of its rows."""


@dataclass(frozen=True)
class Evaluation:
    search: Search
    own_ids: NDArray[np.uint64] | None
    """The row that each query was drawn from, which does not count as its neighbour."""
    nprobes: list[int]
    """Rising, and at most the number of partitions."""
    refine_factor: int


def parse_nprobes(nprobes: Any, num_partitions: int) -> list[int]:
    several = isinstance(nprobes, Iterable) and not isinstance(nprobes, str)
    given = [*nprobes] if several else [nprobes]
    if not given:
        raise InvalidArgumentError("nprobes is empty; pass at least one number of partitions.")
    return sorted({min(whole_number("nprobes", each), num_partitions) for each in given})


def predict_recall(
    stored: StoredArtifact, evaluation: Evaluation, request: Request, progress: Progress
) -> pa.Table:
    search, own_ids, nprobes = evaluation.search, evaluation.own_ids, evaluation.nprobes
    (count, dimension), spare = search.queries.shape, own_ids is not None
    kept = min(search.k * evaluation.refine_factor, search.source.num_rows)
    places = (kept + spare) * (len(nprobes) + 1) + nprobes[-1]
    require_room(count, places, 24 * dimension, Limits().budget(CPU))

    nearest, report = search_exactly(
        replace(search, k=search.k + spare), request, Limits(), progress
    )
    truth = _without_own(nearest, own_ids, search.k)
    if not len(truth.row_ids):
        raise InvalidDataError(
            "The artifact has too few valid rows for any query to have a neighbour; evaluate one "
            "that covers more rows."
        )
    with single_threaded_blas():
        index = _IndexSearch(stored.training.to_model(), search.queries, nprobes, kept + spare)
        index.scan(stored, progress)
    recall = [_share_found(truth, _without_own(each, own_ids, kept)) for each in index.results()]
    return pa.table(
        {"nprobes": nprobes, "recall": recall, "scanned": index.scanned()},
        metadata={REPORT_KEY: report.to_json()},
    )


class _IndexSearch:
    """Every setting in one pass: a query has a ranking for the partitions that each one adds."""

    def __init__(
        self, model: Model, queries: NDArray[np.float64], nprobes: list[int], k: int
    ) -> None:
        self._model, self._queries, self._nprobes, self._k = model, queries, nprobes, k
        self._by_dot, shape = model.metric is Metric.DOT, model.shape
        self._probes = _nearest_partitions(model, queries, nprobes[-1])
        self._visits = np.argsort(self._probes, axis=None, kind="stable")
        counts = np.bincount(self._probes.ravel(), minlength=shape.num_partitions)
        self._visit_bounds = np.r_[0, np.cumsum(counts)]
        self._setting_of_probe = np.searchsorted(nprobes, np.arange(nprobes[-1]), "right")
        self._ranking = Ranking(len(queries) * len(nprobes), k)
        self._sizes = np.zeros(shape.num_partitions, np.int64)
        words = model.codebook.reshape(-1, shape.sub_dimension)
        self._words = words.astype(np.promote_types(words.dtype, np.float32))
        self._first_words = np.arange(shape.num_sub_vectors) * shape.num_codes
        self._num_bits = shape.num_bits
        self._frame = Frame.around(model.codebook.swapaxes(0, 1).reshape(1, -1, shape.dimension))

    def scan(self, stored: StoredArtifact, progress: Progress) -> None:
        total = sum(shard.rows for shard in stored.manifest.shards)
        with Lanes(min(usable_cores(), _MAX_THREADS), nullcontext) as lanes:
            for _, row_ids, partition_ids, codes in stored.shard_rows():
                sizes = np.bincount(partition_ids, minlength=len(self._sizes))
                bounds = pairwise(np.r_[0, np.cumsum(sizes)].tolist())  # shards are sorted
                pieces = (
                    (partition, row_ids[start:stop], codes[start:stop])
                    for partition, (start, stop) in enumerate(bounds)
                    if start < stop
                )
                for _ in lanes.map(self._scan_piece, pieces):
                    pass
                self._sizes += sizes
                progress("evaluate", int(self._sizes.sum()), total)

    def results(self) -> Iterator[Entries]:
        """What each setting returns."""
        best, merged = self._ranking.best(), Ranking(len(self._queries), self._k)
        queries, settings = np.divmod(best.queries, len(self._nprobes))
        for setting in range(len(self._nprobes)):
            merged.offer(best._replace(queries=queries).at(settings == setting))
            yield merged.best()

    def scanned(self) -> NDArray[np.float64]:
        rows = np.cumsum(self._sizes[self._probes].sum(axis=0))[np.subtract(self._nprobes, 1)]
        return rows / (self._sizes.sum() * len(self._queries))

    def _scan_piece(self, piece: _Piece, _: None) -> None:
        partition, row_ids, codes = piece
        visits = self._visits[self._visit_bounds[partition] : self._visit_bounds[partition + 1]]
        centre, scale = self._frame.centre[0], float(self._frame.scale[0])
        for start in range(0, len(visits), QUERIES_AT_ONCE):
            queries, probes = np.divmod(visits[start : start + QUERIES_AT_ONCE], self._nprobes[-1])
            settings, vectors = self._setting_of_probe[probes], self._queries[queries]
            if not self._by_dot:
                vectors -= self._model.centroids[partition]
            comparison = Comparison(vectors, centre, scale, self._by_dot)
            rankings = queries * len(self._nprobes) + settings
            for block in comparison.blocks(len(row_ids)):
                limits = self._limits(queries, settings)
                rows = self._decoded(codes[block])
                entries = comparison.contenders(rows, row_ids[block], limits, self._k)[1]
                if len(entries.costs):
                    self._ranking.offer(entries._replace(queries=rankings[entries.queries]))

    def _limits(self, queries: NDArray[np.intp], settings: NDArray[np.intp]) -> NDArray[np.float64]:
        """A row also has to beat what the smaller settings have found."""
        limits = self._ranking.limits.reshape(len(self._queries), -1)[queries]
        return np.minimum.accumulate(limits, axis=1)[np.arange(len(queries)), settings]

    def _decoded(self, codes: NDArray[np.uint8]) -> NDArray[np.floating]:
        words = unpacked(codes, self._num_bits) + self._first_words
        return self._words.take(words, axis=0).reshape(len(codes), -1)


def _nearest_partitions(model: Model, queries: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """`(queries, count)`, nearest first."""
    centroids = model.centroids
    nearest = NearestRows(queries, centroids, count, model.metric is Metric.DOT)
    ids = np.arange(len(centroids), dtype=np.uint64)
    for block in nearest.blocks(len(ids)):
        nearest.offer(centroids[block], ids[block])
    return nearest.best().row_ids.astype(np.intp).reshape(len(queries), count)


def _without_own(entries: Entries, own_ids: NDArray[np.uint64] | None, k: int) -> Entries:
    if own_ids is not None:
        entries = entries.at(entries.row_ids != own_ids[entries.queries])
    return entries.at(entries.places() < k)


def _share_found(truth: Entries, found: Entries) -> float:
    both = Entries.joined([truth, found])
    both = both.at(np.lexsort((both.row_ids, both.queries)))
    twice = (np.diff(both.queries) == 0) & (np.diff(both.row_ids) == 0)
    return int(twice.sum()) / len(truth.row_ids)
