"""What a rebuild gains over an update, beside what `describe_index` said of the table.

It takes `real.npy`, which `embed` writes: embeddings in the order of the packages they are from.
"""

import argparse
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs
from benchmarks.upkeep import commit, shown

Case = tuple[str, np.ndarray, np.ndarray]
_QUERIES = 2000


def cases(vectors: np.ndarray, rows: int) -> Iterator[Case]:
    """A name, the rows that are indexed first, and those that are added."""
    rng = np.random.default_rng(0)
    shuffled, added = rng.permutation(vectors), 3 * rows // 10
    old, like = shuffled[:rows], shuffled[rows:]
    yield "alike", old, like[:added]
    for start in (0, rows // 2, rows, 2 * rows):
        for count in (added // 3, added):
            new = vectors[start + rows :][:count]
            yield f"later packages, from row {start}", vectors[start:][:rows], new
    direction = rng.standard_normal(vectors.shape[1], np.float32)
    for length in (0.3, 0.6):
        shift = length * direction / np.linalg.norm(direction)
        yield f"shifted by {length}", old, like[:added] + shift
    for count in (added // 30, added // 3):
        yield "another embedding", old, np.roll(like[:count], 1, axis=1)
    for growth in (2, 3):
        yield "alike", old[: rows // 2], shuffled[rows // 2 : growth * rows // 2]


def table(vectors: np.ndarray) -> pa.Table:
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    return pa.table({"vector": column})


def compare(case: Case, index_type: str, args: argparse.Namespace) -> None:
    name, old, new = case
    running = {"backend": args.backend}

    def build(rows: int) -> None:
        options = {"index_type": index_type, "num_partitions": rows // args.partition_size}
        segment = lance_cuvs.build_segment(
            dataset, "vector", metric_type="cosine", **options, **running
        )
        commit(dataset, segment)

    def search(prefix: str) -> dict[str, float]:
        (score,) = lance_cuvs.evaluate_index(
            dataset, nprobes=args.nprobes, num_queries=_QUERIES, **running
        ).to_pylist()
        return {f"{prefix}_recall": score["recall"], f"{prefix}_ms": score["milliseconds"]}

    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        dataset = lance.write_dataset(table(old), scratch)
        build(len(old))
        dataset.insert(table(new))
        said = lance_cuvs.describe_index(dataset)
        commit(dataset, lance_cuvs.update_segment(dataset, **running))
        figures = {"share": len(new) / len(dataset), "drift": said.drift or 0, **search("updated")}
        figures["skew"] = lance_cuvs.describe_index(dataset).skew or 0
        # The same number of partitions, so that as many rows are scanned.
        build(len(old))
        figures |= search("rebuilt")
    figures["gain"] = figures["rebuilt_recall"] - figures["updated_recall"]
    print(f"{index_type} {name}: {said.advice} {shown(figures)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.drift", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="where real.npy is")
    add("--index-types", nargs="+", default=["IVF_PQ", "IVF_RQ"])
    add("--backend", default="jit")
    add("--rows", type=int, default=300_000, help="at the first build")
    add("--partition-size", type=int, default=1000)
    add("--nprobes", type=int, default=16)
    args = parser.parse_args()
    warnings.simplefilter("ignore", lance_cuvs.QualityWarning)
    for case in cases(np.load(args.folder / "real.npy"), args.rows):
        for index_type in args.index_types:
            compare(case, index_type, args)


if __name__ == "__main__":
    main()
