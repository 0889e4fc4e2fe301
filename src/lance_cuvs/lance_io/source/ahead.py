"""Reading ahead of the lanes. A store answers slowly, so its speed comes from many requests."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

from lance_cuvs.lance_io.source.batches import Decoded
from lance_cuvs.lance_io.source.scanner import Read
from lance_cuvs.lance_io.source.spans import Task

DEPTH = 128
"""The most requests in flight."""
_LEAST_REQUEST_BYTES = 1 << 20
"""The size under which a request spends most of its time waiting for the first byte."""
_MOST_REQUEST_BYTES = 4 << 20
_COPIES = 2
"""What a read takes of memory, over its size: Lance holds the answer, and what it decodes."""
AHEAD_BYTES = _COPIES * DEPTH * _MOST_REQUEST_BYTES
"""The memory with which reading ahead is at its fastest."""
_FIRST_WINDOW_BYTES, _LEAST_WINDOW_BYTES = 32 << 20, 8 << 20
_PROMPT_SECONDS, _LATE_SECONDS = 1.0, 2.0


def request_bytes(room: int) -> int:
    """Return the size of a request, for a job that has `room` bytes to read ahead in."""
    return min(max(room // (_COPIES * DEPTH), _LEAST_REQUEST_BYTES), _MOST_REQUEST_BYTES)


@dataclass
class _Fetch:
    read: Read
    size: float
    share: float
    """What it takes of the depth or of the memory, from its start until its rows are used."""
    outcome: Future[list[Decoded]] | None = None
    is_started: bool = False


@dataclass(frozen=True, eq=False)
class Begun:
    """A task whose reads are queued. It can be read once."""

    rows: int
    pieces: Iterator[Decoded]


Job = Task | Begun
"""What `Source.read` takes."""


class ReadAhead:
    """Starts the reads of tasks in the order that they were begun, as far as its memory allows.

    The bytes in flight also stay within a window, which grows while answers are prompt and shrinks
    when they are late. Without it, on a slow link, all requests would time out together.
    """

    def __init__(
        self, plan: Callable[[Task], Iterable[Read]] | None, row_bytes: float, room: int
    ) -> None:
        """`plan` gives a task's reads. Without one, `begin` returns the tasks as they are."""
        self._plan, self._row_bytes, self._room = plan, row_bytes, max(room, 1) / _COPIES
        self._pool = ThreadPoolExecutor(DEPTH, "lance-cuvs-read")
        self._waiting: deque[_Fetch] = deque()
        self._lock, self._used = threading.Lock(), 0.0
        self._window, self._in_flight = float(_FIRST_WINDOW_BYTES), 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._waiting.clear()
        self._pool.shutdown(cancel_futures=True)

    def begin(self, tasks: Iterable[Task]) -> list[Job]:
        if self._plan is None:
            return list(tasks)
        jobs: list[Job] = []
        for task in tasks:
            fetches = deque(map(self._queued, self._plan(task)))
            with self._lock:
                self._waiting.extend(fetches)
                self._start_more()
            jobs.append(Begun(task.rows, self._pieces(fetches)))
        return jobs

    def _queued(self, read: Read) -> _Fetch:
        size = read.rows * self._row_bytes
        return _Fetch(read, size, max(read.requests / DEPTH, size / self._room))

    def _pieces(self, fetches: deque[_Fetch]) -> Iterator[Decoded]:
        while fetches:
            fetch = fetches.popleft()
            with self._lock:
                self._start(fetch)  # even past the limits, as those before it may wait for us
            outcome, fetch.outcome = fetch.outcome, None
            assert outcome is not None
            yield from outcome.result()
            with self._lock:
                self._used -= fetch.share
                self._start_more()

    def _start_more(self) -> None:
        while self._waiting:
            first = self._waiting[0]
            fits = self._used + first.share <= 1 and self._in_flight + first.size <= self._window
            if not (first.is_started or fits):
                return
            self._start(self._waiting.popleft())

    def _start(self, fetch: _Fetch) -> None:
        if not fetch.is_started:
            fetch.outcome = self._pool.submit(self._timed, fetch)
            fetch.is_started = True
            self._used += fetch.share
            self._in_flight += fetch.size

    def _timed(self, fetch: _Fetch) -> list[Decoded]:
        started = time.monotonic()
        pieces = fetch.read.fetch()
        seconds = time.monotonic() - started
        with self._lock:
            self._in_flight -= fetch.size
            if seconds < _PROMPT_SECONDS:
                self._window = min(self._window + 2 * fetch.size, self._room)
            elif seconds > _LATE_SECONDS:
                self._window = max(self._window - fetch.size, _LEAST_WINDOW_BYTES)
            self._start_more()
        return pieces
