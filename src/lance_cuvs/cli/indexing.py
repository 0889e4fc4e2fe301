"""`index`: build, update or rebuild, whichever the table needs, and commit."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

import lance_cuvs
from lance_cuvs.cli.describing import index_lines, index_summary
from lance_cuvs.cli.measuring import QueryOptions, share
from lance_cuvs.cli.messages import option_name
from lance_cuvs.cli.options import (
    Column,
    Encoding,
    Group,
    Overwrite,
    Running,
    Stores,
    Training,
    given,
    option,
)
from lance_cuvs.cli.results import Outcome, Result
from lance_cuvs.cli.tables import All, Found, Named, Namespace, Sweep, Table, refuse_with_all
from lance_cuvs.runtime.errors import StorageError
from lance_cuvs.runtime.uris import canonical, joined
from lance_cuvs.runtime.wording import search_settings

_OF_ONE_TABLE = ("model", "ivf_centroids", "fragment_ids", "queries")


@dataclass
class RecallOptions(Group):
    min_recall: Annotated[
        float | None, option("SHARE", "Measure first, and commit nothing below it.", parser=share)
    ] = None
    nprobes: Annotated[int | None, option("N", "For --min-recall. [default: Lance's]", min=1)] = (
        None
    )
    refine_factor: Annotated[int | None, option("N", "For --min-recall.", min=1)] = None
    ef: Annotated[int | None, option("N", "For --min-recall, with graphs.", min=1)] = None
    search_effort: Annotated[float | None, option("0..1", "For --min-recall.")] = None
    quantized_refine_factor: Annotated[
        int | None, option("N", "For --min-recall, with IVF_RQ.", min=1)
    ] = None
    approx_mode: Annotated[
        str | None, option("MODE", "For --min-recall: fast, normal or accurate.")
    ] = None


def index(
    dataset: Named = None,
    *,
    every: All = False,
    column: Column = None,
    name: Annotated[
        str | None, option("NAME", "[default: that of the column's index, or COLUMN_idx]", "--name")
    ] = None,
    rebuild: Annotated[bool, Option("--rebuild", help="Replace the column's index.")] = False,
    rebuild_if_needed: Annotated[
        bool,
        Option("--rebuild-if-needed", help="Replace it when its model no longer fits the rows."),
    ] = False,
    as_defaults: Annotated[
        bool,
        Option("--as-defaults", help="Apply the metric, type and sizes only to a new index."),
    ] = False,
    max_segments: Annotated[
        int, option("N", "For updates; 1 is the quickest to search. [default: 3]", min=1, max=3)
    ] = 3,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would happen.")] = False,
    model: Annotated[
        str | None, option("FILE", "Use a model that `train` saved, or an artifact's.", "--model")
    ] = None,
    artifact_uri: Annotated[
        str | None,
        option(
            "DIR", "Keep a build's work there, to resume it or for Ray.", "--artifact-uri", "-o"
        ),
    ] = None,
    overwrite: Overwrite = False,
    target_partition_size: Annotated[
        int | None, option("N", "Rows in a partition; sets --num-partitions unless that is given.")
    ] = None,
    training: Training,
    recall: RecallOptions,
    query_options: QueryOptions,
    encoding: Encoding,
    running: Running,
    namespace: Namespace,
    store: Stores,
) -> Outcome:
    """Build an index, or bring it up to date, and commit it.

    The same command is right every night. Until the commit, searches see the dataset as it was.
    With --all, an existing index keeps its metric, and without --rebuild its type and sizes.
    """
    arguments = {
        "rebuild": rebuild,
        "rebuild_if_needed": rebuild_if_needed,
        "as_defaults": as_defaults or every,
        "max_segments": max_segments,
        "dry_run": dry_run,
        "model": model,
        "artifact_uri": artifact_uri,
        "overwrite": overwrite,
        "target_partition_size": target_partition_size,
        **given(training, recall, query_options, encoding, running, store),
    }

    def maintain(table: Table, **arguments: Any) -> Result:
        arguments["storage_options"] = table.storage_options
        result = lance_cuvs.maintain_index(table.dataset, commit=_commit, **arguments)
        setting = search_settings(vars(recall) | {"min_recall": None})
        return Result(result.to_dict(), index_lines(result, setting), index_summary(result))

    if not every:
        table = namespace.table(dataset, store.options)
        return maintain(table, column=column, name=name, **arguments)
    refuse_with_all(
        {"--name": name, **{option_name(each): arguments.get(each) for each in _OF_ONE_TABLE}}
    )

    def maintain_found(found: Found) -> Result:
        own = {"column": found.subject.column, "name": found.subject.name}
        if artifact_uri is not None:
            own["artifact_uri"] = joined(artifact_uri, _folder_name(found))
        return maintain(found.table, **arguments | own)

    return Sweep(maintain_found, "action", column).jobs(dataset, namespace, store.options)


def _folder_name(found: Found) -> str:
    """Name a column's artifact by a hash, as its table's name may have any character."""
    identity = canonical(found.table.uri), found.subject.column
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def _commit(dataset: Any, **options: Any) -> None:
    """Commit with Lance. A store may report an error for a commit that it has applied."""
    from lance.commit import CommitConflictError

    uuid = options["segments"][0].uuid
    try:
        dataset.commit_existing_index_segments(**options)
    except CommitConflictError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        with suppress(OSError):
            dataset.checkout_latest()
            live = {part.uuid for each in dataset.describe_indices() for part in each.segments}
            if uuid in live:
                return
        raise StorageError(f"Could not commit the index: {str(error).rstrip('.')}.") from None
