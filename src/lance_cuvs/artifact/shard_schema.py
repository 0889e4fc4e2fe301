"""An artifact as Lance sees it: the columns of a shard, and the version that lists the shards."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

import lance
import pyarrow as pa
from lance.fragment import DataFile, FragmentMetadata

from lance_cuvs.artifact.records import Receipt
from lance_cuvs.artifact.root import VERSION_FILE
from lance_cuvs.model import ModelShape

ROW_ID, PARTITION_ID = "row_id", "__ivf_part_id"
PARTITION_IDS = pa.schema([pa.field(PARTITION_ID, pa.uint32(), nullable=False)])

# Plain pages: 2.0 wrote a million rows in 23 ms (16 code bytes) and 78 ms (96), 2.1 in 27 and 104.
FILE_VERSION = (2, 0)


def schema(shape: ModelShape) -> pa.Schema:
    code = pa.list_(pa.uint8(), shape.code_bytes)
    types = {ROW_ID: pa.uint64(), PARTITION_ID: pa.uint32(), shape.quantizer.shard_column: code}
    return pa.schema([pa.field(name, kind, nullable=False) for name, kind in types.items()])


def lance_version(shards: Sequence[Receipt], shape: ModelShape) -> bytes:
    """Lance's own file for a first version made of `shards`.

    Lance commits it to a scratch directory, so that we can checksum it before it takes effect.
    """
    layout = schema(shape)
    columns = list(range(len(layout)))
    filled = [(shard.file, shard.rows) for shard in shards if shard.file]
    fragments = [
        FragmentMetadata(
            number,
            [DataFile(file.name.rpartition("/")[2], columns, columns, *FILE_VERSION, file.size)],
            rows,
        )
        for number, (file, rows) in enumerate(filled)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        operation = lance.LanceOperation.Overwrite(layout, fragments)
        lance.LanceDataset.commit(scratch, operation, enable_v2_manifest_paths=True)
        return Path(scratch, VERSION_FILE).read_bytes()
