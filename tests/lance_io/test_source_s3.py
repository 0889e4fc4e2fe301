import pickle
import traceback

import lance
import numpy as np
import pyarrow as pa
import pytest
from lance.file import LanceFileSession
from source_reads import assert_holds, assert_matches_lance, read_all, take_all

from histories import lance_rows, vector_array
from lance_cuvs.lance_io.source import Source
from lance_cuvs.runtime.errors import InvalidArgumentError, StorageError


@pytest.fixture
def dataset(s3, request):
    values = np.random.default_rng(0).standard_normal((600, 64), np.float32)
    return lance.write_dataset(
        pa.table({"v": vector_array(values)}),
        s3.uri(f"source/{request.node.name}"),
        max_rows_per_file=300,
        storage_options=s3.options,
    )


def assert_no_secret(caught, options):
    error = caught.value
    assert error.__cause__ is None and error.__context__ is None
    text = "".join(traceback.format_exception(error))
    assert options["aws_secret_access_key"] not in text
    assert options["aws_access_key_id"] not in text


def test_storage_options_reach_every_read(s3, dataset):
    dataset.delete("_rowid % 9 = 0")
    assert assert_matches_lance(dataset, "v") == {"scanner": dataset.count_rows()}
    row_ids, vectors, _ = lance_rows(dataset, "v")
    for source in (
        Source.open(dataset, "v"),
        Source.open(dataset, "v", storage_options={"client_max_retries": "1"}),
        Source.open(dataset.uri, "v", storage_options=s3.options),
    ):
        assert repr(source) == f"Source('v' in version 2 of {dataset.uri})"
        worker = pickle.loads(pickle.dumps(source))
        assert_holds(read_all(worker), row_ids, vectors, [])
        assert_holds(take_all(worker, [0, 200]), row_ids[[0, 200]], vectors[[0, 200]], [])
        assert (worker.snapshot.reopened().version, worker.at_version(1).num_rows) == (2, 600)


def test_an_object_lost_midway_is_an_error(s3, dataset):
    source = Source.open(dataset.uri, "v", storage_options=s3.options)
    assert len(read_all(source).row_ids) == 600
    (file,) = dataset.get_fragment(1).data_files()
    LanceFileSession(dataset.uri, storage_options=s3.options).delete_file(f"data/{file.path}")
    with pytest.raises(StorageError, match="fragment 1") as caught:
        read_all(source)
    assert_no_secret(caught, s3.options)


def test_wrong_keys_are_an_error_that_does_not_repeat_them(s3, dataset):
    options = s3.options | {"aws_secret_access_key": "mistyped-secret"}
    with pytest.raises(StorageError, match="403") as caught:
        Source.open(dataset.uri, "v", storage_options=options)
    assert_no_secret(caught, options)


def test_a_missing_dataset_is_named_without_the_credentials_in_its_uri(s3):
    uri = s3.uri("source/absent")
    with pytest.raises(InvalidArgumentError, match=f"no Lance dataset at {uri};") as caught:
        Source.open(
            f"{uri}?token={s3.options['aws_secret_access_key']}", "v", storage_options=s3.options
        )
    assert_no_secret(caught, s3.options)
