"""`update_segment`: the rows that an index lacks, and its small segments, as one new segment."""

from __future__ import annotations

import time
from dataclasses import replace

from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList
from lance_cuvs.build import planning as calls
from lance_cuvs.build.encode.local import LocalExecutor
from lance_cuvs.build.segments import SegmentJob, from_source
from lance_cuvs.index import health
from lance_cuvs.index.drift import measure_drift
from lance_cuvs.index.merging import segments_to_merge, with_the_newer
from lance_cuvs.index.opened import MAX_SEGMENTS, OpenIndex
from lance_cuvs.index.segment import Segment, reusable_codes
from lance_cuvs.index.soundness import is_sound
from lance_cuvs.lance_io.source import Dataset, Source
from lance_cuvs.runtime.arguments import boolean, whole_number
from lance_cuvs.runtime.errors import InvalidArgumentError, QualityWarning, warn
from lance_cuvs.runtime.progress import Progress, reporting
from lance_cuvs.segment.files import require_room
from lance_cuvs.segment.kept import KeptRun, can_be_proven, keep_proven
from lance_cuvs.segment.stored import StoredSegment

_MOST_DEAD = 0.2


def update_segment(
    dataset: Dataset,
    column: str | None = None,
    *,
    name: str | None = None,
    max_segments: int = MAX_SEGMENTS,
    earlier: Segment | None = None,
    batch_size: int | None = None,
    filter_nan: bool = True,
    storage_options: dict[str, str] | None = None,
    backend: str = "auto",
    progress: Progress | bool | None = None,
    devices: DeviceList = None,
    shard_strategy: str = "auto",
    memory_limit: Size = None,
    host_memory_limit: Size = None,
) -> Segment | None:
    """Encode what the live index does not cover, with its own model. None if it needs nothing.

    No version is made:

        if segment := lance_cuvs.update_segment(dataset):
            dataset.commit_existing_index_segments(**segment.commit_options(dataset))

    The segment also takes the place of small ones, without their dead entries. A `QualityWarning`
    says when a rebuild would serve better. Arguments not described here are as for `build_segment`.

    Args:
        column, name: Which index, where the dataset has several vector indexes.
        max_segments: 1 to 3. With 1 searches are quickest, but each update rewrites every code.
        earlier: An update that could not be committed. Its rows are not encoded again where they
            are unchanged. Discard it afterwards.
    """
    started, filter_nan = time.perf_counter(), boolean("filter_nan", filter_nan)
    max_segments = whole_number("max_segments", max_segments, most=MAX_SEGMENTS)
    resources = calls.parse_resources(backend, devices, memory_limit, host_memory_limit, batch_size)
    executor = calls.parse_executor("local", shard_strategy, resources)
    assert isinstance(executor, LocalExecutor)
    if not isinstance(earlier, Segment | None):
        raise InvalidArgumentError(
            f"earlier is a {type(earlier).__name__}; pass what update_segment returned."
        )
    with reporting(progress) as report_progress:
        index = OpenIndex.open(dataset, column, name, storage_options, max_segments)
        if not index.reason_to_update:
            return None
        model, snapshot = index.model, index.source.snapshot
        require_room(snapshot)
        drifts = measure_drift(index, index.unindexed_rows)
        job = SegmentJob(
            snapshot=snapshot,
            model=model,
            target_partition_size=index.live.target_partition_size,
            limits=resources.limits,
            hints=index.live.hints | drifts.hints,
            is_update=True,
        )
        warnings = health.warnings(index, drifts)
        warn(QualityWarning, *warnings)  # before any file exists, as a warning may be an error
        source, kept = _contents(index, earlier)
        prepared = time.perf_counter() - started
        written, report = from_source(
            job, source, executor, report_progress, filter_nan=filter_nan, kept=kept
        )
    seconds = report.seconds | {"prepare": prepared, "total": time.perf_counter() - started}
    report = replace(report, seconds=seconds, notes=[*report.notes, *warnings])
    return Segment(
        index.name,
        written,
        index.training.report,
        report,
        snapshot,
        resources,
        filter_nan=filter_nan,
    )


def _contents(index: OpenIndex, earlier: Segment | None) -> tuple[Source, list[KeptRun]]:
    """The fragments that the new segment covers, and the entries that it need not encode."""
    merged = segments_to_merge(
        index.segment_rows, _must_go(index), index.unindexed_rows, index.max_segments
    )
    merged = with_the_newer(merged, index.live.segments)
    claims = {uuid: each.fragment_ids for uuid, each in index.live.segments.items()}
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
    """The segments that are damaged, or have wrong codes, another model or many dead entries."""

    def must_go(uuid: str, stored: StoredSegment) -> bool:
        if stored is not index.largest and not stored.has_model(index.model):
            return True
        if index.source.column.multivector:  # entries do not count its rows
            return False
        return bool(index.segment_rows[uuid] < (1 - _MOST_DEAD) * stored.partition_sizes.sum())

    faulty = index.damaged.keys() | index.miscoded
    return faulty | {uuid for uuid, stored in index.stored.items() if must_go(uuid, stored)}
