"""The calls that users make. Every argument is checked here, before any data is read."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeAlias

import lance
import pyarrow as pa

from lance_cuvs.arguments import (
    MAX_PARTITIONS,
    Metric,
    flag,
    one_of,
    parse_bits,
    parse_metric,
    whole_number,
)
from lance_cuvs.artifact_output import IvfPqArtifactOutput
from lance_cuvs.backends.contract import Progress
from lance_cuvs.backends.selector import DeviceList, Request
from lance_cuvs.errors import InvalidArgumentError, QualityWarning, StaleSourceWarning
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.progress import reporting
from lance_cuvs.run.build import BuildJob, Executor, build_artifact
from lance_cuvs.run.local import LocalExecutor
from lance_cuvs.run.memory import Limits, Size
from lance_cuvs.run.plan import default_partitions, default_sub_vectors
from lance_cuvs.run.shards import Resources
from lance_cuvs.run.train import TrainingJob, train
from lance_cuvs.run.vectors import encode_in_memory
from lance_cuvs.source import Source
from lance_cuvs.training_output import IvfPqTrainingOutput

Dataset: TypeAlias = str | os.PathLike[str] | lance.LanceDataset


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
) -> IvfPqTrainingOutput:
    """Train IVF centroids and a PQ codebook on a sample of a vector column.

    Args:
        dataset_uri: A path or URI, or an open dataset, whose version is then used.
        column: A column of float16, float32 or float64 vectors; `a.b` names a nested one.
        metric_type: `L2` (or `euclidean`), `cosine` or `dot`, in any letter case.
        num_partitions: By default one for each 4,096 rows, from 1 to 32,768.
        num_sub_vectors: Must divide the dimension. By default the count nearest to one bit of
            code per component: `dimension / 8` at 8 bits.
        sample_rate: The sample is this times `max(num_partitions, 2**num_bits)` valid rows.
        max_iters: A ceiling on k-means iterations, for the centroids and for the codebook.
        num_bits: 8 or 4 bits per code.
        filter_nan: Leave out null and non-finite rows, and zero rows under cosine. If false, such
            a row in the sample is an error.
        storage_options: For an object store, as Lance spells them.
        seed: The same seed, data and backend give the same model, except on `prebuilt`.
        backend: `auto`, `gpu`, `jit`, `prebuilt` or `cpu`. Only `auto` ever falls back.
        progress: Called with `(stage, done, total)`; or True, to show it on standard error.
        devices: The ids or indices of the GPUs that may be used. Training takes the first.
        memory_limit: For the GPU, in bytes or as text such as `"2GiB"`.
        host_memory_limit: The same for the host.
    """
    metric, num_bits = parse_metric(metric_type), parse_bits(num_bits)
    if num_partitions is not None:
        num_partitions = whole_number("num_partitions", num_partitions, most=MAX_PARTITIONS)
    if num_sub_vectors is not None:
        num_sub_vectors = whole_number("num_sub_vectors", num_sub_vectors)
    settings = (
        whole_number("sample_rate", sample_rate),
        whole_number("max_iters", max_iters),
        whole_number("seed", seed, least=0),
        flag("filter_nan", filter_nan),
    )
    request, limits = Request.parse(backend, devices), Limits.parse(memory_limit, host_memory_limit)
    with reporting(progress) as report_progress:
        source = Source.open(dataset_uri, column, storage_options=storage_options)
        _check_multivector_metric(source, metric)
        dimension = source.column.dimension
        shape = ModelShape(
            metric,
            dimension,
            num_partitions or default_partitions(source.num_vectors),
            num_sub_vectors or default_sub_vectors(dimension, num_bits),
            num_bits,
            source.column.dtype,
        )
        job = TrainingJob(source, shape, *settings)
        model, report, concerns = train(job, request, limits, report_progress)
    for concern in concerns:
        warnings.warn(concern, QualityWarning, stacklevel=2)
    options = {
        "metric_type": metric.value,
        "num_partitions": num_partitions,
        "num_sub_vectors": num_sub_vectors,
        "num_bits": num_bits,
        **{name: getattr(job, name) for name in ("sample_rate", "max_iters", "seed")},
    }
    return IvfPqTrainingOutput.from_model(model, replace(report, options=options))


def build_ivf_pq_artifact(
    dataset_uri: Dataset,
    column: str,
    *,
    artifact_uri: str | os.PathLike[str],
    training: IvfPqTrainingOutput,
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
) -> IvfPqArtifactOutput:
    """Encode a vector column into an artifact, from which Lance can finalize an index.

    The dataset is only read. Repeating an interrupted call resumes it, and repeating a finished
    one returns its artifact. Arguments not described here are as for `train_ivf_pq`.

    Args:
        artifact_uri: A new or empty directory outside the dataset, or one of our own.
        training: The model. It is rounded to the column's element type, as Lance requires.
        batch_size: The most rows in a batch. It never changes the result.
        overwrite: Replace an artifact of ours. Other people's files are never replaced.
        shard_strategy: `single` uses one GPU, `forced` all that are allowed, and `auto` as many
            as repay their start-up.
        executor: `local`, or `ray` for the Ray cluster that this process is connected to.
        fragment_ids: Encode only these fragments, as one segment of an index.
    """
    model = _model_of(training)
    resources = Resources(
        Request.parse(backend, devices),
        Limits.parse(memory_limit, host_memory_limit),
        None if batch_size is None else whole_number("batch_size", batch_size),
    )
    switches = flag("filter_nan", filter_nan), flag("overwrite", overwrite)
    runner = _executor(executor, shard_strategy, resources)
    with reporting(progress) as report_progress:
        source = Source.open(
            dataset_uri, column, storage_options=storage_options, fragment_ids=fragment_ids
        )
        _check_multivector_metric(source, model.metric)
        found = source.column
        model = model.fitted_to(f"column {found.path!r}", found.dimension, found.dtype)
        is_open = isinstance(dataset_uri, lance.LanceDataset)
        job = BuildJob(
            source, model, training.report, artifact_uri, storage_options, *switches, is_open
        )
        built = build_artifact(job, runner, report_progress)
    for concern in built.concerns:
        warnings.warn(concern, QualityWarning, stacklevel=2)
    if built.staleness:
        warnings.warn(built.staleness, StaleSourceWarning, stacklevel=2)
    return IvfPqArtifactOutput(built.artifact, storage_options)


def encode_vectors(
    vectors: Any, *, training: IvfPqTrainingOutput, backend: str = "auto"
) -> pa.Table:
    """Encode vectors in memory exactly as a column of their element type would be.

    Args:
        vectors: `(rows, dimension)` in NumPy or Arrow, or a CUDA array, which is read in place.

    Returns:
        A row for each vector: `partition_id`, `code` and `valid`. Rows that an index would leave
        out are not valid, and hold zeros. The schema's metadata has the report, as JSON, under
        `lance_cuvs.report`.
    """
    return encode_in_memory(vectors, _model_of(training), Request.parse(backend))


def _model_of(training: object) -> Model:
    if not isinstance(training, IvfPqTrainingOutput):
        raise InvalidArgumentError(
            f"training is a {type(training).__name__}; pass what train_ivf_pq, "
            "IvfPqTrainingOutput.load or IvfPqTrainingOutput.from_arrays returned."
        )
    return training.to_model()


def _executor(name: object, shard_strategy: object, resources: Resources) -> Executor:
    strategy = one_of("shard_strategy", shard_strategy, ["auto", "single", "forced"])
    if one_of("executor", name, ["local", "ray"]) == "local":
        return LocalExecutor(resources, strategy)
    from lance_cuvs.run.cluster import RayExecutor

    return RayExecutor(resources, strategy)


def _check_multivector_metric(source: Source, metric: Metric) -> None:
    if source.column.multivector and metric is not Metric.COSINE:
        raise InvalidArgumentError(
            f"Column {source.column.path!r} holds multivectors, which Lance indexes only by "
            f'cosine, not {metric}; train with metric_type="cosine".'
        )
