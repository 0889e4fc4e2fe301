"""The checks before a commit: what Lance would accept silently, or refuse with no way forward."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.lance_io.source.column import path_of
from lance_cuvs.lance_io.source.provenance import current_in
from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.search_codes import with_loss
from lance_cuvs.runtime.errors import InvalidSegmentError, StaleDatasetError, StorageError
from lance_cuvs.runtime.wording import listed
from lance_cuvs.segment import history
from lance_cuvs.segment.format.entries import require_known_entries
from lance_cuvs.segment.live import ColumnIndexes, LiveIndex, segment_uuids
from lance_cuvs.segment.stored import StoredSegment
from lance_cuvs.segment.written import WrittenSegment

_BUILD_AGAIN = "build it again, with training=segment.training to keep the model"
_UPDATE_AGAIN = "call update_segment again, on the latest version"


@dataclass(frozen=True)
class CommitPlan:
    column: str
    """The column's name in the handle's version."""
    coverage: list[set[int]]
    """The fragments that each segment may claim. Empty for one that has nothing left to cover."""
    to_encode: set[int]
    """Other fragments, which the commit must or should cover too."""
    index_warnings: list[str]
    staleness: list[str]


@dataclass(frozen=True)
class _Fragments:
    """The ids of a commit's fragments, by what the build did with them."""

    encoded: set[int]
    covered: set[int]
    """The encoded fragments that still hold the same vectors."""
    skipped: set[int]
    """The fragments left out by the caller's `fragment_ids`, or by an update."""
    present: set[int]
    """All the fragments of the handle's version."""


def plan_commit(
    handle: Snapshot, name: str, segments: Sequence[WrittenSegment], *, catch_up: bool
) -> CommitPlan:
    """Raise unless committing `segments` under `name`, on that handle, gives a right index.

    With `catch_up`, whatever else the commit would leave unindexed is to be encoded too.
    """
    _require_siblings(segments)
    (latest, faults), first = _latest_and_faults(handle, segments), segments[0]
    committed = segment_uuids(latest)
    for segment, fault in zip(segments, faults, strict=True):
        _require_uncommitted_files(segment, fault, handle, latest, committed)
    field_id = first.provenance.field_id
    column = path_of(handle.dataset.lance_schema, field_id)
    coverage = current_in(handle, [each.provenance for each in segments])
    ids = _fragments(handle, segments, coverage)
    if column is None or not (ids.covered or (catch_up and _model_still_serves(first, handle))):
        raise _covers_nothing(first, handle)
    if latest.version != handle.version:
        _require_rebase(handle, latest, name, segments, ids.covered, catch_up=catch_up)

    indexes = ColumnIndexes(handle, field_id, column)
    live = indexes.by_name.get(indexes.name_for(name))
    require_known_entries(handle, name, field_id)
    replaced = _replaced(handle, live, first, ids)
    staying = live.fragment_ids - replaced if live else set()
    unindexed = ids.present - ids.covered - replaced - staying - ids.skipped
    # Lance replaces a live segment only as a whole, and the index must not cover less.
    to_encode = replaced - ids.covered
    if catch_up:
        to_encode, unindexed = to_encode | unindexed, set()
    if not (ids.covered or to_encode):
        raise _covers_nothing(first, handle)

    warnings = []
    if not first.is_update:
        warnings += ColumnIndexes(latest, field_id, column).shadowing(name)
        warnings += _mixed_models(handle, segments, live if staying else None)
    staleness = _staleness(ids.encoded - ids.covered, unindexed)
    return CommitPlan(column, coverage, to_encode, warnings, staleness)


def _model_still_serves(segment: WrittenSegment, handle: Snapshot) -> bool:
    """Whether the segment's model is still for the handle's column.

    An update passes: its model is later compared with the live index's, which a new column lacks.
    """
    return segment.is_update or history.has_the_same_column(segment.provenance, handle)


def _fragments(
    handle: Snapshot, segments: Sequence[WrittenSegment], coverage: list[set[int]]
) -> _Fragments:
    encoded = set().union(*(each.provenance.fragment_ids for each in segments))
    # A segment's own and other fragments make up its version, so one segment a version will do.
    by_version = {each.provenance.version: each.provenance for each in segments}
    others = set().union(*(each.other_fragment_ids for each in by_version.values()))
    present = set(handle.dataset.fragment_ids())
    return _Fragments(encoded, set().union(*coverage), others - encoded, present)


def _require_siblings(segments: Sequence[WrittenSegment]) -> None:
    first, owners = segments[0], dict[int, WrittenSegment]()
    for other in segments:
        if first.provenance.field_id != other.provenance.field_id:
            raise InvalidSegmentError(
                f"{_pair(first, other)} are for different columns; commit them apart."
            )
        kinds = [_kind(each.model) for each in (first, other)]
        if kinds[0] != kinds[1]:
            raise InvalidSegmentError(
                f"{_pair(first, other)} are {' and '.join(kinds)}; build all the segments of an "
                "index with one model, passed as training."
            )
        ids = other.provenance.fragment_ids
        if one := next((owners[each] for each in ids if each in owners), None):
            shared = listed(one.provenance.fragment_ids & ids)
            raise InvalidSegmentError(
                f"{_pair(one, other)} both cover the fragments {shared}; commit only segments with "
                "disjoint fragment_ids together."
            )
        owners |= dict.fromkeys(ids, other)


def _pair(one: WrittenSegment, other: WrittenSegment) -> str:
    return f"Segments {one.files.uuid} and {other.files.uuid}"


def _kind(model: Model) -> str:
    return f"{model.shape.index_type} for {model.metric} distance"


def _latest_and_faults(
    handle: Snapshot, segments: Sequence[WrittenSegment]
) -> tuple[Snapshot, list[str | None]]:
    """Open the latest version while the files are checked, as both wait for a store."""
    with ThreadPoolExecutor(1, "lance-cuvs-open") as pool:
        opening = pool.submit(_latest_of, handle)
        try:
            faults = [each.files.fault(handle) for each in segments]
        except StorageError:
            opening.result()  # which may know the cause
            raise
        return opening.result(), faults


def _latest_of(handle: Snapshot) -> Snapshot:
    """Open the latest version, and raise unless the handle's own is still stored.

    An open handle keeps its manifest, and would commit to whatever is at its path by now.
    """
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


def _require_uncommitted_files(
    segment: WrittenSegment,
    fault: str | None,
    handle: Snapshot,
    latest: Snapshot,
    committed: set[str],
) -> None:
    uuid = segment.files.uuid
    if fault:
        raise InvalidSegmentError(
            f"Segment {uuid} is not intact in {storage.shown(handle.uri)}: {fault}. If it was "
            "built for another dataset or branch, commit it there. If it was discarded, cleaned "
            f"up or damaged, or the dataset was recreated, {_remedy(segment)}."
        )
    if uuid in committed:
        raise InvalidSegmentError(f"Segment {uuid} is already committed in {latest}.")
    if handle.version < segment.provenance.version <= latest.version:
        raise _stale(handle, f"the segment was built from version {segment.provenance.version}")
    if segment.provenance.version > latest.version:
        raise _covers_nothing(segment, latest)


def _require_rebase(
    handle: Snapshot,
    latest: Snapshot,
    name: str,
    segments: Sequence[WrittenSegment],
    covered: set[int],
    *,
    catch_up: bool,
) -> None:
    """Raise unless the changes since the handle's version let Lance commit on the latest."""
    lasting = covered & set().union(*current_in(latest, [each.provenance for each in segments]))
    if not (lasting or catch_up):
        raise _covers_nothing(segments[0], latest)
    if version := history.first_obstacle(handle, latest, name, covered - lasting):
        raise _stale(handle, f"the change in version {version} stands in the way of the commit")


def _replaced(
    handle: Snapshot, live: LiveIndex | None, first: WrittenSegment, ids: _Fragments
) -> set[int]:
    """Return the fragments of the live segments that the commit removes."""
    if first.is_update:
        return _replaced_by_update(handle, live, first.model, ids)
    if live is None:
        return set()
    skipped = ids.skipped
    if skipped - ids.present:  # their rows may be in any fragment that was made since
        skipped = skipped | (live.fragment_ids - ids.encoded)
    if skipped & live.fragment_ids:
        return _replaced_by_part(live, first.model, ids.covered, skipped)
    return live.fragment_ids


def _replaced_by_part(
    live: LiveIndex, model: Model, covered: set[int], skipped: set[int]
) -> set[int]:
    touched = _touched(live, covered)
    if orphans := touched & skipped:
        raise InvalidSegmentError(
            f"This would replace a part of the index {live.name!r} that also covers the fragments "
            f"{listed(orphans)}. Build a segment for those too, and commit all at once with "
            "first.commit_options(dataset, second, ...); or build without fragment_ids."
        )
    index_type, metric = model.shape.index_type, model.metric
    if (live.index_type, live.metric) != (index_type, metric):
        raise InvalidSegmentError(
            f"The index {live.name!r} is {live.index_type} for {live.metric} distance, and cannot "
            f"take a segment of {index_type} for {metric}; to replace it, leave out "
            "fragment_ids."
        )
    return touched


def _replaced_by_update(
    handle: Snapshot, live: LiveIndex | None, model: Model, ids: _Fragments
) -> set[int]:
    """Return the fragments of the live segments that an update removes.

    Raises if the index has changed since: an update must not bring back a replaced model.
    """
    if live and _has_model(handle, live, model):
        touched = _touched(live, ids.covered)
        if not touched & ids.skipped:
            return touched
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
    first, *others = (with_loss(each.model, None) for each in segments)
    if len({each.fingerprint() for each in (first, *others)}) == 1 and (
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
