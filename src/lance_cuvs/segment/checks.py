"""The checks before a commit: what Lance would accept silently, or refuse with no way forward."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from lance import LanceOperation

from lance_cuvs import storage
from lance_cuvs.arguments import listed
from lance_cuvs.errors import InvalidSegmentError, StaleDatasetError
from lance_cuvs.model import Model
from lance_cuvs.segment.live import ColumnIndexes, LiveIndex
from lance_cuvs.segment.stored import StoredSegment
from lance_cuvs.segment.written import WrittenSegment
from lance_cuvs.source import Snapshot
from lance_cuvs.source.column import path_of

_BUILD_AGAIN = "build it again, with training=segment.training to keep the model"
_UPDATE_AGAIN = "call update_segment again, on the latest version"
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


def plan_commit(
    handle: Snapshot, name: str, segments: Sequence[WrittenSegment], *, catch_up: bool
) -> CommitPlan:
    """Raise unless committing `segments` under `name`, on that handle, gives a right index.

    With `catch_up`, whatever else the commit would leave unindexed is taken over too.
    """
    _require_siblings(segments)
    latest, first = _latest_of(handle), segments[0]
    for segment in segments:
        _require_uncommitted_files(segment, handle, latest)
    field_id = first.provenance.field_id
    column = path_of(handle.dataset.lance_schema, field_id)
    coverage = [segment.provenance.current_in(handle) for segment in segments]
    covered = set().union(*coverage)
    if column is None or not (covered or (catch_up and _is_same_table(first, handle))):
        raise _covers_nothing(first, handle)
    if latest.version != handle.version:
        lasting = covered & set().union(*(each.provenance.current_in(latest) for each in segments))
        if not (lasting or catch_up):
            raise _covers_nothing(first, latest)
        _require_rebase(handle, latest, name, covered - lasting)
    indexes = ColumnIndexes(handle, field_id, column)
    live = indexes.by_name.get(indexes.name_for(name))
    encoded = set().union(*(each.provenance.fragment_ids for each in segments))
    skipped = set().union(*(each.provenance.other_fragment_ids for each in segments)) - encoded
    if first.is_update:
        taken_over = _beside_update(handle, live, first, covered, skipped)
    else:
        taken_over = _taken_over(live, first.model, covered, skipped) if live else set()
    kept = live.fragment_ids - covered - taken_over if live else set()
    uncovered = set(handle.dataset.fragment_ids()) - covered - taken_over - skipped - kept
    if catch_up:
        taken_over, uncovered = taken_over | uncovered, set()
    if not (covered or taken_over):
        raise _covers_nothing(first, handle)
    concerns = []
    if not first.is_update:
        concerns += ColumnIndexes(latest, field_id, column).rivalry(name)
        concerns += _mixed_models(handle, segments, live if kept else None)
    staleness = _staleness(encoded - covered, uncovered)
    return CommitPlan(column, coverage, taken_over, concerns, staleness)


def _is_same_table(segment: WrittenSegment, handle: Snapshot) -> bool:
    """Whether its rows went in a way that leaves the model of use, such as a compaction."""
    operations = handle.operations_after(segment.provenance.version)
    return handle.version > segment.provenance.version and not any(
        isinstance(each, LanceOperation.Overwrite) for each in operations
    )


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
            f"up or damaged, or the dataset was recreated, {_remedy(segment)}."
        )
    if segment.is_in(latest):
        raise InvalidSegmentError(f"Segment {uuid} is already committed in {latest}.")
    if handle.version < segment.provenance.version <= latest.version:
        raise _stale(handle, f"the segment was built from version {segment.provenance.version}")
    if segment.provenance.version > latest.version:
        raise _covers_nothing(segment, latest)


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
    touched = _touched(live, covered)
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


def _beside_update(
    handle: Snapshot,
    live: LiveIndex | None,
    update: WrittenSegment,
    covered: set[int],
    skipped: set[int],
) -> set[int]:
    """As `_taken_over`. An update must not bring back a model that a rebuild has replaced."""
    if live and _has_model(handle, live, update.model):
        touched = _touched(live, covered)
        if not touched & skipped:
            return touched - covered
    raise InvalidSegmentError(
        f"The index was rebuilt, merged or dropped between the update and {handle}. Discard the "
        f"segment, and {_UPDATE_AGAIN}."
    )


def _touched(live: LiveIndex, covered: set[int]) -> set[int]:
    parts = (each.fragment_ids for each in live.segments.values())
    return set().union(*(ids for ids in parts if ids & covered))


def _has_model(handle: Snapshot, live: LiveIndex, model: Model) -> bool:
    stored = (StoredSegment(handle, each.uuid, each.base_id) for each in live.segments.values())
    return any(each.has_model(model) for each in stored)


def _mixed_models(
    handle: Snapshot, segments: Sequence[WrittenSegment], extended: LiveIndex | None
) -> list[str]:
    first, *others = (each.model.with_loss(None) for each in segments)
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
        "by brute force, until update_segment covers them."
    ]


def _stale(handle: Snapshot, cause: str) -> StaleDatasetError:
    return StaleDatasetError(
        f"The dataset is open at {handle}, but {cause}. The segment is kept: call "
        "dataset.checkout_latest(), and repeat this call."
    )


def _covers_nothing(segment: WrittenSegment, snapshot: Snapshot) -> InvalidSegmentError:
    return InvalidSegmentError(
        f"The segment would cover nothing in {snapshot}: its rows were all compacted, overwritten "
        "or deleted, its column was replaced, or this is another or a recreated dataset. Discard "
        f"it, and {_remedy(segment)}."
    )


def _remedy(segment: WrittenSegment) -> str:
    return _UPDATE_AGAIN if segment.is_update else _BUILD_AGAIN
