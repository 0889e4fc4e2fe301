"""From a source or an artifact to a segment's files."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from lance_cuvs.artifact import StoredArtifact
from lance_cuvs.backends.memory import Budget, Limits
from lance_cuvs.build.encode.executor import encode_shards, start_encoding
from lance_cuvs.build.encode.held import HeldShards
from lance_cuvs.build.encode.ledger import Ledger
from lance_cuvs.build.encode.local import LocalExecutor
from lance_cuvs.build.encode.shards import EncodingJob, Shard
from lance_cuvs.build.writing_plan import (
    bytes_beside_writing,
    for_workers,
    is_worth_spreading,
    plan_writing,
    writing_budget,
)
from lance_cuvs.lance_io.source import Provenance, Snapshot, Source
from lance_cuvs.model import Model
from lance_cuvs.runtime.errors import QualityWarning, warn
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.report import Report
from lance_cuvs.segment import partition_size
from lance_cuvs.segment.age import Age
from lance_cuvs.segment.coding_hints import coding_hints
from lance_cuvs.segment.kept import KeptRun
from lance_cuvs.segment.merge import SortedRun
from lance_cuvs.segment.pages import Workers
from lance_cuvs.segment.writer import Contents, write_files
from lance_cuvs.segment.written import WrittenSegment, default_partition_size


@dataclass(frozen=True, kw_only=True)
class SegmentJob:
    snapshot: Snapshot
    """Any version of the dataset to write in."""
    model: Model
    interleaved: bool = True
    """False for a segment of chosen fragments, which Lance may be asked to merge with others."""
    target_partition_size: int | None = None
    limits: Limits
    hints: dict[str, str] | None = None
    """For the manifest. By default they say that the model is as new as the source."""
    is_update: bool = False
    codes: str = "nearest"
    """As was asked for. An update's hints have it already."""


def from_source(
    job: SegmentJob,
    source: Source,
    executor: LocalExecutor,
    progress: Progress,
    *,
    filter_nan: bool,
    warns: bool = True,
    kept: Sequence[KeptRun] = (),
) -> tuple[WrittenSegment, Report]:
    """With no artifact. The codes may take the memory that encoding and writing leave.

    Those of the source's fragments that `kept` has are not read.
    """
    shape, started, provenance = job.model.shape, time.perf_counter(), source.provenance
    budget = writing_budget(shape, job.limits)
    if reused := set().union(*(run.fragment_ids for run in kept)):
        source = source.only(provenance.fragment_ids - reused)
        if not source.num_rows:
            report = Report("cpu", partition_sizes=[0] * shape.num_partitions)
            return _write(job, provenance, kept, _with_kept(report, kept), budget, progress)
    encoded_bytes = source.num_vectors * shape.encoded_bytes
    encoding = start_encoding(source, shape, executor.leaving_room(encoded_bytes))
    shards = [Shard(*each) for each in enumerate(source.shards(encoding.shard_rows))]
    ledger = Ledger(None, source.num_rows, shape.num_partitions, progress)
    ledger.tally.seconds["start"] = time.perf_counter() - started
    vectors = source.num_vectors + sum(run.rows for run in kept)
    room = min(encoding.spare_host_bytes, bytes_beside_writing(shape, vectors, budget))
    if 2 * room < encoded_bytes:
        room = 0  # holding the lesser part would save little, and shrink the merge's windows
    with HeldShards(shape, room) as held:
        encoding_job = EncodingJob(source, job.model, held, filter_nan, min(room, encoded_bytes))
        report, warnings = encode_shards(encoding_job, encoding, shards, ledger)
        if warns:  # before any file exists, as a warning may be an error
            warn(QualityWarning, *warnings)
        if held.spilled_rows:
            note = f"The codes of {held.spilled_rows:,} rows went through a temporary folder."
            report = replace(report, notes=[*report.notes, note])
            ctypes.CDLL(None).malloc_trim(0)  # memory is short, and writing cannot reuse the lanes'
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
    workers: Workers | None = None,
) -> tuple[WrittenSegment, Report]:
    stored.check_counts(provenance.source_rows)
    budget = writing_budget(job.model.shape, job.limits)
    return _write(job, provenance, stored.runs(), stored.report, budget, progress, workers)


def _write(
    job: SegmentJob,
    provenance: Provenance,
    runs: Sequence[SortedRun],
    report: Report,
    budget: Budget,
    progress: Progress,
    workers: Workers | None = None,
) -> tuple[WrittenSegment, Report]:
    """Merge the runs that `report` counted."""
    shape, started = job.model.shape, time.perf_counter()
    sizes = np.array(report.partition_sizes, np.int64)
    plan = plan_writing(shape, sizes, budget)
    if workers and is_worth_spreading(shape, report.rows_indexed, len(runs), plan):
        plan = for_workers(plan, workers.workers_per_node)
    else:
        workers = None
    target = job.target_partition_size or default_partition_size(
        report, provenance.source_rows, provenance.dataset_rows, shape.num_partitions
    )
    contents = Contents(job.model, runs, sizes, job.interleaved)
    files = write_files(
        job.snapshot, contents, plan, lambda rows: progress("write", rows, report.rows_indexed),
        workers,
    )  # fmt: skip
    if workers:
        lost = [f"A worker dropped out of the merge. {why}" for why in workers.failures]
        report = replace(report, notes=[*report.notes, "Ray's workers merged the shards.", *lost])
    seconds = report.seconds | {"write": time.perf_counter() - started}
    hints = job.hints or Age(provenance.dataset_rows, shape.num_partitions).as_hints()
    if not job.is_update:
        sizing = partition_size.as_hints(is_chosen=job.target_partition_size is not None)
        hints = sizing | hints | coding_hints(job.codes, job.model)
    written = WrittenSegment(
        files, provenance, job.model, job.interleaved, target, hints, job.is_update
    )
    return written, replace(report, seconds=seconds)
