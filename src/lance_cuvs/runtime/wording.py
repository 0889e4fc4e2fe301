"""Counts, lists and sizes, as messages give them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(ids: Iterable[int], most: int = 10) -> str:
    """Format fragment ids for a message: the lowest `most`, and a count of the rest."""
    ids = sorted(ids)
    return str(ids) if len(ids) <= most else f"{ids[:most]} and {len(ids) - most:,} more"


def format_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def by_reason(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in sorted(counts.items()))


def search_settings(arguments: Mapping[str, object]) -> str:
    """Name the arguments of a search that are not left to Lance."""
    given = [f"{name}={value}" for name, value in arguments.items() if value is not None]
    *most, last = given or ["Lance's default settings"]
    return f"{', '.join(most)} and {last}" if most else last


def candidate_name(row: Mapping[str, Any]) -> str:
    """Name the index of one of `tune`'s rows."""
    if row["index_type"] == "IVF_PQ":
        return f"IVF_PQ of {row['num_sub_vectors']} x {row['num_bits']} bits"
    if row["index_type"] == "IVF_RQ":
        return f"IVF_RQ of {counted(row['num_bits'], 'bit')}"
    return str(row["index_type"])
