"""`maintain_index`: build, update or rebuild, whichever the table needs, and have it committed."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pyarrow.compute as pc

from lance_cuvs.artifact.root import Root
from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList
from lance_cuvs.build.planning import BuildRequest, artifact_options, require_model
from lance_cuvs.build.resources import Resources
from lance_cuvs.evaluation.recall import QueryRequest
from lance_cuvs.evaluation.settings import Setting, parse_setting_value
from lance_cuvs.index.committing import Commit, CommitFailed, Committer
from lance_cuvs.index.deciding import MaintenanceRequest
from lance_cuvs.index.gate import RecallGate
from lance_cuvs.index.maintaining import Maintenance, MaintenanceResult
from lance_cuvs.index.making import IndexTarget
from lance_cuvs.index.opened import MAX_SEGMENTS, vector_indexes
from lance_cuvs.lance_io.source import Dataset, Snapshot, Source
from lance_cuvs.lance_io.source.queries import parse_queries
from lance_cuvs.lance_io.source.snapshot import latest_copy, move_to_latest
from lance_cuvs.model.spec import IndexSpec
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.arguments import boolean, share, whole_number
from lance_cuvs.runtime.errors import ExistingIndexWarning, InvalidArgumentError, UsageError, warn
from lance_cuvs.runtime.progress import Progress, reporting
from lance_cuvs.training.search_codes.training import FEWEST_QUERIES


def maintain_index(
    dataset: Dataset,
    column: str | None = None,
    *,
    commit: Commit,
    name: str | None = None,
    rebuild: bool = False,
    rebuild_if_needed: bool = False,
    as_defaults: bool = False,
    max_segments: int = MAX_SEGMENTS,
    dry_run: bool = False,
    model: IvfTrainingOutput | str | os.PathLike[str] | None = None,
    artifact_uri: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    index_type: str | None = None,
    metric_type: str | None = None,
    num_partitions: int | None = None,
    ivf_centroids: Any = None,
    target_partition_size: int | None = None,
    num_sub_vectors: int | None = None,
    num_bits: int | None = None,
    m: int | None = None,
    ef_construction: int | None = None,
    codes: str | None = None,
    sample_rate: int | None = None,
    max_iters: int | None = None,
    seed: int | None = None,
    min_recall: float | None = None,
    nprobes: int | None = None,
    refine_factor: int | None = None,
    ef: int | None = None,
    search_effort: float | None = None,
    quantized_refine_factor: int | None = None,
    approx_mode: str | None = None,
    queries: Any = None,
    k: int | None = None,
    num_queries: int | None = None,
    filter: str | pc.Expression | None = None,
    fragment_ids: Iterable[int] | None = None,
    batch_size: int | None = None,
    filter_nan: bool = True,
    backend: str = "auto",
    devices: DeviceList = None,
    shard_strategy: str = "auto",
    executor: str = "local",
    ray_address: str | None = None,
    memory_limit: Size = None,
    host_memory_limit: Size = None,
    progress: Progress | bool | None = None,
    storage_options: dict[str, str] | None = None,
    artifact_storage_options: dict[str, str] | None = None,
) -> MaintenanceResult:
    """Build an index or bring it up to date, and have `commit` commit it.

    The same call is right after every load. It looks at the latest version, and builds, updates,
    rebuilds or does nothing. If another writer gets in between, it catches up and tries again.

        maintain_index(table, commit=lance.LanceDataset.commit_existing_index_segments)

    Arguments not described here are as for `build_segment` and `evaluate_index`. One that
    contradicts the live index needs `rebuild=True`.

    Args:
        dataset: A path or URI, an open dataset or a LanceDB table. Except in a dry run, an open
            one is moved to the latest version at the end, and so sees the new index.
        column: Needed only if several vector columns have an index, or none of several has.
        commit: Called as `commit(dataset, **options)`, to call
            `dataset.commit_existing_index_segments(**options)` on the handle that it is given.
            It may lock, ask for approval, or raise to refuse. After Lance's `CommitConflictError`
            it is called again. Any other exception reaches you, with a note on the outcome.
        rebuild: Train a new model, and replace the column's index.
        rebuild_if_needed: Do so when `describe_index` advises it, or when an update is below
            `min_recall`.
        as_defaults: For a call that serves many tables. An existing index keeps its metric, and
            without `rebuild` its type and sizes, whatever the arguments say. Multivectors and bits
            get the metric and the codes that they can have.
        max_segments: As for `update_segment`.
        dry_run: Decide and check, but write nothing.
        model: A model to use instead of training one, or the place of a saved one.
        min_recall: Have Lance search the new index on a clone first, with `nprobes`,
            `refine_factor` and Lance's other settings, and commit nothing if its recall is lower.
        queries: For `min_recall` to measure with. Search codes also learn from 200 or more.

    Raises:
        RecallError: The new index is below `min_recall`.
        StaleDatasetError: Other writers got in the way of the commit eight times.
    """
    if not callable(commit) or inspect.iscoroutinefunction(commit):
        raise InvalidArgumentError(
            "commit must be a function that is not asynchronous, such as "
            "lance.LanceDataset.commit_existing_index_segments."
        )
    rebuild, dry_run = boolean("rebuild", rebuild), boolean("dry_run", dry_run)
    rebuild_if_needed = boolean("rebuild_if_needed", rebuild_if_needed)
    if rebuild_if_needed and not (model is None and fragment_ids is None and ivf_centroids is None):
        raise UsageError(
            "rebuild_if_needed trains on the whole table, so pass no model, ivf_centroids or "
            "fragment_ids."
        )
    max_segments = whole_number("max_segments", max_segments, most=MAX_SEGMENTS)
    spec = IndexSpec.parse(
        index_type=index_type, metric_type=metric_type, num_partitions=num_partitions,
        num_sub_vectors=num_sub_vectors, num_bits=num_bits, codes=codes, sample_rate=sample_rate,
        max_iters=max_iters, seed=seed, target_partition_size=target_partition_size, m=m,
        ef_construction=ef_construction,
    )  # fmt: skip
    resources = Resources.parse(
        backend, devices, memory_limit, host_memory_limit, batch_size, shard_strategy, executor,
        ray_address,
    )  # fmt: skip
    gate = _parse_gate(
        min_recall, queries, nprobes=nprobes, refine_factor=refine_factor, ef=ef, k=k,
        search_effort=search_effort, quantized_refine_factor=quantized_refine_factor,
        approx_mode=approx_mode, num_queries=num_queries, filter=filter,
    )  # fmt: skip
    own_options = artifact_options(storage_options, artifact_storage_options)
    root = None if artifact_uri is None else Root(artifact_uri, own_options)
    if isinstance(model, str | os.PathLike):
        model = IvfTrainingOutput.load(model, storage_options=own_options)
    elif model is not None:
        require_model(model, "model")
    build = BuildRequest(spec, resources, filter_nan, model, None, root, overwrite, ivf_centroids)

    handle = latest_copy(dataset)
    snapshot = Snapshot.open(dataset if handle is None else handle, storage_options)
    indexed = _indexed_column(snapshot, name)
    part = Source.open(snapshot, indexed if column is None else column, fragment_ids=fragment_ids)
    source = part.whole()
    if boolean("as_defaults", as_defaults):
        spec = _taken_as_defaults(spec, IndexTarget.find(source, name), rebuild=rebuild)
        build = replace(build, spec=spec)
    if gate:  # whatever would stop the measuring is refused now, and not after a build
        gate.asked.check(source)
        built = model or spec.resolve(IndexTarget.find(source, name).defaults, source.column)
        gate.setting.check(built.index_type, gate.asked.k, is_multivector=source.column.multivector)
    if queries is not None:
        build = _with_training_queries(build, queries, IndexTarget.find(source, name), gate)
    request = MaintenanceRequest(
        build, name, part.fragment_ids, rebuild, rebuild_if_needed, max_segments, dry_run, gate
    )

    committer = Committer(commit, handle)
    try:
        with reporting(progress) as report_progress:
            result = Maintenance(request, committer, report_progress).run(source)
        if not dry_run:
            move_to_latest(dataset)
        return result
    except CommitFailed as failure:
        error: BaseException = failure.error
    except BaseException as raised:
        if not (committer.needed or isinstance(raised, KeyboardInterrupt)):
            raise
        error = raised
    error.add_note(committer.outcome)
    raise error


def _parse_gate(min_recall: object, queries: Any, **arguments: Any) -> RecallGate | None:
    given = {name: value for name, value in arguments.items() if value is not None}
    if min_recall is None:
        if given:
            name, value = next(iter(given.items()))
            raise UsageError(f"{name}={value!r} has no effect without min_recall.")
        return None
    setting = Setting(
        *(parse_setting_value(name, given.pop(name, None)) for name in Setting._fields)
    )
    asked = QueryRequest(queries, **given)
    return RecallGate(share("min_recall", min_recall), setting, asked)


def _indexed_column(snapshot: Snapshot, name: str | None) -> str | None:
    """Return the column that has the index, if only one does."""
    columns = {
        path for each, path in vector_indexes(snapshot) if name is None or each.name == str(name)
    }
    return columns.pop() if len(columns) == 1 else None


def _taken_as_defaults(asked: IndexSpec, target: IndexTarget, *, rebuild: bool) -> IndexSpec:
    spec = asked.for_column(target.source.column)
    if target.live is None:
        return spec
    kept = target.live.entry.metric
    if rebuild and kept and spec.metric_type not in (None, kept):
        warn(
            ExistingIndexWarning,
            f"The index {target.name!r} keeps the metric {kept}, which its searches use. To change "
            f"that to {spec.metric_type}, rebuild it by itself.",
        )
    return replace(spec if rebuild else spec.only_training(), metric_type=kept)


def _with_training_queries(
    build: BuildRequest, queries: Any, target: IndexTarget, gate: RecallGate | None
) -> BuildRequest:
    """Give the queries to search codes' training, unless they are too few and serve the gate."""
    column = target.source.column
    spec = build.spec.resolve(build.model_defaults or target.defaults, column)
    learns = not build.model and spec.codes == "search"
    if gate and column.multivector:  # its queries have several vectors, and training's have one
        return build
    count = len(parse_queries(queries, column, spec.metric_type))
    if not (learns or gate):
        raise UsageError('queries have no effect without min_recall, or codes="search" to train.')
    if not learns or (gate and count < FEWEST_QUERIES):
        return build
    return replace(build, queries=queries)
