"""Shards as Lance data files, and the Lance version that makes them a dataset."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from lance.file import LanceFileWriter
from lance.fragment import DataFile, FragmentMetadata
from numpy.typing import DTypeLike, NDArray

from lance_cuvs.arrays import to_lists
from lance_cuvs.artifact import checksums
from lance_cuvs.artifact.records import Plan, Receipt
from lance_cuvs.artifact.root import PLAN, VERSION_FILE, Root, fresh_data_name
from lance_cuvs.artifact.threads import each_block
from lance_cuvs.errors import InvalidArgumentError, StorageError
from lance_cuvs.model import ModelShape

ROW_ID, PARTITION_ID, CODE = "row_id", "__ivf_part_id", "__pq_code"

# Plain pages: 2.0 wrote a million rows in 23 ms (16 code bytes) and 78 ms (96), 2.1 in 27 and 104.
_FILE_VERSION = (2, 0)
_PAGE_ROWS = 1 << 16

Sizes = tuple[NDArray[np.int64], NDArray[np.int64]]
"""The partitions that have rows, ascending, and how many rows each has."""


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
            self._check(row_ids, partition_ids, codes)
            order = _Order(partition_ids, self._shape.num_partitions)
            name = fresh_data_name(self._build_id, index)
            with self._root.guarded("write"), self._root.folder.staged(name) as path:
                _write_sorted(path, order, row_ids, np.ascontiguousarray(codes))
                file = checksums.of_path(name, path)
            sizes = order.sizes()
        counts = {reason: int(count) for reason, count in left_out.items()}
        receipt = Receipt(
            int(index), int(source_rows), rows, counts, int(rechecked), self._build_id, file
        )
        return receipt, sizes

    def _check(self, *columns: NDArray[Any]) -> None:
        # Lance would finalize most such mistakes without a word.
        rows, shape = len(columns[0]), self._shape
        given = [(column.dtype.name, column.shape) for column in columns]
        wanted = [("uint64", (rows,)), ("uint32", (rows,)), ("uint8", (rows, shape.code_bytes))]
        if given != wanted:
            raise InvalidArgumentError(f"A shard was given as {given}; it must be {wanted}.")
        if (largest := columns[1].max()) >= shape.num_partitions:
            raise InvalidArgumentError(
                f"A shard has partition id {largest}; it must be below {shape.num_partitions}."
            )


class _Order:
    """A stable sort by partition, as sorted keys with the row's position in their low bits.

    NumPy sorts these with SIMD, in place: 9 ms for a million rows, against 34 ms for its radix
    argsort of 16-bit ids.
    """

    def __init__(self, partition_ids: NDArray[np.uint32], num_partitions: int) -> None:
        rows = len(partition_ids)
        self._num_partitions = num_partitions
        self._shift = (rows - 1).bit_length()
        dtype = np.uint32 if num_partitions << self._shift <= 1 << 32 else np.uint64
        self.keys = _pooled((rows,), dtype)
        np.left_shift(partition_ids, self._shift, out=self.keys, dtype=dtype)
        self.keys |= np.arange(rows, dtype=np.uint32)
        self.keys.sort()

    def page(self, start: int) -> tuple[NDArray[np.intp], NDArray[np.uint32]]:
        """Where the rows of a page come from, and their partitions."""
        keys = self.keys[start : start + _PAGE_ROWS]
        positions = (keys & ((1 << self._shift) - 1)).astype(np.intp)
        return positions, (keys >> self._shift).astype(np.uint32, copy=False)

    def sizes(self) -> Sizes:
        firsts = np.arange(self._num_partitions, dtype=self.keys.dtype) << self._shift
        counts = np.diff(self.keys.searchsorted(firsts), append=len(self.keys))
        present = np.flatnonzero(counts)
        return present, counts[present]


def _write_sorted(
    path: Path, order: _Order, row_ids: NDArray[np.uint64], codes: NDArray[np.uint8]
) -> None:
    layout = schema(codes.shape[1])

    def gathered(start: int) -> pa.RecordBatch:
        positions, partition_ids = order.page(start)
        columns = [_taken(row_ids, positions), partition_ids, to_lists(_taken(codes, positions))]
        return pa.record_batch(columns, schema=layout)

    # With nothing cached, early pages are on their way to the disk while later ones are gathered.
    writer = LanceFileWriter(
        str(path),
        layout,
        version=".".join(map(str, _FILE_VERSION)),
        data_cache_bytes=1,
        keep_original_array=True,
    )
    with each_block(gathered, range(0, len(row_ids), _PAGE_ROWS)) as pages:
        for page in pages:
            writer.write_batch(page)
    # Not in a `with`: closing after a failed write would raise a second error over the first.
    writer.close()


def _taken(values: NDArray[Any], positions: NDArray[np.intp]) -> NDArray[Any]:
    out = _pooled((len(positions), *values.shape[1:]), values.dtype)
    # The default mode gathers into a temporary and copies that.
    return values.take(positions, axis=0, out=out, mode="clip")


def _pooled(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Arrow's allocator reuses large blocks, whose pages NumPy's would fault in each time."""
    buffer = pa.allocate_buffer(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return np.ndarray(shape, dtype, buffer)


def schema(code_bytes: int) -> pa.Schema:
    types = {ROW_ID: pa.uint64(), PARTITION_ID: pa.uint32(), CODE: pa.list_(pa.uint8(), code_bytes)}
    return pa.schema([pa.field(name, kind, nullable=False) for name, kind in types.items()])


def read_shard(root: Root, shard: Receipt, layout: pa.Schema) -> list[NDArray[Any]]:
    """The columns of `layout`; codes come as `(rows, code bytes)`."""
    table = layout.empty_table()
    if shard.file is not None:
        reader = root.folder.open_reader(shard.file.name, layout.names)
        table = reader.read_all(batch_size=shard.rows).to_table()
    columns = [table[name].combine_chunks() for name in layout.names]
    return [
        column.flatten().to_numpy().reshape(-1, column.type.list_size)
        if pa.types.is_fixed_size_list(column.type)
        else column.to_numpy()
        for column in columns
    ]


def lance_version(shards: Sequence[Receipt], code_bytes: int) -> bytes:
    """Lance's own file for a first version made of `shards`.

    Lance commits it to a scratch directory, so that we can checksum it before it takes effect.
    """
    layout = schema(code_bytes)
    columns = list(range(len(layout)))
    filled = [(shard.file, shard.rows) for shard in shards if shard.file]
    fragments = [
        FragmentMetadata(
            number,
            [DataFile(file.name.rpartition("/")[2], columns, columns, *_FILE_VERSION, file.size)],
            rows,
        )
        for number, (file, rows) in enumerate(filled)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        operation = lance.LanceOperation.Overwrite(layout, fragments)
        lance.LanceDataset.commit(scratch, operation, enable_v2_manifest_paths=True)
        return Path(scratch, VERSION_FILE).read_bytes()
