"""What Lance expects of an IVF segment: its two files, and its entry in a manifest."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import lance
import numpy as np
import pyarrow as pa

from lance_cuvs.model import Model, ModelShape
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.segment.format.plain_file import PlainFile
from lance_cuvs.segment.format.protobuf import (
    double,
    integer,
    nested,
    packed,
    text_map,
)
from lance_cuvs.segment.format.types import details_of, storage_metadata

INDICES = "_indices"
INDEX_FILE, AUXILIARY_FILE = "index.idx", "auxiliary.idx"
VECTOR_DETAILS = "/lance.index.pb.VectorIndexDetails"
IVF_KEY, INDEX_KEY, STORAGE_KEY = "lance:ivf", "lance:index", "storage_metadata"
LOSS_KEY, EXTENTS_KEY = "lance_cuvs:search_loss", "lance_cuvs:auxiliary_checksums"
CHECKSUM_KEY = "lance_cuvs:checksum"

_METRIC_NUMBERS = {Metric.L2: 0, Metric.COSINE: 1, Metric.DOT: 2}
TENSOR_TYPES = {"float16": 1, "float32": 2, "float64": 3}


def index_file(model: Model, auxiliary_extents: Sequence[tuple[int, int, int]]) -> bytes:
    """Return `index.idx`: the centroids, any search loss and both files' checksums, but no rows."""
    zeros = bytes(len(model.centroids))  # each partition's offset and length, as packed integers
    ivf = b"".join(
        [nested(2, zeros), nested(3, zeros), nested(4, _tensor(model.centroids)), double(5, 0.0)]
    )
    described = {"type": model.quantizer.index_type, "distance_type": model.metric.lower()}
    metadata = {
        IVF_KEY: "1",
        INDEX_KEY: _json(described),
        "lance:flat": _json([""] * len(model.centroids)),
    }
    marker = pa.field("__flat_marker", pa.uint64(), nullable=False)
    buffers = [ivf]
    if model.loss is not None:
        buffers.append(model.loss.to_bytes())
        metadata[LOSS_KEY] = str(len(buffers))
    buffers.append(np.array(auxiliary_extents, "<u8").tobytes())
    metadata |= {EXTENTS_KEY: str(len(buffers)), CHECKSUM_KEY: checksum_of(buffers)}
    return PlainFile([marker], []).tail(metadata, buffers)


def checksum_of(buffers: Iterable[bytes]) -> str:
    return " ".join(str(zlib.crc32(each)) for each in buffers)


def auxiliary_file(shape: ModelShape, page_rows: Sequence[int]) -> PlainFile:
    return PlainFile([pa.field("_rowid", pa.uint64()), *shape.fields], page_rows)


def auxiliary_tail(file: PlainFile, model: Model, sizes: list[int], interleaved: bool) -> bytes:
    partitions = packed(2, accumulate(sizes[:-1], initial=0)) + packed(3, sizes)
    quantizer, tensors = storage_metadata(model, interleaved=interleaved)
    metadata = {
        IVF_KEY: "1",
        "distance_type": model.metric.lower(),
        STORAGE_KEY: _json([_json(quantizer)]),
    }
    return file.tail(metadata, [partitions, *map(_tensor, tensors)])


def manifest_entry(
    *,
    uuid: str,
    name: str,
    field_id: int,
    version: int,
    fragment_ids: Iterable[int],
    shape: ModelShape,
    target_partition_size: int,
    hints: Mapping[str, str],
) -> lance.Index:
    index_version, field, values = details_of(shape.quantizer)
    details = (
        integer(1, _METRIC_NUMBERS[shape.metric])
        + integer(2, target_partition_size)
        + nested(field, *(integer(*each) for each in enumerate(values, 1)))
        + text_map(9, hints)
    )
    return lance.Index(
        uuid=uuid,
        name=name,
        fields=[field_id],
        dataset_version=version,
        fragment_ids=set(fragment_ids),
        index_version=index_version,
        index_details=(VECTOR_DETAILS, details),
    )


def _tensor(values: Floats) -> bytes:
    kind = integer(1, TENSOR_TYPES[values.dtype.name])
    return b"".join([kind, packed(2, values.shape), nested(3, values.data)])


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
