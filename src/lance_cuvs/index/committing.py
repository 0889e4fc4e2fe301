"""The only code that commits an index to the user's dataset, or first to a scratch clone of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lance.commit import CommitConflictError

from lance_cuvs.cli.terminal import Interrupted
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.runtime.errors import StaleDatasetError, StorageError
from lance_cuvs.segment.format.layout import AUXILIARY_FILE, INDEX_FILE, INDICES
from lance_cuvs.segment.live import version_with

_UNKNOWN = (
    "The outcome of the commit is unknown, as the store may yet apply it. Either index serves "
    "searches, and the new files are kept. Repeat the command."
)


class EmptyCommitError(StaleDatasetError):
    """The segments were committed, but another writer had just taken all their rows."""


def commit(snapshot: Snapshot, options: dict[str, Any], needed: set[str]) -> OpenIndex:
    """Return the index in the new version. Raises `StaleDatasetError` if another writer won.

    `needed` gains the UUIDs of the segments, for as long as a version has them or may get them.
    """
    uuids, before = {entry.uuid for entry in options["segments"]}, set(needed)
    handle = snapshot.at_version(snapshot.version).dataset  # a commit moves its handle
    try:
        needed |= uuids
        doing = f"commit the index to {storage.shown(snapshot.uri)}"
        with snapshot.guarded(doing), suppress(CommitConflictError):
            handle.commit_existing_index_segments(**options)
        # A request that was sent twice can conflict with itself.
        version = handle.version if handle.version > snapshot.version else _landed(snapshot, uuids)
    except (StorageError, KeyboardInterrupt) as error:
        version = _version_despite(error, snapshot, uuids)
    if version is None:
        needed &= before
        raise StaleDatasetError(f"Another writer's commit conflicts with one on {snapshot}.")
    index = OpenIndex.open(snapshot.at_version(version), None, options["index_name"], None)
    # Lance drops fragments from a segment, even all of them, without a word.
    if not any(index.segment_rows.get(uuid) for uuid in uuids):
        raise EmptyCommitError(f"The new segments cover nothing in {index.source.snapshot}.")
    return index


def _version_despite(error: BaseException, snapshot: Snapshot, uuids: set[str]) -> int:
    """The version that a failed or interrupted commit made, if it shows by now."""
    version = None
    with suppress(StorageError, KeyboardInterrupt):
        version = _landed(snapshot, uuids)
    if isinstance(error, KeyboardInterrupt):
        outcome = "The index was already committed." if version else _UNKNOWN
        raise Interrupted(f"Interrupted. {outcome}") from None
    if version is None:
        raise StorageError(f"{str(error).rstrip('.')}. {_UNKNOWN}") from None
    return version


def _landed(snapshot: Snapshot, uuids: set[str]) -> int | None:
    latest = snapshot.reopened()
    return version_with(latest, uuids, after=snapshot.version) if latest else None


@contextmanager
def rehearsed(snapshot: Snapshot, options: dict[str, Any]) -> Iterator[OpenIndex]:
    """The index as that commit would make it. Lance searches only what has been committed."""
    with storage.scratch_folder() as scratch:
        root = scratch / "clone.lance"
        with snapshot.guarded(f"try the index on a clone of {snapshot}"):
            clone = snapshot.dataset.shallow_clone(root, snapshot.version)
            for entry in options["segments"]:
                _lend_files(snapshot, f"{INDICES}/{entry.uuid}", root)
            # The clone has no earlier version for Lance to compare the fragments with.
            entries = [replace(each, dataset_version=clone.version) for each in options["segments"]]
            clone.commit_existing_index_segments(**{**options, "segments": entries})
        yield OpenIndex.open(clone, None, options["index_name"], None)


def _lend_files(snapshot: Snapshot, name: str, root: Path) -> None:
    folder = snapshot.folder(name)
    (root / name).mkdir(parents=True)
    for file in (INDEX_FILE, AUXILIARY_FILE):
        if isinstance(folder, storage.LocalFolder):
            os.symlink(folder.root / file, root / name / file)
        else:
            folder.copy_out(file, root / name / file)
