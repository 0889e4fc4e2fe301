"""The columns of a shard's data file."""

from __future__ import annotations

import pyarrow as pa

from lance_cuvs.model import ModelShape

ROW_ID, PARTITION_ID = "row_id", "__ivf_part_id"
PARTITION_IDS = pa.schema([pa.field(PARTITION_ID, pa.uint32(), nullable=False)])

# Plain pages: 2.0 wrote a million rows in 23 ms (16 code bytes) and 78 ms (96), 2.1 in 27 and 104.
FILE_VERSION = (2, 0)


def schema(shape: ModelShape) -> pa.Schema:
    code = pa.list_(pa.uint8(), shape.code_bytes)
    types = {ROW_ID: pa.uint64(), PARTITION_ID: pa.uint32(), shape.quantizer.shard_column: code}
    return pa.schema([pa.field(name, kind, nullable=False) for name, kind in types.items()])
