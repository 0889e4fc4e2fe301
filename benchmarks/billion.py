"""Builds of very long tables. A few data files are hard-linked many times, so their rows repeat,
and come from the page cache. The codes and the segment need their full room on the disk."""

import argparse
import json
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import lance
from lance.fragment import FragmentMetadata

from benchmarks.__main__ import apart
from benchmarks.ours import build_and_commit, shown
from benchmarks.run import peak_memory
from benchmarks.workloads import WORKLOADS, Workload

_DISK_BLOCK, _DISK_BLOCKS = 8 << 20, 512


def linked(original: str, uri: Path, times: int) -> lance.LanceDataset:
    """Make a table at `uri` that holds the rows of a local one so many times."""
    dataset, copies = lance.dataset(original), []
    (uri / "data").mkdir(parents=True)
    for copy in range(times):
        for fragment in dataset.get_fragments():
            described = fragment.metadata.to_json() | {"id": 0}
            for file in described["files"]:
                name = f"{copy}-{file['path']}"
                os.link(Path(original, "data", file["path"]), uri / "data" / name)
                file["path"] = name
            copies.append(FragmentMetadata.from_json(json.dumps(described)))
    return lance.LanceDataset.commit(uri, lance.LanceOperation.Overwrite(dataset.schema, copies))


def build(workload: Workload, times: int, backend: str) -> dict[str, float]:
    uri, figures = workload.folder / "linked.lance", dict[str, float]()
    shutil.rmtree(uri, ignore_errors=True)
    try:
        # A first build loads the libraries and the kernels.
        build_and_commit(lance.dataset(workload.uri), workload, backend=backend)
        workload.drop_index()
        dataset = linked(workload.uri, uri, times)
        with peak_memory(figures, on_gpu=backend != "cpu"):
            started = time.perf_counter()
            figures |= build_and_commit(
                dataset, workload, backend=backend, num_partitions=None, progress=True
            )
            figures["seconds"] = time.perf_counter() - started
        indexed = dataset.stats.index_stats("vector_idx")["num_indexed_rows"]
        assert indexed == times * workload.rows
        figures["write_ns_a_row"] = 1e9 * figures["write"] / indexed
    finally:
        shutil.rmtree(uri, ignore_errors=True)
    return figures


def disk_rate(folder: Path) -> float:
    """The bytes a second that one file takes, until they are on the disk."""
    block, path, started = os.urandom(_DISK_BLOCK), folder / "rate", time.perf_counter()
    with open(path, "wb") as file:
        file.writelines([block] * _DISK_BLOCKS)
        os.fsync(file.fileno())
    seconds = time.perf_counter() - started
    path.unlink()
    return _DISK_BLOCK * _DISK_BLOCKS / seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.billion", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="where to keep the datasets")
    add("--workload", choices=WORKLOADS, default="deep-part")
    add("--times", type=int, nargs="+", default=[1, 12, 125], help="how often the rows repeat")
    add("--backend", default="jit")
    args = parser.parse_args()
    workload = replace(WORKLOADS[args.workload], folder=args.folder.resolve())
    workload.ensure_written()
    print(f"The disk writes {disk_rate(workload.folder) / 1e9:.2f} GB/s.", flush=True)
    for times in args.times:
        figures = apart(build, workload, times, args.backend)
        print(f"{times * workload.rows:,} rows: {shown([figures])}", flush=True)


if __name__ == "__main__":
    main()
