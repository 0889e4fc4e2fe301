"""Runs of rows, each sorted by partition, merged into pages of whole partitions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arrays import ByteTable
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
    """Every run's rows for some pages, run after run. Safe to share between threads."""

    def __init__(
        self,
        pages: list[Page],
        row_ids: NDArray[np.uint64],
        codes: NDArray[np.uint8],
        counts: NDArray[np.intp],
    ) -> None:
        """`counts` is `(runs, partitions)`."""
        if not np.array_equal(counts.sum(axis=0), np.concatenate([page.sizes for page in pages])):
            raise _miscounted()
        self.pages, self._code_bytes = pages, codes.shape[1]
        self._row_ids = ByteTable(row_ids, 8 * counts)
        self._codes = ByteTable(codes, self._code_bytes * counts)

    def merged(self, page: Page) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """A page's row ids and codes, as bytes by row. A partition keeps the order of the runs."""
        start = page.first_partition - self.pages[0].first_partition
        partitions = slice(start, start + len(page.sizes))
        row_ids, codes = (each.by_column(partitions) for each in (self._row_ids, self._codes))
        return row_ids.reshape(-1, 8), codes.reshape(-1, self._code_bytes)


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

    def windows(self, code_bytes: int, readers: int) -> Iterator[Window]:
        """Each is valid until the one after the next is asked for, which takes its memory."""
        located = each_file(lambda run: run.locate(self._edges).tolist(), self._runs, readers)
        if sum(bounds[-1] for bounds in located) != sum(self.page_rows):
            raise _miscounted()
        most = int(np.diff(located).sum(axis=0).max()) if self._windows else 0
        rooms = [
            (np.empty(most, np.uint64), np.empty((most, code_bytes), np.uint8)) for _ in range(2)
        ]
        for at, pages in enumerate(self._windows):
            ranges = [
                (run, bounds[at], bounds[at + 1])
                for run, bounds in zip(self._runs, located, strict=True)
                if bounds[at] < bounds[at + 1]
            ]
            yield _read(pages, ranges, *rooms[at % 2], readers)


def _read(
    pages: list[Page],
    ranges: list[tuple[Run, int, int]],
    row_ids: NDArray[np.uint64],
    codes: NDArray[np.uint8],
    readers: int,
) -> Window:
    end = pages[-1].first_partition + len(pages[-1].sizes)
    edges = np.arange(pages[0].first_partition, end + 1, dtype=np.uint32)
    offsets = [0, *accumulate(stop - start for _, start, stop in ranges)]

    def read(at: int) -> NDArray[np.intp]:
        run, start, stop = ranges[at]
        rows, place = run.read(start, stop), slice(*offsets[at : at + 2])
        row_ids[place], codes[place] = rows.row_ids, rows.codes
        return np.diff(rows.partition_ids.searchsorted(edges))

    counts = np.array(each_file(read, range(len(ranges)), readers), np.intp)
    if counts.sum() != offsets[-1]:
        raise _miscounted()
    return Window(pages, row_ids, codes, counts.reshape(len(ranges), len(edges) - 1))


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
