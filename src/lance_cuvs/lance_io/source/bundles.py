"""Many small fragments read by one scan. Alone, each would cost more to open than to read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.lance_io.source.batches import Decoded, unpack
from lance_cuvs.lance_io.source.column import Field
from lance_cuvs.lance_io.source.scanner import require_rows
from lance_cuvs.lance_io.source.snapshot import Snapshot
from lance_cuvs.lance_io.source.spans import Picks, Span

Part = TypeVar("Part", Span, Picks)

# Opening a fragment takes 0.8 ms; adding one to a scan, 0.1 ms. Direct reads repay that from 1 MiB.
_FEWEST_FRAGMENTS = 8


@dataclass(frozen=True, eq=False)
class Bundle:
    fragment_ids: tuple[int, ...]
    scanned_rows: int
    """The number of live rows in all the fragments."""
    positions: NDArray[np.int64] | None = None
    """The rising positions of the wanted rows among the scanned ones. None means all."""

    @property
    def rows(self) -> int:
        return self.scanned_rows if self.positions is None else len(self.positions)


def bundled(
    parts: Iterable[Part], fragment_rows: Mapping[int, int], max_rows: int, max_scanned: int
) -> Iterator[Part | Bundle]:
    """Join runs of small fragments into bundles, keeping the rows and their order.

    A bundle returns at most `max_rows` rows, and scans at most `max_scanned`.
    """
    pending: list[Part] = []
    rows = scanned = 0
    for part in parts:
        size = fragment_rows[part.fragment_id]
        is_small = size * _FEWEST_FRAGMENTS <= max_scanned
        can_join = is_small and (isinstance(part, Picks) or part.rows == size)
        has_room = rows + part.rows <= max_rows and scanned + size <= max_scanned
        repeats = bool(pending) and pending[-1].fragment_id == part.fragment_id
        if repeats or not (can_join and has_room):
            yield from _joined(pending, fragment_rows)
            pending, rows, scanned = [], 0, 0
        if can_join:
            pending.append(part)
            rows, scanned = rows + part.rows, scanned + size
        else:
            yield part
    yield from _joined(pending, fragment_rows)


def _joined(parts: list[Part], fragment_rows: Mapping[int, int]) -> Iterator[Part | Bundle]:
    if len(parts) < _FEWEST_FRAGMENTS:
        yield from parts
        return
    ids: tuple[int, ...] = tuple(part.fragment_id for part in parts)
    starts = np.cumsum([0, *(fragment_rows[each] for each in ids)]).tolist()
    picked = [
        part.positions + start
        for part, start in zip(parts, starts, strict=False)
        if isinstance(part, Picks)
    ]
    yield Bundle(ids, starts[-1], np.concatenate(picked) if picked else None)


def scan(snapshot: Snapshot, field: Field, bundle: Bundle) -> Iterator[Decoded]:
    which = f"fragments {bundle.fragment_ids[0]} to {bundle.fragment_ids[-1]} of "
    with snapshot.reading(which):
        dataset = snapshot.dataset
        table = dataset.scanner(
            columns=[field.quoted_path],
            fragments=[dataset.get_fragment(each) for each in bundle.fragment_ids],
            with_row_id=True,
            scan_in_order=True,
        ).to_table()
    require_rows(table, bundle.scanned_rows, f"{which}{snapshot}")
    (batch,) = table.combine_chunks().to_batches()
    yield unpack(batch, bundle.positions)
