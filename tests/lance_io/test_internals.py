"""Each thing in `lance_io.internals`, so that a new pylance fails here first, and by name."""

import re
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import lance
import numpy as np
import pytest
from lance.namespace import DirectoryNamespace

import audits
import lance_cuvs
from lance_cuvs.lance_io import internals
from lance_cuvs.lance_io.source import Source
from lance_cuvs.lance_io.storage import guarded
from lance_oracle import read_index
from samples import rows_of


@pytest.fixture
def dataset(tmp_path):
    return audits.create(tmp_path / "source")


def test_a_data_file_s_name_is_its_path(dataset):
    (file,) = dataset.get_fragment(0).metadata.files
    assert internals.file_name(file) == file.path != ""


def test_a_handle_keeps_its_namespace_and_the_constructor_takes_it(tmp_path):
    client = DirectoryNamespace(root=str(tmp_path))
    lance.write_dataset(audits.table(np.arange(3), 0), namespace_client=client, table_id=["t"])
    handle = lance.dataset(namespace_client=client, table_id=["t"])
    namespace = internals.namespace_of(handle)
    assert namespace == (client, ["t"], False)
    assert internals.namespace_of(lance.dataset(handle.uri)) is None
    again = internals.open_dataset(handle.uri, 1, namespace)
    assert internals.namespace_of(again) == namespace and again.count_rows() == 3


def test_a_handle_keeps_its_base_store_params(dataset):
    params = {"/elsewhere": {"region": "north"}}
    handle = lance.dataset(dataset.uri, base_store_params=params)
    assert internals.base_store_params(handle) == params


def test_a_copy_stays_at_its_version_and_can_drop_default_scan_options(dataset):
    handle = lance.dataset(dataset.uri, default_scan_options={"limit": 1})
    copy = internals.plain_copy(handle)
    handle.delete("id < 5")
    assert (len(copy.to_table()), len(handle.to_table())) == (audits.ROWS, 1)


def test_current_version_has_the_time_of_the_commit_in_nanoseconds(dataset):
    first = internals.committed_ns(dataset)
    assert first / 1e9 == pytest.approx(dataset.versions()[0]["timestamp"].timestamp(), abs=1e-3)
    assert internals.committed_ns(lance.dataset(dataset.uri)) == first
    shutil.rmtree(dataset.uri)
    assert internals.committed_ns(audits.create(dataset.uri)) > first


def test_take_rows_takes_row_ids_and_leaves_out_dead_rows(dataset):
    dataset.delete("id = 1")
    row_ids = np.array([0, 1, 1 << 32], np.uint64)
    taken = internals.take_by_row_id(dataset, row_ids, ["id", "_rowid"])
    assert taken.to_pydict() == {"id": [0, audits.FRAGMENT_ROWS], "_rowid": [0, 1 << 32]}


def test_create_index_reads_precomputed_shuffle_buffers(dataset, tmp_path):
    artifact = lance_cuvs.build_ivf_pq_artifact(
        dataset, "v", training=audits.MODEL, artifact_uri=tmp_path / "artifact", backend="cpu"
    )
    # With another model, only codes that Lance really read can equal the artifact's.
    other = audits.model(seed=1)
    dataset.create_index(
        "v", "IVF_PQ", num_sub_vectors=audits.DIMENSION, ivf_centroids=other.ivf_centroids(),
        pq_codebook=other.pq_codebook(),
        **internals.precomputed_codes(tmp_path / "artifact/data"),
    )  # fmt: skip
    np.testing.assert_array_equal(read_index(dataset, audits.NAME).codes, rows_of(artifact)[2])


@pytest.mark.parametrize(("name", "version"), [("absent", None), ("source", 9)])
def test_the_error_for_a_missing_dataset_or_version_is_recognised(dataset, tmp_path, name, version):
    with pytest.raises(ValueError) as caught:
        lance.dataset(tmp_path / name, version=version)
    assert internals.is_missing_dataset(caught.value)


def test_the_error_for_a_damaged_manifest_is_a_failure_and_no_missing_dataset(dataset):
    next(Path(dataset.uri).glob("_versions/*.manifest")).write_bytes(bytes(100))
    with pytest.raises(Exception) as caught:
        lance.dataset(dataset.uri)
    assert internals.is_failure(caught.value)
    assert not internals.is_missing_dataset(caught.value)


def test_a_manifest_names_the_release_that_wrote_it(dataset):
    assert ".".join(map(str, internals.writer_version(dataset))) == lance.__version__


def test_a_manifest_says_where_its_file_lists_the_indexes(dataset):
    assert internals.index_section_offset(dataset) is None
    dataset.create_scalar_index("id", "BTREE", name="by_id")
    newest = min(Path(dataset.uri).glob("_versions/*.manifest")).read_bytes()
    section = newest[internals.index_section_offset(dataset) :]
    assert b"by_id" in section[4 : 4 + int.from_bytes(section[:4], "little")]


@pytest.mark.parametrize("version", ["2.0", "2.1", "2.2"])
def test_plain_pages_are_still_described_in_the_words_that_we_recognise(tmp_path, version):
    vectors = audits.vector_array(np.ones((10, 64), np.float32))
    dataset = lance.write_dataset({"v": vectors}, tmp_path, data_storage_version=version)
    source = Source.open(dataset, "v")
    ((span,),) = source.shards(10)
    assert [batch.path for batch in source.read(span, np.empty((10, 64), np.float32))] == ["pages"]


def test_no_other_module_touches_a_private_name_of_pylance(dataset):
    objects = [dataset, dataset.get_fragments()[0], dataset.scanner()]
    private = {name for each in objects for name in dir(each) if re.fullmatch(r"_[a-z]\w+", name)}
    pattern = re.compile(rf"(?<!self)(?<!segment)\.({'|'.join(private)})\b")
    package = Path(lance_cuvs.__file__).parent
    users = [path.name for path in package.rglob("*.py") if pattern.search(path.read_text())]
    assert users == ["internals.py"]


def test_ctrl_c_during_a_scan_stays_an_interruption(dataset):
    """The signal comes at many moments, until one has met Lance's own look for it."""
    nearest, reported = {"column": "v", "q": audits.vectors(200, 0), "k": 10}, []

    def scan_until_signalled():
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
            while signal.getitimer(signal.ITIMER_VIRTUAL)[0]:
                dataset.to_table(nearest=nearest)
        except Exception as error:
            reported.append(error)
            raise

    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(200):
            with suppress(KeyboardInterrupt), guarded("scan", None):
                scan_until_signalled()
            if reported:
                break
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert reported and internals.is_interruption(reported[0])
