"""The two files of an IVF segment, written and parsed, and its entry in a manifest."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import accumulate
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.graph.levels import MAX_LEVELS, GraphParams
from lance_cuvs.lance_io.protobuf import (
    double,
    integer,
    nested,
    packed,
    parsed,
    text_map,
    unpacked,
)
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric, parse_metric
from lance_cuvs.segment.format.graph_file import GraphFile
from lance_cuvs.segment.format.plain_file import PlainFile
from lance_cuvs.segment.format.types import details_of, storage_metadata

INDICES = "_indices"
INDEX_FILE, AUXILIARY_FILE = "index.idx", "auxiliary.idx"
VECTOR_DETAILS = "/lance.index.pb.VectorIndexDetails"
IVF_KEY, INDEX_KEY, STORAGE_KEY = "lance:ivf", "lance:index", "storage_metadata"
LOSS_KEY, EXTENTS_KEY = "lance_cuvs:search_loss", "lance_cuvs:auxiliary_checksums"
CHECKSUM_KEY = "lance_cuvs:checksum"
GRAPHS_KEY, GRAPH_EXTENTS_KEY = "lance:hnsw", "lance_cuvs:graph_checksums"

_METRIC_NUMBERS = {Metric.L2: 0, Metric.COSINE: 1, Metric.DOT: 2, Metric.HAMMING: 3}
TENSOR_TYPES = {"float16": 1, "float32": 2, "float64": 3, "uint8": 4}
# Field numbers in Lance's messages `IVF`, `Tensor` and `VectorIndexDetails`.
_IVF_OFFSETS, _IVF_LENGTHS, _IVF_CENTROIDS, _IVF_LOSS = 2, 3, 4, 5
_TENSOR_TYPE, _TENSOR_SHAPE, _TENSOR_DATA = 1, 2, 3
_DETAILS_METRIC, _DETAILS_PARTITION_SIZE, _DETAILS_GRAPH, _DETAILS_HINTS = 1, 2, 3, 9

Buffers = Callable[[int], bytes]
"""A function that reads one of a file's global buffers, by number."""
Extents = Sequence[tuple[int, int, int]]
"""Ranges of a file: the offset, length and CRC-32 of each."""


def index_tail(
    model: Model, auxiliary_extents: Extents, graphs: GraphFile | None, graph_extents: Extents
) -> bytes:
    """Return the end of `index.idx`: the centroids, any search loss, and both files' checksums.

    Only graphs have rows in the file. Without them, this is all of it.
    """
    if graphs:
        partitions = _partitions([each.level_offsets[-1] for each in graphs.graphs])
    else:
        zeros = bytes(len(model.centroids))  # each offset and length, as packed integers
        partitions = nested(_IVF_OFFSETS, zeros) + nested(_IVF_LENGTHS, zeros)
    ivf = b"".join(
        [partitions, nested(_IVF_CENTROIDS, _tensor(model.centroids)), double(_IVF_LOSS, 0.0)]
    )
    described = {"type": model.shape.index_type, "distance_type": model.metric.lower()}
    metadata, buffers = {IVF_KEY: "1", INDEX_KEY: _json(described)}, [ivf]
    if graphs and model.graph:
        params = {"max_level": MAX_LEVELS, **asdict(model.graph), "prefetch_distance": 2}
        # Lance's compaction fails unless each is, byte for byte, what Lance would write.
        notes = [
            _json({"entry_point": entry_point, "params": params, "level_offsets": offsets})
            for entry_point, offsets in graphs.graphs
        ]
        buffers.append(np.array(graph_extents, "<u8").tobytes())
        metadata |= {GRAPHS_KEY: _json(notes), GRAPH_EXTENTS_KEY: str(len(buffers))}
    else:
        metadata["lance:flat"] = _json([""] * len(model.centroids))
    if model.loss is not None:
        buffers.append(model.loss.to_bytes())
        metadata[LOSS_KEY] = str(len(buffers))
    buffers.append(np.array(auxiliary_extents, "<u8").tobytes())
    covered = [*buffers, metadata[GRAPHS_KEY].encode()] if graphs else buffers
    metadata |= {EXTENTS_KEY: str(len(buffers)), CHECKSUM_KEY: _checksum_of(covered)}
    marker = pa.field("__flat_marker", pa.uint64(), nullable=False)
    return (graphs or PlainFile([marker], [])).tail(metadata, buffers)


def _partitions(sizes: list[int]) -> bytes:
    return packed(_IVF_OFFSETS, accumulate(sizes[:-1], initial=0)) + packed(_IVF_LENGTHS, sizes)


def _checksum_of(buffers: Iterable[bytes]) -> str:
    return " ".join(str(zlib.crc32(each)) for each in buffers)


def auxiliary_file(shape: ModelShape, page_rows: Sequence[int]) -> PlainFile:
    return PlainFile([pa.field("_rowid", pa.uint64()), *shape.fields], page_rows)


def auxiliary_notes(
    model: Model, sizes: list[int], interleaved: bool
) -> tuple[dict[str, str], list[bytes]]:
    """Return the metadata and the global buffers that follow the pages of `auxiliary.idx`."""
    quantizer, tensors = storage_metadata(model, interleaved=interleaved)
    metadata = {
        IVF_KEY: "1",
        "distance_type": model.metric.lower(),
        STORAGE_KEY: _json([_json(quantizer)]),
    }
    return metadata, [_partitions(sizes), *map(_tensor, tensors)]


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
    index_version, field, values = details_of(shape)
    graph = [shape.graph.m, shape.graph.ef_construction, MAX_LEVELS] if shape.graph else []
    details = (
        integer(_DETAILS_METRIC, _METRIC_NUMBERS[shape.metric])
        + integer(_DETAILS_PARTITION_SIZE, target_partition_size)
        + (_numbered(_DETAILS_GRAPH, graph) if graph else b"")
        + _numbered(field, values)
        + text_map(_DETAILS_HINTS, hints)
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


def _numbered(field: int, values: list[int]) -> bytes:
    return nested(field, *(integer(*each) for each in enumerate(values, 1)))


def graph_params(index_schema: pa.Schema) -> GraphParams | None:
    """Return the parameters of the segment's graphs, if it has any. Lance's rebuilds use these."""
    if (notes := index_schema.metadata.get(GRAPHS_KEY.encode())) is None:
        return None
    # Lance says nothing of an empty partition.
    for params in (json.loads(each)["params"] for each in json.loads(notes) if each):
        return GraphParams(params["m"], params["ef_construction"])
    return GraphParams()


def type_and_metric(index_schema: pa.Schema) -> tuple[str, Metric]:
    described = json.loads(index_schema.metadata[INDEX_KEY.encode()])
    return described["type"], parse_metric(described["distance_type"])


def centroids(index_schema: pa.Schema, buffers: Buffers) -> Floats:
    return parsed_tensor(_ivf(index_schema, buffers)[_IVF_CENTROIDS])


def loss_buffer(index_schema: pa.Schema) -> int | None:
    """Return the number of the search loss's buffer. Only our search-coded segments have one."""
    number = index_schema.metadata.get(LOSS_KEY.encode())
    return None if number is None else int(number)


def recorded_extents(index_schema: pa.Schema, buffers: Buffers) -> dict[str, Extents] | None:
    """Return the extents of the codes and of any graphs, by file, if we wrote the segment.

    Raises `ValueError` if the rest of `index.idx` is damaged.
    """
    metadata = {key.decode(): value for key, value in index_schema.metadata.items()}
    if EXTENTS_KEY not in metadata:
        return None
    covered = [*map(buffers, range(1, int(metadata[EXTENTS_KEY]) + 1))]
    covered += [metadata[GRAPHS_KEY]] if GRAPHS_KEY in metadata else []
    if _checksum_of(covered).encode() != metadata[CHECKSUM_KEY]:
        raise ValueError("its centroids or checksums have changed")
    return {
        name: np.frombuffer(covered[int(metadata[key]) - 1], "<u8").reshape(-1, 3).tolist()
        for name, key in {AUXILIARY_FILE: EXTENTS_KEY, INDEX_FILE: GRAPH_EXTENTS_KEY}.items()
        if key in metadata
    }


def partition_sizes(auxiliary_schema: pa.Schema, buffers: Buffers, rows: int) -> NDArray[np.int64]:
    ivf = _ivf(auxiliary_schema, buffers)
    offsets, sizes = unpacked(ivf[_IVF_OFFSETS]), unpacked(ivf[_IVF_LENGTHS])
    in_order = np.array_equal(offsets[sizes > 0], (sizes.cumsum() - sizes)[sizes > 0])
    if not in_order or sizes.sum() != rows:
        raise ValueError("its partitions do not add up to its rows")
    return sizes


def coding(auxiliary_schema: pa.Schema) -> dict[str, Any]:
    """Return the `storage_metadata` that says how the rows are coded."""
    return dict(json.loads(json.loads(auxiliary_schema.metadata[STORAGE_KEY.encode()])[0]))


def parsed_tensor(message: bytes | memoryview) -> Floats:
    fields = parsed(message)
    names = {number: name for name, number in TENSOR_TYPES.items()}
    values = np.frombuffer(fields[_TENSOR_DATA], names[int(unpacked(fields[_TENSOR_TYPE])[0])])
    return values.reshape(unpacked(fields[_TENSOR_SHAPE])).copy()  # a message does not align them


def _ivf(schema: pa.Schema, buffers: Buffers) -> dict[int, memoryview]:
    return parsed(buffers(int(schema.metadata[IVF_KEY.encode()])))


def _tensor(values: Floats) -> bytes:
    kind = integer(_TENSOR_TYPE, TENSOR_TYPES[values.dtype.name])
    return b"".join([kind, packed(_TENSOR_SHAPE, values.shape), nested(_TENSOR_DATA, values.data)])


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
