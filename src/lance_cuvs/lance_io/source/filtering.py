"""The rows that pass a caller's filter."""

from __future__ import annotations

from dataclasses import dataclass

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lance_cuvs.lance_io.source.snapshot import Snapshot
from lance_cuvs.runtime.errors import InvalidArgumentError

Filter = str | pc.Expression | None

_BATCH_ROWS = 1 << 17


@dataclass(frozen=True)
class RowSet:
    """A set of row ids, as a bitmap of which only the words in use are kept."""

    words: NDArray[np.uint64]
    """The rising numbers of those words: a row's is its id over 64."""
    bits: NDArray[np.uint64]

    @classmethod
    def of(cls, row_ids: NDArray[np.uint64]) -> RowSet:
        return cls.union([cls(np.right_shift(row_ids, 6), np.left_shift(1, row_ids & 63))])

    @classmethod
    def union(cls, sets: list[RowSet]) -> RowSet:
        none = np.empty(0, np.uint64)
        words = np.concatenate([none, *(each.words for each in sets)])
        bits = np.concatenate([none, *(each.bits for each in sets)])
        order = np.argsort(words, kind="stable")
        distinct, firsts = np.unique(words[order], return_index=True)
        return cls(distinct, np.bitwise_or.reduceat(bits[order], firsts))

    def __len__(self) -> int:
        return int(np.bitwise_count(self.bits).sum())

    def holds(self, row_ids: NDArray[np.uint64]) -> NDArray[np.bool_]:
        if not len(self.words):
            return np.zeros(len(row_ids), bool)
        at = np.minimum(self.words.searchsorted(row_ids >> 6), len(self.words) - 1)
        return np.asarray(
            (self.words[at] == row_ids >> 6) & (self.bits[at] >> (row_ids & 63) & 1 > 0)
        )


def check_filter(snapshot: Snapshot, filter: object) -> None:
    """Refuse a filter that Lance does not take, without reading a row."""
    if filter is not None:
        _scanner(snapshot, filter)


def passing_rows(snapshot: Snapshot, filter: object) -> RowSet | None:
    """Return the rows that pass the filter, or None without one."""
    if filter is None:
        return None
    scanner = _scanner(snapshot, filter)
    with snapshot.reading():
        return RowSet.union([RowSet.of(each["_rowid"].to_numpy()) for each in scanner.to_batches()])


def require_filter_type(filter: object) -> None:
    if not isinstance(filter, Filter):
        raise InvalidArgumentError(f"filter={filter!r} must be SQL, such as \"label = 'a'\".")


def _scanner(snapshot: Snapshot, filter: object) -> lance.LanceScanner:
    require_filter_type(filter)
    try:
        scanner = snapshot.dataset.scanner(
            [], filter=filter, with_row_id=True, batch_size=_BATCH_ROWS
        )
        scanner.explain_plan()
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InvalidArgumentError(f"Lance does not take filter={filter!r}: {error}") from None
    return scanner
