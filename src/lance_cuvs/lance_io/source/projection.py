"""Other columns of a table, fetched by row id."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.lance_io.internals import take_by_row_id
from lance_cuvs.lance_io.source.column import Field, any_field
from lance_cuvs.lance_io.source.snapshot import Snapshot
from lance_cuvs.runtime.errors import InvalidArgumentError, StorageError

Columns = str | Iterable[str] | Mapping[str, str] | None


class Projection:
    """The columns that a caller named. Each is a name, and never an expression."""

    def __init__(self, snapshot: Snapshot, columns: Columns, taken: Iterable[str]) -> None:
        """`taken` are the names that the result already has."""
        self._snapshot = snapshot
        self._fields = {
            name: any_field(snapshot.dataset.lance_schema, column)
            for name, column in _by_name(columns).items()
        }
        for name in self._fields.keys() & set(taken):
            raise InvalidArgumentError(
                f"The result has a column {name!r} of its own; give the table's another name, as "
                f"in columns={{'table_{name}': {name!r}}}."
            )

    def of(self, row_ids: NDArray[np.uint64]) -> dict[str, pa.ChunkedArray]:
        """Return each column's values for these rows, which may repeat."""
        if not self._fields:
            return {}
        distinct, places = np.unique(row_ids, return_inverse=True)
        return {
            name: self._read(each, distinct).take(places) for name, each in self._fields.items()
        }

    def _read(self, field: Field, row_ids: NDArray[np.uint64]) -> pa.ChunkedArray:
        with self._snapshot.reading():
            values = take_by_row_id(self._snapshot.dataset, row_ids, [field.quoted_path]).column(0)
        if len(values) != len(row_ids):
            raise StorageError(
                f"Lance returned {len(values):,} of {len(row_ids):,} rows from {self._snapshot}; "
                "check it with LanceDataset.validate()."
            )
        for _ in field.names[1:]:  # Lance keeps the enclosing structs
            (values,) = values.flatten()
        return values


def _by_name(columns: Columns) -> dict[str, str]:
    if isinstance(columns, Mapping):
        pairs = list(columns.items())
    elif isinstance(columns, Iterable) and not isinstance(columns, str):
        pairs = [(each, each) for each in columns]
    else:
        pairs = [] if columns is None else [(columns, columns)]
    if not all(isinstance(each, str) for pair in pairs for each in pair):
        raise InvalidArgumentError(f"columns={columns!r} must list the names of columns.")
    return dict(pairs)
