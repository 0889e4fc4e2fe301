"""One build at a time in a directory, without a killed build blocking the next.

On a disk that is `flock`, so builds on several hosts need a file system that shares locks. On an
object store it is a lease, and two builds that start together may both refuse. A build that stalls
between its last check and its commit can still write its version file; if that does not belong to
the manifest, loading refuses the artifact as damaged.
"""

from __future__ import annotations

import errno
import fcntl
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from lance_cuvs.artifact.root import LEASES, LOCK, Root
from lance_cuvs.runtime.errors import ArtifactConflictError, StorageError

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 6.0
"""The time without a beat after which a lease is taken to belong to a killed build."""
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

Confirm = Callable[[], None]
"""A function that raises unless the lock is still ours."""


def locked(root: Root) -> AbstractContextManager[Confirm]:
    return _leased(root) if root.path is None else _flocked(root, root.path / LOCK)


@contextmanager
def _flocked(root: Root, path: Path) -> Iterator[Confirm]:
    """Hold an `flock`, which excludes other threads too, and ends with its process."""

    def held() -> bool:
        try:
            return os.path.samestat(os.fstat(file.fileno()), path.stat())
        except FileNotFoundError:
            return False

    def confirm() -> None:
        if not held():
            raise _lost(root)

    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _busy(root) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            path.unlink(missing_ok=True)
            raise StorageError(
                f"The file system of {root.shown} has no locks, which keep two builds apart; mount "
                "it with them (on Lustre, the option flock), or keep the artifact on another file "
                "system or an object store."
            ) from None
        # The last holder may have unlinked the file between our opening and locking it.
        if not held():
            raise _busy(root)
        try:
            yield confirm
        finally:
            with suppress(OSError):
                if held():
                    path.unlink()


@contextmanager
def _leased(root: Root) -> Iterator[Confirm]:
    """Hold a lease. Each build writes its own before it looks, so one of two sees the other."""
    lease, stop = f"{LEASES}/{secrets.token_hex(8)}", threading.Event()

    def beat() -> None:
        # In a file of its own, or a beat would bring back a lease that was taken away.
        for number in count():
            if stop.wait(BEAT_SECONDS):
                return
            with suppress(StorageError), root.guarded("renew the lease on"):
                root.write(f"{lease}.beat", str(number).encode())

    def confirm() -> None:
        if root.folder.size(lease) is None:
            raise _lost(root)

    def withdraw() -> None:
        stop.set()
        heart.join()
        # A lease left behind only costs the next build a wait, so keep the error that matters.
        with suppress(StorageError), root.guarded("release"):
            root.folder.delete(lease)
            root.folder.delete(f"{lease}.beat")

    heart = threading.Thread(target=beat, name="lance-cuvs-lease", daemon=True)
    root.write(lease, b"lease")
    heart.start()
    with ExitStack() as stack:
        stack.callback(withdraw)
        _outwait(root, {name for name in root.folder.names(LEASES) if not name.startswith(lease)})
        confirm()
        yield confirm


def _outwait(root: Root, files: set[str]) -> None:
    """Refuse if another lease beats; otherwise revoke it, which stops a merely stalled holder."""
    leases = {name for name in files - {LEASES} if not name.endswith(".beat")}
    beats = {lease: root.folder.read(f"{lease}.beat") for lease in leases}
    deadline = time.monotonic() + SILENCE_SECONDS
    while leases and time.monotonic() < deadline:
        time.sleep(BEAT_SECONDS / 4)
        leases &= set(root.folder.names(LEASES))
        if any(root.folder.read(f"{lease}.beat") not in (None, beats[lease]) for lease in leases):
            raise _busy(root)
    root.delete(files)


def _busy(root: Root) -> ArtifactConflictError:
    return ArtifactConflictError(
        f"Another build is writing to {root.shown}; wait for it, or choose another directory."
    )


def _lost(root: Root) -> ArtifactConflictError:
    return ArtifactConflictError(
        f"This build lost its lock on {root.shown}, which was removed or taken over by another "
        "build; run the call again once that has ended."
    )
