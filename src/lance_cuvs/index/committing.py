"""Calling the caller's commit function, and finding out what came of it.

Files may go only when no version has them and none can get them: a store can apply a request
late, and Lance commits a segment that has no files.
"""

from __future__ import annotations

import threading
from collections import UserList
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import lance
from lance.commit import CommitConflictError

from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.lance_io.internals import committed_ns
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.runtime.errors import InvalidArgumentError, StaleDatasetError, StorageError
from lance_cuvs.segment.history import has_conflict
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
        """`handle` is a copy of the caller's own, which knows its catalog and its lock."""
        self._commit, self._handle = commit, handle
        self.needed: set[str] = set()
        """The UUIDs of the segments that a version has, or may yet get."""
        self.outcome = _NOT_COMMITTED
        """What has become of the dataset so far, as a note for an exception."""

    def commit(self, snapshot: Snapshot, options: dict[str, Any]) -> OpenIndex:
        """Commit on that version, and return the index as the new version has it.

        Raises `StaleDatasetError` if another writer's commit conflicts.
        """
        segments = _Segments(options["segments"])
        dataset = self._handle_at(snapshot, segments)
        uuids, before = {each.uuid for each in options["segments"]}, (self.needed, self.outcome)
        self.needed, self.outcome = self.needed | uuids, _UNKNOWN
        error = None
        try:
            self._commit(dataset, **{**options, "segments": segments})
        except BaseException as raised:
            error = raised
        if is_unread := segments.withdraw_if_unread():
            self.needed, self.outcome = before
        if error is not None and not isinstance(error, CommitConflictError):
            if not is_unread:
                error = self._after_failure(error, snapshot, uuids)
            raise CommitFailed(error) if isinstance(error, Exception) else error

        # Even after a conflict: a request that was sent twice can conflict with itself.
        if landed := self._find_landed(snapshot, uuids):
            index = OpenIndex.open(landed, None, options["index_name"], None)
            # Lance drops fragments from a segment, even all of them, without a word.
            if not any(index.segment_rows.get(uuid) for uuid in uuids):
                raise EmptyCommitError(f"The new segments cover nothing in {landed}.")
            return index
        if error is not None:
            # Lance's own conflict is final. After ours, an earlier request may still be under way.
            if not segments.are_withdrawn or _cannot_land(snapshot, options):
                self.needed, self.outcome = before
            raise StaleDatasetError(f"Another writer's commit conflicts with one on {snapshot}.")
        raise InvalidArgumentError(
            "The commit function returned, but no version has the new index; it must call "
            "dataset.commit_existing_index_segments(**options), or raise to refuse."
        )

    def _after_failure(
        self, error: BaseException, snapshot: Snapshot, uuids: set[str]
    ) -> BaseException:
        """Look for a commit that may have been sent, and return the error for the caller."""
        with suppress(StorageError, KeyboardInterrupt):
            is_absent = not self._find_landed(snapshot, uuids)
            # Lance reports a conflict with a clean-up as a missing file.
            if is_absent and isinstance(error, OSError) and not snapshot.reopened(snapshot.version):
                raise StaleDatasetError(f"{snapshot} was cleaned up during the commit.")
        text = snapshot.redacted(str(error))  # a store's reply can quote a key
        return error if text == str(error) else StorageError(f"Could not commit the index: {text}")

    def _handle_at(self, snapshot: Snapshot, segments: _Segments) -> lance.LanceDataset:
        """Return a handle of its own at the version that the segments were checked against.

        Lance looks for conflicts only since the handle's version. So if the function moves the
        handle on before it commits, the segments are withdrawn, which counts as a conflict.
        """
        origin = snapshot.dataset if self._handle is None else self._handle
        with snapshot.guarded(f"open {snapshot}"):
            handle = origin.checkout_version(snapshot.version)
        if committed_ns(handle) != snapshot.committed_ns:
            raise StaleDatasetError(f"The dataset was recreated after {snapshot}.")

        def checkout_latest() -> None:
            before = handle.version
            type(handle).checkout_latest(handle)
            if snapshot.version == before != handle.version:
                segments.are_withdrawn = True

        handle.checkout_latest = checkout_latest
        return handle

    def _find_landed(self, snapshot: Snapshot, uuids: set[str]) -> Snapshot | None:
        """Return a later version that has the segments, or None. Only the store is believed."""
        latest = snapshot.reopened()
        version = latest and version_with(latest, uuids, after=snapshot.version)
        if not (latest and version):
            return None
        self.outcome = _COMMITTED
        return latest.at_version(version)


def _cannot_land(snapshot: Snapshot, options: dict[str, Any]) -> bool:
    latest = snapshot.reopened() or snapshot
    fragment_ids = set().union(*(each.fragment_ids for each in options["segments"]))
    return has_conflict(latest, snapshot.version, options["index_name"], fragment_ids)


class _Segments(UserList[lance.Index]):
    """A commit's entries, as a list that knows whether it was read and can be withdrawn.

    Entries that nobody has read, and that nobody can read any more, will never reach a store.
    """

    def __init__(self, entries: Iterable[lance.Index] = ()) -> None:
        self._entries, self._lock = list(entries), threading.Lock()
        self._were_read = self.are_withdrawn = False

    @property
    def data(self) -> list[lance.Index]:  # type: ignore[override]
        with self._lock:
            if self.are_withdrawn:
                raise CommitConflictError("These segments can no longer be committed.")
            self._were_read = True
        return self._entries

    def withdraw_if_unread(self) -> bool:
        with self._lock:
            self.are_withdrawn |= not self._were_read
            return not self._were_read

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(self._entries)

    def __copy__(self) -> list[lance.Index]:  # type: ignore[override]
        return list(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)
