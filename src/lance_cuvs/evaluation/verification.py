"""Checking an artifact against its source: every row id, and a sample of partitions and codes."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.artifact import StoredArtifact
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Job, Source
from lance_cuvs.lance_io.source.ahead import AHEAD_BYTES
from lance_cuvs.lance_io.source.batches import NO_ROW_IDS
from lance_cuvs.numerics.arrays import Floats, slices
from lance_cuvs.numerics.screening import RowStatus, as_points, screen, widened
from lance_cuvs.numerics.ties import Targets
from lance_cuvs.runtime.errors import InvalidArtifactError
from lance_cuvs.runtime.lanes import Lanes
from lance_cuvs.runtime.threads import single_threaded_blas, stage_threads

_SAMPLE_VECTORS = 8192
_BATCH_BYTES = 8 << 20
_VALUES_PER_JUDGEMENT = 1 << 18


class _Shard(NamedTuple):
    """A shard's stored rows, sorted by row id."""

    row_ids: NDArray[np.uint64]
    partition_ids: NDArray[np.uint32]
    codes: NDArray[np.uint8]


class _Findings(NamedTuple):
    """The ids of the source's valid rows, and of sampled rows with a wrong partition or code."""

    valid: NDArray[np.uint64] = NO_ROW_IDS
    misplaced: NDArray[np.uint64] = NO_ROW_IDS
    miscoded: NDArray[np.uint64] = NO_ROW_IDS


def verify_rows(stored: StoredArtifact, source: Source) -> None:
    """Raise at the first shard that is not what `source` encodes to."""
    verifier, column = _Verifier(stored, source), source.column
    batch_rows = max(min(_BATCH_BYTES // column.vector_bytes, source.num_vectors), 1)
    span_rows = max(batch_rows * source.num_rows // max(source.num_vectors, source.num_rows, 1), 1)

    def open_buffer() -> nullcontext[Floats]:
        return nullcontext(np.empty((batch_rows, column.dimension), column.dtype))

    with (
        single_threaded_blas(),
        source.read_ahead(AHEAD_BYTES // 2) as ahead,
        Lanes(stage_threads(), open_buffer) as lanes,
    ):
        cut = stored.inventory.shards if stored.inventory else source.shards(stored.shard_size)
        for spans, rows in zip_longest(cut, stored.shard_rows()):
            if rows is None:
                rows = 0, NO_ROW_IDS, np.empty(0, np.uint32), np.empty((0, 0), np.uint8)
            order = np.argsort(rows[1])
            shard = _Shard(*(each[order] for each in rows[1:]))
            verifier.refuse(_unknown_partitions(shard, stored.training.num_partitions))
            parts = lanes.map(
                partial(verifier.examine, shard), ahead.begin(source.tasks(spans or (), span_rows))
            )
            found = _Findings(*map(np.concatenate, zip(_Findings(), *parts, strict=True)))
            verifier.refuse(_wrong_ids(shard.row_ids, np.sort(found.valid)))
            verifier.refuse(
                {
                    "sampled rows are in the wrong partition": found.misplaced,
                    "sampled rows have the wrong code": found.miscoded,
                }
            )


class _Verifier:
    def __init__(self, stored: StoredArtifact, source: Source) -> None:
        model = stored.training.to_model()
        self._uri, self._source = stored.uri, source
        self._metric, self._checker = model.metric, model.quantizer.checker(model)
        self._centroids = Targets(widened(model.centroids)[None], by_dot=model.metric.by_dot)
        self._stride = max(source.num_vectors // _SAMPLE_VECTORS, 1)

    def refuse(self, faults: dict[str, NDArray[np.uint64]]) -> None:
        if found := [f"{fault} ({_listed(ids)})" for fault, ids in faults.items() if len(ids)]:
            raise InvalidArtifactError(
                f"The artifact at {storage.shown(self._uri)} does not match version "
                f"{self._source.version} of its source: {'; '.join(found)}. Do not finalize it; "
                "build again with overwrite=True."
            )

    def examine(self, shard: _Shard, span: Job, buffer: Floats) -> _Findings:
        parts = [_Findings()]
        for batch in self._source.read(span, buffer):
            rng = np.random.default_rng([batch.rows, *batch.row_ids[:1].tolist()])
            status = screen(buffer[: len(batch.row_ids)], self._metric)
            valid = np.flatnonzero(status == RowStatus.VALID)
            sample = rng.choice(valid, -(-len(valid) // self._stride), replace=False)
            wrong = self._judged(shard, buffer[sample], batch.row_ids[sample])
            parts.append(_Findings(batch.row_ids[valid], *wrong))
        return _Findings(*map(np.concatenate, zip(*parts, strict=True)))

    def _judged(
        self, shard: _Shard, vectors: Floats, row_ids: NDArray[np.uint64]
    ) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        """Return the ids of these rows that are in the wrong partition, and that have a wrong code.

        A multivector's entries are in no order, so any one with the same id may be the match.
        """
        first, last = (shard.row_ids.searchsorted(row_ids, side) for side in ("left", "right"))
        placed, matched = np.zeros((2, len(row_ids)), bool)
        stride = max(_VALUES_PER_JUDGEMENT // self._metric.components(vectors.shape[1]), 1)
        for step in range(int((last - first).max(initial=0))):
            pending = np.flatnonzero(~matched & (first + step < last))
            for part in slices(len(pending), stride):
                tried = pending[part]
                entries = first[tried] + step
                points, labels = (
                    as_points(vectors[tried], self._metric),
                    shard.partition_ids[entries],
                )
                blur = np.abs(points) * self._metric.by_direction  # from making them unit
                misplaced = self._centroids.beaten(points[None], blur[None], labels[None])
                miscoded = self._checker.faults(points, labels, shard.codes[entries])
                placed[tried] |= ~misplaced
                matched[tried] = ~(misplaced | miscoded)
        return row_ids[~placed], row_ids[placed & ~matched]


def _unknown_partitions(shard: _Shard, num_partitions: int) -> dict[str, NDArray[np.uint64]]:
    unknown = shard.row_ids[shard.partition_ids >= num_partitions]
    return {"rows are in partitions that the model does not have": unknown}


def _wrong_ids(
    stored: NDArray[np.uint64], valid: NDArray[np.uint64]
) -> dict[str, NDArray[np.uint64]]:
    """Return the ids that are missing, repeated or foreign, under a description of each fault.

    Both arrays must be sorted, and hold an id once for each of its vectors.
    """
    if np.array_equal(stored, valid):
        return {}
    ids = np.union1d(stored, valid)
    held, due = (
        each.searchsorted(ids, "right") - each.searchsorted(ids) for each in (stored, valid)
    )
    return {
        "rows are missing": ids[held < due],
        "rows are repeated": ids[(held > due) & (due > 0)],
        "rows are foreign, being invalid, deleted or from elsewhere": ids[due == 0],
    }


def _listed(row_ids: NDArray[np.uint64], most: int = 5) -> str:
    ids = np.unique(row_ids)
    more = f" and at least {len(ids) - most:,} more" if len(ids) > most else ""
    return f"_rowid {', '.join(map(str, ids[:most]))}{more}"
