"""What a whole new segment takes over from the live index, where it has that index's model."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from lance_cuvs.build.segments import SegmentJob
from lance_cuvs.index.drift import measure_drift
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.runtime.errors import StorageError


def inheriting(job: SegmentJob, index: OpenIndex | None) -> SegmentJob:
    """The live index's own model grows no younger by being used again."""
    with suppress(StorageError):  # a rebuild is the remedy for an index that cannot be read
        if index and index.largest.has_model(job.model):
            target = job.target_partition_size or index.chosen_partition_size
            return replace(job, hints=measure_drift(index).hints, target_partition_size=target)
    return job
