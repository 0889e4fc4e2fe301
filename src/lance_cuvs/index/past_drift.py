"""The drift that updates have measured so far. Kept in the manifest entry.

A compaction gives old rows new fragments, so within one segment the new rows cannot always be told
from the old. Each update therefore records their drift while they still lie apart.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lance_cuvs.numerics.arrays import Floats

_HINT, _CLIPPED = "lance_cuvs.past_drift", "lance_cuvs.clipped_rows"


class PastDrift(NamedTuple):
    rows: int
    """How many of the rows that came after training were measured."""
    excess: Floats
    """Of the logarithms of their errors over those of the oldest rows, by each comparison."""
    clipped_rows: int = 0

    def with_rows(self, rows: int, excess: Floats, older_rows: int) -> PastDrift:
        """`excess` is that of the further rows over all older ones, which include these."""
        over_the_oldest = excess + self.excess * min(self.rows / older_rows, 1)
        total = self.rows + rows
        mean = self.excess + (over_the_oldest - self.excess) * (rows / total)
        return self._replace(rows=total, excess=mean)

    def as_hints(self) -> dict[str, str]:
        hints = {_CLIPPED: str(self.clipped_rows)} if self.clipped_rows else {}
        if self.rows:
            hints[_HINT] = " ".join(map(str, [self.rows, *self.excess.tolist()]))
        return hints

    @classmethod
    def from_hints(cls, hints: Mapping[str, str]) -> PastDrift:
        try:
            rows, plain, relative = hints.get(_HINT, "").split()
            excess = np.array([float(plain), float(relative)])
            return cls(int(rows), excess, int(hints.get(_CLIPPED, 0)))
        except ValueError:
            return cls(0, np.zeros(2))
