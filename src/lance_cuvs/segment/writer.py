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
from lance_cuvs.arrays import packed_copy
from lance_cuvs.errors import StorageError
from lance_cuvs.lanes import Lanes
from lance_cuvs.model import Model
from lance_cuvs.segment import layout
from lance_cuvs.segment.files import Extent, SegmentFiles
from lance_cuvs.segment.merge import Merge, Page, Run, Window
from lance_cuvs.segment.plain_file import padding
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

    rows_so_far, extents = [*accumulate(merge.page_rows)], list[Extent]()

    def write_page(window: Window, page: Page, _: None) -> Extent:
        row_ids, codes = window.merged(page)
        fields = model.shape.split(codes)
        first, *others = [*map(packed_copy, fields)] if fields[1:] else fields
        if interleaved:
            first = model.quantizer.interleaved(first, page.sizes)
        columns = [each.reshape(-1) for each in (row_ids, first, *others)]
        buffers = [part for column in columns for part in (column, padding(len(column)))]
        return _write(descriptor, file.page_offset(page.number), buffers)

    def finish(window: Window, outcomes: list[Future[Extent]]) -> None:
        for outcome in outcomes:
            extents.append(outcome.result())
            on_rows(rows_so_far[len(extents) - 1])
        window.release()

    with Lanes(plan.threads, nullcontext) as lanes:
        begun = None
        for window in merge.windows(plan.readers):  # each is read while the last is written
            outcomes = [lanes.submit(partial(write_page, window, page)) for page in window.pages]
            if begun:
                finish(*begun)
                pa.default_memory_pool().release_unused()
            begun = window, outcomes
        if begun:
            finish(*begun)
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
