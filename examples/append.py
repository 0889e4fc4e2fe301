"""Index newly appended fragments with the saved model, as one more segment of the index.

Run it with no arguments, or with a new directory in which to keep the dataset.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs


def made_up_rows(count: int, seed: int) -> pa.Table:
    vectors = np.random.default_rng(seed).standard_normal((count, 32), np.float32)
    return pa.table({"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 32)})


def index_everything(dataset: lance.LanceDataset, model_path: Path) -> None:
    segment = lance_cuvs.build_segment(dataset, "vector", num_partitions=8, num_sub_vectors=8)
    dataset.commit_existing_index_segments(**segment.commit_options(dataset))
    segment.training.save(model_path)


def index_new_fragments(dataset: lance.LanceDataset, model_path: Path) -> None:
    (index,) = (each for each in dataset.describe_indices() if each.field_names == ["vector"])
    indexed = {each for segment in index.segments for each in segment.fragment_ids}
    if new := set(dataset.fragment_ids()) - indexed:
        training = lance_cuvs.IvfPqTrainingOutput.load(model_path)
        segment = lance_cuvs.build_segment(dataset, "vector", training=training, fragment_ids=new)
        dataset.commit_existing_index_segments(**segment.commit_options(dataset))


def main(folder: Path) -> None:
    uri, model_path = folder / "vectors.lance", folder / "model.arrow"
    index_everything(lance.write_dataset(made_up_rows(3000, seed=0), uri), model_path)
    appended = lance.write_dataset(made_up_rows(1000, seed=1), uri, mode="append")
    index_new_fragments(appended, model_path)

    statistics = lance.dataset(uri).stats.index_stats("vector_idx")
    print(f"{statistics['num_indexed_rows']} rows in {statistics['num_indices']} segments")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
