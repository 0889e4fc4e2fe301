"""Writing runs of sorted rows as the two files of a segment."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.graph.checks import require_sound
from lance_cuvs.graph.levels import Graph
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.model import Model
from lance_cuvs.runtime.errors import StorageError
from lance_cuvs.runtime.lanes import Lanes
from lance_cuvs.runtime.threads import each_block
from lance_cuvs.segment.files import Extent, SegmentFiles, new_files
from lance_cuvs.segment.format import layout
from lance_cuvs.segment.format.graph_file import (
    GraphFile,
    GraphPage,
    StoredGraph,
    page_rows_for,
    pages_of,
)
from lance_cuvs.segment.merge import Merge, Page, SortedRun, Window

_ROWS_WRITTEN_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class WritingPlan:
    page_rows: int
    window_rows: int
    threads: int
    readers: int


@dataclass(frozen=True)
class Contents:
    model: Model
    runs: Sequence[SortedRun]
    partition_sizes: NDArray[np.int64]
    interleaved: bool
    """Whether to store the codes in the order that Lance searches. It loads those faster, but
    cannot merge them before a commit."""


def write_files(
    snapshot: Snapshot,
    contents: Contents,
    plan: WritingPlan,
    on_rows: Callable[[int], object],
    link: Callable[[str], Generator[Graph, None, None]],
) -> SegmentFiles:
    """Fill a new folder in the dataset, or leave nothing. `on_rows` gets the rows so far.

    For a type with graphs, `link` gets the segment's UUID once the codes are there, and yields each
    partition's graph. A graph names rows by their positions, which only the merge fixes.
    """
    files = new_files()
    try:
        with snapshot.guarded(f"write a segment in {storage.shown(snapshot.uri)}"):
            folder = files.folder(snapshot)
            with folder.staged(layout.AUXILIARY_FILE) as path, open(path, "wb") as file:
                extents = _write_codes(file.fileno(), contents, plan, on_rows)
            files.extents[layout.AUXILIARY_FILE] = extents
            with folder.staged(layout.INDEX_FILE) as path, open(path, "wb") as file:
                graphs, pages = None, list[Extent]()
                if contents.model.graph:
                    with closing(link(files.uuid)) as linked:
                        graphs, pages = _write_graphs(
                            file.fileno(), linked, contents.partition_sizes
                        )
                tail = layout.index_tail(contents.model, extents, graphs, pages)
                extents = [*pages, _write(file.fileno(), graphs.end if graphs else 0, tail)]
            files.extents[layout.INDEX_FILE] = extents
    except BaseException:
        with suppress(StorageError):  # keep the error that matters
            files.remove(snapshot)
        raise
    return files


def _write_codes(
    descriptor: int, contents: Contents, plan: WritingPlan, on_rows: Callable[[int], object]
) -> list[Extent]:
    model, sizes, shape = contents.model, contents.partition_sizes, contents.model.shape
    merge = Merge(
        contents.runs, sizes, plan.page_rows, plan.window_rows, shape.quantizer.group_rows
    )
    file, extents, rows = layout.auxiliary_file(shape, merge.page_rows), list[Extent](), 0

    def write_page(window: Window, page: Page, _: None) -> Extent:
        (row_ids, codes), (whole, columns) = window.merged(page), file.empty_page(page.number)
        for column, values in zip(columns, [row_ids, *shape.split(codes)], strict=True):
            column[...] = values
        if contents.interleaved:
            shape.quantizer.interleave(columns[1], page.sizes)
        return _write(descriptor, file.page_offset(page.number), whole.data)

    def finish(outcomes: list[Future[Extent]]) -> None:
        nonlocal rows
        for outcome in outcomes:
            rows += merge.page_rows[len(extents)]
            extents.append(outcome.result())
            on_rows(rows)

    with Lanes(plan.threads, nullcontext) as lanes:
        begun: list[Future[Extent]] = []
        for window in merge.windows(shape.code_bytes, plan.readers):
            queued = [lanes.submit(partial(write_page, window, page)) for page in window.pages]
            finish(begun)  # the next window is read while this one is written
            begun = queued
        finish(begun)
    tail = layout.auxiliary_tail(file, model, sizes.tolist(), contents.interleaved)
    return [*extents, _write(descriptor, file.tail_offset, tail)]


def _write_graphs(
    descriptor: int, graphs: Iterable[Graph], sizes: NDArray[np.int64]
) -> tuple[GraphFile, list[Extent]]:
    """Check and write the partitions' graphs. Small ones are gathered, to fill pages."""
    file, extents, page_rows = GraphFile(), list[Extent](), page_rows_for(int(sizes.sum()))

    def write(gathered: list[Graph]) -> None:
        # If a check fails, the file never gets its name.
        with ThreadPoolExecutor(1, "lance-cuvs-check") as checker:
            checked = checker.map(require_sound, gathered)
            with each_block(GraphPage.of, pages_of(gathered, page_rows)) as pages:
                placed = [(file.place(page), page.content) for page in pages]
            with each_block(lambda each: _write(descriptor, *each), placed) as written:
                extents.extend(written)
            list(checked)
        gathered.clear()

    gathered, rows = list[Graph](), 0
    for graph, size in zip(graphs, sizes, strict=True):
        assert graph.rows == size, "a graph must have all the rows of its partition"
        file.graphs.append(StoredGraph.of(graph))
        gathered.append(graph)
        if (rows := rows + graph.rows) >= _ROWS_WRITTEN_AT_ONCE:
            write(gathered)
            rows = 0
    write(gathered)
    return file, [*extents, _write(descriptor, *file.zeros())]


def _write(descriptor: int, offset: int, content: bytes | memoryview) -> Extent:
    checksum, whole, done = zlib.crc32(content), memoryview(content), 0
    while done < len(whole):
        done += os.pwrite(descriptor, whole[done:], offset + done)
    return Extent(offset, done, checksum)
