"""Whatever happens between the build and the commit, the index is right or the commit refused."""

import os

import lance
import numpy as np
import pytest

import audits
from audits import assert_stays_right, build, commit, create, unindexed
from lance_cuvs import InvalidSegmentError, StaleDatasetError

pytestmark = pytest.mark.filterwarnings("ignore::lance_cuvs.StaleSourceWarning")
either_row_id = pytest.mark.parametrize("stable", [False, True], ids=["addresses", "stable"])
either_handle = pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "latest"])

# The steps; whether the pinned handle can commit; the rows left unindexed, or None for a refusal.
CHANGES = [
    ("append", True, 50),
    ("update_vectors", True, 40),
    ("update_other_column", True, 40),
    ("upsert", True, 40),
    ("delete_rows", True, 0),
    ("delete_fragment", True, 0),
    ("scalar_index", True, 0),
    ("rewrite_column", True, 100),
    ("compact", False, None),
    ("compact_first_fragment", False, 70),
    ("scalar_index compact_deferred", False, None),
    ("scalar_index compact_first_fragment_deferred", False, 70),
    ("overwrite", False, None),
    ("append restore_previous", False, 0),
    ("replace_column", False, None),
    ("lance_index", False, 0),
    ("lance_index append optimize", False, 0),
    ("append lance_index", False, 0),
    ("lance_index append add_a_delta", False, 0),
    ("lance_index compact_first_fragment", False, 0),
    ("append clean_up", False, 50),
    ("update_vectors rewrite_column append clean_up", False, 90),
    ("tag compact append clean_up", False, None),
    ("tag rewrite_column append clean_up", False, 150),
    ("recreate", False, None),
]


def run(steps, uri):
    for step in steps:
        getattr(audits, step)(lance.dataset(uri))


def commit_or_follow_the_advice(dataset, segment):
    """Returns whether that handle could commit as it was."""
    try:
        commit(dataset, segment)
    except StaleDatasetError:
        commit(lance.dataset(dataset.uri), segment)
        return False
    return True


@either_row_id
@either_handle
@pytest.mark.parametrize(("steps", "passes", "left"), CHANGES, ids=[each[0] for each in CHANGES])
@pytest.mark.pairwise
def test_a_change_costs_only_the_rows_it_touched(tmp_path, stable, pinned, steps, passes, left):
    early = create(tmp_path, stable)
    segment = build(early)
    run(steps.split(), early.uri)
    before = lance.dataset(early.uri).version
    handle = early if pinned else lance.dataset(early.uri)

    if left is None:
        with pytest.raises(InvalidSegmentError, match=r"cover nothing.*training=segment\.training"):
            commit_or_follow_the_advice(handle, segment)
        assert lance.dataset(early.uri).version == before
        return
    assert commit_or_follow_the_advice(handle, segment) == (passes or not pinned)

    dataset = lance.dataset(early.uri)
    assert segment.uuid in audits.segment_uuids(dataset)
    assert unindexed(dataset) == left
    assert_stays_right(dataset, compact_first=pinned)


UNREPEATABLE = {"recreate", "replace_column", "tag"}
STEPS = sorted({step for steps, *_ in CHANGES for step in steps.split()} - UNREPEATABLE)
RARE = {"overwrite", "compact", "compact_deferred", "restore_previous"}


@pytest.mark.parametrize("seed", range(int(os.environ.get("LANCE_CUVS_HISTORIES", 12))))
def test_any_history_gives_a_right_index_or_our_refusal(tmp_path, seed):
    rng = np.random.default_rng(seed)
    uri = create(tmp_path, stable=bool(seed % 2)).uri
    chances = np.array([0.2 if step in RARE else 1 for step in STEPS])
    before, after = (rng.choice(STEPS, count, p=chances / chances.sum()) for count in (2, 3))
    print(before, after)
    run(["append", *before], uri)
    early = lance.dataset(uri)
    segment = build(early)
    run(after, uri)
    try:
        commit_or_follow_the_advice(early if rng.random() < 0.5 else lance.dataset(uri), segment)
    except InvalidSegmentError as error:
        assert "cover nothing" in str(error)
        return
    assert segment.uuid in audits.segment_uuids(lance.dataset(uri))
    assert_stays_right(lance.dataset(uri), compact_first=rng.random() < 0.5)
