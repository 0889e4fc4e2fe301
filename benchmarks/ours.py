"""Our own contenders, and the ceiling that reading sets for them."""

import os
from contextlib import nullcontext

import numpy as np

import lance_cuvs
from benchmarks.run import Outcome
from benchmarks.workloads import Workload
from lance_cuvs.run.lanes import Lanes
from lance_cuvs.source import Source, Span, split


def build(workload: Workload, out: str, *, backend: str, pages: bool = True) -> Outcome:
    os.environ["LANCE_CUVS_READ_PAGES"] = str(int(pages))
    training = lance_cuvs.train_ivf_pq(
        workload.uri, "vector", metric_type=workload.metric, backend=backend, **workload.sizes
    )
    artifact = lance_cuvs.build_ivf_pq_artifact(
        workload.uri, "vector", training=training, artifact_uri=out, backend=backend
    )
    trained, built = training.report.seconds, artifact.report.seconds
    stages = {
        "sample": trained["sample"],
        "train": sum(seconds for stage, seconds in trained.items() if stage.startswith("train")),
        "encode": built["encode"],
    }
    return Outcome(stages, index_options=artifact.index_options())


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

    def read(span: Span, buffer: np.ndarray) -> int:
        return sum(batch.rows for batch in source.read(span, buffer))

    spans = split((span for shard in source.shards(1 << 20) for span in shard), shape[0])
    with Lanes(16, lambda: nullcontext(np.empty(shape, np.float32))) as lanes:
        assert sum(lanes.map(read, spans)) == workload.rows
    return Outcome()
