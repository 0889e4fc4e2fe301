"""The only code that makes a version of the user's dataset."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from lance_cuvs import storage
from lance_cuvs.arguments import listed
from lance_cuvs.cli.terminal import Interrupted
from lance_cuvs.errors import (
    InvalidArgumentError,
    InvalidSegmentError,
    StaleDatasetError,
    StorageError,
)
from lance_cuvs.segment.live import ColumnIndexes, live_indexes
from lance_cuvs.segment_output import Segment
from lance_cuvs.source import Snapshot, Source

_ATTEMPTS = 5


@dataclass(frozen=True)
class Committed:
    dataset_uri: str
    dataset_version: int
    column: str
    indexed_rows: int
    """The live rows of the fragments that the index covers, with a vector or without."""
    unindexed_rows: int


def require_no_index(source: Source, snapshot: Snapshot | None = None) -> None:
    """In the source's own version, unless another is given."""
    indexes = ColumnIndexes(snapshot or source.snapshot, source.field_id, source.column.path)
    if indexes.by_name:
        raise InvalidArgumentError(
            f"Column {source.column.path!r} already has the index {min(indexes.by_name)!r}; pass "
            "--rebuild to replace it."
        )


def commit(segment: Segment, source: Source, *, may_replace: bool) -> Committed:
    """Commit on the latest version, and again if another writer gets in between."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        latest = source.snapshot.reopened() or source.snapshot
        if not may_replace:
            require_no_index(source, latest)
        try:
            options = segment.commit_options(latest.dataset)
            with latest.guarded(f"commit the index to {storage.shown(latest.uri)}"):
                latest.dataset.commit_existing_index_segments(**options)
            break
        except (StaleDatasetError, StorageError) as error:
            is_conflict = isinstance(error, StaleDatasetError) or "conflict" in str(error).lower()
            if not (is_conflict and attempts_left):
                raise
    return _coverage(latest.at_version(latest.dataset.version), options)


@contextmanager
def discarding_on_failure(segment: Segment) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        try:
            with suppress(StorageError):  # keep the error that matters
                segment.discard()
        except InvalidSegmentError:
            if isinstance(error, KeyboardInterrupt):
                raise Interrupted("Interrupted, but the index was already committed.") from None
        raise


def _coverage(committed: Snapshot, options: dict[str, Any]) -> Committed:
    """Lance drops fragments from a segment, even all of them, without a word."""
    index = live_indexes(committed).get(options["index_name"])
    entries = options["segments"]
    if index is None or not any(index.segments.get(entry.uuid) for entry in entries):
        claimed = {each for entry in entries for each in entry.fragment_ids}
        raise InvalidSegmentError(
            f"The index in {committed} covers none of the fragments {listed(claimed)}, as the "
            "dataset changed during the commit; repeat the command with --rebuild."
        )
    covered = index.fragment_ids
    with committed.reading():
        fragments = committed.dataset.get_fragments()
        indexed = sum(each.count_rows() for each in fragments if each.fragment_id in covered)
        unindexed = committed.dataset.count_rows() - indexed
    uri = storage.canonical(committed.uri)
    return Committed(uri, committed.version, options["column"], indexed, unindexed)
