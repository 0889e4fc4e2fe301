"""Finalize an index in parallel: one artifact and one index segment for each group of fragments.

Run it with no arguments, or with a new directory in which to keep the dataset.
"""

from __future__ import annotations

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs

SEGMENTS = 2


def build_segment(
    folder: Path, version: int, training: lance_cuvs.IvfPqTrainingOutput, fragment_ids: list[int]
) -> lance.Index:
    """Needs only shared storage, so it could as well be a task on another host."""
    pinned = lance.dataset(folder / "vectors.lance", version=version)
    artifact = lance_cuvs.build_ivf_pq_artifact(
        pinned,
        "vector",
        artifact_uri=folder / f"artifact-{fragment_ids[0]}",
        training=training,
        fragment_ids=fragment_ids,
    )
    # Not create_index: given fragment_ids, it returns normally and commits nothing.
    return pinned.create_index_uncommitted(name="vector_idx", **artifact.index_options())


def main(folder: Path) -> None:
    vectors = np.random.default_rng(0).standard_normal((4000, 32), np.float32)
    table = pa.table({"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 32)})
    pinned = lance.write_dataset(table, folder / "vectors.lance", max_rows_per_file=1000)

    training = lance_cuvs.train_ivf_pq(pinned, "vector", num_partitions=8, num_sub_vectors=8)
    ids = [fragment.fragment_id for fragment in pinned.get_fragments()]
    groups = [ids[first::SEGMENTS] for first in range(SEGMENTS)]
    # Neither Lance nor CUDA survives a fork.
    with ProcessPoolExecutor(SEGMENTS, multiprocessing.get_context("spawn")) as pool:
        segments = list(pool.map(partial(build_segment, folder, pinned.version, training), groups))
    # On the pinned handle, a compaction in the meantime is a conflict and not a wrong index.
    pinned.commit_existing_index_segments("vector_idx", "vector", segments)

    statistics = lance.dataset(pinned.uri).stats.index_stats("vector_idx")
    print(f"{statistics['num_indexed_rows']} rows in {statistics['num_indices']} segments")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
