import tracemalloc

import numpy as np
import pytest

from lance_cuvs.numerics.copies import COPIES_ROW_BYTES, surplus_copies


@pytest.mark.parametrize("seed", range(6))
def test_only_copies_past_the_lowest_ids_are_surplus(seed):
    rng, k = np.random.default_rng(seed), 1 + seed
    distinct = rng.standard_normal((30, 200)).astype("f4")
    distinct[1, ::4] = distinct[0, ::4]  # all that a key is made of
    which = np.r_[0, rng.integers(30, size=150)]
    row_ids = rng.permutation(len(which)).astype(np.uint64)
    earlier = ((which[:, None] == which) & (row_ids[:, None] > row_ids)).sum(axis=1)
    found = set(surplus_copies(distinct[which], row_ids, k))
    assert (
        {*np.flatnonzero((earlier >= k) & (which != 1))} <= found <= {*np.flatnonzero(earlier >= k)}
    )


@pytest.mark.parametrize(("shape", "dtype"), [((8000, 768), "f4"), ((200_000, 8), "u1")])
def test_a_batch_of_copies_is_not_copied(shape, dtype):
    rows, row_ids = np.ones(shape, dtype), np.arange(shape[0], dtype=np.uint64)
    tracemalloc.start()
    try:
        assert len(surplus_copies(rows, row_ids, 10)) == len(rows) - 10
        assert tracemalloc.get_traced_memory()[1] < COPIES_ROW_BYTES * len(rows) + (3 << 20)
    finally:
        tracemalloc.stop()
