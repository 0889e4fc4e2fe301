"""The shards of a build that has no artifact: in memory, and past a limit in temporary files."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.artifact import Receipt, ShardWriter
from lance_cuvs.artifact.root import Root
from lance_cuvs.artifact.shard_file import StoredShard
from lance_cuvs.model import ModelShape
from lance_cuvs.segment.merge import HeldRun, SortedRun
from lance_cuvs.segment.sorting import EncodedRows, PartitionSort, Sizes

_BUILD_ID = "0" * 16


class HeldShards:
    """Keeps shards in place of an artifact's writer. Leaving its `with` block removes its files."""

    def __init__(self, shape: ModelShape, most_bytes: int) -> None:
        self.held_bytes = 0
        self.spilled_rows = 0
        self._shape, self._most_bytes = shape, most_bytes
        self._runs: dict[int, SortedRun] = {}
        self._lock = threading.Lock()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self._runs.clear()
        if self._scratch is not None:
            self._scratch.cleanup()

    @property
    def runs(self) -> list[SortedRun]:
        """The shards as sorted runs, in the source's order and not in the order they finished."""
        return [self._runs[index] for index in sorted(self._runs)]

    def write(
        self,
        index: int,
        row_ids: NDArray[np.uint64],
        partition_ids: NDArray[np.uint32],
        codes: NDArray[np.uint8],
        *,
        source_rows: int,
        left_out: Mapping[str, int],
        rechecked: int,
    ) -> tuple[Receipt, Sizes]:
        """Sort a shard, and keep it in memory or a temporary file. See `ShardWriter.write`."""
        rows = EncodedRows(row_ids, partition_ids, codes)
        if root := self._spill_place(rows):
            receipt, sizes = ShardWriter(root, _BUILD_ID, self._shape).write(
                index, *rows, source_rows=source_rows, left_out=left_out, rechecked=rechecked
            )
            self._runs[index] = StoredShard(root, receipt, self._shape)
            return receipt, sizes
        order = PartitionSort(rows, self._shape)
        self._runs[index] = HeldRun(order.whole())
        counts = (source_rows, len(row_ids), dict(left_out), rechecked)
        return Receipt(index, *counts, _BUILD_ID, file=None), order.sizes()

    def _spill_place(self, rows: EncodedRows) -> Root | None:
        with self._lock:
            if self.held_bytes + rows.nbytes <= self._most_bytes:
                self.held_bytes += rows.nbytes
                return None
            self.spilled_rows += len(rows.row_ids)
            if self._scratch is None:
                self._scratch = tempfile.TemporaryDirectory(prefix="lance-cuvs-")
            return Root(Path(self._scratch.name), None)
