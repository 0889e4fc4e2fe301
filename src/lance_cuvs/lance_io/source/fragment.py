"""Reading one fragment by the fastest path that is safe for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.lance_io.source.batches import NO_ROW_IDS, Batch, fill
from lance_cuvs.lance_io.source.column import Field, VectorColumn
from lance_cuvs.lance_io.source.pages import PlainPages, find_plain_pages
from lance_cuvs.lance_io.source.scanner import FragmentScanner
from lance_cuvs.lance_io.source.snapshot import Snapshot
from lance_cuvs.lance_io.source.spans import Picks, Span
from lance_cuvs.runtime.errors import InvalidArgumentError


class FragmentReader:
    """A thread-safe reader of one fragment. It reads metadata once, and holds no file open."""

    def __init__(
        self,
        snapshot: Snapshot,
        fragment_id: int,
        field: Field,
        column: VectorColumn,
        use_pages: bool,
    ) -> None:
        dataset = snapshot.dataset
        fragment = dataset.get_fragment(fragment_id)
        if fragment is None:
            raise InvalidArgumentError(f"There is no fragment {fragment_id} in {snapshot}.")
        self._scanner = FragmentScanner(snapshot, fragment, field)
        self._first_address = fragment_id << 32
        self._pages: PlainPages | None = None
        with self._scanner.reading():
            self._rows = fragment.count_rows()
            metadata = fragment.metadata
            if use_pages and (directory := snapshot.directory):
                self._pages = find_plain_pages(directory, metadata, field, column)
        # In an untouched fragment a position is a file offset, and a row's id is its address.
        self._untouched = metadata.deletion_file is None and not dataset.has_stable_row_ids

    def read(self, rows: Span | Picks, buffer: NDArray[Any], range_rows: int) -> Iterator[Batch]:
        span = rows.extent if isinstance(rows, Picks) else rows
        if not 0 <= span.start <= span.stop <= self._rows:
            raise InvalidArgumentError(f"{span} is outside the fragment's {self._rows:,} rows.")
        if self._pages is None:
            yield from fill(buffer, self._scanner.read(rows, range_rows))
            return
        for part in rows.cut(len(buffer)):
            yield self._read_pages(self._pages, part, buffer)

    def _read_pages(self, pages: PlainPages, rows: Span | Picks, buffer: NDArray[Any]) -> Batch:
        first, out = self._first_address, buffer[: rows.rows]
        with self._scanner.reading():
            if not self._untouched:
                row_ids, offsets = self._scanner.locate(rows)
                pages.gather(offsets, out)
            elif isinstance(rows, Picks):
                row_ids = rows.positions.view(np.uint64) + np.uint64(first)
                pages.gather(rows.positions, out)
            else:
                row_ids = np.arange(first + rows.start, first + rows.stop, dtype=np.uint64)
                pages.read(rows.start, out)
        return Batch(row_ids, NO_ROW_IDS, rows.rows, "pages")
