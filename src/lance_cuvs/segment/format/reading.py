"""The parts of a segment's files, from their schemas and global buffers."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric, parse_metric
from lance_cuvs.segment.format.layout import (
    CHECKSUM_KEY,
    EXTENTS_KEY,
    INDEX_KEY,
    IVF_KEY,
    LOSS_KEY,
    STORAGE_KEY,
    TENSOR_TYPES,
    checksum_of,
)
from lance_cuvs.segment.format.protobuf import parsed, unpacked

Buffers = Callable[[int], bytes]
"""A function that reads one of a file's global buffers, by number."""


def type_and_metric(index_schema: pa.Schema) -> tuple[str, Metric]:
    described = json.loads(index_schema.metadata[INDEX_KEY.encode()])
    return described["type"], parse_metric(described["distance_type"])


def centroids(index_schema: pa.Schema, buffers: Buffers) -> Floats:
    return tensor(_ivf(index_schema, buffers)[4])


def loss_buffer(index_schema: pa.Schema) -> int | None:
    """Return the number of the search loss's buffer. Only our search-coded segments have one."""
    number = index_schema.metadata.get(LOSS_KEY.encode())
    return None if number is None else int(number)


def auxiliary_extents(index_schema: pa.Schema, buffers: Buffers) -> NDArray[np.uint64] | None:
    """Return `auxiliary.idx`'s extents as rows of offset, length and CRC-32, if we recorded them.

    Raises `ValueError` if `index.idx` is damaged.
    """
    if (last := index_schema.metadata.get(EXTENTS_KEY.encode())) is None:
        return None
    found = checksum_of(map(buffers, range(1, int(last) + 1)))
    if found.encode() != index_schema.metadata[CHECKSUM_KEY.encode()]:
        raise ValueError("its centroids or checksums have changed")
    return np.frombuffer(buffers(int(last)), "<u8").reshape(-1, 3)


def partition_sizes(auxiliary_schema: pa.Schema, buffers: Buffers, rows: int) -> NDArray[np.int64]:
    ivf = _ivf(auxiliary_schema, buffers)
    offsets, sizes = unpacked(ivf[2]), unpacked(ivf[3])
    in_order = np.array_equal(offsets[sizes > 0], (sizes.cumsum() - sizes)[sizes > 0])
    if not in_order or sizes.sum() != rows:
        raise ValueError("its partitions do not add up to its rows")
    return sizes


def storage_metadata(auxiliary_schema: pa.Schema) -> dict[str, Any]:
    return dict(json.loads(json.loads(auxiliary_schema.metadata[STORAGE_KEY.encode()])[0]))


def tensor(message: bytes | memoryview) -> Floats:
    fields = parsed(message)
    names = {number: name for name, number in TENSOR_TYPES.items()}
    values = np.frombuffer(fields[3], names[int(unpacked(fields[1])[0])])
    return values.reshape(unpacked(fields[2])).copy()  # a message does not align them


def _ivf(schema: pa.Schema, buffers: Buffers) -> dict[int, memoryview]:
    return parsed(buffers(int(schema.metadata[IVF_KEY.encode()])))
