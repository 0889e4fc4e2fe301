"""A segment whose files are in a dataset, and what is known of the rows in them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import lance

from lance_cuvs.lance_io.source import Provenance, Snapshot
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.spec import graph_partition_rows
from lance_cuvs.runtime.report import Report
from lance_cuvs.segment.files import SegmentFiles
from lance_cuvs.segment.format import layout
from lance_cuvs.segment.stored import StoredSegment


@dataclass(frozen=True)
class WrittenSegment:
    files: SegmentFiles
    provenance: Provenance
    model: Model
    interleaved: bool
    target_partition_size: int
    hints: dict[str, str]
    is_update: bool
    """Whether the segment continues a live index, and so is of use only with that index's model."""

    def entry(self, name: str, version: int, fragment_ids: set[int]) -> lance.Index:
        """Make the manifest entry. In `version`, those fragments must hold the encoded vectors."""
        return layout.manifest_entry(
            uuid=self.files.uuid,
            name=name,
            field_id=self.provenance.field_id,
            version=version,
            fragment_ids=fragment_ids,
            shape=self.model.shape,
            target_partition_size=self.target_partition_size,
            hints=self.hints,
        )

    def usable_in(self, snapshot: Snapshot) -> set[int]:
        """Return that version's fragments for which the files are there, intact and current."""
        if self.provenance.version > snapshot.version or self.files.fault(snapshot):
            return set()
        return self.provenance.current_in(snapshot)

    def stored_in(self, snapshot: Snapshot) -> StoredSegment:
        return StoredSegment(snapshot, self.files.uuid)


def entries(
    name: str, handle: Snapshot, claims: Sequence[tuple[WrittenSegment, set[int]]]
) -> list[lance.Index]:
    """Make the manifest entries for a commit on `handle`, where each claim was shown current."""
    # Lance compares each fragment with the entry's version, and drops all if that is gone.
    versions = {}
    for encoded in {each.provenance.version for each, _ in claims}:
        is_kept = encoded == handle.version or handle.reopened(encoded) is not None
        versions[encoded] = encoded if is_kept else handle.version
    return [each.entry(name, versions[each.provenance.version], ids) for each, ids in claims]


def default_partition_size(
    report: Report, source_rows: int, dataset_rows: int, shape: ModelShape
) -> int:
    """Return the dataset's live vectors per partition, as Lance's `create_index` records them.

    `optimize_indices` joins partitions far below it, so where most rows have no vector it is
    held to twice the real mean. Both are scaled up from the `source_rows` that were encoded.

    With graphs, it builds them all again if any partition is 4 times smaller or larger. So theirs
    is midway, by ratio, between the smallest and the largest. It leaves a lone small one alone,
    so that is given room to grow.
    """
    num_partitions = shape.num_partitions
    if not report.rows_indexed:
        return max(-(-dataset_rows // num_partitions), 1)
    if shape.graph:
        largest = max(report.partition_sizes)
        smallest = max(min(report.partition_sizes), largest / 15)  # past that, let it join those
        midway = math.ceil(math.sqrt(smallest * largest) * dataset_rows / source_rows)
        return midway if num_partitions > 1 else max(midway, graph_partition_rows(shape))
    vectors = report.rows_indexed + min(report.rows_left_out, report.rows_indexed)
    return -(-vectors * dataset_rows // (source_rows * num_partitions))
