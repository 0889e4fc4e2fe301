"""An index with search codes, as the table changes under us and under Lance."""

import lance
import numpy as np
import pytest

import lance_cuvs
from audits import commit
from lance_oracle import read_segment
from samples import write
from searching import SIZES, assert_descended, built, flat_data, recall

pytestmark = pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
ROWS, QUERIES = flat_data(5000)


def appended_and_updated(uri, rows, backend="cpu"):
    dataset = lance.dataset(write(uri, rows, mode="append"))
    segment = lance_cuvs.update_segment(dataset, backend=backend)
    commit(dataset, segment)
    return segment, read_segment(f"{uri}/_indices/{segment.uuid}/auxiliary.idx").sorted()


def test_an_update_goes_on_with_the_loss(tmp_path, exact_backend):
    uri = write(tmp_path, ROWS[:4000])
    training = built(uri, codes="search")
    assert lance_cuvs.read_model(uri).to_model().fingerprint() == training.to_model().fingerprint()
    _, stored = appended_and_updated(uri, ROWS[4000:4200], exact_backend)
    assert_descended(ROWS[4000:4200], training, stored.partition_ids, stored.codes)


@pytest.mark.parametrize("metric", ["l2", "dot"])
def test_the_loss_outlives_a_compaction(tmp_path, metric):
    uri = write(tmp_path, ROWS[:2500], max_rows_per_file=500)
    built(uri, metric_type=metric)
    training = built(uri, metric_type=metric, codes="search")
    lance.dataset(uri).optimize.compact_files()
    assert lance_cuvs.describe_index(uri).advice == "none"
    assert lance_cuvs.read_model(uri).search_gain == training.search_gain

    assert appended_and_updated(uri, ROWS[2500:])[0].training.codes == "search"
    updated = recall(uri, QUERIES, metric)
    built(uri, training=training, **dict.fromkeys(SIZES))
    assert updated == pytest.approx(recall(uri, QUERIES, metric), abs=0.01)


def test_rows_that_lance_adds_rank_fairly_beside_ours(tmp_path):
    usual, uri = write(tmp_path / "usual", ROWS), write(tmp_path / "mixed", ROWS[:2500])
    built(usual)
    built(uri, codes="search")
    lance.dataset(write(uri, ROWS[2500:], mode="append")).optimize.optimize_indices()
    assert recall(uri, QUERIES) > recall(usual, QUERIES) - 0.02


@pytest.mark.parametrize(
    "rows",
    [ROWS, np.random.default_rng(0).standard_normal((5000, 32), np.float32)],
    ids=["flat", "round"],
)
def test_lances_wrong_codes_for_dot_are_still_found(tmp_path, rows):
    uri = write(tmp_path, rows[:4000])
    assert built(uri, metric_type="dot", codes="search").codes == "search"
    fresh = recall(uri, QUERIES, "dot")
    dataset = lance.dataset(write(uri, rows[4000:], mode="append"))
    dataset.optimize.optimize_indices(num_indices_to_merge=1)
    assert "wrong codes" in lance_cuvs.describe_index(uri).reason
    dataset = lance.dataset(uri)
    commit(dataset, lance_cuvs.update_segment(dataset, backend="cpu"))
    assert lance_cuvs.describe_index(uri).advice == "none"
    assert recall(uri, QUERIES, "dot") > fresh - 0.04


def test_a_rebuild_keeps_the_codes_that_were_asked_for(tmp_path):
    uri = write(tmp_path, ROWS[:1000])
    assert built(uri, codes="search").codes == "nearest"  # too few rows, so far
    built(uri, training=lance_cuvs.read_model(uri), **dict.fromkeys(SIZES))
    write(uri, ROWS[1000:3000], mode="append")
    assert built(uri).codes == "search"
    assert built(uri, codes="nearest").codes == built(uri).codes == "nearest"


def test_a_damaged_loss_is_not_used(tmp_path):
    uri = write(tmp_path, ROWS[:3000])
    covariance = built(uri, codes="search").to_model().loss.covariance
    (path,) = tmp_path.glob("_indices/*/index.idx")
    path.write_bytes(path.read_bytes().replace(covariance.tobytes(), np.negative(covariance).data))
    with pytest.raises(lance_cuvs.InvalidModelError, match="is damaged"):
        appended_and_updated(uri, ROWS[3000:3100])
    assert built(uri).codes == "search"
