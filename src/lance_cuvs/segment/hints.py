"""What we record of an index in the `runtime_hints` of its manifest entry.

Lance's own upkeep carries hints along, and drops them when it retrains.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.search_codes.loss import SearchLoss
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.runtime.threads import single_threaded_blas

_PREFIX = "lance_cuvs."
_CODES, _LOSS = f"{_PREFIX}codes", f"{_PREFIX}search_loss"
_SIZE_IS_CHOSEN = f"{_PREFIX}partition_size_is_chosen"
_DRIFT, _CLIPPED = f"{_PREFIX}past_drift", f"{_PREFIX}clipped_rows"


class Age(NamedTuple):
    """How far the table has turned over since the index's model was trained."""

    trained_rows: int
    """The table's live rows when the index was built."""
    trained_partitions: int
    """The number of partitions that were trained. Lance's upkeep may since have changed it."""
    added_rows: int = 0
    """The rows that updates have indexed since, whether or not they still live."""

    def as_hints(self) -> dict[str, str]:
        return {_PREFIX + name: str(count) for name, count in self._asdict().items()}

    @classmethod
    def from_hints(cls, hints: Mapping[str, str]) -> Age | None:
        counts = [hints.get(_PREFIX + name, "") for name in cls._fields]
        return cls(*map(int, counts)) if all(map(str.isdecimal, counts)) else None


def coding_hints(codes: str, model: Model) -> dict[str, str]:
    """Record which codes were asked for, and a summary of any search loss.

    The whole loss is in `index.idx`, but Lance drops that when it rewrites the files.
    """
    hints = {} if codes == "nearest" else {_CODES: codes}
    if model.loss is not None:
        with single_threaded_blas():  # waking and parking its threads takes longer than the work
            hints[_LOSS] = base64.b64encode(model.loss.summary()).decode()
    return hints


def codes_asked(hints: Mapping[str, str]) -> str:
    return hints.get(_CODES, "nearest")


def summarised_loss(hints: Mapping[str, str], dimension: int) -> SearchLoss | None:
    with suppress(KeyError, ValueError):
        return SearchLoss.from_summary(base64.b64decode(hints[_LOSS]), dimension)
    return None


def sizing_hints(*, is_chosen: bool) -> dict[str, str]:
    """Record whether the user chose `target_partition_size`, which every entry of ours has."""
    return {_SIZE_IS_CHOSEN: str(is_chosen).lower()}


def size_is_chosen(hints: Mapping[str, str]) -> bool | None:
    """Return whether the user chose `target_partition_size`, or None if no hint says."""
    return hints[_SIZE_IS_CHOSEN] == "true" if _SIZE_IS_CHOSEN in hints else None


class PastDrift(NamedTuple):
    """The drift that updates have measured so far.

    A compaction gives old rows new fragments, so within one segment the new rows cannot always be
    told from the old. Each update therefore records their drift while they still lie apart.
    """

    rows: int
    """How many of the rows that came after training were measured."""
    excess: Floats
    """The excess of those rows' log errors over the oldest rows', by each comparison."""
    clipped_rows: int = 0

    def with_rows(self, rows: int, excess: Floats, older_rows: int) -> PastDrift:
        """Add further rows' drift: their `excess` over all older rows, measured ones included."""
        over_the_oldest = excess + self.excess * min(self.rows / older_rows, 1)
        total = self.rows + rows
        mean = self.excess + (over_the_oldest - self.excess) * (rows / total)
        return self._replace(rows=total, excess=mean)

    def as_hints(self) -> dict[str, str]:
        hints = {_CLIPPED: str(self.clipped_rows)} if self.clipped_rows else {}
        if self.rows:
            hints[_DRIFT] = " ".join(map(str, [self.rows, *self.excess.tolist()]))
        return hints

    @classmethod
    def from_hints(cls, hints: Mapping[str, str]) -> PastDrift:
        try:
            rows, plain, relative = hints.get(_DRIFT, "").split()
            excess = np.array([float(plain), float(relative)])
            return cls(int(rows), excess, int(hints.get(_CLIPPED, 0)))
        except ValueError:
            return cls(0, np.zeros(2))
