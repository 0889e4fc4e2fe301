"""What Lance expects of an IVF_PQ segment: its two files, and its entry in a manifest."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from itertools import accumulate

import lance

from lance_cuvs.arguments import Metric
from lance_cuvs.model import Floats, Model, ModelShape
from lance_cuvs.segment.plain_file import Column, PlainFile
from lance_cuvs.segment.protobuf import double, integer, nested, packed

INDEX_TYPE = "IVF_PQ"
INDICES = "_indices"
INDEX_FILE, AUXILIARY_FILE = "index.idx", "auxiliary.idx"
VECTOR_DETAILS = "/lance.index.pb.VectorIndexDetails"

_METRIC_NUMBERS = {Metric.L2: 0, Metric.COSINE: 1, Metric.DOT: 2}
_TENSOR_TYPES = {"float16": 1, "float32": 2, "float64": 3}


def index_file(model: Model) -> bytes:
    """It has the centroids, and no rows."""
    zeros = bytes(len(model.centroids))  # each partition's offset and length, as packed integers
    ivf = b"".join(
        [nested(2, zeros), nested(3, zeros), nested(4, _tensor(model.centroids)), double(5, 0.0)]
    )
    metadata = {
        "lance:ivf": "1",
        "lance:index": _json({"type": INDEX_TYPE, "distance_type": model.metric.lower()}),
        "lance:flat": _json([""] * len(model.centroids)),
    }
    return PlainFile([Column("__flat_marker", 64, nullable=False)], []).tail(metadata, [ivf])


def auxiliary_file(shape: ModelShape, page_rows: Sequence[int]) -> PlainFile:
    return PlainFile([Column("_rowid", 64), Column("__pq_code", 8, shape.code_bytes)], page_rows)


def auxiliary_tail(file: PlainFile, model: Model, sizes: list[int], transposed: bool) -> bytes:
    shape = model.shape
    partitions = packed(2, accumulate(sizes[:-1], initial=0)) + packed(3, sizes)
    # Lance gives the codebook this shape, but keeps its values in our order.
    codebook = _tensor(model.codebook.reshape(shape.num_codes, shape.dimension))
    quantizer = {
        "codebook_position": 2,
        "nbits": shape.num_bits,
        "num_sub_vectors": shape.num_sub_vectors,
        "dimension": shape.dimension,
        "codebook_tensor": [],
        "transposed": transposed,
    }
    metadata = {
        "lance:ivf": "1",
        "distance_type": model.metric.lower(),
        "storage_metadata": _json([_json(quantizer)]),
    }
    return file.tail(metadata, [partitions, codebook])


def manifest_entry(
    *,
    uuid: str,
    name: str,
    field_id: int,
    version: int,
    fragment_ids: Iterable[int],
    shape: ModelShape,
    target_partition_size: int,
) -> lance.Index:
    details = (
        integer(1, _METRIC_NUMBERS[shape.metric])
        + integer(2, target_partition_size)
        + nested(4, integer(1, shape.num_bits), integer(2, shape.num_sub_vectors))
    )
    return lance.Index(
        uuid=uuid,
        name=name,
        fields=[field_id],
        dataset_version=version,
        fragment_ids=set(fragment_ids),
        index_version=1,
        index_details=(VECTOR_DETAILS, details),
    )


def _tensor(values: Floats) -> bytes:
    kind = integer(1, _TENSOR_TYPES[values.dtype.name])
    return b"".join([kind, packed(2, values.shape), nested(3, values.data)])


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
