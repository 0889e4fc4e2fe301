"""Writing a segment's files, from a source's rows or from an artifact's shards."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from lance_cuvs.artifact import StoredArtifact
from lance_cuvs.backends.memory import Budget
from lance_cuvs.build.encode.executor import Executor, encode_shards, start_encoding
from lance_cuvs.build.encode.held import HeldShards, Holding
from lance_cuvs.build.encode.local import LocalExecutor
from lance_cuvs.build.encode.shard_log import ShardLog
from lance_cuvs.build.encode.shards import EncodingJob, Shard
from lance_cuvs.build.link.local import Graphs
from lance_cuvs.build.link.partitions import LinkingJob
from lance_cuvs.build.resources import Resources
from lance_cuvs.build.room import require_room_for_codes, require_upload
from lance_cuvs.build.writing_plan import bytes_beside_writing, plan_writing, writing_budget
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Provenance, Snapshot, Source
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.runtime.errors import QualityWarning, warn
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.report import Report
from lance_cuvs.segment.codes_file import Contents
from lance_cuvs.segment.hints import Age
from lance_cuvs.segment.kept import KeptRun
from lance_cuvs.segment.merge import MergePlan, SortedRun
from lance_cuvs.segment.spill import are_too_many, merge_neighbours, spilled_bytes
from lance_cuvs.segment.writer import write_files
from lance_cuvs.segment.written import WrittenSegment, default_partition_size

_WHERE = ("backend", "devices", "fallback_reason", "passed_over")
_MANY_RUNS = "merged from very many shards at once, as TMPDIR has no room to join them first"
_NO_COPY = "downloaded again for the graphs, as TMPDIR has no room for a copy of the codes"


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
    seed: int = 0
    """The seed of the graphs."""


def from_source(
    job: SegmentJob,
    source: Source,
    progress: Progress,
    *,
    filter_nan: bool,
    warns: bool = True,
    kept: Sequence[KeptRun] = (),
    on_encoded: Callable[[], object] = lambda: None,
) -> tuple[WrittenSegment, Report]:
    """Encode a source and write a segment's files, with no artifact in between.

    The codes stay in the memory that encoding and writing leave, or else go through a temporary
    file. Fragments that `kept` covers are not read: their codes are copied from it.
    """
    shape, started, provenance = job.model.shape, time.perf_counter(), source.provenance
    budget = writing_budget(shape, job.resources.limits)
    if reused := set().union(*(run.fragment_ids for run in kept)):
        source = source.only(provenance.fragment_ids - reused)
        if not source.num_rows:
            report = Report("cpu", partition_sizes=[0] * shape.num_partitions)
            return _write(job, provenance, [*kept], _with_kept(report, kept), budget, progress)
    encoded_bytes = source.num_vectors * shape.encoded_bytes
    executor = LocalExecutor(replace(job.resources, held_bytes=encoded_bytes))
    encoding = start_encoding(source, shape, executor)
    vectors = source.num_vectors + sum(run.rows for run in kept)
    # To refuse now what would be too large even in equal partitions. While a resident column takes
    # memory, that would refuse graphs which fit once it is released.
    if shape.graph and not source.shelf:
        executor.start_linking(
            shape, np.full(shape.num_partitions, vectors // shape.num_partitions)
        )
    shards = [Shard(*each) for each in enumerate(source.shards(encoding.shard_rows))]
    shard_log = ShardLog(None, source.num_rows, shape.num_partitions, progress)
    shard_log.tally.seconds["start"] = time.perf_counter() - started
    room = min(encoding.spare_host_bytes, bytes_beside_writing(shape, vectors, budget))
    holding = Holding.plan(encoded_bytes, len(shards), room)
    require_room_for_codes(source, shape, holding.most_bytes if holding.group == 1 else 0)
    with HeldShards(shape, holding) as held:
        reserved = holding.reserved_bytes(encoded_bytes)
        encoding_job = EncodingJob(source, job.model, held, filter_nan, reserved)
        report, warnings = encode_shards(encoding_job, encoding, shards, shard_log)
        on_encoded()
        if warns:  # before any file exists, as a warning may be an error
            warn(QualityWarning, *warnings)
        if held.spilled_rows:
            note = f"The codes of {held.spilled_rows:,} rows went through a temporary folder."
            report = replace(report, notes=[*report.notes, note])
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
                trim(0)  # writing cannot reuse what the lanes freed
        pa.default_memory_pool().release_unused()  # what sorting left, as the plan counts on
        budget = budget.with_host(budget.allowed.host - held.held_bytes)
        runs, report = [*kept, *held.runs], _with_kept(report, kept)
        return _write(job, provenance, runs, report, budget, progress, release=held.release)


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
    executor: Executor | None = None,
) -> tuple[WrittenSegment, Report]:
    """Merge an artifact's shards. Any graphs are built by `executor`, or else on this host."""
    stored.check_counts(provenance.source_rows)
    budget = writing_budget(job.model.shape, job.resources.limits)
    return _write(job, provenance, [*stored.runs()], stored.report, budget, progress, executor)


def _write(
    job: SegmentJob,
    provenance: Provenance,
    runs: list[SortedRun],
    report: Report,
    budget: Budget,
    progress: Progress,
    executor: Executor | None = None,
    release: Callable[[], object] = lambda: None,
) -> tuple[WrittenSegment, Report]:
    """Merge the runs into a segment's files. `report` must have their partition sizes.

    Before any graph is built, `runs` is emptied and `release` is called, to free their memory.
    """
    shape, total, marks = job.model.shape, report.rows_indexed, [time.perf_counter()]
    sizes = np.array(report.partition_sizes, np.int64)
    plan = plan_writing(shape, sizes, budget)
    require_upload(job.snapshot, shape, total)
    linking, slow_paths = None, dict(report.slow_paths)

    def link(uuid: str, copy: Path | None) -> Graphs:
        nonlocal linking
        marks.append(time.perf_counter())
        runs.clear()
        spills.close()
        linking = (executor or LocalExecutor(job.resources)).start_linking(shape, sizes)
        linked = LinkingJob(job.snapshot, uuid, job.model, sizes, job.seed, copy)
        yield from linking.graphs(
            linked, lambda rows: progress("link", min(rows, total - 1), total)
        )
        progress("link", total, total)

    with ExitStack() as spills:
        spills.callback(release)
        if not _merge_until_few(runs, shape, total, plan, spills):
            slow_paths[_MANY_RUNS] = total
        wants_copy = bool(shape.graph) and job.snapshot.is_on_a_store and not job.resources.uses_ray
        has_room = wants_copy and spilled_bytes(shape, total, runs=1) <= storage.temporary_room()
        if wants_copy and not has_room:
            slow_paths[_NO_COPY] = total
        files = write_files(
            job.snapshot, Contents(job.model, runs, sizes, job.interleaved), plan,
            lambda rows: progress("write", rows, total), link, copies_codes=has_room,
        )  # fmt: skip
    target = job.target_partition_size or default_partition_size(
        report, provenance.source_rows, provenance.dataset_rows, shape
    )
    hints = Age(provenance.dataset_rows, shape.num_partitions).as_hints() | job.hints
    written = WrittenSegment(
        files, provenance, job.model, job.interleaved, target, hints, job.is_update
    )
    stages = np.diff([*marks, time.perf_counter()]).tolist()
    seconds = report.seconds | dict(zip(("write", "link"), stages, strict=False))
    size = sum(map(files.size, files.extents))
    report = replace(report, seconds=seconds, slow_paths=slow_paths, bytes_written=size)
    return written, _with_linking(report, linking.report()) if linking else report


def _merge_until_few(
    runs: list[SortedRun], shape: ModelShape, rows: int, plan: MergePlan, spills: ExitStack
) -> bool:
    """Replace too many runs by fewer, longer ones. Return False if `TMPDIR` has no room."""
    while are_too_many(runs, rows, plan):
        if spilled_bytes(shape, rows, len(runs)) > storage.temporary_room():
            return False
        with spills.pop_all():  # the last pass's, which go once they are read
            runs[:] = merge_neighbours(runs, shape, plan, spills)
    return True


def _with_linking(report: Report, linked: Report) -> Report:
    """Add where the graphs were built. A report names the GPU if either stage had one."""
    notes = [*report.notes, *linked.notes]
    notes += [f"{each.name} dropped out: {each.failure}" for each in linked.devices if each.failure]
    if (count := sum(each.rows > 0 for each in linked.devices)) > 1:
        notes.append(f"{count} devices shared the graphs.")
    if report.backend != linked.backend:
        notes.append(f"The codes came from {report.backend}, and the graphs from {linked.backend}.")
    if report.backend == "cpu" != linked.backend:
        where = {name: getattr(linked, name) for name in _WHERE}
        return replace(report, notes=notes, **where)
    return replace(report, notes=notes)
