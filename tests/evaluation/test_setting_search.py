"""The search for the cheapest setting, against trying every one."""

from itertools import product

import numpy as np
import pytest

from lance_cuvs.evaluation.recall import Recall
from lance_cuvs.evaluation.settings import REFINE_FACTORS, Setting, SettingSearch, probe_steps


class Curves:
    """An index whose recall and time rise with either setting, at random rates."""

    def __init__(self, seed):
        self._probing, self._refining, self._price = np.random.default_rng(seed).lognormal(size=3)

    def recall(self, setting):
        probed = 1 - 1 / (1 + self._probing * setting.nprobes)
        return Recall(probed * (1 - np.exp(-self._refining * (setting.refine_factor or 1))), 0)

    def milliseconds(self, setting):
        return 1 + 0.1 * setting.nprobes + self._price * (setting.refine_factor or 0)


@pytest.mark.parametrize("seed", range(30))
def test_it_finds_about_the_cheapest_setting_in_a_few_tries(seed):
    index, steps, target = Curves(seed), probe_steps(256), [0.5, 0.9, 0.998][seed % 3]
    every = [Setting(*each) for each in product(steps, REFINE_FACTORS)]
    times = [index.milliseconds(each) for each in every if index.recall(each).value >= target]
    search = SettingSearch(index)
    best = search.cheapest(steps, REFINE_FACTORS, lambda recall: recall.value >= target)
    assert len(search.recalls) <= len(steps) + len(REFINE_FACTORS)
    assert (best is None) == (not times)
    assert best is None or (best.recall >= target and best.milliseconds <= 1.1 * min(times))
