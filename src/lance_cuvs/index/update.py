"""Updating an index: its unindexed rows and its small segments become one new segment.

Each segment adds to the cost of every search, and each rewrite to the cost of one update. So an
index usually has a large segment and a small one, and a third only while updates are tiny.
"""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import replace

from lance_cuvs.build.planning import BuildRequest
from lance_cuvs.build.segments import SegmentJob, from_source
from lance_cuvs.index import health
from lance_cuvs.index.drift import measure_drift
from lance_cuvs.index.making import IndexTarget, make_segment
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.index.segment import Segment, reusable_codes
from lance_cuvs.index.soundness import is_sound
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.errors import QualityWarning, warn
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.report import Report
from lance_cuvs.segment.files import require_writes_taken
from lance_cuvs.segment.kept import KeptRun, can_be_proven, keep_proven
from lance_cuvs.segment.live import LiveSegment
from lance_cuvs.segment.stored import StoredSegment
from lance_cuvs.segment.written import WrittenSegment

_MOST_DEAD = 0.2
_SECOND_RATIO = 32
"""A segment other than the largest is rewritten by an update at least a 32nd of its size."""
_LARGEST_RATIO = 8


def plan_update(target: IndexTarget) -> IvfTrainingOutput:
    """Return the live index's model for an update, or raise if no update can be written."""
    assert target.live is not None
    target.require_writable()
    return target.live.training


def run_update(
    target: IndexTarget,
    training: IvfTrainingOutput,
    request: BuildRequest,
    earlier: Segment | None,
    progress: Progress,
    started: float,
) -> Segment:
    """Write the segment that updates the live index. `earlier` has codes that may be reused."""
    index = target.live
    assert index is not None
    require_writes_taken(target.source.snapshot)
    drifts = measure_drift(index, index.unindexed_rows)
    warnings = health.warnings(index, drifts)
    warn(QualityWarning, *warnings)  # before any file exists, as a warning may be an error

    def write(job: SegmentJob) -> tuple[WrittenSegment, Report]:
        source, kept = _contents(index, earlier)
        seconds = {"prepare": time.perf_counter() - started}
        written, report = from_source(
            job, source, progress, filter_nan=request.filter_nan, kept=kept
        )
        notes = [*report.notes, *warnings]
        return written, replace(report, seconds=report.seconds | seconds, notes=notes)

    return make_segment(target, training, request, write, started=started, update_drifts=drifts)


def _contents(index: OpenIndex, earlier: Segment | None) -> tuple[Source, list[KeptRun]]:
    """Return the fragments that the new segment covers, and the codes that it can copy."""
    merged = segments_to_merge(
        index.segment_rows, _must_go(index), index.unindexed_rows, index.max_segments
    )
    merged = with_the_newer(merged, index.entry.segments)
    claims = {uuid: each.fragment_ids for uuid, each in index.entry.segments.items()}
    source = index.source.only(index.unindexed.union(*(claims[uuid] for uuid in merged)))
    kept = reusable_codes(earlier, source, index.model) if earlier else []
    done = set().union(*(run.fragment_ids for run in kept))
    for uuid, stored in index.stored.items():
        wanted = claims[uuid] - done if uuid in merged else set()
        if not (wanted and can_be_proven(source, index.model) and stored.has_model(index.model)):
            continue
        if is_sound(stored, source, wanted, index.model.loss):
            kept.append(keep_proven(stored, source, wanted))
    return source, kept


def _must_go(index: OpenIndex) -> set[str]:
    """Return the segments that are damaged or miscoded, or have another model or many dead rows."""

    def must_go(uuid: str, stored: StoredSegment) -> bool:
        if stored is not index.largest and not stored.has_model(index.model):
            return True
        if index.source.column.multivector:  # entries do not count its rows
            return False
        return bool(index.segment_rows[uuid] < (1 - _MOST_DEAD) * stored.partition_sizes.sum())

    faulty = index.damaged.keys() | index.miscoded
    return faulty | {uuid for uuid, stored in index.stored.items() if must_go(uuid, stored)}


def segments_to_merge(
    rows: Mapping[str, int], must_go: set[str], new_rows: int, most: int
) -> set[str]:
    """Choose the segments that an update rewrites, so that at most `most` remain with the new one.

    `rows` has each segment's live rows. The segments in `must_go` are always chosen.
    """
    kept = sorted(rows.keys() - must_go, key=lambda uuid: (-rows[uuid], uuid))
    carried = new_rows + sum(rows[uuid] for uuid in must_go)
    while kept and (len(kept) >= most or _pays(len(kept), rows[kept[-1]], carried, new_rows)):
        carried += rows[kept.pop()]
    return rows.keys() - set(kept)


def with_the_newer(merged: set[str], segments: Mapping[str, LiveSegment]) -> set[str]:
    """Add every newer segment to `merged`, as the segments' order must tell the rows' age."""
    oldest = min((segments[uuid].version for uuid in merged), default=math.inf)
    return {uuid for uuid, each in segments.items() if each.version >= oldest}


def _pays(place: int, rows: int, carried: int, new_rows: int) -> bool:
    """Whether it pays to merge the smallest kept segment, `place`-th by size, into the new one.

    That segment has `rows` rows, and the new one has `carried` so far.
    """
    if place > 1:
        return rows <= _SECOND_RATIO * carried
    # By then, rewriting the small segment at each update has cost as much as this will.
    has_paid = carried**2 >= 2 * new_rows * rows
    return has_paid and rows <= _LARGEST_RATIO * carried
