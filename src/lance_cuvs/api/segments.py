"""`build_segment` and `update_segment`: index files that are ready for the caller to commit."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from typing import Any

from lance_cuvs.artifact.root import Root
from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList
from lance_cuvs.build.planning import BuildRequest, artifact_options
from lance_cuvs.build.resources import Resources
from lance_cuvs.index.building import plan_build, run_build
from lance_cuvs.index.making import IndexTarget
from lance_cuvs.index.opened import MAX_SEGMENTS, OpenIndex
from lance_cuvs.index.segment import Segment
from lance_cuvs.index.update import plan_update, run_update
from lance_cuvs.lance_io.source import Dataset, Source
from lance_cuvs.model.spec import IndexSpec
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.arguments import whole_number
from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.progress import Progress, reporting
from lance_cuvs.segment.live import ColumnIndexes


def build_segment(
    dataset: Dataset,
    column: str | None = None,
    *,
    index_type: str | None = None,
    name: str | None = None,
    training: IvfTrainingOutput | None = None,
    artifact_uri: str | os.PathLike[str] | None = None,
    fragment_ids: Iterable[int] | None = None,
    target_partition_size: int | None = None,
    metric_type: str | None = None,
    num_partitions: int | None = None,
    ivf_centroids: Any = None,
    num_sub_vectors: int | None = None,
    num_bits: int | None = None,
    m: int | None = None,
    ef_construction: int | None = None,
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
    ray_address: str | None = None,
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
        index_type: By default that of `training`, or else of the column's vector index, with its
            sizes. Without either it is chosen from a sample, and `report.notes` says why: usually
            `IVF_RQ`. A call with `num_sub_vectors`, `num_bits`, `codes` or `queries` then means
            `IVF_PQ`, and one with `m` or `ef_construction` means `IVF_HNSW_SQ`, or with both
            `IVF_HNSW_PQ`. Binary vectors get `IVF_FLAT`, or with `m` `IVF_HNSW_FLAT`.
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
        metric_type: By default that of the column's vector index. Without one, as for
            `train_ivf`.
        codes: By default as was asked for the column's vector index. Without one, `nearest`.
    """
    started = time.perf_counter()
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
    own_options = artifact_options(storage_options, artifact_storage_options)
    root = None if artifact_uri is None else Root(artifact_uri, own_options)
    request = BuildRequest(
        spec, resources, filter_nan, training, queries, root, overwrite, ivf_centroids
    )
    with reporting(progress) as report_progress:
        source = Source.open(
            dataset, column, storage_options=storage_options, fragment_ids=fragment_ids
        )
        plan = plan_build(IndexTarget.find(source, name), source, request)
        return run_build(plan, report_progress, started)


def update_segment(
    dataset: Dataset,
    column: str | None = None,
    *,
    name: str | None = None,
    max_segments: int = MAX_SEGMENTS,
    earlier: Segment | None = None,
    batch_size: int | None = None,
    filter_nan: bool = True,
    storage_options: dict[str, str] | None = None,
    backend: str = "auto",
    progress: Progress | bool | None = None,
    devices: DeviceList = None,
    shard_strategy: str = "auto",
    memory_limit: Size = None,
    host_memory_limit: Size = None,
) -> Segment | None:
    """Encode what the live index does not cover, with its own model.

    Returns None if the index needs nothing. No version is made; to make the update live:

        if segment := lance_cuvs.update_segment(dataset):
            dataset.commit_existing_index_segments(**segment.commit_options(dataset))

    The segment also takes the place of small ones, without their dead entries. A `QualityWarning`
    says when a rebuild would serve better. Arguments not described here are as for `build_segment`.

    Args:
        column: The index's column, where the dataset has several vector indexes.
        name: The index's name, where its column has several.
        max_segments: From 1 to 3, the default; graphs keep to 2. With 1 searches are quickest, but
            each update rewrites every code.
        earlier: An update that could not be committed. Its rows are not encoded again where they
            are unchanged. Discard it afterwards.
    """
    started = time.perf_counter()
    max_segments = whole_number("max_segments", max_segments, most=MAX_SEGMENTS)
    resources = Resources.parse(
        backend, devices, memory_limit, host_memory_limit, batch_size, shard_strategy
    )
    request = BuildRequest(IndexSpec(), resources, filter_nan)
    if not isinstance(earlier, Segment | None):
        raise InvalidArgumentError(
            f"earlier is a {type(earlier).__name__}; pass what update_segment returned."
        )
    with reporting(progress) as report_progress:
        index = OpenIndex.open(dataset, column, name, storage_options, max_segments)
        if not index.reason_to_update:
            return None
        target = IndexTarget(index.source, index.name, ColumnIndexes.of(index.source), index)
        return run_update(target, plan_update(target), request, earlier, report_progress, started)
