"""Encoding a source with a model into a finished artifact, on any executor."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lance_cuvs.artifact import ArtifactWriter, Inventory, Origin, Receipt, StoredArtifact
from lance_cuvs.artifact.reuse import refuse_other_work
from lance_cuvs.artifact.root import Root
from lance_cuvs.build.encode.executor import (
    Executor,
    StartedEncoding,
    encode_shards,
    start_encoding,
)
from lance_cuvs.build.encode.local import LocalExecutor
from lance_cuvs.build.encode.shard_log import ShardLog
from lance_cuvs.build.encode.shards import EncodingJob, Shard
from lance_cuvs.build.planning import BuildRequest
from lance_cuvs.build.resources import Resources
from lance_cuvs.build.tally import Tally
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model import Model
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.numerics.screening import screen
from lance_cuvs.runtime.errors import (
    InvalidArtifactError,
    InvalidDataError,
    LanceCuvsError,
    QualityWarning,
    StaleSourceWarning,
    if_interrupted,
    warn,
)
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.wording import listed


@dataclass(frozen=True)
class ArtifactJob:
    source: Source
    training: IvfTrainingOutput
    """The model, rounded to the column's element type."""
    root: Root
    request: BuildRequest
    resumes_older: bool = True
    """Whether unfinished work on an earlier version of the source may be finished."""

    @property
    def model(self) -> Model:
        return self.training.to_model()


@contextmanager
def open_executor(resources: Resources) -> Iterator[Executor]:
    """Open the executor for an artifact's shards. Do so before training, as Ray may be absent."""
    if not resources.uses_ray:
        yield LocalExecutor(resources)
        return
    from lance_cuvs.build.ray.executor import ray_executor

    with ray_executor(resources) as executor:
        yield executor


def check_artifact(job: ArtifactJob) -> None:
    """Raise if `build_artifact` would refuse the work that is in the directory."""
    if not job.request.overwrite:
        origin_at = partial(_origin_at, job.source)
        refuse_other_work(job.root, _origin(job.source), job.model.fingerprint(), origin_at)


@if_interrupted("Repeat the call to resume; finished work is kept.")
def build_artifact(job: ArtifactJob, executor: Executor, progress: Progress) -> StoredArtifact:
    source, shape, started = job.source, job.model.shape, time.perf_counter()
    encoding = start_encoding(source, shape, executor)
    shard_rows, overwrite = encoding.shard_rows, job.request.overwrite
    inventory = _inventory(source, shard_rows)
    with ArtifactWriter(
        job.root.uri,
        origin=_origin(source),
        training=job.training,
        overwrite=overwrite,
        storage_options=job.root.options,
        origin_at=partial(_origin_at, source) if job.resumes_older and not overwrite else None,
        shard_rows=shard_rows,
        inventory=inventory,
    ) as build:
        finish = partial(_finish, build, encoding, progress, started)
        if build.origin.version != source.version:
            # A row that stops the older version may have been repaired since.
            if job.request.filter_nan or not build.met_bad_row:
                older = source.at_version(build.origin.version)
                is_of_use, staleness = worth_of(older, source)
                warn(StaleSourceWarning, staleness)
                if is_of_use:
                    with suppress(InvalidDataError):
                        return finish(replace(job, source=older), [staleness])
            build.start_over(_origin(source), shard_rows, inventory)
        return finish(job, [])


def _finish(
    build: ArtifactWriter,
    encoding: StartedEncoding,
    progress: Progress,
    started: float,
    job: ArtifactJob,
    notes: list[str],
) -> StoredArtifact:
    source, shape = job.source, job.model.shape
    build.inventory = build.inventory or _inventory(source, build.shard_rows)
    shards = [Shard(*each) for each in enumerate(build.inventory.shards)]
    if any(shards[at].rows != each.source_rows for at, each in build.receipts.items()):
        build.abandon()
        raise InvalidArtifactError(
            "The unfinished work was cut into other shards than this release makes, and has "
            "been removed; repeat the call."
        )
    if build.finished:
        _refuse_rows_left_out(job, shards, build.finished.manifest.shards)
        return build.finished

    shard_log = ShardLog(build, source.num_rows, shape.num_partitions, progress)
    shard_log.tally.seconds["start"] = time.perf_counter() - started
    pending = [shard for shard in shards if shard.index not in build.receipts]
    encoding_job = EncodingJob(source, job.model, build.writer, job.request.filter_nan)
    try:
        _refuse_rows_left_out(job, shards, build.receipts.values())
        report, warnings = encode_shards(encoding_job, encoding, pending, shard_log)
    except InvalidDataError:
        build.note_bad_row()
        raise
    seconds = report.seconds | {"total": time.perf_counter() - started}
    report = replace(report, seconds=seconds, notes=[*report.notes, *notes])
    artifact = build.commit(len(shards), report.with_text(source.snapshot.redacted))
    warn(QualityWarning, *warnings)
    return artifact


def worth_of(older: Source, source: Source) -> tuple[bool, str]:
    """Return whether work on an older version can still be committed, and the warning to give."""
    provenance = older.provenance
    current = provenance.current_in(source.snapshot)
    if not current:
        return False, (
            f"The unfinished work is for version {older.version}, whose rows have all been "
            f"compacted or replaced, so it could not be committed. Encoding version "
            f"{source.version} instead, with the same model."
        )
    lost = provenance.fragment_ids - current
    remedy = "Rows added or changed since stay unindexed."
    if lost:
        remedy += (
            f" So do those of the fragments {listed(lost)}, which were compacted, rewritten or "
            "deleted; commit with write_segment(), as create_index may refuse."
        )
    return True, (
        f"Resuming the build of version {older.version}, although the source is now at version "
        f"{source.version}. {remedy}"
    )


def _inventory(source: Source, shard_rows: int) -> Inventory:
    return Inventory(source.provenance, source.shards(shard_rows))


def _refuse_rows_left_out(job: ArtifactJob, shards: list[Shard], done: Iterable[Receipt]) -> None:
    """Without `filter_nan`, raise for a row that earlier work left out, and name that row."""
    if job.request.filter_nan:
        return
    source, metric = job.source, job.model.metric
    buffer = np.empty((1024, source.column.dimension), source.column.dtype)
    for span in (span for each in done if each.left_out for span in shards[each.index].spans):
        for batch in source.read(span, buffer):
            Tally().admit(batch, screen(buffer[: len(batch.row_ids)], metric), filter_nan=False)


def _origin(source: Source) -> Origin:
    column = source.column.path
    return Origin(source.uri, source.version, source.identity, column, source.fragment_ids)


def _origin_at(source: Source, version: int) -> Origin | None:
    try:
        return _origin(source.at_version(version)) if version < source.version else None
    except LanceCuvsError:
        return None
