"""`knn_graph`, against every distance in float64."""

import subprocess
import sys
import threading
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace

import lance
import numpy as np
import pyarrow as pa
import pytest
from benchmarks.run import peak_memory

from histories import random_history, vector_array
from lance_cuvs import InvalidColumnError, InvalidInputError, MemoryLimitError, knn_graph
from lance_cuvs.search import self_join
from quality_data import METRICS, bits, multivectors, normal, plain_distances, report_of, written

pytestmark = pytest.mark.usefixtures("small_batches")


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    for name in ("_GPU_BLOCK_ROWS", "_CPU_BLOCK_ROWS"):
        monkeypatch.setattr(self_join, name, 300)


def assert_exact(dataset, metric, backend, k=10, column="v", filter=None, **options):
    reader = knn_graph(
        dataset, column, k=k, metric_type=metric, filter=filter, backend=backend, **options
    )
    batches = list(reader)
    table = pa.Table.from_batches(batches, reader.schema)
    row_ids, costs, distances = plain_distances(dataset, None, metric, column, filter)
    np.fill_diagonal(costs, np.inf)
    best = np.lexsort((np.broadcast_to(row_ids, costs.shape), costs))[:, : min(k, len(costs) - 1)]
    distances = np.take_along_axis(distances, best, axis=1)
    kept = distances <= options.get("max_distance", np.inf)
    np.testing.assert_array_equal(table["_rowid"], np.repeat(row_ids, kept.sum(axis=1)))
    np.testing.assert_array_equal(table["neighbor"], row_ids[best][kept])
    np.testing.assert_allclose(table["_distance"], distances[kept], rtol=1e-11, atol=1e-13)
    assert sum(len(each["_rowid"].unique()) for each in batches) == kept.any(axis=1).sum()
    assert report_of(table).backend == backend
    return table


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.pairwise
def test_every_row_has_the_neighbours_of_float64(tmp_path, backend, metric, dtype):
    dataset = written(tmp_path, normal(800, 19, dtype=dtype), max_rows_per_file=330)
    table = assert_exact(dataset, metric, backend)
    assert table.schema.types == [pa.uint64(), pa.uint64(), pa.float64()]


def test_binary_rows_have_the_neighbours_of_a_count(tmp_path, backend):
    assert_exact(written(tmp_path, bits(800, 3)), "hamming", backend)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("noise", [0, 1e-4])
def test_crowds_of_copies_are_ranked_in_full(tmp_path, backend, metric, noise):
    # Groups of 2, 30 and 300, which overflow one list after another.
    rows = np.repeat(normal(103), [300, 30, 30] + [2] * 100, axis=0)
    rows += noise * normal(len(rows), seed=1)
    assert_exact(written(tmp_path, rows), metric, backend, k=3)


@pytest.mark.parametrize("seed", range(3))
def test_any_history_is_joined_by_its_own_row_ids(tmp_path, backend, seed):
    history = random_history(tmp_path, seed, rows=200, steps=4, dimension=8)
    assert_exact(history.dataset, METRICS[seed], backend, column=history.column)


def test_the_filter_holds_for_both_ends_and_invalid_rows_have_no_edge(tmp_path, backend):
    rows = normal(1500)
    rows[[1, 700]], rows[4] = np.nan, 0
    dataset = written(tmp_path, vector_array(rows, np.arange(1500) % 50 == 7))
    assert_exact(dataset, "cosine", backend, filter="id % 3 = 1")


@pytest.mark.parametrize(("metric", "most"), [("l2", 9), ("cosine", 0.3), ("dot", -12)])
def test_edges_past_the_greatest_distance_are_left_out(tmp_path, backend, metric, most):
    table = assert_exact(written(tmp_path, normal(700)), metric, backend, max_distance=most)
    assert 100 < len(table) < 3500


@pytest.mark.parametrize("k", [1, 10**12])
def test_k_may_exceed_the_table(tmp_path, backend, k):
    assert_exact(written(tmp_path, normal(40)), "dot", backend, k)


@pytest.mark.parametrize("rows", [0, 1])
def test_a_table_without_two_rows_has_no_edges(tmp_path, backend, rows):
    assert not knn_graph(written(tmp_path, normal(rows)), backend=backend).read_all()


def test_several_devices_share_the_blocks(tmp_path, backend, monkeypatch):
    real, used, all_busy = self_join.choose, set(), threading.Event()

    class Watched:
        def __init__(self, backend):
            self.name, self.caveats, self._backend = backend.name, (), backend
            self.searching_memory = backend.searching_memory

        @contextmanager
        def load_queries(self, queries, device):
            used.add(device.id)
            if len(used) == 3:
                all_busy.set()
            assert all_busy.wait(60)
            with self._backend.load_queries(queries, device) as loaded:
                yield loaded

    def thrice(*arguments):
        choice = real(*arguments)
        devices = [replace(choice.devices[0], id=name) for name in "abc"]
        return replace(choice, backend=Watched(choice.backend), devices=devices)

    monkeypatch.setattr(self_join, "choose", thrice)
    monkeypatch.setattr(self_join, "_PRODUCTS_PER_GPU", 1)
    table = assert_exact(written(tmp_path, normal(900, 4)), "l2", backend)
    assert {each.id for each in report_of(table).devices} == used == set("abc")


def test_the_version_that_was_open_is_joined(tmp_path):
    dataset = written(tmp_path, normal(50))
    reader = knn_graph(tmp_path, k=1, backend="cpu")
    dataset.delete("id < 25")
    assert len(reader.read_all()) == 50


def test_lance_can_store_the_edges_as_they_come(tmp_path, backend):
    dataset = written(tmp_path / "rows", normal(700))
    edges = knn_graph(dataset, k=2, backend=backend)
    renamed = pa.schema(each.with_name(each.name.strip("_")) for each in edges.schema)
    batches = (each.rename_columns(renamed.names) for each in edges)
    assert lance.write_dataset(batches, tmp_path / "edges", renamed).count_rows() == 1400


def test_a_table_larger_than_the_limit_is_joined_within_it(tmp_path, monkeypatch):
    monkeypatch.setattr(self_join, "_CPU_BLOCK_ROWS", 1 << 20)
    dataset = written(tmp_path, normal(3000, 4))
    tracemalloc.start()
    try:
        reader = knn_graph(dataset, k=400, backend="cpu", host_memory_limit="96MiB")
        sizes = [len(batch) for batch in reader]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(sizes) == 3000 * 400 and len(sizes) > 4 and peak < 72 << 20


@pytest.mark.alone_on_the_gpu
@pytest.mark.parametrize(("rows", "mib"), [(40_000, 32), (150_000, 128), (300_000, 256)])
def test_a_table_larger_than_the_gpus_limit_is_joined_within_it(
    tmp_path, gpu_backend, monkeypatch, rows, mib
):
    monkeypatch.undo()  # the plan's own sizes
    dataset, figures = written(tmp_path, normal(rows, 256)), {}
    whole = knn_graph(dataset, backend=gpu_backend).read_all()
    with peak_memory(figures, on_gpu=True):
        assert knn_graph(dataset, backend=gpu_backend, memory_limit=mib << 20).read_all() == whole
    assert 0 < figures["gpu_gib"] <= mib / 1024


def lanes():
    return [each for each in threading.enumerate() if "lance-cuvs-lane" in each.name]


def test_progress_rises_to_every_row_and_its_error_reaches_the_reader(tmp_path, backend):
    rows, calls = normal(1000, 4), []
    rows[5] = np.nan
    dataset = written(tmp_path, rows)
    knn_graph(dataset, backend=backend, progress=lambda *call: calls.append(call)).read_all()
    assert calls[3:] and calls == sorted(calls) and calls[-1] == ("search", 1000, 1000)
    reader = knn_graph(dataset, backend=backend, progress=lambda _, done, __: 1 / (not done))
    with pytest.raises(ZeroDivisionError):
        reader.read_all()
    assert not lanes()


def test_a_reader_that_is_dropped_stops_its_searches(tmp_path, backend):
    reader = knn_graph(written(tmp_path, normal(3000, 4)), backend=backend)
    reader.read_next_batch()
    assert lanes()
    del reader
    assert not lanes()


def test_a_program_ends_cleanly_with_a_reader_half_read(tmp_path, backend):
    written(tmp_path, normal(20_000, 4))
    code = (
        f"import lance_cuvs; edges = lance_cuvs.knn_graph({str(tmp_path)!r}, backend={backend!r}); "
        "print(edges.read_next_batch()['_rowid'][0])"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (ended.stdout, ended.stderr) == ("0\n", "")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 0}, InvalidInputError, "k=0"),
        ({"progress": "yes"}, InvalidInputError, "progress"),
        ({"filter": "colour = 1"}, InvalidInputError, "does not take filter"),
        ({"host_memory_limit": "1MiB"}, MemoryLimitError, "host_memory_limit"),
    ],
)
def test_the_call_itself_refuses_what_cannot_run(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        knn_graph(written(tmp_path, normal(50)), backend="cpu", **options)


def test_multivectors_are_refused(tmp_path):
    with pytest.raises(InvalidColumnError, match=r"several vectors a row.*nearest_exact"):
        knn_graph(written(tmp_path, multivectors(9)))
