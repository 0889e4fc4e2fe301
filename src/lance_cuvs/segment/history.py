"""What the versions after a build did to its table, as Lance's transactions tell it."""

from __future__ import annotations

from typing import Any

from lance import LanceOperation

from lance_cuvs.lance_io.source import Provenance, Snapshot
from lance_cuvs.lance_io.source.column import path_of
from lance_cuvs.segment.live import live_indexes

# Lance carries an index commit past these, and leaves the rows that they touched unindexed.
_ROW_CHANGES = (LanceOperation.Append, LanceOperation.Delete, LanceOperation.Update)
_SCHEMA_CHANGES = (LanceOperation.Merge, LanceOperation.Project)
_REPLACEMENTS = (LanceOperation.Overwrite, LanceOperation.DataReplacement)
_DEFERRED = "__lance_frag_reuse"


def first_obstacle(handle: Snapshot, latest: Snapshot, name: str, changed: set[int]) -> int | None:
    """Find the first version after the handle's that stops Lance committing the index `name`.

    `changed` are the fragments of the commit whose vectors are no longer the same.
    """
    versions = enumerate(latest.operations_after(handle.version), handle.version + 1)
    return next((at for at, each in versions if not _can_pass(each, name, changed)), None)


def _can_pass(operation: Any, name: str, changed: set[int]) -> bool:
    if isinstance(operation, LanceOperation.CreateIndex):
        names = {each.name for each in (*operation.new_indices, *operation.removed_indices)}
        return name not in names
    if isinstance(operation, _SCHEMA_CHANGES):
        return not changed
    return isinstance(operation, (*_ROW_CHANGES, LanceOperation.UpdateConfig))


def has_conflict(latest: Snapshot, version: int, name: str, fragment_ids: set[int]) -> bool:
    """Whether Lance is sure to refuse a commit of the index `name` from that earlier version."""
    for at, operation in enumerate(latest.operations_after(version), version + 1):
        if isinstance(operation, LanceOperation.Overwrite | LanceOperation.Restore):
            return True
        if isinstance(operation, LanceOperation.CreateIndex):
            if name in {each.name for each in operation.new_indices}:
                return True
        elif isinstance(operation, LanceOperation.Rewrite):
            gone = {each.id for group in operation.groups for each in group.old_fragments}
            # Lance carries a commit past a compaction that defers its remapping.
            if gone & fragment_ids and _DEFERRED not in live_indexes(latest.at_version(at)):
                return True
    return False


def has_the_same_column(built: Provenance, handle: Snapshot) -> bool:
    """Whether later versions, such as a compaction, kept the column that the model is for."""
    for operation in handle.operations_after(built.version):
        if operation is None or isinstance(operation, _REPLACEMENTS):  # None was cleaned up
            return False
        # Lance gives the id of a dropped column to the next that is added.
        is_drop = isinstance(operation, LanceOperation.Project)
        if is_drop and path_of(operation.schema, built.field_id) is None:
            return False
    return handle.version > built.version


def rows_written(built: Provenance, handle: Snapshot) -> int:
    """Estimate how many rows were added, or given another vector, after the build."""
    fragments = []
    for operation in handle.operations_after(built.version):
        if isinstance(operation, LanceOperation.Append):
            fragments += operation.fragments
        elif isinstance(operation, LanceOperation.Update):
            fragments += operation.new_fragments
            if built.field_id in operation.fields_modified:
                fragments += operation.updated_fragments
    return sum(fragment.physical_rows for fragment in fragments)
