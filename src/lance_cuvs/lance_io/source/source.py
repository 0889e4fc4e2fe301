"""One vector column of one dataset version: what it holds, and how to read it in parallel."""

from __future__ import annotations

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import lance
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.lance_io.internals import file_name, take_by_row_id
from lance_cuvs.lance_io.source.ahead import Begun, Job, ReadAhead, request_bytes
from lance_cuvs.lance_io.source.batches import SCANNER, Batch, Decoded, fill, leaf_of
from lance_cuvs.lance_io.source.column import describe, vector_field
from lance_cuvs.lance_io.source.provenance import Provenance
from lance_cuvs.lance_io.source.reader import ColumnReader
from lance_cuvs.lance_io.source.resident import Resident, Shelf
from lance_cuvs.lance_io.source.scanner import JOINED_GAP_BYTES, RANGE_BYTES, Cut, FragmentScanner
from lance_cuvs.lance_io.source.snapshot import Dataset, Snapshot
from lance_cuvs.lance_io.source.spans import Span, Task, bundled, group, pack, parts_of, split
from lance_cuvs.lance_io.source.traffic import Meter
from lance_cuvs.numerics.arrays import unchunked
from lance_cuvs.numerics.matrices import to_matrix
from lance_cuvs.runtime import settings
from lance_cuvs.runtime.arguments import whole_number
from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.threads import each_file
from lance_cuvs.runtime.wording import listed

_RUNS_PER_TAKE = 4


class Source:
    """A thread-safe reader of one column. It pickles small, and reopens its version lazily."""

    def __init__(
        self, snapshot: Snapshot, column: str | None, fragment_ids: tuple[int, ...] | None
    ) -> None:
        self.snapshot = snapshot
        self._field = vector_field(snapshot, column)
        self._use_pages = settings.is_on("LANCE_CUVS_READ_PAGES")
        self._resident: Resident | None = None
        self.meter = Meter(snapshot)
        self.column = describe(self._field)
        self.field_id = self._field.id
        self.uri = snapshot.uri
        self.version = snapshot.version
        self.fragment_ids = fragment_ids
        self.num_rows = sum(self.fragment_rows.values())

    @classmethod
    def open(
        cls,
        dataset_uri: Dataset,
        column: str | None,
        *,
        storage_options: Mapping[str, str] | None = None,
        fragment_ids: Iterable[int] | None = None,
    ) -> Source:
        """Open a column at the latest version, or an open dataset's own. Reads only metadata."""
        chosen = None if fragment_ids is None else _parse_fragment_ids(fragment_ids)
        return cls(Snapshot.open(dataset_uri, storage_options), column, chosen)

    def at_version(self, version: int) -> Source:
        snapshot = self.snapshot.at_version(whole_number("version", version))
        return Source(snapshot, self.column.path, self.fragment_ids)

    def whole(self) -> Source:
        """Return a source of the same column over every fragment."""
        return self if self.fragment_ids is None else Source(self.snapshot, self.column.path, None)

    def only(self, fragment_ids: Iterable[int]) -> Source:
        """Return a source of the same column over just these fragments, which may be none."""
        return Source(self.snapshot, self.column.path, tuple(sorted(fragment_ids)))

    @cached_property
    def identity(self) -> str:
        """A digest that differs whenever the rows or their ids could. It ignores the path."""
        # Data files have random names, so this holds even where clocks repeat.
        files = [
            (each.fragment_id, [file_name(file) for file in each.data_files()])
            for each in self._fragments()
        ]
        facts = [self.version, self.snapshot.committed_ns, self._field.id, self.num_rows, files]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance.of(self.snapshot, self.field_id, self._fragments(), self.num_rows)

    @cached_property
    def num_vectors(self) -> int:
        """The number of vectors: `num_rows`, or for multivectors an estimate from 16 evenly spaced
        runs of rows."""
        if not (self.column.multivector and self.num_rows):
            return self.num_rows
        starts = np.linspace(0, max(self.num_rows - 32, 0), 16).astype(np.int64)
        positions = np.unique(np.minimum(starts[:, None] + np.arange(32), self.num_rows - 1))
        dataset = self.snapshot.dataset
        reads = [
            read
            for picks in group(positions, self.fragment_rows, 32, 32)
            for read in FragmentScanner(
                self.snapshot, dataset.get_fragment(picks.fragment_id), self._field, SCANNER
            ).reads(picks, Cut(32))
        ]
        vectors = sum(each_file(lambda read: sum(len(each.slots) for each in read.fetch()), reads))
        return math.ceil(vectors * self.num_rows / len(positions))

    def shards(self, max_rows: int) -> list[tuple[Span, ...]]:
        """Cut the rows, in dataset order, into shards of at most `max_rows`."""
        return pack((Span(each, 0, rows) for each, rows in self.fragment_rows.items()), max_rows)

    @cached_property
    def row_bytes(self) -> float:
        """The mean size of a row's vectors."""
        return self.column.vector_bytes * max(self.num_vectors / max(self.num_rows, 1), 1)

    def tasks(self, spans: Iterable[Span], max_rows: int) -> list[Task]:
        """Cut and join these rows, in order, into units of work of at most `max_rows`."""
        return list(bundled(split(spans, max_rows), self.fragment_rows, max_rows, max_rows))

    def all_tasks(self, max_rows: int) -> list[Task]:
        return self.tasks(
            (Span(each, 0, rows) for each, rows in self.fragment_rows.items()), max_rows
        )

    def pick(self, positions: NDArray[np.int64], max_rows: int) -> list[Task]:
        """Group rising positions in `range(num_rows)`, in order, into units of work."""
        positions = np.asarray(positions, np.int64)
        if (np.diff(positions, prepend=-1, append=self.num_rows) <= 0).any():
            raise InvalidArgumentError(f"positions must rise within range({self.num_rows}).")
        # Several units for each of 16 threads, but long enough to hide the cost of a call.
        range_rows = self._cut(RANGE_BYTES).rows
        window = min(max(self.num_rows // 64, range_rows), 8 * range_rows)
        picks = group(positions, self.fragment_rows, max_rows, window)
        return list(bundled(picks, self.fragment_rows, max_rows, window))

    def read(self, job: Job, buffer: NDArray[Any]) -> Iterator[Batch]:
        """Read rows, in order, into a C-contiguous `(capacity, dimension)` array.

        Each batch overwrites it.
        """
        self._check(buffer)
        return self._guarded(fill(buffer, self._pieces(job)), job)

    @property
    def is_remote(self) -> bool:
        """Whether a read sends requests to an object store."""
        return self.snapshot.is_on_a_store and self._resident is None

    def read_ahead(self, room: int) -> ReadAhead:
        """Return what reads ahead of the lanes, in `room` bytes. It does so only from a store."""
        cut = self._cut(request_bytes(room))._replace(runs=_RUNS_PER_TAKE)
        plan = partial(self._reader.reads, cut=cut) if self.is_remote else None
        return ReadAhead(plan, self.row_bytes, room)

    @property
    def shelf(self) -> Shelf | None:
        """Where the column is kept, while it is."""
        return self._resident.shelf if self._resident else None

    @contextmanager
    def kept_on(self, shelf: Shelf, room: int, on_rows: Callable[[int], object]) -> Iterator[None]:
        """Read the column onto the shelf, and serve every read from there until the block ends.

        Raises `ShelfFull` if the column does not fit.
        """
        tasks = self.all_tasks(self._cut(RANGE_BYTES).rows)
        with self.read_ahead(room) as ahead:
            pieces = (piece for job in ahead.begin(tasks) for piece in self._pieces(job))
            self._resident = Resident(shelf, self.fragment_rows, pieces, on_rows)
        try:
            yield
        finally:
            self._resident = None

    def vectors_of(self, row_ids: NDArray[np.uint64]) -> tuple[NDArray[np.uint64], NDArray[Any]]:
        """Fetch a few rows by id. Return the vectors of those live and not null, and their ids."""
        columns = [self._field.quoted_path, "_rowid"]
        with self.snapshot.reading():
            table = take_by_row_id(self.snapshot.dataset, row_ids, columns)
        column, owners = leaf_of(unchunked(table.column(0))), table["_rowid"].to_numpy()
        if self.column.multivector:
            owners = np.repeat(owners, column.value_lengths().fill_null(0))
            column = column.flatten()
        vectors, nulls = to_matrix("The column", column, takes_bytes=True)
        present = slice(None) if nulls is None else ~nulls
        return owners[present], vectors[present]

    def addresses_of(self, row_ids: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Return the rows' addresses. A dead row's stable id gets an address in no fragment."""
        dataset = self.snapshot.dataset
        if not dataset.has_stable_row_ids:
            return row_ids
        with self.snapshot.reading():
            addresses = dataset.get_row_addresses(pa.array(row_ids))
        return _with_nulls_nowhere(addresses)

    def remapped(self, row_ids: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Remap an index's row ids as a search does after a compaction that deferred remapping."""
        dataset = self.snapshot.dataset
        if dataset.has_stable_row_ids:
            return row_ids
        with self.snapshot.reading():
            addresses = dataset.remap_row_addrs(pa.array(row_ids))
        return row_ids if addresses is None else _with_nulls_nowhere(addresses)

    @cached_property
    def fragment_rows(self) -> dict[int, int]:
        """The live rows of each chosen fragment, in dataset order."""
        fragments = self._fragments()
        with self.snapshot.reading():
            return {each.fragment_id: each.count_rows() for each in fragments}

    @cached_property
    def _reader(self) -> ColumnReader:
        return ColumnReader(
            self.snapshot, self._field, self.column, self.fragment_rows, self._use_pages
        )

    def _cut(self, size: int) -> Cut:
        gap_rows = JOINED_GAP_BYTES / self.row_bytes if self.snapshot.is_on_a_store else None
        return Cut(math.ceil(size / self.row_bytes), gap_rows=gap_rows)

    def _pieces(self, job: Job) -> Iterator[Decoded]:
        if isinstance(job, Begun):
            return job.pieces
        for part in parts_of(job):
            extent, rows = part.extent, self.fragment_rows.get(part.fragment_id, -1)
            if not 0 <= extent.start <= extent.stop <= rows:
                raise InvalidArgumentError(f"{extent} is outside the fragments of {self}.")
        if self._resident:
            return self._resident.pieces(job)
        return self._reader.pieces(job, self._cut(RANGE_BYTES))

    def _guarded(self, batches: Iterator[Batch], job: Job) -> Iterator[Batch]:
        which = ""
        if not isinstance(job, Begun):
            first, last = (parts_of(job)[at].fragment_id for at in (0, -1))
            which = f"fragment {first} of " if first == last else f"fragments {first} to {last} of "
        with self.snapshot.reading(which):
            yield from batches

    def _fragments(self) -> list[lance.LanceFragment]:
        fragments = self.snapshot.dataset.get_fragments()
        if self.fragment_ids is None:
            return fragments
        present, chosen = [each.fragment_id for each in fragments], set(self.fragment_ids)
        if missing := sorted(chosen.difference(present)):
            raise InvalidArgumentError(
                f"fragment_ids holds {listed(missing)}, which {self.snapshot} does not have; its "
                f"fragments are {listed(present)}."
            )
        return [each for each in fragments if each.fragment_id in chosen]

    def _check(self, buffer: NDArray[Any]) -> None:
        # Pages are copied as bytes, so any other buffer would fill with nonsense.
        column = self.column
        fits = buffer.dtype == column.dtype and buffer.shape[1:] == (column.dimension,)
        if not (fits and len(buffer) and buffer.flags.c_contiguous):
            raise InvalidArgumentError(
                f"A {buffer.dtype} buffer of shape {buffer.shape} cannot take these vectors; pass "
                f"a C-contiguous {column.dtype} array of shape (rows, {column.dimension})."
            )

    def __getstate__(self) -> dict[str, Any]:
        state = {**self.__dict__, "num_vectors": self.num_vectors, "_resident": None}
        for local in ("fragment_rows", "provenance", "_reader"):
            state.pop(local, None)
        return state

    def __repr__(self) -> str:
        return f"Source({self.column.path!r} in {self.snapshot})"


def _parse_fragment_ids(fragment_ids: object) -> tuple[int, ...]:
    if isinstance(fragment_ids, str | bytes) or not isinstance(fragment_ids, Iterable):
        raise InvalidArgumentError(f"fragment_ids={fragment_ids!r} must be a list of fragment ids.")
    ids = sorted(whole_number("An entry of fragment_ids", each, least=0) for each in fragment_ids)
    if not ids:
        raise InvalidArgumentError("fragment_ids is empty; pass None to read every fragment.")
    if repeated := [each for each, count in Counter(ids).items() if count > 1]:
        raise InvalidArgumentError(f"fragment_ids repeats {listed(repeated)}; list each one once.")
    return tuple(ids)


def _with_nulls_nowhere(addresses: pa.Array) -> NDArray[np.uint64]:
    """Convert addresses to NumPy, turning each null into an address in no fragment."""
    return np.asarray(addresses.fill_null(pa.scalar(2**64 - 1, pa.uint64())).to_numpy())
