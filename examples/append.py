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


def index_everything(pinned: lance.LanceDataset, folder: Path) -> None:
    training = lance_cuvs.train_ivf_pq(pinned, "vector", num_partitions=8, num_sub_vectors=8)
    training.save(folder / "model.arrow")
    artifact = lance_cuvs.build_ivf_pq_artifact(
        pinned, "vector", artifact_uri=folder / "artifact", training=training
    )
    pinned.create_index(name="vector_idx", **artifact.index_options())


def index_new_fragments(pinned: lance.LanceDataset, folder: Path) -> None:
    (index,) = pinned.describe_indices()
    indexed = {each for segment in index.segments for each in segment.fragment_ids}
    artifact = lance_cuvs.build_ivf_pq_artifact(
        pinned,
        "vector",
        artifact_uri=folder / f"artifact-{pinned.version}",
        training=lance_cuvs.IvfPqTrainingOutput.load(folder / "model.arrow"),
        fragment_ids={fragment.fragment_id for fragment in pinned.get_fragments()} - indexed,
    )
    # replace=True only lets the name be used again; the earlier segments stay.
    segment = pinned.create_index_uncommitted(
        name=index.name, replace=True, **artifact.index_options()
    )
    pinned.commit_existing_index_segments(index.name, "vector", [segment])


def main(folder: Path) -> None:
    uri = folder / "vectors.lance"
    index_everything(lance.write_dataset(made_up_rows(3000, seed=0), uri), folder)
    appended = lance.write_dataset(made_up_rows(1000, seed=1), uri, mode="append")
    index_new_fragments(appended, folder)

    statistics = lance.dataset(uri).stats.index_stats("vector_idx")
    print(f"{statistics['num_indexed_rows']} rows in {statistics['num_indices']} segments")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
