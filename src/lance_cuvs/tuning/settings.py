"""The search for a candidate's cheapest `nprobes` and `refine_factor`."""

from __future__ import annotations

from lance_cuvs.quality.measured import Score, Setting
from lance_cuvs.tuning.bench import Bench
from lance_cuvs.upkeep.evaluation import probe_steps

_FURTHER_STEPS = 6
"""Eight times the probes: by then the codes are what is lacking."""
_SLACK = 1.05


class SettingSearch:
    """Candidates come largest first. All have the same partitions, so none gets by with fewer
    probes than a larger one did."""

    def __init__(self, bench: Bench, num_partitions: int, target: float) -> None:
        self._bench, self._target = bench, target
        self._steps, self._is_bounded = probe_steps(num_partitions), False

    def run(self, is_exact: bool) -> tuple[Score | None, list[Score]]:
        """The cheapest that reaches the target by more than its standard error, and all timed."""
        best, timed, fewest = None, list[Score](), None
        for at, nprobes in enumerate(self._steps):
            recalls = self._bench.recalls(nprobes)
            factors = [None] if is_exact else list(recalls)
            enough = [
                each for each in factors if recalls[each][0] - recalls[each][1] >= self._target
            ]
            is_last = at + 1 == len(self._steps) or (self._is_bounded and at == _FURTHER_STEPS)
            if enough or (is_last and best is None):
                factor = enough[0] if enough else max(factors, key=lambda each: recalls[each][0])
                setting = Setting(nprobes, factor)
                timed.append(Score(*setting, recalls[factor][0], self._bench.milliseconds(setting)))
            if enough:
                fewest = at if fewest is None else fewest
                if best is None or timed[-1].milliseconds < best.milliseconds:
                    best = timed[-1]
                # More probes can only pay by allowing less refining.
                is_last |= enough[0] is None or timed[-1].milliseconds > _SLACK * best.milliseconds
                is_last |= at == fewest + 3
            if is_last:
                break
        if not self._is_bounded:
            self._steps, self._is_bounded = self._steps[-1 if fewest is None else fewest :], True
        return best, timed
