"""The rows that an exact search compares, read in batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import SearchShape
from lance_cuvs.build.tally import Tally
from lance_cuvs.lance_io.source import Job, Source
from lance_cuvs.lance_io.source.drawing import draw_rows
from lance_cuvs.lance_io.source.filtering import RowSet
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.pairs import Vectors
from lance_cuvs.numerics.scaler import EXAMPLES
from lance_cuvs.numerics.screening import screen

Rows = tuple[NDArray[np.uint64], NDArray[Any]]
"""Row ids, and those rows' vectors."""


@dataclass(frozen=True)
class Candidates:
    """The rows that may be neighbours: the source's valid ones, and with a filter only `among`."""

    source: Source
    metric: Metric
    among: RowSet | None = None

    def read(self, job: Job, buffer: NDArray[Any], tally: Tally) -> Iterator[Rows]:
        """Yield a job's rows, a batch at a time, at the start of `buffer`."""
        for batch in self.source.read(job, buffer):
            rows = buffer[: len(batch.row_ids)]
            if self.among is not None:
                passes, nulls = self.among.holds(batch.row_ids), batch.null_row_ids
                rows = _moved_up(rows, passes)
                batch = replace(
                    batch,
                    row_ids=batch.row_ids[passes],
                    null_row_ids=nulls[self.among.holds(nulls)],
                )
            valid = tally.admit(batch, screen(rows, self.metric), filter_nan=True)
            if len(row_ids := batch.row_ids[valid]):
                tally.rows_compared += len(row_ids)
                yield row_ids, rows if isinstance(valid, slice) else _moved_up(rows, valid)

    @property
    def most_rows(self) -> int:
        """A bound on their number, which is at least 1."""
        return max(self.source.num_rows if self.among is None else len(self.among), 1)

    @cached_property
    def examples(self) -> Vectors:
        rows, _ = draw_rows(self.source, self.metric, EXAMPLES, 0, most_reads=32 * EXAMPLES)
        return Vectors.of(rows, self.metric)

    def shape(self, queries: int, k: int, dtype: np.dtype[Any] | None = None) -> SearchShape:
        """Return the shape of a search for queries of that type, or else of the column's."""
        column = self.source.column
        itemsize = (column.dtype if dtype is None else dtype).itemsize
        return SearchShape(self.metric, column.dimension, column.dtype, queries, k, itemsize)


def _moved_up(rows: NDArray[Any], kept: NDArray[np.bool_]) -> NDArray[Any]:
    count = int(np.count_nonzero(kept))
    if count < len(rows):
        rows[:count] = rows[kept]
    return rows[:count]


def whole_rows(batches: Iterator[Rows]) -> Iterator[Rows]:
    """Cut batches of vectors between rows, as a row's vectors may go on in the next."""
    rest: Rows | None = None
    for batch in batches:
        parts = [batch] if rest is None else [rest, batch]
        owners, values = (np.concatenate(each) for each in zip(*parts, strict=True))
        last = len(owners) - int(np.count_nonzero(owners == owners[-1]))
        if last:
            yield owners[:last], values[:last]
        rest = owners[last:], values[last:]
    if rest:
        yield rest
