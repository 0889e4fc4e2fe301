"""Cases of the benchmark's recall suite that plain k-means loses."""

import numpy as np
import pytest
from benchmarks.distributions import SETS
from benchmarks.recall import Case, shortfalls

pytestmark = pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")


@pytest.mark.parametrize(
    ("name", "metric"),
    [("unequal_lengths", "l2"), ("uneven_blobs", "l2"), ("heavy_tails", "dot")],
)
def test_recall_is_no_worse_than_lances(tmp_path, backend, name, metric):
    case = Case(SETS[name], metric, tmp_path, str(tmp_path / "source"))
    assert np.subtract(case.by_us(backend), case.by_lance()).min() > -0.01


def test_a_shortfall_is_against_lance_or_the_same_backends_nearest_codes():
    recalls = {
        "lance": [0.5, 0.9],
        "cpu": [0.6, 0.895],
        "cpu-search": [0.58, 0.95],
        "jit": [0.5, 0.88],
    }
    assert shortfalls(recalls) == ["cpu-search is 0.020 below cpu", "jit is 0.020 below lance"]
