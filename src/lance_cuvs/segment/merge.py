"""Runs of rows, each sorted by partition, merged into pages of whole partitions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arrays import by_column, joined
from lance_cuvs.errors import InvalidArtifactError
from lance_cuvs.sorting import EncodedRows
from lance_cuvs.threads import each_file


class Run(Protocol):
    """Rows sorted by partition, wherever they lie."""

    def locate(self, partitions: NDArray[np.uint32]) -> NDArray[np.intp]:
        """The first row of each of these rising partitions. Raises if the run is damaged."""

    def read(self, start: int, stop: int) -> EncodedRows: ...


@dataclass(frozen=True)
class HeldRun:
    rows: EncodedRows

    def locate(self, partitions: NDArray[np.uint32]) -> NDArray[np.intp]:
        return self.rows.partition_ids.searchsorted(partitions)

    def read(self, start: int, stop: int) -> EncodedRows:
        return self.rows.slice(start, stop)


class Page(NamedTuple):
    number: int
    first_partition: int
    sizes: NDArray[np.int64]
    """The rows of each partition from there on."""


class Window:
    """Every run's rows for some pages. Safe to share between threads."""

    def __init__(self, pages: list[Page], pieces: list[EncodedRows]) -> None:
        self.pages, self._first = pages, pages[0].first_partition
        end = pages[-1].first_partition + len(pages[-1].sizes)
        edges = np.arange(self._first, end + 1, dtype=np.uint32)
        self._bounds = np.array([piece.partition_ids.searchsorted(edges) for piece in pieces])
        self._row_ids = [piece.row_ids for piece in pieces]
        self._codes = [piece.codes for piece in pieces]

    def merged(self, page: Page) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """A page's row ids and codes, as bytes by row. A partition keeps the order of the runs."""
        start = page.first_partition - self._first
        bounds = self._bounds[:, start : start + len(page.sizes) + 1]
        if not np.array_equal(np.diff(bounds).sum(axis=0), page.sizes):
            raise _miscounted()
        return _by_partition(self._row_ids, bounds), _by_partition(self._codes, bounds)

    def release(self) -> None:
        self._row_ids, self._codes = [], []


class Merge:
    """Reads a window of pages at a time, so that memory does not grow with the rows."""

    def __init__(
        self, runs: Sequence[Run], sizes: NDArray[np.int64], page_rows: int, window_rows: int
    ) -> None:
        self._runs = runs
        self.pages = [
            Page(number, first, sizes[first:last])
            for number, (first, last) in enumerate(pairwise(_cuts(sizes, page_rows)))
        ]
        self.page_rows = [int(page.sizes.sum()) for page in self.pages]
        cuts = _cuts(np.array(self.page_rows, np.int64), window_rows)
        self._windows = [self.pages[first:last] for first, last in pairwise(cuts)]
        firsts = [window[0].first_partition for window in self._windows]
        self._edges = np.array([*firsts, len(sizes)], np.uint32)

    def windows(self, readers: int) -> Iterator[Window]:
        located = each_file(lambda run: run.locate(self._edges).tolist(), self._runs, readers)
        if sum(bounds[-1] for bounds in located) != sum(self.page_rows):
            raise _miscounted()
        for at, pages in enumerate(self._windows):
            ranges = [
                (run, bounds[at], bounds[at + 1])
                for run, bounds in zip(self._runs, located, strict=True)
                if bounds[at] < bounds[at + 1]
            ]
            yield Window(pages, each_file(lambda each: each[0].read(*each[1:]), ranges, readers))


def _by_partition(columns: list[NDArray[Any]], bounds: NDArray[np.intp]) -> NDArray[np.uint8]:
    """`bounds` is `(runs, partitions + 1)`."""
    ends = bounds[:, [0, -1]].tolist()
    parts = [column[start:stop] for column, (start, stop) in zip(columns, ends, strict=True)]
    counts, rows = np.diff(bounds), joined(parts)
    row_bytes = len(rows) // counts.sum()
    return by_column(rows, counts * row_bytes).reshape(-1, row_bytes)


def _cuts(sizes: NDArray[np.int64], most: int) -> list[int]:
    """Group neighbours up to a total of `most`. None is empty; a larger one stands alone."""
    ends, cuts, done = sizes.cumsum(), [0], 0
    while done < sizes.sum():
        smallest = ends[ends.searchsorted(done, "right")]
        cuts.append(int(ends.searchsorted(max(done + most, smallest), "right")))
        done = ends[cuts[-1] - 1]
    return cuts


def _miscounted() -> InvalidArtifactError:
    return InvalidArtifactError(
        "The shards do not hold the rows that the build counted; build again with overwrite=True."
    )
