"""A segment's folder in the dataset: checking its files, and removing them."""

from __future__ import annotations

import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.runtime.threads import each_file
from lance_cuvs.segment.format.layout import AUXILIARY_FILE, INDEX_FILE, INDICES

_READ_BYTES = 4 << 20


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

    def fault(self, snapshot: Snapshot) -> str | None:
        """Read the segment's files in that dataset in full, and say what is wrong, if anything."""
        with snapshot.guarded(f"check {self._shown(snapshot)}"):
            folder = self.folder(snapshot)
            for name, extents in self.extents.items():
                size, written = folder.size(name), sum(extent.length for extent in extents)
                if size is None:
                    return f"{name} is missing"
                if size != written:
                    return f"{name} has {size:,} bytes instead of {written:,}"
                if not are_intact(folder, name, extents):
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


def are_intact(folder: storage.Folder, name: str, extents: Sequence[Extent]) -> bool:
    return all(each_file(partial(_is_intact, folder, name), extents))


def _is_intact(folder: storage.Folder, name: str, extent: Extent) -> bool:
    checksum, end = 0, extent.offset + extent.length
    for offset in range(extent.offset, end, _READ_BYTES):
        block = folder.read_range(name, offset, min(_READ_BYTES, end - offset))
        checksum = zlib.crc32(block, checksum)
    return checksum == extent.crc32
