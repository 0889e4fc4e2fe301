"""`build_segment`: from a dataset to index files that are ready to commit."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lance_cuvs.artifact import reuse
from lance_cuvs.artifact.root import Root
from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList
from lance_cuvs.build import planning as calls
from lance_cuvs.build import segments
from lance_cuvs.build.artifacts import ArtifactJob, build_artifact, worth_of
from lance_cuvs.build.encode.executor import Executor
from lance_cuvs.build.encode.local import LocalExecutor
from lance_cuvs.build.encode.shards import Resources
from lance_cuvs.build.train import available_rows
from lance_cuvs.index.inheritance import inheriting
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.index.segment import Segment
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Dataset, Source
from lance_cuvs.model.quantizers import DEFAULT_INDEX_TYPE, QUANTIZERS
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.arguments import MAX_PARTITIONS, boolean, one_of
from lance_cuvs.runtime.errors import (
    ExistingIndexWarning,
    InvalidArgumentError,
    LanceCuvsError,
    QualityWarning,
    StaleSourceWarning,
    warn,
)
from lance_cuvs.runtime.progress import Progress, reporting
from lance_cuvs.runtime.report import Report
from lance_cuvs.segment.coding_hints import codes_asked
from lance_cuvs.segment.files import require_room
from lance_cuvs.segment.live import ColumnIndexes
from lance_cuvs.segment.old_releases import Readers
from lance_cuvs.segment.written import WrittenSegment, parse_partition_size
from lance_cuvs.training.choice import CHOSEN, REASON

_OPTIONS_OF_PQ = {"num_sub_vectors", "num_bits", "codes", "queries"}


def build_segment(
    dataset: Dataset,
    column: str,
    *,
    index_type: str | None = None,
    name: str | None = None,
    training: IvfTrainingOutput | None = None,
    artifact_uri: str | os.PathLike[str] | None = None,
    fragment_ids: Iterable[int] | None = None,
    target_partition_size: int | None = None,
    metric_type: str | None = None,
    num_partitions: int | None = None,
    num_sub_vectors: int | None = None,
    num_bits: int | None = None,
    sample_rate: int | None = None,
    max_iters: int | None = None,
    seed: int | None = None,
    codes: str | None = None,
    queries: Any = None,
    batch_size: int | None = None,
    filter_nan: bool = True,
    storage_options: dict[str, str] | None = None,
    backend: str = "auto",
    overwrite: bool = False,
    progress: Progress | bool | None = None,
    devices: DeviceList = None,
    shard_strategy: str = "auto",
    executor: str = "local",
    memory_limit: Size = None,
    host_memory_limit: Size = None,
    artifact_storage_options: dict[str, str] | None = None,
) -> Segment:
    """Train, encode, and write an index segment into a new `_indices/<uuid>/` of the dataset.

    No version is made. To make the index live:

        dataset.commit_existing_index_segments(**segment.commit_options(dataset))

    Arguments not described here, and the defaults of those left as None, are as for
    `train_ivf` and `build_ivf_pq_artifact`.

    Args:
        dataset: A path or URI, an open dataset or a LanceDB table.
        index_type: `IVF_PQ`, `IVF_RQ`, `IVF_SQ` or `IVF_FLAT`. By default that of `training`, or
            else of the column's vector index, with its code size. Without either it is chosen
            from a sample, and `report.notes` says why: usually `IVF_RQ`. A call with
            `num_sub_vectors`, `num_bits`, `codes` or `queries` then means `IVF_PQ`.
        name: By default that of the column's vector index, which the commit then replaces, or
            else `<column>_idx`. Required where the column has several.
        training: A model to use instead of training one.
        artifact_uri: Where to keep the model and the codes, so that repeating an interrupted call
            resumes it. Required on Ray. Without it, codes that do not fit `host_memory_limit` go
            through a temporary folder.
        fragment_ids: Encode only these fragments. Training still samples the whole dataset.
        target_partition_size: The rows in a partition, which Lance's upkeep then maintains. It
            sets `num_partitions` unless that is given. By default one that was chosen for the
            column's vector index, or else the mean of this build.
        metric_type: By default that of the column's vector index. Without one, `L2`, or `cosine`
            for multivectors.
        codes: By default as was asked for the column's vector index. Without one, `nearest`.
    """
    started = time.perf_counter()
    options = calls.parse_training(
        **calls.given(
            index_type=index_type,
            metric_type=metric_type,
            num_partitions=num_partitions,
            num_sub_vectors=num_sub_vectors,
            num_bits=num_bits,
            sample_rate=sample_rate,
            max_iters=max_iters,
            seed=seed,
            codes=codes,
        )
    )
    if training is not None:
        calls.parse_model(training)
    resources = calls.parse_resources(backend, devices, memory_limit, host_memory_limit, batch_size)
    require_place_for_shards(executor, artifact_uri)
    arguments = _Arguments(
        training_options=options,
        training=training,
        queries=queries,
        target_partition_size=parse_partition_size(target_partition_size),
        filter_nan=boolean("filter_nan", filter_nan),
        overwrite=boolean("overwrite", overwrite),
        artifact_uri=artifact_uri,
        artifact_options=calls.artifact_options(storage_options, artifact_storage_options),
        resources=resources,
        executor=calls.parse_executor(executor, shard_strategy, resources),
    )
    with reporting(progress) as report_progress:
        source = Source.open(
            dataset, column, storage_options=storage_options, fragment_ids=fragment_ids
        )
        return _build(source, name, arguments, report_progress, started)


@dataclass(frozen=True, kw_only=True)
class _Arguments:
    """Those of `build_segment`, once checked."""

    training_options: dict[str, Any]
    """Only those that were given."""
    training: IvfTrainingOutput | None
    queries: Any
    target_partition_size: int | None
    filter_nan: bool
    overwrite: bool
    artifact_uri: storage.Uri | None
    artifact_options: storage.Options
    resources: Resources
    executor: Executor


def require_place_for_shards(executor: object, artifact_uri: object) -> None:
    if artifact_uri is None and one_of("executor", executor, ["local", "ray"]) == "ray":
        raise InvalidArgumentError(
            "Ray's workers need a place for their shards; pass artifact_uri, on storage that "
            "every node reaches."
        )


def _build(
    source: Source, name: str | None, given: _Arguments, progress: Progress, started: float
) -> Segment:
    require_room(source.snapshot)
    indexes = ColumnIndexes.of(source)
    name = indexes.name_for(name)
    warn(ExistingIndexWarning, *indexes.shadowing(name))
    if given.training is None:
        live = _live_index(source, indexes, name)
        target = _partition_size(live, given.training_options, given.target_partition_size)
        given = replace(given, target_partition_size=target)
    readers = Readers(source.snapshot)
    training, is_new = _model_for(source, indexes, name, given, readers, progress)
    if given.artifact_uri is not None and not given.overwrite:
        source = _version_to_finish(source, Root(given.artifact_uri, given.artifact_options))
    model = calls.for_column(training.to_model(), source)
    if "metric_type" not in given.training_options:
        warn(ExistingIndexWarning, *indexes.change_of_metric(name, model.metric))
    warn(QualityWarning, *readers.warnings(model))

    job = segments.SegmentJob(
        snapshot=source.snapshot,
        model=model,
        interleaved=source.fragment_ids is None,
        target_partition_size=given.target_partition_size,
        limits=given.resources.limits,
        codes=training.codes_asked,
    )
    if not is_new:
        job = inheriting(job, _live_index(source, indexes, name))
    written, report = _write(job, source, training, given, progress)
    seconds = {"train": training.report.seconds["total"]} if is_new else {}
    seconds["total"] = time.perf_counter() - started
    reasons = [note for note in training.report.notes if note.startswith(REASON)]
    report = replace(report, seconds=report.seconds | seconds, notes=[*reasons, *report.notes])
    return Segment(
        name, written, training.report, report, source.snapshot, given.resources,
        filter_nan=given.filter_nan,
    )  # fmt: skip


def _model_for(
    source: Source,
    indexes: ColumnIndexes,
    name: str,
    given: _Arguments,
    readers: Readers,
    progress: Progress,
) -> tuple[IvfTrainingOutput, bool]:
    """The caller's model, the artifact's or a new one; and whether it is new."""
    training, options, target = given.training, given.training_options, given.target_partition_size
    defaults = partial(_defaults, source, indexes, name, options, target)
    queries = None
    if given.queries is not None:
        known = {"metric_type": training.metric_type, "codes": "search"} if training else defaults()
        recorded, queries = calls.with_queries(known | options, given.queries, source)
        options = options | {"queries": recorded["queries"]}
    if training is not None:
        _require_agreement(training, options)
    if given.artifact_uri is not None:
        root = reuse.checked_root(given.artifact_uri, source, given.artifact_options)
        training = training or reuse.reusable_model(
            root, source, options, defaults, overwrite=given.overwrite
        )
    if training is not None:
        return training, False

    job, options = calls.training_job(
        source.whole(), defaults() | options, filter_nan=given.filter_nan
    )
    may_spread = given.executor.shard_strategy != "single"
    job = replace(job, queries=queries, may_spread=may_spread, misread=readers.fault)
    if target and "num_partitions" not in given.training_options:
        job = replace(job, partition_rows=target)
    return calls.run_training(job, options, given.resources, progress), True


def _write(
    job: segments.SegmentJob,
    source: Source,
    training: IvfTrainingOutput,
    given: _Arguments,
    progress: Progress,
) -> tuple[WrittenSegment, Report]:
    executor = given.executor
    if given.artifact_uri is None:
        assert isinstance(executor, LocalExecutor)
        return segments.from_source(job, source, executor, progress, filter_nan=given.filter_nan)
    encoding = ArtifactJob(
        source=source,
        model=job.model,
        training_report=training.report,
        artifact_uri=given.artifact_uri,
        storage_options=given.artifact_options,
        filter_nan=given.filter_nan,
        overwrite=given.overwrite,
        resumes_older=True,
    )
    stored = build_artifact(encoding, executor, progress)
    provenance = stored.inventory.provenance if stored.inventory else source.provenance
    return segments.from_artifact(job, stored, provenance, progress, executor.workers)


def _partition_size(
    index: OpenIndex | None, options: dict[str, Any], target: int | None
) -> int | None:
    """For a new model: the one given, or else one that the user chose for the live index."""
    if target or not index or "num_partitions" in options:
        return target
    return index.chosen_partition_size


def _live_index(source: Source, indexes: ColumnIndexes, name: str) -> OpenIndex | None:
    return OpenIndex(source.whole(), indexes.by_name[name]) if name in indexes.by_name else None


def check_build(
    source: Source,
    name: str,
    options: dict[str, Any],
    target: int | None,
    training: IvfTrainingOutput | None,
) -> None:
    """Raise what `build_segment` would before it reads a row. `options` are parsed."""
    require_room(source.snapshot)
    if training is not None:
        _require_agreement(training, options)
        calls.for_column(training.to_model(), source)
        return
    indexes = ColumnIndexes.of(source)
    target = _partition_size(_live_index(source, indexes, name), options, target)
    options = _defaults(source, indexes, name, options, target) | options
    available_rows(calls.training_job(source, options, filter_nan=True)[0])


def _require_agreement(training: IvfTrainingOutput, options: dict[str, Any]) -> None:
    if contradictions := reuse.differences(training, options):
        raise InvalidArgumentError(
            f"The given model was trained with {contradictions}; leave out either the model or "
            "the option that contradicts it."
        )


def _version_to_finish(source: Source, root: Root) -> Source:
    """That of an artifact which was finished but, as the column's indexes are older, not used."""
    encoded = reuse.finished_origin(root)
    if encoded is None or encoded.version >= source.version:
        return source
    indexes = ColumnIndexes.of(source).by_name.values()
    if any(index.newest_version >= encoded.version for index in indexes):
        return source
    try:
        older = source.at_version(encoded.version)
    except LanceCuvsError:
        return source
    is_of_use, staleness = worth_of(older, source)
    if not is_of_use:
        return source
    warn(StaleSourceWarning, staleness)
    return older


def _defaults(
    source: Source, indexes: ColumnIndexes, name: str, options: dict[str, Any], target: int | None
) -> dict[str, Any]:
    """For training. A rebuild is like the index that it replaces."""
    live = indexes.by_name.get(name)
    unnamed = DEFAULT_INDEX_TYPE if options.keys() & _OPTIONS_OF_PQ else CHOSEN
    index_type = options.get("index_type") or (live.index_type if live else unnamed)
    if index_type not in (*QUANTIZERS, CHOSEN):
        raise InvalidArgumentError(
            f"The index {name!r} is {index_type}, which lance-cuvs does not build; to replace it "
            f"with another type, pass index_type as one of {', '.join(QUANTIZERS)}."
        )
    defaults = calls.training_defaults(index_type)
    if live and live.index_type == index_type:
        defaults |= {size: value for size, value in live.code_size.items() if size in defaults}
        if (codes := codes_asked(live.hints)) != "nearest":
            defaults["codes"] = codes
    if metric := Metric.COSINE if source.column.multivector else indexes.metric_for(name):
        defaults["metric_type"] = metric.value
    if target is not None:
        count = source.whole().num_vectors // target
        defaults["num_partitions"] = min(max(count, 1), MAX_PARTITIONS)
    return defaults
