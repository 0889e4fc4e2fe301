"""A search's settings, and finding the cheapest with which an index reaches a recall."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

from lance_cuvs.evaluation.recall import Recall
from lance_cuvs.model.index_types import has_graph
from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.wording import search_settings

MAX_NPROBES, MAX_REFINE_FACTOR, MAX_EF = 2**32 - 1, 1 << 20, 1 << 24
USUAL_NPROBES = (1, 2, 4, 8, 16, 32, 64, 128)
REFINE_FACTORS = (None, 2, 3, 5, 10, 20, 50)
_MOST_NPROBES = 2048
_WIDEST_EF, _WIDER = 1024, 3
_NOISE = 1.05
"""The ratio by which two timings of one search may differ."""


class Setting(NamedTuple):
    """How Lance searches an index. None leaves a value to Lance."""

    nprobes: int | None
    refine_factor: int | None
    ef: int | None = None
    """The width of the search in each probed partition's graph."""

    def allows(self, k: int) -> bool:
        """Whether Lance takes this for `k` results. A graph's search returns at most `ef` rows."""
        return self.ef is None or self.ef >= k * (self.refine_factor or 1)

    def require_allowing(self, k: int) -> None:
        if not self.allows(k):
            raise InvalidArgumentError(
                f"ef={self.ef} is below the {k * (self.refine_factor or 1):,} rows that a search "
                "must return, k times any refine_factor; raise it."
            )

    def arguments(self, probes: str = "nprobes") -> dict[str, int]:
        """Return Lance's arguments. `probes` names the one that takes `nprobes`."""
        values = zip((probes, "refine_factor", "ef"), self, strict=True)
        return {name: value for name, value in values if value is not None}

    def __str__(self) -> str:
        return search_settings(self.arguments())


def require_graphs_for(ef: int | None, index_type: str | None) -> None:
    """Refuse an `ef` for a type without graphs, where Lance would pass over it."""
    if ef is not None and not has_graph(index_type):
        raise InvalidArgumentError(
            f"ef={ef} applies only to an index with graphs, such as IVF_HNSW_SQ; leave it out."
        )


class Score(NamedTuple):
    nprobes: int | None
    refine_factor: int | None
    ef: int | None
    recall: float
    milliseconds: float


class Searcher(Protocol):
    """An index that can be searched with any setting."""

    def recall(self, setting: Setting) -> Recall: ...

    def milliseconds(self, setting: Setting) -> float: ...


class SettingSearch:
    """Measures a searcher's settings, each at most once, and times only those that matter."""

    def __init__(self, searcher: Searcher) -> None:
        self._searcher = searcher
        self.recalls: dict[Setting, Recall] = {}
        self.scores: dict[Setting, Score] = {}

    def recall(self, setting: Setting) -> Recall:
        if setting not in self.recalls:
            self.recalls[setting] = self._searcher.recall(setting)
        return self.recalls[setting]

    def score(self, setting: Setting) -> Score:
        if setting not in self.scores:
            recall = self.recall(setting).value  # first, as it reads the partitions into memory
            self.scores[setting] = Score(*setting, recall, self._searcher.milliseconds(setting))
        return self.scores[setting]

    def cheapest(
        self,
        steps: Iterable[int],
        factors: Sequence[int | None],
        reaches: Callable[[Recall], bool],
    ) -> Score | None:
        """Return about the quickest setting whose recall `reaches` accepts, or None if none does.

        `steps` are the values of `nprobes`, and `factors` the refine factors, both rising.

        Recall and time both rise with either. So the fewest probes are those that suffice with
        the most refining, and each further step in probes is tried only with less refining.
        """
        left, best = list(factors), None
        for nprobes in steps:
            enough = []
            while left and reaches(self.recall(tried := Setting(nprobes, left[-1]))):
                enough.append(tried)
                left.pop()
            if enough:
                score = self.score(enough[-1])
                best = score if best is None or score.milliseconds < best.milliseconds else best
                # More probes cannot raise the share of the probed neighbours that the codes keep.
                miss, probed = self.recall(tried), self.recall(enough[0]).value
                if not left or not reaches(miss._replace(value=miss.value / probed)):
                    break
            elif best and self.score(tried).milliseconds > _NOISE * best.milliseconds:
                break
        return best

    def cheapest_in_graphs(
        self,
        steps: Iterable[int],
        factors: Sequence[int | None],
        k: int,
        reaches: Callable[[Recall], bool],
    ) -> Score | None:
        """Return what `cheapest` would, for an index with graphs, which also has an `ef`.

        Recall and time both rise with `ef`. So the narrowest that suffices with all the refining
        that it allows is found by bisection, and only that is tried with less refining.
        """
        widths, best = ef_steps(k), None

        def allowed(nprobes: int, ef: int) -> list[Setting]:
            return [each for factor in factors if (each := Setting(nprobes, factor, ef)).allows(k)]

        def suffices(nprobes: int, ef: int) -> bool:
            return reaches(self.recall(allowed(nprobes, ef)[-1]))

        for nprobes in steps:
            place = bisect_left(widths, x=True, key=partial(suffices, nprobes))
            if place == len(widths):
                continue
            # Refining reads the table, so a wider search without it can be the quicker.
            found = [
                next(each for each in allowed(nprobes, widths[place]) if reaches(self.recall(each)))
            ]
            if found[0].refine_factor:
                unrefined = (Setting(nprobes, None, ef) for ef in widths[place + 1 :][:_WIDER])
                found += islice((each for each in unrefined if reaches(self.recall(each))), 1)
            score = min(map(self.score, found), key=lambda each: each.milliseconds)
            if best and score.milliseconds >= best.milliseconds:
                break
            best, widths = score, widths[: place + 1]
        return best


def ef_steps(k: int) -> list[int]:
    """Return the values of `ef` to try: from `k`, two to each doubling."""
    doublings = max(math.log2(_WIDEST_EF / k), 2)
    return sorted({round(k * 2 ** (step / 2)) for step in range(math.ceil(2 * doublings) + 1)})


def probe_steps(num_partitions: int) -> list[int]:
    """Return the values of `nprobes` to try: two to each doubling."""
    most = min(num_partitions, _MOST_NPROBES)
    return sorted({min(round(2 ** (step / 2)), most) for step in range(2 * most.bit_length() + 1)})
