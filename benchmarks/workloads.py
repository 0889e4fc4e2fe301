"""The benchmark data: unevenly sized clusters in a latent space, mapped to full width with a
decaying spectrum. CuPy and NumPy give the same distribution, but not the same bytes.

The workload `real` takes its vectors from `real.npy` in the folder, which `embed` writes.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import lance
import numpy as np
import pyarrow as pa

from lance_cuvs.runtime.device import usable_cores

_CLUSTERS, _LATENT, _CHUNK = 2000, 48, 1 << 17
_FRAGMENT_ROWS = 1 << 20  # Lance's default
QUERIES, NPROBES = 2000, 32


@cache
def array_module() -> ModuleType:
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError):
        return np
    return cupy


def on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


def draw(rows: int, dimension: int, seed: int) -> Any:
    """`(rows, dimension)` float32, on the GPU if there is one. Seed 0 is kept for queries."""
    xp, world = array_module(), np.random.default_rng(dimension)
    centres = xp.asarray(world.standard_normal((_CLUSTERS, _LATENT)), dtype=xp.float32)
    spectrum = np.arange(1, _LATENT + 1)[:, None] ** -0.5
    basis = xp.asarray(world.standard_normal((_LATENT, dimension)) * spectrum, dtype=xp.float32)
    weights = world.lognormal(size=_CLUSTERS)
    members = np.random.default_rng(seed).choice(_CLUSTERS, rows, p=weights / weights.sum())
    # CuPy is slow to seed its default generator.
    rng = xp.random.default_rng(seed if xp is np else xp.random.Philox4x3210(seed))
    latent = centres[xp.asarray(members)] + 0.6 * rng.standard_normal((rows, _LATENT), xp.float32)
    return latent @ basis + 0.1 * rng.standard_normal((rows, dimension), xp.float32)


def _scores(queries: Any, vectors: Any, metric: str) -> Any:
    scores, squares = queries @ vectors.T, (vectors * vectors).sum(1)
    if metric == "cosine":
        scores /= squares**0.5
    else:
        scores -= squares / 2
    return scores


def _tenth_best(scores: Any) -> Any:
    for _ in range(9):
        scores[array_module().arange(len(scores)), scores.argmax(axis=1)] = -np.inf
    return scores.max(axis=1, keepdims=True)


def _search(dataset: lance.LanceDataset, query: np.ndarray, **settings: int) -> pa.Table:
    nearest = {"column": "vector", "q": query, "k": 10, "nprobes": NPROBES, **settings}
    return dataset.to_table(columns=["_distance"], with_row_id=True, nearest=nearest)


def query_ms(dataset: lance.LanceDataset, query: np.ndarray, **settings: int) -> float:
    started = time.perf_counter()
    _search(dataset, query, **settings)
    return 1000 * (time.perf_counter() - started)


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    dimension: int
    metric: str
    num_partitions: int
    num_sub_vectors: int
    folder: Path = Path()
    index_type: str = "IVF_PQ"
    num_bits: int | None = None

    @property
    def uri(self) -> str:
        return str(self.folder / f"{self.rows}x{self.dimension}-{self.metric}.lance")

    @property
    def size(self) -> int:
        return 4 * self.rows * self.dimension

    @property
    def sizes(self) -> dict[str, int]:
        """A type with graphs has its builder's default partitions."""
        sizes = {} if "HNSW" in self.index_type else {"num_partitions": self.num_partitions}
        if self.index_type.endswith("_PQ"):
            sizes["num_sub_vectors"] = self.num_sub_vectors
        return sizes | ({"num_bits": self.num_bits} if self.num_bits else {})

    def _vectors(self) -> tuple[Any, Callable[[int], Any]]:
        """The queries, and what gives the chunk of rows from a position on."""
        if self.name != "real":
            queries = draw(QUERIES, self.dimension, 0)
            return queries, lambda at: draw(min(_CHUNK, self.rows - at), self.dimension, at + 1)
        vectors, xp = np.load(self.folder / "real.npy")[: self.rows + QUERIES], array_module()
        held_out = np.random.default_rng(0).choice(len(vectors), QUERIES, replace=False)
        rows = np.delete(vectors, held_out, axis=0)
        return xp.asarray(vectors[held_out]), lambda at: xp.asarray(rows[at : at + _CHUNK])

    def ensure_written(self) -> None:
        """Write the dataset with Lance's defaults, and the true neighbours of the queries."""
        if os.path.exists(f"{self.uri}.npz"):
            return
        (queries, chunk_at), found = self._vectors(), []
        floors = _tenth_best(_scores(queries, chunk_at(0), self.metric))
        schema = pa.schema({"vector": pa.list_(pa.float32(), self.dimension)})

        def batches(first: int) -> Iterator[pa.RecordBatch]:
            for start in range(first, min(first + _FRAGMENT_ROWS, self.rows), _CHUNK):
                vectors = chunk_at(start)
                scores = _scores(queries, vectors, self.metric)
                asking, rows = (scores >= floors).nonzero()
                found.append(
                    [on_host(each) for each in (asking, scores[asking, rows], rows + start)]
                )
                column = pa.FixedSizeListArray.from_arrays(on_host(vectors).ravel(), self.dimension)
                yield pa.record_batch({"vector": column})

        def write(first: int) -> lance.FragmentMetadata:
            reader = pa.RecordBatchReader.from_batches(schema, batches(first))
            return lance.LanceFragment.create(self.uri, reader, mode="create")

        shutil.rmtree(self.uri, ignore_errors=True)
        with ThreadPoolExecutor(max(usable_cores() // 2, 1)) as pool:
            fragments = list(pool.map(write, range(0, self.rows, _FRAGMENT_ROWS)))
        lance.LanceDataset.commit(self.uri, lance.LanceOperation.Overwrite(schema, fragments))
        asking, scores, positions = (np.concatenate(each) for each in zip(*found, strict=True))
        order = np.argsort(-scores)
        order = order[np.argsort(asking[order].astype(np.uint16), kind="stable")]
        best = positions[order[asking[order].searchsorted(range(QUERIES))[:, None] + np.arange(10)]]
        row_ids = (best // _FRAGMENT_ROWS << 32 | best % _FRAGMENT_ROWS).astype(np.uint64)
        np.savez(f"{self.uri}.npz", queries=on_host(queries), truth=row_ids)
        os.sync()  # or the first timings would share the disk with this write

    def queries(self) -> np.ndarray:
        return np.load(f"{self.uri}.npz")["queries"]

    def recall(self, count: int = QUERIES, **settings: int) -> float:
        """Recall@10 of the dataset's present index, over that many of the queries."""
        dataset, queries = lance.dataset(self.uri), self.queries()[:count]
        truth = np.load(f"{self.uri}.npz")["truth"][:count]

        def hits(some: np.ndarray) -> int:
            found = _search(dataset, queries[some], **settings)
            wanted = truth[some][found["query_index"].to_numpy()]
            return (wanted == found["_rowid"].to_numpy()[:, None]).sum()

        with ThreadPoolExecutor(usable_cores()) as pool:
            parts = np.array_split(np.arange(count), min(usable_cores(), count // 2))
            return float(sum(pool.map(hits, parts)) / truth.size)

    def first_query_ms(self) -> float:
        """The median, on a dataset that was just opened."""
        return float(
            np.median([query_ms(lance.dataset(self.uri), each) for each in self.queries()[:50]])
        )

    def warm_query_ms(self, **settings: int) -> float:
        """The median, with the index in memory."""
        dataset = lance.dataset(self.uri)
        dataset.prewarm_index("vector_idx")
        return float(
            np.median([query_ms(dataset, each, **settings) for each in self.queries()[:200]])
        )

    def index_bytes(self) -> float:
        """For each row."""
        return sum(each.stat().st_size for each in Path(self.uri).glob("_indices/*/*")) / self.rows

    def drop_index(self) -> None:
        """With its files, so that writing them to the disk does not slow the next run."""
        dataset = lance.dataset(self.uri)
        for index in dataset.describe_indices():
            dataset.drop_index(index.name)
        shutil.rmtree(Path(self.uri, "_indices"), ignore_errors=True)

    def evict(self) -> None:
        """Drop the data files from the page cache."""
        for path in Path(self.uri, "data").iterdir():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("tiny", 10_000, 128, "l2", 16, 16),
        Workload("small", 200_000, 128, "l2", 128, 16),
        Workload("narrow", 10_000_000, 128, "l2", 4096, 16),
        Workload("wide", 4_000_000, 768, "cosine", 2048, 96),
        Workload("half-wide", 2_000_000, 768, "cosine", 1024, 96),
        Workload("narrow-65536", 10_000_000, 128, "l2", 65_536, 16),
        Workload("real", 1_000_000, 384, "cosine", 1024, 48),
        Workload("long", 50_000_000, 128, "l2", 12_207, 16),
        Workload("deep", 100_000_000, 96, "l2", 50_000, 48),
        Workload("deep-tenth", 10_000_000, 96, "l2", 50_000, 48),
        Workload("deep-part", 8_000_000, 96, "l2", 2048, 12),
    )
}
