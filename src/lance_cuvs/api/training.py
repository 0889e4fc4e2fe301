"""`train_ivf` and `train_ivf_pq`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList
from lance_cuvs.build import planning as calls
from lance_cuvs.lance_io.source import Dataset, Source
from lance_cuvs.model.trained import IvfPqTrainingOutput, IvfTrainingOutput
from lance_cuvs.runtime.arguments import boolean
from lance_cuvs.runtime.progress import Progress, reporting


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
    filter_nan = boolean("filter_nan", filter_nan)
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
