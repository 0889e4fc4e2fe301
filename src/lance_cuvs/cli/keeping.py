"""One run of `index`: making a segment, keeping up with other writers, and the recall gate."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from lance_cuvs.cli.committing import CommitOptions, commit, rehearsed
from lance_cuvs.cli.deciding import Step, Wishes, decide
from lance_cuvs.cli.terminal import Interrupted, notice
from lance_cuvs.errors import (
    InvalidDataError,
    LanceCuvsError,
    StaleDatasetError,
    StorageError,
)
from lance_cuvs.progress import reporting
from lance_cuvs.quality.measured import Score, Scorer, Setting
from lance_cuvs.run.shards import Resources
from lance_cuvs.segment_output import Segment
from lance_cuvs.source import Source
from lance_cuvs.source.column import path_of
from lance_cuvs.upkeep.evaluation import plan_trial
from lance_cuvs.upkeep.index import OpenIndex

_ATTEMPTS = 8


class RecallError(LanceCuvsError):
    """The new index is below `--min-recall`."""


@dataclass(frozen=True)
class Gate:
    min_recall: float
    setting: Setting
    questions: dict[str, Any]
    """For `plan_trial`."""
    resources: Resources
    progress: bool

    def passed(self, source: Source, options: CommitOptions) -> Score:
        request, limits = self.resources.request, self.resources.limits
        with rehearsed(source.snapshot, options) as index, reporting(self.progress) as progress:
            trial = plan_trial(index, **self.questions)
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
class Keeper:
    wishes: Wishes
    make: Callable[[Step, Segment | None], Segment | None]
    """Builds or updates, given an earlier segment to take codes from. None for a dry run."""
    gate: Gate | None

    def run(self, source: Source) -> Outcome:
        step = decide(self.wishes, source)
        try:
            return self._take_if_trainable(step)
        except RecallError:
            if not (step.action == "update" and self.wishes.rebuild_if_needed):
                raise
        notice("The update is below --min-recall; rebuilding instead.")
        return self._take(replace(step, action="rebuild", reason="an update was below the recall"))

    def _take_if_trainable(self, step: Step) -> Outcome:
        try:
            return self._take(step)
        except InvalidDataError as error:
            if not error.is_too_few_rows or (self.wishes.rebuild and step.index):
                raise
            reason = f"the table is too small to train on yet. {error}".removesuffix(".")
        if step.action == "rebuild":
            return self._take(decide(self._without_rebuilding, step.source))
        return Outcome(replace(step, action="none", reason=reason), step.index)

    def _take(self, step: Step) -> Outcome:
        made: list[Segment] = []
        try:
            outcome = self._commit(step, made)
        except BaseException as error:
            if not _discard(made) and isinstance(error, KeyboardInterrupt):
                raise Interrupted("Interrupted, but the index was already committed.") from None
            raise
        _discard(made)
        return outcome

    def _commit(self, step: Step, made: list[Segment]) -> Outcome:
        segment, score, attempts = self._made(step, None, made), None, 0
        while segment is not None:
            source = _latest(step.source)
            if source.version != step.source.version and self._yields(step):
                again = decide(self._without_rebuilding, source)
                if not step.action == again.action == "build":
                    step, segment = again, self._made(again, segment, made)
                if segment is None:
                    break
            try:
                catch_up = not self.wishes.in_parts
                options = segment.commit_options(source.snapshot.dataset, catch_up=catch_up)
                if self.gate and score is None:
                    score = self.gate.passed(source, options)
                index = commit(source.snapshot, options)
                return Outcome(step, index, segment, options["segments"][0].uuid, score)
            except StaleDatasetError:
                attempts += 1
                if attempts == _ATTEMPTS:
                    raise StaleDatasetError(
                        f"Other writers got in the way of the commit {_ATTEMPTS} times, and the "
                        "index is as it was; repeat the command when they are quieter."
                    ) from None
        return Outcome(step, step.index)

    def _made(self, step: Step, earlier: Segment | None, made: list[Segment]) -> Segment | None:
        segment = None if step.action == "none" else self.make(step, earlier)
        made += [segment] if segment else []
        return segment

    def _yields(self, step: Step) -> bool:
        """Whether the step depends on what others do to the index meanwhile."""
        return step.action != "rebuild" and not self.wishes.rebuild

    @property
    def _without_rebuilding(self) -> Wishes:
        return replace(self.wishes, rebuild_if_needed=False)


def _latest(source: Source) -> Source:
    latest = source.snapshot.reopened()
    if latest is None or latest.committed_ns == source.snapshot.committed_ns:
        return source
    column = path_of(latest.dataset.lance_schema, source.field_id)
    return Source(latest, column or source.column.path, None)


def _discard(segments: list[Segment]) -> bool:
    """Remove whatever was not committed, and return whether that was everything."""
    kept = []
    for segment in segments:
        with suppress(StorageError):  # keep the outcome that matters
            kept += segment._remove_uncommitted()
    return not kept
