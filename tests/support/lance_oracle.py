"""Ask Lance itself what a model encodes a dataset to.

``read_index`` decodes an existing index of any type; ``lance_codes`` has Lance build an IVF_PQ
one from a given model on a scratch copy and decodes that. Local datasets only.
"""

from __future__ import annotations

import json
import re
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from lance.file import LanceFileReader
from numpy.typing import NDArray

_PARTITION_LENGTHS_FIELD = 3


@dataclass(frozen=True)
class Encoded:
    """Index entries, ordered by row id. Duplicated row ids are kept."""

    row_ids: NDArray[np.uint64]
    partition_ids: NDArray[np.uint32]
    codes: NDArray[np.uint8]
    """One row of stored bytes per entry, column after column; 4-bit codes stay packed."""

    def sorted(self) -> Encoded:
        order = np.lexsort((*self.codes.T, self.partition_ids, self.row_ids))
        return Encoded(self.row_ids[order], self.partition_ids[order], self.codes[order])


def read_index(dataset: lance.LanceDataset, name: str) -> Encoded:
    """Return every entry of the index ``name``, over all its segments."""
    with warnings.catch_warnings():
        # Deprecated in recent releases, but the one listing they all share.
        warnings.simplefilter("ignore", DeprecationWarning)
        listing: list[Any] = dataset.list_indices()
    root = Path(dataset.uri.removeprefix("file://")) / "_indices"
    segments = [
        read_segment(root / entry["uuid"] / "auxiliary.idx")
        for entry in listing
        if entry["name"] == name
    ]
    if not segments:
        raise KeyError(f"no index named {name!r}")
    return Encoded(
        np.concatenate([segment.row_ids for segment in segments]),
        np.concatenate([segment.partition_ids for segment in segments]),
        np.concatenate([segment.codes for segment in segments]),
    ).sorted()


def lance_codes(
    dataset: lance.LanceDataset,
    column: str,
    centroids: NDArray[np.floating[Any]],
    codebook: NDArray[np.floating[Any]],
    metric: str = "l2",
    num_bits: int = 8,
) -> Encoded:
    """Return what Lance computes for ``column`` from the given model.

    ``centroids`` is ``(partitions, dim)`` and ``codebook`` is
    ``(sub_vectors, 2**num_bits, dim // sub_vectors)``; both are cast to the
    column's element type. Row ids are those of ``dataset``, which is only read.
    Rows that Lance leaves out of an index are absent from the result.

    Lance assigns partitions approximately once ``centroids.size`` reaches one
    million, unless ``LANCE_USE_HNSW_SPEEDUP_INDEXING=disabled`` is exported.
    """
    if codebook.ndim != 3 or codebook.shape[1] != 2**num_bits:
        raise ValueError(f"codebook must be (m, {2**num_bits}, dsub), got {codebook.shape}")
    source = dataset.to_table(columns=[column], with_row_id=True)
    vectors = source.column(0)
    element = getattr(vectors.type, "storage_type", vectors.type)
    while hasattr(element, "value_type"):
        element = element.value_type
    if not pa.types.is_floating(element):
        raise TypeError(f"{column} does not hold float vectors: {vectors.type}")
    dtype = np.dtype(f"float{element.bit_width}")

    with tempfile.TemporaryDirectory() as scratch:
        # One fresh fragment, so a scratch row id is a position in ``source``.
        copy = lance.write_dataset(
            pa.table({"vector": vectors}),
            str(Path(scratch) / "copy.lance"),
            max_rows_per_file=max(source.num_rows, 1),
        )
        if len(copy.get_fragments()) != 1:
            raise ValueError("the column must fit in one non-empty fragment")
        copy.create_index(
            "vector",
            "IVF_PQ",
            name="oracle",
            metric=metric,
            num_partitions=len(centroids),
            num_sub_vectors=len(codebook),
            num_bits=num_bits,
            ivf_centroids=_as_lists(centroids.astype(dtype)),
            pq_codebook=_as_lists(codebook.astype(dtype)),
        )
        built = read_index(lance.dataset(copy.uri), "oracle")

    row_ids = source.column("_rowid").to_numpy()[built.row_ids]
    return Encoded(row_ids, built.partition_ids, built.codes).sorted()


def _as_lists(values: NDArray[Any]) -> pa.FixedSizeListArray:
    return pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[-1])


def read_segment(path: Path | str) -> Encoded:
    reader = LanceFileReader(str(path))
    schema = reader.metadata().schema
    storage = json.loads(json.loads(schema.metadata[b"storage_metadata"])[0])
    lengths = _partition_lengths(reader.read_global_buffer(int(schema.metadata[b"lance:ivf"])))
    table = reader.read_all(batch_size=65536).to_table() if sum(lengths) else schema.empty_table()
    if table.num_rows != sum(lengths):
        raise ValueError(f"{path}: partition lengths do not add up to its rows")
    codes = side_by_side(table.columns[1:])
    if storage.get("transposed") or storage.get("packed"):
        by_row = ungrouped if storage.get("packed") else _untransposed
        for block in np.split(codes[:, : schema.field(1).type.list_size], np.cumsum(lengths)[:-1]):
            block[:] = by_row(block.copy())
    return Encoded(
        table.column("_rowid").to_numpy(),
        np.repeat(np.arange(len(lengths), dtype=np.uint32), lengths),
        codes,
    )


def side_by_side(columns: list[pa.ChunkedArray]) -> NDArray[np.uint8]:
    parts = []
    for column in columns:
        values, width = column.combine_chunks(), getattr(column.type, "list_size", None)
        values = values if width is None else values.flatten()
        parts.append(values.to_numpy().reshape(len(column), width or 1).view(np.uint8))
    return np.hstack(parts)


def _untransposed(stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A partition of PQ codes holds byte 0 of all its rows, then byte 1, and so on."""
    return stored.reshape(stored.shape[::-1]).T


def ungrouped(stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A partition of RQ signs mixes the nibbles of each 32 rows, and has the rest as PQ has."""
    whole, width = len(stored) // 32 * 32, stored.shape[1]
    low, high = np.split(stored[:whole].reshape(-1, width, 32), 2, axis=2)
    places = np.arange(16) % 8 * 2 + np.arange(16) // 8
    halves = [(low & 15 | high << 4)[:, :, places], (low >> 4 | high & 240)[:, :, places]]
    grouped = np.concatenate(halves, axis=2).swapaxes(1, 2).reshape(whole, width)
    return np.vstack([grouped, _untransposed(stored[whole:])])


def described_files(dataset: lance.LanceDataset, name: str) -> dict[str, Any]:
    """All that Lance finds in an index of one segment, but for its rows. A key names each part."""
    (index,) = (each for each in dataset.describe_indices() if each.name == name)
    (segment,) = index.segments
    facts = {"type": index.index_type, "fields": index.fields, "version": segment.index_version}
    for key in ("metric_type", "compression", "hnsw", "target_partition_size"):
        facts[f"details: {key}"] = index.details.get(key)
    for file in ("index.idx", "auxiliary.idx"):
        reader = LanceFileReader(f"{dataset.uri}/_indices/{segment.uuid}/{file}")
        found = reader.metadata()
        facts |= {f"{file}: columns": found.schema, f"{file}: rows": found.num_rows}
        for at in range(1, len(found.global_buffers)):
            facts[f"{file}: global buffer {at}"] = reader.read_global_buffer(at)
        metadata = {key.decode(): value for key, value in found.schema.metadata.items()}
        for stored in json.loads(metadata.pop("storage_metadata", "[]")):
            metadata |= {
                f"storage_metadata.{key}": each for key, each in json.loads(stored).items()
            }
        facts |= {f"{file}: {key}": value for key, value in metadata.items()}
    # Our checksums, which Lance does not look for.
    if number := facts.pop("index.idx: lance_cuvs:auxiliary_checksums", None):
        del (
            facts[f"index.idx: global buffer {int(number)}"],
            facts["index.idx: lance_cuvs:checksum"],
        )
    # It ends with the k-means loss, which nothing reads back.
    facts["index.idx: global buffer 1"] = facts["index.idx: global buffer 1"][:-8]
    if number := facts.pop("index.idx: lance_cuvs:graph_checksums", None):
        del facts[f"index.idx: global buffer {int(number)}"]
    if notes := facts.get("index.idx: lance:hnsw"):  # each builder has its own graphs and target
        facts["index.idx: lance:hnsw"] = re.sub(rb"(?<=[\[,])\d+|(?<=point\\\":)\d+", b"N", notes)
        for key in (
            "index.idx: rows",
            "index.idx: global buffer 1",
            "details: target_partition_size",
        ):
            del facts[key]
    return facts


def _partition_lengths(message: bytes) -> list[int]:
    """Pick the packed partition lengths out of a protobuf message."""
    stream = iter(message)
    lengths: list[int] = []
    for tag in _varints(stream):
        field, wire_type = divmod(tag, 8)
        if wire_type == 0:
            next(_varints(stream))
            continue
        size = {1: 8, 5: 4}.get(wire_type) or next(_varints(stream))
        payload = bytes(next(stream) for _ in range(size))
        if field == _PARTITION_LENGTHS_FIELD:
            lengths.extend(_varints(iter(payload)))
    return lengths


def _varints(stream: Iterator[int]) -> Iterator[int]:
    value = shift = 0
    for byte in stream:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield value
            value = shift = 0
