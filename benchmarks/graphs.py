"""Our graphs beside Lance's: recall@10 where searches compute equally many distances.

Fails where a backend is more than 0.01 below the mean of three of Lance's builds, which have no
seed, at any `ef` of Lance's searches. Lance counts the distances, so load changes nothing.
"""

import argparse
import json
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs
from benchmarks.distributions import SETS
from benchmarks.recall import ALLOWED, LANCE_BUILDS, each_case, suite_parser, true_neighbours
from lance_cuvs.numerics.arrays import to_lists
from lance_cuvs.runtime.device import usable_cores

LANCES_WIDTHS, _OUR_WIDTHS = (15, 40, 100), (10, 14, 20, 28, 40, 56, 80, 112, 160, 256)
Curve = np.ndarray
"""Rows of the distances a query and the recall, for rising `ef`."""
Hits = Callable[[int, np.ndarray], int]
"""Counts the true neighbours among the row ids that were found for a query, given by number."""


def curve_of(
    uri: str,
    queries: np.ndarray,
    hits: Hits,
    widths: Iterable[int],
    until: float = np.inf,
    **settings: int,
) -> Curve:
    """Search at each `ef`, until a query computes more distances than `until`."""
    dataset, points = lance.dataset(uri), []

    def search(ef: int, at: int) -> tuple[int, float]:
        counts, nearest = [], {"column": "vector", "q": queries[at], "k": 10, "ef": ef, **settings}
        found = dataset.scanner(
            ["_distance"], with_row_id=True, nearest=nearest,
            scan_stats_callback=lambda stats: counts.append(stats.index_comparisons),
        ).to_table()  # fmt: skip
        return sum(counts), hits(at, found["_rowid"].to_numpy()) / 10

    with ThreadPoolExecutor(usable_cores()) as pool:
        for ef in widths:
            points.append(np.mean([*pool.map(partial(search, ef), range(len(queries)))], axis=0))
            if points[-1][0] > until:
                break
    return np.array(points)


def distances_for(curve: Curve, recall: float) -> float:
    """Interpolate, by the logarithms of the distances and of the share that is missed."""
    found = -np.log(1 - np.maximum.accumulate(curve[:, 1]) + 1e-9)
    return float(np.exp(np.interp(-np.log(1 - recall), found, np.log(curve[:, 0]), right=np.nan)))


def lead(ours: Curve, lances: Curve) -> float:
    """Return the least by which our recall is above Lance's, at equal distances."""
    distances = np.maximum(lances[:, 0], ours[0, 0])  # no search of ours may be as short
    return float((np.interp(distances, *ours.T) - np.interp(distances, *lances.T)).min())


def hits_with_ties(queries: np.ndarray, rows: np.ndarray, metric: str) -> Hits:
    rows, queries = rows.astype(np.float64), queries.astype(np.float64)

    def costs(at: int, found: np.ndarray) -> np.ndarray:
        if metric == "l2":
            return np.square(rows[found] - queries[at]).sum(axis=1)
        lengths = np.linalg.norm(rows[found], axis=1) if metric == "cosine" else 1
        return -(rows[found] * queries[at]).sum(axis=1) / lengths

    true = true_neighbours(queries, rows, metric)
    limits = [costs(at, each).max() for at, each in enumerate(true)]
    return lambda at, found: int((costs(at, found) <= limits[at]).sum())


def measure(args: argparse.Namespace, name: str, metric: str) -> dict[str, float]:
    warnings.simplefilter("ignore", lance_cuvs.QualityWarning)
    queries, rows = SETS[name].split(args.folder)
    queries, leads = queries[: args.queries], {}
    kept = args.folder / f"lance-{lance.__version__}-graphs-{name}-{metric}-{len(queries)}.json"
    with tempfile.TemporaryDirectory() as uri:
        dataset = lance.write_dataset(pa.table({"vector": to_lists(rows)}), uri)
        searched = partial(curve_of, uri, queries, hits_with_ties(queries, rows, metric))
        # With whole vectors, only the graphs differ.
        if not kept.exists():
            curves = []
            for _ in range(LANCE_BUILDS):
                dataset.create_index(
                    "vector", "IVF_HNSW_FLAT", metric=metric, num_partitions=1, replace=True
                )
                curves.append(searched(LANCES_WIDTHS).tolist())
            kept.write_text(json.dumps(curves))
        lances = np.mean(json.loads(kept.read_text()), axis=0)
        for backend in args.backends:
            lance_cuvs.maintain_index(
                uri, index_type="IVF_HNSW_FLAT", metric_type=metric, num_partitions=1,
                seed=args.seed, backend=backend, rebuild=True,
                commit=lance.LanceDataset.commit_existing_index_segments,
            )  # fmt: skip
            leads[backend] = lead(searched(_OUR_WIDTHS, until=lances[-1, 0]), lances)
    return leads


def main() -> None:
    parser = suite_parser("graphs", __doc__)
    parser.add_argument("--queries", type=int, default=500)
    args, faults = parser.parse_args(), []
    print(f"The least lead in recall@10 over Lance's searches with ef of {LANCES_WIDTHS}")
    for name, metric, leads in each_case(args, measure):
        shown = (f"{backend} {each:+.3f}" for backend, each in leads.items())
        print(f"{name:18} {metric:6}", *shown, sep="  ", flush=True)
        faults += [f"{name}, {metric}: {who}" for who in leads if leads[who] < -ALLOWED]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
