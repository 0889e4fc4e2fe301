"""What the `progress` argument means, the display that `True` asks for, and stages in the log."""

from __future__ import annotations

import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from lance_cuvs.runtime.errors import InvalidArgumentError, log

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

Item = TypeVar("Item")
Progress = Callable[[str, int, int], object]
"""A progress callback, called with `(stage, done, total)`."""

_SECONDS_BETWEEN_LINES = 5.0
_ITERATED = ("train_ivf", "train_pq", "train_search")
"""The stages whose total is a ceiling, to which `done` jumps when they converge."""


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` of a caller who asked for none."""


@contextmanager
def reporting(progress: Progress | bool | None) -> Iterator[Progress]:
    """Yield the callback for a job, which also logs its stages."""
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise InvalidArgumentError(
            f"progress={progress!r} must be True, None or a function of (stage, done, total)."
        )
    logged = _Display(log.info, announces=True)
    with closing(_Display(_print, new_bar=_started_bar)) as display:
        callers = progress if callable(progress) else display if progress else silent

        def report(stage: str, done: int, total: int) -> None:
            if log.isEnabledFor(logging.INFO):
                logged(stage, done, total)
            callers(stage, done, total)

        yield report


class _Stage:
    def __init__(self, name: str, done: int, began: float) -> None:
        self.name, self.done, self._began = name, done, began
        # The rate counts from the first report, which may be of rows that an earlier run did.
        self._first_done, self._first_time = done, monotonic()

    def describe(self, total: int) -> str:
        now, iterated = monotonic(), self.name in _ITERATED
        if self.done >= total:
            took = f"done in {now - self._began:,.1f} s"
            return took if iterated else f"{total:,} {took}"
        unit, bound = (" iterations", "at most ") if iterated else ("", "")
        count = f"{self.done:,}/{total:,}{unit}"
        if self.done == self._first_done or now == self._first_time:
            return count
        rate = (self.done - self._first_done) / (now - self._first_time)
        speed = f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.3g}/s"
        left = timedelta(seconds=round((total - self.done) / rate))
        return f"{count}, {speed}, {bound}{left} left"


class _Display:
    """Shows progress as a bar, where `new_bar` gives one, or else as occasional lines."""

    def __init__(
        self,
        write: Callable[[str], object],
        *,
        new_bar: Callable[[str], Bar | None] = lambda _: None,
        announces: bool = False,
    ) -> None:
        """With `announces`, each stage's first report gets a line at once."""
        self._write, self._new_bar, self._announces = write, new_bar, announces
        self._stage: _Stage | None = None
        self._bar: Bar | None = None
        self._reported = self._printed = monotonic()

    def __call__(self, name: str, done: int, total: int) -> None:
        stage = self._stage
        if stage is None or name != stage.name or done < stage.done:
            self.close()
            stage = self._stage = _Stage(name, done, self._reported)
            self._bar = self._new_bar(name)
            if self._announces:
                self._printed = -math.inf
        elif done == stage.done:
            return
        stage.done, self._reported = done, monotonic()
        if self._bar is not None:
            text = stage.describe(total)
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, description=text)
        elif done >= total or self._reported - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = self._reported
            self._write(f"{name}: {stage.describe(total)}")
        if done >= total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def _print(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _started_bar(name: str) -> Bar | None:
    if not sys.stderr.isatty():
        return None
    from rich.console import Console
    from rich.progress import BarColumn
    from rich.progress import Progress as Bar

    console = Console(stderr=True, force_jupyter=False)
    if not console.is_interactive:
        return None
    bar = Bar(
        f"{name:9}", BarColumn(16), "{task.description}", console=console, redirect_stdout=False
    )
    bar.add_task("")
    bar.start()
    return bar


def counting(stage: str, items: Sequence[Item], progress: Progress) -> Iterator[Item]:
    """Yield the items, and report each as done when the next is asked for."""
    for done, item in enumerate(items, 1):
        yield item
        progress(stage, done, len(items))
