"""Looking at a table's committed indexes, and at the columns that could have one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lance_cuvs.index.health import IndexDescription, describe
from lance_cuvs.index.opened import OpenIndex, vector_indexes
from lance_cuvs.lance_io.source import Dataset, Snapshot, Source
from lance_cuvs.lance_io.source.column import likely_vectors
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.errors import InvalidColumnError
from lance_cuvs.training.choice import FEWEST_ROWS


@dataclass(frozen=True, kw_only=True)
class ColumnDescription:
    """A column of vectors, or of lists that may be meant as vectors."""

    column: str
    """The column's name, as the other calls take it."""
    indexes: list[str]
    """The names of its vector indexes."""
    rows: int
    """The table's rows, with or without a vector."""
    too_few_rows: bool = False
    """Whether the table is still too small for an index with the default arguments."""
    fault: str | None = None
    """Why the column cannot be indexed as it is, and what to do about that."""


def describe_columns(
    dataset: Dataset, *, storage_options: dict[str, str] | None = None
) -> list[ColumnDescription]:
    """List a table's vector columns, with their indexes.

    Args:
        dataset: A path or URI, an open dataset or a LanceDB table.
        storage_options: For an object store, as in Lance.
    """
    snapshot = Snapshot.open(dataset, storage_options)
    indexes = {each.path: list[str]() for each in likely_vectors(snapshot.dataset.lance_schema)}
    for index, path in vector_indexes(snapshot):
        indexes.setdefault(path, []).append(index.name)
    with snapshot.reading():
        rows = snapshot.dataset.count_rows()
    found = []
    for path, names in indexes.items():
        described = ColumnDescription(column=path, indexes=names, rows=rows)
        try:
            source = Source.open(snapshot, path)
        except InvalidColumnError as error:
            found.append(replace(described, fault=str(error)))
        else:
            fewest = 1 if source.column.is_binary else FEWEST_ROWS
            is_small = rows < fewest and source.num_vectors < fewest
            found.append(replace(described, too_few_rows=is_small))
    return found


def describe_index(
    dataset: Dataset,
    column: str | None = None,
    *,
    name: str | None = None,
    storage_options: dict[str, str] | None = None,
) -> IndexDescription:
    """Say whether the live index needs an update or a rebuild. Arguments are as for `read_model`.

    It reads the index's centroids, up to 128 MiB of each segment and about 2,000 rows. Where rows
    were updated it also reads 64 partitions. For IVF_PQ with the dot metric, it reads every segment
    that Lance wrote.
    """
    return describe(OpenIndex.open(dataset, column, name, storage_options))


def read_model(
    dataset: Dataset,
    column: str | None = None,
    *,
    name: str | None = None,
    storage_options: dict[str, str] | None = None,
) -> IvfTrainingOutput:
    """Read the live index's model from its files; where segments differ, from the largest.

    Args:
        dataset: A path or URI, an open dataset or a LanceDB table.
        column: The index's column, where the dataset has several vector indexes.
        name: The index's name, where its column has several.

    Raises:
        InvalidModelError: The index is not of a type that lance-cuvs builds.
    """
    return OpenIndex.open(dataset, column, name, storage_options).training
