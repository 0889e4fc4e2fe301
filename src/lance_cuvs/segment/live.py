"""The indexes that a dataset has now, and which of them a new segment replaces."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count
from typing import Any

from lance_cuvs.lance_io.source import Snapshot, Source
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.segment.format.layout import VECTOR_DETAILS

_METRICS = {metric.upper(): metric for metric in Metric}
_SIZES = {
    "num_sub_vectors": "num_sub_vectors",
    "num_bits": "num_bits",
    "max_connections": "m",
    "construction_ef": "ef_construction",
}


@dataclass(frozen=True)
class LiveSegment:
    uuid: str
    fragment_ids: set[int]
    """The fragments of this dataset version that the segment covers."""
    version: int
    """The dataset's version when the segment was built."""
    base_id: int | None
    is_trained: bool
    """Whether the segment was trained. One made with `train=False` has never had any files."""


@dataclass(frozen=True)
class LiveIndex:
    name: str
    vector_field_id: int | None
    """The id of the indexed vector field, or None if this is not a vector index."""
    index_type: str
    metric: Metric | None
    sizes: dict[str, Any]
    """The index's `num_bits`, `num_sub_vectors`, `m` and `ef_construction`, where it has them."""
    segments: dict[str, LiveSegment]
    """The index's segments by UUID, in the manifest's order."""
    target_partition_size: int | None
    hints: dict[str, str]
    """The runtime hints. Like the details above, they come from the first segment."""

    @property
    def fragment_ids(self) -> set[int]:
        return set().union(*(each.fragment_ids for each in self.segments.values()))

    @property
    def newest_version(self) -> int:
        return max(each.version for each in self.segments.values())


def live_indexes(snapshot: Snapshot) -> dict[str, LiveIndex]:
    with snapshot.reading("the indexes of "):
        present = set(snapshot.dataset.fragment_ids())
        return {
            each.name: LiveIndex(
                each.name,
                each.fields[0] if each.type_url == VECTOR_DETAILS else None,
                each.index_type,
                _METRICS.get(each.details.get("metric_type")),
                _sizes(each.details),
                {part.uuid: _segment(part, present) for part in each.segments},
                each.details.get("target_partition_size"),
                each.details.get("runtime_hints") or {},
            )
            for each in snapshot.dataset.describe_indices()
        }


def segment_uuids(snapshot: Snapshot) -> set[str]:
    return {uuid for index in live_indexes(snapshot).values() for uuid in index.segments}


def version_with(latest: Snapshot, uuids: set[str], *, after: int) -> int | None:
    """Find the newest version, later than `after`, that has any of these segments in an index."""
    with latest.reading("the versions up to "):
        versions = sorted(each["version"] for each in latest.dataset.version_refs())
    later = (version for version in reversed(versions) if version > after)
    return next((each for each in later if uuids & segment_uuids(latest.at_version(each))), None)


def _segment(described: Any, present: set[int]) -> LiveSegment:
    fragment_ids = present.intersection(described.fragment_ids)
    version = described.dataset_version_at_last_update
    is_trained = bool(described.fragment_ids or described.size_bytes)
    return LiveSegment(described.uuid, fragment_ids, version, described.base_id, is_trained)


def _sizes(details: dict[str, Any]) -> dict[str, int]:
    given = (details.get("compression") or {}) | (details.get("hnsw") or {})
    return {ours: given[lances] for lances, ours in _SIZES.items() if lances in given}


class ColumnIndexes:
    """The vector indexes of one column."""

    def __init__(self, snapshot: Snapshot, field_id: int, column: str) -> None:
        self._column, self._all = column, live_indexes(snapshot)
        self.by_name = {
            name: index for name, index in self._all.items() if index.vector_field_id == field_id
        }

    @classmethod
    def of(cls, source: Source) -> ColumnIndexes:
        return cls(source.snapshot, source.field_id, source.column.path)

    @property
    def segment_uuids(self) -> set[str]:
        return {uuid for index in self.by_name.values() for uuid in index.segments}

    def name_for(self, name: object) -> str:
        """Check the name that the caller gave, or choose the one that replaces the live index."""
        if name is None:
            if len(self.by_name) > 1:
                raise InvalidArgumentError(
                    f"Column {self._column!r} has several vector indexes, {self._names()}; say "
                    f"which to replace, as in name={min(self.by_name)!r}."
                )
            return next(iter(self.by_name), None) or self.default_name()
        if not isinstance(name, str) or not name.strip() or name.startswith("__lance"):
            raise InvalidArgumentError(
                f"name={name!r} cannot name an index; pass text that does not start with '__lance'."
            )
        if name in self._all and name not in self.by_name:
            raise InvalidArgumentError(
                f"name={name!r} belongs to an index that is no vector index of column "
                f"{self._column!r}; choose another."
            )
        return name

    def default_name(self) -> str:
        """Return the name that Lance's `create_index` would give an index of this column."""
        first = f"{self._column}_idx"
        names = (first if number == 1 else f"{first}_{number}" for number in count(1))
        return next(name for name in names if name not in self._all or name in self.by_name)

    def metric_for(self, name: str | None) -> Metric | None:
        """Return the named index's metric, or else the one that all the column's indexes share."""
        indexes = [self.by_name[name]] if name in self.by_name else self.by_name.values()
        metrics = {index.metric for index in indexes}
        return metrics.pop() if len(metrics) == 1 else None

    def shadowing(self, name: str) -> list[str]:
        """Return a warning if other indexes would stay beside the one of this name."""
        if not self.by_name.keys() - {name}:
            return []
        return [
            f"Column {self._column!r} has the older index {self._names(besides=name)}, which "
            f"searches will go on using instead of {name!r}, unless the new index is given that "
            "name or the old one is removed with drop_index."
        ]

    def change_of_metric(self, name: str | None, metric: Metric) -> list[str]:
        """Return a warning if searches that the live index serves would not use the new one."""
        live = self.metric_for(name)
        if live in (None, metric):
            return []
        return [
            f"The index of column {self._column!r} is for {live} distance, but this model is for "
            f"{metric}, so {live} searches will not use it. Train with metric_type={live.lower()} "
            "to keep the metric."
        ]

    def _names(self, besides: str | None = None) -> str:
        return " and ".join(repr(name) for name in sorted(self.by_name) if name != besides)
