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
from benchmarks.ours import shown
from benchmarks.upkeep import commit

Case = tuple[str, np.ndarray, np.ndarray]
_QUERIES = 2000


def cases(vectors: np.ndarray, rows: int) -> Iterator[Case]:
    """A name, the rows that are indexed first, and those that are added."""
    rng = np.random.default_rng(0)
    shuffled, added = rng.permutation(vectors), 3 * rows // 10
    old, like = shuffled[:rows], shuffled[rows:]
    yield "alike", old, like[:added]
    for start in (0, rows, 2 * rows):
        for count in (added // 3, added):
            new = vectors[start + rows :][:count]
            yield f"later packages, from row {start}", vectors[start:][:rows], new
    direction = rng.standard_normal(vectors.shape[1], np.float32)
    for length in (0.3, 0.6):
        shift = length * direction / np.linalg.norm(direction)
        yield f"shifted by {length}", old, like[:added] + shift
    for count in (added // 30, added // 3, added):
        yield "another embedding", old, np.roll(like[:count], 1, axis=1)


def table(vectors: np.ndarray) -> pa.Table:
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    return pa.table({"vector": column})


def build(dataset: lance.LanceDataset, args: argparse.Namespace, **sizes: int) -> None:
    options = {"index_type": args.index_type, "metric_type": "cosine", "backend": args.backend}
    commit(dataset, lance_cuvs.build_segment(dataset, "vector", **options, **sizes))


def update(dataset: lance.LanceDataset, args: argparse.Namespace) -> None:
    commit(dataset, lance_cuvs.update_segment(dataset, max_segments=1, backend=args.backend))


def drift(case: Case, args: argparse.Namespace) -> None:
    """Recall at equal partitions and probes, for queries like any row and like the new ones."""
    name, old, new = case
    held_out = np.random.default_rng(1).choice(len(new), _QUERIES // 2, replace=False)
    queries, new, count = new[held_out], np.delete(new, held_out, axis=0), len(old) // 1000

    def measures() -> np.ndarray:
        search = {"nprobes": args.nprobes, "num_queries": _QUERIES, "backend": args.backend}
        tables = (lance_cuvs.evaluate_index(dataset, each, **search) for each in (None, queries))
        recalls = [each["recall"][0].as_py() for each in tables]
        return np.array([*recalls, lance_cuvs.describe_index(dataset).skew])

    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        dataset = lance.write_dataset(table(old), scratch)
        build(dataset, args, num_partitions=count)
        dataset.insert(table(new))
        said = lance_cuvs.describe_index(dataset)
        update(dataset, args)
        updated = measures()
        build(dataset, args, num_partitions=count)
        gains = dict(zip(("gain", "gain_on_new", "skew_change"), measures() - updated, strict=True))
    figures = {"share": len(new) / (len(old) + len(new)), "drift": said.drift, "recall": updated[0]}
    print(f"{name}: {said.advice} {shown([figures | gains])}", flush=True)


def growth(vectors: np.ndarray, factor: int, args: argparse.Namespace) -> None:
    """The time of a search that reaches one recall, with the default partitions then and now."""

    def milliseconds() -> float:
        search = {"nprobes": (2, 4, 8, 16, 32), "refine_factor": 5, "backend": args.backend}
        curve = lance_cuvs.evaluate_index(dataset, **search)
        return float(np.interp(0.85, curve["recall"], curve["milliseconds"]))

    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        old, new = np.split(vectors, [len(vectors) // factor])
        dataset = lance.write_dataset(table(old), scratch)
        build(dataset, args)
        dataset.insert(table(new))
        update(dataset, args)
        updated = milliseconds()
        build(dataset, args)
        figures = {"updated_ms": updated, "rebuilt_ms": milliseconds()}
    print(f"grown {factor} times: {shown([figures])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.studies.drift", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="where real.npy is")
    add("--index-type", default="IVF_PQ")
    add("--backend", default="jit")
    add("--rows", type=int, default=300_000, help="at the first build")
    add("--nprobes", type=int, default=8)
    args = parser.parse_args()
    warnings.simplefilter("ignore", lance_cuvs.QualityWarning)
    vectors = np.load(args.folder / "real.npy")
    for case in cases(vectors, args.rows):
        drift(case, args)
    for factor in (2, 3, 8):
        growth(np.random.default_rng(0).permutation(vectors), factor, args)


if __name__ == "__main__":
    main()
