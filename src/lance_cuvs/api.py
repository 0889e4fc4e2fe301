"""The calls that users make. Every argument is checked here, before any data is read."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from lance_cuvs import calls
from lance_cuvs.arguments import flag
from lance_cuvs.artifact import handoff
from lance_cuvs.artifact_output import IvfPqArtifactOutput
from lance_cuvs.backends.contract import Progress
from lance_cuvs.backends.selector import DeviceList, Request
from lance_cuvs.errors import ExistingIndexWarning, warn
from lance_cuvs.progress import reporting
from lance_cuvs.run.build import BuildJob, build_artifact
from lance_cuvs.run.memory import Size
from lance_cuvs.run.vectors import encode_in_memory
from lance_cuvs.segment.live import ColumnIndexes
from lance_cuvs.source import Dataset, Source
from lance_cuvs.training_output import IvfPqTrainingOutput, IvfTrainingOutput


def train_ivf(
    dataset: Dataset,
    column: str,
    *,
    index_type: str = "IVF_PQ",
    metric_type: str = "L2",
    num_partitions: int | None = None,
    num_sub_vectors: int | None = None,
    sample_rate: int = 256,
    max_iters: int = 50,
    num_bits: int | None = None,
    filter_nan: bool = True,
    storage_options: dict[str, str] | None = None,
    seed: int = 0,
    backend: str = "auto",
    progress: Progress | bool | None = None,
    devices: DeviceList = None,
    memory_limit: Size = None,
    host_memory_limit: Size = None,
    codes: str = "nearest",
    queries: Any = None,
) -> IvfTrainingOutput:
    """Train IVF centroids, and what the index type codes rows with, on a sample of a column.

    Args:
        dataset: A path or URI; or an open dataset or LanceDB table, whose version is then used.
        column: A column of float16, float32 or float64 vectors; `a.b` names a nested one.
        index_type: `IVF_PQ`, `IVF_RQ`, `IVF_SQ` or `IVF_FLAT`, in any letter case.
        metric_type: `L2` (or `euclidean`), `cosine` or `dot`, in any letter case.
        num_partitions: By default one for each 4,096 valid rows, but at most twice the
            square root of the rows.
        num_sub_vectors: For `IVF_PQ`. Must divide the dimension. By default the count nearest to
            one bit of code per component: `dimension / 8` at 8 bits.
        sample_rate: Valid rows in the sample for each partition, or for each PQ codeword.
        max_iters: A ceiling on k-means iterations, for the centroids and for the codebook.
        num_bits: For `IVF_PQ` 8, or 4, to a sub-vector. For `IVF_RQ` 1 to 9 to a component, by
            default 5. `IVF_SQ` has 8.
        filter_nan: Leave out null and non-finite rows, and zero rows under cosine. If false, such
            a row in the sample is an error.
        storage_options: For an object store, as Lance spells them.
        seed: The same seed, data and backend give the same model, except on `prebuilt`, or
            where the sample is streamed with other limits.
        backend: `auto`, `gpu`, `jit`, `prebuilt` or `cpu`. Only `auto` ever falls back.
        progress: Called with `(stage, done, total)`; or True, to show it on standard error.
        devices: The ids or indices of the GPUs that may be used.
        memory_limit: For the GPU, in bytes or as text such as `"2GiB"`.
        host_memory_limit: The same for the host.
        codes: For `IVF_PQ`, `search` chooses each row's code to rank well, and not to be nearest.
            Training measures the gain, and keeps the nearest codes where there is none.
        queries: With `codes="search"`, 200 or more real queries, where they are unlike the rows.
    """
    options = calls.parse_training(
        index_type=index_type,
        metric_type=metric_type,
        **calls.given(
            num_partitions=num_partitions, num_sub_vectors=num_sub_vectors, num_bits=num_bits
        ),
        sample_rate=sample_rate,
        max_iters=max_iters,
        seed=seed,
        codes=codes,
    )
    filter_nan = flag("filter_nan", filter_nan)
    resources = calls.parse_resources(backend, devices, memory_limit, host_memory_limit)
    with reporting(progress) as report_progress:
        source = Source.open(dataset, column, storage_options=storage_options)
        options, vectors = calls.with_queries(options, queries, source)
        job, options = calls.training_job(source, options, filter_nan=filter_nan)
        return calls.run_training(
            replace(job, queries=vectors), options, resources, report_progress
        )


def train_ivf_pq(
    dataset_uri: Dataset,
    column: str,
    *,
    metric_type: str = "L2",
    num_partitions: int | None = None,
    num_sub_vectors: int | None = None,
    sample_rate: int = 256,
    max_iters: int = 50,
    num_bits: int = 8,
    filter_nan: bool = True,
    storage_options: dict[str, str] | None = None,
    seed: int = 0,
    backend: str = "auto",
    progress: Progress | bool | None = None,
    devices: DeviceList = None,
    memory_limit: Size = None,
    host_memory_limit: Size = None,
    codes: str = "nearest",
    queries: Any = None,
) -> IvfPqTrainingOutput:
    """`train_ivf` for `IVF_PQ`."""
    training = train_ivf(
        dataset_uri, column, index_type="IVF_PQ", metric_type=metric_type,
        num_partitions=num_partitions, num_sub_vectors=num_sub_vectors, sample_rate=sample_rate,
        max_iters=max_iters, num_bits=num_bits, filter_nan=filter_nan,
        storage_options=storage_options, seed=seed, backend=backend, progress=progress,
        devices=devices, memory_limit=memory_limit, host_memory_limit=host_memory_limit,
        codes=codes, queries=queries,
    )  # fmt: skip
    assert isinstance(training, IvfPqTrainingOutput)
    return training


def build_ivf_pq_artifact(
    dataset_uri: Dataset,
    column: str,
    *,
    artifact_uri: str | os.PathLike[str],
    training: IvfTrainingOutput,
    batch_size: int | None = None,
    filter_nan: bool = True,
    storage_options: dict[str, str] | None = None,
    backend: str = "auto",
    overwrite: bool = False,
    progress: Progress | bool | None = None,
    devices: DeviceList = None,
    shard_strategy: str = "auto",
    executor: str = "local",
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
            requires.
        batch_size: The most rows in a batch. It never changes the result.
        overwrite: Replace an artifact of ours. Other people's files are never replaced.
        shard_strategy: `single` uses one GPU, `forced` all that are allowed, and `auto` as many
            as repay their start-up.
        executor: `local`, or `ray` for the Ray cluster that this process is connected to.
        fragment_ids: Encode only these fragments, as one segment of an index.
        artifact_storage_options: For `artifact_uri` in place of `storage_options`, where it is in
            another store than the dataset.
    """
    model = calls.parse_model(training)
    resources = calls.parse_resources(backend, devices, memory_limit, host_memory_limit, batch_size)
    filter_nan, overwrite = flag("filter_nan", filter_nan), flag("overwrite", overwrite)
    runner = calls.parse_executor(executor, shard_strategy, resources)
    artifact_options = calls.artifact_options(storage_options, artifact_storage_options)
    with reporting(progress) as report_progress:
        source = Source.open(
            dataset_uri, column, storage_options=storage_options, fragment_ids=fragment_ids
        )
        job = BuildJob(
            source=source,
            model=calls.fitted(model, source),
            training_report=training.report,
            artifact_uri=artifact_uri,
            storage_options=artifact_options,
            filter_nan=filter_nan,
            overwrite=overwrite,
            # An open dataset chooses the version that its caller will finalize on.
            resumes_older=isinstance(dataset_uri, str | os.PathLike),
        )
        indexes = ColumnIndexes.of(source)
        warn(ExistingIndexWarning, *indexes.change_of_metric(None, model.metric))
        stored = build_artifact(job, runner, report_progress)
    handoff.warn_if_overtaken(stored, source.snapshot)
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
    return encode_in_memory(vectors, calls.parse_model(training), Request.parse(backend))
