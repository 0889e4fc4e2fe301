"""Reading vectors straight from the pages of a local data file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from lance.fragment import FragmentMetadata
from numpy.typing import NDArray

from lance_cuvs.lance_io.internals import file_name
from lance_cuvs.lance_io.source.batches import PAGES, Decoded, without_nulls
from lance_cuvs.lance_io.source.column import Field, VectorColumn
from lance_cuvs.lance_io.source.layouts import (
    TAIL_BYTES,
    ColumnPages,
    EndsPage,
    PlainPage,
    Unfamiliar,
    ZippedPage,
    find_pages,
)
from lance_cuvs.lance_io.source.local_file import Bytes, LocalFile
from lance_cuvs.lance_io.source.records import Records, Rows, Stretch
from lance_cuvs.lance_io.source.slots import Slots, as_array, by_block
from lance_cuvs.numerics.arrays import expanded, slices

_COMPONENTS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Pages:
    """Where a fragment's vectors lie. Offsets count its physical rows, deleted ones too."""

    file: LocalFile
    column: VectorColumn
    rows: ColumnPages
    items: ColumnPages | None = None
    """The vectors, where `rows` only says where each multivector ends."""

    @classmethod
    def find(
        cls,
        directory: str,
        fragment: FragmentMetadata,
        field: Field,
        column: VectorColumn,
        tails: Mapping[str, bytes],
    ) -> Pages:
        """Return the column's pages in this fragment, or raise `Unfamiliar`."""
        files = [file for file in fragment.files if field.leaf_id in file.fields]
        if fragment.overlays:  # they replace single cells, and leave the old values in the file
            raise Unfamiliar("the fragment has overlays")
        if len(files) != 1:
            raise Unfamiliar("the fragment has no file for the column")
        if files[0].base_id is not None:
            raise Unfamiliar("the file lies under another base")
        path = f"{directory}/data/{file_name(files[0])}"
        pages = cls(
            LocalFile(path), column, *find_pages(path, files[0], field, column, tails.get(path))
        )
        if not pages._add_up(fragment.physical_rows):
            raise Unfamiliar("the file's metadata is unfamiliar")
        return pages

    def _add_up(self, rows: int) -> bool:
        has_ends = {isinstance(page, EndsPage) for page in self.rows.pages}
        if self.rows.starts[-1] != rows or has_ends != {self.items is not None}:
            return False
        return self.items is None or (
            all(isinstance(page, PlainPage) for page in self.items.pages)
            and self.items.starts[-1] == self._first_items[-1]
        )

    @cached_property
    def _bare_positions(self) -> list[int]:
        """The pages' positions if all are bare, and otherwise none."""
        pages = self.rows.pages
        found = [page.position for page in pages if isinstance(page, PlainPage) and page.is_bare]
        return found if len(found) == len(pages) else []

    def read(self, offsets: Slots, row_ids: Slots, *, is_small: bool) -> Iterator[Decoded | Rows]:
        """Find the vectors of the rows at these offsets, of which there is at least one.

        Where all pages are bare they go straight into the buffer, unless the fragment `is_small`.
        """
        if not is_small and self._bare_positions:
            yield Decoded(as_array(row_ids).view(np.uint64), None, offsets, self._take_bare, PAGES)
            return
        for number, place, own in by_block(offsets, self.rows.starts):
            page, ids = self.rows.pages[number], row_ids[place]
            if isinstance(page, PlainPage) and page.is_bare:
                size = self.column.vector_bytes
                yield Rows(ids, Stretch(self.file.path, page.position, size, 0, 0, 0, own))
            elif isinstance(page, ZippedPage) and not page.row_starts:
                yield Rows(ids, self._stretch(page, self._record_bytes(page), own))
            else:
                yield self._decoded(number, own, as_array(ids).view(np.uint64))

    def _take_bare(self, offsets: Slots, out: NDArray[Any]) -> None:
        parts = by_block(offsets, self.rows.starts)
        pages = [(self._bare_positions[number], place, own) for number, place, own in parts]
        self.file.take(pages, offsets, out)

    def _decoded(self, number: int, offsets: Slots, row_ids: NDArray[np.uint64]) -> Decoded:
        page = self.rows.pages[number]
        if isinstance(page, PlainPage):
            take = partial(self._take_plain, page)
            return without_nulls(row_ids, self._nulls(page, offsets), offsets, take, PAGES)
        if isinstance(page, EndsPage):
            return self._listed(page, self._first_items[number], offsets, row_ids)
        if isinstance(page, ZippedPage):
            return self._zipped_lists(page, offsets, row_ids)
        return Decoded(row_ids, np.zeros(len(row_ids), np.int64), range(0), lambda *_: None, PAGES)

    def _nulls(self, page: PlainPage, offsets: Slots) -> NDArray[np.bool_] | None:
        if page.row_bitmap is None:
            return None
        first, last = offsets[0] // 8, offsets[-1] // 8
        bitmap = self.file.read(page.row_bitmap + first, last - first + 1)
        return _are_unset(bitmap, as_array(offsets) - 8 * first)

    def _take_plain(self, page: PlainPage, offsets: Slots, out: NDArray[Any]) -> None:
        self.file.take([(page.position, slice(None), offsets)], offsets, out)
        if page.component_bitmap is None:
            return
        width = self.column.dimension
        first, last = offsets[0] * width // 8, ((offsets[-1] + 1) * width - 1) // 8
        bitmap = self.file.read(page.component_bitmap + first, last - first + 1)
        bits = as_array(offsets) * width - 8 * first
        # Most unset bits are those of null rows, which are not wanted.
        unset = np.flatnonzero(bitmap != 0xFF)
        rows = np.flatnonzero(
            unset.searchsorted(bits // 8) < unset.searchsorted((bits + width + 7) // 8)
        )
        for part in slices(len(rows), max(_COMPONENTS_AT_ONCE // width, 1)):
            some = rows[part]
            nulls = _are_unset(bitmap, bits[some, None] + np.arange(width))
            out[some] = np.where(nulls, np.nan, out[some])

    @cached_property
    def _first_items(self) -> list[int]:
        counts = [page.items for page in self.rows.pages if isinstance(page, EndsPage)]
        return np.cumsum([0, *counts]).tolist()

    def _listed(
        self, page: EndsPage, first_item: int, offsets: Slots, row_ids: NDArray[np.uint64]
    ) -> Decoded:
        first = int(offsets[0])
        stored = max(first - 1, 0)
        ends = self.file.read(page.position + 8 * stored, 8 * (offsets[-1] + 1 - stored))
        # A null row's end is raised by one more than the page's items.
        bounds = np.concatenate([[0] * (first == 0), ends.view("<i8")]).astype(np.int64)
        is_null, bounds = np.divmod(bounds, page.items + 1)
        rows = as_array(offsets) - first
        counts = np.where(is_null[1:], 0, np.diff(bounds))[rows]
        if (np.diff(bounds) < 0).any() or (is_null >> 1).any():
            raise OSError(f"The lists' ends in {self.file.path} are damaged.")
        slots = expanded(first_item + bounds[rows], counts)
        return Decoded(row_ids, counts, slots, self._take_items, PAGES)

    def _take_items(self, items: Slots, out: NDArray[Any]) -> None:
        assert self.items is not None
        for number, place, own in by_block(items, self.items.starts):
            page = self.items.pages[number]
            assert isinstance(page, PlainPage)
            self._take_plain(page, own, out[place])
            if (nulls := self._nulls(page, own)) is not None:
                out[place][nulls] = np.nan

    def _record_bytes(self, page: ZippedPage) -> int:
        return page.control_bytes + page.bitmap_bytes + self.column.vector_bytes

    def _stretch(self, page: ZippedPage, stride: int, offsets: Slots) -> Stretch:
        header = page.control_bytes, page.bitmap_bytes, page.null_mask
        return Stretch(self.file.path, page.position, stride, *header, offsets)

    def _zipped_lists(
        self, page: ZippedPage, offsets: Slots, row_ids: NDArray[np.uint64]
    ) -> Decoded:
        assert page.row_starts is not None
        (position, width), first, size = page.row_starts, int(offsets[0]), self._record_bytes(page)
        stored = self.file.read(position + first * width, (offsets[-1] - first + 2) * width)
        bounds, rows = stored.view(f"<u{width}").astype(np.int64), as_array(offsets) - first
        lengths = np.diff(bounds)
        # A null or empty row is one control byte.
        is_whole = (lengths == 1) | ((lengths > 0) & (lengths % size == 0))
        if not (is_whole.all() and bounds[0] >= 0 and bounds[-1] <= page.size):
            raise OSError(f"The lists' index in {self.file.path} is damaged.")
        counts = lengths[rows] // size
        stretch = self._stretch(page, 1, expanded(bounds[rows], counts, step=size))
        records = Records([stretch], drops_nulls=False)
        return Decoded(row_ids, counts, records.slots, records.take, PAGES)


def _are_unset(bitmap: Bytes, bits: NDArray[np.int64]) -> NDArray[np.bool_]:
    return np.asarray(bitmap[bits >> 3] >> (bits & 7) & 1 == 0)


def read_tails(
    directory: str, fragments: Iterable[FragmentMetadata], field: Field
) -> dict[str, bytes]:
    """Return the last bytes of the fragments' files by path, from one call; none if that fails."""
    sizes = {
        f"{directory}/data/{file_name(file)}": file.file_size_bytes or 0
        for fragment in fragments
        for file in fragment.files
        if field.leaf_id in file.fields and file.base_id is None
    }
    stretches = [
        Stretch(path, size - TAIL_BYTES, 1, 0, 0, 0, range(1))
        for path, size in sizes.items()
        if size >= TAIL_BYTES
    ]
    if not stretches:
        return {}
    tails = np.empty((len(stretches), TAIL_BYTES), np.uint8)
    try:
        Records(stretches, drops_nulls=False).take(range(len(tails)), tails)
    except OSError:
        return {}
    return {each.path: tail.tobytes() for each, tail in zip(stretches, tails, strict=True)}
