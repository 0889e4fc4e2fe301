"""How the table has turned over since an index's model was trained. Kept in the manifest entry."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

_PREFIX = "lance_cuvs."


class Age(NamedTuple):
    """Lance's own upkeep carries these hints along, and drops them when it retrains."""

    trained_rows: int
    """The table's live rows when the index was built."""
    trained_partitions: int
    """Lance's upkeep may since have split or joined some."""
    added_rows: int = 0
    """The rows that updates have indexed since, whether or not they still live."""

    def as_hints(self) -> dict[str, str]:
        return {_PREFIX + name: str(count) for name, count in self._asdict().items()}

    @classmethod
    def from_hints(cls, hints: Mapping[str, str]) -> Age | None:
        counts = [hints.get(_PREFIX + name, "") for name in cls._fields]
        return cls(*map(int, counts)) if all(map(str.isdecimal, counts)) else None
