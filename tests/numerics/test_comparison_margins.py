import numpy as np
import pytest

from lance_cuvs.numerics.comparison import Comparison
from lance_cuvs.numerics.pairs import Vectors, costs_of


@pytest.mark.parametrize("by_dot", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_no_pair_that_matters_is_ruled_out_in_any_frame(seed, by_dot):
    rng = np.random.default_rng(seed)
    width, k = int(rng.choice([1, 3, 64, 700])), 3
    size, spread, remoteness = 10.0 ** rng.uniform([-100, -12, -3], [100, 0, 6])
    place = rng.standard_normal(width) * size
    rows = place + rng.standard_normal((60, width)) * size * spread
    queries = place + rng.standard_normal((5, width)) * size * spread * remoteness
    centre = place * rng.choice([0, 1, 1, -30])
    scale = 10.0 ** rng.choice([-25, -20, 0, 0, 0, 17, 25]) / (size * spread)
    comparison, ids = Comparison(queries, centre, scale, by_dot), np.arange(60, dtype=np.uint64)

    def contenders(thresholds, k):
        pairs = comparison.contenders(rows, ids, thresholds, k)
        costs = np.full((60, 5), np.inf)
        costs[pairs[::-1]] = costs_of(pairs, Vectors(queries), Vectors(rows), by_dot=by_dot)
        return costs

    costs = contenders(np.full(5, np.inf), 60)
    terms = -rows[:, None] * queries if by_dot else np.square(rows[:, None] - queries)
    np.testing.assert_allclose(costs, terms.sum(axis=2), rtol=1e-9)
    thresholds = np.sort(costs, axis=0)[k - 1]
    matter = costs <= thresholds
    np.testing.assert_array_equal(contenders(thresholds, 60)[matter], costs[matter])
    np.testing.assert_array_equal(contenders(np.full(5, np.inf), k)[matter], costs[matter])
