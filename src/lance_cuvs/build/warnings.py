"""Warnings about results that are correct but will make a poor index."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.runtime.wording import by_reason

_MAX_SHARE_LEFT_OUT = 0.1
_MAX_IMBALANCE = 6
_LANCES_REACH = 4
"""Lance joins or splits a partition that is this many times below or above the target size."""
_LANCES_RATIO = 15
"""The ratio of sizes past which no `target_partition_size` has Lance leave all partitions be."""


def left_out_warnings(what: str, kept: int, left_out: Mapping[str, int]) -> list[str]:
    lost = sum(left_out.values())
    if lost <= _MAX_SHARE_LEFT_OUT * (kept + lost):
        return []
    return [
        f"{lost / (kept + lost):.0%} of {what} were left out ({by_reason(left_out)}), and no "
        "search will find them; check how the vectors were made."
    ]


def left_out_aside(left_out: Mapping[str, int]) -> str:
    """Return the " (left out: ...)" that follows the count in an error about too few rows."""
    return f" (left out: {by_reason(left_out)})" if left_out else ""


def emptiness_warnings(sizes: NDArray[np.int64]) -> list[str]:
    if sizes.all():
        return []
    return [
        f"{np.count_nonzero(sizes == 0):,} of {len(sizes):,} partitions are empty, as happens "
        "when the sample holds few distinct vectors; remove duplicates, or lower num_partitions."
    ]


def balance_warnings(sizes: NDArray[np.int64], remedy: str) -> list[str]:
    # Among tiny partitions, chance alone makes a large ratio.
    if sizes.max() <= _MAX_IMBALANCE * max(sizes.mean(), 4):
        return []
    return [
        f"The largest partition holds {sizes.max() / sizes.mean():.1f} times the mean number of "
        f"rows, so searches that probe it will be slow; {remedy}."
    ]


def graph_warnings(sizes: NDArray[np.int64]) -> list[str]:
    if len(sizes) == 1 or sizes.max() < _LANCES_RATIO * sizes.min():
        return []
    return [
        f"The partitions hold from {sizes.min():,} to {sizes.max():,} rows, so Lance's "
        "optimize_indices would join some, and build every graph again on the CPU; lower "
        "num_partitions, or keep the index up by maintain_index alone."
    ]


def target_size_warnings(sizes: Sequence[int], target: int) -> list[str]:
    """Warn if the user's `target_partition_size` would make Lance build the graphs again."""
    has_small = len(sizes) > 1 and min(sizes) < target // _LANCES_REACH
    if not has_small and max(sizes) <= _LANCES_REACH * target:
        return []
    return [
        f"The partitions hold from {min(sizes):,} to {max(sizes):,} rows, too far from "
        f"target_partition_size={target:,}, so Lance's optimize_indices would build every graph "
        "again on the CPU; give a size in that range, or give num_partitions instead."
    ]
