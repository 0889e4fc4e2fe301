"""Time whole processes that build once, with empty and with filled kernel caches."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.__main__ import own_process
from benchmarks.workloads import WORKLOADS, Workload

PROGRAM = """
import json, sys, time, lance
from lance_cuvs import build_segment
uri, backend, options = sys.argv[1:]
started = time.perf_counter()
dataset = lance.dataset(uri)
segment = build_segment(dataset, "vector", backend=backend, **json.loads(options))
dataset.commit_existing_index_segments(**segment.commit_options(dataset))
print(f"[{segment.report.backend} {time.perf_counter() - started:.2f} s, "
      f"{segment.training.report.seconds['start']:.2f} of them to start]", end="")
"""


def run(workload: Workload, backend: str, note: str = "") -> None:
    options = {"index_type": workload.index_type, "metric_type": workload.metric, **workload.sizes}
    started = time.perf_counter()
    calls = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, workload.uri, backend, json.dumps(options)], text=True
    )
    seconds = time.perf_counter() - started
    workload.drop_index()
    print(f"{workload.name}/{backend}{note}: {seconds:.2f} s {calls}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.start_up", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=["tiny", "small"])
    add("--backends", nargs="+", default=["jit", "prebuilt", "cpu", "auto"])
    add("--index-type", default="IVF_PQ")
    add("--folder", type=Path, required=True, help="where to keep the datasets")
    add("--first-run", action="store_true", help="begin with empty kernel caches")
    args = parser.parse_args()
    workloads = [
        replace(WORKLOADS[name], folder=args.folder.absolute(), index_type=args.index_type)
        for name in args.workloads
    ]
    with own_process() as process:
        list(process.map(Workload.ensure_written, workloads))
    with tempfile.TemporaryDirectory() as caches:
        if args.first_run:
            for name in ("LANCE_CUVS_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"):
                os.environ[name] = f"{caches}/{name}"
            for backend in [name for name in args.backends if name not in ("cpu", "auto")]:
                run(workloads[0], backend, ", first run")
        for workload in workloads:
            for backend in args.backends:
                run(workload, backend)


if __name__ == "__main__":
    main()
