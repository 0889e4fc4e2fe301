"""Which of a table's rows came after its index's model was trained."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from lance_cuvs.index.moved import Moved, moved_rows
from lance_cuvs.runtime.errors import InvalidModelError
from lance_cuvs.segment.hints import Age

if TYPE_CHECKING:
    from lance_cuvs.index.opened import OpenIndex

_FEWEST_DEAD = 1 / 32
"""Dead entries for each later row. With fewer, too few rows can have moved to look for them."""


class Turnover:
    def __init__(self, index: OpenIndex) -> None:
        self._index, segments = index, index.live.segments.values()
        hinted, versions = Age.from_hints(index.live.hints), [each.version for each in segments]
        version = versions[0] if hinted else min(versions)
        # The recorded age accounts for the rows of these segments, and not for the later ones.
        self._counted = [each for each in segments if each.version <= version]
        counted = set().union(*(each.fragment_ids for each in self._counted))
        self._later = index.source.fragment_rows.keys() - counted
        self.recorded = hinted or Age(
            self._rows_at_build(version, index.rows_of(counted)), index.num_partitions
        )

    @cached_property
    def age(self) -> Age:
        """The model's age now, counting the unindexed rows."""
        recorded, rows = self.recorded, self._index.source.num_rows
        later = round(self._index.rows_of(self._later) * (1 - self._moved.share))
        added = max(recorded.added_rows + later, rows - recorded.trained_rows)
        return recorded._replace(added_rows=min(added, rows))

    @cached_property
    def fragments_by_age(self) -> list[int]:
        """Oldest first. A compaction gives old rows new fragments, but in their old segment."""
        segments = sorted(self._index.live.segments.values(), key=lambda each: each.version)
        groups = [*(each.fragment_ids for each in segments), self._index.unindexed]
        ordered = [fragment_id for group in groups for fragment_id in sorted(group)]
        new = self._later - self._moved.fragment_ids
        return sorted(ordered, key=lambda each: each in new)

    @cached_property
    def _moved(self) -> Moved:
        index, later = self._index, self._index.rows_of(self._later)
        stored = [index.stored[each.uuid] for each in self._counted]
        stored = [each for each in stored if each.is_readable]
        dead = sum(each.partition_sizes.sum() - index.segment_rows[each.uuid] for each in stored)
        if later and dead >= _FEWEST_DEAD * later:
            with suppress(InvalidModelError):
                stored = [each for each in stored if each.uuid not in index.damaged]
                stored = [each for each in stored if each.has_model(index.model)]
                moved = moved_rows(index.source.only(self._later), stored, index.model)
                return moved._replace(share=min(moved.share, dead / later))
        return Moved(0.0, set())

    def _rows_at_build(self, version: int, oldest_rows: int) -> int:
        """A segment keeps its version when Lance merges newer rows into it."""
        index = self._index
        if built := index.source.snapshot.reopened(version):
            with built.reading():
                return int(built.dataset.count_rows())
        if target := index.live.target_partition_size:
            return min(oldest_rows, index.num_partitions * target)
        return oldest_rows * 3 // 4  # so that drift is still looked for
