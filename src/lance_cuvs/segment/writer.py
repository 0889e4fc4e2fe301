"""From runs of sorted rows to the two files of a segment."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.model import Model
from lance_cuvs.runtime.errors import StorageError
from lance_cuvs.runtime.lanes import Lanes
from lance_cuvs.segment.files import Extent, SegmentFiles, new_files
from lance_cuvs.segment.format import layout
from lance_cuvs.segment.merge import SortedRun
from lance_cuvs.segment.pages import PageMaker, PageSource, Workers, WritingPlan


@dataclass(frozen=True)
class Contents:
    model: Model
    runs: Sequence[SortedRun]
    partition_sizes: NDArray[np.int64]
    interleaved: bool
    """As Lance searches codes. It loads them faster so, but cannot merge them before a commit."""


def write_files(
    snapshot: Snapshot,
    contents: Contents,
    plan: WritingPlan,
    on_rows: Callable[[int], object],
    workers: Workers | None = None,
) -> SegmentFiles:
    """Fill a new folder in the dataset, or leave nothing. `on_rows` gets the rows so far."""
    files = new_files()
    try:
        with snapshot.guarded(f"write a segment in {storage.shown(snapshot.uri)}"):
            folder = files.folder(snapshot)
            with folder.staged(layout.AUXILIARY_FILE) as path, open(path, "wb") as file:
                extents = _write_codes(file.fileno(), contents, plan, on_rows, workers)
            files.extents[layout.AUXILIARY_FILE] = extents
            with folder.staged(layout.INDEX_FILE) as path, open(path, "wb") as file:
                extent = _write(file.fileno(), 0, layout.index_file(contents.model, extents))
            files.extents[layout.INDEX_FILE] = [extent]
    except BaseException:
        with suppress(StorageError):  # keep the error that matters
            files.remove(snapshot)
        raise
    return files


def _write_codes(
    descriptor: int,
    contents: Contents,
    plan: WritingPlan,
    on_rows: Callable[[int], object],
    workers: Workers | None,
) -> list[Extent]:
    model, sizes, interleaved = contents.model, contents.partition_sizes, contents.interleaved
    maker = PageMaker(contents.runs, sizes, model.shape, interleaved, plan)
    extents, rows = list[Extent](), 0

    def write_page(number: int, make: PageSource, _: None) -> Extent:
        return _write(descriptor, maker.file.page_offset(number), make().data)

    def finish(outcomes: dict[int, Future[Extent]]) -> None:
        nonlocal rows
        for number, outcome in outcomes.items():
            extents.append(outcome.result())
            rows += maker.merge.page_rows[number]
            on_rows(rows)

    windows = maker.on_workers(workers) if workers else maker.here()
    with closing(windows), Lanes(plan.threads, nullcontext) as lanes:
        begun: dict[int, Future[Extent]] = {}
        for pages in windows:
            queued = {at: lanes.submit(partial(write_page, at, make)) for at, make in pages.items()}
            finish(begun)  # the next window is read while this one is written
            begun = queued
        finish(begun)
    tail = layout.auxiliary_tail(maker.file, model, sizes.tolist(), interleaved)
    return [*sorted(extents), _write(descriptor, maker.file.tail_offset, tail)]


def _write(descriptor: int, offset: int, content: bytes | memoryview) -> Extent:
    checksum, whole, done = zlib.crc32(content), memoryview(content), 0
    while done < len(whole):
        done += os.pwrite(descriptor, whole[done:], offset + done)
    return Extent(offset, done, checksum)
