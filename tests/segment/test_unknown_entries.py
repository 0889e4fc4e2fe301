"""An index whose manifest entry has what we do not know is never rewritten without it."""

import os
from dataclasses import fields, replace

import lance
import numpy as np
import pytest

import audits
import lance_cuvs
from lance_cuvs import InvalidSegmentError
from lance_cuvs.lance_io.protobuf import integer, nested
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.model.index_types import INDEX_TYPES
from lance_cuvs.segment.format.entries import require_known_entries

COMMIT = lance.LanceDataset.commit_existing_index_segments


def with_details(more):
    return lambda entry: {"index_details": (entry.index_details[0], entry.index_details[1] + more)}


CHANGES = {
    "covering columns": lambda entry: {"fields": [*entry.fields, 0], "covering_fields": [0]},
    "metadata": lambda _: {"metadata": {"owner": "search team"}},
    "version 9 of": lambda _: {"index_version": 9},
    "field 40 in its details": with_details(integer(40, 1)),
    "field 4.7 in its details": with_details(nested(4, integer(7, 1))),
}


def commit_with(dataset, change):
    options = dict(audits.build(dataset).commit_options(dataset))
    (entry,) = options["segments"]
    COMMIT(dataset, **options | {"segments": [replace(entry, **change(entry))]})
    dataset.insert(audits.table(np.arange(1000, 1020), 1))


@pytest.mark.parametrize("unknown", CHANGES)
def test_every_way_to_rewrite_it_is_refused_until_it_is_dropped(tmp_path, unknown):
    dataset = audits.create(tmp_path)
    earlier = audits.build(dataset)
    commit_with(dataset, CHANGES[unknown])
    before = dataset.version, os.listdir(tmp_path / "_indices")

    def maintain(**options):
        return lance_cuvs.maintain_index(dataset, commit=COMMIT, backend="cpu", **options)

    attempts = [
        maintain,
        lambda: maintain(rebuild=True),
        lambda: maintain(dry_run=True),
        lambda: audits.build(dataset),
        lambda: earlier.commit_options(dataset),
    ]
    if dataset.describe_indices():  # which leaves out one that is too new
        attempts.append(lambda: lance_cuvs.update_segment(dataset, backend="cpu"))
    for attempt in attempts:
        with pytest.raises(InvalidSegmentError, match=f"has {unknown}.*drop_index"):
            attempt()
    assert (dataset.latest_version, os.listdir(tmp_path / "_indices")) == before

    dataset.drop_index(audits.NAME)
    assert maintain(index_type="IVF_FLAT").action == "build"


def test_no_second_index_is_built_beside_one_that_pylance_hides(tmp_path):
    dataset = audits.create(tmp_path)
    commit_with(dataset, CHANGES["version 9 of"])
    with pytest.raises(InvalidSegmentError, match=f"{audits.NAME!r} has version 9"):
        lance_cuvs.maintain_index(dataset, name="another", commit=pytest.fail, backend="cpu")


def assert_refused_only_by_its_name(dataset):
    commit_with(dataset, CHANGES["metadata"])
    require_known_entries(Snapshot.open(dataset, None), "another", 1)
    with pytest.raises(InvalidSegmentError, match="has metadata"):
        require_known_entries(Snapshot.open(dataset, None), audits.NAME, 1)


@pytest.mark.parametrize("place", ["old names", "branch", "clone"])
def test_the_entries_are_found_wherever_the_manifest_is(tmp_path, place):
    dataset = audits.create(tmp_path / "d", enable_v2_manifest_paths=place != "old names")
    if place == "branch":
        dataset = dataset.create_branch("other")
    elif place == "clone":
        dataset = dataset.shallow_clone(str(tmp_path / "clone"), dataset.version)
    assert_refused_only_by_its_name(dataset)


def test_the_entries_are_found_on_a_store(s3, tmp_path):
    assert_refused_only_by_its_name(
        audits.create(s3.uri(tmp_path.name), storage_options=s3.options)
    )


def test_an_entry_has_only_the_fields_that_we_know_of():
    """If Lance fills in a new one, all its indexes are refused until `entries.py` knows it."""
    assert [each.name for each in fields(lance.Index)] == [
        "uuid", "name", "fields", "dataset_version", "fragment_ids", "index_version", "created_at",
        "base_id", "files", "index_details", "covering_fields", "clustering_id", "metadata",
    ]  # fmt: skip


@pytest.mark.parametrize("index_type", INDEX_TYPES)
def test_all_that_lance_writes_by_itself_is_known(tmp_path, index_type):
    vectors = audits.vector_array(np.random.default_rng(0).standard_normal((300, 16), "f4"))
    dataset = lance.write_dataset({"v": vectors}, tmp_path, enable_stable_row_ids=True)
    sizes = {"num_sub_vectors": 2, "num_bits": 4} if "PQ" in index_type else {}
    dataset.create_index("v", index_type, name="theirs", num_partitions=1, metric="dot", **sizes)
    dataset.insert({"v": vectors[:10]})
    dataset.optimize.optimize_indices()
    require_known_entries(Snapshot.open(dataset, None), "theirs", 0)
    assert dataset.describe_indices()[0].num_rows_indexed == 310
