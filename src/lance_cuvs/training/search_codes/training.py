"""Turning a trained IVF_PQ model into one with search codes, where that gains recall.

Four fifths of the queries fit the loss, and the rest measure recall for several weights of it and
for wider codebooks. A gain within chance, or one that refining loses again, does not count.

These gain nothing: a covariance for each partition, a full matrix for the query mean, and
retraining the codebook under the loss, which diverges. A covariance of low rank loses a fifth of
the gain on real embeddings.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers.search_codes import with_loss
from lance_cuvs.model.quantizers.search_codes.descent import Codewords
from lance_cuvs.model.quantizers.search_codes.loss import SearchLoss, clamped
from lance_cuvs.numerics.arrays import slices, sub_vectors
from lance_cuvs.numerics.nearest import Nearest
from lance_cuvs.numerics.screening import unit_rows
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.threads import single_threaded_blas
from lance_cuvs.training.contract import TrainedSample
from lance_cuvs.training.search_codes.fitting import fit_loss
from lance_cuvs.training.search_codes.neighbours import GROUPS, neighbours
from lance_cuvs.training.search_codes.trials import PLACES, Ranks, Trials
from lance_cuvs.training.weighting import evenly_drawn

STAGE = "train_search"
FEWEST_ROWS, FEWEST_QUERIES = 2000, 200
MOST_QUERIES, _MOST_HELD_OUT, _NEIGHBOURS = 5120, 1024, 8
TYPICAL_TRIALS = 8
MOST_PAIRS = _MOST_HELD_OUT * len(PLACES)
_TYPICAL_ROWS = 512


class _Choice(NamedTuple):
    weight: float
    stretch: float
    """How much the codebook is widened, for each unit of relative error.

    K-means draws codewords inwards. Descent does better from wider ones, which it can offset
    against each other.
    """
    power: int
    """The power of a row's length to which its target is proportional."""


_LADDERS: dict[str, list[float]] = {
    "weight": [0.01, 0.03, 0.1, 0.3, 1.0],
    "stretch": [0.0, 0.3, 0.6, 0.9],
    "power": [0, 1, 2],
}
_MOST_TRIALS = 1 + sum(len(ladder) - 1 for ladder in _LADDERS.values())


@dataclass(frozen=True)
class Outcome:
    model: Model
    note: str
    trials: int = 0


def most_coded(sample_rows: int) -> int:
    """The most rows that a backend is asked to fetch or to code at once."""
    return min(_NEIGHBOURS * sample_rows, MOST_PAIRS)


def host_bytes(shape: ModelShape, sample_rows: int) -> int:
    rows = most_coded(sample_rows) + 6 * min(sample_rows, MOST_QUERIES)
    return 4 * shape.dimension * (rows + 6 * shape.dimension) + 32 * MOST_QUERIES * GROUPS


def train_for_search(
    model: Model,
    sample: TrainedSample,
    given: NDArray[np.float64] | None,
    seed: int,
    threads: int,
    progress: Progress,
) -> Outcome:
    """Give a nearest-code model search codes, if they gain. `given` are the caller's queries."""
    outcome = Outcome(
        model, _declined(f"a sample of under {FEWEST_ROWS:,} rows cannot show a gain")
    )
    if sample.num_points >= FEWEST_ROWS:
        with single_threaded_blas(), ThreadPoolExecutor(threads, "lance-cuvs-search") as pool:
            rng = np.random.default_rng([seed, 4])
            outcome = _train(model, sample, given, rng, pool, progress)
    progress(STAGE, _MOST_TRIALS, _MOST_TRIALS)
    return outcome


def _declined(cause: str) -> str:
    return f"The codes are the nearest, and not chosen for search, as {cause}."


def _train(
    model: Model,
    sample: TrainedSample,
    given: NDArray[np.float64] | None,
    rng: np.random.Generator,
    pool: Executor,
    progress: Progress,
) -> Outcome:
    words = model.codebook.astype(np.float64)
    scale = 1 / (float(np.median(np.vecdot(words, words), axis=1).sum()) ** 0.5 or 1)
    queries, own = _queries(model, sample, given, scale, rng)
    found, held_out = neighbours(sample, queries, own, rng), min(len(queries) // 2, _MOST_HELD_OUT)

    fitted, typical = found[held_out:, :_NEIGHBOURS], found[held_out:, 0][:_TYPICAL_ROWS]
    rows = sample.quantized(fitted.ravel(), scale).reshape(*fitted.shape, -1)
    loss = fit_loss(model, scale, queries[held_out:], rows, sample.labels(fitted), pool)
    if loss is None:
        return Outcome(model, _declined("the rows' neighbours are all copies of them"))
    maker = _Maker(model, loss, sample.quantized(typical, scale), sample.labels(typical), pool)
    trials = Trials(sample.pricer(queries[:held_out], found[:held_out, PLACES], scale))
    tried: dict[_Choice, Ranks] = {}

    def merit(choice: _Choice) -> float:
        if choice not in tried:
            tried[choice] = trials.ranks(maker.model(choice))
            progress(STAGE, len(tried), _MOST_TRIALS)
        return tried[choice].merit

    best = _climb(_Choice(0.1, 0.6, 2 if model.metric.by_dot else 1), merit)
    if not (gain := tried[best].gain_over(trials.ranks(model))):
        return Outcome(model, _declined("others gained no recall on held-out queries"), len(tried))
    note = (
        f"Codes chosen for search gained {gain:.3f} of recall@10 on {held_out:,} held-out queries, "
        f"at a weight of {best.weight:g}."
    )
    return Outcome(maker.model(best, gain), note, len(tried))


def _queries(
    model: Model,
    sample: TrainedSample,
    given: NDArray[np.float64] | None,
    scale: float,
    rng: np.random.Generator,
) -> tuple[NDArray[np.float64], NDArray[np.int32] | None]:
    """Return the queries in random order, and their rows in the sample if they come from it.
    Under dot they are normalised, as their lengths change no ranking."""
    by_dot = model.metric.by_dot
    if given is not None:
        count = min(MOST_QUERIES, sample.num_points)
        queries, own = given[rng.permutation(len(given))[:count]], None
    else:
        own = rng.permutation(evenly_drawn(sample.num_points, MOST_QUERIES, rng))
        queries = sample.quantized(own, scale).clip(-1e30, 1e30).astype(np.float64) / scale
        if not by_dot:
            queries += model.centroids[sample.labels(own)]
    return (unit_rows(queries) if by_dot else queries), own


def _climb(best: _Choice, merit: Callable[[_Choice], float]) -> _Choice:
    """Find the best choice by stepping along each ladder in turn, for as long as a step gains."""
    for name, ladder in _LADDERS.items():
        at, start = ladder.index(getattr(best, name)), best
        for steps in (ladder[:at][::-1], ladder[at + 1 :]):
            for value in steps:
                step = best._replace(**{name: value})  # type: ignore[arg-type]
                if merit(best) >= merit(step):
                    break
                best = step
            if best != start:
                break
    return best


class _Maker:
    """Makes each choice's model. The loss's target is the mean error of the nearest codes, so
    that rows which Lance adds later rank fairly beside ours."""

    def __init__(
        self,
        model: Model,
        loss: SearchLoss,
        rows: NDArray[np.float32],
        labels: NDArray[np.uint32],
        pool: Executor,
    ) -> None:
        """Measure the nearest codes' error on `rows`: typical neighbours to quantize, scaled."""
        self._model, self._loss, rows = model, loss, clamped(rows).astype(np.float32)
        codebook, count = model.codebook.astype(np.float64), len(model.codebook)
        centre, words, *_ = Codewords.of(model, loss)
        self._centre = centre.reshape(count, 1, -1)
        self._offsets = codebook - self._centre
        centred = clamped(rows - centre * loss.scale)
        nearest, parts = Nearest(words), sub_vectors(centred, count)
        found = pool.map(lambda some: nearest.find(parts[:, some])[0], slices(len(rows), 64))
        decoded = words[np.arange(count), np.hstack([*found]).T].reshape(rows.shape)
        errors = decoded - centred
        shares = np.vecdot(errors, errors) / (np.vecdot(centred, centred) + 1e-20)
        self._relative_error = min(float(np.median(shares)), 0.5)
        self._lengths = np.sqrt(np.vecdot(rows, rows)) + 1e-3

        # Each row's mean error, as a polynomial in how much wider the codebook is.
        query_mean, _ = loss.query_mean_and_target(rows, model.centroids[labels].astype(np.float64))
        square = not model.metric.by_dot
        self._means = (
            square * np.vecdot(decoded, decoded),
            2 * np.vecdot(decoded, square * errors - query_mean),
            np.vecdot(errors, square * errors - 2 * query_mean),
        )

    def model(self, choice: _Choice, gain: float = 0.0) -> Model:
        model, wider = self._model, choice.stretch * self._relative_error
        largest = float(np.finfo(model.codebook.dtype).max)
        codebook = (self._centre + self._offsets * (1 + wider)).clip(-largest, largest)
        means = (self._means[0] * wider + self._means[1]) * wider + self._means[2]
        targets = np.zeros(3)
        targets[choice.power] = np.median(means / self._lengths**choice.power)
        loss = replace(self._loss, weight=choice.weight, targets=targets, gain=gain)
        return with_loss(replace(model, codebook=codebook.astype(model.codebook.dtype)), loss)
