"""Handing an artifact to Lance's `create_index`, which checks nothing about it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, KeysView
from typing import Any

import pyarrow as pa
from lance import LanceOperation

from lance_cuvs.artifact import source_version
from lance_cuvs.artifact.stored import StoredArtifact
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Snapshot, Source
from lance_cuvs.lance_io.source.column import path_of
from lance_cuvs.runtime.errors import (
    ExistingIndexWarning,
    InvalidArtifactError,
    StaleSourceWarning,
    StorageError,
    warn,
)
from lance_cuvs.segment.live import ColumnIndexes
from lance_cuvs.segment.written import default_partition_size


class IndexOptions(dict[str, Any]):
    """A dict that is checked again when it is unpacked: it points at files that may be replaced."""

    def __init__(self, options: dict[str, Any], check: Callable[[], object]) -> None:
        super().__init__(options)
        self._check = check

    def __iter__(self) -> Iterator[str]:
        # `**` calls `keys` only where a dict has an `__iter__` of its own.
        return super().__iter__()

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        self._check()
        return super().keys()

    def copy(self) -> IndexOptions:
        return IndexOptions(dict(self.items()), self._check)

    def __or__(self, other: Any) -> Any:
        return IndexOptions(dict(self.items()) | other, self._check)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


class Check:
    """A repeatable check of an artifact's files, and of its source if `open_latest` finds it."""

    def __init__(self, stored: StoredArtifact, open_latest: Callable[[], Snapshot | None]) -> None:
        self._stored, self._open_latest = stored, open_latest
        self._warned_at: int | None = None

    def run(self) -> Source | None:
        """Run the checks. Return the source at its encoded version, or None if out of reach."""
        self._stored.check_files()
        latest = self._open_latest()
        if latest is None:
            return None
        source = _require_finalizable(self._stored, latest)
        if latest.version != self._warned_at:
            _warn_before_finalizing(self._stored, source, latest)
            self._warned_at = latest.version
        return source

    def repeat(self) -> None:
        # Options may be looked at after the artifact was deleted. Lance would then fail by itself.
        if self._stored.exists():
            self.run()


def _require_finalizable(stored: StoredArtifact, latest: Snapshot) -> Source:
    """Return the encoded version, or raise if `create_index` could only give a wrong index."""
    source = source_version.encoded_source(stored.origin, latest)
    if latest.version != source.version and _is_superseded(stored, source, latest):
        raise InvalidArtifactError(
            f"{storage.shown(latest.uri)} was compacted, overwritten or restored, or its column "
            f"replaced, after version {source.version} was encoded. Lance refuses create_index on "
            "that version, and on a later one it would silently lose rows. Use "
            "artifact.write_segment(), which covers what is untouched, or build again with "
            "overwrite=True and the same model. To finalize on a copy, pass it as dataset_uri."
        )
    return source


def warn_if_overtaken(stored: StoredArtifact, snapshot: Snapshot) -> None:
    """Warn, as a build ends, if the source has changed so that `create_index` cannot finalize it.

    The artifact is whole, so a source that is out of reach is no failure.
    """
    try:
        _require_finalizable(stored, source_version.open_latest(stored.origin, snapshot, None))
    except InvalidArtifactError as error:
        warn(StaleSourceWarning, str(error))
    except StorageError:
        pass


def _warn_before_finalizing(stored: StoredArtifact, source: Source, latest: Snapshot) -> None:
    warn(StaleSourceWarning, *source_version.staleness(source.snapshot, latest))
    then, now = (
        ColumnIndexes(each, source.field_id, source.column.path)
        for each in (source.snapshot, latest)
    )
    if then.by_name and then.segment_uuids != now.segment_uuids:
        warn(
            StaleSourceWarning,
            f"The column's index has changed since version {source.version}, on which Lance will "
            f"refuse to replace it. {source_version.USE_A_SEGMENT}",
        )
    warn(ExistingIndexWarning, *now.change_of_metric(None, stored.training.to_model().metric))
    if stored.origin.fragment_ids is None:
        warn(ExistingIndexWarning, *now.shadowing(now.default_name()))


def partition_size_option(stored: StoredArtifact, source: Source | None) -> dict[str, int]:
    """Give `target_partition_size` where Lance would record none, or ignore most vectors.

    Without it, `optimize_indices` would silently join the partitions.
    """
    report, num_partitions = stored.report, stored.training.num_partitions
    source_rows = sum(shard.source_rows for shard in stored.manifest.shards)
    dataset_rows = source_rows  # for want of better
    if stored.inventory:
        dataset_rows = stored.inventory.provenance.dataset_rows
    elif source:
        dataset_rows = source.whole().num_rows
    size = default_partition_size(
        report, source_rows, dataset_rows, stored.training.to_model().shape
    )
    is_lances_own = size == -(-dataset_rows // num_partitions) and not (
        stored.origin.fragment_ids or (source and source.column.multivector)
    )
    return {} if is_lances_own else {"target_partition_size": size}


def _is_superseded(stored: StoredArtifact, source: Source, latest: Snapshot) -> bool:
    if path_of(latest.dataset.lance_schema, source.field_id) is None:
        return True
    provenance = stored.inventory.provenance if stored.inventory else source.provenance
    lost = provenance.fragment_ids - provenance.current_in(latest)
    if not lost:
        return False
    for operation in latest.operations_after(source.version):
        if operation is None or isinstance(
            operation, LanceOperation.Overwrite | LanceOperation.Restore
        ):
            return True
        if isinstance(operation, LanceOperation.Rewrite):
            rewritten = {each.id for group in operation.groups for each in group.old_fragments}
            if not all(_is_remapped_later(latest, each) for each in rewritten & lost):
                return True
    return False


def _is_remapped_later(latest: Snapshot, fragment_id: int) -> bool:
    """Whether a fragment was compacted with `defer_index_remap`, which an index can outlive."""
    address = pa.array([fragment_id << 32], pa.uint64())
    with latest.reading():
        remapped = latest.dataset.remap_row_addrs(address)
    return remapped is not None and not remapped.equals(address)
