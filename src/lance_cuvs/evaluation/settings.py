"""A search's settings, and finding the cheapest with which an index reaches a recall."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from lance_cuvs.evaluation.recall import Recall
from lance_cuvs.runtime.wording import search_settings

MAX_NPROBES, MAX_REFINE_FACTOR = 2**32 - 1, 1 << 20
USUAL_NPROBES = (1, 2, 4, 8, 16, 32, 64, 128)
REFINE_FACTORS = (None, 2, 3, 5, 10, 20, 50)
_MOST_NPROBES = 2048
_NOISE = 1.05
"""The ratio by which two timings of one search may differ."""


class Setting(NamedTuple):
    """How Lance searches an index. None leaves a value to Lance."""

    nprobes: int | None
    refine_factor: int | None

    def arguments(self, probes: str = "nprobes") -> dict[str, int]:
        """Return Lance's arguments. `probes` names the one that takes `nprobes`."""
        values = zip((probes, "refine_factor"), self, strict=True)
        return {name: value for name, value in values if value is not None}

    def __str__(self) -> str:
        return search_settings(self.arguments())


class Score(NamedTuple):
    nprobes: int | None
    refine_factor: int | None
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


def probe_steps(num_partitions: int) -> list[int]:
    """Return the values of `nprobes` to try: two to each doubling."""
    most = min(num_partitions, _MOST_NPROBES)
    return sorted({min(round(2 ** (step / 2)), most) for step in range(2 * most.bit_length() + 1)})
