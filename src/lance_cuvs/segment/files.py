"""A segment's folder in the dataset: checking its files, and removing them."""

from __future__ import annotations

import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import NamedTuple

from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.runtime.errors import StorageError
from lance_cuvs.runtime.threads import each_file
from lance_cuvs.segment.format.layout import AUXILIARY_FILE, INDEX_FILE, INDICES

_READ_BYTES = 4 << 20
_STORE_TICK_SECONDS = 1.0
"""How coarse a store's times of last change are."""


class Extent(NamedTuple):
    """A range of a file, with its checksum as it was written. Lance's format has none."""

    offset: int
    length: int
    crc32: int


@dataclass
class SegmentFiles:
    uuid: str = field(default_factory=lambda: str(uuid.uuid4()))
    extents: dict[str, list[Extent]] = field(default_factory=dict)
    """Each file's extents, by file name. They cover the file, in order."""

    listings: dict[str, tuple[int, datetime]] = field(default_factory=dict)
    """The size and the time that an object store gave each large file, by its path."""

    def size(self, name: str) -> int:
        return sum(extent.length for extent in self.extents[name])

    def note_times(self, snapshot: Snapshot) -> None:
        """Note when a store says that the large files were written, so that none is read again.

        A store changes an object only by replacing it, at a new time. To be sure that the time
        would be new, this waits until the store's clock has moved on.
        """
        large = [self._path(name) for name in self.extents if self.size(name) > _READ_BYTES]
        if not (large and snapshot.is_on_a_store):
            return
        with suppress(StorageError):  # without times, the files are read
            listings = snapshot.listed(map(self._path, self.extents))
            noted = {path: listings[path] for path in large if path in listings}
            if noted and _newest(noted) == _newest(listings):
                _await_later_time(snapshot, _newest(noted))
            self.listings = noted

    def fault(self, snapshot: Snapshot) -> str | None:
        """Check the segment's files in that dataset, and say what is wrong, if anything.

        Each is read in full, unless a store lists it just as when it was written.
        """
        with snapshot.guarded(f"check {self._shown(snapshot)}"):
            folder = self.folder(snapshot)
            is_listed = self.listings and snapshot.is_on_a_store
            now = snapshot.listed(map(self._path, self.extents)) if is_listed else {}
            for name, extents in self.extents.items():
                path, written = self._path(name), self.size(name)
                size = now[path][0] if path in now else folder.size(name)
                if size is None:
                    return f"{name} is missing"
                if size != written:
                    return f"{name} has {size:,} bytes instead of {written:,}"
                is_unchanged = path in now and now[path] == self.listings.get(path)
                if not (is_unchanged or are_intact(folder, name, extents)):
                    return f"{name} no longer matches its checksum"
        return None

    def remove(self, snapshot: Snapshot) -> None:
        with snapshot.guarded(f"remove {self._shown(snapshot)}"):
            folder = self.folder(snapshot)
            for name in (INDEX_FILE, AUXILIARY_FILE):
                folder.delete(name)
        if isinstance(folder, storage.LocalFolder):
            with suppress(OSError):  # each goes only if it is empty
                folder.root.rmdir()
                folder.root.parent.rmdir()

    def folder(self, snapshot: Snapshot) -> storage.Folder:
        return snapshot.folder(f"{INDICES}/{self.uuid}")

    def _path(self, name: str) -> str:
        return f"{INDICES}/{self.uuid}/{name}"

    def _write_empty(self, snapshot: Snapshot) -> None:
        with (
            snapshot.guarded(f"write in {storage.shown(snapshot.uri)}"),
            self.folder(snapshot).streamed(INDEX_FILE),
        ):
            pass

    def _shown(self, snapshot: Snapshot) -> str:
        return f"the segment {self.uuid} in {storage.shown(snapshot.uri)}"


_recorded: ContextVar[list[SegmentFiles] | None] = ContextVar("recorded", default=None)


def new_files() -> SegmentFiles:
    files = SegmentFiles()
    if (written := _recorded.get()) is not None:
        written.append(files)
    return files


@contextmanager
def recorded() -> Iterator[list[SegmentFiles]]:
    """Collect every segment folder that this thread begins, even if a signal stops its writer."""
    written: list[SegmentFiles] = []
    token = _recorded.set(written)
    try:
        yield written
    finally:
        _recorded.reset(token)


def require_room(snapshot: Snapshot) -> None:
    """Refuse a dataset that no segment can be written in, before any time is spent on it."""
    with snapshot.guarded(f"write in {storage.shown(snapshot.uri)}"):
        folder = snapshot.folder(INDICES)
        if isinstance(folder, storage.LocalFolder):
            storage.require_writable(folder.root)


def require_writes_taken(snapshot: Snapshot) -> None:
    """Refuse a store that takes no write of ours. Only trying tells, so a dry run cannot."""
    if snapshot.is_on_a_store:
        with _removed_after(probe := SegmentFiles(), snapshot):
            probe._write_empty(snapshot)


@contextmanager
def _removed_after(probe: SegmentFiles, snapshot: Snapshot) -> Iterator[None]:
    try:
        yield
    finally:
        # Keys may allow writing and not deleting. Lance's clean-up then takes the empty file.
        with suppress(StorageError), snapshot.guarded("remove a file"):
            probe.folder(snapshot).delete(INDEX_FILE)


def _await_later_time(snapshot: Snapshot, than: datetime) -> None:
    """Return once the store would give a new file a later time."""
    deadline = time.monotonic() + _STORE_TICK_SECONDS
    with _removed_after(probe := SegmentFiles(), snapshot):
        while time.monotonic() < deadline:
            probe._write_empty(snapshot)
            if any(now > than for _, now in snapshot.listed([probe._path(INDEX_FILE)]).values()):
                return
            time.sleep(_STORE_TICK_SECONDS / 20)


def _newest(listings: dict[str, tuple[int, datetime]]) -> datetime:
    return max(changed for _, changed in listings.values())


def are_intact(folder: storage.Folder, name: str, extents: Sequence[Extent]) -> bool:
    return all(each_file(partial(_is_intact, folder, name), extents))


def _is_intact(folder: storage.Folder, name: str, extent: Extent) -> bool:
    checksum, end = 0, extent.offset + extent.length
    for offset in range(extent.offset, end, _READ_BYTES):
        block = folder.read_range(name, offset, min(_READ_BYTES, end - offset))
        checksum = zlib.crc32(block, checksum)
    return checksum == extent.crc32
