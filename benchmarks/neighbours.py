"""Exact search: `nearest_exact` by its queries, and `knn_graph` beside torch's inexact `topk`.

Each table is the workload's. In `copies-N`, half of the rows are in groups of N near copies.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs
from benchmarks.ours import shown
from benchmarks.workloads import WORKLOADS, Workload, array_module, on_host
from lance_cuvs.numerics.arrays import to_lists

_K, _CHECKED = 10, 500
_NOISE = 1e-3
"""How far a near copy lies from its original, as a share of its length."""


def vectors_of(uri: str) -> np.ndarray:
    column = lance.dataset(uri).to_table()["vector"].combine_chunks()
    return column.flatten().to_numpy().reshape(len(column), -1)


def with_copies(workload: Workload, group: int) -> str:
    uri = workload.uri.replace(".lance", f"-copies-{group}.lance")
    if not Path(uri).exists():
        xp = array_module()
        rows = xp.array(vectors_of(workload.uri))
        copies = xp.asarray(np.random.default_rng(0).permutation(len(rows))[: len(rows) // 2])
        originals = rows[copies[xp.arange(len(copies)) // group * group]]
        size = _NOISE * xp.linalg.norm(originals, axis=1, keepdims=True) / rows.shape[1] ** 0.5
        rows[copies] = originals + size * xp.random.standard_normal(originals.shape)
        lance.write_dataset(pa.table({"vector": to_lists(on_host(rows))}), uri)
    return uri


def wrong_rows(rows: np.ndarray, asking: np.ndarray, found: np.ndarray, metric: str) -> int:
    """Count the rows whose neighbours are farther than float64's, by more than its rounding."""
    xp = array_module()
    points = xp.asarray(rows).astype(xp.float64)
    if metric == "cosine":
        points /= xp.linalg.norm(points, axis=1, keepdims=True)
    squares, wrong = (points * points).sum(axis=1), 0
    for row, neighbours in zip(asking.tolist(), xp.asarray(found), strict=True):
        costs = squares + squares[row] - 2 * (points @ points[row])
        costs[row] = xp.inf
        wrong += int((costs < costs[neighbours].max() - 1e-12 * squares[row]).sum()) >= _K
    return wrong


def our_graph(uri: str, metric: str, backend: str) -> np.ndarray:
    edges = lance_cuvs.knn_graph(uri, k=_K, metric_type=metric, backend=backend).read_all()
    return edges["neighbor"].to_numpy().astype(np.int64).reshape(-1, _K)


def torch_graph(uri: str, metric: str) -> np.ndarray:
    """From the dataset, by float16 products of 2,048 rows at a time with all."""
    import torch

    assert metric == "cosine"
    rows = torch.nn.functional.normalize(torch.tensor(vectors_of(uri), device="cuda")).half()
    found = []
    for start in range(0, len(rows), 2048):
        scores = rows[start : start + 2048] @ rows.T
        scores.diagonal(start).fill_(-2)
        found.append(scores.topk(_K).indices)
    return torch.cat(found).cpu().numpy()


def timed(work: Callable[[], Any], rounds: int) -> tuple[float, Any]:
    runs = []
    for _ in range(rounds):
        started = time.perf_counter()
        result = work()
        runs.append(time.perf_counter() - started)
    return statistics.median(runs), result


def measure(
    uri: str, metric: str, contender: str, query_counts: list[int], rounds: int
) -> dict[str, float]:
    """The seconds for each count of queries and for the `graph`, and its `wrong` rows."""
    rows, figures = vectors_of(uri), {}
    order = np.random.default_rng(1).permutation(len(rows))
    if contender == "torch":
        import torch

        join, start = partial(torch_graph, uri, metric), torch.eye(64, device="cuda").half()
        (start @ start).topk(_K).indices.cpu()  # loads the kernels
    else:
        join = partial(our_graph, uri, metric, contender)
        search = partial(
            lance_cuvs.nearest_exact, uri, "vector", metric_type=metric, backend=contender
        )
        search(rows[:1000])  # loads the kernels
        for count in query_counts:
            figures[str(count)], _ = timed(partial(search, rows[order[:count]]), rounds)
    figures["graph"], found = timed(join, rounds)
    wrong = wrong_rows(rows, order[:_CHECKED], found[order[:_CHECKED]], metric)
    return figures | {"wrong": wrong, "checked": _CHECKED}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.neighbours", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="where to keep the datasets")
    add("--workload", choices=WORKLOADS, default="real", help="of one fragment")
    add("--contenders", nargs="*", default=["jit", "prebuilt", "torch"])
    add("--queries", nargs="*", type=int, default=[1000, 10_000, 100_000])
    add("--copies", nargs="*", type=int, default=[2, 200])
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    workload = replace(WORKLOADS[args.workload], folder=args.folder.resolve())
    workload.ensure_written()
    tables = {"plain": workload.uri} | {
        f"copies-{n}": with_copies(workload, n) for n in args.copies
    }
    for name, uri in tables.items():
        for contender in args.contenders:
            figures = measure(uri, workload.metric, contender, args.queries, args.rounds)
            print(name, contender, shown([figures]), flush=True)


if __name__ == "__main__":
    main()
