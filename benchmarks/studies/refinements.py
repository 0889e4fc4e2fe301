"""What training's two refinements each gain, as recall@10 at an equal query cost.

The cost of a search is the share of the rows in its probed partitions. A build without one
refinement is searched with several `nprobes`, and its recall is interpolated at the cost that the
full build has with the set's own `nprobes`.
"""

import argparse
import tempfile
import warnings
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from unittest import mock

import lance
import numpy as np

import lance_cuvs
from benchmarks.distributions import MADE_UP, SETS, TOKENS, VectorSet
from benchmarks.recall import METRICS, Case

WITHOUT = {
    "hubs": mock.patch("lance_cuvs.training.hubs.poll", lambda *_: None),
    "weights": mock.patch("lance_cuvs.training.weighting._FEWEST_ROWS_PER_CODEWORD", 1 << 40),
}


def curve(case: Case, vectors: VectorSet, backend: str, seed: int) -> np.ndarray:
    """Rows of the cost, the recall and the refined recall, for half, one and twice the probes."""
    dataset = lance.dataset(case.uri)
    segment = case.build(backend, seed=seed)
    centroids, queries = segment.training.to_model().centroids, case.queries
    if case.metric == "cosine":
        queries = queries / np.linalg.norm(queries, axis=1, keepdims=True)
    offsets = 0 if case.metric == "dot" else np.vecdot(centroids, centroids) / 2
    order = np.argsort(offsets - queries @ centroids.T, axis=1)
    costs = np.array(segment.report.partition_sizes)[order].cumsum(axis=1).mean(axis=0)
    costs /= dataset.count_rows()
    probes = vectors.nprobes // 2, vectors.nprobes, 2 * vectors.nprobes
    return np.array([[costs[each - 1], *case.recalls(each)] for each in probes])


def gains(case: Case, vectors: VectorSet, backend: str, seed: int) -> np.ndarray:
    """For each refinement, the recall and the refined recall that it gains."""
    curves = []
    for patch in (nullcontext(), *WITHOUT.values()):
        with patch:
            curves.append(curve(case, vectors, backend, seed))
    (_, (cost, *recalls), _), *others = curves
    at_that_cost = [
        [np.interp(np.log(cost), np.log(costs), each) for each in rest]
        for costs, *rest in map(np.transpose, others)
    ]
    return np.subtract(recalls, at_that_cost)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.studies.refinements", description=__doc__
    )
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="keeps the downloads")
    add("--sets", nargs="+", choices=SETS, default=[each.name for each in MADE_UP + TOKENS])
    add("--backend", default="cpu")
    add("--seeds", type=int, default=2)
    args = parser.parse_args()
    warnings.simplefilter("ignore", lance_cuvs.QualityWarning)
    print("Recall@10 gained at equal cost, and in brackets with refining")
    for name, metric in product(args.sets, METRICS):
        with tempfile.TemporaryDirectory() as scratch:
            case = Case(SETS[name], metric, args.folder, scratch)
            found = [gains(case, SETS[name], args.backend, seed) for seed in range(args.seeds)]
        shown = zip(WITHOUT, np.mean(found, axis=0), strict=True)
        words = (f"{step} {plain:+.3f} ({refined:+.3f})" for step, (plain, refined) in shown)
        print(f"{name:18} {metric:6}", *words, sep="  ", flush=True)


if __name__ == "__main__":
    main()
