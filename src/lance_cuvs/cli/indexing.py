"""`index`: build a segment, and commit it."""

from typing import Annotated

from typer import Option

import lance_cuvs
from lance_cuvs.cli.options import (
    Column,
    Dataset,
    Encoding,
    Overwrite,
    RayAddress,
    Running,
    Store,
    Training,
    option,
)
from lance_cuvs.cli.ray_connection import connected
from lance_cuvs.cli.terminal import Result, interruption


def index(
    dataset: Dataset,
    *,
    column: Column = None,
    name: Annotated[
        str | None, option("NAME", "[default: that of the column's index, or COLUMN_idx]", "--name")
    ] = None,
    rebuild: Annotated[bool, Option("--rebuild", help="Replace the column's index.")] = False,
    model: Annotated[
        str | None, option("FILE", "Use a model that `train` saved.", "--model")
    ] = None,
    artifact_uri: Annotated[
        str | None,
        option("DIR", "Keep the work there, to resume it or for Ray.", "--artifact-uri", "-o"),
    ] = None,
    overwrite: Overwrite = False,
    target_partition_size: Annotated[
        int | None, option("N", "Rows in a partition; sets --num-partitions unless that is given.")
    ] = None,
    training: Training,
    encoding: Encoding,
    ray_address: RayAddress = None,
    running: Running,
    store: Store,
) -> Result:
    """Build an index, commit it, and check what it covers.

    Until the commit, searches see the dataset as it was.
    """
    from lance_cuvs.cli import committing, describing
    from lance_cuvs.source import Source

    source = Source.open(dataset, column, storage_options=store.options)
    if not rebuild:
        committing.require_no_index(source)
    saved = None
    if model is not None:
        saved = lance_cuvs.IvfTrainingOutput.load(model, storage_options=store.options)
    next_step = "Repeat the command to resume." if artifact_uri else "Repeat the command."
    with (
        connected(encoding.executor, ray_address, running),
        interruption(f"Interrupted; the dataset is as it was. {next_step}"),
    ):
        segment = lance_cuvs.build_segment(
            dataset,
            source.column.path,
            name=name,
            training=saved,
            artifact_uri=artifact_uri,
            overwrite=overwrite,
            target_partition_size=target_partition_size,
            storage_options=store.options,
            **training.given(),
            **encoding.given(),
            **running.given(),
        )
        with committing.discarding_on_failure(segment):
            committed = committing.commit(segment, source, may_replace=rebuild)
    return describing.index_result(segment, committed)
