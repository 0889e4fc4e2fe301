"""Counting what was read and left out, and timing stages."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.lance_io.source import Batch
from lance_cuvs.numerics.screening import MAX_MAGNITUDE, RowStatus
from lance_cuvs.runtime.errors import InvalidDataError
from lance_cuvs.runtime.report import Report

_FAULTS = {
    "null": "is null",
    "non_finite": "holds NaN, infinity or a null component",
    "zero_norm": "is a zero vector, which has no cosine distance",
}


@dataclass
class Tally:
    left_out: Counter[str] = field(default_factory=Counter)
    rows_read: Counter[str] = field(default_factory=Counter)
    slow_paths: Counter[str] = field(default_factory=Counter)
    traffic: Counter[str] = field(default_factory=Counter)
    """The report's `bytes_read` and `requests`."""
    seconds: defaultdict[str, float] = field(default_factory=partial(defaultdict, float))
    rechecked: int = 0
    rows_compared: int = 0
    """In an exact search, the valid vectors that pass the filter."""
    bytes_uploaded: int = 0

    @property
    def unusable(self) -> int:
        """The number of rows left out that are not null. A null row may yet be given a vector."""
        return self.left_out.total() - self.left_out["null"]

    def valid_share(self, valid_rows: int) -> float:
        return valid_rows / (valid_rows + self.left_out.total())

    def add(self, other: Tally) -> None:
        self.left_out.update(other.left_out)
        self.rows_read.update(other.rows_read)
        self.slow_paths.update(other.slow_paths)
        self.traffic.update(other.traffic)
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds
        self.rechecked += other.rechecked
        self.rows_compared += other.rows_compared
        self.bytes_uploaded += other.bytes_uploaded

    def admit(
        self, batch: Batch, status: NDArray[np.uint8], filter_nan: bool
    ) -> slice | NDArray[np.bool_]:
        """Count a batch, and return an index of its valid vectors."""
        self.rows_read[batch.path] += batch.rows
        if batch.cause:
            self.slow_paths[batch.cause] += batch.rows
        if not len(batch.null_row_ids) and not status.any():
            return slice(None)
        refuse_too_large(status, batch.row_ids, "The row with _rowid")
        for reason, row_ids in {
            "null": batch.null_row_ids,
            "non_finite": batch.row_ids[status == RowStatus.NON_FINITE],
            "zero_norm": batch.row_ids[status == RowStatus.ZERO_NORM],
        }.items():
            if len(row_ids) and not filter_nan:
                raise InvalidDataError(
                    f"The row with _rowid {row_ids[0]} {_FAULTS[reason]}; repair or delete it, or "
                    "pass filter_nan=True to leave such rows out."
                )
            if len(row_ids):
                self.left_out[reason] += len(row_ids)
        return status == RowStatus.VALID if status.any() else slice(None)

    def added_to(self, report: Report, **counts: Any) -> Report:
        """Return `report` with this tally's counts. `counts` set further fields, or override."""
        own: dict[str, Any] = {
            "rows_left_out": self.left_out.total(),
            "left_out_reasons": dict(self.left_out),
            "rows_rechecked": self.rechecked,
            "rows_read": dict(self.rows_read),
            "slow_paths": dict(self.slow_paths),
            **self.traffic,
            "bytes_uploaded": self.bytes_uploaded,
            "seconds": dict(self.seconds),
        }
        return replace(report, **own | counts)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - started


def refuse_too_large(status: NDArray[np.uint8], names: NDArray[np.integer], what: str) -> None:
    if (too_large := status == RowStatus.TOO_LARGE).any():
        raise InvalidDataError(
            f"{what} {names[too_large][0]} is longer than {MAX_MAGNITUDE:g}, so its distances "
            "overflow float64; scale the vectors down, or delete it."
        )
