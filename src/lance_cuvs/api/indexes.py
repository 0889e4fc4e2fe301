"""Looking at a committed index: `describe_index` and `read_model`."""

from __future__ import annotations

from lance_cuvs.index.health import IndexDescription, describe
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.lance_io.source import Dataset
from lance_cuvs.model.trained import IvfTrainingOutput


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
        column, name: Which index, where the dataset has several vector indexes.

    Raises:
        InvalidModelError: The index is not of a type that lance-cuvs builds.
    """
    return OpenIndex.open(dataset, column, name, storage_options).training
