"""What a query costs at equal recall, for each index type.

Each type is built with its defaults. A query's cost is its CPU time among as many at once as there
are cores, so Lance's own threads hide nothing.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import lance
import numpy as np

import lance_cuvs
from benchmarks.graphs import curve_of, distances_for
from benchmarks.workloads import WORKLOADS, Workload
from lance_cuvs.evaluation.recall import Recall
from lance_cuvs.evaluation.settings import Setting, SettingSearch, probe_steps
from lance_cuvs.model.index_types import INDEX_TYPES, has_graph
from lance_cuvs.runtime.device import usable_cores

RECALLS = (0.9, 0.95, 0.99)
_FACTORS, _WIDTHS = (None, 2, 5, 10, 20), (10, 14, 20, 28, 40, 56, 80, 112, 160, 224, 320, 448)
LANCES = "Lance's "
INDEXES = [*INDEX_TYPES, f"{LANCES}IVF_HNSW_SQ"]


class Searcher:
    """Searches the workload's present index. One pass gives both the recall and the cost."""

    def __init__(self, workload: Workload, count: int) -> None:
        saved = np.load(f"{workload.uri}.npz")
        self.queries, self._truth = saved["queries"][:count], saved["truth"][:count]
        self._dataset, self._costs = lance.dataset(workload.uri), {}
        self._dataset.prewarm_index("vector_idx")

    def hits(self, at: int, found: np.ndarray) -> int:
        return int(np.isin(found, self._truth[at]).sum())

    def recall(self, setting: Setting) -> Recall:
        def search(query: np.ndarray) -> np.ndarray:
            nearest = {"column": "vector", "q": query, "k": 10, **setting.arguments()}
            found = self._dataset.to_table(["_distance"], with_row_id=True, nearest=nearest)
            return found["_rowid"].to_numpy()

        with ThreadPoolExecutor(usable_cores()) as pool:
            started, results = time.process_time(), list(pool.map(search, self.queries))
            self._costs[setting] = 1000 * (time.process_time() - started) / len(results)
        return Recall(sum(self.hits(*each) for each in enumerate(results)) / self._truth.size, 0)

    def milliseconds(self, setting: Setting) -> float:
        return self._costs[setting]


def measure(
    workload: Workload, name: str, backend: str, partitions: int | None = None, queries: int = 500
) -> dict:
    """Build one of `INDEXES`, and find its cheapest search for each of `RECALLS`."""
    workload.drop_index()
    index_type, started = name.removeprefix(LANCES), time.perf_counter()
    if name.startswith(LANCES):
        lance.dataset(workload.uri).create_index(
            "vector", index_type, metric=workload.metric, num_partitions=partitions
        )
    else:
        lance_cuvs.maintain_index(
            workload.uri, index_type=index_type, metric_type=workload.metric, backend=backend,
            num_partitions=partitions,
            commit=lance.LanceDataset.commit_existing_index_segments,
        )  # fmt: skip
    figures = {"seconds": time.perf_counter() - started, "row_bytes": workload.index_bytes()}
    searcher = Searcher(workload, queries)
    search, factors = SettingSearch(searcher), (None,) if "FLAT" in name else _FACTORS
    steps = probe_steps(lance_cuvs.describe_index(workload.uri).num_partitions)
    for target in RECALLS:

        def reaches(recall: Recall, target: float = target) -> bool:
            return recall.value >= target

        if has_graph(index_type):
            best = search.cheapest_in_graphs(steps, factors, 10, reaches)
        else:
            best = search.cheapest(steps, factors, reaches)
            steps = [each for each in steps if not best or 2 * each >= best.setting.nprobes]
        figures[str(target)] = best and best.as_row()
    return figures


def distances(workload: Workload) -> dict[str, float]:
    """The distances that a search of the present graphs computes, for some recalls."""
    every = Searcher(workload, None)
    searched = partial(curve_of, workload.uri, every.queries, every.hits)
    curve = searched(_WIDTHS)
    # Lance refuses an ef under k times the refine_factor.
    refined = searched([ef for ef in _WIDTHS if ef >= 20], refine_factor=2)
    found = {str(each): distances_for(curve, each) for each in (0.9, 0.95, 0.98)}
    return found | {"0.99, refined": distances_for(refined, 0.99)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.query_cost", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="where to keep the datasets")
    add("--workload", choices=WORKLOADS, default="real")
    add("--indexes", nargs="*", default=INDEXES)
    add("--rows", type=int, help="fewer than the workload's")
    add("--partitions", type=int, help="instead of each type's default")
    add("--backend", default="jit")
    add("--queries", type=int, default=500)
    args = parser.parse_args()
    workload = replace(WORKLOADS[args.workload], folder=args.folder)
    workload = replace(workload, rows=args.rows or workload.rows)
    workload.ensure_written()
    for name in args.indexes:
        figures = measure(workload, name, args.backend, args.partitions, args.queries)
        if name.endswith("IVF_HNSW_SQ"):
            figures["distances"] = distances(workload)
        print(name, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
