"""Commits that may be under way. A store can apply one long after its client has given up."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.segment import history


@dataclass
class Attempt:
    """The commit that one call of `commit_options` prepared."""

    name: str
    version: int
    """The version at which the committing dataset was open."""
    uuids: set[str]
    fragment_ids: set[int]
    has_begun: bool = False

    def is_refused(self, latest: Snapshot) -> bool:
        """Whether a later version conflicts with this commit, so that it can no longer land."""
        return history.has_conflict(latest, self.version, self.name, self.fragment_ids)


class CommitOptions(dict[str, Any]):
    """A commit's arguments. The caller commits, so reading `segments` counts as beginning it."""

    def __init__(self, options: dict[str, Any], attempt: Attempt) -> None:
        super().__init__(options)
        self._attempt = attempt

    def __getitem__(self, key: str) -> Any:
        self._attempt.has_begun |= key == "segments"
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        # `**` and `dict()` call `__getitem__` only where a dict has an `__iter__` of its own.
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name in ("get", "items", "pop", "popitem", "setdefault", "values"):
            self._attempt.has_begun = True
        return super().__getattribute__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
