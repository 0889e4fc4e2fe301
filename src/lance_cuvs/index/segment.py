"""An uncommitted index segment as users hold it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lance_cuvs.backends.request import Request
from lance_cuvs.build.resources import Resources
from lance_cuvs.build.segments import SegmentJob, from_source
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Dataset, Snapshot, Source
from lance_cuvs.model import Model
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.arguments import boolean
from lance_cuvs.runtime.errors import (
    ExistingIndexWarning,
    InvalidArgumentError,
    InvalidSegmentError,
    QualityWarning,
    StaleSourceWarning,
    warn,
)
from lance_cuvs.runtime.progress import silent
from lance_cuvs.runtime.report import Report
from lance_cuvs.segment import history
from lance_cuvs.segment.attempts import Attempt, CommitOptions
from lance_cuvs.segment.checks import CommitPlan, plan_commit
from lance_cuvs.segment.hints import Age
from lance_cuvs.segment.kept import KeptRun, keep_current
from lance_cuvs.segment.live import version_with
from lance_cuvs.segment.written import WrittenSegment, entries


class Segment:
    """Index files in a dataset's `_indices/<uuid>/`, of no effect until committed.

    It pickles, without the dataset's credentials.
    """

    def __init__(
        self,
        name: str,
        written: WrittenSegment,
        training: IvfTrainingOutput,
        report: Report,
        snapshot: Snapshot,
        resources: Resources,
        filter_nan: bool,
    ) -> None:
        self._name, self._written = name, written
        self._training, self._report = training, report
        self._snapshot, self._resources, self._filter_nan = snapshot, resources, filter_nan
        self._catch_ups: list[WrittenSegment] = []
        self._attempts: list[Attempt] = []

    @property
    def uuid(self) -> str:
        """The name of the segment's folder."""
        return self._written.files.uuid

    @property
    def name(self) -> str:
        """The name of the index that the commit makes, replaces or extends."""
        return self._name

    @property
    def training(self) -> IvfTrainingOutput:
        """The model, in the column's element type."""
        return self._training

    @property
    def report(self) -> Report:
        """The account of encoding and writing. That of training is in `training`."""
        return self._report

    def commit_options(
        self, dataset: Dataset, *others: Segment, catch_up: bool = False
    ) -> dict[str, Any]:
        """Return the arguments of `dataset.commit_existing_index_segments`, checked for `dataset`.

        The files are read against their checksums, unless an object store lists them unchanged.
        Only fragments that still hold the encoded vectors are claimed. If the index to be replaced
        has meanwhile gained fragments, by a compaction or by `optimize_indices`, they are encoded
        now, into a further segment.

        Args:
            dataset: The handle that will commit, at any version.
            others: Segments for other `fragment_ids`, to be committed in the same call.
            catch_up: Also encode all else that was added or rewritten between the build and the
                handle's version.

        Raises:
            StaleDatasetError: Call `dataset.checkout_latest()`, and then this again.
            InvalidSegmentError: The commit would not give a right index.
        """
        parts = [self, *self._siblings(others)]
        written, handle = [each._written for each in parts], Snapshot.open(dataset, None)
        plan = plan_commit(handle, self.name, written, catch_up=boolean("catch_up", catch_up))
        warn(ExistingIndexWarning, *plan.index_warnings)
        warn(StaleSourceWarning, *plan.staleness)
        claims = [*zip(written, plan.coverage, strict=True), *self._catch_up_claims(handle, plan)]
        claims = [(each, ids) for each, ids in claims if ids]
        uuids = {each.files.uuid for each, _ in claims}
        fragment_ids = set().union(*(ids for _, ids in claims))
        attempt = Attempt(self.name, handle.version, uuids, fragment_ids)
        for segment in parts:
            segment._snapshot = handle  # which has credentials, as a pickle does not
            segment._attempts.append(attempt)
        # Options that were given out earlier can still be committed, until Lance would refuse them.
        if unused := [each for each in self._catch_ups if each.files.uuid not in uuids]:
            self._remove(unused, self._attempts, handle)
        arguments = {"index_name": self.name, "column": plan.column}
        return CommitOptions(arguments | {"segments": entries(self.name, handle, claims)}, attempt)

    def discard(
        self, *, force: bool = False, storage_options: dict[str, str] | None = None
    ) -> None:
        """Remove the files, unless a version of the dataset has them in an index or may get them.

        A commit that timed out or was interrupted can still land. So once what `commit_options`
        returned has been used, the files go only if another version conflicts with that commit.
        A pickled copy knows only of earlier commits, so discard through the copy that committed.

        Args:
            force: You know that no commit is under way. A committed segment is still refused.
            storage_options: Credentials, for a segment that was pickled.

        Raises:
            InvalidSegmentError: Some of the files have to stay.
        """
        force, snapshot = boolean("force", force), self._snapshot.with_options(storage_options)
        begun = [each for each in self._attempts if each.has_begun and not force]
        if refusal := self._remove([self._written, *self._catch_ups], begun, snapshot):
            raise InvalidSegmentError(refusal)

    def _remove(
        self, segments: list[WrittenSegment], attempts: list[Attempt], snapshot: Snapshot
    ) -> str | None:
        """Remove the segments that no version has and no attempt can commit.

        Return the reason why the first of the others has to stay, or None if all were removed.
        """
        latest, place, refusals = snapshot.reopened(), storage.shown(snapshot.uri), []
        pending = [each for each in attempts if latest and not each.is_refused(latest)]
        for segment in segments:
            uuid, built = segment.files.uuid, segment.provenance.version
            if version := latest and version_with(latest, {uuid}, after=built):
                refusals.append(
                    f"Segment {uuid} is committed in version {version} of {place}, whose searches "
                    "need its files. Use drop_index, and then cleanup_old_versions."
                )
            elif any(uuid in each.uuids for each in pending):
                refusals.append(
                    f"The outcome of the commit of segment {uuid} to {place} is unknown, as a "
                    "store can apply a request late. Leave its files to cleanup_old_versions; or, "
                    "if no commit was sent, call discard(force=True)."
                )
            else:
                segment.files.remove(snapshot)
                self._catch_ups = [each for each in self._catch_ups if each is not segment]
        return next(iter(refusals), None)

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

    def _catch_up_claims(
        self, handle: Snapshot, plan: CommitPlan
    ) -> list[tuple[WrittenSegment, set[int]]]:
        """Return segments that cover `plan.to_encode`, newest first, each with its fragments.

        Segments that earlier calls wrote are reused, and only the other fragments are encoded.
        """
        claims, wanted = [], set(plan.to_encode)
        for each in reversed(self._catch_ups):
            if current := wanted and each.usable_in(handle) & wanted:
                claims.append((each, current))
                wanted = wanted - current
        if wanted:
            source = Source(handle, plan.column, tuple(sorted(wanted)))
            catch_up = self._write_catch_up(source, stands_alone=not any(plan.coverage))
            claims.insert(0, (catch_up, wanted))
        return claims

    def _write_catch_up(self, source: Source, *, stands_alone: bool) -> WrittenSegment:
        own, handle = self._written, source.snapshot
        hints = own.hints
        if stands_alone and not own.is_update and (age := Age.from_hints(hints)):
            # Beside no older segment, its rows would all pass for those that were trained on.
            added = age.added_rows + history.rows_written(own.provenance, handle)
            hints = hints | age._replace(added_rows=added).as_hints()
            if 2 * added > source.whole().num_rows:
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
            resources=self._resources,
            hints=hints,
        )
        written, _ = from_source(job, source, silent, filter_nan=self._filter_nan, warns=False)
        self._catch_ups.append(written)
        return written

    def __getstate__(self) -> dict[str, Any]:
        # The process that commits may lack the GPUs of the one that built.
        backend = "cpu" if self._resources.request.backend == "cpu" else "auto"
        resources = replace(self._resources, request=Request(backend, {}), ray_address=None)
        return vars(self) | {"_resources": resources, "_snapshot": self._snapshot.without_secrets()}

    def __repr__(self) -> str:
        return f"Segment({self.uuid!r}, name={self.name!r}, rows={self.report.rows_indexed})"


def reusable_codes(segment: Segment, source: Source, model: Model) -> list[KeptRun]:
    """Return the codes that a new segment of this source and model can copy from `segment`."""
    own, snapshot = segment._written, source.snapshot
    is_of_the_column = own.provenance.field_id == source.field_id
    if not (is_of_the_column and own.model.fingerprint() == model.fingerprint()):
        return []
    current = own.usable_in(snapshot).intersection(source.fragment_rows)
    return [keep_current(own.stored_in(snapshot), source, current)] if current else []
