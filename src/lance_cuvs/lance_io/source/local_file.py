"""Reading bytes of a local data file. No lock is held while they move."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.lance_io.source.slots import Slots, has_long_runs, runs_of
from lance_cuvs.lance_io.storage import read_exactly

Bytes = NDArray[np.uint8]
Matrix = tuple[int, slice, Slots]
"""A page of bare rows: its position, its place among the wanted rows, and which those are in it."""

# Seeking past a smaller gap than this costs a disk more than reading through it.
SEQUENTIAL_GAP_BYTES = 64 << 10


class LocalFile(NamedTuple):
    """A file that is opened for each read: descriptors for thousands of fragments would run out."""

    path: str

    def read(self, position: int, size: int) -> Bytes:
        out = np.empty(size, np.uint8)
        self._fill([(position, out)])
        return out

    def take(self, pages: Sequence[Matrix], slots: Slots, out: NDArray[Any]) -> None:
        """Fill `out` with the rows in these slots, which are divided among `pages`."""
        size = out[0].nbytes
        if has_long_runs(slots, size):
            return self._fill(
                (position + first * size, out[place][run])
                for position, place, own in pages
                for first, run in runs_of(own)
            )
        start = min(position for position, _, _ in pages)
        stop = max(position + (int(own[-1]) + 1) * size for position, _, own in pages)
        is_close = int(slots[-1] - slots[0]) * size <= len(slots) * SEQUENTIAL_GAP_BYTES
        mapped = self._mapped(start, stop - start, is_close=is_close)
        for position, place, own in pages:
            rows = np.ndarray((int(own[-1]) + 1, size), np.uint8, mapped, position - start)
            # The default mode gathers into a temporary array first. No slot is out of range.
            np.take(rows, own, axis=0, out=out[place].view(np.uint8), mode="clip")

    def _mapped(self, position: int, size: int, *, is_close: bool) -> Bytes:
        """Return a range of the file. `is_close` says that the places to be read lie close."""
        skipped, descriptor = position % mmap.ALLOCATIONGRANULARITY, os.open(self.path, os.O_RDONLY)
        try:
            # Touching a mapping past the end of its file kills the process; `mmap` checks this
            # range against the file's. The mapping goes with its last reference.
            mapped = mmap.mmap(
                descriptor, skipped + size, access=mmap.ACCESS_READ, offset=position - skipped
            )
        finally:
            os.close(descriptor)
        mapped.madvise(mmap.MADV_SEQUENTIAL if is_close else mmap.MADV_RANDOM)
        return np.frombuffer(mapped, np.uint8, offset=skipped)

    def _fill(self, ranges: Iterable[tuple[int, NDArray[Any]]]) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            for position, out in ranges:
                read_exactly(descriptor, position, out)
        finally:
            os.close(descriptor)
