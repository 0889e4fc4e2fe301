"""Calling the caller's commit function, and finding out what came of it.

Files may go only when no version has them and none can get them: a store can apply a request
late, and Lance commits a segment that has no files.
"""

from __future__ import annotations

from collections import UserList
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NoReturn

import lance
from lance.commit import CommitConflictError

from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.lance_io.internals import committed_ns
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.runtime.errors import InvalidArgumentError, StaleDatasetError, StorageError
from lance_cuvs.segment.live import version_with

Commit = Callable[..., object]
"""The caller's function, called as `commit(dataset, index_name=..., column=..., segments=...)`."""

_NOT_COMMITTED = "Nothing was committed, so the dataset is as it was. Repeat the call."
_COMMITTED = "The index was already committed."
_UNKNOWN = (
    "The outcome of the commit is unknown, as the store may yet apply it. Either index serves "
    "searches, and the new files are kept. Repeat the call."
)


class EmptyCommitError(StaleDatasetError):
    """The segments were committed, but another writer had just taken all their rows."""


class CommitFailed(Exception):
    """Carries the commit function's own `error` past our retries, whatever its class."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Committer:
    """Makes the commits of one call of `maintain_index`."""

    def __init__(self, commit: Commit, handle: lance.LanceDataset | None) -> None:
        """`handle` is the caller's open dataset, if any, which knows its catalogue and its lock."""
        self._commit, self._handle = commit, handle
        self.needed: set[str] = set()
        """The UUIDs of the segments that a version has, or may yet get."""
        self.outcome = _NOT_COMMITTED
        """What has become of the dataset so far, as a note for an exception."""

    def commit(self, snapshot: Snapshot, options: dict[str, Any]) -> OpenIndex:
        """Commit on that version, and return the index as the new version has it.

        Raises `StaleDatasetError` if another writer's commit conflicts.
        """
        dataset, segments = self._handle_at(snapshot), _Segments(options["segments"])
        uuids, before = {each.uuid for each in options["segments"]}, (self.needed, self.outcome)
        self.needed, self.outcome = self.needed | uuids, _UNKNOWN
        error = None
        try:
            self._commit(dataset, **{**options, "segments": segments})
        except BaseException as raised:
            error = raised
        if not segments.were_read:
            self.needed, self.outcome = before
        if error and not isinstance(error, CommitConflictError):
            self._fail(error, snapshot, uuids)

        # Even after a conflict: a request that was sent twice can conflict with itself.
        if landed := self._find_landed(snapshot, uuids):
            index = OpenIndex.open(landed, None, options["index_name"], None)
            # Lance drops fragments from a segment, even all of them, without a word.
            if not any(index.segment_rows.get(uuid) for uuid in uuids):
                raise EmptyCommitError(f"The new segments cover nothing in {landed}.")
            return index
        if error:
            self.needed, self.outcome = before
            raise StaleDatasetError(f"Another writer's commit conflicts with one on {snapshot}.")
        raise InvalidArgumentError(
            "The commit function returned, but no version has the new index; it must call "
            "dataset.commit_existing_index_segments(**options), or raise to refuse."
        )

    def _fail(self, error: BaseException, snapshot: Snapshot, uuids: set[str]) -> NoReturn:
        """Find out what can be known of the outcome, and pass the function's exception on."""
        with suppress(StorageError, KeyboardInterrupt):
            is_sent = self.outcome == _UNKNOWN and not self._find_landed(snapshot, uuids)
            # Lance reports a conflict with a clean-up as a missing file.
            if is_sent and isinstance(error, OSError) and not snapshot.reopened(snapshot.version):
                raise StaleDatasetError(f"{snapshot} was cleaned up during the commit.")
        raise CommitFailed(error) if isinstance(error, Exception) else error

    def _handle_at(self, snapshot: Snapshot) -> lance.LanceDataset:
        """Return a handle at the version that the segments were checked against."""
        if self._handle is None:
            return snapshot.at_version(snapshot.version).dataset  # a copy, as a commit moves it
        with snapshot.guarded(f"open {snapshot}"):
            self._handle.checkout_latest()
            is_there = self._handle.version == snapshot.version
            handle = self._handle if is_there else self._handle.checkout_version(snapshot.version)
        if committed_ns(handle) != snapshot.committed_ns:
            raise StaleDatasetError(f"The dataset was recreated after {snapshot}.")
        return handle

    def _find_landed(self, snapshot: Snapshot, uuids: set[str]) -> Snapshot | None:
        """Return a later version that has the segments, or None. Only the store is believed."""
        latest = snapshot.reopened()
        version = latest and version_with(latest, uuids, after=snapshot.version)
        if not (latest and version):
            return None
        self.outcome = _COMMITTED
        return latest.at_version(version)


class _Segments(UserList[lance.Index]):
    """A commit's entries, which note if they were read. Unread, they cannot have been sent."""

    were_read = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("data", "__dict__"):
            self.were_read = True
        return super().__getattribute__(name)

    def __init__(self, entries: Iterable[lance.Index] = ()) -> None:
        self.data = list(entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)
