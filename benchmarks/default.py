"""The default index's recall@10 over IVF_FLAT's, by Lance's default search and with no refining.

Each is built on four fifths of a set, and measured again once `optimize_indices` has added the
rest. Fails below 0.9.
"""

import argparse
import sys
import tempfile
import warnings
from itertools import product
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs
from benchmarks.distributions import HARD, MADE_UP, SETS, TOKENS
from lance_cuvs.numerics.arrays import to_lists

PROMISED = 0.9
METRICS = ["l2", "cosine", "dot"]


def recall(dataset: lance.LanceDataset, queries: np.ndarray, metric: str) -> float:
    """Against float64. A row that float32 cannot tell from the tenth counts as found."""
    rows = np.stack(dataset.to_table()["vector"].to_numpy()).astype(np.float64)
    nearest = {"column": "vector", "q": queries, "k": 10, "metric": metric}
    found = dataset.to_table(["id", "_distance"], nearest=nearest)
    asking, ids = found["query_index"].to_numpy(), found["id"].to_numpy()
    queries = queries.astype(np.float64)
    if metric == "cosine":
        rows, queries = (each / np.linalg.norm(each, axis=1)[:, None] for each in (rows, queries))
    if metric == "l2":  # so that the expansion below keeps its digits
        rows, queries = (each - np.median(queries, axis=0) for each in (rows, queries))
    squares, hits = np.vecdot(rows, rows), 0
    for first in range(0, len(queries), 64):
        for at, products in enumerate(queries[first : first + 64] @ rows.T, first):
            costs = -products
            if metric != "dot":
                costs = squares - 2 * products + queries[at] @ queries[at]
            tenth = np.partition(costs, 9)[9]
            tie = 1e-6 * (abs(tenth) + (metric == "cosine"))
            hits += np.count_nonzero(costs[ids[asking == at]] <= tenth + tie)
    return hits / (10 * len(queries))


def recalls(
    queries: np.ndarray, rows: np.ndarray, metric: str, **options: object
) -> tuple[np.ndarray, lance_cuvs.Segment]:
    """As built, and after Lance's upkeep."""
    table, built = pa.table({"id": range(len(rows)), "vector": to_lists(rows)}), len(rows) * 4 // 5
    with tempfile.TemporaryDirectory() as scratch:
        dataset = lance.write_dataset(table[:built], scratch)
        segment = lance_cuvs.build_segment(dataset, "vector", metric_type=metric, **options)
        dataset.commit_existing_index_segments(**segment.commit_options(dataset))
        first = recall(dataset, queries, metric)
        dataset.insert(table[built:])
        dataset.optimize.optimize_indices()
        return np.array([first, recall(dataset, queries, metric)]), segment


def shares(
    queries: np.ndarray, rows: np.ndarray, metric: str, **options: object
) -> tuple[np.ndarray, lance_cuvs.Segment]:
    """Of IVF_FLAT's recalls. NaN where that finds nothing, as Lance loses tiny dot products."""
    ours, segment = recalls(queries, rows, metric, **options)
    flat, _ = recalls(queries, rows, metric, index_type="IVF_FLAT", **options)
    return ours / np.where(flat > 0, flat, np.nan), segment


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.default", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="keeps the downloads")
    add("--sets", nargs="+", choices=SETS, default=[each.name for each in MADE_UP + HARD + TOKENS])
    add("--metrics", nargs="+", choices=METRICS, default=METRICS)
    add("--rows", type=int, help="of each made-up set")
    add("--backend", default="cpu")
    add("--queries", type=int, default=500)
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", lance_cuvs.QualityWarning)
    faults = []
    for name, metric in product(args.sets, args.metrics):
        queries, rows = SETS[name].split(args.folder, args.rows)
        options = {"backend": args.backend, "seed": args.seed}
        found, segment = shares(queries[: args.queries], rows, metric, **options)
        print(f"{name:18} {metric:6} {found[0]:.3f} {found[1]:.3f}", segment.report.notes[0])
        if (found < PROMISED).any():
            faults.append(f"{name}, {metric}: {np.nanmin(found):.3f}")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
