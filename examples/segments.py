"""Build an index in parallel: one segment for each group of fragments, and one commit.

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


def build_part(
    dataset: lance.LanceDataset, training: lance_cuvs.IvfPqTrainingOutput, fragment_ids: list[int]
) -> lance_cuvs.Segment:
    """Needs only shared storage, so it could as well be a task on another host."""
    return lance_cuvs.build_segment(dataset, "vector", training=training, fragment_ids=fragment_ids)


def main(folder: Path) -> None:
    vectors = np.random.default_rng(0).standard_normal((4000, 32), np.float32)
    table = pa.table({"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 32)})
    dataset = lance.write_dataset(table, folder / "vectors.lance", max_rows_per_file=1000)

    training = lance_cuvs.train_ivf_pq(dataset, "vector", num_partitions=8, num_sub_vectors=8)
    ids = list(dataset.fragment_ids())
    groups = [ids[first::SEGMENTS] for first in range(SEGMENTS)]
    # Neither Lance nor CUDA survives a fork.
    with ProcessPoolExecutor(SEGMENTS, multiprocessing.get_context("spawn")) as pool:
        first, *others = pool.map(partial(build_part, dataset, training), groups)
    dataset.commit_existing_index_segments(**first.commit_options(dataset, *others))

    statistics = dataset.stats.index_stats("vector_idx")
    print(f"{statistics['num_indexed_rows']} rows in {statistics['num_indices']} segments")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
