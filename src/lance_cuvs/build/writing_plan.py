"""Planning how much of a segment is merged at once. Nothing here allocates or reads."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Memory
from lance_cuvs.backends.memory import Budget, Limits
from lance_cuvs.model import ModelShape
from lance_cuvs.runtime.device import CPU
from lance_cuvs.runtime.threads import MAX_THREADS, stage_threads
from lance_cuvs.segment.merge import MergePlan

_PAGE_BYTES = 8 << 20  # at 1 MiB, waiting for the GIL made writing two to three times slower
_WINDOW_BYTES = 1 << 30
_READER_BYTES = 32 << 20  # checking a shard takes its partition ids, and blocks of its file
_THREAD_BYTES = 16 << 20  # what Arrow's allocator keeps for a thread, however small its pages
_LIKELY_SKEW = 8


def writing_budget(shape: ModelShape, limits: Limits) -> Budget:
    return limits.budget(CPU, model=Memory(host=_model_bytes(shape)))


def plan_writing(shape: ModelShape, sizes: NDArray[np.int64], budget: Budget) -> MergePlan:
    """Size the pages, windows and threads with which a segment is written within the budget.

    A sixth of the budget is for two windows of rows, and another for the pages being merged.

    Allocators keep about as much again of what these threads free, and of what encoding freed.
    """
    largest = shape.quantizer.group_rows or int(sizes.max())
    _require_memory(shape, largest, budget)
    share = max(budget.unreserved - _model_bytes(shape), 0) // 6
    # Transposing also indexes each byte position of each partition.
    indexing = 32 * shape.code_bytes * int(np.count_nonzero(sizes)) // max(int(sizes.sum()), 1)
    row_bytes = _merged_row_bytes(shape) + indexing
    threads = max(min(stage_threads(), share // _THREAD_BYTES), 1)
    page_rows = max(min(_PAGE_BYTES // (8 + shape.code_bytes), share // (threads * row_bytes)), 1)
    threads = max(min(threads, share // (max(page_rows, largest) * row_bytes)), 1)
    read_row_bytes = 3 * shape.encoded_bytes  # in two windows, and as Lance reads it
    readers = max(min(share // _READER_BYTES, MAX_THREADS), 1)
    return MergePlan(page_rows, min(share, _WINDOW_BYTES) // read_row_bytes, threads, readers)


def bytes_beside_writing(shape: ModelShape, num_vectors: int, budget: Budget) -> int:
    """Return the bytes of codes that may stay in memory while a segment is written.

    Raises if the budget is too small for the writing alone.
    """
    mean = num_vectors // shape.num_partitions
    _require_memory(shape, mean, budget)
    needed = _fewest_bytes(shape, min(_LIKELY_SKEW * mean, num_vectors))
    return max(budget.unreserved - max(needed, budget.unreserved // 4), 0)


def _require_memory(shape: ModelShape, partition_rows: int, budget: Budget) -> None:
    need = Memory(host=_fewest_bytes(shape, partition_rows))
    is_model = shape.quantizer.group_rows or 2 * _model_bytes(shape) > need.host
    remedy = "use fewer partitions" if is_model else "use more partitions"
    budget.require("Writing the segment", need, remedy=remedy)


def _fewest_bytes(shape: ModelShape, partition_rows: int) -> int:
    """Return the least memory that writing needs. Rows interleaved together cannot be divided."""
    rows = shape.quantizer.group_rows or partition_rows
    return _model_bytes(shape) + 2 * rows * _merged_row_bytes(shape)


def _model_bytes(shape: ModelShape) -> int:
    """Return the memory that writing the model takes. Each protobuf message copies its tensors."""
    return 3 * shape.row_bytes * (shape.num_partitions + shape.sub_spaces.size)


def _merged_row_bytes(shape: ModelShape) -> int:
    """Return a row's bytes in a merge: one copy gathered, one in its page, two to transpose."""
    return 4 * (8 + shape.code_bytes)
