"""Running a command, and all that it writes: its results, notices, warnings and errors."""

import json
import logging
import math
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import datetime
from typing import Any, TextIO

import typer

from lance_cuvs.cli.messages import typed_pairs, with_flags, without_stray_words
from lance_cuvs.cli.results import Job, Outcome, Result, Subject
from lance_cuvs.runtime.errors import (
    NOTICE,
    FallbackWarning,
    InvalidColumnError,
    LanceCuvsError,
    LanceCuvsWarning,
    UsageError,
    log,
)
from lance_cuvs.runtime.secrets import redacted

# Typer does not export this class, and its releases keep it in different packages.
_UsageError: Any = typer.BadParameter.__mro__[1]
_REPEATED_SECONDS = 1.0


class Interrupted(LanceCuvsError):
    """The command was stopped by Ctrl-C or SIGTERM. The message says what to do next."""


class Terminal:
    def __init__(self, words: Sequence[str]) -> None:
        # Taken from the raw words, because a line that does not parse needs both too.
        self._as_json, self._pairs = "--json" in words, typed_pairs(words)
        self._is_verbose, self._signal = False, signal.SIGINT
        self._warnings: list[str] = []
        self._subject: Subject | None = None
        self._own_warnings: list[str] = []
        """The warnings of the job that is running."""
        self._done: list[Result] = []
        """The results of the jobs so far."""

    def run(self, work: Callable[[], Outcome], *, verbose: bool) -> int:
        """Do a command's work, print its result, and return the exit status."""
        self._is_verbose = verbose
        with warnings.catch_warnings():
            warnings.simplefilter("always", LanceCuvsWarning)
            warnings.showwarning = self._warn
            try:
                with self._terminable(), self._showing_the_log():
                    with _output_diverted():
                        outcome = work()
                    result = outcome if isinstance(outcome, Result) else self._run_all(outcome)
            except KeyboardInterrupt as error:
                raise Interrupted(" ".join(["Interrupted.", *notes_of(error)])) from None
        if self._as_json:
            self._write_json(result.document)
        else:
            _write(result.lines, sys.stdout)
        return result.status

    def fail(self, error: Exception) -> int:
        """Report the error that ended the command, and return the exit status."""
        described = self._described(error)
        message = self._about_the_job(described["message"])
        self._notice(message if isinstance(error, Interrupted) else f"error: {message}")
        if self._as_json:
            so_far = {"results": [each.document for each in self._done]} if self._done else {}
            self._write_json({"error": described, **so_far})
        if isinstance(error, Interrupted):
            return 128 + self._signal
        return 2 if isinstance(error, _UsageError | UsageError) else 1

    def _run_all(self, jobs: list[Job]) -> Result:
        self._run_each(jobs)
        self._subject = None
        if not self._done:
            raise InvalidColumnError("Nothing was found: no table, or none with that column.")
        documents = [each.document for each in self._done]
        failed = [each["table"] for each in documents if "error" in each]
        if failed:
            self._notice(f"error: failed for {', '.join(dict.fromkeys(failed))}.")
        status = 1 if failed else max(each.status for each in self._done)
        return Result({"results": documents, "failed": len(failed)}, [], status=status)

    def _run_each(self, jobs: list[Job]) -> None:
        for subject, work in jobs:
            if self._signal == signal.SIGTERM:  # Lance can turn it into the last job's error
                self._subject = None
                raise KeyboardInterrupt
            self._subject, self._own_warnings = subject, []
            try:
                with _output_diverted():
                    outcome = work()
            except UsageError:  # which every job would have
                self._subject = None
                raise
            except Exception as error:
                described = self._described(error)
                outcome = Result({"error": described}, [], f"error: {described['message']}")
            if isinstance(outcome, Result):
                self._record(subject, outcome)
            else:
                self._run_each(outcome)

    def _record(self, subject: Subject, result: Result) -> None:
        """Keep a job's result, and print its line at once, as a later job may take hours."""
        document = {**subject._asdict(), **result.document, "warnings": self._own_warnings}
        self._done.append(Result(document, [], status=result.status))
        line = f"{subject}: {result.summary}"
        if not self._as_json:
            _write([line], sys.stdout)
        elif "error" in document:
            self._notice(line)

    def _described(self, error: Exception) -> dict[str, str]:
        if isinstance(error, _UsageError):
            command = error.ctx.command_path if error.ctx else "lance-cuvs"
            said = without_stray_words(error.format_message()).rstrip(".")
            kind, message = "UsageError", f"{said} (see `{command} --help`)."
        else:
            kind = type(error).__name__
            said = str(error) if isinstance(error, LanceCuvsError) else f"{kind}: {error}"
            message = " ".join([said, *notes_of(error)])
        return {"type": kind, "message": self._presentable(message)}

    @contextmanager
    def _terminable(self) -> Iterator[None]:
        """Treat SIGTERM, which schedulers send, as Ctrl-C within the block."""
        last = -math.inf

        def interrupt(*_: object) -> None:
            nonlocal last
            # `timeout` signals a process and then its group, which must not stop the cleaning up.
            if time.monotonic() > last + _REPEATED_SECONDS:
                self._signal, last = signal.SIGTERM, time.monotonic()
                raise KeyboardInterrupt

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGTERM, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, before)

    @contextmanager
    def _showing_the_log(self) -> Iterator[None]:
        def show(record: logging.LogRecord) -> bool:
            if self._is_verbose or NOTICE.items() <= vars(record).items():
                self._notice(self._about_the_job(self._presentable(record.getMessage())))
            return False  # so that no handler, such as Ray's, prints it again

        level = log.level
        log.setLevel(logging.INFO)
        log.addFilter(show)
        try:
            yield
        finally:
            log.removeFilter(show)
            log.setLevel(level)

    def _warn(self, message: Warning | str, *_: object, **__: object) -> None:
        text = self._presentable(str(message))
        if text not in self._own_warnings:
            self._own_warnings.append(text)
        if not isinstance(message, FallbackWarning):  # which is about the machine
            text = self._about_the_job(text)
        if text not in self._warnings:
            self._warnings.append(text)
            self._notice(f"warning: {text}")

    def _about_the_job(self, text: str) -> str:
        return text if self._subject is None else f"{self._subject}: {text}"

    def _presentable(self, message: str) -> str:
        return with_flags(redacted(message, self._pairs))

    def _notice(self, text: str) -> None:
        if self._is_verbose:
            now = datetime.now().astimezone()
            shown = now.time() if sys.stderr.isatty() else now
            text = f"{shown.isoformat(timespec='milliseconds')} {text}"
        notice(text)

    def _write_json(self, document: dict[str, Any]) -> None:
        print(json.dumps({**document, "warnings": self._warnings}), flush=True)


def notice(text: str) -> None:
    _write([text], sys.stderr)


def notes_of(error: BaseException) -> list[str]:
    return getattr(error, "__notes__", [])


def _write(lines: Sequence[str], stream: TextIO) -> None:
    """Print lines, with control characters spelt out so that no terminal acts on them."""
    for line in lines:
        text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
        try:
            print(text, file=stream, flush=True)
        except BrokenPipeError:  # as after `| head`, which must not stop the other tables
            with open(os.devnull, "w") as nothing:
                os.dup2(nothing.fileno(), stream.fileno())


@contextmanager
def _output_diverted() -> Iterator[None]:
    """Keep standard output for the result: cuVS and Ray log there, the former from C++."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
