"""IVF_PQ's recall@10, as Lance searches it, beside the mean of three of Lance's own builds.

Fails where a backend is more than 0.01 below Lance, or search codes are that far below the nearest.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs
from benchmarks.distributions import MADE_UP, SETS, TOKENS, VectorSet
from lance_cuvs.numerics.arrays import to_lists

METRICS = ["l2", "cosine", "dot"]
ALLOWED = 0.01
LANCE_BUILDS, _REFINE_FACTOR = 3, 5
Recalls = dict[str, list[float]]
"""For each builder: without refining, and with."""


def true_neighbours(queries: np.ndarray, rows: np.ndarray, metric: str) -> np.ndarray:
    """In float64."""
    rows = rows.astype(np.float64)
    squares, best = np.vecdot(rows, rows), []
    for some in np.array_split(queries, 10):
        scores = some @ rows.T
        if metric == "l2":
            scores -= squares / 2
        elif metric == "cosine":
            scores /= np.sqrt(squares)
        best.append(np.argpartition(scores, -10, axis=1)[:, -10:].copy())
    return np.concatenate(best)


class Case:
    """A set under a metric, written to `uri`."""

    def __init__(self, vectors: VectorSet, metric: str, folder: Path, uri: str) -> None:
        self._set, self.metric, self.uri = vectors, metric, uri
        self.queries, rows = vectors.split(folder)
        self._truth = true_neighbours(self.queries, rows, metric)
        self._sizes = {
            "num_partitions": vectors.num_partitions,
            "num_sub_vectors": vectors.num_sub_vectors,
        }
        lance.write_dataset(pa.table({"vector": to_lists(rows)}), uri)

    def by_lance(self) -> list[float]:
        recalls = []
        for _ in range(LANCE_BUILDS):
            lance.dataset(self.uri).create_index(
                "vector", "IVF_PQ", metric=self.metric, replace=True, **self._sizes
            )
            recalls.append(self.recalls())
        return np.mean(recalls, axis=0).tolist()

    def by_us(self, backend: str, **options: object) -> list[float]:
        self.build(backend, **options)
        return self.recalls()

    def build(self, backend: str, **options: object) -> lance_cuvs.Segment:
        dataset = lance.dataset(self.uri)
        segment = lance_cuvs.build_segment(
            dataset, "vector", metric_type=self.metric, backend=backend, **self._sizes, **options
        )
        dataset.commit_existing_index_segments(**segment.commit_options(dataset))
        return segment

    def recalls(self, nprobes: int | None = None) -> list[float]:
        dataset, recalls = lance.dataset(self.uri), []
        nprobes = nprobes or self._set.nprobes_for(self.metric)
        nearest = {"column": "vector", "q": self.queries, "k": 10, "nprobes": nprobes}
        for factor in (None, _REFINE_FACTOR):
            found = dataset.to_table(
                columns=["_distance"], with_row_id=True, nearest=nearest | {"refine_factor": factor}
            )
            wanted = self._truth[found["query_index"].to_numpy()]
            recalls.append((wanted == found["_rowid"].to_numpy()[:, None]).sum() / self._truth.size)
        return recalls


def measure(args: argparse.Namespace, name: str, metric: str) -> Recalls:
    warnings.simplefilter("ignore", lance_cuvs.QualityWarning)
    kept = args.folder / f"lance-{lance.__version__}-{name}-{metric}.json"
    with tempfile.TemporaryDirectory() as scratch:
        case = Case(SETS[name], metric, args.folder, scratch)
        if not kept.exists():
            kept.write_text(json.dumps(case.by_lance()))
        recalls = {"lance": json.loads(kept.read_text())}
        for backend in args.backends:
            recalls[backend] = case.by_us(backend, seed=args.seed)
        for backend in args.search_backends:
            recalls[f"{backend}-search"] = case.by_us(backend, seed=args.seed, codes="search")
    return recalls


def shortfalls(recalls: Recalls) -> list[str]:
    """Search codes are held to the same backend's nearest codes as well."""
    found = []
    for name, ours in recalls.items():
        for rival in {"lance", name.removesuffix("-search")} & recalls.keys():
            if (gap := np.subtract(recalls[rival], ours).max()) > ALLOWED:
                found.append(f"{name} is {gap:.3f} below {rival}")
    return sorted(found)


def suite_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the options that `each_case` needs."""
    parser = argparse.ArgumentParser(f"python -m benchmarks.{module}", description=description)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="keeps the downloads and Lance's figures")
    add("--sets", nargs="+", choices=SETS, default=[each.name for each in MADE_UP + TOKENS])
    add("--metrics", nargs="+", choices=METRICS, default=METRICS)
    add("--backends", nargs="*", default=["cpu"])
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=1, help="how many cases run at once")
    return parser


def each_case(
    args: argparse.Namespace, measure: Callable[[argparse.Namespace, str, str], dict]
) -> Iterator[tuple[str, str, dict]]:
    """Yield each set's name and metric, with what another process measured for them."""
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.sets:
        SETS[name].vectors(args.folder)  # each download happens once
    names, metrics = zip(*product(args.sets, args.metrics), strict=True)
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        measured = pool.map(partial(measure, args), names, metrics)
        yield from zip(names, metrics, measured, strict=True)


def main() -> None:
    parser = suite_parser("recall", __doc__)
    parser.add_argument(
        "--search-backends", nargs="*", default=[], help="these also build with search codes"
    )
    args, faults = parser.parse_args(), []
    print(f"Recall@10, and in brackets with refine_factor={_REFINE_FACTOR}")
    for name, metric, recalls in each_case(args, measure):
        shown = (f"{who} {each[0]:.3f} ({each[1]:.3f})" for who, each in recalls.items())
        print(f"{name:18} {metric:6}", *shown, sep="  ", flush=True)
        faults += [f"{name}, {metric}: {each}" for each in shortfalls(recalls)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
