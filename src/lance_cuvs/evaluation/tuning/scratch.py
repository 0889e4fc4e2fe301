"""A temporary table of our own, on which candidates are committed for Lance to search."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.build import segments
from lance_cuvs.build.resources import Resources
from lance_cuvs.evaluation.measured import TIMED_QUERIES, median_milliseconds
from lance_cuvs.evaluation.settings import Setting
from lance_cuvs.lance_io.source import Source
from lance_cuvs.lance_io.source.drawing import Rows, valid_rows_at
from lance_cuvs.lance_io.storage import guarded
from lance_cuvs.model import Model
from lance_cuvs.numerics.arrays import Floats, slices, to_lists
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.errors import LanceCuvsError
from lance_cuvs.runtime.progress import silent
from lance_cuvs.segment.format.layout import INDICES

_COLUMN, _INDEX = "vector", "trial"
_BATCH_BYTES = 16 << 20
_RESULTS_PER_SEARCH = 1 << 18


def rows_at(source: Source, metric: Metric, positions: NDArray[np.int64]) -> Iterator[Rows]:
    """Yield the ids and vectors of the valid rows at these positions, in batches."""
    column = source.column
    buffer = np.empty((max(_BATCH_BYTES // column.vector_bytes, 1), column.dimension), column.dtype)
    return valid_rows_at(source, metric, positions, buffer)


def rows_with(source: Source, row_ids: NDArray[np.uint64]) -> Iterator[Rows]:
    for part in slices(len(row_ids), max(_BATCH_BYTES // source.column.vector_bytes, 1)):
        yield source.vectors_of(row_ids[part])


class ScratchTable:
    def __init__(self, path: Path, like: Source, metric: Metric, rows: Iterable[Rows]) -> None:
        self._path, self._metric = path, metric
        ids, failures = [np.empty(0, np.uint64)], list[BaseException]()
        kind = pa.list_(pa.from_numpy_dtype(like.column.dtype), like.column.dimension)

        def batches() -> Iterator[pa.RecordBatch]:
            try:
                for row_ids, vectors in rows:
                    ids.append(row_ids)
                    yield pa.record_batch({_COLUMN: to_lists(vectors)})
            except (LanceCuvsError, KeyboardInterrupt) as error:  # Lance would keep only its text
                failures.append(error)

        with guarded(f"write a scratch copy in {path.parent}", None):
            # One fragment, so that a row's id is its position.
            self._dataset = lance.write_dataset(
                batches(), path, pa.schema({_COLUMN: kind}), max_rows_per_file=1 << 31,
                max_bytes_per_file=1 << 50,
            )  # fmt: skip
        if failures:
            raise failures[0]
        self.row_ids = np.concatenate(ids)
        """The id that each row of the copy has in the user's dataset."""
        self.source = Source.open(self._dataset, _COLUMN)

    def index(self, model: Model, resources: Resources) -> None:
        """Build and commit an index with this model, in place of the one before."""
        shutil.rmtree(self._path / INDICES, ignore_errors=True)
        snapshot = self.source.snapshot
        job = segments.SegmentJob(
            snapshot=snapshot, model=model, resources=replace(resources, shard_strategy="single")
        )
        written, _ = segments.from_source(job, self.source, silent, filter_nan=True, warns=False)
        entry = written.entry(_INDEX, snapshot.version, written.provenance.fragment_ids)
        with guarded(f"index a scratch copy in {self._path.parent}", None):
            if self._dataset.describe_indices():
                self._dataset.drop_index(_INDEX)
            self._dataset.commit_existing_index_segments(_INDEX, _COLUMN, [entry])
            self._dataset = lance.dataset(self._path)  # without the last index in its cache

    def search(
        self, queries: Floats, k: int, setting: Setting
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each result's query number and row id, query by query and best first."""
        places, found = [], []
        for part in slices(len(queries), max(_RESULTS_PER_SEARCH // k, 1)):
            table = self._searched(queries[part], k, setting)
            order = np.lexsort((table["_distance"].to_numpy(), table["query_index"].to_numpy()))
            places.append(table["query_index"].to_numpy()[order].astype(np.intp) + part.start)
            found.append(self.row_ids[table["_rowid"].to_numpy()[order]])
        return np.concatenate(places), np.concatenate(found)

    def milliseconds(self, queries: Floats, k: int, setting: Setting) -> float:
        timed = queries[:TIMED_QUERIES]
        self._searched(timed, k, setting)  # reads their partitions into memory
        return median_milliseconds(lambda query: self._searched(query, k, setting), timed)

    def _searched(self, queries: Floats, k: int, setting: Setting) -> pa.Table:
        nearest = {"column": _COLUMN, "q": queries, "k": k, "metric": self._metric.lower()}
        with guarded("search a scratch copy", None):
            return self._dataset.to_table(
                columns=["_distance"], with_row_id=True, nearest=nearest | setting.arguments()
            )
