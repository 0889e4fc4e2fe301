"""Recall on held-out queries, for each way of coding their neighbours."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.backends.contract import TrainedSample
from lance_cuvs.model import Floats, Model
from lance_cuvs.quantizers.pq import unpacked
from lance_cuvs.quantizers.search.loss import clamped
from lance_cuvs.quantizers.search.pairs import GROUPS, Pairs, Singles

_K, _REFINED, _CLOSE = 10, 50, 24
PLACES = np.r_[:_CLOSE, np.geomspace(_CLOSE, 0.8 * GROUPS, 24).round().astype(int)]
"""In a query's list of neighbours: all the first, and then fewer and fewer."""
_STANDS_FOR = np.gradient(PLACES) * GROUPS / (GROUPS - PLACES)
_STANDS_FOR[:_CLOSE] = 1


@dataclass(frozen=True)
class Ranks:
    """`(queries, 10)`: how many rows the codes put before each true neighbour."""

    before: NDArray[np.float64]

    @property
    def merit(self) -> float:
        """Smoother than recall, so that chance decides less."""
        near = np.clip((1.6 * _K - self.before) / (1.2 * _K), 0, 1)
        return float(near.mean() + (self.before < _REFINED).mean() / 2)

    def gain_over(self, other: Ranks) -> float:
        """In recall@10; zero unless it is beyond chance, and refining does not undo it."""
        gain, doubt = self._difference(other, _K)
        refined, refined_doubt = self._difference(other, _REFINED)
        return gain if gain > 2 * doubt + 0.002 and refined > -refined_doubt - 0.002 else 0.0

    def _difference(self, other: Ranks, kept: int) -> tuple[float, float]:
        each = (self.before < kept).mean(axis=1) - (other.before < kept).mean(axis=1)
        return float(each.mean()), float(each.std() / len(each) ** 0.5)


class Trials:
    """`pairs` has each query's `PLACES`."""

    def __init__(self, sample: TrainedSample, pairs: Pairs, scale: float) -> None:
        self._sample, self._pairs, self._scale = sample, pairs, scale
        exact = np.concatenate(
            [*pairs.each_block(lambda some: self._costs(some, pairs.rows[pairs.places[some]]))]
        )
        self._truth = np.argsort(exact[:, :_CLOSE], axis=1, kind="stable")[:, :_K]

    def true_places(self) -> NDArray[np.intp]:
        """Of the true neighbours, in `pairs.points`."""
        return np.take_along_axis(self._pairs.places, self._truth, axis=1).ravel()

    def words(self, model: Model) -> NDArray[np.uint8]:
        """`(points, sub-vectors)`."""
        codes = self._sample.codes(model, self._pairs.points, self._scale)
        return unpacked(codes, model.shape.sub_spaces)

    def ranks(self, model: Model, words: NDArray[np.uint8]) -> Ranks:
        table, places = Decoder(model.codebook, self._scale), self._pairs.places

        def ranked(queries: slice) -> NDArray[np.float64]:
            costs = self._costs(queries, table.decode(words[places[queries]]))
            wanted = np.take_along_axis(costs, self._truth[queries], axis=1)[..., None]
            # Rows with equal codes come in no order. One of them is the neighbour itself.
            shares = (costs[:, None] < wanted) + (costs[:, None] == wanted) / 2
            return np.asarray(shares @ _STANDS_FOR - 0.5)

        return Ranks(np.concatenate([*self._pairs.each_block(ranked)]))

    def _costs(self, queries: slice, rows: Singles) -> Singles:
        """Overwrites `rows`."""
        own = self._pairs.queries_for(queries)
        with np.errstate(over="ignore", invalid="ignore"):
            if self._pairs.by_dot:
                return np.asarray(-np.vecdot(own, rows))
            rows -= own
            return np.asarray(np.vecdot(rows, rows))


class Decoder:
    def __init__(self, codebook: Floats, scale: float) -> None:
        count, size, width = codebook.shape
        scaled = clamped(codebook.astype(np.float64) * scale)
        self._words = scaled.astype(np.float32).reshape(-1, width)
        self._firsts = np.arange(count) * size

    def decode(self, words: NDArray[np.uint8]) -> Singles:
        return self._words.take(words + self._firsts, axis=0).reshape(*words.shape[:-1], -1)
