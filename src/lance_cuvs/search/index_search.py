"""Searching an artifact as Lance will search its index.

Lance probes the partitions whose centroids are nearest (by dot product, for dot), and keeps the
rows that their codes say are.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.artifact import StoredArtifact
from lance_cuvs.backends.contract import Queries, SearchShape
from lance_cuvs.backends.cpu.searcher import HostQueries
from lance_cuvs.model import Model
from lance_cuvs.numerics.arrays import slices
from lance_cuvs.numerics.comparison import QUERIES_AT_ONCE, Comparison
from lance_cuvs.numerics.pairs import Vectors, costs_of
from lance_cuvs.numerics.ranking import Entries, Ranking
from lance_cuvs.numerics.scaler import EXAMPLES, Scaler
from lance_cuvs.numerics.screening import widened
from lance_cuvs.runtime.lanes import Lanes
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.threads import stage_threads

_GROUP_BYTES = 256 << 20


class _Shard(NamedTuple):
    """A shard's rows, sorted by partition as they are stored."""

    row_ids: NDArray[np.uint64]
    codes: NDArray[np.uint8]
    bounds: NDArray[np.intp]

    def rows_of(self, partition: int) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
        rows = slice(*self.bounds[partition : partition + 2])
        return self.row_ids[rows], self.codes[rows]


class IndexSearch:
    """Searches an artifact with several values of `nprobes` in one pass.

    For each value, a query has a ranking of the partitions that it adds to the value before.
    """

    def __init__(
        self, model: Model, queries: NDArray[np.float64], nprobes: list[int], k: int
    ) -> None:
        self._queries, self._nprobes, self._k = queries, nprobes, k
        self._decoder, shape = model.quantizer.decoder(model), model.shape
        self._probes = _nearest_partitions(model, queries, nprobes[-1])
        self._visits = np.argsort(self._probes, axis=None, kind="stable")
        counts = np.bincount(self._probes.ravel(), minlength=shape.num_partitions)
        self._visit_bounds = np.r_[0, np.cumsum(counts)]
        self._setting_of_probe = np.searchsorted(nprobes, np.arange(nprobes[-1]), "right")
        self._ranking = Ranking(len(queries) * len(nprobes), k)
        self._sizes = np.zeros(shape.num_partitions, np.int64)

    def scan(self, stored: StoredArtifact, progress: Progress) -> None:
        total, done = sum(shard.rows for shard in stored.manifest.shards), 0
        with Lanes(stage_threads(), nullcontext) as lanes:
            for shards in _shard_groups(stored, len(self._sizes)):
                sizes = sum(np.diff(shard.bounds) for shard in shards)
                self._sizes += sizes
                scan = partial(self._scan_partition, shards)
                for rows in lanes.map(scan, np.flatnonzero(sizes).tolist()):
                    done += rows
                    progress("evaluate", done, total)

    def results(self) -> Iterator[Entries]:
        """Yield the rows that a search returns, for each value of `nprobes` in turn."""
        best, merged = self._ranking.best(), Ranking(len(self._queries), self._k)
        queries, settings = np.divmod(best.queries, len(self._nprobes))
        for setting in range(len(self._nprobes)):
            merged.offer(best._replace(queries=queries).at(settings == setting))
            yield merged.best()

    def scanned(self) -> NDArray[np.float64]:
        rows = np.cumsum(self._sizes[self._probes].sum(axis=0))[np.subtract(self._nprobes, 1)]
        return rows / (self._sizes.sum() * len(self._queries))

    def _scan_partition(self, shards: list[_Shard], partition: int, _: None) -> int:
        pieces = [shard.rows_of(partition) for shard in shards]
        row_ids, codes = (np.concatenate(each) for each in zip(*pieces, strict=True))
        visits = self._visits[self._visit_bounds[partition] : self._visit_bounds[partition + 1]]
        decoder = self._decoder
        scaler = Scaler.fit(decoder.rows(codes[:: -(-len(codes) // EXAMPLES)])[None])
        centre, scale = scaler.centre[0], float(scaler.scale[0])
        for part in slices(len(visits), QUERIES_AT_ONCE):
            queries, probes = np.divmod(visits[part], self._nprobes[-1])
            settings = self._setting_of_probe[probes]
            vectors = decoder.queries(self._queries[queries], partition)
            comparison = Comparison(vectors, centre, scale, decoder.by_dot)
            rankings = queries * len(self._nprobes) + settings
            for block in comparison.blocks(len(row_ids)):
                thresholds = self._thresholds(queries, settings)
                rows = decoder.rows(codes[block])
                pairs = comparison.contenders(rows, row_ids[block], thresholds, self._k)
                asking, offered = (Vectors(np.ascontiguousarray(each)) for each in (vectors, rows))
                costs = costs_of(pairs, asking, offered, by_dot=decoder.by_dot)
                found = row_ids[block][pairs.rows]
                self._ranking.offer(Entries(rankings[pairs.queries], costs, found))
        return len(row_ids)

    def _thresholds(
        self, queries: NDArray[np.intp], settings: NDArray[np.intp]
    ) -> NDArray[np.float64]:
        """Return each query's cost to beat, which counts what smaller settings have found."""
        thresholds = self._ranking.thresholds.reshape(len(self._queries), -1)[queries]
        return np.minimum.accumulate(thresholds, axis=1)[np.arange(len(queries)), settings]


def _nearest_partitions(model: Model, queries: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """Return each query's nearest partitions, nearest first, as `(queries, count)`."""
    asking, centroids = Vectors(queries), Vectors(widened(model.centroids))
    shape = SearchShape(model.metric, queries.shape[1], queries.dtype, len(queries), count)
    loaded = HostQueries(Queries(shape, asking, centroids[:: -(-len(centroids) // EXAMPLES)]))
    loaded.offer(centroids, np.arange(len(centroids), dtype=np.uint64))
    return loaded.best().row_ids.astype(np.intp).reshape(len(queries), count)


def _shard_groups(stored: StoredArtifact, num_partitions: int) -> Iterator[list[_Shard]]:
    """Yield shards in groups: one has too few rows of a partition to repay preparing queries."""
    group: list[_Shard] = []
    for index, row_ids, partition_ids, codes in stored.shard_rows():
        bounds = partition_ids.searchsorted(np.arange(num_partitions + 1, dtype=np.uint32))
        group.append(_Shard(row_ids, codes, bounds))
        held = sum(array.nbytes for shard in group for array in shard)
        if held >= _GROUP_BYTES or index == stored.manifest.shards[-1].index:
            yield group
            group.clear()
