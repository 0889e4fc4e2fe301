"""`build_ivf_pq_artifact` and `encode_vectors`: encoding a column, or vectors in memory."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from lance_cuvs.api.artifact_output import IvfPqArtifactOutput
from lance_cuvs.artifact import finalizing
from lance_cuvs.artifact.root import Root
from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList, Request
from lance_cuvs.build.artifacts import ArtifactJob, build_artifact, open_executor
from lance_cuvs.build.encode.vectors import encode_in_memory
from lance_cuvs.build.planning import BuildRequest, artifact_options, plan_model, require_model
from lance_cuvs.build.resources import Resources
from lance_cuvs.lance_io.source import Dataset, Source
from lance_cuvs.model.spec import IndexSpec
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.errors import ExistingIndexWarning, warn
from lance_cuvs.runtime.progress import Progress, reporting
from lance_cuvs.segment.live import ColumnIndexes


def build_ivf_pq_artifact(
    dataset_uri: Dataset,
    column: str | None = None,
    *,
    artifact_uri: str | os.PathLike[str],
    training: IvfTrainingOutput | None = None,
    index_type: str | None = None,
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
    fragment_ids: Iterable[int] | None = None,
    memory_limit: Size = None,
    host_memory_limit: Size = None,
    artifact_storage_options: dict[str, str] | None = None,
) -> IvfPqArtifactOutput:
    """Encode a vector column into an artifact, from which an index can be made.

    The dataset is only read. Repeating an interrupted call resumes it, and repeating a finished
    one returns its artifact. Arguments not described here are as for `train_ivf`.

    Args:
        artifact_uri: A new or empty directory outside the dataset, or one of our own.
        training: A model of any index type. It is rounded to the column's element type, as Lance
            requires. By default the model that the directory holds, or else one is trained.
        batch_size: The most rows in a batch. It never changes the result.
        overwrite: Replace an artifact of ours. Other people's files are never replaced.
        shard_strategy: `single` uses one GPU, `forced` all that are allowed, and `auto` as many
            as repay their start-up.
        executor: `local`, or `ray` for the Ray cluster that this process is connected to.
        ray_address: A cluster to join for the length of the call instead, or `auto` for the running
            one.
        fragment_ids: Encode only these fragments, as one segment of an index.
        artifact_storage_options: For `artifact_uri` in place of `storage_options`, where it is in
            another store than the dataset.
    """
    spec = IndexSpec.parse(
        index_type=index_type, metric_type=metric_type, num_partitions=num_partitions,
        num_sub_vectors=num_sub_vectors, num_bits=num_bits, codes=codes, sample_rate=sample_rate,
        max_iters=max_iters, seed=seed, m=m, ef_construction=ef_construction,
    )  # fmt: skip
    resources = Resources.parse(
        backend, devices, memory_limit, host_memory_limit, batch_size, shard_strategy, executor,
        ray_address,
    )  # fmt: skip
    root = Root(artifact_uri, artifact_options(storage_options, artifact_storage_options))
    request = BuildRequest(
        spec, resources, filter_nan, training, queries, root, overwrite, ivf_centroids
    )
    with reporting(progress) as report_progress:
        source = Source.open(
            dataset_uri, column, storage_options=storage_options, fragment_ids=fragment_ids
        )
        plan = plan_model(source, request, IndexSpec.without_an_index(source.column))
        with open_executor(resources) as runner:
            training = plan.model(resources, report_progress)
            metric = training.to_model().metric
            warn(ExistingIndexWarning, *ColumnIndexes.of(source).change_of_metric(None, metric))
            # An open dataset chooses the version that its caller will finalize on.
            resumes_older = isinstance(dataset_uri, str | os.PathLike)
            job = ArtifactJob(source, training, root, request, resumes_older)
            stored = build_artifact(job, runner, report_progress)
    finalizing.warn_if_overtaken(stored, source.snapshot)
    return IvfPqArtifactOutput(stored, storage_options, source.snapshot)


def encode_vectors(vectors: Any, *, training: IvfTrainingOutput, backend: str = "auto") -> pa.Table:
    """Encode vectors in memory exactly as a column of their element type would be.

    Args:
        vectors: `(rows, dimension)` in NumPy, Arrow, pandas or lists; or a CUDA array, which is
            read in place.

    Returns:
        A row for each vector: `partition_id`, `code` and `valid`. For `IVF_RQ`, `code` is a struct
        of Lance's columns. Rows that an index would leave out are not valid, and hold zeros. The
        schema's metadata has the report, as JSON, under `lance_cuvs.report`.
    """
    return encode_in_memory(vectors, require_model(training).to_model(), Request.parse(backend))
