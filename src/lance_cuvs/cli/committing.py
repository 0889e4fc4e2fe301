"""The only code that commits an index to the user's dataset, or first to a scratch clone of it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lance_cuvs import storage
from lance_cuvs.errors import StaleDatasetError, StorageError
from lance_cuvs.index_format.layout import AUXILIARY_FILE, INDEX_FILE, INDICES
from lance_cuvs.lance_internals import is_commit_conflict
from lance_cuvs.source import Snapshot
from lance_cuvs.upkeep.index import OpenIndex

CommitOptions = dict[str, Any]


class EmptyCommitError(StaleDatasetError):
    """The segments were committed, but another writer had just taken all their rows."""


def commit(snapshot: Snapshot, options: CommitOptions) -> OpenIndex:
    """Return the index in the new version. Raises `StaleDatasetError` if another writer won."""
    handle = snapshot.at_version(snapshot.version).dataset  # a commit moves its handle
    try:
        with snapshot.guarded(f"commit the index to {storage.shown(snapshot.uri)}"):
            handle.commit_existing_index_segments(**options)
    except StorageError as error:
        if is_commit_conflict(error):
            raise StaleDatasetError(str(error)) from None
        raise
    index = OpenIndex.open(snapshot.at_version(handle.version), None, options["index_name"], None)
    # Lance drops fragments from a segment, even all of them, without a word.
    if not any(index.segment_rows.get(entry.uuid) for entry in options["segments"]):
        raise EmptyCommitError(f"The new segments cover nothing in {index.source.snapshot}.")
    return index


@contextmanager
def rehearsed(snapshot: Snapshot, options: CommitOptions) -> Iterator[OpenIndex]:
    """The index as that commit would make it. Lance searches only what has been committed."""
    with tempfile.TemporaryDirectory(prefix="lance-cuvs-") as scratch:
        root = Path(scratch, "clone.lance")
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
