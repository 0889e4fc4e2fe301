"""The rows of a graph type's `index.idx`: each partition's levels from the bottom, as lists.

Searches never read an edge's `_distance`, but without one Lance's compaction builds the graphs
again. So every distance is zero, and all pages of distances share one buffer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lance_cuvs.graph.levels import MAX_LEVELS, Graph, Level
from lance_cuvs.numerics.arrays import slices
from lance_cuvs.segment.format.plain_file import StoredPage, file_tail, padding

NEIGHBOURS = "__neighbors"
_PAGES, _FEWEST_PAGE_ROWS, MOST_PAGE_ROWS = 32, 128, 1 << 15
_FIELDS = [
    pa.field("__vector_id", pa.uint32()),
    pa.field(NEIGHBOURS, pa.list_(pa.uint32())),
    pa.field("_distance", pa.list_(pa.float32())),
]


class GraphPage(NamedTuple):
    rows: int
    edges: int
    content: bytes
    """Three padded buffers: the rows, where each row's list ends, and the lists."""

    @classmethod
    def of(cls, parts: Sequence[Level]) -> GraphPage:
        present = [part.neighbours >= 0 for part in parts]
        members = np.concatenate([part.members for part in parts])
        ends = np.concatenate([each.sum(axis=1) for each in present]).cumsum(dtype=np.int64)
        lists = [part.neighbours[each] for part, each in zip(parts, present, strict=True)]
        edges = int(ends[-1])
        buffers = [members, padding(members.nbytes), ends, padding(ends.nbytes), *lists]
        return cls(len(members), edges, b"".join([*buffers, padding(4 * edges)]))  # type: ignore[list-item]


def page_rows_for(rows: int) -> int:
    """Return the rows in a page. The zeros are as large as one, so a small index has small ones."""
    return min(max(rows // _PAGES, _FEWEST_PAGE_ROWS), MOST_PAGE_ROWS)


def pages_of(graphs: Sequence[Graph], page_rows: int) -> Iterator[list[Level]]:
    """Cut the graphs' levels into the parts of each page. Small levels share a page."""
    page, rows = list[Level](), 0
    for level in (level for graph in graphs for level in graph.levels):
        for part in slices(len(level.members), page_rows):
            if rows + len(members := level.members[part]) > page_rows:
                yield page
                page, rows = [], 0
            page.append(Level(members, level.neighbours[part]))
            rows += len(members)
    if page:
        yield page


class StoredGraph(NamedTuple):
    """What the file's metadata says of a partition's graph."""

    entry_point: int
    level_offsets: list[int]

    @classmethod
    def of(cls, graph: Graph) -> StoredGraph:
        sizes = [len(level.members) for level in graph.levels]
        sizes += [0] * (MAX_LEVELS - len(sizes))  # with another count, Lance's compaction fails
        return cls(graph.entry_point, [0, *accumulate(sizes)])


@dataclass
class GraphFile:
    """The layout of the file so far. Add the pages in order, then `zeros`, and then the tail."""

    graphs: list[StoredGraph] = field(default_factory=list)
    end: int = 0
    _pages: list[tuple[int, int, int]] = field(default_factory=list)
    _zeros_offset: int = 0

    def place(self, page: GraphPage) -> int:
        """Return the offset at which the next page is to be written."""
        offset, self.end = self.end, self.end + len(page.content)
        self._pages.append((offset, page.rows, page.edges))
        return offset

    def zeros(self) -> tuple[int, bytes]:
        """Return the offset and the content of the buffer of distances."""
        size = 4 * max((edges for _, _, edges in self._pages), default=0)
        content = bytes(size) + padding(size)
        self._zeros_offset, self.end = self.end, self.end + len(content)
        return self._zeros_offset, content

    def tail(self, metadata: dict[str, str], buffers: Sequence[bytes]) -> bytes:
        members, ends, neighbours, distances = (list[StoredPage]() for _ in range(4))
        first_row = 0
        for offset, rows, edges in self._pages:
            ends_offset = offset + 4 * rows + len(padding(4 * rows))
            lists_offset = ends_offset + 8 * rows + len(padding(8 * rows))
            members.append(StoredPage(offset, rows, first_row))
            ends.append(StoredPage(ends_offset, rows, first_row, items=edges))
            if edges:
                neighbours.append(StoredPage(lists_offset, edges, first_row))
                distances.append(StoredPage(self._zeros_offset, edges, first_row))
            first_row += rows
        columns = [members, ends, neighbours, ends, distances]
        return file_tail(self.end, _FIELDS, columns, metadata, buffers)
