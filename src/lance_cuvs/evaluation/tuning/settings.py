"""The search for a candidate's cheapest `nprobes` and `refine_factor`."""

from __future__ import annotations

from lance_cuvs.api.evaluation import probe_steps
from lance_cuvs.evaluation.measured import Score, Setting
from lance_cuvs.evaluation.tuning.bench import Bench

_FURTHER_STEPS = 6
"""Eight times the probes: by then the codes are what is lacking."""
_SLACK, _MOST_TIMED = 1.05, 4


class SettingSearch:
    """Candidates come largest first. Their partitions are much alike, so none gets by with fewer
    probes than the first that reached the target."""

    def __init__(self, bench: Bench, num_partitions: int, target: float) -> None:
        self._bench, self._target, self._steps = bench, target, probe_steps(num_partitions)
        self._was_reached = self._was_missed = False

    def run(self, is_exact: bool) -> tuple[Score | None, list[Score]]:
        """The cheapest that reaches the target by more than its standard error, and all timed."""
        if self._was_missed and not self._was_reached:
            best, timed = self._along(self._steps[-1:], is_exact)
            if best is None:
                return None, timed
        best, timed = self._along(self._steps, is_exact)
        self._was_missed |= best is None
        if best and not self._was_reached:
            first = self._steps.index(timed[0].nprobes or 1)
            self._steps, self._was_reached = self._steps[first : first + 1 + _FURTHER_STEPS], True
        return best, timed

    def _along(self, steps: list[int], is_exact: bool) -> tuple[Score | None, list[Score]]:
        best, timed = None, list[Score]()
        for nprobes in steps:
            recalls = self._bench.recalls(nprobes)
            factors = [None] if is_exact else list(recalls)
            enough = [f for f in factors if recalls[f][0] - recalls[f][1] >= self._target]
            if not enough and (best or nprobes < steps[-1]):
                continue
            factor = enough[0] if enough else max(factors, key=lambda each: recalls[each][0])
            setting = Setting(nprobes, factor)
            timed.append(Score(*setting, recalls[factor][0], self._bench.milliseconds(setting)))
            if not enough:
                break
            best = min(timed, key=lambda each: each.milliseconds)
            # More probes can only pay by allowing less refining.
            is_slower = timed[-1].milliseconds > _SLACK * best.milliseconds
            if factor is None or is_slower or len(timed) == _MOST_TIMED:
                break
        return best, timed
