"""Which of a table's rows came after its index's model was trained.

Some only seem new: updating any of a row's columns writes it again, with its old vector. Lance's
history does not say whether a `merge_insert` changed the vectors. But such a row's dead entry is
still in the index, with the code that the row would get now.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.lance_io.source import Source
from lance_cuvs.lance_io.source.drawing import draw_rows
from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.base import Codes
from lance_cuvs.numerics.nearest import Scores
from lance_cuvs.numerics.screening import as_points, widened
from lance_cuvs.runtime.errors import InvalidModelError
from lance_cuvs.segment.hints import Age
from lance_cuvs.segment.sorting import EncodedRows
from lance_cuvs.segment.stored import StoredSegment

if TYPE_CHECKING:
    from lance_cuvs.index.opened import OpenIndex

_FEWEST_DEAD = 1 / 32
"""The fewest dead entries for each later row at which it is worth looking for moved rows."""
_ROWS = 64
_MOST_DIFFERING = 0.25
"""The share of bytes in which one row's two codes may differ, as encoders round differently."""
_MOST_CHANCE = 0.8


class Moved(NamedTuple):
    share: float
    fragment_ids: set[int]
    """The fragments in which every sampled row had moved."""


def moved_rows(later: Source, segments: Sequence[StoredSegment], model: Model) -> Moved:
    """Estimate, from a sample, which later rows have only moved: the segments have their codes."""
    rows, row_ids = draw_rows(later, model.metric, _ROWS, 0, most_reads=16 * _ROWS)
    if not len(rows):
        return Moved(0.0, set())
    points = as_points(rows, model.metric)
    labels = Scores(widened(model.centroids), model.metric.by_dot).best(points).astype(np.uint32)
    # IVF_RQ's other fields differ from one encoder to the next.
    wanted = model.shape.split(model.quantizer.coder(model, np).encode(points, labels)[0])[0]
    is_found, by_chance = np.zeros(len(rows), bool), np.zeros(len(rows), bool)

    def look_at(block: EncodedRows) -> None:
        codes = model.shape.split(block.codes)[0]
        for at in np.flatnonzero(np.isin(labels, block.partition_ids)):
            beside = codes[slice(*block.partition_ids.searchsorted([labels[at], labels[at] + 1]))]
            if _are_alike(beside, wanted[at]).any():
                is_found[at] = True
            # Short codes are shared by different rows, as often as an entry's is by another.
            if _are_alike(beside, beside[at * len(beside) // len(rows)]).sum() > 1:
                by_chance[at] = True

    for segment in segments:
        segment.scan(look_at, labels)
    if (chance := by_chance.mean()) > _MOST_CHANCE:
        return Moved(0.0, set())
    homes = later.addresses_of(row_ids) >> 32
    share = max((is_found.mean() - chance) / (1 - chance), 0)
    return Moved(float(share), set(np.setdiff1d(homes[is_found], homes[~is_found]).tolist()))


def _are_alike(codes: Codes, code: Codes) -> NDArray[np.bool_]:
    return np.asarray(np.count_nonzero(codes != code, axis=1) <= _MOST_DIFFERING * len(code))


class Turnover:
    def __init__(self, index: OpenIndex) -> None:
        self._index, segments = index, index.entry.segments.values()
        hinted, versions = Age.from_hints(index.entry.hints), [each.version for each in segments]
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
        """The fragments' ids, oldest rows first.

        They are ordered by segment, as a compaction gives old rows new fragments in their old one.
        """
        segments = sorted(self._index.entry.segments.values(), key=lambda each: each.version)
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
        """Return the table's rows at the index's build, or an estimate if that version is gone.

        The oldest segment's rows may be more: it keeps its version when Lance merges rows into it.
        """
        index = self._index
        if built := index.source.snapshot.reopened(version):
            with built.reading():
                return int(built.dataset.count_rows())
        if target := index.entry.target_partition_size:
            return min(oldest_rows, index.num_partitions * target)
        return oldest_rows * 3 // 4  # so that drift is still looked for
