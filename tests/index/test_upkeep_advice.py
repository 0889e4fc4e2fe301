"""What changes the advice to rebuild and what does not, and what a rebuild keeps."""

import lance
import numpy as np
import pyarrow as pa
import pytest

import audits
import lance_cuvs
from histories import vector_array
from lance_cuvs import build_segment, describe_index
from lance_cuvs.cli import main
from samples import blobs
from upkept import update

pytestmark = pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
OLD, LIKE = np.split(blobs(6000, 32), [2000])


def table(vectors, first=0):
    ids = np.arange(first, first + len(vectors))
    return pa.table({"id": ids, "x": np.zeros(len(ids)), "v": vector_array(vectors)})


def indexed(path, vectors=OLD, stable=False, **options):
    dataset = lance.write_dataset(table(vectors), path, enable_stable_row_ids=stable)
    options = {"index_type": "IVF_RQ", "max_iters": 3, "backend": "cpu", **options}
    return audits.commit(dataset, build_segment(dataset, "v", **options))


def insert(dataset, vectors):
    dataset.insert(table(vectors, dataset.count_rows()))
    return dataset


def by_update(dataset):
    dataset.update({"x": "x + 1"})


def by_merging_a_column(dataset):
    dataset.merge_insert("id").when_matched_update_all().execute(table(OLD).drop_columns("v"))


def by_merging_whole_rows(dataset):
    dataset.merge_insert("id").when_matched_update_all().execute(table(OLD))


@pytest.mark.pairwise
@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
@pytest.mark.parametrize("change", [by_update, by_merging_a_column, by_merging_whole_rows])
def test_rows_that_keep_their_vectors_are_not_new(tmp_path, index_type, change, metric, stable):
    dataset = indexed(tmp_path, stable=stable, index_type=index_type, metric_type=metric)
    for _ in range(2):
        change(dataset)
        assert describe_index(dataset).advice != "rebuild"
        update(dataset)
        said = describe_index(dataset)
        assert (said.advice, said.new_rows) == ("none", 0)


def test_updating_a_tenth_each_night_never_adds_up_to_a_rebuild(tmp_path):
    dataset = indexed(tmp_path)
    for night in range(10):
        dataset.update({"x": "x + 1"}, f"id % 10 = {night}")
        update(dataset)
    assert describe_index(dataset).new_rows < 100


@pytest.mark.parametrize(
    "sizes", [{}, {"index_type": "IVF_PQ", "num_sub_vectors": 2, "num_bits": 4}]
)
def test_other_vectors_are_new_even_where_short_codes_repeat(tmp_path, sizes):
    dataset = indexed(tmp_path, **sizes)
    dataset.merge_insert("id").when_matched_update_all().execute(table(LIKE[:2000]))
    said = describe_index(dataset)
    assert (said.advice, said.new_rows) == ("rebuild", 2000)


def test_updated_rows_do_not_hide_the_drift_of_new_ones(tmp_path):
    dataset = insert(indexed(tmp_path, num_partitions=20), blobs(600, 32, seed=1))
    dataset.update({"x": "1.0"}, "id < 2000 and id % 2 = 0")
    said = describe_index(dataset)
    assert said.advice == "rebuild" and said.drift > 0.5


def test_copies_of_old_rows_are_no_drift(tmp_path):
    dataset = insert(indexed(tmp_path), OLD)
    assert describe_index(dataset).drift < 0.1
    update(dataset)
    assert describe_index(dataset).advice == "none"


@pytest.mark.parametrize("metric", ["l2", "dot"])
def test_rows_past_the_bounds_of_sq_call_for_a_rebuild(tmp_path, metric):
    dataset = indexed(tmp_path, index_type="IVF_SQ", metric_type=metric)
    update(insert(dataset, 4 * LIKE[:50]), max_segments=1)
    assert "outside the bounds" in describe_index(dataset).reason
    update(insert(dataset, LIKE[50:1000]))
    assert describe_index(dataset).advice == "rebuild"
    audits.commit(dataset, build_segment(dataset, "v", backend="cpu"))
    update(insert(dataset, LIKE[1000:2000]))
    assert describe_index(dataset).advice == "none"


def test_an_artifact_of_the_live_model_does_not_make_it_young(tmp_path):
    dataset = insert(indexed(tmp_path / "table", num_partitions=20), blobs(600, 32, seed=1))
    before = describe_index(dataset)
    artifact = lance_cuvs.build_ivf_pq_artifact(
        dataset, "v", training=lance_cuvs.read_model(dataset), artifact_uri=tmp_path / "work",
        backend="cpu",
    )  # fmt: skip
    after = describe_index(audits.commit(dataset, artifact.write_segment()))
    assert after.advice == before.advice == "rebuild"
    assert after.drift == pytest.approx(before.drift, rel=0.1)


def command(*words):
    return lambda dataset: main(["index", dataset.uri, "--backend=cpu", *words])


def recipe(dataset):
    audits.commit(dataset, build_segment(dataset, "v", backend="cpu"))


@pytest.mark.parametrize("builder", ["ours", "lance"])
@pytest.mark.parametrize("rebuild", [recipe, command("--rebuild"), command("--rebuild-if-needed")])
def test_a_partition_size_that_was_chosen_is_kept_by_every_route(tmp_path, rebuild, builder):
    dataset = indexed(tmp_path, OLD[:1000], index_type="IVF_FLAT", target_partition_size=250)
    if builder == "lance":
        dataset.create_index("v", "IVF_FLAT", replace=True, target_partition_size=250)
    update(insert(dataset, LIKE[:100]), max_segments=1)
    own_model = lance_cuvs.read_model(dataset)
    audits.commit(dataset, build_segment(dataset, "v", training=own_model, backend="cpu"))
    rebuild(insert(dataset, LIKE[100:]))
    dataset.checkout_latest()
    assert audits.partitions(dataset) == [20]
    assert dataset.describe_indices()[0].details["target_partition_size"] == 250


def test_a_partition_size_that_was_only_the_mean_is_not_kept(tmp_path):
    dataset = indexed(tmp_path, index_type="IVF_FLAT", target_partition_size=250)
    audits.commit(dataset, build_segment(dataset, "v", num_partitions=4, backend="cpu"))
    assert audits.partitions(dataset) == [4]
    recipe(dataset)
    assert audits.partitions(dataset) == [1]
