"""A file's checksum: SHA-256 over the SHA-256 of each block, so that threads can share it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lance_cuvs.artifact.records import StoredFile
from lance_cuvs.lance_io.storage import Folder, LocalFolder
from lance_cuvs.runtime.threads import each_block

BLOCK_BYTES = 4 << 20


def of_bytes(name: str, data: bytes) -> StoredFile:
    view = memoryview(data)
    checksum = _checksum(lambda offset, length: view[offset : offset + length], len(data))
    return StoredFile(name, len(data), checksum)


def of_path(name: str, path: Path) -> StoredFile:
    size = path.stat().st_size
    read = partial(LocalFolder(path.parent).read_range, path.name)
    return StoredFile(name, size, _checksum(read, size))


def fault(folder: Folder, file: StoredFile, *, threaded: bool = True) -> str | None:
    """Say what is wrong with a stored file, if anything. Each thread takes memory for a block."""
    size = folder.size(file.name)
    if size is None:
        return f"{file.name} is missing"
    if size != file.size:
        change = "truncated" if size < file.size else "altered"
        return f"{file.name} is {change}, with {size:,} bytes instead of {file.size:,}"
    if _checksum(partial(folder.read_range, file.name), size, threaded) != file.checksum:
        return f"{file.name} is altered, and no longer matches its checksum"
    return None


def _checksum(
    read: Callable[[int, int], bytes | memoryview], size: int, threaded: bool = True
) -> str:
    def digest(offset: int) -> bytes:
        return hashlib.sha256(read(offset, min(BLOCK_BYTES, size - offset))).digest()

    offsets = range(0, max(size, 1), BLOCK_BYTES)
    if len(offsets) <= 2 or not threaded:  # other threads would keep the memory, and save little
        return hashlib.sha256(b"".join(map(digest, offsets))).hexdigest()
    with each_block(digest, offsets) as digests:
        return hashlib.sha256(b"".join(digests)).hexdigest()
