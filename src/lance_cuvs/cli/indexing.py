"""`index`: build, update or rebuild, whichever the table needs, and commit."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import lance_cuvs
from lance_cuvs.cli.measuring import QueryOptions, share
from lance_cuvs.cli.options import (
    Column,
    Dataset,
    Encoding,
    Executor,
    Group,
    Overwrite,
    RayAddress,
    Running,
    Stores,
    Training,
    option,
)
from lance_cuvs.cli.ray_connection import connected
from lance_cuvs.cli.terminal import Interrupted, Result, notice, option_name
from lance_cuvs.runtime.errors import LanceCuvsWarning, warn

if TYPE_CHECKING:
    from lance_cuvs import Segment
    from lance_cuvs.build.encode.shards import Resources
    from lance_cuvs.index.deciding import IndexRequest, Step
    from lance_cuvs.index.maintaining import RecallCheck
    from lance_cuvs.lance_io.source import Source


@dataclass
class RecallOptions(Group):
    min_recall: Annotated[
        float | None, option("SHARE", "Measure first, and commit nothing below it.", parser=share)
    ] = None
    nprobes: Annotated[int | None, option("N", "For --min-recall. [default: Lance's]", min=1)] = (
        None
    )
    refine_factor: Annotated[int | None, option("N", "For --min-recall.", min=1)] = None


def index(
    dataset: Dataset,
    *,
    column: Column = None,
    name: Annotated[
        str | None, option("NAME", "[default: that of the column's index, or COLUMN_idx]", "--name")
    ] = None,
    rebuild: Annotated[bool, Option("--rebuild", help="Replace the column's index.")] = False,
    rebuild_if_needed: Annotated[
        bool, Option("--rebuild-if-needed", help="Replace it when the table has left it behind.")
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
    ray_address: RayAddress = None,
    running: Running,
    store: Stores,
) -> Result:
    """Build an index, or bring it up to date, and commit it.

    The same command is right every night. Until the commit, searches see the dataset as it was.
    """
    from lance_cuvs.api.segments import check_build, require_place_for_shards
    from lance_cuvs.artifact.root import Root
    from lance_cuvs.build import planning as calls
    from lance_cuvs.cli import describing
    from lance_cuvs.index.deciding import IndexRequest, has_spent_artifact, training_options
    from lance_cuvs.index.maintaining import IndexRun
    from lance_cuvs.lance_io.source import Source
    from lance_cuvs.segment.written import parse_partition_size

    if rebuild_if_needed and (model or encoding.fragment_ids):
        message = "a rebuild trains on the whole table, so leave out --model and --fragment-ids"
        raise typer.BadParameter(message, param_hint="--rebuild-if-needed")
    limits = running.memory_limit, running.host_memory_limit
    resources = calls.parse_resources(running.backend or "auto", running.devices, *limits)
    saved = None
    if model is not None:
        saved = lance_cuvs.IvfTrainingOutput.load(model, storage_options=store.artifact_options)
    target = parse_partition_size(target_partition_size)
    request = IndexRequest(
        name=name,
        rebuild=rebuild,
        rebuild_if_needed=rebuild_if_needed,
        training=calls.parse_training(**training.given()),
        target_partition_size=target,
        model=saved,
        in_parts=bool(encoding.fragment_ids),
        max_segments=max_segments,
    )
    source = _source(dataset, column, name, store)
    asked = query_options.given()
    queries = _training_queries(request, source, asked.get("queries"), recall)
    if queries is not None and recall.min_recall is None:
        del asked["queries"]

    def make(step: "Step", earlier: "Segment | None") -> "Segment | None":
        snapshot, options = step.source.snapshot, training_options(request, step)
        if dry_run:
            if step.action != "update":
                require_place_for_shards(encoding.executor or "local", artifact_uri)
                part = encoding.given().get("fragment_ids")
                Source.open(snapshot, step.source.column.path, fragment_ids=part)
                check_build(step.source, step.name, options, target, saved)
            elif step.index:
                _ = step.index.model  # raises if it is of no use
            return None
        if step.action == "update":
            if encoding.executor is Executor.RAY:
                warn(LanceCuvsWarning, "An update runs on this host; only builds run on Ray.")
            local = {key: value for key, value in encoding.given().items() if key != "executor"}
            return lance_cuvs.update_segment(
                snapshot,
                name=step.name,
                max_segments=max_segments,
                earlier=earlier,
                **local,
                **running.given(),
            )
        replaces = overwrite
        if is_unasked := step.action == "rebuild" and not rebuild:
            notice(f"Rebuilding, as {step.reason}.")
        may_replace = is_unasked or (rebuild_if_needed and not rebuild)
        if may_replace and not overwrite and artifact_uri is not None:
            replaces = has_spent_artifact(step, Root(artifact_uri, store.artifact_options))
        with connected(encoding.executor, ray_address, running):
            return lance_cuvs.build_segment(
                snapshot,
                step.source.column.path,
                name=step.name,
                training=saved,
                artifact_uri=artifact_uri,
                overwrite=replaces,
                target_partition_size=target,
                queries=queries,
                **store.given(),
                **options,
                **encoding.given(),
                **running.given(),
            )

    run = IndexRun(request, make, _recall_check(source, recall, asked, resources, running))
    next_step = "Repeat the command to resume." if artifact_uri else "Repeat the command."
    try:
        return describing.index_result(run.run(source), dry_run)
    except KeyboardInterrupt:
        if run.needed:
            raise Interrupted("Interrupted. The index was already committed.") from None
        raise Interrupted(f"Interrupted; the dataset is as it was. {next_step}") from None


def _source(dataset: str, column: str | None, name: str | None, store: Stores) -> "Source":
    """Among several vector columns, one that has the index needs no naming."""
    from lance_cuvs.index.opened import vector_indexes
    from lance_cuvs.lance_io.source import Snapshot, Source

    snapshot = Snapshot.open(dataset, store.options)
    indexed = {path for each, path in vector_indexes(snapshot) if name in (None, each.name)}
    if column is None and len(indexed) == 1:
        (column,) = indexed
    return Source(snapshot, column, None)


def _training_queries(
    request: "IndexRequest", source: "Source", queries: Any, recall: RecallOptions
) -> Any:
    """Those that search codes are to learn from. A few are only for `--min-recall`."""
    from lance_cuvs.segment.coding_hints import codes_asked
    from lance_cuvs.segment.live import ColumnIndexes
    from lance_cuvs.training.search_codes.training import FEWEST_QUERIES

    if queries is None or request.model:
        return None
    if recall.min_recall is not None and queries.size < FEWEST_QUERIES * source.column.dimension:
        return None
    indexes = ColumnIndexes.of(source)
    live = indexes.by_name.get(indexes.name_for(request.name))
    keeps_type = live and request.training.get("index_type") in (None, live.index_type)
    codes = request.training.get("codes", codes_asked(live.hints if live and keeps_type else {}))
    return queries if codes == "search" else None


def _recall_check(
    source: "Source",
    recall: RecallOptions,
    asked: dict[str, Any],
    resources: "Resources",
    running: Running,
) -> "RecallCheck | None":
    """Whatever would stop the measuring is refused now, and not after a build."""
    from lance_cuvs.api.evaluation import (
        MAX_NPROBES,
        MAX_REFINE_FACTOR,
        check_trial,
        parse_settings,
    )
    from lance_cuvs.evaluation.measured import Setting
    from lance_cuvs.index.maintaining import RecallCheck

    if recall.min_recall is None:
        if idle := {**recall.given(), **asked}:
            raise typer.BadParameter("it needs --min-recall", param_hint=option_name(min(idle)))
        return None
    check_trial(source, **asked)
    parse_settings("nprobes", recall.nprobes, MAX_NPROBES)
    parse_settings("refine_factor", recall.refine_factor, MAX_REFINE_FACTOR)
    setting = Setting(recall.nprobes, recall.refine_factor)
    return RecallCheck(recall.min_recall, setting, asked, resources, running.progress)
