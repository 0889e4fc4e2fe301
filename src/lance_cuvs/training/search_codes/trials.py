"""Recall on held-out queries, for each way of coding their neighbours."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lance_cuvs.model import Model
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.training.contract import Pricer
from lance_cuvs.training.search_codes.neighbours import GROUPS

_K, _REFINED, _CLOSE = 10, 50, 24
PLACES = np.r_[:_CLOSE, np.geomspace(_CLOSE, 0.8 * GROUPS, 24).round().astype(int)]
"""The places tried in a query's list of neighbours: all the first, then fewer and fewer."""
_STANDS_FOR = (np.gradient(PLACES) * GROUPS / (GROUPS - PLACES)).astype(np.float32)
_STANDS_FOR[:_CLOSE] = 1


@dataclass(frozen=True)
class Ranks:
    """How many rows the codes put before each true neighbour, as `(queries, 10)`."""

    before: Floats

    @property
    def merit(self) -> float:
        """A score of the ranking that is smoother than recall, so that chance decides less."""
        near = np.clip((1.6 * _K - self.before) / (1.2 * _K), 0, 1)
        return float(near.mean() + (self.before < _REFINED).mean() / 2)

    def gain_over(self, other: Ranks) -> float:
        """Return the recall@10 gained, or 0 if it is within chance or refining undoes it."""
        gain, doubt = self._difference(other, _K)
        refined, refined_doubt = self._difference(other, _REFINED)
        return gain if gain > 2 * doubt + 0.002 and refined > -refined_doubt - 0.002 else 0.0

    def _difference(self, other: Ranks, kept: int) -> tuple[float, float]:
        each = (self.before < kept).mean(axis=1) - (other.before < kept).mean(axis=1)
        return float(each.mean()), float(each.std() / len(each) ** 0.5)


class Trials:
    """Ranks held-out queries' neighbours by a model's codes. `price` covers their `PLACES`."""

    def __init__(self, price: Pricer) -> None:
        self._price = price
        self._truth = np.argsort(price(None)[:, :_CLOSE], axis=1, kind="stable")[:, :_K]

    def ranks(self, model: Model) -> Ranks:
        costs = self._price(model)
        wanted = np.take_along_axis(costs, self._truth, axis=1)[..., None]
        # Rows with equal codes come in no order. One of them is the neighbour itself.
        halves = (costs[:, None] < wanted).view(np.uint8) + (costs[:, None] <= wanted)
        return Ranks(halves.astype(np.float32) @ _STANDS_FOR / 2 - 0.5)
