"""A segment in a dataset, and whether its files are whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.pq import unpacked
from lance_cuvs.model.quantizers.search_codes import with_loss
from lance_cuvs.numerics.arrays import slices, to_bytes
from lance_cuvs.runtime.errors import InvalidModelError, StorageError
from lance_cuvs.runtime.threads import each_block
from lance_cuvs.segment.files import Extent, are_intact
from lance_cuvs.segment.format import layout
from lance_cuvs.segment.format.graph_file import MOST_PAGE_ROWS, NEIGHBOURS
from lance_cuvs.segment.format.layout import AUXILIARY_FILE, INDEX_FILE
from lance_cuvs.segment.reader import SegmentReader

Verdict = TypeVar("Verdict")

_LEGACY_FOOTERS = [b"\0\0" + bytes([minor, 0]) + b"LANC" for minor in (1, 2)]
_READ_BYTES = 4 << 20
_MOST_REPEATS = 32
_RUN_BYTES = 256
"""The length of a suspicious run of zeros: short, as Lance cuts a zeroed block up in copying it."""
_TURN_BYTES = 128 << 20
_ROWS_FOR_CODEWORDS = 4096
_MOST_ZERO_CODEWORDS = 4
"""The most all-zero codewords that a sub-space may use: an encoder picks only one of equals."""


class Signs(NamedTuple):
    """Signs of damage in a segment that has no checksums."""

    is_undecodable: bool = False
    partitions_with_zeros: Sequence[int] = ()
    """The partitions in or near which lies a long run of zeros, which codes seldom make."""
    repeats_an_id: bool = False
    """Whether many entries have one row id, as only a multivector's rightly do."""


class StoredSegment(SegmentReader):
    """A segment in a dataset, with checks for damage.

    Checks of the codes take a `turn`: any number, which picks a part of bounded size. Successive
    turns cover the file, and None is all of it.
    """

    @property
    def is_readable(self) -> bool:
        """Whether the segment is trained, undamaged, and not in Lance's legacy format."""
        return self.damage is None and self._footers[INDEX_FILE] not in _LEGACY_FOOTERS

    @property
    def model(self) -> Model:
        """The segment's model. Raises `InvalidModelError`, saying why, if we cannot code by it."""
        if not self.is_readable:
            raise InvalidModelError("it is untrained, damaged, or in Lance's legacy format")
        return self._parsed_model

    def has_model(self, model: Model) -> bool:
        """Whether the segment has this model as Lance sees it, however the codes were chosen."""
        try:
            return self.model.fingerprint() == with_loss(model, None).fingerprint()
        except InvalidModelError:
            return False

    @cached_property
    def damage(self) -> str | None:
        """The damage that keeps Lance from searching the segment, judged by all but its codes.

        A store that does not answer raises, and is not taken for damage.
        """
        if self._footers[INDEX_FILE] in _LEGACY_FOOTERS:
            return None
        for name, footer in self._footers.items():
            if footer is None:
                return f"{name} is missing"
            if not footer.endswith(b"LANC"):
                return f"{name} is cut short or overwritten"
        unparsed: str | None = "its files do not parse, or no longer match their checksums"
        faults = AttributeError, LookupError, TypeError
        return self._verdict(self._inconsistency, *faults, failed=unparsed)

    @property
    def checksums(self) -> list[Extent] | None:
        """The checksums of the codes' file. Lance writes none, and drops ours in a rewrite."""
        return self._extents.get(AUXILIARY_FILE)

    def matches(self, checksums: Sequence[Extent], turn: int | None = None) -> bool:
        with self._reading():
            return are_intact(self._folder, AUXILIARY_FILE, checksums[self._parts_of(turn)])

    def has_damaged_graphs(self, turn: int | None = None) -> bool:
        """Whether any graph is damaged: by its checksums, or else by zeros in its lists."""
        if (checksums := self._extents.get(INDEX_FILE)) is not None:
            with self._reading():
                return not are_intact(self._folder, INDEX_FILE, checksums[self._parts_of(turn)])
        if NEIGHBOURS not in self._index_schema.names:
            return False
        rows = self._open(INDEX_FILE).num_rows()

        def has_zeros(part: slice) -> bool:
            (lists,) = self._read(self._open(INDEX_FILE, NEIGHBOURS), *part.indices(rows)[:2])
            return _has_zeros(lists.flatten())

        def any_has_zeros() -> bool:
            with each_block(
                has_zeros, [*slices(rows, MOST_PAGE_ROWS)][self._parts_of(turn)]
            ) as found:
                return any(found)

        return self._verdict(any_has_zeros, failed=True)

    @cached_property
    def _extents(self) -> dict[str, list[Extent]]:
        with self._reading():
            found = layout.recorded_extents(self._index_schema, partial(self._buffer, INDEX_FILE))
        return {name: [Extent(*each) for each in rows] for name, rows in (found or {}).items()}

    def signs(self, turn: int | None = None) -> Signs:
        """Look for damage in the entries as Lance decodes them.

        A crash or a failing disk leaves blocks of zeros. A compaction carries them into a new
        file at any offset, and gives the entries whose id was zeroed another row's id.
        """
        ends = self.partition_sizes.cumsum()
        rows = int(ends[-1])
        parts = [*slices(rows, max(rows * _READ_BYTES // self._size, 1))]

        def signs_of(part: slice) -> Signs:
            stop = min(part.stop, rows)
            row_ids, *fields = self._read(self._auxiliary_file, part.start, stop)
            ids, has_zeros = np.sort(row_ids.to_numpy()), any(map(_has_zeros, fields))
            first, last = ends.searchsorted([part.start, stop - 1], "right")
            return Signs(
                repeats_an_id=bool((ids[_MOST_REPEATS:] == ids[:-_MOST_REPEATS]).any()),
                partitions_with_zeros=range(first, last + 1) if has_zeros else (),
            )

        def signs_of_all() -> Signs:
            with each_block(signs_of, parts[self._parts_of(turn)]) as done:
                found = list(done)
            return Signs(
                repeats_an_id=any(each.repeats_an_id for each in found),
                partitions_with_zeros=[at for each in found for at in each.partitions_with_zeros],
            )

        return self._verdict(signs_of_all, failed=Signs(is_undecodable=True))

    def _verdict(
        self, check: Callable[[], Verdict], *faults: type[Exception], failed: Verdict
    ) -> Verdict:
        """Return the result of `check`, or `failed` if it raises twice while the store answers."""
        for _ in range(2):
            with suppress(StorageError, *faults):
                return check()
            self._read_footers()  # raises if the store is at fault
        return failed

    def _parts_of(self, turn: int | None) -> slice:
        if turn is None:
            return slice(None)
        turns = -(-self._size // _TURN_BYTES)
        turns += turns % 7 == 0  # or a weekly job would see only some
        return slice(turn % turns, None, turns)

    def _inconsistency(self) -> str | None:
        if self.checksums and not self.matches(self.checksums[-1:]):  # the model's part
            return f"{AUXILIARY_FILE} no longer matches its checksums"
        if len(self.centroids) != len(self.partition_sizes):
            return "its two files differ in their partitions"
        if self.checksums is None and self._has_overwritten_model():
            return "its centroids or codebook were overwritten"
        return None

    def _has_overwritten_model(self) -> bool:
        """Whether the model has NaN, or several all-zero centroids or codewords in use."""
        sizes = self.partition_sizes
        filled = self.centroids[sizes > 0]
        if not np.isfinite(filled).all() or np.count_nonzero(~filled.any(axis=1)) > 1:
            return True
        try:
            model = self._parsed_model
        except InvalidModelError:
            return False
        if not (spaces := model.shape.sub_spaces).count:
            return False
        are_zero = ~model.codebook.any(axis=2)
        are_used = np.zeros_like(are_zero)
        if are_zero.any() and sizes.any():
            _, codes = self.rows(0, sizes[: sizes.cumsum().searchsorted(_ROWS_FOR_CODEWORDS) + 1])
            are_used[np.arange(spaces.count), unpacked(codes, spaces)] = True
        is_zeroed = (are_zero & are_used).sum(axis=1).max() > _MOST_ZERO_CODEWORDS
        return bool(is_zeroed or not np.isfinite(model.codebook).all())

    @cached_property
    def _size(self) -> int:
        with self._reading():
            return self._folder.size(AUXILIARY_FILE) or 0

    @cached_property
    def _footers(self) -> dict[str, bytes | None]:
        return self._read_footers()

    def _read_footers(self) -> dict[str, bytes | None]:
        """Read each file's last bytes: its version, and the format's mark."""

        def footer(name: str) -> bytes | None:
            size = self._folder.size(name)
            if size is None or size < 8:
                return None if size is None else b""
            return self._folder.read_range(name, size - 8, 8)

        with self._reading():
            return {name: footer(name) for name in (INDEX_FILE, AUXILIARY_FILE)}


def _has_zeros(column: pa.Array) -> bool:
    values = to_bytes(column).ravel()
    runs = values[: len(values) - len(values) % _RUN_BYTES].view(np.uint64)
    return not runs.reshape(-1, _RUN_BYTES // 8).any(axis=1).all()
