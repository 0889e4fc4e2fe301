"""`ef` in measuring, in the recall gate and in tuning."""

import lance
import numpy as np
import pytest
from benchmarks.recall import true_neighbours

import lance_cuvs
from graphs import found, indexed, overlap
from lance_cuvs import InvalidArgumentError
from lance_cuvs.evaluation.recall import Recall
from lance_cuvs.evaluation.settings import Setting, SettingSearch, ef_steps
from samples import write

QUERIES, ROWS = np.split(np.random.default_rng(0).standard_normal((2050, 24), np.float32), [50])
COMMIT = lance.LanceDataset.commit_existing_index_segments


@pytest.fixture
def uri(tmp_path):
    indexed(uri := write(tmp_path, ROWS), "IVF_HNSW_FLAT", m=5)
    return uri


def test_each_ef_has_the_recall_of_lances_own_search(uri):
    table = lance_cuvs.evaluate_index(uri, QUERIES, ef=[40, None, 10], backend="cpu").to_pylist()
    assert [(row["nprobes"], row["ef"]) for row in table] == [(1, None), (1, 10), (1, 40)]
    for row in table:
        by_lance = found(lance.dataset(uri), QUERIES, ef=row["ef"])
        assert row["recall"] == pytest.approx(
            overlap(by_lance, true_neighbours(QUERIES, ROWS, "l2"))
        )
    assert table[1]["recall"] < table[2]["recall"] < table[0]["recall"]


def test_a_target_finds_the_narrowest_ef(uri):
    rows = lance_cuvs.evaluate_index(uri, target_recall=0.9, num_queries=40, backend="cpu")
    recalls, steps = {row["ef"]: row["recall"] for row in rows.to_pylist()}, ef_steps(10)
    narrowest = min(ef for ef in recalls if recalls[ef] >= 0.9)
    assert recalls[steps[steps.index(narrowest) - 1]] < 0.9


def test_the_gate_measures_with_ef(uri):
    options = {"rebuild": True, "min_recall": 0.9, "queries": QUERIES, "backend": "cpu"}
    with pytest.raises(lance_cuvs.RecallError, match="at ef=10, below"):
        lance_cuvs.maintain_index(uri, ef=10, commit=COMMIT, **options)
    assert lance_cuvs.maintain_index(uri, ef=300, commit=COMMIT, **options).recall > 0.97


def test_an_ef_that_lance_would_refuse_or_pass_over_is_refused(uri):
    gated = {"min_recall": 0.5, "commit": COMMIT, "rebuild": True}
    for call, options in ((lance_cuvs.evaluate_index, {}), (lance_cuvs.maintain_index, gated)):
        with pytest.raises(InvalidArgumentError, match="ef=29 is below the 30 rows"):
            call(uri, ef=29, refine_factor=3, **options)
    with pytest.raises(InvalidArgumentError, match="ef=40 applies only to an index with graphs"):
        lance_cuvs.maintain_index(uri, index_type="IVF_SQ", ef=40, **gated)
    indexed(uri, "IVF_SQ")
    with pytest.raises(InvalidArgumentError, match="ef=40 applies only"):
        lance_cuvs.evaluate_index(uri, ef=40)


class MadeUp:
    """Recall is the product of what the probes, the graph and the codes each find."""

    def __init__(self, rng):
        self._probing, self._walking, self._coding = rng.uniform(0, [0.3, 6, 0.3])

    def recall(self, setting):
        nprobes, factor, ef = setting[:3]
        misses = self._probing / nprobes**3, self._walking / ef, self._coding / (factor or 1) ** 2
        return Recall(float(np.prod(np.subtract(1, misses))), 0)

    def milliseconds(self, setting):
        return 1 + setting.nprobes * setting.ef / 100 + 0.1 * (setting.refine_factor or 0)


@pytest.mark.parametrize("seed", range(40))
def test_the_setting_that_is_found_is_nearly_the_cheapest_of_all(seed):
    searcher, steps, factors = MadeUp(np.random.default_rng(seed)), [1, 2, 3, 4], [None, 2, 3, 5]
    every = (
        Setting(nprobes, factor, ef)
        for nprobes in steps
        for factor in factors
        for ef in ef_steps(10)
    )
    enough = [each for each in every if each.allows(10) and searcher.recall(each).value >= 0.9]
    search = SettingSearch(searcher)
    best = search.cheapest_in_graphs(steps, factors, 10, lambda recall: recall.value >= 0.9)
    assert best.recall >= 0.9 and len(search.recalls) < 40
    assert best.milliseconds <= 1.15 * min(map(searcher.milliseconds, enough))
