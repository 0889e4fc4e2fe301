"""One run of `maintain_index`: making a segment, keeping up with other writers, and committing."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from lance_cuvs.index.building import plan_build, run_build
from lance_cuvs.index.committing import Committer, EmptyCommitError
from lance_cuvs.index.deciding import Action, MaintenanceRequest, Step, build_request, decide
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.index.segment import Segment
from lance_cuvs.index.update import plan_update, run_update
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Source
from lance_cuvs.lance_io.source.column import path_of
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.errors import (
    NOTICE,
    InvalidDataError,
    LanceCuvsWarning,
    RecallError,
    StaleDatasetError,
    StorageError,
    log,
    warn,
)
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.report import Report
from lance_cuvs.segment import files

_ATTEMPTS = 8


@dataclass(frozen=True, kw_only=True)
class MaintenanceResult:
    """What `maintain_index` did or would do, and the state of the index afterwards."""

    action: Action
    """One of `build`, `update`, `rebuild` and `none`."""
    reason: str
    dry_run: bool
    dataset_uri: str
    dataset_version: int
    """The version that has the new index; or without a commit, the version that was examined."""
    column: str
    name: str
    index_type: str | None
    """The live index's type; None while there is no index."""
    indexed_rows: int
    unindexed_rows: int
    segments: int
    uuid: str | None = None
    """The committed segment's UUID. It and the later fields are None if nothing was committed."""
    recall: float | None = None
    """The recall that was measured for `min_recall`."""
    model: IvfTrainingOutput | None = None
    report: Report | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as values that JSON can hold, as `lance-cuvs index --json` does."""
        model, report = self.model, self.report
        return vars(self) | {
            "model": model and model.to_dict(),
            "report": report and report.to_dict(),
        }


@dataclass(frozen=True)
class Maintenance:
    request: MaintenanceRequest
    committer: Committer
    progress: Progress

    def run(self, source: Source) -> MaintenanceResult:
        step = decide(self.request, source)
        try:
            return self._take_if_trainable(step)
        except RecallError:
            if not (step.action == "update" and self.request.rebuild_if_needed):
                raise
        return self._take(replace(step, action="rebuild", reason="an update was below the recall"))

    def _take_if_trainable(self, step: Step) -> MaintenanceResult:
        """Take the step, or the next best if the table is too small to train on."""
        live = step.target.live
        try:
            return self._take(step)
        except InvalidDataError as error:
            if not error.is_too_few_rows or (self.request.rebuild and live):
                raise
            if live and live.damaged and not live.largest.is_readable:
                raise InvalidDataError(
                    f"The index is damaged, and too few rows are left to build another; call "
                    f"dataset.drop_index({live.name!r}) to make searches work. {error}"
                ) from None
            reason = f"the table is too small to train on yet. {error}".removesuffix(".")
            log.info("Cannot %s, as %s.", step.action, reason)
        if step.action == "rebuild":
            return self._take(self._decide_without_rebuilding(step.target.source))
        return self._result(replace(step, action="none", reason=reason), live)

    def _take(self, step: Step) -> MaintenanceResult:
        """Take the step, and then remove every folder that it wrote and no version needs."""
        with files.recorded() as written:
            try:
                return self._make_and_commit(step)
            finally:
                for each in written:
                    if each.uuid not in self.committer.needed:
                        with suppress(StorageError):  # keep the outcome that matters
                            each.remove(step.target.source.snapshot)

    def _make_and_commit(self, step: Step) -> MaintenanceResult:
        segment: Segment | None = None
        recalls: dict[str, float] = {}  # by model: catching up hardly changes the recall
        for _ in range(_ATTEMPTS):
            try:
                segment = segment or self._make(step, None)
                if segment is not None:
                    step, segment = self._catch_up(step, segment)
                if segment is None:
                    return self._result(step, step.target.live)
                return self._commit(step, segment, recalls)
            except StaleDatasetError as error:
                log.info("Trying again: %s", error)
                if isinstance(error, EmptyCommitError):
                    segment = None
            except StorageError:
                source = step.target.source
                if source.snapshot.reopened(source.version):  # or else it was cleaned up
                    raise
            if segment is None:
                step = decide(self.request, _at_latest_version(step.target.source))
        raise StaleDatasetError(
            f"Other writers got in the way of the commit {_ATTEMPTS} times, and the index is as it "
            "was; repeat the call when they are quieter."
        )

    def _make(self, step: Step, earlier: Segment | None) -> Segment | None:
        """Write the step's segment, if any. A dry run goes only as far as the checks."""
        request, target, started = self.request, step.target, time.perf_counter()
        if step.action == "none":
            return None
        if step.action == "update":
            if request.build.resources.uses_ray:
                warn(LanceCuvsWarning, "An update runs on this host; only builds run on Ray.")
            training = plan_update(target)
            if request.dry_run:
                return None
            return run_update(target, training, request.build, earlier, self.progress, started)
        source = target.source.only(request.fragment_ids) if request.fragment_ids else target.source
        plan = plan_build(target, source, build_request(request, step))
        if request.dry_run:
            return None
        if step.action == "rebuild" and not request.rebuild:
            log.info("Rebuilding, as %s.", step.reason, extra=NOTICE)
        return run_build(plan, self.progress, started)

    def _catch_up(self, step: Step, segment: Segment) -> tuple[Step, Segment | None]:
        """Return the step and the segment for the latest version.

        An update is made again, reusing its own codes. A build is kept, and `commit_options`
        encodes the rows that it lacks.
        """
        source = _at_latest_version(step.target.source)
        if source is not step.target.source and not self.request.rebuild:
            again = self._decide_without_rebuilding(source)
            # A build gives way to one that someone else has committed meanwhile.
            if step.action == "update" or again.centroids not in (None, step.centroids):
                return again, self._make(again, segment)
        return replace(step, target=replace(step.target, source=source)), segment

    def _commit(self, step: Step, segment: Segment, recalls: dict[str, float]) -> MaintenanceResult:
        request, source, model = self.request, step.target.source, segment.training.to_model()
        options = segment.commit_options(source.snapshot, catch_up=not request.fragment_ids)
        if request.gate and model.fingerprint() not in recalls:
            recalls[model.fingerprint()] = request.gate.measure(
                source, model.metric, options, request.build.resources, self.progress
            )
        log.info("Committing %s on %s.", segment.name, source.snapshot)
        index = self.committer.commit(source.snapshot, options)
        log.info("Committed %s as version %d.", segment.name, index.source.version)
        return replace(
            self._result(step, index),
            uuid=options["segments"][0].uuid,
            recall=recalls.get(model.fingerprint()),
            model=segment.training,
            report=segment.report,
        )

    def _decide_without_rebuilding(self, source: Source) -> Step:
        return decide(replace(self.request, rebuild_if_needed=False), source)

    def _result(self, step: Step, index: OpenIndex | None) -> MaintenanceResult:
        source = index.source if index else step.target.source
        unindexed = index.unindexed_rows if index else source.num_rows
        return MaintenanceResult(
            action=step.action,
            reason=step.reason,
            dry_run=self.request.dry_run,
            dataset_uri=storage.canonical(source.uri),
            dataset_version=source.version,
            column=source.column.path,
            name=step.target.name,
            index_type=index.entry.index_type if index else None,
            indexed_rows=source.num_rows - unindexed,
            unindexed_rows=unindexed,
            segments=len(index.stored) if index else 0,
        )


def _at_latest_version(source: Source) -> Source:
    """Return the source's column in the latest version, even if it has been renamed."""
    latest = source.snapshot.reopened()
    if latest is None or latest.committed_ns == source.snapshot.committed_ns:
        return source
    column = path_of(latest.dataset.lance_schema, source.field_id)
    return Source(latest, column or source.column.path, None)
