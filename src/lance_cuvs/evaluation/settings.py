"""A search's settings, and finding the cheapest with which an index reaches a recall."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple, Protocol

from lance_cuvs.evaluation.recall import Recall
from lance_cuvs.model.index_types import has_graph
from lance_cuvs.runtime.arguments import one_of, whole_number
from lance_cuvs.runtime.errors import InvalidArgumentError, UsageError
from lance_cuvs.runtime.wording import search_settings

_MOST = {
    "nprobes": 2**32 - 1,
    "refine_factor": 1 << 20,
    "ef": 1 << 24,
    "quantized_refine_factor": 1 << 20,
}
USUAL_NPROBES = (1, 2, 4, 8, 16, 32, 64, 128)
REFINE_FACTORS = (None, 2, 3, 5, 10, 20, 50)
_MOST_NPROBES = 2048
_WIDEST_EF, _WIDER = 1024, 3
_MULTIVECTOR_DEPTH = 10
"""How many times `k` rows Lance takes from a graph, for each vector of a query."""
_NOISE = 1.05
"""The ratio by which two timings of one search may differ."""


class Setting(NamedTuple):
    """How Lance searches an index. None leaves a value to Lance."""

    nprobes: int | None = None
    refine_factor: int | None = None
    ef: int | None = None
    """The width of the search in each probed partition's graph."""
    search_effort: float | None = None
    """How many partitions Lance chooses to probe, from 0 to 1. It overrides `nprobes`."""
    quantized_refine_factor: int | None = None
    approx_mode: str | None = None

    def least_ef(self, k: int, *, is_multivector: bool = False) -> int:
        """Return the rows that a graph's search must return, and so the least `ef` for it."""
        return k * (_MULTIVECTOR_DEPTH if is_multivector else self.refine_factor or 1)

    def allows(self, k: int, *, is_multivector: bool = False) -> bool:
        """Whether Lance takes this for `k` results."""
        return self.ef is None or self.ef >= self.least_ef(k, is_multivector=is_multivector)

    def check(self, index_type: str | None, k: int, *, is_multivector: bool) -> None:
        """Refuse what Lance would fail on, or pass over, for such an index."""
        if self.nprobes and self.search_effort is not None:
            raise UsageError("search_effort overrides nprobes, so leave out one of them.")
        if not self.allows(k, is_multivector=is_multivector):
            factor = (
                f"{_MULTIVECTOR_DEPTH} for multivectors" if is_multivector else "any refine_factor"
            )
            raise InvalidArgumentError(
                f"ef={self.ef} is below the {self.least_ef(k, is_multivector=is_multivector):,} "
                f"rows that a search must return, k times {factor}; raise it."
            )
        if self.ef and not has_graph(index_type):
            raise InvalidArgumentError(
                f"ef={self.ef} applies only to an index with graphs, such as IVF_HNSW_SQ; leave "
                "it out."
            )
        if self.quantized_refine_factor and (index_type != "IVF_RQ" or is_multivector):
            raise InvalidArgumentError(
                f"quantized_refine_factor={self.quantized_refine_factor} applies only to IVF_RQ, "
                "with one vector a row; leave it out."
            )

    def arguments(self, probes: str = "nprobes") -> dict[str, Any]:
        """Return Lance's arguments. `probes` names the one that takes `nprobes`."""
        values = zip((probes, *self._fields[1:]), self, strict=True)
        return {name: value for name, value in values if value is not None}

    def __str__(self) -> str:
        return search_settings(self.arguments())


def parse_setting_value(name: str, value: Any) -> Any:
    """Check the value of one of a `Setting`'s fields."""
    if value is None:
        return None
    if name == "approx_mode":
        return one_of(name, value, ["fast", "normal", "accurate"])
    if name != "search_effort":
        return whole_number(name, value, most=_MOST[name])
    if isinstance(value, bool) or not isinstance(value, Real) or value < 0 or not value <= 1:
        raise InvalidArgumentError(f"search_effort={value!r} must be from 0 to 1, such as 0.25.")
    return float(value)


class Score(NamedTuple):
    setting: Setting
    recall: float
    milliseconds: float

    def as_row(self) -> dict[str, Any]:
        return {**self.setting._asdict(), "recall": self.recall, "milliseconds": self.milliseconds}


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
            self.scores[setting] = Score(setting, recall, self._searcher.milliseconds(setting))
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
        *,
        is_multivector: bool = False,
    ) -> Score | None:
        """Return what `cheapest` would, for an index with graphs, which also has an `ef`.

        Recall and time both rise with `ef`. So the narrowest that suffices with all the refining
        that it allows is found by bisection, and only that is tried with less refining.
        """
        widths, best = ef_steps(Setting().least_ef(k, is_multivector=is_multivector)), None

        def allowed(nprobes: int, ef: int) -> list[Setting]:
            settings = (Setting(nprobes, factor, ef) for factor in factors)
            return [each for each in settings if each.allows(k, is_multivector=is_multivector)]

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

    def first_reaching(
        self, rising: Sequence[Setting], reaches: Callable[[Recall], bool]
    ) -> Score | None:
        """Return the first of these settings that suffices. Their recalls must rise."""
        if not rising or not reaches(self.recall(rising[-1])):
            return None
        place = bisect_left(rising, x=True, key=lambda each: reaches(self.recall(each)))
        return self.score(rising[place])


def ef_steps(k: int) -> list[int]:
    """Return the values of `ef` to try: from `k`, two to each doubling."""
    doublings = max(math.log2(_WIDEST_EF / k), 2)
    return sorted({round(k * 2 ** (step / 2)) for step in range(math.ceil(2 * doublings) + 1)})


def probe_steps(num_partitions: int) -> list[int]:
    """Return the values of `nprobes` to try: two to each doubling."""
    most = min(num_partitions, _MOST_NPROBES)
    return sorted({min(round(2 ** (step / 2)), most) for step in range(2 * most.bit_length() + 1)})
