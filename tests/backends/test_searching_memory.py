"""A GPU search's memory formula, against the sizes that it asks for. No kernel runs."""

from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest

from lance_cuvs.backends.contract import Queries, SearchShape
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.pairs import Vectors

searcher = pytest.importorskip("lance_cuvs.backends.cuda.searcher")
PAGE = 2 << 20


def pages(sizes):
    """The driver gives a large array pages of its own, and lets small ones share."""
    small = sum(size for size in sizes if size <= PAGE // 2)
    return sum(-(-size // PAGE) for size in [small, *(size for size in sizes if size > PAGE // 2)])


@pytest.mark.parametrize("seed", range(20))
def test_the_formula_covers_every_array_in_whole_pages(monkeypatch, seed):
    sizes, rng = [], np.random.default_rng(seed)

    def allocate(size):
        sizes.append(size)
        return PAGE

    def to_device(values, dtype):
        return allocate(values.size * np.dtype(dtype).itemsize)

    workspace = Mock(allocate=allocate, to_device=to_device, pinned=np.empty)
    monkeypatch.setattr(searcher, "Turns", Mock())
    monkeypatch.setattr(searcher, "open_workspace", lambda _: nullcontext(workspace))
    metric, dtype = list(Metric)[seed % len(Metric)], np.dtype(rng.choice(["f2", "f4", "f8"]))
    dtype = np.dtype("u1") if metric.on_bits else dtype
    count, batch_rows, dimension, k, lanes = (
        int(2**each) for each in rng.uniform([8, 8, 3, 0, 0], [15, 15, 9, 7, 4])
    )
    shape = SearchShape(metric, dimension, dtype, count, k, dtype.itemsize)
    vectors = Vectors.of(np.ones((count, dimension), dtype), metric)
    loaded = searcher.DeviceQueries(workspace, Mock(), Queries(shape, vectors, vectors[:32]), None)
    for _ in range(lanes):
        with loaded.searcher(batch_rows):
            pass
    planned = searcher.searching_memory(shape, batch_rows, lanes).device
    assert pages(sizes) * PAGE <= planned <= sum(sizes) + (12 + 7 * lanes << 20)
