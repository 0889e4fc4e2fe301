"""Drawing rows of a source evenly, at random."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.lance_io.source import Job, Source
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.screening import RowStatus, screen
from lance_cuvs.runtime.threads import each_file

Rows = tuple[NDArray[np.uint64], Floats]
"""Row ids, and copies of those rows' vectors."""

_ROWS_PER_TAKE = 1024


def draw_positions(
    rng: np.random.Generator, num_rows: int, count: int, taken: NDArray[np.int64], run_rows: int = 1
) -> NDArray[np.int64]:
    """Draw `count` random positions, rarely fewer, that are not yet `taken`, in rising order.

    They come in runs of about `run_rows` neighbours.
    """
    left = num_rows - len(taken)
    if count >= left:
        ranks = np.arange(left)
    elif run_rows > 1:
        ranks = _draw_runs(rng, left, count, -(-count // run_rows))
    elif 2 * count > left:
        ranks = np.sort(rng.choice(left, count, replace=False, shuffle=False))
    else:
        # Drawing with repeats and dropping them is several times quicker than `choice`.
        draws = int(-left * math.log1p(-count / left) + 8 * math.sqrt(count))
        ranks = rng.integers(left, size=draws, dtype=np.min_scalar_type(-left).type)
        ranks.sort()
        ranks = ranks[np.r_[True, ranks[1:] != ranks[:-1]]]
        surplus = rng.choice(len(ranks), max(len(ranks) - count, 0), replace=False)
        ranks = np.delete(ranks, surplus).astype(np.int64)
    if len(taken):
        ranks += np.searchsorted(taken - np.arange(len(taken)), ranks, side="right")
    return ranks


def _draw_runs(rng: np.random.Generator, rows: int, count: int, runs: int) -> NDArray[np.int64]:
    """Draw a run from each of so many equal stretches, so that no long gap is left."""
    edges, counts = (np.arange(runs + 1) * each // runs for each in (rows - count, count))
    skipped = edges[:-1] + rng.integers(np.diff(edges), endpoint=True)
    return np.repeat(skipped, np.diff(counts)) + np.arange(count)


def draw_rows(
    source: Source, metric: Metric, count: int, seed: int, *, most_reads: int, whole: bool = False
) -> tuple[Floats, NDArray[np.uint64]]:
    """Draw `count` valid rows uniformly, and return their vectors and ids. There are fewer if
    about `most_reads` rows hold fewer. A multivector's vectors count as rows, unless `whole`."""
    rng = np.random.default_rng([seed, 2])
    buffer = np.empty((min(count, _ROWS_PER_TAKE), source.column.dimension), source.column.dtype)
    vectors, row_ids = [buffer[:0]], [np.empty(0, np.uint64)]
    taken, found = np.empty(0, np.int64), 0

    def read(picks: Job) -> list[Rows]:
        return list(_valid_rows(source, metric, picks, np.empty_like(buffer)))

    while found < count and len(taken) < min(most_reads, source.num_rows):
        positions = draw_positions(rng, source.num_rows, max(count, len(taken)), taken)
        for ids, rows in chain(*each_file(read, source.pick(positions, len(buffer)))):
            vectors.append(rows)
            row_ids.append(ids)
        owners = np.concatenate(row_ids)
        found = len(np.unique(owners) if whole else owners)
        taken = np.sort(np.concatenate([taken, positions]))
    owners = np.concatenate(row_ids)
    numbers = np.unique(owners, return_inverse=True)[1] if whole else np.arange(found)
    kept = np.isin(numbers, rng.permutation(found)[:count])
    return np.concatenate(vectors)[kept], owners[kept]


def valid_rows_at(
    source: Source, metric: Metric, positions: NDArray[np.int64], buffer: Floats
) -> Iterator[Rows]:
    """Yield the ids and vectors of the valid rows at `positions`, one `buffer` at a time."""
    for picks in source.pick(positions, len(buffer)):
        yield from _valid_rows(source, metric, picks, buffer)


def _valid_rows(source: Source, metric: Metric, picks: Job, buffer: Floats) -> Iterator[Rows]:
    for batch in source.read(picks, buffer):
        rows = buffer[: len(batch.row_ids)]
        valid = screen(rows, metric) == RowStatus.VALID
        yield batch.row_ids[valid], rows[valid]
