"""A segment's files read back, whether Lance wrote them or we did."""

from __future__ import annotations

import json
import threading
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from lance.file import LanceFileReader
from numpy.typing import NDArray

from lance_cuvs.arguments import Metric, parse_metric
from lance_cuvs.arrays import to_bytes, unchunked
from lance_cuvs.errors import InvalidModelError
from lance_cuvs.model import Floats, Model
from lance_cuvs.quantizers import QUANTIZERS
from lance_cuvs.quantizers.search.loss import SearchLoss
from lance_cuvs.segment import layout
from lance_cuvs.segment.protobuf import parsed, unpacked
from lance_cuvs.source import Snapshot
from lance_cuvs.storage import Folder


class StoredSegment:
    """Reads each part on first use. Safe to share between threads."""

    def __init__(self, snapshot: Snapshot, uuid: str, base_id: int | None = None) -> None:
        self.uuid, self._snapshot, self._base_id = uuid, snapshot, base_id
        self._readers: dict[object, LanceFileReader] = {}

    @cached_property
    def is_readable(self) -> bool:
        """Not so a segment in Lance's legacy format, or one made with `train=False`."""
        with self._reading():
            return self._folder.size(layout.AUXILIARY_FILE) is not None

    @property
    def index_type(self) -> str:
        return str(self._described["type"])

    @property
    def metric(self) -> Metric:
        return parse_metric(self._described["distance_type"])

    @cached_property
    def centroids(self) -> Floats:
        with self._reading():
            return layout.read_tensor(self._ivf(layout.INDEX_FILE)[4])

    @cached_property
    def partition_sizes(self) -> NDArray[np.int64]:
        """Entries of dead rows count too."""
        with self._reading():
            ivf = self._ivf(layout.AUXILIARY_FILE)
            offsets, sizes = unpacked(ivf[2]), unpacked(ivf[3])
            in_order = np.array_equal(offsets[sizes > 0], (sizes.cumsum() - sizes)[sizes > 0])
            if not in_order or sizes.sum() != self._auxiliary_file.num_rows():
                raise ValueError("its partitions do not add up to its rows")
        return sizes

    @cached_property
    def model(self) -> Model:
        """Raises `InvalidModelError`, with the cause, if we could not code rows as it has them."""
        if not self.is_readable:
            raise InvalidModelError("it is untrained, or in Lance's legacy format")
        if self.index_type not in QUANTIZERS:
            raise InvalidModelError(f"it is {self.index_type}, which lance-cuvs does not build")
        kind, centroids = QUANTIZERS[self.index_type], self.centroids
        try:
            quantizer, codebook = kind.from_metadata(centroids.shape[1], self._coding, self._tensor)
        except ValueError as error:
            raise InvalidModelError(str(error)) from error
        model = Model(self.metric, centroids, quantizer, codebook)
        columns = [(each.name, each.type) for each in self._schema][1:]
        if columns != [(each.name, each.type) for each in model.shape.fields]:
            raise InvalidModelError(f"it has the unfamiliar columns {self._schema.names}")
        return model

    @property
    def has_loss(self) -> bool:
        """Whether we wrote it, with search codes."""
        return self._loss_buffer is not None

    @cached_property
    def loss(self) -> SearchLoss | None:
        if self._loss_buffer is None:
            return None
        with self._reading():
            stored = self._global_buffer(layout.INDEX_FILE, int(self._loss_buffer))
            return SearchLoss.from_bytes(stored, self.centroids.shape[1])

    @cached_property
    def _loss_buffer(self) -> bytes | None:
        with self._reading():
            schema = self._open(layout.INDEX_FILE).metadata().schema
        return dict[bytes, bytes](schema.metadata).get(layout.LOSS_KEY.encode())

    def has_model(self, model: Model) -> bool:
        """As Lance sees it: codes chosen in any way can lie side by side."""
        try:
            return self.model.fingerprint() == model.with_loss(None).fingerprint()
        except InvalidModelError:
            return False

    def row_ids(self, start: int, stop: int) -> NDArray[np.uint64]:
        (row_ids,) = self._read(self._open(layout.AUXILIARY_FILE, "_rowid"), start, stop)
        return np.asarray(row_ids.to_numpy())

    def rows(
        self, start: int, sizes: NDArray[np.int64]
    ) -> tuple[NDArray[np.uint64], NDArray[np.uint8]]:
        """The ids and codes of parts of these sizes. No part may divide an interleaved group."""
        quantizer = self.model.quantizer
        row_ids, *fields = self._read(self._auxiliary_file, start, start + int(sizes.sum()))
        first, *others = map(to_bytes, fields)
        if quantizer.interleaved_key and self._coding.get(quantizer.interleaved_key):
            first = first.copy()
            quantizer.deinterleave(first, sizes)
        return row_ids.to_numpy(), np.hstack([first, *others]) if others else first

    def _read(self, file: LanceFileReader, start: int, stop: int) -> list[pa.Array]:
        with self._reading():
            table = file.read_range(start, stop - start, batch_size=stop - start).to_table()
        return [unchunked(column) for column in table.columns]

    def _tensor(self, number: int) -> Floats:
        with self._reading():
            return layout.read_tensor(self._global_buffer(layout.AUXILIARY_FILE, number))

    def _ivf(self, name: str) -> dict[int, memoryview]:
        number = int(self._open(name).metadata().schema.metadata[b"lance:ivf"])
        return parsed(self._global_buffer(name, number))

    def _global_buffer(self, name: str, number: int) -> bytes:
        # Lance's `read_global_buffer` waits with the GIL held, which deadlocks beside a scan.
        place = self._open(name).metadata().global_buffers[number]
        return self._folder.read_range(name, place.position, place.size)

    @cached_property
    def _described(self) -> dict[str, Any]:
        with self._reading():
            schema = self._open(layout.INDEX_FILE).metadata().schema
            return dict(json.loads(schema.metadata[b"lance:index"]))

    @cached_property
    def _coding(self) -> dict[str, Any]:
        return dict(json.loads(json.loads(self._schema.metadata[b"storage_metadata"])[0]))

    @cached_property
    def _schema(self) -> pa.Schema:
        with self._reading():
            return self._auxiliary_file.metadata().schema

    @property
    def _auxiliary_file(self) -> LanceFileReader:
        return self._open(layout.AUXILIARY_FILE)

    def _open(self, name: str, *columns: str) -> LanceFileReader:
        """Once for each thread: Lance's reader raises when two use it at a time."""
        key = threading.get_ident(), name, columns
        if key not in self._readers:
            with self._reading():
                self._readers[key] = self._folder.open_reader(name, list(columns) or None)
        return self._readers[key]

    @cached_property
    def _folder(self) -> Folder:
        if self._base_id is None:
            return self._snapshot.folder(f"{layout.INDICES}/{self.uuid}")
        return self._snapshot.base_folder(self._base_id, layout.INDICES, self.uuid)

    def _reading(self) -> AbstractContextManager[None]:
        return self._snapshot.reading(f"the segment {self.uuid} of ")
