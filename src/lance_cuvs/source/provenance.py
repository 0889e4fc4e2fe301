"""Which stored vectors were encoded, in terms that outlive the version that held them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import lance
import numpy as np
from numpy.typing import NDArray

from lance_cuvs.source.column import path_of
from lance_cuvs.source.snapshot import Snapshot


class FragmentState(NamedTuple):
    id: int
    vectors: str
    """A digest of where the column is stored. Data files have random names and never change."""
    deletions: str | None
    """A digest of which deletion file applies."""


@dataclass(frozen=True)
class Provenance:
    version: int
    field_id: int
    fragments: tuple[FragmentState, ...]
    other_fragment_ids: tuple[int, ...]
    """The rest of that version's fragments."""
    source_rows: int
    """The live rows of `fragments`."""
    dataset_rows: int

    @classmethod
    def of(
        cls, snapshot: Snapshot, field_id: int, fragments: Iterable[lance.LanceFragment], rows: int
    ) -> Provenance:
        with snapshot.reading():
            dataset = snapshot.dataset
            states = _states(dataset, field_id, fragments)
            others = tuple(each for each in dataset.fragment_ids() if each not in states)
            counts = rows, dataset.count_rows()
        return cls(snapshot.version, field_id, tuple(states.values()), others, *counts)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Provenance:
        fragments = tuple(FragmentState(*each) for each in stored["fragments"])
        others = tuple(stored["other_fragment_ids"])
        return cls(**{**stored, "fragments": fragments, "other_fragment_ids": others})

    @property
    def fragment_ids(self) -> set[int]:
        return {each.id for each in self.fragments}

    def current_in(self, snapshot: Snapshot) -> set[int]:
        """The fragments in which every live row still has the vector that was encoded."""
        with snapshot.reading():
            dataset = snapshot.dataset
            now = _states(dataset, self.field_id, dataset.get_fragments())
            same = [
                each
                for each in self.fragments
                if each.id in now and now[each.id].vectors == each.vectors
            ]
            # Restoring an older version can bring back rows that were deleted, and so not encoded.
            unsure = [each for each in same if each.deletions not in (None, now[each.id].deletions)]
            return {each.id for each in same} - self._maybe_revived(snapshot, unsure)

    def _maybe_revived(self, snapshot: Snapshot, states: list[FragmentState]) -> set[int]:
        encoded = snapshot.reopened(self.version) if states else None
        if encoded is None:
            return {each.id for each in states}
        then = _states(encoded.dataset, self.field_id, encoded.dataset.get_fragments())
        return {
            each.id
            for each in states
            if then.get(each.id) != each
            or not np.isin(_live_rows(snapshot, each.id), _live_rows(encoded, each.id)).all()
        }


def _states(
    dataset: lance.LanceDataset, field_id: int, fragments: Iterable[lance.LanceFragment]
) -> dict[int, FragmentState]:
    path = path_of(dataset.lance_schema, field_id)
    if path is None:
        return {}
    # A file lists the leaves of a multivector column, and not always the column itself.
    field_ids = set(_subtree(dataset.lance_schema.field(path)))
    stable_row_ids, states = dataset.has_stable_row_ids, {}
    for fragment in fragments:
        metadata = fragment.metadata
        files = [*metadata.files, *(overlay.data_file for overlay in metadata.overlays)]
        names = [file.path for file in files if field_ids.intersection(file.fields)]
        deletions = metadata.deletion_file
        states[metadata.id] = FragmentState(
            metadata.id,
            _digest([stable_row_ids, names]),
            deletions and _digest([deletions.read_version, deletions.id]),
        )
    return states


def _subtree(field: Any) -> list[int]:
    return [field.id(), *(each for child in field.children() for each in _subtree(child))]


def _live_rows(snapshot: Snapshot, fragment_id: int) -> NDArray[np.uint64]:
    fragment = snapshot.dataset.get_fragment(fragment_id)
    return fragment.scanner(columns=[], with_row_address=True).to_table()["_rowaddr"].to_numpy()


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
