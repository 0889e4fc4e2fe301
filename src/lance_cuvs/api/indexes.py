"""Looking at a table's committed indexes, and at the columns that could have one."""

from __future__ import annotations

from dataclasses import dataclass, field

from lance_cuvs.index.health import IndexDescription, describe
from lance_cuvs.index.opened import OpenIndex, vector_indexes
from lance_cuvs.lance_io.source import Dataset, Snapshot
from lance_cuvs.lance_io.source.column import vector_columns
from lance_cuvs.model.trained import IvfTrainingOutput


@dataclass(frozen=True)
class ColumnDescription:
    """A vector column of a table."""

    column: str
    """The column's name, as the other calls take it."""
    only_metric: str | None = None
    """`Cosine` for multivectors, and `Hamming` for bits. None where there is a choice."""
    indexes: dict[str, str | None] = field(default_factory=dict)
    """The metric of each of the column's vector indexes, by name. An old one may not say."""


def describe_columns(
    dataset: Dataset, *, storage_options: dict[str, str] | None = None
) -> list[ColumnDescription]:
    """List the columns that can have a vector index, or that have one. It reads only the manifest.

    Args:
        dataset: A path or URI, an open dataset or a LanceDB table.
        storage_options: For an object store, as in Lance.
    """
    snapshot = Snapshot.open(dataset, storage_options)
    found = {
        each.path: ColumnDescription(each.path, each.only_metric and each.only_metric.value)
        for each in vector_columns(snapshot.dataset.lance_schema)
    }
    for index, path in vector_indexes(snapshot):
        described = found.setdefault(path, ColumnDescription(path))
        described.indexes[index.name] = index.metric and index.metric.value
    return list(found.values())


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
