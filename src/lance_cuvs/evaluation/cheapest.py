"""The cheapest search of a live index for a recall, among all of Lance's settings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from lance_cuvs.evaluation.recall import Recall
from lance_cuvs.evaluation.settings import REFINE_FACTORS, Setting, SettingSearch, ef_steps
from lance_cuvs.model.index_types import has_graph, plain_type

_EFFORTS = (0.0, 0.05, 0.1, 0.175, 0.25, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_QUANTIZED_FACTORS = (2, 3, 5, 10, 20, 50, 100)


@dataclass(frozen=True)
class SearchedIndex:
    """What decides which settings can change a search."""

    index_type: str
    num_bits: int | None
    k: int
    excludes_rows: bool
    """Whether there is a filter, or the index has deleted rows."""
    is_multivector: bool


def try_for_recall(
    search: SettingSearch, index: SearchedIndex, steps: Iterable[int], target: float
) -> None:
    """Measure settings until about the quickest that reaches `target` is among them.

    `nprobes`, `refine_factor` and `ef` come first. The other settings then each try to better the
    best so far, as trying all their combinations would take far too long.
    """

    def reaches(recall: Recall) -> bool:
        return recall.value >= target

    # A multivector's distance is an estimate even from whole vectors.
    is_multivector = index.is_multivector
    is_exact = plain_type(index.index_type) == "IVF_FLAT" and not is_multivector
    factors = [None] if is_exact else [*REFINE_FACTORS]
    if has_graph(index.index_type):
        best = search.cheapest_in_graphs(
            steps, factors, index.k, reaches, is_multivector=is_multivector
        )
    else:
        best = search.cheapest(steps, factors, reaches)
    if best is None:
        return
    for series in _other_rankings(best.setting, index):
        allowed = [each for each in series if each.allows(index.k, is_multivector=is_multivector)]
        found = search.first_reaching(allowed, reaches)
        best = found if found and found.milliseconds < best.milliseconds else best
    search.first_reaching(
        [best.setting._replace(nprobes=None, search_effort=each) for each in _EFFORTS], reaches
    )


def _other_rankings(best: Setting, index: SearchedIndex) -> Iterator[list[Setting]]:
    """Yield series of settings that probe as `best` does. In each, the recall rises."""
    if plain_type(index.index_type) == "IVF_RQ":
        fewer = [each for each in REFINE_FACTORS if (each or 0) < (best.refine_factor or 0)]
        yield [best._replace(approx_mode="accurate", refine_factor=each) for each in fewer]
    if plain_type(index.index_type) == "IVF_RQ" and index.num_bits != 1:
        # Both of these scan only the sign bits.
        yield [best._replace(approx_mode="fast", refine_factor=each) for each in REFINE_FACTORS]
        if not (best.ef or index.is_multivector):
            yield [best._replace(quantized_refine_factor=each) for each in _QUANTIZED_FACTORS]
    elif best.ef and index.excludes_rows:
        wider = [each for each in ef_steps(index.k) if best.ef <= each <= 3 * best.ef]
        yield [best._replace(approx_mode="fast", ef=each) for each in wider]
