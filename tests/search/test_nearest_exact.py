import threading
import tracemalloc
from functools import partial

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from histories import random_history, vector_array
from lance_cuvs import (
    InvalidArgumentError,
    InvalidDataError,
    InvalidInputError,
    MemoryLimitError,
    nearest_exact,
)
from quality_data import (
    METRICS,
    bits,
    lance_search,
    normal,
    plain_neighbours,
    report_of,
    written,
)

ROWS = 3000  # several batches, so that most rows meet finite thresholds
each_metric = pytest.mark.parametrize("metric", METRICS)
pytestmark = pytest.mark.usefixtures("small_batches")


def assert_exact(dataset, queries, metric, backend, k=10, column="v", filter=None):
    table = nearest_exact(
        dataset, column, queries, k=k, metric_type=metric, filter=filter, backend=backend
    )
    row_ids, distances = plain_neighbours(dataset, queries, k, metric, column, filter)
    assert table["query"].to_pylist() == np.repeat(range(len(queries)), row_ids.shape[1]).tolist()
    np.testing.assert_array_equal(table["_rowid"], row_ids.ravel())
    slack = {"cosine": 1e-15, "dot": 1e-13}.get(metric, 0)
    np.testing.assert_allclose(table["_distance"], distances.ravel(), rtol=1e-11, atol=slack)
    assert report_of(table).backend == backend
    return report_of(table)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return written(tmp_path_factory.mktemp("small"), normal(50, 3))


@each_metric
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_neighbours_are_those_of_float64(tmp_path, backend, metric, dtype):
    dataset = written(tmp_path, normal(ROWS, 19, dtype=dtype), max_rows_per_file=1100)
    report = assert_exact(dataset, normal(7, 19, seed=1, dtype="float64"), metric, backend)
    assert 10 <= report.rows_rechecked < ROWS / 4
    assert report.rows_indexed == sum(report.rows_read.values()) == ROWS


@each_metric
def test_rows_and_distances_are_those_of_a_flat_search_by_lance(tmp_path, backend, metric):
    dataset, queries = written(tmp_path, normal(ROWS)), normal(4, seed=1)
    table = nearest_exact(tmp_path, "v", queries, k=5, metric_type=metric, backend=backend)
    flat = pa.concat_tables(lance_search(dataset, each, 5, metric=metric) for each in queries)
    assert table.schema.types == [pa.int64(), pa.uint64(), pa.float64()]
    assert table["_rowid"].to_pylist() == flat["_rowid"].to_pylist()
    np.testing.assert_allclose(table["_distance"], flat["_distance"], rtol=1e-5)


@each_metric
@pytest.mark.parametrize(("dtype", "gap"), [("float32", 1e-6), ("float64", 1e-9)])
def test_near_ties_are_settled(tmp_path, backend, metric, dtype, gap):
    rows = np.tile(normal(20), (ROWS // 20, 1)) + gap * normal(ROWS, seed=1, dtype="float64")
    assert_exact(written(tmp_path, rows.astype(dtype)), normal(9, seed=2), metric, backend)


@each_metric
@pytest.mark.parametrize("distinct", [1, 7, 400])
def test_duplicates_go_by_row_id(tmp_path, backend, metric, distinct):
    vectors = normal(distinct, 19)
    rows = vectors[np.random.default_rng(0).integers(distinct, size=ROWS)]
    dataset = written(tmp_path, rows, max_rows_per_file=400)
    assert_exact(dataset, np.vstack([normal(5, 19, seed=1), vectors[:1]]), metric, backend)


@pytest.mark.parametrize("metric", ["l2", "dot"])
def test_different_rows_that_tie_go_by_row_id(tmp_path, backend, metric):
    dataset = written(tmp_path, np.sign(normal(ROWS, 8)), max_rows_per_file=400)
    queries = np.vstack([np.sign(normal(5, 8, seed=1)), np.zeros(8)])
    assert_exact(dataset, queries, metric, backend, k=30)


@each_metric
@pytest.mark.parametrize(("dtype", "offset"), [("float32", 1e4), ("float64", 1e7)])
def test_a_far_offset_costs_neither_exactness_nor_work(tmp_path, backend, metric, dtype, offset):
    dataset = written(tmp_path, normal(ROWS, dtype=dtype) + offset)
    report = assert_exact(dataset, normal(6, seed=1, dtype=dtype) + offset, metric, backend)
    assert report.rows_rechecked < ROWS / 4


@each_metric
@pytest.mark.parametrize(
    ("dtype", "scale"), [("float32", 1e-30), ("float32", 1e30), ("f8", 1e-140), ("f8", 1e140)]
)
def test_extreme_scales_are_exact(tmp_path, backend, metric, dtype, scale):
    dataset = written(tmp_path, normal(ROWS, dtype=dtype) * scale)
    assert_exact(dataset, normal(6, seed=1, dtype=dtype) * scale, metric, backend)


@each_metric
@pytest.mark.parametrize("queries_too", [False, True])
def test_outliers_past_narrow_floats_are_exact(tmp_path, backend, metric, queries_too):
    rows, queries = normal(ROWS, dtype="float64"), normal(8, seed=1, dtype="float64")
    rows[::100] *= np.logspace(-60, 60, ROWS // 100)[:, None]
    if queries_too:
        queries = np.vstack([queries, 1e6 * queries[:1], 1.01 * rows[[2000, 2900]]])
    k = 10 if metric != "l2" or not queries_too else 1  # after the first, float64 itself is blind
    assert_exact(written(tmp_path, rows), queries, metric, backend, k)


@each_metric
def test_sorted_rows_are_exact(tmp_path, backend, metric):
    rows = normal(ROWS) + np.linspace(-40, 40, ROWS, dtype=np.float32)[:, None]
    assert_exact(written(tmp_path, rows), rows[[0, ROWS // 2, -1]] + 1, metric, backend)


@pytest.mark.parametrize("seed", range(6))
def test_any_history_is_searched_by_its_own_row_ids(tmp_path, backend, seed):
    history = random_history(tmp_path, seed, rows=200, steps=4, dimension=8)
    queries = normal(4, 8, seed=seed + 100)
    assert_exact(history.dataset, queries, METRICS[seed % 3], backend, column=history.column)


@each_metric
def test_deleted_and_invalid_rows_are_never_neighbours(tmp_path, backend, metric):
    rows = normal(ROWS)
    queries = rows[[5, 1001, 1002, 2005, 2999]].copy()
    rows[1001, 3], rows[1002, 0], rows[1003] = np.nan, np.inf, 0
    dataset = written(tmp_path, vector_array(rows, np.arange(ROWS) < 700), max_rows_per_file=600)
    dataset.delete("id >= 2000 AND id % 2 = 1")
    reasons = assert_exact(dataset, queries, metric, backend).left_out_reasons
    assert reasons == {"null": 700, "non_finite": 2} | (
        {"zero_norm": 1} if metric == "cosine" else {}
    )


@pytest.mark.parametrize("k", [1, 700, 10**12])
def test_k_may_exceed_a_batch_or_the_dataset(tmp_path, backend, k):
    rows = normal(1500)
    rows[7] = np.nan
    assert_exact(written(tmp_path, rows), normal(3, seed=1), "l2", backend, k)


def test_more_queries_than_are_compared_at_once(tmp_path, backend):
    assert_exact(written(tmp_path, normal(1200, 4)), normal(1100, 4, seed=1), "l2", backend, k=3)


@pytest.mark.parametrize("rows", [0, 4])
def test_a_column_without_valid_rows_has_no_neighbours(tmp_path, backend, rows):
    dataset = written(tmp_path, np.full((rows, 4), np.nan, np.float32))
    table = nearest_exact(dataset, "v", normal(2, 4), backend=backend)
    assert (table.num_rows, table.column_names) == (0, ["query", "_rowid", "_distance"])


def test_a_row_too_long_for_float64_is_named(tmp_path, backend):
    rows = normal(20, dtype="float64")
    rows[11] = 1e200
    with pytest.raises(InvalidDataError, match="_rowid 11 is longer"):
        nearest_exact(written(tmp_path, rows), "v", rows[0], backend=backend)


def test_a_flood_of_duplicates_stays_within_the_memory_limit(tmp_path):
    dataset = written(tmp_path, np.ones((40_000, 4), np.float32))
    tracemalloc.start()
    try:
        table = nearest_exact(
            dataset, "v", normal(500, 4), backend="cpu", host_memory_limit="96MiB"
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert table["_rowid"].to_pylist() == [*range(10)] * 500
    assert peak < 96 << 20
    assert report_of(table).rows_rechecked < 2000


@pytest.mark.parametrize(("k", "limit"), [(50, "1MiB"), (1, "2MiB")])
def test_a_search_that_cannot_fit_names_the_setting(small, k, limit):
    with pytest.raises(MemoryLimitError, match=r"query vectors.*host_memory_limit"):
        nearest_exact(small, "v", normal(999, 3), k=k, backend="cpu", host_memory_limit=limit)


TYPED = [[1, 2, 3], [0, -1, 5]]


@pytest.mark.parametrize(
    "queries",
    [
        TYPED,
        np.array(TYPED, np.int8),
        np.array(TYPED, ">f4", order="F"),
        [np.array(each) for each in TYPED],
        pa.array(TYPED),
        pa.array(TYPED).to_numpy(zero_copy_only=False),
        pa.array(TYPED, pa.list_(pa.int32(), 3)),
        pa.chunked_array([TYPED[:1], TYPED[1:]], pa.list_(pa.float32(), 3)),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(TYPED, np.float32)),
    ],
)
def test_queries_may_come_in_any_usual_form(small, queries):
    found = nearest_exact(small, "v", queries, backend="cpu")["_rowid"]
    np.testing.assert_array_equal(found, plain_neighbours(small, TYPED, 10, "l2")[0].ravel())


@pytest.mark.parametrize("query", [TYPED[0], np.array(TYPED[0], "f2"), pa.array([1.0, 2, 3])])
def test_one_vector_is_one_query(small, query):
    found = nearest_exact(small, "v", query, backend="cpu")["_rowid"]
    np.testing.assert_array_equal(found, plain_neighbours(small, TYPED, 10, "l2")[0][0])


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ([[1, 2, 3], [1, np.nan, 3]], "Query 1 holds NaN"),
        ([[1, 2, 3], [1, None, 3]], "Query 1 holds NaN, infinity or a null"),
        ([[1, 2, 3], None], "equally long"),
        (pa.array([[1, 2, 3], None]), "Query 1 is null"),
        (pa.array([[1, 2, 3], None], pa.list_(pa.float32(), 3)), "Query 1 is null"),
        ([[1, 2, 3], [0, 0, 0]], "Query 1 is a zero vector"),
        ([1e200, 0, 0], "Query 0 is longer"),
        ([[1, 2]], r"shape \(1, 2\), but column 'v' has dimension 3"),
        ([[1, 2, 3], [1, 2]], "equally long"),
        (pa.array([[1, 2, 3], [1, 2]]), "equally long"),
        (np.empty((0, 3)), "one or more"),
        (np.ones((2, 2, 3)), r"shape \(2, 2, 3\)"),
        ("shoes", "element type"),
        (None, "element type"),
    ],
)
def test_bad_queries_are_refused_by_position(small, queries, message):
    with pytest.raises(InvalidArgumentError, match=message):
        nearest_exact(small, "v", queries, metric_type="cosine", backend="cpu")


@each_metric
@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("filter", ["id % 7 = 3", "id >= 2995", pc.field("id") < 1200], ids=str)
@pytest.mark.pairwise
def test_only_rows_that_pass_the_filter_are_neighbours(tmp_path, backend, metric, stable, filter):
    rows = normal(ROWS)
    rows[[3, 4, 2996]] = np.nan
    dataset = written(tmp_path, rows, max_rows_per_file=700, enable_stable_row_ids=stable)
    dataset.delete("id % 5 = 0")
    dataset.update({"id": "id"}, "id % 11 = 0")  # which moves rows, and with them stable ids
    report = assert_exact(dataset, normal(5, seed=1), metric, backend, filter=filter)
    assert report.rows_indexed + report.rows_left_out == dataset.count_rows(filter)


def test_a_filter_that_no_row_passes_gives_no_neighbours(small, backend):
    table = nearest_exact(small, "v", normal(2, 3), filter="id < 0", columns="id", backend=backend)
    assert table.to_pydict() == {"query": [], "_rowid": [], "_distance": [], "id": []}


@each_metric
def test_a_neighbour_may_be_exactly_at_the_greatest_distance(tmp_path, backend, metric):
    dataset, queries = written(tmp_path, normal(ROWS)), normal(6, seed=1)
    search = partial(nearest_exact, dataset, "v", queries, metric_type=metric, backend=backend)
    every = search()
    for place in (0, 17, 59):
        most = np.sort(every["_distance"])[place]
        assert search(max_distance=most) == every.filter(pc.field("_distance") <= most)
        assert len(search(max_distance=np.nextafter(most, -np.inf))) == place


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_distance_of_zero_finds_the_copies(tmp_path, backend, metric, dtype):
    rows = normal(700, 35, dtype=dtype)
    dataset = written(tmp_path, np.vstack([rows, rows[:2]]))
    table = nearest_exact(
        dataset,
        "v",
        rows[:3].tolist(),
        metric_type=metric,
        max_distance=np.float32(0),
        backend=backend,
    )
    assert table["_rowid"].to_pylist() == [0, 700, 1, 701, 2]


@pytest.mark.parametrize("stable", [False, True])
def test_columns_come_beside_each_neighbour(tmp_path, stable):
    ids = np.arange(60)
    columns = {"id": ids, "id + 1": -ids, "query": [f"text {each}" for each in ids]}
    nested = [{"a": each, "b": str(each)} if each % 3 else None for each in ids.tolist()]
    source = pa.table({"v": vector_array(normal(60)), "meta": nested, **columns})
    dataset = lance.write_dataset(
        source, tmp_path, max_rows_per_file=25, enable_stable_row_ids=stable
    )
    dataset.delete("id % 4 = 0")
    search = partial(nearest_exact, dataset, "v", normal(9, seed=1), backend="cpu")
    table = search(columns=["id", "id + 1", "meta.b", "meta", "v"])
    assert table.column_names == [
        "query",
        "_rowid",
        "_distance",
        "id",
        "id + 1",
        "meta.b",
        "meta",
        "v",
    ]
    assert table.select(range(3)) == search()
    live = dataset.to_table(["id"], with_row_id=True)
    assert table["id"] == live["id"].take(
        pc.index_in(table["_rowid"], live["_rowid"].combine_chunks())
    )
    rows = source.take(table["id"])
    assert table.select(["id + 1", "meta", "v"]) == rows.select(["id + 1", "meta", "v"])
    assert table["meta.b"] == pc.struct_field(rows["meta"], "b")
    assert search(columns={"text": "query"})["text"] == rows["query"]
    with pytest.raises(InvalidArgumentError, match=r"columns={'table_query': 'query'}"):
        search(columns=["query"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["id * 2"]}, r"'id \* 2' is no column.*'v', 'id'"),
        ({"columns": [1]}, "must list the names"),
        ({"filter": "colour = 1"}, "Lance does not take filter"),
        ({"filter": pc.field("id") == "a"}, "Lance does not take filter"),
        ({"filter": 1}, "must be SQL"),
        ({"max_distance": np.nan}, "max_distance=nan must be a number"),
        ({"max_distance": "0.1"}, "must be a number"),
        ({"metric_type": "hamming"}, "is for uint8, and column 'v' holds float32"),
    ],
)
def test_bad_options_are_refused_before_a_row_is_read(small, options, message):
    with pytest.raises(InvalidInputError, match=message):
        nearest_exact(small, "v", normal(1, 3), progress=lambda *_: 1 / 0, backend="cpu", **options)


@pytest.mark.parametrize("size", [1, 7, 19, 128])
def test_binary_neighbours_are_those_of_a_count_and_of_lance(tmp_path, backend, size):
    dataset, queries = written(tmp_path, bits(ROWS, size)), bits(6, size, seed=1)
    assert_exact(dataset, queries, "hamming", backend)
    table = nearest_exact(dataset, "v", queries.tolist(), backend=backend)
    flat = pa.concat_tables(lance_search(dataset, each, 10) for each in queries)
    assert table["_distance"].to_pylist() == flat["_distance"].to_pylist()


@pytest.mark.parametrize(
    ("queries", "metric", "message"),
    [
        ([[1, -2]], None, "must hold uint8"),
        (np.ones(16, bool), None, "numpy.packbits"),
        (b"ab", None, "numpy.frombuffer"),
        ([[0.5, 2]], None, "numpy.packbits"),
        (np.ones((1, 16), np.uint8), None, "8 bits to a byte"),
        ([[1, 2]], "cosine", "only by hamming distance, not Cosine"),
    ],
)
def test_binary_queries_must_be_bytes(tmp_path, queries, metric, message):
    with pytest.raises(InvalidArgumentError, match=message):
        nearest_exact(written(tmp_path, bits(9, 2)), "v", queries, metric_type=metric)


def test_progress_rises_to_every_row_and_its_error_stops_the_lanes(tmp_path, backend):
    dataset, calls = written(tmp_path, normal(ROWS)), []
    nearest_exact(
        dataset, "v", normal(2), backend=backend, progress=lambda *call: calls.append(call)
    )
    assert calls[1:] and calls == sorted(calls) and calls[-1] == ("search", ROWS, ROWS)
    with pytest.raises(ZeroDivisionError):
        nearest_exact(dataset, "v", normal(2), backend=backend, progress=lambda *_: 1 / 0)
    assert not [each for each in threading.enumerate() if "lance-cuvs-lane" in each.name]
