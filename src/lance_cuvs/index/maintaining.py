"""One run of `index`: making a segment, keeping up with other writers, and the recall check."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from lance_cuvs.api.evaluation import plan_trial
from lance_cuvs.build.encode.shards import Resources
from lance_cuvs.cli.terminal import notice
from lance_cuvs.evaluation.measured import Score, Scorer, Setting
from lance_cuvs.index.committing import EmptyCommitError, commit, rehearsed
from lance_cuvs.index.deciding import IndexRequest, Step, decide
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.index.segment import Segment
from lance_cuvs.lance_io.source import Source
from lance_cuvs.lance_io.source.column import path_of
from lance_cuvs.runtime.errors import (
    InvalidDataError,
    LanceCuvsError,
    StaleDatasetError,
    StorageError,
)
from lance_cuvs.runtime.progress import reporting
from lance_cuvs.segment import files

_ATTEMPTS = 8


class RecallError(LanceCuvsError):
    """The new index is below `--min-recall`."""


@dataclass(frozen=True)
class RecallCheck:
    min_recall: float
    setting: Setting
    query_options: dict[str, Any]
    """For `plan_trial`."""
    resources: Resources
    progress: bool

    def passed(self, source: Source, options: dict[str, Any]) -> Score:
        request, limits = self.resources.request, self.resources.limits
        with rehearsed(source.snapshot, options) as index, reporting(self.progress) as progress:
            trial = plan_trial(index, **self.query_options)
            # The clone has the same rows, but only the original's pages can be read directly.
            trial = replace(trial, search=replace(trial.search, source=source))
            score = Scorer(trial, request, limits, progress).score(self.setting)
        if score.recall < self.min_recall:
            raise RecallError(
                f"The new index has recall {score.recall:.3f} at {self.setting}, below "
                f"--min-recall {self.min_recall:g}, so nothing was committed. Pass the --nprobes "
                "and --refine-factor that your searches use, or rebuild with a larger code."
            )
        return score


@dataclass(frozen=True)
class Outcome:
    step: Step
    index: OpenIndex | None
    """As it is now."""
    segment: Segment | None = None
    uuid: str | None = None
    score: Score | None = None


@dataclass(frozen=True)
class IndexRun:
    request: IndexRequest
    make: Callable[[Step, Segment | None], Segment | None]
    """Builds or updates, given an earlier segment to take codes from. None for a dry run."""
    check: RecallCheck | None
    needed: set[str] = field(default_factory=set)
    """The UUIDs of the segments that a version has, or may yet get. All others are removed."""

    def run(self, source: Source) -> Outcome:
        step = decide(self.request, source)
        try:
            return self._take_if_trainable(step)
        except RecallError:
            if not (step.action == "update" and self.request.rebuild_if_needed):
                raise
        notice("The update is below --min-recall; rebuilding instead.")
        return self._take(replace(step, action="rebuild", reason="an update was below the recall"))

    def _take_if_trainable(self, step: Step) -> Outcome:
        try:
            return self._take(step)
        except InvalidDataError as error:
            if not error.is_too_few_rows or (self.request.rebuild and step.index):
                raise
            if step.index and step.index.damaged and not step.index.largest.is_readable:
                raise InvalidDataError(
                    f"The index is damaged, and too few rows are left to build another; call "
                    f"dataset.drop_index({step.name!r}) to make searches work. {error}"
                ) from None
            reason = f"the table is too small to train on yet. {error}".removesuffix(".")
        if step.action == "rebuild":
            return self._take(decide(self._without_rebuilding, step.source))
        return Outcome(replace(step, action="none", reason=reason), step.index)

    def _take(self, step: Step) -> Outcome:
        with files.recorded() as written:
            try:
                return self._commit(step)
            finally:
                for each in written:
                    if each.uuid not in self.needed:
                        with suppress(StorageError):  # keep the outcome that matters
                            each.remove(step.source.snapshot)

    def _commit(self, step: Step) -> Outcome:
        segment: Segment | None = None
        scores: dict[str, Score] = {}  # by model: catching up changes little else
        for _ in range(_ATTEMPTS):
            try:
                segment = segment or self._made(step, None)
                if segment is not None:
                    step, segment = self._caught_up(step, segment)
                if segment is None:
                    return Outcome(step, step.index)
                snapshot, model = step.source.snapshot, segment.training.to_model().fingerprint()
                options = segment.commit_options(
                    snapshot.dataset, catch_up=not self.request.in_parts
                )
                if self.check and model not in scores:
                    scores[model] = self.check.passed(step.source, options)
                index = commit(snapshot, options, self.needed)
                return Outcome(step, index, segment, options["segments"][0].uuid, scores.get(model))
            except EmptyCommitError:
                segment = None
            except StaleDatasetError:
                pass
            except StorageError:
                if step.source.snapshot.reopened(step.source.version):  # or it was cleaned up
                    raise
            if segment is None:
                step = decide(self.request, _latest(step.source))
        raise StaleDatasetError(
            f"Other writers got in the way of the commit {_ATTEMPTS} times, and the index is as it "
            "was; repeat the command when they are quieter."
        )

    def _caught_up(self, step: Step, segment: Segment) -> tuple[Step, Segment | None]:
        """For the latest version. A build is kept, and catches up as it commits."""
        source = _latest(step.source)
        if source is not step.source and not self.request.rebuild:
            again = decide(self._without_rebuilding, source)
            # A build gives way to one that someone else has committed meanwhile.
            if step.action == "update" or again.centroids not in (None, step.centroids):
                return again, self._made(again, segment)
        return replace(step, source=source), segment

    def _made(self, step: Step, earlier: Segment | None) -> Segment | None:
        return None if step.action == "none" else self.make(step, earlier)

    @property
    def _without_rebuilding(self) -> IndexRequest:
        return replace(self.request, rebuild_if_needed=False)


def _latest(source: Source) -> Source:
    latest = source.snapshot.reopened()
    if latest is None or latest.committed_ns == source.snapshot.committed_ns:
        return source
    column = path_of(latest.dataset.lance_schema, source.field_id)
    return Source(latest, column or source.column.path, None)
