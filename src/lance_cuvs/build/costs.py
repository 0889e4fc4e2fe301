"""Rough time estimates, which decide a job's batch size, backend and number of GPUs."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.cpu.graph_steps import HostSteps
from lance_cuvs.model import ModelShape
from lance_cuvs.runtime.device import usable_cores

_GPU_START_SECONDS = 0.35


def core_seconds(shape: ModelShape, *, coding: bool = True) -> float:
    """Estimate the most seconds that a row takes one core of the `cpu` backend.

    With `coding` that is to encode the row, and without it to assign it in a k-means iteration.
    """
    scores = shape.num_partitions + shape.sub_spaces.count * shape.sub_spaces.size
    finding = 1e-9 * (shape.components * (shape.num_partitions / 40 + 10) + scores)
    return finding + shape.quantizer.coding_seconds if coding else finding


def cpu_seconds(shape: ModelShape, rows: int, *, coding: bool = True) -> float:
    """Estimate the CPU's seconds for a short job, which gains little from more than four cores."""
    return rows * core_seconds(shape, coding=coding) / min(usable_cores(), 4) ** 0.7


def linking_seconds(shape: ModelShape, sizes: NDArray[np.int64]) -> float:
    """Estimate the CPU's seconds for the graphs of partitions of these sizes."""
    pairs = sum(rows * min(rows, 2 * HostSteps.scanned_rows(rows)) for rows in sizes.tolist())
    one_core = pairs * (shape.components + 64) * 1e-11 + 2e-5 * float(sizes.sum())
    return float(one_core / min(usable_cores(), 4) ** 0.7)


def worthwhile_devices(shape: ModelShape, rows: int, most: int) -> int:
    """Return how many GPUs to use, up to `most`. Each must save more time than its start-up."""
    per_row = max(shape.row_bytes / 25e9, 2 * shape.components * shape.num_partitions / 400e12)
    count = 1
    while count < most and rows * per_row / (count * (count + 1)) > _GPU_START_SECONDS:
        count += 1
    return count
