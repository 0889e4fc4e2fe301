"""Time updates against Lance's `optimize_indices`, and queries over 30 nights of them."""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs
from benchmarks.ours import shown
from benchmarks.workloads import WORKLOADS, Workload, draw, on_host, query_ms


@contextmanager
def copy_of(uri: str) -> Iterator[lance.LanceDataset]:
    """Lance never changes a file, so links will do."""
    with tempfile.TemporaryDirectory(dir=Path(uri).parent) as scratch:
        skipped = shutil.ignore_patterns("latest_version_hint.json")
        copy = shutil.copytree(uri, f"{scratch}/copy.lance", ignore=skipped, copy_function=os.link)
        yield lance.dataset(copy)


def commit(dataset: lance.LanceDataset, segment: lance_cuvs.Segment | None) -> None:
    if segment is not None:
        dataset.commit_existing_index_segments(**segment.commit_options(dataset))


def build(dataset: lance.LanceDataset, workload: Workload, backend: str) -> None:
    options = {"index_type": workload.index_type, "metric_type": workload.metric, **workload.sizes}
    commit(dataset, lance_cuvs.build_segment(dataset, "vector", backend=backend, **options))


def append(dataset: lance.LanceDataset, workload: Workload, night: int) -> None:
    rows = on_host(draw(workload.rows // 100, workload.dimension, workload.rows + night))
    vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), workload.dimension)
    dataset.insert(pa.table({"vector": vectors}))


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def update(uri: str, backend: str, max_segments: int = 3) -> dict[str, float]:
    """From opening the dataset to the commit."""
    started, dataset = time.perf_counter(), lance.dataset(uri)
    segment = lance_cuvs.update_segment(dataset, backend=backend, max_segments=max_segments)
    commit(dataset, segment)
    stages = segment.report.seconds if segment else {}
    shown = {name: stages[name] for name in ("prepare", "encode", "write") if name in stages}
    return {"seconds": time.perf_counter() - started, **shown}


def one_update(uri: str, workload: Workload, backend: str, rounds: int) -> None:
    """The first round only warms up."""
    contenders = {
        "ours": lambda uri: update(uri, backend),
        "lance": lambda uri: {"seconds": seconds(lance.dataset(uri).optimize.optimize_indices)},
        "describe": lambda uri: {"seconds": seconds(lance_cuvs.describe_index, uri)},
    }
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in (*contenders, "idle")}
    with copy_of(uri) as appended:
        append(appended, workload, 0)
        for _ in range(rounds + 1):
            for name, work in contenders.items():
                with copy_of(appended.uri) as dataset:
                    runs[name].append(work(dataset.uri))
                    if name == "ours":
                        runs["idle"].append(update(dataset.uri, backend))
    for name, (_, *timed) in runs.items():
        print(f"{workload.name}/{name}: {shown(timed)}", flush=True)


def nights(uri: str, workload: Workload, args: argparse.Namespace) -> None:
    """The same rows go to three tables: left as they come, compacted, and kept to one segment."""
    with copy_of(uri) as plain, copy_of(uri) as compacted, copy_of(uri) as single:
        for night in range(1, args.nights + 1):
            for dataset in (plain, compacted, single):
                append(dataset, workload, night)
            figures = update(plain.uri, args.backend)
            figures["single_seconds"] = update(single.uri, args.backend, max_segments=1)["seconds"]
            update(compacted.uri, args.backend)
            lance.dataset(compacted.uri).optimize.compact_files()
            with copy_of(plain.uri) as fresh:
                build(fresh, workload, args.backend)
                kept = [lance.dataset(each.uri) for each in (plain, compacted, single)]
                fresh_ms, *times = compared_ms(workload, args.ef, fresh, *kept)
            figures |= {
                "segments": len(kept[0].describe_indices()[0].segments),
                "fresh_ms": fresh_ms,
            }
            for name, ms in zip(("ratio", "compacted_ratio", "single_ratio"), times, strict=True):
                figures[name] = ms / fresh_ms
            print(f"{workload.name}/night {night}: {shown([figures])}", flush=True)


def compared_ms(workload: Workload, ef: int | None, *datasets: lance.LanceDataset) -> list[float]:
    """Median warm queries, taking turns so that the machine's moods touch each alike."""
    queries, settings = workload.queries()[:100], {"ef": ef} if ef else {}
    _, times = (
        [[query_ms(each, query, **settings) for each in datasets] for query in queries]
        for _ in range(2)
    )
    return np.median(times, axis=0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.upkeep", description=__doc__)
    add = parser.add_argument
    add("--workload", choices=WORKLOADS.keys() - {"real"}, default="small")
    add("--index-type", default="IVF_PQ")
    add("--ef", type=int, help="of the queries, for a type with graphs")
    add("--backend", default="cpu")
    add("--rounds", type=int, default=5, help="of one update, of 1%% of the rows")
    add("--nights", type=int, default=30)
    add("--folder", type=Path, required=True, help="keeps the datasets between runs")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    workload = replace(WORKLOADS[args.workload], folder=args.folder, index_type=args.index_type)
    workload.ensure_written()
    with copy_of(workload.uri) as dataset:
        build(dataset, workload, args.backend)
        if args.rounds:
            one_update(dataset.uri, workload, args.backend, args.rounds)
        nights(dataset.uri, workload, args)


if __name__ == "__main__":
    main()
