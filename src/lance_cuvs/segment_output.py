"""An uncommitted index segment as users hold it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lance_cuvs import storage
from lance_cuvs.backends.selector import Request
from lance_cuvs.errors import (
    ExistingIndexWarning,
    InvalidArgumentError,
    InvalidSegmentError,
    StaleSourceWarning,
    warn,
)
from lance_cuvs.progress import silent
from lance_cuvs.report import Report
from lance_cuvs.run.local import LocalExecutor
from lance_cuvs.run.segments import SegmentJob, from_source
from lance_cuvs.run.shards import Resources
from lance_cuvs.segment.checks import plan_commit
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
    ) -> None:
        self._name, self._written = name, written
        self._training_report, self._report = training_report, report
        self._snapshot, self._resources = snapshot, resources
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

    def commit_options(self, dataset: Dataset, *others: Segment) -> dict[str, Any]:
        """Every argument of `dataset.commit_existing_index_segments`, checked for that handle.

        The files are read against their checksums, and only fragments that still hold the encoded
        vectors are claimed. If the index to be replaced has meanwhile gained fragments, by a
        compaction or by `optimize_indices`, they are encoded now, into a second segment.

        Args:
            dataset: The handle that will commit, at any version.
            others: Segments for other `fragment_ids`, to be committed in the same call.

        Raises:
            StaleDatasetError: Call `dataset.checkout_latest()`, and then this again.
            InvalidSegmentError: The commit would not give a right index.
        """
        written = [each._written for each in (self, *self._siblings(others))]
        handle = Snapshot.open(dataset, None)
        plan = plan_commit(handle, self.name, written)
        warn(ExistingIndexWarning, *plan.index_concerns)
        warn(StaleSourceWarning, *plan.staleness)
        claims = [*zip(written, plan.coverage, strict=True)]
        claims += self._take_over(handle, plan.column, plan.taken_over)
        entries = [each.entry(self.name, handle, ids) for each, ids in claims if ids]
        return {"index_name": self.name, "column": plan.column, "segments": entries}

    def discard(self) -> None:
        """Remove the files. Refuses if any version of the dataset has them in an index."""
        segments = [self._written, *self._supplements]
        if latest := self._snapshot.reopened():
            for each in segments:
                if version := each.committed_version(latest):
                    raise InvalidSegmentError(
                        f"Segment {each.files.uuid} is committed in version {version} of "
                        f"{storage.shown(latest.uri)}, whose searches need its files. Use "
                        "drop_index, and then cleanup_old_versions."
                    )
        for each in segments:
            each.files.remove(self._snapshot)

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

    def _take_over(
        self, handle: Snapshot, column: str, fragment_ids: set[int]
    ) -> Iterator[tuple[WrittenSegment, set[int]]]:
        """Segments for these fragments: those of earlier calls, and a new one for the rest."""
        for each in self._supplements:
            if fragment_ids and each.provenance.version <= handle.version:
                claimed = fragment_ids & each.provenance.current_in(handle)
                if claimed and not each.files.fault(handle):
                    fragment_ids = fragment_ids - claimed
                    yield each, claimed
        if not fragment_ids:
            return
        own, resources = self._written, self._resources
        source = Source(handle, column, tuple(sorted(fragment_ids)))
        job = SegmentJob(
            handle, own.model, own.interleaved, own.target_partition_size, resources.limits
        )
        executor = LocalExecutor(resources, "auto")
        written, _ = from_source(job, source, executor, silent, filter_nan=True, warns=False)
        self._supplements.append(written)
        yield written, fragment_ids

    def __getstate__(self) -> dict[str, Any]:
        # The process that commits may lack the GPUs of the one that built.
        backend = "cpu" if self._resources.request.backend == "cpu" else "auto"
        return {**vars(self), "_resources": replace(self._resources, request=Request(backend, {}))}

    def __repr__(self) -> str:
        return f"Segment({self.uuid!r}, name={self.name!r}, rows={self.report.rows_indexed})"
