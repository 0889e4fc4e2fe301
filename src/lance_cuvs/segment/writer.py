"""From runs of sorted rows to the two files of a segment."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs import storage
from lance_cuvs.errors import StorageError
from lance_cuvs.lanes import Lanes
from lance_cuvs.model import Model
from lance_cuvs.segment import layout
from lance_cuvs.segment.files import Extent, SegmentFiles
from lance_cuvs.segment.merge import Merge, Page, Run, merged
from lance_cuvs.segment.plain_file import padding
from lance_cuvs.sorting import EncodedRows
from lance_cuvs.source import Snapshot


@dataclass(frozen=True)
class Contents:
    model: Model
    runs: Sequence[Run]
    partition_sizes: NDArray[np.int64]
    interleaved: bool
    """As Lance searches codes. It loads them faster so, but cannot merge them before a commit."""


@dataclass(frozen=True)
class WritingPlan:
    page_rows: int
    window_rows: int
    threads: int
    readers: int


def write_files(
    snapshot: Snapshot, contents: Contents, plan: WritingPlan, on_rows: Callable[[int], object]
) -> SegmentFiles:
    """Fill a new folder in the dataset, or leave nothing. `on_rows` gets the rows so far."""
    files = SegmentFiles()
    try:
        with snapshot.guarded(f"write a segment in {storage.shown(snapshot.uri)}"):
            folder = files.folder(snapshot)
            with folder.staged(layout.AUXILIARY_FILE) as path, open(path, "wb") as file:
                extents = _write_codes(file.fileno(), contents, plan, on_rows)
            files.extents[layout.AUXILIARY_FILE] = extents
            with folder.staged(layout.INDEX_FILE) as path, open(path, "wb") as file:
                extent = _write(file.fileno(), 0, [layout.index_file(contents.model)])
            files.extents[layout.INDEX_FILE] = [extent]
    except BaseException:
        with suppress(StorageError):  # keep the error that matters
            files.remove(snapshot)
        raise
    return files


def _write_codes(
    descriptor: int, contents: Contents, plan: WritingPlan, on_rows: Callable[[int], object]
) -> list[Extent]:
    model, sizes, interleaved = contents.model, contents.partition_sizes, contents.interleaved
    merge = Merge(contents.runs, sizes, plan.page_rows, plan.window_rows)
    file = layout.auxiliary_file(model.shape, merge.page_rows)

    def write_page(pieces: list[EncodedRows], page: Page, _: None) -> Extent:
        row_ids, codes = merged(page, pieces)
        first, *others = model.shape.split(codes)
        if interleaved:
            first = model.quantizer.interleaved(first, page.sizes)
        columns = [np.ascontiguousarray(each).reshape(-1) for each in (row_ids, first, *others)]
        buffers = [part for column in columns for part in (column, padding(len(column)))]
        return _write(descriptor, file.page_offset(page.number), buffers)

    extents: list[Extent] = []
    rows_so_far = [*accumulate(merge.page_rows)]

    def finish(outcomes: list[Future[Extent]], pieces: list[EncodedRows]) -> None:
        for outcome in outcomes:
            extents.append(outcome.result())
            on_rows(rows_so_far[len(extents) - 1])
        pieces.clear()

    # A window is written while the next is read.
    last: tuple[list[Future[Extent]], list[EncodedRows]] = [], []
    with Lanes(plan.threads, nullcontext) as lanes:
        for pages, pieces in merge.windows(plan.readers):
            outcomes = [lanes.submit(partial(write_page, pieces, page)) for page in pages]
            finish(*last)
            last = outcomes, pieces
            pa.default_memory_pool().release_unused()
        finish(*last)
    tail = layout.auxiliary_tail(file, model, sizes.tolist(), interleaved)
    return [*extents, _write(descriptor, file.tail_offset, [tail])]


def _write(descriptor: int, offset: int, buffers: Sequence[Any]) -> Extent:
    checksum, end = 0, offset
    for buffer in buffers:
        checksum = zlib.crc32(buffer, checksum)
        rest = memoryview(buffer)
        while rest:
            count = os.pwrite(descriptor, rest, end)
            rest, end = rest[count:], end + count
    return Extent(offset, end - offset, checksum)
