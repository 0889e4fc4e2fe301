"""Our own contenders, and the ceiling that reading sets for them."""

import os
import statistics
import time
from contextlib import nullcontext
from typing import Any

import lance
import numpy as np

import lance_cuvs
from benchmarks.run import Outcome
from benchmarks.workloads import Workload
from lance_cuvs.lance_io.source import Source, Task
from lance_cuvs.runtime.lanes import Lanes

_SUMMED_OVER_THREADS = ("lanes_reading", "lanes_computing", "writing")
_LAST_STAGES = ("write", "link")


def index(
    workload: Workload,
    out: str,
    *,
    backend: str,
    pages: bool = True,
    codes: str = "nearest",
    is_named: bool = True,
) -> Outcome:
    """From the dataset to a committed index. Unless its type `is_named`, that is chosen."""
    os.environ["LANCE_CUVS_READ_PAGES"] = str(int(pages))
    options = {"backend": backend} | ({"codes": codes} if is_named else {"index_type": None})
    return Outcome(build_and_commit(lance.dataset(workload.uri), workload, **options), indexed=True)


def build_and_commit(
    dataset: lance.LanceDataset, workload: Workload, **options: Any
) -> dict[str, float]:
    """Index the dataset as the workload says, but for `options`. Return the stages' seconds."""
    usual = {"index_type": workload.index_type, "metric_type": workload.metric, **workload.sizes}
    segment = lance_cuvs.build_segment(dataset, "vector", **usual | options)
    started = time.perf_counter()
    dataset.commit_existing_index_segments(**segment.commit_options(dataset))
    stages = _stages(segment.training.report, segment.report)
    stages |= {name: each for name, each in segment.report.seconds.items() if name in _LAST_STAGES}
    return stages | {"commit": time.perf_counter() - started}


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    """The median of each figure that the first run has."""
    return {name: statistics.median(run[name] for run in runs if name in run) for name in runs[0]}


def shown(runs: list[dict[str, float]]) -> str:
    return " ".join(f"{name}={value:.4g}" for name, value in medians(runs).items())


def build(workload: Workload, out: str, *, backend: str) -> Outcome:
    """From the dataset to an artifact, which Lance then finalizes."""
    training = lance_cuvs.train_ivf_pq(
        workload.uri, "vector", metric_type=workload.metric, backend=backend, **workload.sizes
    )
    artifact = lance_cuvs.build_ivf_pq_artifact(
        workload.uri, "vector", training=training, artifact_uri=out, backend=backend
    )
    return Outcome(_stages(training.report, artifact.report), finalizing=artifact.index_options)


def _stages(trained: lance_cuvs.Report, built: lance_cuvs.Report) -> dict[str, float]:
    stages = {
        "read": trained.seconds.get("read", 0),
        "sample": trained.seconds["sample"],
        "train": trained.seconds["train_ivf"] + trained.seconds.get("train_pq", 0),
        "loss": trained.seconds.get("train_search", 0),
        "encode": built.seconds["encode"],
    }
    stages = {name: seconds for name, seconds in stages.items() if seconds}
    # These add up threads, and show what the lanes and the shards wait for.
    return stages | {name: built.seconds[name] for name in _SUMMED_OVER_THREADS}


def search(workload: Workload, out: str, *, backend: str) -> Outcome:
    queries = workload.queries()[:1000]
    lance_cuvs.nearest_exact(
        workload.uri, "vector", queries, metric_type=workload.metric, backend=backend
    )
    return Outcome()


def read_only(workload: Workload, out: str) -> Outcome:
    """One pass from the page cache into 16 reused buffers, with nothing uploaded or computed."""
    source = Source.open(workload.uri, "vector")
    shape = ((16 << 20) // (4 * workload.dimension), workload.dimension)

    def read(span: Task, buffer: np.ndarray) -> int:
        return sum(batch.rows for batch in source.read(span, buffer))

    spans = source.all_tasks(shape[0])
    with Lanes(16, lambda: nullcontext(np.empty(shape, np.float32))) as lanes:
        assert sum(lanes.map(read, spans)) == workload.rows
    return Outcome()
