"""Threads for work that releases the GIL."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from lance_cuvs.runtime.device import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 16
"""For any one stage. More only queue for the GIL, the disk or the GPU."""


def stage_threads() -> int:
    return min(usable_cores(), MAX_THREADS)


@cache
def _block_pool(process_id: int) -> ThreadPoolExecutor:
    # One for each process, because a forked child inherits a pool without its threads.
    return ThreadPoolExecutor(stage_threads(), "lance-cuvs-block")


@contextmanager
def each_block(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Iterator[Result]]:
    """Results in order, as they become ready. No `work` is still running after the block."""
    items = list(items)
    if len(items) == 1:  # no quicker on another thread, whose allocator would keep what it frees
        yield map(work, items)
        return
    futures = [_block_pool(os.getpid()).submit(work, item) for item in items]
    try:
        yield (future.result() for future in futures)
    finally:
        wait([future for future in futures if not future.cancel()])


def each_file(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int = MAX_THREADS
) -> list[Result]:
    """Results in order. `work` may use `each_block`, whose threads are not these."""
    pool = ThreadPoolExecutor(threads, "lance-cuvs-file")
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
