"""Reading vectors straight from a local data file, where its metadata proves that they are plain.

A misread page is a silently wrong index. So this recognises a few exact layouts, and leaves
everything else, errors included, to Lance.
"""

from __future__ import annotations

import mmap
import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from lance.file import LanceFileReader
from lance.fragment import DataFile, FragmentMetadata
from numpy.typing import NDArray

from lance_cuvs.lance_io.source.column import Field, VectorColumn

# Seeking past a smaller gap than this costs a disk more than reading through it.
_SEQUENTIAL_GAP_BYTES = 64 << 10

# Lance's descriptions of a page of bare values, word for word, without the punctuation.
_PLAIN_2_0 = (
    "ArrayEncoding array_encoding Some Nullable Nullable nullability Some NoNulls NoNull values "
    "Some ArrayEncoding array_encoding Some FixedSizeList FixedSizeList dimension {dimension} "
    "has_validity false items Some ArrayEncoding array_encoding Some Nullable Nullable "
    "nullability Some NoNulls NoNull values Some ArrayEncoding array_encoding Some Flat Flat "
    "bits_per_value {bits} buffer Some Buffer buffer_index 0 buffer_type Page compression None"
)
_PLAIN_2_1 = (
    "PageLayout layout Some FullZipLayout FullZipLayout bits_rep 0 bits_def 0 num_items {rows} "
    "num_visible_items {rows} value_compression Some CompressiveEncoding compression Some "
    "FixedSizeList FixedSizeList items_per_value {dimension} has_validity false values Some "
    "CompressiveEncoding compression Some Flat Flat bits_per_value {bits} data None "
    "layers {layers}details Some BitsPerValue {vector_bits}"
)
_PLAIN = {(2, 0): _PLAIN_2_0, (2, 1): _PLAIN_2_1, (2, 2): _PLAIN_2_1}


@dataclass(frozen=True)
class PlainPages:
    """Where a fragment's vectors lie. Offsets count its physical rows, deleted ones too."""

    path: str
    vector_bytes: int
    positions: list[int]  # Of each page, in bytes.
    starts: list[int]  # The offset of each page's first row, and then the number of rows.

    def read(self, start: int, out: NDArray[Any]) -> None:
        """Fill `out` with consecutive rows. No lock is held while the bytes move."""
        rest = out.data.cast("B")
        page = bisect_right(self.starts, start) - 1
        with self._opened() as descriptor:
            while rest:
                position = self.positions[page] + (start - self.starts[page]) * self.vector_bytes
                size = min(len(rest), (self.starts[page + 1] - start) * self.vector_bytes)
                _read_exactly(descriptor, rest[:size], position)
                rest, start, page = rest[size:], self.starts[page + 1], page + 1

    def gather(self, offsets: NDArray[np.int64], out: NDArray[Any]) -> None:
        """Fill `out` with the rows at the rising `offsets`."""
        first, last = int(offsets[0]), int(offsets[-1])
        if last - first + 1 == len(offsets):
            return self.read(first, out)
        pages = range(bisect_right(self.starts, first) - 1, bisect_right(self.starts, last))
        bounds = np.searchsorted(offsets, self.starts[pages.start : pages.stop + 1]).tolist()
        close = (last - first) * self.vector_bytes <= len(offsets) * _SEQUENTIAL_GAP_BYTES
        with self._opened() as descriptor:
            # Touching a mapping past the end of its file kills the process; `mmap` checks this
            # length against the file's. The mapping goes with its last reference.
            mapped = mmap.mmap(descriptor, self._end, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_SEQUENTIAL if close else mmap.MADV_RANDOM)
        for page, (low, high) in zip(pages, pairwise(bounds), strict=True):
            shape = (self.starts[page + 1] - self.starts[page], out.shape[1])
            vectors = np.ndarray(shape, out.dtype, mapped, self.positions[page])
            wanted = offsets[low:high] - self.starts[page]
            np.take(vectors, wanted, axis=0, out=out[low:high], mode="clip")

    @property
    def _end(self) -> int:
        return self.positions[-1] + (self.starts[-1] - self.starts[-2]) * self.vector_bytes

    @contextmanager
    def _opened(self) -> Iterator[int]:
        # Opened for each read: descriptors kept for thousands of fragments would run out.
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def find_plain_pages(
    directory: Path, fragment: FragmentMetadata, field: Field, column: VectorColumn
) -> PlainPages | None:
    """Return the column's pages in this fragment if every one is provably plain."""
    files = [file for file in fragment.files if field.id in file.fields]
    # Overlays replace single cells, and leave the old values in the data file.
    if column.multivector or fragment.overlays or len(files) != 1:
        return None
    (file,) = files
    layout = _PLAIN.get((file.file_major_version, file.file_minor_version))
    if layout is None or file.base_id is not None:
        return None
    path = str(directory / "data" / file.path)
    pages = _column_pages(path, file, field, fragment.physical_rows)
    if not pages or not all(_is_plain(page, layout, field, column) for page in pages):
        return None
    buffers = [page.buffers[0] for page in pages]
    starts = [0, *accumulate(buffer.size // column.vector_bytes for buffer in buffers)]
    positions = [buffer.position for buffer in buffers]
    if starts[-1] != fragment.physical_rows or positions != sorted(positions):
        return None
    return PlainPages(path, column.vector_bytes, positions, starts)


def _column_pages(path: str, file: DataFile, field: Field, rows: int) -> list[Any]:
    """Return the pages that the manifest assigns to the field, if the file agrees with it."""
    # By field id, never by name: names change, and a dropped column stays in its file.
    index = dict(zip(file.fields, file.column_indices, strict=False)).get(field.id, -1)
    try:
        if index < 0 or file.file_size_bytes not in (None, os.path.getsize(path)):
            return []
        metadata = LanceFileReader(path).metadata()
    except (OSError, ValueError):
        return []
    columns = metadata.columns
    if metadata.num_rows != rows or index >= len(columns) or columns[index].column_buffers:
        return []
    return columns[index].pages


def _is_plain(page: Any, layout: str, field: Field, column: VectorColumn) -> bool:
    if len(page.buffers) != 1:
        return False
    rows, spare = divmod(page.buffers[0].size, column.vector_bytes)
    expected = layout.format(
        rows=rows,
        dimension=column.dimension,
        bits=column.dtype.itemsize * 8,
        vector_bits=column.vector_bytes * 8,
        layers="RepdefAllValidItem " * len(field.names),
    )
    return rows > 0 and not spare and re.findall(r"\w+", page.encoding) == expected.split()


def _read_exactly(descriptor: int, out: memoryview, position: int) -> None:
    while out:
        count = os.preadv(descriptor, [out], position)
        if count == 0:
            raise OSError(f"The data file ends at byte {position:,} or before, inside a page.")
        out, position = out[count:], position + count
