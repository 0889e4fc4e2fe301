"""What `tune` recommends, built and then measured by Lance on other queries."""

import lance
import numpy as np
import pytest

import lance_cuvs
from audits import commit
from lance_cuvs import InvalidArgumentError
from samples import INDEX_TYPES, blobs, digest_of, write
from searching import flat_data

BUILT_BY = ["index_type", "num_partitions", "num_sub_vectors", "num_bits", "codes"]


def tune(uri, **options):
    return lance_cuvs.tune(uri, "vector", **{"target_recall": 0.9, "backend": "cpu", **options})


def measured(uri, row, queries, metric, backend, k=10):
    dataset, options = lance.dataset(uri), {name: row[name] for name in BUILT_BY}
    segment = lance_cuvs.build_segment(
        dataset, "vector", metric_type=metric, backend=backend, **options
    )
    commit(dataset, segment)
    exact = lance_cuvs.nearest_exact(uri, "vector", queries, k=k, metric_type=metric, backend="cpu")
    settings = {name: row[name] for name in ("nprobes", "refine_factor", "ef")}
    nearest = {"column": "vector", "q": queries, "k": k, **settings}
    found = dataset.to_table(["_distance"], with_row_id=True, nearest=nearest)
    wanted = exact["_rowid"].to_numpy().reshape(-1, k)[found["query_index"].to_numpy()]
    return (wanted == found["_rowid"].to_numpy()[:, None]).sum() / len(exact)


@pytest.mark.slow
def test_every_row_keeps_its_promise_and_the_dataset_is_untouched(tmp_path, backend):
    rows, fresh = (each[:, :8].copy() for each in flat_data(13_000))
    nulls = np.arange(len(rows)) % 97 == 0
    uri = write(tmp_path, rows, nulls=nulls, max_rows_per_file=5000)
    lance.dataset(uri).delete("_rowid % 101 = 0")
    before = digest_of(tmp_path)

    table = tune(uri, metric_type="cosine", backend=backend)

    assert digest_of(tmp_path) == before
    assert table.column_names == [
        *BUILT_BY, "nprobes", "refine_factor", "recall", "milliseconds", "bytes_per_row", "ef",
    ]  # fmt: skip
    assert set(table["index_type"].to_pylist()) == {*INDEX_TYPES, "IVF_HNSW_SQ"}
    assert table.equals(table.sort_by("milliseconds"))
    for row in table.to_pylist():
        assert row["recall"] >= 0.9
        assert measured(uri, row, fresh, "cosine", backend) == pytest.approx(
            row["recall"], abs=0.02
        )


@pytest.mark.slow
def test_a_sample_tells_the_recall_of_the_whole_table(tmp_path, exact_backend):
    rows, fresh = flat_data(60_000)
    uri, options = write(tmp_path, rows), {"k": 3, "backend": exact_backend}
    table = tune(uri, target_recall=0.8, max_rows=6000, max_bytes_per_row=12, **options)
    assert len(table) and max(table["bytes_per_row"].to_pylist()) <= 12
    for row in table.sort_by("bytes_per_row").to_pylist()[:2]:
        found = measured(uri, row, fresh, "l2", **options)
        assert found >= 0.78 and found == pytest.approx(row["recall"], abs=0.04)


def test_a_target_out_of_reach_says_what_came_nearest(tmp_path):
    uri = write(tmp_path, np.random.default_rng(0).standard_normal((1500, 64), np.float32))
    with pytest.warns(lance_cuvs.QualityWarning, match=r"Nearest came IVF_PQ.*max_bytes_per_row"):
        assert not len(tune(uri, target_recall=0.99, max_bytes_per_row=9, queries=blobs(50, 64)))


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
def test_duplicates_and_a_tiny_table_do_not_hide_an_exact_index(tmp_path):
    uri = write(tmp_path, blobs(50, 6).repeat(3, axis=0))
    assert "IVF_FLAT" in tune(uri, target_recall=1)["index_type"].to_pylist()
    with pytest.raises(lance_cuvs.InvalidDataError, match="duplicate"):
        tune(write(tmp_path / "same", np.ones((50, 6), np.float32)))


@pytest.mark.parametrize(
    "options",
    [
        {"target_recall": 90},
        {"target_recall": "0.9"},
        {"target_recall": float("nan")},
        {"k": 0},
        {"k": 5000},
        {"max_bytes_per_row": 8},
        {"max_rows": 10},
        {"metric_type": "hamming"},
        {"queries": np.ones((5, 3))},
    ],
    ids=str,
)
def test_bad_arguments_are_refused(tmp_path, options):
    with pytest.raises(InvalidArgumentError, match=next(iter(options))):
        tune(write(tmp_path, blobs(50, 8)), **options)


@pytest.mark.parametrize("metric", ["l2", "dot"])
@pytest.mark.slow
def test_copies_of_a_drawn_query_are_no_free_hits(tmp_path, metric):
    rng = np.random.default_rng(0)
    distinct, fresh = np.split(rng.standard_normal((1700, 16), np.float32), [700])
    uri = write(
        tmp_path, distinct.repeat(6, 0) + 1e-3 * rng.standard_normal((4200, 16), np.float32)
    )
    row = tune(uri, target_recall=0.7, metric_type=metric, max_bytes_per_row=10).to_pylist()[0]
    assert measured(uri, row, fresh, metric, "cpu") == pytest.approx(row["recall"], abs=0.04)
