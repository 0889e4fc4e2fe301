"""Temporary folders and files, in `TMPDIR`."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.runtime.errors import StorageError

_SHARE_OF_DISK = 0.85
_LAST_WRITE_SECONDS = 0.1
"""The wait after an interrupted call of Lance, whose threads may still be making a file."""


def temporary_room() -> int:
    """Return the bytes that a job may put in `TMPDIR`."""
    with suppress(OSError):  # there may be no temporary folder
        return int(_SHARE_OF_DISK * shutil.disk_usage(tempfile.gettempdir()).free)
    return 0


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Lend a folder in `TMPDIR` and remove it afterwards, even if a signal interrupts that."""
    folder = tempfile.mkdtemp(prefix="lance-cuvs-")
    try:
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except KeyboardInterrupt:
        time.sleep(_LAST_WRITE_SECONDS)
        shutil.rmtree(folder, ignore_errors=True)
        raise


def array_in_file(
    what: str, shape: tuple[int, int], dtype: np.dtype[Any], remedy: str
) -> NDArray[Any]:
    """Return an array backed by a nameless temporary file, which goes with it or the process."""
    try:
        with tempfile.TemporaryFile(prefix="lance-cuvs-") as file:
            # Or a full disk would end the process, at some write to the mapping.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, shape[0] * shape[1] * dtype.itemsize)
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
    except OSError as error:
        raise StorageError(
            f"Cannot keep {what} in {tempfile.gettempdir()} ({error.strerror}); set TMPDIR to a "
            f"folder with more room, or {remedy}."
        ) from error
