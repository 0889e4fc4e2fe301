"""Index real embeddings, and compare the recall with Lance's own builds.

By default these are the 50,257 x 768 token embeddings of OpenAI's GPT-2, downloaded from the
Hugging Face model openai-community/gpt2 (needs `huggingface_hub` and `safetensors`).
"""

import argparse
import statistics
import tempfile
import time

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs


def gpt2_token_embeddings() -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download("openai-community/gpt2", "model.safetensors"), "np") as weights:
        return weights.get_tensor("wte.weight")


def true_neighbours(vectors: np.ndarray, rows: np.ndarray, metric: str) -> np.ndarray:
    """The ten nearest other rows of each of `rows`, in float64."""
    vectors = vectors.astype(np.float64)
    squares = np.square(vectors).sum(axis=1)
    scores = vectors[rows] @ vectors.T
    if metric == "l2":
        scores -= squares / 2
    elif metric == "cosine":
        scores /= np.sqrt(squares)
    scores[np.arange(len(rows)), rows] = -np.inf
    return np.argpartition(scores, -10, axis=1)[:, -10:]


def recall(
    uri: str, vectors: np.ndarray, rows: np.ndarray, truth: np.ndarray, nprobes: int
) -> float:
    nearest = {"column": "vector", "q": vectors[rows], "k": 11, "nprobes": nprobes}
    found = lance.dataset(uri).to_table(columns=["id", "_distance"], nearest=nearest)
    queries, ids, hits = found["query_index"].to_numpy(), found["id"].to_numpy(), 0
    for query, row in enumerate(rows):
        others = ids[(queries == query) & (ids != row)]
        hits += np.isin(others[:10], truth[query]).sum()
    return hits / truth.size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--npy", help="a local (rows, dimension) array to index instead")
    parser.add_argument("--metrics", nargs="+", default=["l2", "cosine", "dot"], type=str.lower)
    parser.add_argument("--backends", nargs="*", default=["auto"])
    parser.add_argument("--lance-builds", type=int, default=3)
    parser.add_argument("--num-partitions", type=int, default=128)
    parser.add_argument("--num-sub-vectors", type=int, default=96)
    parser.add_argument("--nprobes", type=int, default=16)
    parser.add_argument("--queries", type=int, default=2000)
    args = parser.parse_args()

    vectors = np.load(args.npy) if args.npy else gpt2_token_embeddings()
    rows = np.random.default_rng(0).permutation(len(vectors))[: args.queries]
    sizes = {"num_partitions": args.num_partitions, "num_sub_vectors": args.num_sub_vectors}
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    with tempfile.TemporaryDirectory() as folder:
        uri = f"{folder}/embeddings.lance"
        lance.write_dataset(pa.table({"id": np.arange(len(vectors)), "vector": column}), uri)
        for metric in args.metrics:
            searches = (uri, vectors, rows, true_neighbours(vectors, rows, metric), args.nprobes)
            for backend in args.backends:
                started = time.perf_counter()
                dataset = lance.dataset(uri)
                segment = lance_cuvs.build_segment(
                    dataset, "vector", metric_type=metric, backend=backend, **sizes
                )
                dataset.commit_existing_index_segments(**segment.commit_options(dataset))
                seconds = time.perf_counter() - started
                ran = segment.report.backend
                print(f"{metric} {ran}: recall@10 {recall(*searches):.4f}, {seconds:.1f} s")
            recalls = []
            for _ in range(args.lance_builds):
                lance.dataset(uri).create_index(
                    "vector", "IVF_PQ", metric=metric, replace=True, **sizes
                )
                recalls.append(recall(*searches))
            if recalls:
                each = ", ".join(f"{value:.4f}" for value in recalls)
                print(
                    f"{metric} lance: recall@10 {statistics.mean(recalls):.4f}, the mean of {each}"
                )


if __name__ == "__main__":
    main()
