import json
from dataclasses import replace

import numpy as np
import pytest
from benchmarks import query_cost
from benchmarks.__main__ import regressions
from benchmarks.workloads import WORKLOADS

import lance_cuvs


def test_only_a_slowdown_past_the_threshold_or_lost_recall_is_a_regression():
    then = {name: {"seconds": 1.0, "recall": 0.5} for name in ("same", "slow", "poor", "gone")}
    now = {
        "same": {"seconds": 1.1, "recall": 0.497},
        "slow": {"seconds": 1.2},
        "poor": {"seconds": 0.1, "recall": 0.49},
        "new": {"seconds": 9.0},
    }
    assert [line.split()[0] for line in regressions(now, then, 0.15)] == ["poor", "slow"]


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_recall_is_measured_against_the_true_neighbours(tmp_path, monkeypatch, metric):
    monkeypatch.setattr("benchmarks.workloads._CHUNK", 1000)
    workload = replace(WORKLOADS["small"], rows=2500, metric=metric, folder=tmp_path)
    workload.ensure_written()
    exact = lance_cuvs.nearest_exact(
        workload.uri, "vector", workload.queries(), metric_type=metric, backend="cpu"
    )
    truth = np.load(f"{workload.uri}.npz")["truth"]
    found = exact["_rowid"].to_numpy().reshape(truth.shape)
    assert (np.sort(found) == np.sort(truth)).mean() > 0.999  # float32 may swap a near tie


@pytest.mark.parametrize("index", ["IVF_SQ", "IVF_HNSW_SQ"])
def test_each_cost_is_that_of_a_search_which_reaches_its_recall(tmp_path, index):
    workload = replace(WORKLOADS["tiny"], rows=1000, folder=tmp_path)
    workload.ensure_written()
    figures = query_cost.measure(workload, index, "cpu", queries=5)
    assert all(figures[str(each)]["recall"] >= each for each in query_cost.RECALLS)


def test_the_manuals_tables_and_plots_are_those_of_the_kept_figures(tmp_path):
    """If not, run `python -m benchmarks.publish`."""
    publish = pytest.importorskip("benchmarks.publish")
    manual = publish.Manual(json.loads(publish.FIGURES.read_text()))
    for page in publish.PAGES:
        assert page.read_text() == publish.filled(page.read_text(), manual)
    for name, draw in publish.plots(manual).items():
        publish.save_plot(draw, tmp_path / name)
        for folder in (tmp_path, publish.ROOT / "docs"):
            assert publish.data_mark() in (folder / name).read_text()
