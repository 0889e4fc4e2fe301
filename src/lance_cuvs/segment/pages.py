"""The bytes of a segment's pages, made in this process or by the workers of a cluster."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import ModelShape
from lance_cuvs.numerics.arrays import slices
from lance_cuvs.runtime.threads import each_file
from lance_cuvs.segment.format import layout
from lance_cuvs.segment.merge import Merge, Page, SortedRun, Window, room_for

PageSource = Callable[[], NDArray[np.uint8]]
Calls = Callable[[str, Sequence[tuple[Any, ...]]], Iterator[tuple[int, Any]]]
"""Calls a method with each tuple of arguments, and gives its place and the result in any order."""

_RUNS_PER_CALL = 16


class Workers(Protocol):
    @property
    def workers_per_node(self) -> int:
        """The most that share a host's memory."""

    @property
    def failures(self) -> list[str]:
        """Why each that has dropped out did so."""

    def sharing(self, subject: object) -> AbstractContextManager[Calls]:
        """Each has a copy. A call that is lost with its worker is made again."""


@dataclass(frozen=True)
class WritingPlan:
    page_rows: int
    window_rows: int
    threads: int
    readers: int


class PageMaker:
    """Gives a window at a time, as what makes each of its pages by number. Pickles."""

    def __init__(
        self,
        sorted_runs: Sequence[SortedRun],
        sizes: NDArray[np.int64],
        shape: ModelShape,
        interleaved: bool,
        plan: WritingPlan,
    ) -> None:
        self._shape, self._interleaved, self._plan = shape, interleaved, plan
        group_rows = shape.quantizer.group_rows
        self.merge = Merge(sorted_runs, sizes, plan.page_rows, plan.window_rows, group_rows)
        self.file = layout.auxiliary_file(shape, self.merge.page_rows)

    def here(self) -> Generator[dict[int, PageSource]]:
        """A window's pages must be made before the window after the next is asked for."""
        for window in self.merge.windows(self._shape.code_bytes, self._plan.readers):
            yield {page.number: partial(self._page, window, page) for page in window.pages}

    def on_workers(self, workers: Workers) -> Generator[dict[int, PageSource]]:
        with workers.sharing(self) as each:
            parts = [(part,) for part in slices(self.merge.num_runs, _RUNS_PER_CALL)]
            located = dict(each("locate", parts))
            ranges = self.merge.ranges(np.concatenate([located[at] for at in range(len(parts))]))
            for _, pages in each("pages_of", [*enumerate(ranges)]):
                yield {number: page.view for number, page in pages.items()}

    def locate(self, part: slice) -> NDArray[np.int64]:
        return self.merge.locate(part, self._plan.readers)

    def pages_of(self, number: int, ends: NDArray[np.int64]) -> dict[int, NDArray[np.uint8]]:
        room = room_for(int(np.diff(ends).sum()), self._shape.code_bytes)
        window = self.merge.window(number, ends, room, self._plan.readers)
        made = each_file(partial(self._page, window), window.pages, self._plan.threads)
        return {page.number: each for page, each in zip(window.pages, made, strict=True)}

    def _page(self, window: Window, page: Page) -> NDArray[np.uint8]:
        (row_ids, codes), (whole, columns) = window.merged(page), self.file.empty_page(page.number)
        for column, values in zip(columns, [row_ids, *self._shape.split(codes)], strict=True):
            column[...] = values
        if self._interleaved:
            self._shape.quantizer.interleave(columns[1], page.sizes)
        return whole
