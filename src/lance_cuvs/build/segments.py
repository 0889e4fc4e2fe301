"""Writing a segment's files, from a source's rows or from an artifact's shards."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from lance_cuvs.artifact import StoredArtifact
from lance_cuvs.backends.memory import Budget
from lance_cuvs.build.encode.executor import encode_shards, start_encoding
from lance_cuvs.build.encode.held import HeldShards
from lance_cuvs.build.encode.local import LocalExecutor
from lance_cuvs.build.encode.shard_log import ShardLog
from lance_cuvs.build.encode.shards import EncodingJob, Shard
from lance_cuvs.build.resources import Resources
from lance_cuvs.build.writing_plan import bytes_beside_writing, plan_writing, writing_budget
from lance_cuvs.lance_io.source import Provenance, Snapshot, Source
from lance_cuvs.model import Model
from lance_cuvs.runtime.errors import QualityWarning, warn
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.report import Report
from lance_cuvs.segment.hints import Age
from lance_cuvs.segment.kept import KeptRun
from lance_cuvs.segment.merge import SortedRun
from lance_cuvs.segment.writer import Contents, write_files
from lance_cuvs.segment.written import WrittenSegment, default_partition_size


@dataclass(frozen=True, kw_only=True)
class SegmentJob:
    snapshot: Snapshot
    """The dataset to write the files in, at any version."""
    model: Model
    resources: Resources
    interleaved: bool = True
    """Whether codes are laid out for search. Lance cannot merge such segments before a commit."""
    target_partition_size: int | None = None
    hints: dict[str, str] = field(default_factory=dict)
    """The manifest's hints. Unless they give an age, the model is as new as the source."""
    is_update: bool = False


def from_source(
    job: SegmentJob,
    source: Source,
    progress: Progress,
    *,
    filter_nan: bool,
    warns: bool = True,
    kept: Sequence[KeptRun] = (),
) -> tuple[WrittenSegment, Report]:
    """Encode a source and write a segment's files, with no artifact in between.

    The codes stay in the memory that encoding and writing leave, or else go through a temporary
    folder. Fragments that `kept` covers are not read: their codes are copied from it.
    """
    shape, started, provenance = job.model.shape, time.perf_counter(), source.provenance
    budget = writing_budget(shape, job.resources.limits)
    if reused := set().union(*(run.fragment_ids for run in kept)):
        source = source.only(provenance.fragment_ids - reused)
        if not source.num_rows:
            report = Report("cpu", partition_sizes=[0] * shape.num_partitions)
            return _write(job, provenance, kept, _with_kept(report, kept), budget, progress)
    encoded_bytes = source.num_vectors * shape.encoded_bytes
    executor = LocalExecutor(replace(job.resources, held_bytes=encoded_bytes))
    encoding = start_encoding(source, shape, executor)
    shards = [Shard(*each) for each in enumerate(source.shards(encoding.shard_rows))]
    shard_log = ShardLog(None, source.num_rows, shape.num_partitions, progress)
    shard_log.tally.seconds["start"] = time.perf_counter() - started
    vectors = source.num_vectors + sum(run.rows for run in kept)
    room = min(encoding.spare_host_bytes, bytes_beside_writing(shape, vectors, budget))
    if 2 * room < encoded_bytes:
        room = 0  # holding the lesser part would save little, and shrink the merge's windows
    with HeldShards(shape, room) as held:
        encoding_job = EncodingJob(source, job.model, held, filter_nan, min(room, encoded_bytes))
        report, warnings = encode_shards(encoding_job, encoding, shards, shard_log)
        if warns:  # before any file exists, as a warning may be an error
            warn(QualityWarning, *warnings)
        if held.spilled_rows:
            note = f"The codes of {held.spilled_rows:,} rows went through a temporary folder."
            report = replace(report, notes=[*report.notes, note])
            ctypes.CDLL(None).malloc_trim(0)  # writing cannot reuse what the lanes freed
        pa.default_memory_pool().release_unused()  # what sorting left, as the plan counts on
        budget = budget.with_host(budget.allowed.host - held.held_bytes)
        runs = [*kept, *held.runs]
        return _write(job, provenance, runs, _with_kept(report, kept), budget, progress)


def _with_kept(report: Report, kept: Sequence[KeptRun]) -> Report:
    reused = sum(run.rows for run in kept)
    sizes = sum((run.partition_sizes for run in kept), np.array(report.partition_sizes))
    rows = report.rows_indexed + reused
    return replace(report, rows_indexed=rows, resumed_rows=reused, partition_sizes=sizes.tolist())


def from_artifact(
    job: SegmentJob,
    stored: StoredArtifact,
    provenance: Provenance,
    progress: Progress,
) -> tuple[WrittenSegment, Report]:
    stored.check_counts(provenance.source_rows)
    budget = writing_budget(job.model.shape, job.resources.limits)
    return _write(job, provenance, stored.runs(), stored.report, budget, progress)


def _write(
    job: SegmentJob,
    provenance: Provenance,
    runs: Sequence[SortedRun],
    report: Report,
    budget: Budget,
    progress: Progress,
) -> tuple[WrittenSegment, Report]:
    """Merge the runs into a segment's files. `report` must have their partition sizes."""
    shape, started = job.model.shape, time.perf_counter()
    sizes = np.array(report.partition_sizes, np.int64)
    plan = plan_writing(shape, sizes, budget)
    contents = Contents(job.model, runs, sizes, job.interleaved)
    total = report.rows_indexed
    files = write_files(job.snapshot, contents, plan, lambda rows: progress("write", rows, total))
    target = job.target_partition_size or default_partition_size(
        report, provenance.source_rows, provenance.dataset_rows, shape.num_partitions
    )
    hints = Age(provenance.dataset_rows, shape.num_partitions).as_hints() | job.hints
    written = WrittenSegment(
        files, provenance, job.model, job.interleaved, target, hints, job.is_update
    )
    seconds = report.seconds | {"write": time.perf_counter() - started}
    return written, replace(report, seconds=seconds)
