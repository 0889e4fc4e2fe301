"""Lance's own index files beside ours, part by part, so that a failure names what has changed."""

import json
import os

import pytest

import audits
import lance_cuvs
from graphs import GRAPH_TYPES
from lance_cuvs.segment.format.layout import AUXILIARY_FILE, INDEX_FILE, INDICES, VECTOR_DETAILS
from lance_oracle import described_files, read_index
from samples import INDEX_TYPES


@pytest.fixture(params=[*INDEX_TYPES, *GRAPH_TYPES])
def dataset(tmp_path, request):
    """With an index that Lance has built by its own defaults."""
    index_type = request.param
    sizes = {"num_sub_vectors": 2, "num_bits": 4} if index_type.endswith("_PQ") else {}
    return audits.create(tmp_path).create_index("v", index_type, num_partitions=3, **sizes)


def test_a_segment_is_still_these_two_files_and_this_message(dataset):
    (index,) = dataset.describe_indices()
    files = os.listdir(f"{dataset.uri}/{INDICES}/{index.segments[0].uuid}")
    assert (sorted(files), index.type_url) == ([AUXILIARY_FILE, INDEX_FILE], VECTOR_DETAILS)


def test_a_model_that_is_read_and_written_again_gives_lances_own_files(dataset):
    theirs, rows = described_files(dataset, audits.NAME), read_index(dataset, audits.NAME)
    audits.commit(dataset, audits.build(dataset, training=lance_cuvs.read_model(dataset)))
    ours = described_files(dataset, audits.NAME)
    differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
    assert not differing, json.dumps({key: repr(theirs.get(key))[:200] for key in differing})
    if not ours["type"].endswith("_RQ"):  # where a row has several right codes
        assert (read_index(dataset, audits.NAME).codes == rows.codes).mean() > 0.99
