"""Writing a shard as one Lance data file, sorted by partition."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
from lance.file import LanceFileWriter
from numpy.typing import NDArray

from lance_cuvs.artifact import checksums
from lance_cuvs.artifact.records import Plan, Receipt
from lance_cuvs.artifact.root import PLAN, Root, fresh_data_name
from lance_cuvs.artifact.shard_schema import FILE_VERSION, schema
from lance_cuvs.model import ModelShape
from lance_cuvs.numerics.arrays import to_lists
from lance_cuvs.runtime.errors import StorageError
from lance_cuvs.runtime.threads import each_block
from lance_cuvs.segment.sorting import EncodedRows, PartitionSort, Sizes


class ShardWriter:
    """Writes the shards of one build, from any thread or process. Pickles."""

    def __init__(self, root: Root, build_id: str, shape: ModelShape) -> None:
        self._root, self._build_id, self._shape = root, build_id, shape

    def reachable(self) -> bool:
        """Whether this process sees the driver's unfinished build."""
        try:
            with self._root.guarded("reach"):
                plan = self._root.readable(Plan, PLAN)
        except StorageError:
            return False
        return plan is not None and plan.build_id == self._build_id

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
        """Store `(rows,)`, `(rows,)` and `(rows, code bytes)`, stably sorted by partition.

        The arrays are only read, and not after the return. The shard counts once it is recorded.
        """
        rows = len(row_ids)
        file, sizes = None, (np.empty(0, np.int64), np.empty(0, np.int64))
        if rows:
            order = PartitionSort(EncodedRows(row_ids, partition_ids, codes), self._shape)
            name = fresh_data_name(self._build_id, index)
            with self._root.guarded("write"), self._root.folder.staged(name) as path:
                _write_sorted(path, order, schema(self._shape))
                file = checksums.of_path(name, path)
            sizes = order.sizes()
        counts = {reason: int(count) for reason, count in left_out.items()}
        receipt = Receipt(
            int(index), int(source_rows), rows, counts, int(rechecked), self._build_id, file
        )
        return receipt, sizes


def _write_sorted(path: Path, order: PartitionSort, layout: pa.Schema) -> None:
    def gathered(start: int) -> pa.RecordBatch:
        row_ids, partition_ids, codes = order.page(start)
        return pa.record_batch([row_ids, partition_ids, to_lists(codes)], schema=layout)

    # With nothing cached, early pages are on their way to the disk while later ones are gathered.
    writer = LanceFileWriter(
        str(path),
        layout,
        version=".".join(map(str, FILE_VERSION)),
        data_cache_bytes=1,
        keep_original_array=True,
    )
    with each_block(gathered, order.page_starts) as pages:
        for page in pages:
            writer.write_batch(page)
    # Not in a `with`: closing after a failed write would raise a second error over the first.
    writer.close()
