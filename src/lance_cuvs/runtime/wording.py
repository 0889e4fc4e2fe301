"""Counts, lists and sizes, as messages give them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(ids: Iterable[int], most: int = 10) -> str:
    """Fragment ids for a message."""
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
