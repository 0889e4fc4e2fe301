"""An uncommitted index segment as users hold it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lance_cuvs import storage
from lance_cuvs.arguments import boolean
from lance_cuvs.backends.request import Request
from lance_cuvs.errors import (
    ExistingIndexWarning,
    InvalidArgumentError,
    InvalidSegmentError,
    QualityWarning,
    StaleSourceWarning,
    warn,
)
from lance_cuvs.model import Model
from lance_cuvs.progress import silent
from lance_cuvs.report import Report
from lance_cuvs.run.local import LocalExecutor
from lance_cuvs.run.segments import SegmentJob, from_source
from lance_cuvs.run.shards import Resources
from lance_cuvs.segment import history
from lance_cuvs.segment.age import Age
from lance_cuvs.segment.checks import plan_commit
from lance_cuvs.segment.kept import KeptRun, keep_current
from lance_cuvs.segment.written import WrittenSegment
from lance_cuvs.source import Dataset, Snapshot, Source
from lance_cuvs.training_output import IvfTrainingOutput


class Segment:
    """Index files in a dataset's `_indices/<uuid>/`, of no effect until committed. Pickles."""

    def __init__(
        self,
        name: str,
        written: WrittenSegment,
        training_report: Report,
        report: Report,
        snapshot: Snapshot,
        resources: Resources,
        *,
        filter_nan: bool = True,
    ) -> None:
        self._name, self._written = name, written
        self._training_report, self._report = training_report, report
        self._snapshot, self._resources, self._filter_nan = snapshot, resources, filter_nan
        self._supplements: list[WrittenSegment] = []

    @property
    def uuid(self) -> str:
        return self._written.files.uuid

    @property
    def name(self) -> str:
        """Of the index that the commit makes, replaces or extends."""
        return self._name

    @property
    def training(self) -> IvfTrainingOutput:
        """The model, in the column's element type."""
        return IvfTrainingOutput.from_model(self._written.model, self._training_report)

    @property
    def report(self) -> Report:
        return self._report

    def commit_options(
        self, dataset: Dataset, *others: Segment, catch_up: bool = False
    ) -> dict[str, Any]:
        """Every argument of `dataset.commit_existing_index_segments`, checked for that handle.

        The files are read against their checksums, and only fragments that still hold the encoded
        vectors are claimed. If the index to be replaced has meanwhile gained fragments, by a
        compaction or by `optimize_indices`, they are encoded now, into a second segment.

        Args:
            dataset: The handle that will commit, at any version.
            others: Segments for other `fragment_ids`, to be committed in the same call.
            catch_up: Also encode, into that second segment, all else that was added or rewritten
                between the build and the handle's version.

        Raises:
            StaleDatasetError: Call `dataset.checkout_latest()`, and then this again.
            InvalidSegmentError: The commit would not give a right index.
        """
        written = [each._written for each in (self, *self._siblings(others))]
        handle = Snapshot.open(dataset, None)
        plan = plan_commit(handle, self.name, written, catch_up=boolean("catch_up", catch_up))
        warn(ExistingIndexWarning, *plan.index_concerns)
        warn(StaleSourceWarning, *plan.staleness)
        claims = [*zip(written, plan.coverage, strict=True)]
        if plan.to_encode:
            source = Source(handle, plan.column, tuple(sorted(plan.to_encode)))
            supplement = self._supplement(source, stands_alone=not any(plan.coverage))
            claims.append((supplement, plan.to_encode))
        entries = [each.entry(self.name, handle, ids) for each, ids in claims if ids]
        return {"index_name": self.name, "column": plan.column, "segments": entries}

    def discard(self) -> None:
        """Remove the files. Refuses if any version of the dataset has them in an index."""
        if committed := self._committed():
            uuid, version = next(iter(committed.items()))
            raise InvalidSegmentError(
                f"Segment {uuid} is committed in version {version} of "
                f"{storage.shown(self._snapshot.uri)}, whose searches need its files. Use "
                "drop_index, and then cleanup_old_versions."
            )
        for each in (self._written, *self._supplements):
            each.files.remove(self._snapshot)

    def _committed(self) -> dict[str, int]:
        """By UUID, the newest version that has each of these files in an index."""
        if (latest := self._snapshot.reopened()) is None:
            return {}
        return {
            each.files.uuid: version
            for each in (self._written, *self._supplements)
            if (version := each.committed_version(latest))
        }

    def _siblings(self, others: tuple[object, ...]) -> list[Segment]:
        siblings = []
        for other in others:
            if not isinstance(other, Segment):
                raise InvalidArgumentError(
                    f"commit_options was given a {type(other).__name__}; after the dataset, pass "
                    "each further Segment as an argument of its own."
                )
            if other.name != self.name:
                raise InvalidSegmentError(
                    f"The segments are for the indexes {self.name!r} and {other.name!r}; build "
                    "them with one name, or commit them apart."
                )
            siblings.append(other)
        return siblings

    def _supplement(self, source: Source, *, stands_alone: bool) -> WrittenSegment:
        """A segment for all of `source`, which reuses what earlier calls have encoded of it."""
        own, handle, wanted = self._written, source.snapshot, set(source.fragment_rows)
        last = self._supplements[-1] if self._supplements else None
        current = last.usable_in(handle) & wanted if last else set()
        if last and current == wanted:
            return last
        kept = [keep_current(last.stored_in(handle), source, current)] if last and current else []
        hints = own.hints
        if stands_alone and not own.is_update and (age := Age.from_hints(hints)):
            # Beside no older segment, its rows would all pass for those that were trained on.
            added = age.added_rows + history.rows_written(own.provenance, handle)
            hints = hints | age._replace(added_rows=added).as_hints()
            if 2 * added > source.num_rows:
                warn(
                    QualityWarning,
                    "Most rows were written again after the model was trained. If their vectors "
                    "changed, searches will miss many of them until the index is rebuilt.",
                )
        job = SegmentJob(
            snapshot=handle,
            model=own.model,
            interleaved=own.interleaved,
            target_partition_size=own.target_partition_size,
            limits=self._resources.limits,
            hints=hints,
        )
        executor = LocalExecutor(self._resources, "auto")
        written, _ = from_source(
            job, source, executor, silent, filter_nan=self._filter_nan, warns=False, kept=kept
        )
        self._supplements.append(written)
        return written

    def __getstate__(self) -> dict[str, Any]:
        # The process that commits may lack the GPUs of the one that built.
        backend = "cpu" if self._resources.request.backend == "cpu" else "auto"
        return {**vars(self), "_resources": replace(self._resources, request=Request(backend, {}))}

    def __repr__(self) -> str:
        return f"Segment({self.uuid!r}, name={self.name!r}, rows={self.report.rows_indexed})"


def remove_uncommitted(segment: Segment) -> list[str]:
    """Remove those of its folders that no version uses, and return the UUIDs of the rest."""
    committed = segment._committed()
    for each in (segment._written, *segment._supplements):
        if each.files.uuid not in committed:
            each.files.remove(segment._snapshot)
    return list(committed)


def reusable_codes(segment: Segment, source: Source, model: Model) -> list[KeptRun]:
    """What another segment, of that source and model, can copy from this one."""
    own, snapshot = segment._written, source.snapshot
    is_of_the_column = own.provenance.field_id == source.field_id
    if not (is_of_the_column and own.model.fingerprint() == model.fingerprint()):
        return []
    current = own.usable_in(snapshot).intersection(source.fragment_rows)
    return [keep_current(own.stored_in(snapshot), source, current)] if current else []
