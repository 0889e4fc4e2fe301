"""A committed vector index, as one version of its dataset has it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property

from lance_cuvs.index.soundness import has_damaged_codes, is_miscoded
from lance_cuvs.index.turnover import Turnover
from lance_cuvs.lance_io.source import Dataset, Snapshot, Source
from lance_cuvs.lance_io.source.column import find_field, path_of
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.index_types import INDEX_TYPES, has_graph
from lance_cuvs.model.quantizers.search_codes import with_loss
from lance_cuvs.model.quantizers.search_codes.loss import SearchLoss
from lance_cuvs.model.spec import IndexSpec, default_partitions
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.errors import (
    InvalidArgumentError,
    InvalidModelError,
    InvalidSegmentError,
    NoIndexError,
)
from lance_cuvs.runtime.report import Report
from lance_cuvs.segment.hints import Age, codes_asked, size_is_chosen, summarised_loss
from lance_cuvs.segment.live import LiveIndex, live_indexes
from lance_cuvs.segment.stored import StoredSegment

MAX_SEGMENTS = 3
_MOST_GRAPHS = 2
"""The most segments with graphs. A small graph costs a search nearly as much as a large one."""


def vector_indexes(snapshot: Snapshot) -> list[tuple[LiveIndex, str]]:
    """Return each vector index of this version, with the path of its column."""
    found = []
    for each in live_indexes(snapshot).values():
        if each.vector_field_id is None:
            continue
        if (path := path_of(snapshot.dataset.lance_schema, each.vector_field_id)) is None:
            raise InvalidSegmentError(
                f"The index {each.name!r} is of a column that was dropped, so filters and searches "
                f"fail in {snapshot}. Call dataset.drop_index({each.name!r}), and build it again."
            )
        found.append((each, path))
    return found


class OpenIndex:
    """A committed vector index with all its segments. Opening it reads only the manifest."""

    def __init__(self, source: Source, live: LiveIndex, max_segments: int = MAX_SEGMENTS) -> None:
        self.source, self.entry, self.name = source, live, live.name
        self.max_segments = (
            min(max_segments, _MOST_GRAPHS) if has_graph(live.index_type) else max_segments
        )
        self.stored = {
            uuid: StoredSegment(source.snapshot, uuid, each.base_id)
            for uuid, each in live.segments.items()
        }
        self.segment_rows = {
            uuid: self.rows_of(each.fragment_ids) for uuid, each in live.segments.items()
        }
        self.unindexed = source.fragment_rows.keys() - live.fragment_ids
        self.unindexed_rows = self.rows_of(self.unindexed)

    @classmethod
    def open(
        cls,
        dataset: Dataset,
        column: str | None,
        name: str | None,
        storage_options: Mapping[str, str] | None,
        max_segments: int = MAX_SEGMENTS,
    ) -> OpenIndex:
        if not isinstance(name, str | None):
            raise InvalidArgumentError(f"name={name!r} must be the name of an index, as a str.")
        snapshot = Snapshot.open(dataset, storage_options)
        every = vector_indexes(snapshot)
        wanted = None if column is None else find_field(snapshot.dataset.lance_schema, column).path
        found = [
            (each, path)
            for each, path in every
            if wanted in (None, path) and name in (None, each.name)
        ]
        if len(found) == 1:
            return cls(Source(snapshot, found[0][1], None), found[0][0], max_segments)
        choices = ", ".join(f"{each.name!r} on {path!r}" for each, path in every)
        if found:
            raise InvalidArgumentError(
                f"There are several vector indexes, {choices}; say which, as in "
                f"name={found[0][0].name!r}."
            )
        asked = "" if name is None else f" {name!r}"
        if wanted is not None:
            asked += f" on column {wanted!r}"
        remedy = f"it has {choices}" if choices else "build one first"
        raise NoIndexError(f"There is no vector index{asked} in {snapshot}; {remedy}.")

    def rows_of(self, fragment_ids: Iterable[int]) -> int:
        return sum(self.source.fragment_rows[each] for each in fragment_ids)

    @cached_property
    def largest(self) -> StoredSegment:
        """The largest segment that can be read; or if none can, the largest."""
        by_size = sorted(self.stored.values(), key=lambda each: -self.segment_rows[each.uuid])
        return next((each for each in by_size if each.is_readable), by_size[0])

    @cached_property
    def damaged(self) -> dict[str, str]:
        """The fault of each damaged segment, by UUID.

        A large segment's codes are checked in parts, another each day.
        """
        day, found = int(time.time() // 86_400), {}
        for uuid, stored in self.stored.items():
            fragment_ids = self.entry.segments[uuid].fragment_ids
            if stored.damage and self.entry.segments[uuid].is_trained:
                found[uuid] = stored.damage
            elif stored.is_readable and has_damaged_codes(stored, self.source, fragment_ids, day):
                found[uuid] = "some of its codes were overwritten"
            elif stored.is_readable and stored.has_damaged_graphs(day):
                found[uuid] = "a part of its graphs was overwritten"
        return found

    @property
    def reason_to_update(self) -> str | None:
        if self.damaged:
            uuid, damage = min(self.damaged.items())
            return f"the segment {uuid} is damaged: {damage}"
        if self.miscoded:
            return "Lance's own upkeep has given some rows wrong codes"
        if self.unindexed_rows:
            return f"{self.unindexed_rows:,} of the rows are unindexed"
        if len(self.stored) > self.max_segments:
            return f"a search has to probe {len(self.stored):,} segments"
        return None

    @cached_property
    def miscoded(self) -> set[str]:
        """The UUIDs of the segments that have wrong codes."""
        kind = INDEX_TYPES.get(self.entry.index_type)
        if not (kind and kind.lance_miscodes(self.metric)):
            return set()
        loss = summarised_loss(self.entry.hints, self.source.column.dimension)
        return {
            uuid
            for uuid, stored in self.stored.items()
            if stored.is_readable
            and not (stored.checksums or stored.has_loss)  # either shows that we wrote it
            and is_miscoded(stored, self.source, self.entry.segments[uuid].fragment_ids, loss)
        }

    @property
    def metric(self) -> Metric:
        return self.entry.metric or self.largest.metric

    @cached_property
    def model(self) -> Model:
        if self.damaged and not self.largest.is_readable:
            raise InvalidModelError(
                f"The model of the index {self.name!r} is lost, as {self.reason_to_update}. "
                "Rebuild it, with build_segment or `lance-cuvs index`."
            )
        try:
            model = self.largest.model
        except InvalidModelError as error:
            raise InvalidModelError(
                f"The model of the index {self.name!r} is of no use to lance-cuvs: "
                f"{str(error).removesuffix('.')}. Keep it up with Lance's optimize_indices, or "
                "rebuild it with a type and sizes that lance-cuvs builds."
            ) from None
        return with_loss(model.for_column(self.source.column), self._loss(model))

    def _loss(self, model: Model) -> SearchLoss | None:
        """Return the search codes' loss, from the largest segment that has it or from the hints."""
        if codes_asked(self.entry.hints) != "search" or not model.shape.sub_spaces.count:
            return None
        for uuid in sorted(self.stored, key=lambda uuid: -self.segment_rows[uuid]):
            stored = self.stored[uuid]
            if stored.is_readable and stored.has_loss and stored.has_model(model):
                return stored.loss
        return summarised_loss(self.entry.hints, model.shape.dimension)

    @property
    def training(self) -> IvfTrainingOutput:
        codes = codes_asked(self.entry.hints)
        options = {} if codes == "nearest" else {"codes": codes}
        return IvfTrainingOutput.from_model(self.model, Report("external", options=options))

    @property
    def spec(self) -> IndexSpec:
        """The settings of this index that a rebuild keeps, unless its caller says otherwise."""
        live = self.entry
        return IndexSpec(
            index_type=live.index_type,
            metric_type=live.metric,
            target_partition_size=self.chosen_partition_size,
            codes=codes_asked(live.hints),
            **live.sizes,
        )

    @property
    def num_partitions(self) -> int:
        return len(self.largest.partition_sizes)

    def default_partitions(self, num_vectors: int) -> int:
        """Return the default number of partitions for an index like this one."""
        column, like = self.source.column, None
        if has_graph(self.entry.index_type):
            with suppress(InvalidArgumentError):  # Lance built it with sizes that we do not take
                spec = IndexSpec(index_type=self.entry.index_type, **self.entry.sizes)
                spec = spec.resolve(IndexSpec(), column)
                quantizer = spec.quantizer_for(column.dimension)
                like = ModelShape(spec.metric_type, 1, quantizer, column.dtype, spec.graph())
        return default_partitions(num_vectors, like)

    @property
    def chosen_partition_size(self) -> int | None:
        """The `target_partition_size`, if the user chose it."""
        target = self.entry.target_partition_size
        is_chosen = size_is_chosen(self.entry.hints)
        if target and is_chosen is None and self.largest.is_readable:
            age = self.turnover.recorded
            # It seems chosen if the partitions follow from it, and are not the default's.
            count = IndexSpec(target_partition_size=target).partitions_for(age.trained_rows)
            is_chosen = age.trained_partitions == count != self.default_partitions(age.trained_rows)
        return target if is_chosen else None

    @cached_property
    def turnover(self) -> Turnover:
        return Turnover(self)

    @property
    def age(self) -> Age:
        return self.turnover.age
