"""Search codes beside rows that are added later, and what they do to Lance's `_distance`."""

import argparse
import tempfile
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs
from benchmarks.distributions import SETS
from benchmarks.recall import true_neighbours
from lance_cuvs.numerics.arrays import to_lists


def commit(uri: str, segment: lance_cuvs.Segment) -> None:
    dataset = lance.dataset(uri)
    dataset.commit_existing_index_segments(**segment.commit_options(dataset))


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.studies.mixed_codes", description=__doc__
    )
    parser.add_argument("--folder", type=Path, required=True, help="as for benchmarks.recall")
    parser.add_argument("--set", choices=SETS, default="low_rank")
    args = parser.parse_args()
    vectors = SETS[args.set]
    queries, rows = vectors.split(args.folder)
    rows = np.random.default_rng(0).permutation(rows)  # so that new rows are like the old
    table = pa.table({"id": np.arange(len(rows)), "vector": to_lists(rows)})
    truth = true_neighbours(queries, rows, "l2")

    def show(label: str, uri: str) -> None:
        nearest = {"column": "vector", "q": queries, "k": 10, "nprobes": vectors.nprobes}
        found = lance.dataset(uri).to_table(["id", "_distance"], nearest=nearest)
        asked, ids = found["query_index"].to_numpy(), found["id"].to_numpy()
        recall = (truth[asked] == ids[:, None]).sum() / truth.size
        ratios = found["_distance"].to_numpy() / np.square(queries[asked] - rows[ids]).sum(axis=1)
        low, middle, high = np.quantile(ratios, [0.1, 0.5, 0.9])
        print(
            f"{label}: recall {recall:.3f}; _distance {middle:.2f} ({low:.2f}-{high:.2f}) of true"
        )

    with tempfile.TemporaryDirectory() as scratch:
        whole = lance.write_dataset(table, f"{scratch}/whole").uri
        sizes = {
            "num_partitions": vectors.num_partitions,
            "num_sub_vectors": vectors.num_sub_vectors,
        }
        for codes in ("nearest", "search"):
            segment = lance_cuvs.build_segment(whole, "vector", codes=codes, **sizes)
            commit(whole, segment)
            show(f"All {codes}", whole)
        for share, adder in [(0.1, "Lance"), (0.5, "Lance"), (0.5, "an update after a compaction")]:
            old, uri = round((1 - share) * len(rows)), tempfile.mkdtemp(dir=scratch)
            lance.write_dataset(table[:old], uri, max_rows_per_file=old // 2)
            commit(uri, lance_cuvs.build_segment(uri, "vector", training=segment.training))
            lance.dataset(uri).optimize.compact_files()
            dataset = lance.write_dataset(table[old:], uri, mode="append")
            if adder == "Lance":
                dataset.optimize.optimize_indices(num_indices_to_merge=1)
            else:
                commit(uri, lance_cuvs.update_segment(uri))
            show(f"{share:.0%} added by {adder}", uri)


if __name__ == "__main__":
    main()
