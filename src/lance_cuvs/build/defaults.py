"""How many partitions and shards a source gets."""

from __future__ import annotations

import math

from lance_cuvs.model import ModelShape
from lance_cuvs.runtime import settings

MAX_SHARD_ROWS = 1 << 20
_SMALLEST_DEFAULT_SHARD = 1 << 15
_MAX_SHARD_BYTES = 64 << 20
ROWS_PER_PARTITION = 4096


def default_partitions(num_vectors: int) -> int:
    """Lance compares each query with every centroid, so a large table wants larger partitions."""
    return max(min(num_vectors // ROWS_PER_PARTITION, math.isqrt(4 * num_vectors)), 1)


def shard_rows_for(shape: ModelShape, num_rows: int, num_vectors: int) -> int:
    """A sixteenth of the source, within bounds: several shards overlap, resume and spread."""
    if chosen := settings.count("LANCE_CUVS_SHARD_ROWS", most=MAX_SHARD_ROWS):
        return chosen
    wanted = max(-(-num_vectors // 16), _SMALLEST_DEFAULT_SHARD)
    vectors = min(1 << (wanted - 1).bit_length(), MAX_SHARD_ROWS)
    vectors = min(vectors, _MAX_SHARD_BYTES // shape.encoded_bytes)
    return max(vectors * num_rows // max(num_vectors, num_rows, 1), 1)
