"""The other ways to build the same index."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import lance
import numpy as np
import pyarrow as pa

from benchmarks.run import Outcome
from benchmarks.workloads import Workload
from lance_cuvs.numerics.arrays import to_lists

_SCANNERS, _RANGE_BYTES = 16, 8 << 20


def lance_build(workload: Workload, out: str, **options: Any) -> Outcome:
    """Straight to a searchable index: there is no artifact."""
    lance.dataset(workload.uri).create_index(
        "vector",
        workload.index_type,
        metric=workload.metric,
        replace=True,
        **workload.sizes,
        **options,
    )
    return Outcome(indexed=True)


def cuvs_settings(workload: Workload) -> Any:
    from cuvs.neighbors import ivf_pq

    return ivf_pq.IndexParams(
        n_lists=workload.num_partitions, pq_dim=workload.num_sub_vectors, kmeans_n_iters=20,
        kmeans_trainset_fraction=1.0, add_data_on_build=False,
    )  # fmt: skip


def as_cuvs_needs(rows: Any, workload: Workload) -> Any:
    """Lance's cosine is L2 on unit rows. Changes the CuPy array in place."""
    import cupy

    if workload.metric == "cosine":
        rows /= cupy.linalg.norm(rows, axis=1, keepdims=True)
    cupy.cuda.Stream.null.synchronize()
    return rows


def plain_cuvs(workload: Workload, out: str, *, scanners: bool = False) -> Outcome:
    """What a user would script: `take` a sample, build, transform batch by batch, write.

    With `scanners`, sixteen threads share the taking and the scanning.
    """
    import cupy
    from cuvs.neighbors import ivf_pq

    def upload(column: pa.Array) -> Any:
        rows = cupy.asarray(column.flatten().to_numpy().reshape(-1, workload.dimension))
        return as_cuvs_needs(rows, workload)

    def take(positions: np.ndarray) -> Any:
        return upload(dataset.take(positions)["vector"].combine_chunks())

    def encode(batch: pa.RecordBatch) -> pa.Table:
        outputs = ivf_pq.transform(index, upload(batch["vector"]))
        labels, codes = (each.copy_to_host() for each in outputs)
        columns = [batch["_rowid"], labels, to_lists(codes)]
        return pa.table(columns, ["row_id", "__ivf_part_id", "__pq_code"])

    dataset, marks = lance.dataset(workload.uri), [time.perf_counter()]
    picks = np.random.default_rng(0).choice(workload.rows, 256 * workload.num_partitions, False)
    with ThreadPoolExecutor(_SCANNERS) as pool:
        parts = list(pool.map(take, np.array_split(np.sort(picks), 256 if scanners else 1)))
        sample = cupy.concatenate(parts) if scanners else parts[0]
        cupy.cuda.Stream.null.synchronize()
        marks.append(time.perf_counter())
        index = ivf_pq.build(cuvs_settings(workload), sample)
        marks.append(time.perf_counter())
        if scanners:
            tables = pool.map(lambda scan: [*map(encode, scan)], _ranges(dataset, workload))
            encoded = [table for some in tables for table in some]
        else:
            encoded = [*map(encode, dataset.to_batches(with_row_id=True, batch_size=1 << 17))]
    lance.write_dataset(pa.concat_tables(encoded), out)
    marks.append(time.perf_counter())
    options = {
        "column": "vector",
        "index_type": "IVF_PQ",
        "metric": workload.metric,
        "ivf_centroids": to_lists(
            cupy.asarray(index.centers_padded).get()[:, : workload.dimension]
        ),
        "pq_codebook": to_lists(cupy.asarray(index.pq_centers).get().swapaxes(1, 2)),
        "precomputed_shuffle_buffers": [],
        "precomputed_shuffle_buffers_path": f"{out}/data",
        **workload.sizes,
    }
    stages = dict(zip(("sample", "train", "encode"), np.diff(marks).tolist(), strict=True))
    return Outcome(stages, finalizing=lambda: options)


def cagra(workload: Workload, out: str) -> Outcome:
    """A graph of one level and nothing else, which is no index. `link` leaves out the reading."""
    import cupy
    from cuvs.neighbors import cagra

    column = lance.dataset(workload.uri).to_table()["vector"].combine_chunks()
    rows = cupy.asarray(column.flatten().to_numpy().reshape(-1, workload.dimension))
    rows, started = as_cuvs_needs(rows, workload), time.perf_counter()
    sizes = {"intermediate_graph_degree": 64, "graph_degree": 32}
    cagra.build(cagra.IndexParams(build_algo="nn_descent", **sizes), rows)
    cupy.cuda.runtime.deviceSynchronize()
    return Outcome({"link": time.perf_counter() - started})


def _ranges(dataset: lance.LanceDataset, workload: Workload) -> Iterator[Iterable[pa.RecordBatch]]:
    count = _RANGE_BYTES // (4 * workload.dimension)
    for fragment in dataset.get_fragments():
        for start in range(0, fragment.count_rows(), count):
            yield _scan(fragment, start, count)


def _scan(fragment: lance.LanceFragment, start: int, count: int) -> Iterator[pa.RecordBatch]:
    yield from fragment.to_batches(with_row_id=True, offset=start, limit=count, batch_size=count)
