"""What a command hands to the terminal."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

NEEDS_UPKEEP = 3
"""The exit status of `status --check` for an index that is missing or behind."""


@dataclass(frozen=True)
class Result:
    document: dict[str, Any]
    """The result as `--json` prints it."""
    lines: Sequence[str]
    summary: str = ""
    """The result in one line, as `--all` prints it."""
    status: int = 0


class Subject(NamedTuple):
    """What one job of `--all` is about: a namespace, a table, a column, or one of its indexes."""

    table: str
    column: str | None = None
    name: str | None = None

    def __str__(self) -> str:
        return self.table if self.column is None else f"{self.table} ({self.column})"


class Job(NamedTuple):
    """A part of a command that can fail alone. Its work may be to find further jobs."""

    subject: Subject
    work: Callable[[], Outcome]


Outcome = Result | list[Job]


def skipped(key: str, reason: str) -> Result:
    """Return the result for what `--all` passes over. `key` is `action` or `advice`."""
    return Result({key: "none", "reason": reason}, [], f"Skipped, as {reason}")


def facts(rows: Mapping[str, object]) -> list[str]:
    """Return aligned lines of a label and a value, leaving out empty values."""
    return [f"{label:<11} {value}" for label, value in rows.items() if value not in (None, "")]
