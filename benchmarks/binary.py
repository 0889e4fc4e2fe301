"""Indexes of bits under hamming distance, ours beside Lance's: build time, and recall.

The bits are the signs of the other workloads' synthetic vectors. Graphs take up to 1,048,576 rows.
"""

import argparse
import os
import shutil
import time
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs
from benchmarks.graphs import curve_of
from benchmarks.ours import shown
from benchmarks.workloads import array_module, draw, on_host
from lance_cuvs.model.spec import ROWS_PER_PARTITION
from lance_cuvs.numerics.arrays import to_lists

_CHUNK = 1 << 17
_WIDTHS = (15, 20, 30, 80)


def drawn_bits(rows: int, bits: int, seed: int) -> np.ndarray:
    return on_host(array_module().packbits(draw(rows, bits, seed) > 0)).reshape(rows, -1)


def written(folder: Path, rows: int, bits: int) -> str:
    uri = folder / f"{rows}x{bits}-hamming.lance"
    if not uri.exists():
        chunks = (drawn_bits(min(_CHUNK, rows - at), bits, at + 1) for at in range(0, rows, _CHUNK))
        table = pa.table({"vector": pa.chunked_array([to_lists(each) for each in chunks])})
        lance.write_dataset(table, uri)
        os.sync()  # or the first timings would share the disk with this write
    return str(uri)


def build(uri: str, builder: str, index_type: str, partitions: int) -> dict[str, float]:
    dataset, stages = lance.dataset(uri), {}
    for index in dataset.describe_indices():
        dataset.drop_index(index.name)
    shutil.rmtree(Path(uri, "_indices"), ignore_errors=True)
    started = time.perf_counter()
    if builder == "lance":
        dataset.create_index("vector", index_type, metric="hamming", num_partitions=partitions)
    else:
        segment = lance_cuvs.build_segment(
            dataset, index_type=index_type, num_partitions=partitions, backend=builder
        )
        dataset.commit_existing_index_segments(**segment.commit_options(dataset))
        seconds = segment.training.report.seconds | segment.report.seconds
        names = ["sample", "train_ivf", "encode", "write", "link"]
        stages = {name: seconds[name] for name in names if name in seconds}
    return {"seconds": time.perf_counter() - started, **stages}


def flat_recall(uri: str, queries: np.ndarray) -> str:
    rows = lance_cuvs.evaluate_index(uri, queries, nprobes=[1, 4, 16]).to_pylist()
    said = "{recall:.3f} with {nprobes} probes in {milliseconds:.1f} ms"
    return ", ".join(said.format(**row) for row in rows)


def graph_recall(uri: str, queries: np.ndarray) -> str:
    """Recall by the distances that a search computes, as one `ef` costs more in a denser graph."""
    nearest = lance_cuvs.nearest_exact(uri, "vector", queries)
    limits = nearest["_distance"].to_numpy()[9::10]
    column = lance.dataset(uri).to_table()["vector"].combine_chunks()
    rows = column.flatten().to_numpy().reshape(len(column), -1)

    def hits(at: int, found: np.ndarray) -> int:
        return int((np.bitwise_count(rows[found] ^ queries[at]).sum(axis=1) <= limits[at]).sum())

    points = zip(_WIDTHS, *curve_of(uri, queries, hits, _WIDTHS).T, strict=True)
    return ", ".join(f"{recall:.3f} with ef {ef} in {cost:.0f}" for ef, cost, recall in points)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.binary", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="where to keep the datasets")
    add("--rows", type=int, default=10_000_000)
    add("--bits", type=int, default=1024)
    add("--index-type", choices=["IVF_FLAT", "IVF_HNSW_FLAT"], default="IVF_FLAT")
    add("--builders", nargs="*", default=["jit", "prebuilt", "lance"])
    add("--queries", type=int, default=1000)
    add("--rounds", type=int, default=3, help="of ours, after one to warm up")
    args = parser.parse_args()
    uri = written(args.folder.resolve(), args.rows, args.bits)
    partitions, recall = max(args.rows // ROWS_PER_PARTITION, 1), flat_recall
    if args.index_type == "IVF_HNSW_FLAT":
        partitions, recall = 1, graph_recall
    for builder in args.builders:
        rounds = 1 if builder == "lance" else 1 + args.rounds
        runs = [build(uri, builder, args.index_type, partitions) for _ in range(rounds)]
        queries = drawn_bits(args.queries, args.bits, 0)
        print(builder, shown(runs[1:] or runs), recall(uri, queries), flush=True)


if __name__ == "__main__":
    main()
