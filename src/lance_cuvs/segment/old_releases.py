"""Whether a table's readers would search an index type rightly, judged by who writes the table."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property

from lance_cuvs.lance_io.internals import writer_version
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.model import Model
from lance_cuvs.model.index_types import INDEX_TYPES
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.errors import StorageError
from lance_cuvs.runtime.threads import each_file

_MOST_VERSIONS, _FEWEST_VERSIONS = 32, 8
_MOST_FRAGMENTS = 1 << 16
"""The most fragments in all the manifests that are read, which bounds the time."""


class Readers:
    """A table's readers, taken to be the releases of Lance that its newest manifests name."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def fault(self, index_type: str, metric: Metric) -> str | None:
        """Say why the table's readers would search that type wrongly, if they would."""
        needed = INDEX_TYPES[index_type].oldest_reader(metric)
        if not (needed and self._oldest and self._oldest < (needed,)):
            return None
        release = ".".join(map(str, self._oldest))
        return f"Lance {release} has written this table, and before {needed} it finds wrong rows"

    def warnings(self, model: Model) -> list[str]:
        index_type = model.shape.index_type
        if not (fault := self.fault(index_type, model.metric)):
            return []
        return [
            f"{fault} in {index_type} for {model.metric} distance, with no error. Upgrade every "
            "program that searches the table, or choose another index_type."
        ]

    @cached_property
    def _oldest(self) -> tuple[int, ...] | None:
        with self._snapshot.reading():
            affordable = _MOST_FRAGMENTS // max(len(self._snapshot.dataset.fragment_ids()), 1)
        count = min(max(affordable, _FEWEST_VERSIONS), _MOST_VERSIONS)
        versions = range(self._snapshot.version, 0, -1)[:count]
        return min(filter(None, each_file(self._writer_of, versions)), default=None)

    def _writer_of(self, version: int) -> tuple[int, ...] | None:
        with suppress(StorageError):  # it was cleaned up
            return writer_version(self._snapshot.at_version(version).dataset)
        return None
