"""`train_ivf` and `train_ivf_pq`: training a model on a sample of a column."""

from __future__ import annotations

import os
from typing import Any

from lance_cuvs.artifact.overlap import refuse_overlap
from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList
from lance_cuvs.build.planning import BuildRequest, artifact_options, plan_model
from lance_cuvs.build.resources import Resources
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Dataset, Source
from lance_cuvs.model.spec import IndexSpec
from lance_cuvs.model.trained import IvfPqTrainingOutput, IvfTrainingOutput
from lance_cuvs.runtime.errors import InvalidArgumentError, InvalidModelError
from lance_cuvs.runtime.progress import Progress, reporting


def train_ivf(
    dataset: Dataset,
    column: str | None = None,
    *,
    index_type: str | None = None,
    metric_type: str | None = None,
    num_partitions: int | None = None,
    ivf_centroids: Any = None,
    num_sub_vectors: int | None = None,
    sample_rate: int = 256,
    max_iters: int = 50,
    num_bits: int | None = None,
    m: int | None = None,
    ef_construction: int | None = None,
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
    model_uri: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    artifact_storage_options: dict[str, str] | None = None,
) -> IvfTrainingOutput:
    """Train IVF centroids and the index type's quantizer on a sample of a column.

    Args:
        dataset: A path or URI; or an open dataset or LanceDB table, whose version is then used.
        column: A column of float16, float32 or float64 vectors, or of bits packed in uint8; `a.b`
            names a nested one. It is needed only among several.
        index_type: `IVF_PQ`, the default, `IVF_RQ`, `IVF_SQ` or `IVF_FLAT`, in any letter case; or
            the same codes with a graph in each partition, as in `IVF_HNSW_SQ`. Bits take only
            `IVF_FLAT`, their default, and `IVF_HNSW_FLAT`.
        metric_type: `L2` (or `euclidean`), the default, `cosine` or `dot`, in any letter case.
            Multivectors take only `cosine`, and bits only `hamming`, which are their defaults.
        num_partitions: By default one for each 4,096 valid rows, but at most twice the
            square root of the rows. With graphs, one for each GiB of the index.
        ivf_centroids: `(partitions, dimension)` in NumPy or Arrow, as for Lance's `create_index`.
            They are used as they are, in the column's type, and only the quantizer is trained.
        num_sub_vectors: For `IVF_PQ`. Must divide the dimension. By default the count nearest to
            one bit of code per component: `dimension / 8` at 8 bits.
        sample_rate: Valid rows in the sample for each partition, or for each PQ codeword.
        max_iters: A ceiling on k-means iterations, for the centroids and for the codebook.
        num_bits: For `IVF_PQ` 8, or 4, to a sub-vector. For `IVF_RQ` 1 to 9 to a component, by
            default 5. `IVF_SQ` has 8.
        m: For graphs, at least 4, by default 20. A row has up to `2 m` neighbours, at most 64.
        ef_construction: For graphs, at least `m`, by default 150. More gives a slightly better
            graph, in a longer time.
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
        model_uri: A file to save the model in. A bad place is refused before training.
        overwrite: Replace a model that is in that file. Any other file is never replaced.
        artifact_storage_options: For `model_uri` in place of `storage_options`.
    """
    spec = IndexSpec.parse(
        index_type=index_type, metric_type=metric_type, num_partitions=num_partitions,
        num_sub_vectors=num_sub_vectors, num_bits=num_bits, codes=codes, sample_rate=sample_rate,
        max_iters=max_iters, seed=seed, m=m, ef_construction=ef_construction,
    )  # fmt: skip
    resources = Resources.parse(backend, devices, memory_limit, host_memory_limit)
    request = BuildRequest(
        spec,
        resources,
        filter_nan,
        queries=queries,
        overwrite=overwrite,
        ivf_centroids=ivf_centroids,
    )
    own_options = artifact_options(storage_options, artifact_storage_options)
    with reporting(progress) as report_progress:
        source = Source.open(dataset, column, storage_options=storage_options)
        if model_uri is not None:
            _check_model_file(model_uri, source, own_options, overwrite)
        plan = plan_model(source, request, IndexSpec.without_an_index(source.column))
        training = plan.model(resources, report_progress)
    if model_uri is not None:
        training.save(model_uri, storage_options=own_options)
    return training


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
    """Train IVF centroids and a PQ codebook, as `train_ivf` does with `index_type="IVF_PQ"`."""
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


def _check_model_file(
    uri: storage.Uri, source: Source, options: storage.Options, overwrite: bool
) -> None:
    refuse_overlap(uri, source.uri)
    shown = storage.shown(uri)
    if (path := storage.local_path(uri)) is not None:
        if path.is_dir():
            raise InvalidArgumentError(f"{shown} is a directory; name a file for the model.")
        storage.require_writable(path.parent)
    if not (stored := storage.read_file(uri, options)):
        return
    try:
        IvfTrainingOutput.from_bytes(stored, shown)
    except InvalidModelError:
        raise InvalidArgumentError(
            f"{shown} exists and is not a model that we can read, so it is never replaced; "
            "choose another file."
        ) from None
    if not overwrite:
        raise InvalidArgumentError(f"{shown} holds a model; pass overwrite=True to replace it.")
