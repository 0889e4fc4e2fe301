"""What state an index is in, and whether to update or rebuild it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from lance_cuvs.index.drift import Drift, Drifts, measure_drift
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.model.index_types import INDEX_TYPES, has_graph
from lance_cuvs.runtime.errors import InvalidModelError
from lance_cuvs.segment.live import ColumnIndexes

Advice = Literal["none", "update", "rebuild"]

# docs/performance.md has the measurements behind these.
_MOST_TABLE_DRIFT = 0.025
"""The limit, past which a rebuild is advised, on drift (at most 1) times the share of new rows."""
_MOST_QUIET_DRIFT = 0.25
_MOST_CLIPPED = 0.01
_MOST_GROWTH = 4
_MOST_TURNOVER = 0.9


@dataclass(frozen=True)
class IndexDescription:
    """The state of a committed index.

    The fields from `num_partitions` to `drift` are None if it is untrained, unreadable or legacy.
    """

    name: str
    column: str
    dataset_version: int
    index_type: str
    metric_type: str
    advice: Advice
    reason: str
    """The reason for the advice, in words."""
    indexed_rows: int
    unindexed_rows: int
    """The number of rows that no segment covers. Lance searches them by brute force."""
    segments: int
    """The number of segments. A search probes each of them."""
    num_partitions: int | None = None
    skew: float | None = None
    """Faiss's imbalance factor: the size of a row's partition, on average, over the mean size."""
    growth: float | None = None
    """The mean size of a partition, divided by the size that the partitions were trained for."""
    new_rows: int | None = None
    """About how many rows came after the model was trained."""
    drift: float | None = None
    """How much worse the model fits the new rows than the older ones: 0.2 is 20% worse.

    None where no older row is left.
    """

    column_indexes: int = 1
    """How many vector indexes the column has. Searches use only the oldest."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def describe(index: OpenIndex) -> IndexDescription:
    source, measures = index.source, dict[str, Any]()
    if index.largest.is_readable:
        drift = measure_drift(index).added
        grounds = _grounds_to_rebuild(index, drift) or _unusable_model(index)
        measures = {
            "num_partitions": index.num_partitions,
            "skew": _skew(index),
            "growth": growth(index),
            "new_rows": index.age.added_rows,
            "drift": drift.value if index.age.added_rows < source.num_rows else None,
        }
    else:
        grounds = "the index is untrained, or in Lance's legacy format"
        if index.damaged:
            grounds = index.reason_to_update
    advice, reason = advice_without_rebuilding(index)
    if grounds and (source.num_rows or index.damaged):
        advice, reason = "rebuild", grounds
    return IndexDescription(
        index.name,
        source.column.path,
        source.version,
        index.entry.index_type,
        index.metric.value,
        advice,
        reason,
        indexed_rows=source.num_rows - index.unindexed_rows,
        unindexed_rows=index.unindexed_rows,
        segments=len(index.stored),
        column_indexes=len(ColumnIndexes.of(source).by_name),
        **measures,
    )


def warnings(index: OpenIndex, drifts: Drifts) -> list[str]:
    """Return a warning for an update, if the model no longer suits the table or its new rows."""
    latest = drifts.latest
    if grounds := _grounds_to_rebuild(index, drifts.added):
        return [f"The index {index.name!r} needs a rebuild: {grounds}."]
    if latest.least > _MOST_QUIET_DRIFT:
        return [
            f"Searches will find the new rows less well: {_misfit(index.unindexed_rows, latest)}. "
            f"If more like them will come, rebuild the index {index.name!r}."
        ]
    return []


def growth(index: OpenIndex) -> float:
    age = index.age
    planned = max(age.trained_rows, 1) / age.trained_partitions
    return index.source.num_rows / index.num_partitions / planned


def advice_without_rebuilding(index: OpenIndex) -> tuple[Advice, str]:
    reason = index.reason_to_update
    return ("update", reason) if reason else ("none", "every row is indexed")


def _grounds_to_rebuild(index: OpenIndex, drift: Drift) -> str | None:
    share = index.age.added_rows / max(index.source.num_rows, 1)
    if min(drift.least, 1) * share > _MOST_TABLE_DRIFT:
        return _misfit(index.age.added_rows, drift)
    # Under dot, rows longer than all that were trained on are most of the results.
    clippable = 0 if index.metric.by_dot else _MOST_CLIPPED
    if drift.clipped_rows > clippable * index.source.num_rows:
        return f"about {drift.clipped_rows:,} new rows lie far outside the bounds of its codes"
    if growth(index) >= _MOST_GROWTH and not _has_graphs_with_room(index):
        return f"its partitions hold {growth(index):.1f} times the rows that they were made for"
    if share > _MOST_TURNOVER:
        return f"{share:.0%} of the rows came or changed after its model was trained"
    return None


def _has_graphs_with_room(index: OpenIndex) -> bool:
    if not has_graph(index.entry.index_type) or index.chosen_partition_size:
        return False
    return index.num_partitions >= index.default_partitions(index.source.num_vectors)


def _misfit(rows: int, drift: Drift) -> str:
    return f"the model fits the newest {rows:,} rows {drift.value:.0%} worse than the oldest"


def _unusable_model(index: OpenIndex) -> str | None:
    if index.reason_to_update and index.entry.index_type in INDEX_TYPES:
        try:
            _ = index.largest.model
        except InvalidModelError as error:
            return f"it cannot be updated, as {error}"
    return None


def _skew(index: OpenIndex) -> float:
    """Return the imbalance factor of the segments that have as many partitions as the largest."""
    every = (each.partition_sizes for each in index.stored.values() if each.is_readable)
    sizes = np.sum([each for each in every if len(each) == index.num_partitions], 0, np.float64)
    return float(len(sizes) * (sizes @ sizes) / sizes.sum() ** 2) if sizes.any() else 1.0
