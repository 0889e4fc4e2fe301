"""From a source and a model to a committed artifact, on any executor."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from lance_cuvs import storage
from lance_cuvs.arguments import Metric
from lance_cuvs.artifact import Build, Origin, Receipt, StoredArtifact
from lance_cuvs.backends.contract import Progress
from lance_cuvs.backends.screening import screen
from lance_cuvs.errors import InvalidArtifactError, InvalidDataError, LanceCuvsError
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.report import Report
from lance_cuvs.run import quality
from lance_cuvs.run.ledger import Ledger
from lance_cuvs.run.plan import shard_rows_for
from lance_cuvs.run.shards import EncodingJob, Shard
from lance_cuvs.run.tally import Tally
from lance_cuvs.source import Source
from lance_cuvs.training_output import IvfPqTrainingOutput


class Executor(Protocol):
    def start(self, source: Source, shape: ModelShape, shard_rows: int) -> int:
        """Fail now if the job cannot run. Return `shard_rows`, or fewer to fit in memory."""

    def run(self, job: EncodingJob, shards: Sequence[Shard], ledger: Ledger) -> Report:
        """Record every shard in the ledger, and report where they ran."""


@dataclass(frozen=True)
class BuildJob:
    source: Source
    model: Model
    training_report: Report
    artifact_uri: storage.Uri
    storage_options: storage.Options
    filter_nan: bool
    overwrite: bool
    version_is_chosen: bool
    """The caller passed an open dataset, so work on no other version may be resumed."""


@dataclass(frozen=True)
class Built:
    artifact: StoredArtifact
    concerns: Sequence[str] = ()
    staleness: str | None = None


def build_artifact(job: BuildJob, executor: Executor, progress: Progress) -> Built:
    source, shape, started = job.source, job.model.shape, time.perf_counter()
    _require_rows(source, source.num_rows, Tally())
    shard_rows = shard_rows_for(shape, source.num_rows, source.num_vectors)
    shard_rows = executor.start(source, shape, shard_rows)
    resumes_older = not (job.version_is_chosen or job.overwrite)
    with Build.open(
        job.artifact_uri,
        origin=_origin(source),
        training=IvfPqTrainingOutput.from_model(job.model, job.training_report),
        overwrite=job.overwrite,
        storage_options=job.storage_options,
        origin_at=partial(_origin_at, source) if resumes_older else None,
        shard_rows=shard_rows,
    ) as build:
        staleness = None
        if build.origin.version != source.version:
            staleness = (
                f"Resumed the build of version {build.origin.version}, although the source is now "
                f"at version {source.version}. Finalize on artifact.dataset_version; later rows "
                "stay unindexed."
            )
            source = source.at_version(build.origin.version)
        shards = [Shard(*each) for each in enumerate(source.shards(build.shard_rows))]
        if any(shards[at].rows != each.source_rows for at, each in build.receipts.items()):
            build.abandon()
            raise InvalidArtifactError(
                "The unfinished work was cut into other shards than this release makes, and has "
                "been removed; repeat the call."
            )
        if not job.filter_nan:
            done = build.finished.manifest.shards if build.finished else build.receipts.values()
            _refuse_rows_left_out(source, shape.metric, shards, done)
        if build.finished:
            return Built(build.finished)

        ledger = Ledger(build, source.num_rows, progress)
        ledger.tally.seconds["start"] = time.perf_counter() - started
        report = _encode(replace(job, source=source), executor, build, shards, ledger)
        concerns = quality.left_out_concerns("the rows", ledger.rows_indexed, ledger.tally.left_out)
        if source.fragment_ids is None:  # a few fragments may well lie in a few partitions
            remedy = "look for duplicates, or train on this data"
            concerns += quality.balance_concerns(ledger.partition_sizes, remedy)
        ledger.tally.seconds["total"] = time.perf_counter() - started
        notes = [*report.notes, *concerns, *filter(None, [staleness])]
        report = replace(ledger.completed(report), notes=notes)
        return Built(build.commit(len(shards), report), concerns, staleness)


def _encode(
    job: BuildJob, executor: Executor, build: Build, shards: list[Shard], ledger: Ledger
) -> Report:
    pending = [shard for shard in shards if shard.index not in build.receipts]
    encoding = EncodingJob(job.source, job.model, build.writer, job.filter_nan)
    try:
        with ledger.tally.timing("encode"):
            report = executor.run(encoding, pending, ledger)
        _require_rows(job.source, ledger.rows_indexed, ledger.tally)
    except InvalidDataError:
        # Otherwise the next call would resume this version, whatever had been repaired since.
        build.abandon()
        raise
    return report


def _require_rows(source: Source, rows: int, tally: Tally) -> None:
    """A segment may be empty; a whole index that finds nothing is surely a mistake."""
    if not rows and source.fragment_ids is None:
        left_out = f" (left out: {quality.reasons(tally.left_out)})" if tally.left_out else ""
        raise InvalidDataError(
            f"Column {source.column.path!r} has no valid rows to index{left_out}; add some."
        )


def _refuse_rows_left_out(
    source: Source, metric: Metric, shards: list[Shard], done: Iterable[Receipt]
) -> None:
    """Earlier work may have left out rows that this call refuses; find one to name."""
    buffer = np.empty((1024, source.column.dimension), source.column.dtype)
    for span in (span for each in done if each.left_out for span in shards[each.index].spans):
        for batch in source.read(span, buffer):
            Tally().admit(batch, screen(buffer[: len(batch.row_ids)], metric), filter_nan=False)


def _origin(source: Source) -> Origin:
    column = source.column.path
    return Origin(source.uri, source.version, source.identity, column, source.fragment_ids)


def _origin_at(source: Source, version: int) -> Origin | None:
    try:
        return _origin(source.at_version(version))
    except LanceCuvsError:
        return None
