"""The recall suite's data: made-up distributions that each strain training, and real embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

Draw = Callable[[np.random.Generator, int], np.ndarray]
QUERIES = 2000


def clusters(
    rng: np.random.Generator, rows: int, *, count: int, dimension: int, spread: float
) -> np.ndarray:
    centres = rng.standard_normal((count, dimension))
    return centres[rng.integers(count, size=rows)] + rng.normal(0, spread, (rows, dimension))


def blobs(rng: np.random.Generator, rows: int, dimension: int = 32) -> np.ndarray:
    return clusters(rng, rows, count=40, dimension=dimension, spread=0.5)


def gaussian(rng: np.random.Generator, rows: int) -> np.ndarray:
    return rng.standard_normal((rows, 32))


def low_rank(rng: np.random.Generator, rows: int) -> np.ndarray:
    basis = rng.standard_normal((24, 64)) * np.arange(1, 25)[:, None] ** -0.5
    return blobs(rng, rows, 24) @ basis + 0.1 * rng.standard_normal((rows, 64))


def curved(rng: np.random.Generator, rows: int) -> np.ndarray:
    """A surface of six dimensions."""
    return np.sin(rng.random((rows, 6)) @ rng.normal(0, 2, (6, 32)) + rng.uniform(0, 6, 32))


def uneven_blobs(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Zipf's law gives their sizes, and their spreads differ tenfold and more."""
    shares = 1 / np.arange(1, 101)
    members = rng.choice(100, rows, p=shares / shares.sum())
    spreads = 0.3 * rng.lognormal(size=(100, 1))
    noise = spreads[members] * rng.standard_normal((rows, 32))
    return rng.standard_normal((100, 32))[members] + noise


def offset(rng: np.random.Generator, rows: int) -> np.ndarray:
    return blobs(rng, rows, 64) + 3


def sparse(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Like a ReLU's output: most components are zero."""
    return np.maximum(blobs(rng, rows, 64) - 0.7, 0)


def unequal_lengths(rng: np.random.Generator, rows: int) -> np.ndarray:
    return blobs(rng, rows) * rng.lognormal(size=(rows, 1))


def heavy_tails(rng: np.random.Generator, rows: int) -> np.ndarray:
    return rng.standard_t(2, (rows, 32))


def heavy_tailed_blobs(rng: np.random.Generator, rows: int) -> np.ndarray:
    noise = 0.5 * rng.standard_normal((rows, 32)) / np.sqrt(rng.chisquare(2, (rows, 1)) / 2)
    return rng.standard_normal((40, 32))[rng.integers(40, size=rows)] + noise


def dominant_columns(rng: np.random.Generator, rows: int) -> np.ndarray:
    scales = np.ones(32)
    scales[[3, 4, 17]] = 30, 10, 20
    return blobs(rng, rows) * scales


def outliers(rng: np.random.Generator, rows: int) -> np.ndarray:
    """One row in a hundred is fifty times too long."""
    return blobs(rng, rows) * np.where(rng.random((rows, 1)) < 0.01, 50, 1)


def far_away(rng: np.random.Generator, rows: int) -> np.ndarray:
    return blobs(rng, rows, 64) + 40


def short(rng: np.random.Generator, rows: int) -> np.ndarray:
    return 0.01 * blobs(rng, rows, 64)


def tiny(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Lance's own encoder gives up on such residuals."""
    return 1e-5 * blobs(rng, rows, 64)


def huge(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Lance's own encoder overflows on such residuals."""
    return 1e14 * blobs(rng, rows, 64)


def odd_dimension(rng: np.random.Generator, rows: int) -> np.ndarray:
    return blobs(rng, rows, 50)


def spikes(rng: np.random.Generator, rows: int) -> np.ndarray:
    """One row in a hundred has a component of 300 or -300. IVF_RQ does not take the dimension."""
    vectors, chosen = blobs(rng, rows, 60), rng.choice(rows, rows // 100, replace=False)
    vectors[chosen, rng.integers(60, size=len(chosen))] = rng.choice([-300, 300], len(chosen))
    return vectors


def features(rng: np.random.Generator, rows: int) -> np.ndarray:
    """A table that nobody scaled: a price, four Gaussians and a one-hot category, then zeros."""
    columns = rng.lognormal(10, 0.5, (rows, 1)), rng.standard_normal((rows, 4))
    return np.hstack([*columns, np.eye(20, 43)[rng.integers(20, size=rows)]])


def half_copies(rng: np.random.Generator, rows: int) -> np.ndarray:
    vectors = blobs(rng, rows, 24)
    vectors[rng.random(rows) < 0.5] = vectors[0]
    return vectors


def near_copies(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Groups of about thirty, whose members differ by a hundredth."""
    originals = blobs(rng, rows // 30, 64)
    return originals[rng.integers(len(originals), size=rows)] + rng.normal(0, 0.01, (rows, 64))


def flat(rng: np.random.Generator, rows: int) -> np.ndarray:
    """A plane, on which neighbours lie very close."""
    return rng.standard_normal((rows, 2)) @ rng.standard_normal((2, 32)) + rng.standard_normal(32)


def islands(rng: np.random.Generator, rows: int, size: int) -> np.ndarray:
    """Tight clusters of about `size` rows, all about equally far apart, so little guides a walk."""
    return clusters(rng, rows, count=rows // size, dimension=64, spread=0.1)


@dataclass(frozen=True)
class VectorSet:
    name: str
    vectors: Callable[[Path], np.ndarray]
    """Given the folder that keeps downloads."""
    num_partitions: int
    num_sub_vectors: int
    nprobes: int
    is_lopsided: bool = False
    """Under L2 Lance leaves nearly every row in one partition, so equal probes are unequal work."""
    draw: Draw | None = None
    """Of a made-up set."""

    def nprobes_for(self, metric: str) -> int:
        return self.num_partitions if self.is_lopsided and metric == "l2" else self.nprobes

    def split(self, folder: Path, rows: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The queries, and the other vectors as the rows. A made-up set can have other `rows`."""
        if rows and self.draw:
            vectors = self.draw(np.random.default_rng(0), rows + QUERIES).astype(np.float32)
        else:
            vectors = self.vectors(folder).astype(np.float32)
        held_out = np.random.default_rng(0).choice(len(vectors), QUERIES, replace=False)
        return vectors[held_out], np.delete(vectors, held_out, axis=0)


def _made_up(draw: Draw, num_sub_vectors: int = 8, is_lopsided: bool = False) -> VectorSet:
    def vectors(folder: Path) -> np.ndarray:
        return draw(np.random.default_rng(0), 8000 + QUERIES)

    return VectorSet(draw.__name__, vectors, 16, num_sub_vectors, 4, is_lopsided, draw)


def _islands(size: int, folder: Path) -> np.ndarray:
    return islands(np.random.default_rng(0), 100_000 + QUERIES, size)


def _tokens(model: str, tensor: str, folder: Path) -> np.ndarray:
    """The first 32,000 token embeddings of a model on Hugging Face, kept as float16."""
    path = folder / f"{model.rpartition('/')[2]}.npy"
    if not path.exists():
        from huggingface_hub import hf_hub_download
        from safetensors import safe_open

        with safe_open(hf_hub_download(model, "model.safetensors"), "np") as weights:
            np.save(path, weights.get_tensor(tensor)[:32_000].astype(np.float16))
    return np.load(path)


def _sentences(folder: Path) -> np.ndarray:
    """The start of the workload `real`, which `embed` writes."""
    return np.load(folder / "real.npy", mmap_mode="r")[:62_000]


_MINILM = "sentence-transformers/all-MiniLM-L6-v2", "embeddings.word_embeddings.weight"
MADE_UP = [
    *map(_made_up, [gaussian, blobs, curved, uneven_blobs, dominant_columns, outliers]),
    *map(_made_up, [heavy_tailed_blobs, low_rank]),
    _made_up(heavy_tails, is_lopsided=True),
    _made_up(unequal_lengths, is_lopsided=True),
    _made_up(offset, num_sub_vectors=16),
    _made_up(sparse, num_sub_vectors=16),
]
HARD = [
    *map(_made_up, [far_away, short, tiny, huge, near_copies, flat]),
    *(_made_up(each, 6) for each in (spikes, features, half_copies)),
    _made_up(odd_dimension, 10),
]
"""These strain the choice of the type."""
TOKENS = [
    VectorSet("minilm_tokens", partial(_tokens, *_MINILM), 32, 48, 8),
    VectorSet("t5_tokens", partial(_tokens, "google-t5/t5-small", "shared.weight"), 32, 64, 8),
    VectorSet("gpt2_tokens", partial(_tokens, "openai-community/gpt2", "wte.weight"), 64, 96, 8),
]
SENTENCES = VectorSet("sentences", _sentences, 64, 48, 8)
ISLANDS = [VectorSet(f"islands_{n}", partial(_islands, n), 64, 8, 8) for n in (20, 130, 2000)]
"""These strain a graph."""
SETS = {each.name: each for each in [*MADE_UP, *HARD, *TOKENS, SENTENCES, *ISLANDS]}
