import numpy as np
import pytest

from lance_cuvs.backends.contract import Queries
from lance_cuvs.backends.flavours import flavour
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.screening import RowStatus, unit_rows
from quality_data import normal


@pytest.mark.parametrize("metric", Metric)
@pytest.mark.parametrize("dimension", [19, 128, 768])
def test_a_shortlister_keeps_rows_exactly_at_a_limit_and_rejects_most(
    gpu_backend, metric, dimension
):
    rows, vectors = normal(1000, dimension), normal(20, dimension, seed=1, dtype="float64")
    wide = rows.astype(np.float64)
    if metric is Metric.COSINE:
        wide, vectors = unit_rows(wide), unit_rows(vectors)
    by_dot = metric is Metric.DOT
    costs = np.array([(-wide * q if by_dot else np.square(wide - q)).sum(axis=1) for q in vectors])
    thresholds = np.sort(costs[:, :-1], axis=1)[:, 2]
    rows[-1, 0] = np.nan
    backend = flavour(gpu_backend)
    with (
        backend.load_queries(Queries(metric, vectors, rows[:32]), backend.devices()[0]) as loaded,
        loaded.shortlister(len(rows)) as shortlister,
    ):
        shortlister.buffer[:] = rows
        assert shortlister.shortlist(len(rows), np.full(20, np.inf))[1][:-1].all()
        status, shortlisted = shortlister.shortlist(len(rows), thresholds)
        assert status.tolist() == [RowStatus.VALID] * 999 + [RowStatus.NON_FINITE]
        assert shortlisted[:-1][(costs[:, :-1] <= thresholds[:, None]).any(axis=0)].all()
        assert shortlisted.sum() < 200
