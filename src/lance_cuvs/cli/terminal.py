"""Everything that a command writes: its result, notices, warnings and errors."""

import json
import logging
import math
import os
import re
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TextIO

import typer

from lance_cuvs.runtime.errors import LanceCuvsError, LanceCuvsWarning, UsageError, log
from lance_cuvs.runtime.secrets import redacted

# Typer does not export this class, and its releases keep it in different packages.
_UsageError: Any = typer.BadParameter.__mro__[1]
_KEYWORDS = (
    "artifact_uri|backend|batch_size|codes|column|dataset_uri|devices|ef|ef_construction|executor|"
    "filter|filter_nan|fragment_ids|host_memory_limit|index_type|k|m|max_bytes_per_row|max_iters|"
    "max_rows|memory_limit|metric_type|min_recall|name|nprobes|num_bits|num_partitions|num_queries|"
    "num_sub_vectors|overwrite|ray_address|rebuild|rebuild_if_needed|refine_factor|sample_rate|seed|"
    "target_partition_size|target_recall|approx_mode|ivf_centroids|quantized_refine_factor|search_effort"
)
# The first branch steps over quoted names, which are the user's own text.
_KEYWORD = re.compile(rf"(?<!\w)'[^']*'|(?<!\S)({_KEYWORDS})(=True|=\"\w+\"|=|(?=[ ,;]|\.?$))")
_REPEATED_SECONDS = 1.0
_PAIR = re.compile(r"(?<![^=,\s])([\w.-]+)\s*=(?=\s*(.*\S))", re.DOTALL)
_JSON_PAIR = re.compile(r"""([\w.-]+)["']\s*:\s*["']([^"']+)""")
_OPEN_PAIR = re.compile(r"([\w.-]+)\s*=\s*$")
_STRAY_WORDS = re.compile(
    r"(unexpected extra argument|No such command|No such option(?!:? '?--[a-z-]+(['. ]|$))).*", re.S
)


@dataclass(frozen=True)
class Result:
    document: dict[str, Any]
    """The result as `--json` prints it."""
    lines: Sequence[str]


class Interrupted(LanceCuvsError):
    """The command was stopped by Ctrl-C or SIGTERM. The message says what to do next."""


class Terminal:
    def __init__(self, words: Sequence[str]) -> None:
        # Taken from the raw words, because a line that does not parse needs both too.
        self._as_json = "--json" in words
        self._pairs = {
            f"{at} {name}": value
            for at, word in enumerate(words)
            for name, value in (*_PAIR.findall(word), *_JSON_PAIR.findall(word))
        }
        # `KEY= VALUE`, with a space, makes the value a word of its own.
        for at, (word, following) in enumerate(pairwise(words)):
            if name := _OPEN_PAIR.search(word):
                self._pairs[f"{at} {name[1]}"] = following
        self._signal = signal.SIGINT
        self._warnings: list[str] = []

    def run(self, work: Callable[[], Result]) -> None:
        with _output_diverted(), warnings.catch_warnings():
            warnings.simplefilter("always", LanceCuvsWarning)
            warnings.showwarning = self._warn
            try:
                with self._terminable(), self._showing_the_log():
                    result = work()
            except KeyboardInterrupt as error:
                raise Interrupted(" ".join(["Interrupted.", *notes_of(error)])) from None
        if self._as_json:
            self._write_json(result.document)
        else:
            _write(result.lines, sys.stdout)

    def fail(self, error: Exception) -> int:
        """Report an error, and return the exit status."""
        kind = type(error).__name__
        status = 128 + self._signal if isinstance(error, Interrupted) else 1
        if isinstance(error, _UsageError):
            command = error.ctx.command_path if error.ctx else "lance-cuvs"
            kind, status = "UsageError", 2
            said = error.format_message()
            message = _STRAY_WORDS.sub(r"\1, not shown as it may be a secret", said)
            message = f"{message.rstrip('.')} (see `{command} --help`)."
        else:
            message = str(error) if isinstance(error, LanceCuvsError) else f"{kind}: {error}"
            message = " ".join([message, *notes_of(error)])
            status = 2 if isinstance(error, UsageError) else status
        message = self._presentable(message)
        notice(message if isinstance(error, Interrupted) else f"error: {message}")
        if self._as_json:
            self._write_json({"error": {"type": kind, "message": message}})
        return status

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
            notice(self._presentable(record.getMessage()))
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
        if (text := self._presentable(str(message))) not in self._warnings:
            self._warnings.append(text)
            notice(f"warning: {text}")

    def _presentable(self, message: str) -> str:
        return with_flags(redacted(message, self._pairs))

    def _write_json(self, document: dict[str, Any]) -> None:
        print(json.dumps({**document, "warnings": self._warnings}), flush=True)


def notice(text: str) -> None:
    _write([text], sys.stderr)


def facts(rows: Mapping[str, object]) -> list[str]:
    """Return aligned lines of a label and a value, leaving out empty values."""
    return [f"{label:<11} {value}" for label, value in rows.items() if value not in (None, "")]


def option_name(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def with_flags(message: str) -> str:
    """Respell the keyword arguments in one of the library's messages as options."""

    def respelt(found: re.Match[str]) -> str:
        if not found[1] or not (found[2] or "_" in found[1] or found[1] in ("nprobes", "ef")):
            return found[0]
        value = "" if found[2] == "=True" else found[2].replace("=", " ").replace('"', "")
        return option_name(found[1]) + value

    return re.sub(r"([Rr]epeat the) call", r"\1 command", _KEYWORD.sub(respelt, message))


def notes_of(error: BaseException) -> list[str]:
    return getattr(error, "__notes__", [])


def _write(lines: Sequence[str], stream: TextIO) -> None:
    """Print lines, with control characters spelt out so that no terminal acts on them."""
    for line in lines:
        text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
        print(text, file=stream, flush=True)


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
