"""`describe_index`, and the warnings of an update."""

import os
import warnings
from functools import partial

import lance
import numpy as np
import pyarrow as pa
import pytest

import audits
import lance_cuvs
from histories import vector_array
from lance_cuvs import QualityWarning, describe_index
from lance_oracle import read_index
from samples import METRICS, blobs, write
from upkept import update

OLD, LIKE = np.split(blobs(12_000, 16), [2000])
UNLIKE = blobs(2000, 16, seed=1)


def build(dataset, metric="l2", partitions=20):
    options = {"index_type": "IVF_FLAT", "metric_type": metric, "num_partitions": partitions}
    return audits.commit(
        dataset, lance_cuvs.build_segment(dataset, "vector", backend="cpu", **options)
    )


def indexed(path, vectors=OLD, **options):
    return build(lance.dataset(write(path, vectors)), **options)


def insert(dataset, vectors):
    dataset.insert(pa.table({"vector": vector_array(vectors)}))
    return dataset


def test_the_counts_are_lances_and_the_skew_is_that_of_the_files(tmp_path):
    dataset = indexed(tmp_path)
    update(insert(dataset, LIKE[:100]))
    sizes = np.bincount(read_index(dataset, "vector_idx").partition_ids)
    insert(dataset, LIKE[100:150]).delete("_rowid % 10 = 0")
    said, theirs = describe_index(tmp_path), dataset.stats.index_stats("vector_idx")
    assert said.unindexed_rows == theirs["num_unindexed_rows"] > 0
    assert (said.indexed_rows, said.segments) == (theirs["num_indexed_rows"], 2)
    assert said.skew == pytest.approx(np.average(sizes, weights=sizes) / sizes.mean())
    assert (said.advice, said.num_partitions, said.metric_type) == ("update", 20, "L2")


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("seed", range(4))
def test_rows_like_the_old_never_call_for_a_rebuild(tmp_path, metric, seed):
    rng = np.random.default_rng(seed)
    rows, dimension, partitions = [(300, 32, 30), (1000, 2, 50), (2000, 64, 8), (600, 8, 1)][seed]
    vectors = blobs(2 * rows, dimension, seed=seed) * rng.lognormal(0, seed % 2, (2 * rows, 1))
    vectors[rng.integers(2 * rows, size=rows // 2)] = vectors[0]
    with warnings.catch_warnings(action="ignore"):
        dataset = indexed(tmp_path, vectors[:rows], metric=metric, partitions=partitions)
    assert describe_index(insert(dataset, vectors[rows:])).advice == "update"
    with warnings.catch_warnings(action="error"):
        update(dataset)
    assert describe_index(dataset).advice == "none"


@pytest.mark.parametrize(
    ("metric", "new"),
    [
        *((metric, UNLIKE) for metric in METRICS),
        ("l2", 3 * LIKE),
        ("dot", 3 * LIKE),
        ("l2", OLD[0] + 0.1 * LIKE),  # near a centroid, but nearer each other
    ],
    ids=[*METRICS, "longer", "longer by dot", "crowded"],
)
def test_unlike_rows_call_for_one_rebuild(tmp_path, metric, new):
    dataset = insert(indexed(tmp_path, metric=metric), new[:600])
    said = describe_index(dataset)
    assert (said.advice, said.new_rows) == ("rebuild", 600) and said.drift > 0.5
    with pytest.warns(QualityWarning, match="needs a rebuild"):
        update(dataset)
    assert describe_index(dataset).advice == "rebuild"
    with warnings.catch_warnings(action="ignore"):
        build(dataset, metric)
    assert describe_index(dataset).advice == "none"
    assert describe_index(insert(dataset, new[600:620])).advice == "update"


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("cleaned", [False, True])
@pytest.mark.parametrize("builder", ["ours", "lance", "lance's defaults"])
def test_drift_is_still_seen_after_folding_and_compacting(tmp_path, builder, cleaned):
    dataset = lance.dataset(write(tmp_path, OLD))
    sizes = {"num_partitions": 20} if builder == "lance" else {}
    build(dataset) if builder == "ours" else dataset.create_index("vector", "IVF_FLAT", **sizes)
    assert describe_index(dataset).advice == "none"
    for rows in np.split(2 * UNLIKE[:600], 6):
        (update if builder == "ours" else audits.optimize)(insert(dataset, rows))
    dataset.optimize.compact_files()
    if cleaned:
        audits.clean_up(dataset)
    said = describe_index(dataset)
    assert said.advice == "rebuild" and said.drift > 0.5
    encode_again(dataset)
    assert describe_index(dataset).drift == said.drift


def move_old_rows(dataset):
    """Compact only the first of the fragments, whose rows then seem to be the newest."""
    dataset.delete("_rowid < 150")
    dataset.optimize.compact_files(target_rows_per_fragment=500)
    assert dataset.get_fragments()[-1].count_rows() == 850


def encode_again(dataset):
    training = lance_cuvs.read_model(dataset)
    audits.commit(
        dataset, lance_cuvs.build_segment(dataset, "vector", training=training, backend="cpu")
    )


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("moved_first", [False, True])
@pytest.mark.parametrize("merge", [partial(update, max_segments=1), encode_again, audits.optimize])
def test_drift_is_still_seen_once_old_rows_lie_after_the_new(tmp_path, merge, moved_first):
    dataset = build(lance.dataset(write(tmp_path, OLD, max_rows_per_file=1000)))
    update(insert(dataset, UNLIKE[:600]))
    before = describe_index(dataset)
    assert before.drift > 0.5 and before.segments == 2
    for step in (move_old_rows, merge) if moved_first else (merge, move_old_rows):
        step(dataset)
    after = describe_index(dataset)
    assert (after.advice, after.segments, after.new_rows) == ("rebuild", 1, 600)
    assert after.drift == pytest.approx(before.drift, rel=0.1)


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("unlike_nights", [(), (0, 1, 2), (7, 8, 9), range(10)], ids=str)
@pytest.mark.slow
def test_nights_of_rewriting_show_the_drift_of_all_their_rows_at_once(tmp_path, unlike_nights):
    nightly, at_once = (
        build(lance.dataset(write(tmp_path / name, OLD, max_rows_per_file=1000))) for name in "ab"
    )
    for night in range(10):
        rows = (1.5 if night in unlike_nights else 1) * LIKE[100 * night :][:100]
        insert(at_once, rows)
        update(insert(nightly, rows), max_segments=1)
        nightly.delete(f"_rowid % 100 = {night}")
        nightly.optimize.compact_files(
            materialize_deletions_threshold=0, target_rows_per_fragment=50
        )
    said, expected = describe_index(nightly), describe_index(at_once)
    assert (said.advice == "rebuild") == (expected.advice == "rebuild") == bool(unlike_nights)
    assert np.log1p(said.drift) == pytest.approx(np.log1p(expected.drift), abs=0.05)


def test_folding_the_oldest_segment_makes_none_of_its_rows_new(tmp_path):
    dataset = indexed(tmp_path, partitions=4)
    audits.add_a_delta(insert(dataset, LIKE[:3000]))
    dataset.delete("_rowid < 1660")
    update(insert(dataset, LIKE[3000:3020]))
    assert describe_index(dataset).new_rows == 3020


def test_folding_the_small_parts_of_a_build_makes_none_of_their_rows_new(tmp_path):
    dataset = lance.dataset(write(tmp_path, OLD, max_rows_per_file=100))
    training = lance_cuvs.train_ivf(dataset, "vector", index_type="IVF_FLAT", backend="cpu")
    parts = (
        lance_cuvs.build_segment(
            dataset, "vector", training=training, fragment_ids=ids, backend="cpu"
        )
        for ids in (range(18), [18], [19])
    )
    update(insert(audits.commit(dataset, *parts), LIKE[:20]))
    assert describe_index(dataset).new_rows == 20


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
def test_a_table_of_constant_size_is_rebuilt_once_it_has_turned_over(tmp_path):
    dataset, advice = build(lance.dataset(write(tmp_path, OLD, max_rows_per_file=250))), []
    for night, rows in enumerate(np.split(LIKE[:2000], 8)):
        dataset.delete(f"_rowid < {night + 1 << 32}")
        update(insert(dataset, rows))
        advice.append(describe_index(dataset).advice)
    assert advice == ["none"] * 7 + ["rebuild"]
    assert describe_index(dataset).drift is None


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
def test_the_new_rows_are_still_told_apart_after_lance_has_split_a_partition(tmp_path):
    dataset = indexed(tmp_path)
    for rows in (OLD[0] + 0.1 * LIKE[: 2 * len(OLD)], LIKE[:50]):
        update(insert(dataset, rows))
    dataset.optimize.optimize_indices()
    assert max(audits.partitions(dataset, "vector_idx")) > 20
    assert describe_index(dataset).new_rows == 2 * len(OLD) + 50


def test_a_table_outgrows_its_partitions(tmp_path):
    dataset = indexed(tmp_path)
    assert describe_index(insert(dataset, LIKE[:2000])).advice == "update"
    said = describe_index(insert(dataset, LIKE[2000:]))
    assert (said.advice, said.growth) == ("rebuild", 6) and "6.0 times" in said.reason


def test_one_night_of_unlike_rows_warns_and_leaves_no_files_if_that_is_an_error(tmp_path):
    dataset = indexed(tmp_path)
    update(insert(dataset, LIKE[:1500]))
    folders = os.listdir(tmp_path / "_indices")
    with warnings.catch_warnings(action="error"), pytest.raises(QualityWarning, match="newest 30"):
        update(insert(dataset, UNLIKE[:30]))
    assert os.listdir(tmp_path / "_indices") == folders
    assert describe_index(dataset).advice == "update"


@pytest.mark.parametrize(("folded", "most"), [(False, 1536), (True, 2048)])
def test_describing_reads_a_sample_of_fixed_size(tmp_path, monkeypatch, folded, most):
    dataset = insert(indexed(tmp_path, LIKE), OLD[:1000])
    if folded:
        update(dataset, max_segments=1)
    insert(dataset, OLD[1000:])
    spans = audits.spans_read(monkeypatch, picks := [])
    describe_index(dataset)
    assert not spans and 1000 < sum(each.rows for each in picks) <= most


@pytest.mark.parametrize(
    ("index_type", "options", "advice"),
    [
        ("IVF_HNSW_SQ", {}, "none"),
        ("IVF_PQ", {"num_sub_vectors": 2, "index_file_version": "Legacy"}, "rebuild"),
        ("IVF_FLAT", {"train": False}, "rebuild"),
    ],
)
def test_any_vector_index_is_described(tmp_path, index_type, options, advice):
    dataset = audits.create(tmp_path).create_index("v", index_type, num_partitions=2, **options)
    said = describe_index(dataset)
    assert (said.index_type, said.advice) == (index_type, advice)
