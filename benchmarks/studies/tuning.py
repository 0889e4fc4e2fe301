"""Time `tune`, then build each of its rows and measure it on queries that it never saw."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import lance

import lance_cuvs
from benchmarks.workloads import WORKLOADS

_BUILT_BY = ("index_type", "num_partitions", "num_sub_vectors", "num_bits", "codes")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.tuning", description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="keeps the datasets")
    parser.add_argument("--workload", choices=WORKLOADS, default="small")
    parser.add_argument("--target-recall", type=float, default=0.9)
    parser.add_argument("--max-rows", type=int)
    args = parser.parse_args()
    workload = replace(WORKLOADS[args.workload], folder=args.folder.absolute())
    workload.ensure_written()
    asked = {"column": "vector", "metric_type": workload.metric}

    started = time.perf_counter()
    table = lance_cuvs.tune(
        workload.uri, target_recall=args.target_recall, max_rows=args.max_rows, **asked
    )
    print(f"tune took {time.perf_counter() - started:.1f} s", flush=True)
    for row in table.to_pylist():
        dataset, sizes = lance.dataset(workload.uri), {name: row[name] for name in _BUILT_BY}
        segment = lance_cuvs.build_segment(dataset, **asked, **sizes)
        dataset.commit_existing_index_segments(**segment.commit_options(dataset))
        settings = {name: row[name] for name in ("nprobes", "refine_factor")}
        print(
            *sizes.values(), *settings.values(), f"{row['bytes_per_row']} bytes:",
            f"recall {row['recall']:.3f}, built {workload.recall(**settings):.3f};",
            f"{row['milliseconds']:.1f} ms, built {workload.warm_query_ms(**settings):.1f}",
            flush=True,
        )  # fmt: skip
        workload.drop_index()


if __name__ == "__main__":
    main()
