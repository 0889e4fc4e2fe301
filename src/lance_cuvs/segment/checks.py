"""The checks before a commit: what Lance would accept silently, or refuse with no way forward."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from lance import LanceOperation

from lance_cuvs import storage
from lance_cuvs.arguments import listed
from lance_cuvs.arrays import to_matrix
from lance_cuvs.errors import InvalidSegmentError, StaleDatasetError
from lance_cuvs.model import Model
from lance_cuvs.segment import layout
from lance_cuvs.segment.live import ColumnIndexes, LiveIndex
from lance_cuvs.segment.written import WrittenSegment
from lance_cuvs.source import Snapshot
from lance_cuvs.source.column import path_of

_BUILD_AGAIN = "build it again, with training=segment.training to keep the model"
# Lance carries an index commit past these, and leaves the rows that they touched unindexed.
_ROW_CHANGES = (LanceOperation.Append, LanceOperation.Delete, LanceOperation.Update)
_SCHEMA_CHANGES = (LanceOperation.Merge, LanceOperation.Project)


@dataclass(frozen=True)
class CommitPlan:
    column: str
    """Its name in the handle's version."""
    coverage: list[set[int]]
    """The fragments that each segment may claim. Empty for one that has nothing left to cover."""
    taken_over: set[int]
    """Fragments that the live index has gained meanwhile. It cannot be replaced without them."""
    index_concerns: list[str]
    staleness: list[str]


def plan_commit(handle: Snapshot, name: str, segments: Sequence[WrittenSegment]) -> CommitPlan:
    """Raise unless committing `segments` under `name`, on that handle, gives a right index."""
    _require_siblings(segments)
    latest = _latest_of(handle)
    for segment in segments:
        _require_uncommitted_files(segment, handle, latest)
    field_id = segments[0].provenance.field_id
    column = path_of(handle.dataset.lance_schema, field_id)
    coverage = [segment.provenance.current_in(handle) for segment in segments]
    covered = set().union(*coverage)
    if column is None or not covered:
        raise _covers_nothing(handle)
    if latest.version != handle.version:
        lasting = covered & set().union(*(each.provenance.current_in(latest) for each in segments))
        if not lasting:
            raise _covers_nothing(latest)
        _require_rebase(handle, latest, name, covered - lasting)
    indexes = ColumnIndexes(handle, field_id, column)
    live = indexes.by_name.get(indexes.name_for(name))
    encoded = set().union(*(each.provenance.fragment_ids for each in segments))
    skipped = set().union(*(each.provenance.other_fragment_ids for each in segments)) - encoded
    taken_over = _taken_over(live, segments[0].model, covered, skipped) if live else set()
    uncovered = set(handle.dataset.fragment_ids()) - covered - taken_over - skipped
    staleness = _staleness(encoded - covered, uncovered)
    extends = live is not None and bool(live.fragment_ids - covered - taken_over)
    concerns = [
        *ColumnIndexes(latest, field_id, column).rivalry(name),
        *_mixed_models(handle, segments, live if extends else None),
    ]
    return CommitPlan(column, coverage, taken_over, concerns, staleness)


def _require_siblings(segments: Sequence[WrittenSegment]) -> None:
    for one, other in combinations(segments, 2):
        pair = f"Segments {one.files.uuid} and {other.files.uuid}"
        if one.provenance.field_id != other.provenance.field_id:
            raise InvalidSegmentError(f"{pair} are for different columns; commit them apart.")
        kinds = [_kind(each.model) for each in (one, other)]
        if kinds[0] != kinds[1]:
            raise InvalidSegmentError(
                f"{pair} are {' and '.join(kinds)}; build all the segments of an index with one "
                "model, passed as training."
            )
        if shared := one.provenance.fragment_ids & other.provenance.fragment_ids:
            raise InvalidSegmentError(
                f"{pair} both cover the fragments {listed(shared)}; commit only segments with "
                "disjoint fragment_ids together."
            )


def _kind(model: Model) -> str:
    return f"{model.quantizer.index_type} for {model.metric} distance"


def _latest_of(handle: Snapshot) -> Snapshot:
    """An open handle keeps its manifest, and would commit to whatever is at its path by now."""
    latest = handle.reopened()
    if latest is None:
        raise InvalidSegmentError(
            f"There is no dataset at {storage.shown(handle.uri)} any more; open it where it is now."
        )
    stored = latest if latest.version == handle.version else handle.reopened(handle.version)
    if stored is None or stored.committed_ns != handle.committed_ns:
        raise StaleDatasetError(
            f"The dataset is open at {handle}, which was cleaned up, or went when the dataset was "
            "recreated; open it again with lance.dataset(), and repeat this call."
        )
    return latest


def _require_uncommitted_files(segment: WrittenSegment, handle: Snapshot, latest: Snapshot) -> None:
    uuid = segment.files.uuid
    if fault := segment.files.fault(handle):
        raise InvalidSegmentError(
            f"Segment {uuid} is not intact in {storage.shown(handle.uri)}: {fault}. If it was "
            "built for another dataset or branch, commit it there. If it was discarded, cleaned "
            f"up or damaged, or the dataset was recreated, {_BUILD_AGAIN}."
        )
    if segment.is_in(latest):
        raise InvalidSegmentError(f"Segment {uuid} is already committed in {latest}.")
    if handle.version < segment.provenance.version <= latest.version:
        raise _stale(handle, f"the segment was built from version {segment.provenance.version}")
    if segment.provenance.version > latest.version:
        raise _covers_nothing(latest)


def _require_rebase(handle: Snapshot, latest: Snapshot, name: str, changed: set[int]) -> None:
    """Lance commits on top of the latest version, if what happened since allows."""
    operations = latest.operations_after(handle.version)
    for version, operation in enumerate(operations, handle.version + 1):
        if not _can_pass(operation, name, changed):
            raise _stale(handle, f"the change in version {version} stands in the way of the commit")


def _can_pass(operation: Any, name: str, changed: set[int]) -> bool:
    if isinstance(operation, LanceOperation.CreateIndex):
        names = {each.name for each in (*operation.new_indices, *operation.removed_indices)}
        return name not in names
    if isinstance(operation, _SCHEMA_CHANGES):
        return not changed
    return isinstance(operation, (*_ROW_CHANGES, LanceOperation.UpdateConfig))


def _taken_over(live: LiveIndex, model: Model, covered: set[int], skipped: set[int]) -> set[int]:
    """Lance replaces a live segment only as a whole, and keeps those that we do not touch.

    `skipped` are the fragments that the caller's `fragment_ids` left out.
    """
    if not skipped & live.fragment_ids:
        return live.fragment_ids - covered
    touched = set().union(*(ids for ids in live.segments.values() if ids & covered))
    if orphans := touched & skipped:
        raise InvalidSegmentError(
            f"This would replace a part of the index {live.name!r} that also covers the fragments "
            f"{listed(orphans)}. Build a segment for those too, and commit all at once with "
            "first.commit_options(dataset, second, ...); or build without fragment_ids."
        )
    index_type, metric = model.quantizer.index_type, model.metric
    if (live.index_type, live.metric) != (index_type, metric):
        raise InvalidSegmentError(
            f"The index {live.name!r} is {live.index_type} for {live.metric} distance, and cannot "
            f"take a segment of {index_type} for {metric}; to replace it, leave out "
            "fragment_ids."
        )
    return touched - covered


def _has_model(handle: Snapshot, live: LiveIndex, model: Model) -> bool:
    """Whether the index has these centroids, and the same bounds or rotation."""
    with handle.reading(f"the index {live.name!r} of "):
        centroids = to_matrix("centroids", handle.dataset.centroids(index_name=live.name))[0]
        if not np.array_equal(centroids, model.centroids):
            return False
        folder = handle.folder(f"{layout.INDICES}/{min(live.segments)}")
        if folder.size(layout.AUXILIARY_FILE) is None:  # a shallow clone's is in its base
            return True
        schema = folder.open_reader(layout.AUXILIARY_FILE, ["_rowid"]).metadata().schema
    return layout.describes(schema.metadata, model)


def _mixed_models(
    handle: Snapshot, segments: Sequence[WrittenSegment], extended: LiveIndex | None
) -> list[str]:
    first, *others = (each.model for each in segments)
    if all(first.fingerprint() == other.fingerprint() for other in others) and (
        extended is None or _has_model(handle, extended, first)
    ):
        return []
    return [
        "The index will have segments with different models. Searches will be right, but Lance "
        "cannot merge such segments; build them all with one model, passed as training."
    ]


def _staleness(lost: set[int], uncovered: set[int]) -> list[str]:
    if not (lost and uncovered):
        return []
    return [
        f"The fragments {listed(lost)} were compacted, rewritten or deleted after "
        f"they were encoded. The fragments {listed(uncovered)} stay unindexed, and are searched "
        "by brute force, until optimize_indices or another segment covers them."
    ]


def _stale(handle: Snapshot, cause: str) -> StaleDatasetError:
    return StaleDatasetError(
        f"The dataset is open at {handle}, but {cause}. The segment is kept: call "
        "dataset.checkout_latest(), and repeat this call."
    )


def _covers_nothing(snapshot: Snapshot) -> InvalidSegmentError:
    return InvalidSegmentError(
        f"The segment would cover nothing in {snapshot}: its rows were all compacted, overwritten "
        "or deleted, its column was replaced, or this is another or a recreated dataset. Discard "
        f"it, and {_BUILD_AGAIN}."
    )
