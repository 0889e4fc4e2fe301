"""Making a `Segment`: the one place that derives its name, its hints and its warnings."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from lance_cuvs.build.planning import BuildRequest
from lance_cuvs.build.segments import SegmentJob
from lance_cuvs.build.warnings import target_size_warnings
from lance_cuvs.index.drift import Drifts, measure_drift
from lance_cuvs.index.opened import MAX_SEGMENTS, OpenIndex
from lance_cuvs.index.segment import Segment
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model.spec import IndexSpec
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.errors import ExistingIndexWarning, QualityWarning, StorageError, log, warn
from lance_cuvs.runtime.report import Report
from lance_cuvs.runtime.wording import by_reason, counted, format_bytes
from lance_cuvs.segment.files import require_room
from lance_cuvs.segment.format.entries import require_known_entries
from lance_cuvs.segment.hints import coding_hints, sizing_hints
from lance_cuvs.segment.live import ColumnIndexes
from lance_cuvs.segment.old_releases import Readers
from lance_cuvs.segment.written import WrittenSegment
from lance_cuvs.training.choice import REASON

Writer = Callable[[SegmentJob], tuple[WrittenSegment, Report]]
"""A function that writes a job's files, from a source or from an artifact."""


@dataclass(frozen=True)
class IndexTarget:
    """The index of a column that a new segment is to make, replace or extend."""

    source: Source
    """The whole column."""
    name: str
    indexes: ColumnIndexes
    live: OpenIndex | None
    """The index of that name, if it exists."""

    @classmethod
    def find(cls, source: Source, name: object, max_segments: int = MAX_SEGMENTS) -> IndexTarget:
        source, indexes = source.whole(), ColumnIndexes.of(source)
        name = indexes.name_for(name)
        live = indexes.by_name.get(name)
        return cls(source, name, indexes, OpenIndex(source, live, max_segments) if live else None)

    @property
    def defaults(self) -> IndexSpec:
        """The defaults for a new model: the live index's spec, or else the column's metric."""
        return self.live.spec if self.live else IndexSpec(metric_type=self.indexes.metric_for(None))

    @cached_property
    def readers(self) -> Readers:
        return Readers(self.source.snapshot)

    def require_writable(self) -> None:
        require_room(self.source.snapshot)
        with suppress(StorageError):  # the version may be cleaned up; the commit checks its own
            require_known_entries(self.source.snapshot, self.name, self.source.field_id)

    def check(self) -> None:
        """Refuse an index that cannot be written, and warn of indexes that hide the new one."""
        self.require_writable()
        warn(ExistingIndexWarning, *self.indexes.shadowing(self.name))


def make_segment(
    target: IndexTarget,
    training: IvfTrainingOutput,
    request: BuildRequest,
    write: Writer,
    *,
    started: float,
    is_part: bool = False,
    is_new_model: bool = False,
    update_drifts: Drifts | None = None,
) -> Segment:
    """Write a segment with this model by calling `write`, and add all that its commit needs.

    `started` is the `perf_counter` from which the report's total counts. `update_drifts` makes it
    an update, which extends the live index, and has the drift that was measured for that.
    """
    model, snapshot, live = training.to_model(), target.source.snapshot, target.live
    size, hints = request.spec.target_partition_size, {}
    if update_drifts and live:
        size, hints = live.entry.target_partition_size, live.entry.hints | update_drifts.hints
    else:
        if request.spec.metric_type is None:
            warn(ExistingIndexWarning, *target.indexes.change_of_metric(target.name, model.metric))
        warn(QualityWarning, *target.readers.warnings(model))
        # The live index's own model grows no younger by being used again.
        with suppress(StorageError):  # a rebuild is the remedy for an index that cannot be read
            if live and not is_new_model and live.largest.has_model(model):
                size, hints = size or live.chosen_partition_size, measure_drift(live).hints
        hints |= sizing_hints(is_chosen=size is not None)
        hints |= coding_hints(training.codes_asked, model)

    job = SegmentJob(
        snapshot=snapshot,
        model=model,
        resources=request.resources,
        interleaved=not is_part,
        target_partition_size=size,
        hints=hints,
        is_update=update_drifts is not None,
        seed=training.report.options.get("seed", 0),
    )
    written, report = write(job)
    _log_segment(written, report)
    is_whole = written.provenance.source_rows == written.provenance.dataset_rows
    if model.graph and size and is_whole and not job.is_update:
        warn(QualityWarning, *target_size_warnings(report.partition_sizes, size))
    seconds = {"train": training.report.seconds["total"]} if is_new_model else {}
    seconds["total"] = time.perf_counter() - started
    reasons = [note for note in training.report.notes if note.startswith(REASON)]
    report = replace(report, seconds=report.seconds | seconds, notes=[*reasons, *report.notes])
    if is_new_model:
        report = report.with_traffic_of(training.report)
    return Segment(
        target.name, written, training, report, snapshot, request.resources, request.filter_nan
    )


def _log_segment(written: WrittenSegment, report: Report) -> None:
    rows, size = counted(report.rows_indexed, "row"), format_bytes(report.bytes_written)
    kept = f"; {report.resumed_rows:,} of them kept their codes" if report.resumed_rows else ""
    left_out = f"; left out: {by_reason(report.left_out_reasons)}" if report.rows_left_out else ""
    log.info("Wrote segment %s, of %s in %s%s%s.", written.files.uuid, rows, size, kept, left_out)
    for cause, count in report.slow_paths.items():
        log.info("Slower for %s: %s", counted(count, "row"), cause)
    for device in report.devices:
        if device.failure:
            log.info("%s dropped out: %s", device.name, device.failure)
    for note in report.notes:
        log.info("%s", note)
