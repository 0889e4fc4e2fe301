"""Our own threads, and BLAS kept to one: threads within threads fight over the cores."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

_lock = threading.Lock()
_limit = ExitStack()
_users = 0


@dataclass(frozen=True)
class Threads:
    count: int
    pool: Executor

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        tasks = list(items)
        return list((self.pool.map if len(tasks) > 1 else map)(work, tasks))


@contextmanager
def open_threads(count: int) -> Iterator[Threads]:
    with ThreadPoolExecutor(count, "lance-cuvs-kmeans") as pool:
        yield Threads(count, pool)


@cache
def _blas() -> ThreadpoolController:
    """Finding the libraries takes milliseconds, and NumPy's is loaded by now."""
    return ThreadpoolController()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """The setting is process-wide, so only the last of overlapping jobs restores it."""
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_blas().limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()
