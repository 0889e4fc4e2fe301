"""Reading one fragment through Lance, which handles every encoding and every store."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.lance_io.source.batches import Decoded, unpack
from lance_cuvs.lance_io.source.column import Field
from lance_cuvs.lance_io.source.snapshot import Snapshot
from lance_cuvs.lance_io.source.spans import Picks, Span, split
from lance_cuvs.runtime.errors import StorageError

# Sixteen scanners moved 11 GB/s over ranges of this size, and 4 GB/s over 64 MiB ranges.
RANGE_BYTES = 8 << 20


@dataclass(frozen=True)
class FragmentScanner:
    snapshot: Snapshot
    fragment: lance.LanceFragment
    field: Field

    def read(self, rows: Span | Picks, range_rows: int) -> Iterator[Decoded]:
        if isinstance(rows, Picks):
            yield from self._sift(rows, range_rows) if rows.dense else self._seek(rows, range_rows)
            return
        for part in split([rows], range_rows):
            for batch in self._scan(part, [self.field.quoted_path]).to_batches():
                yield unpack(batch, None)

    def locate(self, rows: Span | Picks) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """Return the rows' ids and their offsets in the fragment's files. Reads no vectors."""
        if isinstance(rows, Span):
            table = self._scan(rows, [], with_row_address=True)
        else:
            table = self._take(rows, ["_rowid", "_rowaddr"])
        offsets = table["_rowaddr"].to_numpy().view(np.int64) & 0xFFFF_FFFF
        return table["_rowid"].to_numpy(), offsets

    def reading(self) -> AbstractContextManager[None]:
        return self.snapshot.reading(f"fragment {self.fragment.fragment_id} of ")

    def _seek(self, picks: Picks, range_rows: int) -> Iterator[Decoded]:
        for part in picks.cut(range_rows):
            for batch in self._take(part, [self.field.quoted_path, "_rowid"]).to_batches():
                yield unpack(batch, None)

    def _sift(self, picks: Picks, range_rows: int) -> Iterator[Decoded]:
        for part in split([picks.extent], range_rows):
            start = part.start
            for batch in self._scan(part, [self.field.quoted_path]).to_batches():
                first, last = np.searchsorted(picks.positions, [start, start + len(batch)])
                yield unpack(batch, picks.positions[first:last] - start)
                start += len(batch)

    def _scan(self, span: Span, columns: list[str], **options: Any) -> pa.Table:
        with self.reading():
            table = self.fragment.scanner(
                columns=columns,
                offset=span.start,
                limit=span.rows,
                batch_size=span.rows,
                with_row_id=True,
                **options,
            ).to_table()
        return self._checked(table, span.rows)

    def _take(self, picks: Picks, columns: list[str]) -> pa.Table:
        with self.reading():
            table = self.fragment.take(picks.positions.tolist(), columns=columns)
        return self._checked(table, picks.rows)

    def _checked(self, table: pa.Table, rows: int) -> pa.Table:
        require_rows(table, rows, f"fragment {self.fragment.fragment_id} of {self.snapshot}")
        return table


def require_rows(table: pa.Table, rows: int, where: str) -> None:
    if len(table) != rows:
        raise StorageError(
            f"Lance returned {len(table):,} of {rows:,} rows from {where}; check it with "
            "LanceDataset.validate()."
        )
