"""Reading a shard's data file, whole or a range of partitions at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.artifact import checksums
from lance_cuvs.artifact.records import Receipt
from lance_cuvs.artifact.root import Root
from lance_cuvs.artifact.shard_schema import PARTITION_IDS, schema
from lance_cuvs.model import ModelShape
from lance_cuvs.numerics.arrays import unchunked
from lance_cuvs.segment.sorting import EncodedRows


def read_shard(root: Root, shard: Receipt, layout: pa.Schema) -> list[NDArray[Any]]:
    """The columns of `layout`; codes come as `(rows, code bytes)`."""
    if shard.file is None:
        return _arrays(layout.empty_table())
    reader = root.folder.open_reader(shard.file.name, layout.names)
    return _arrays(reader.read_all(batch_size=shard.rows).to_table())


class StoredShard:
    """A shard that has rows, read a range of partitions at a time."""

    def __init__(self, root: Root, receipt: Receipt, shape: ModelShape) -> None:
        assert receipt.file is not None
        self._root, self._receipt, self._file, self._shape = root, receipt, receipt.file, shape

    def locate(self, partitions: NDArray[np.uint32]) -> NDArray[np.intp]:
        """Check the file, and return the first row of each of these partitions."""
        root, name = self._root, self._file.name
        with root.guarded("read"):
            if fault := checksums.fault(root.folder, self._file, threaded=False):
                raise root.damaged(fault)
            (ids,) = read_shard(root, self._receipt, PARTITION_IDS)
        if len(ids) != self._receipt.rows:
            raise root.damaged(f"{name} has {len(ids):,} rows instead of {self._receipt.rows:,}")
        if ids[-1] >= self._shape.num_partitions or (ids[1:] < ids[:-1]).any():
            raise root.damaged(f"{name} is not sorted into the model's partitions")
        return ids.searchsorted(partitions)

    def read(self, start: int, stop: int) -> EncodedRows:
        with self._root.guarded("read"):
            reader = self._root.folder.open_reader(self._file.name, schema(self._shape).names)
            rows = reader.read_range(start, stop - start, batch_size=stop - start).to_table()
        return EncodedRows(*_arrays(rows))


def _arrays(table: pa.Table) -> list[NDArray[Any]]:
    columns = [unchunked(column) for column in table.columns]
    return [
        column.flatten().to_numpy().reshape(-1, column.type.list_size)
        if pa.types.is_fixed_size_list(column.type)
        else column.to_numpy()
        for column in columns
    ]
