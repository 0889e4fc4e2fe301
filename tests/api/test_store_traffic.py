"""What a build asks of an object store, and what it does when the store misbehaves."""

import os
import tempfile
from itertools import count

import lance
import numpy as np
import pyarrow as pa
import pytest
from benchmarks.slow_store import slow_store
from lance.file import LanceFileReader

import audits
import lance_cuvs
from histories import vector_array
from lance_cuvs import InvalidSegmentError, StorageError
from lance_cuvs.build import room
from lance_cuvs.build.train import residence, sampling
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Snapshot
from proxies import Proxy
from samples import INDEX_TYPES, blobs

pytestmark = pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")

ROWS, DIMENSION = 12_000, 256
COLUMN_BYTES = 4 * ROWS * DIMENSION
FLAT = {"index_type": "IVF_FLAT", "num_partitions": 4, "max_iters": 2, "backend": "cpu"}
QUICK = {"lance_aimd_min_backoff_ms": "1", "lance_aimd_max_backoff_ms": "2"}


def create(uri, **options):
    """12 MB of vectors, with nulls and deletions, beside a column that is not to be read."""
    vectors = vector_array(blobs(ROWS, DIMENSION), np.arange(ROWS) % 500 == 9)
    other = vector_array(blobs(ROWS, 64, seed=1)).cast(pa.list_(pa.float32()))
    table = pa.table({"id": np.arange(ROWS), "other": other, "v": vectors})
    dataset = lance.write_dataset(table, uri, max_rows_per_file=7000, **options)
    dataset.delete("id % 1000 = 3 AND id < 7000")
    return dataset


@pytest.fixture(scope="module")
def uri(s3):
    return create(s3.uri("traffic/table"), storage_options=s3.options).uri


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return create(tmp_path_factory.mktemp("traffic"))


@pytest.fixture
def store(s3):
    with Proxy(s3, **QUICK) as proxy:
        yield proxy


@pytest.fixture
def dataset(uri, store):
    return lance.dataset(uri, storage_options=store.options)


def files(dataset, segment):
    """All that Lance reads in the two files."""
    folder, options = f"{dataset.uri}/_indices/{segment.uuid}", dataset.initial_storage_options
    found = []
    for name in ("auxiliary.idx", "index.idx"):
        reader = LanceFileReader(f"{folder}/{name}", options)
        notes = reader.metadata().schema.metadata
        theirs = {key: value for key, value in notes.items() if b"checksum" not in key}
        found += [reader.read_all().to_table(), reader.read_global_buffer(1), theirs]
    return found


def listed(dataset):
    return sorted(storage.RemoteFolder(dataset.uri, dataset.initial_storage_options).names())


@pytest.mark.parametrize("index_type", [*INDEX_TYPES, "IVF_HNSW_SQ"])
def test_the_column_is_read_once_and_the_index_is_that_of_a_local_disk(
    store, dataset, local, index_type
):
    options = FLAT | {"index_type": index_type}
    options |= {"num_sub_vectors": 4, "num_bits": 4} if index_type == "IVF_PQ" else {}
    options |= {"num_partitions": 16, "m": 4} if "HNSW" in index_type else {}
    segment = lance_cuvs.build_segment(dataset, "v", **options)
    report, fetched = segment.report, store.bytes_read("/data/")
    assert COLUMN_BYTES * 0.99 < fetched < 1.05 * COLUMN_BYTES
    assert store.bytes_read("/_indices/") < 1 << 16
    assert report.bytes_read == pytest.approx(fetched, rel=0.02) and not report.slow_paths
    assert report.requests == pytest.approx(sum("/data/" in each[1] for each in store.seen), abs=3)
    wanted = lance_cuvs.build_segment(local, "v", **options)
    assert files(dataset, segment) == files(local, wanted)
    assert report.bytes_written == pytest.approx(wanted.report.bytes_written, abs=1000)
    segment.commit_options(dataset)


@pytest.mark.parametrize(("sample_rate", "place"), [(100, "in runs"), (2000, "temporary file")])
def test_a_column_past_the_limit_is_sampled_in_runs_or_kept_in_a_file(
    store, dataset, monkeypatch, sample_rate, place
):
    monkeypatch.setattr(sampling, "_FEWEST_RUNS", 1)
    monkeypatch.setattr(residence, "_SHARE_OF_HOST", 0.001)
    segment = lance_cuvs.build_segment(dataset, "v", sample_rate=sample_rate, **FLAT)
    assert any(place in note for note in segment.training.report.notes)
    assert store.bytes_read("/data/") < 1.1 * COLUMN_BYTES
    assert segment.report.rows_indexed == ROWS - 7 - 24


@pytest.mark.gpu
def test_a_column_too_large_for_the_host_is_kept_on_the_gpu(tmp_path, monkeypatch, gpu_backend):
    local = create(tmp_path / "bucket/table")
    monkeypatch.setattr("lance_cuvs.backends.cuda.shelf.HOST_BYTES", 0)
    monkeypatch.setattr(residence, "_SHARE_OF_HOST", 0.001)
    options = FLAT | {"backend": gpu_backend, "num_partitions": 1}
    with slow_store(tmp_path, processes=1) as store:
        dataset = lance.dataset("s3://bucket/table", storage_options=store.options)
        segment = lance_cuvs.build_segment(dataset, "v", **options)
        assert store.counts()["bytes_read"] < 1.05 * COLUMN_BYTES
    assert any("GPU's memory" in note for note in segment.training.report.notes)
    wanted = lance_cuvs.build_segment(local, "v", **options)
    assert files(local, segment)[0] == files(local, wanted)[0]


def test_tuning_reads_the_column_once(s3, store):
    table = pa.table({"v": vector_array(blobs(3000, 64))})
    lance.write_dataset(table, s3.uri("traffic/tuned"), storage_options=s3.options)
    dataset = lance.dataset(s3.uri("traffic/tuned"), storage_options=store.options)
    queries = blobs(20, 64, seed=3)
    lance_cuvs.tune(
        dataset, queries=queries, target_recall=0.1, max_bytes_per_row=10, backend="cpu"
    )
    assert store.bytes_read("/data/") < 1.25 * table.nbytes


@pytest.mark.parametrize("damage", [None, "flip", "cut", "lose"])
def test_a_segment_is_neither_staged_nor_downloaded_but_damage_is_refused(
    store, dataset, monkeypatch, damage
):
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", "/nonexistent")
        segment = lance_cuvs.build_segment(dataset, "v", **FLAT)
    path, options = f"{dataset.uri}/_indices/{segment.uuid}/auxiliary.idx", store.s3.options
    if damage is None:
        for _ in range(2):
            segment.commit_options(dataset)
        assert store.bytes_read("auxiliary.idx") < 1 << 16
        # The same bytes at a new time are read, and pass.
        storage.write_file(path, storage.read_file(path, options), options)
        segment.commit_options(dataset)
        assert store.bytes_read("auxiliary.idx") > COLUMN_BYTES * 0.99
        # The small file is read whatever the store lists.
        path, damage = path.replace("auxiliary.idx", "index.idx"), "flip"
    content = bytearray(storage.read_file(path, options))
    content[len(content) // 2] ^= 1
    if damage == "lose":
        storage.RemoteFolder(path.rpartition("/")[0], options).delete("auxiliary.idx")
    else:
        storage.write_file(path, content if damage == "flip" else content[:-1], options)
    with pytest.raises(InvalidSegmentError, match="not intact"):
        segment.commit_options(dataset)


def test_keys_that_cannot_write_are_refused_before_any_vector_is_read(store, dataset):
    store.fault = lambda method, path: None if method in ("GET", "HEAD") else 403
    commit = lance.LanceDataset.commit_existing_index_segments
    assert lance_cuvs.maintain_index(dataset, "v", commit=commit, dry_run=True, **FLAT).action
    with pytest.raises(StorageError, match=r"Could not write in .*403"):
        lance_cuvs.build_segment(dataset, "v", **FLAT)
    assert store.bytes_read("/data/") == 0


@pytest.mark.parametrize("fault", [503, "cut"])
def test_throttling_and_lost_connections_do_not_change_the_index(store, dataset, local, fault):
    turns = {method: count() for method in ("GET", "PUT")}
    failed = set()

    def misbehave(method, path):
        if (
            method in turns
            and ("/data/" in path or "/_indices/" in path)
            and next(turns[method]) % 3 == 1
        ):
            failed.add(method)
            return fault

    store.fault = misbehave
    segment = lance_cuvs.build_segment(dataset, "v", **FLAT)
    store.fault = lambda *_: None
    assert failed == {"GET", "PUT"}
    assert files(dataset, segment) == files(local, lance_cuvs.build_segment(local, "v", **FLAT))


@pytest.mark.parametrize("failing", ["partNumber=2", "index.idx", "progress"])
def test_a_failed_upload_leaves_nothing(store, dataset, failing):
    before = listed(dataset)

    def progress(stage, done, total):
        if stage == "encode":
            store.fault = lambda method, path: 403 if method == "PUT" and failing in path else None
        if stage == "write" and failing == "progress" and done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt if failing == "progress" else StorageError):
        lance_cuvs.build_segment(dataset, "v", progress=progress, **FLAT)
    assert listed(dataset) == before
    begun, ended = (
        sum(method in ("POST", "DELETE") and word in path for method, path, _ in store.seen)
        for word in ("?uploads", "?uploadId")
    )
    assert begun == ended or failing == "partNumber=2"  # Lance cannot end that one


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_hold_an_upload_open(s3):
    folder, (waiting, release) = storage.RemoteFolder(s3.uri("traffic"), s3.options), os.pipe()
    with folder.streamed("forked") as file:
        file.write(b"whole")
        if not (child := os.fork()):
            os.read(waiting, 1)
            os._exit(0)
    os.write(release, b".")
    os.waitpid(child, 0)
    assert folder.read("forked") == b"whole"


def test_multivectors_past_their_estimate_are_indexed_without_a_shelf(s3, monkeypatch):
    lists = pa.ListArray.from_arrays(range(0, 601, 3), vector_array(blobs(600, 8)))
    uri, options = s3.uri("traffic/lists"), {"storage_options": s3.options}
    dataset = lance.write_dataset(pa.table({"v": lists}), uri, **options)
    monkeypatch.setattr(residence, "_ROOM_FOR_MULTIVECTORS", 0.5)
    segment = lance_cuvs.build_segment(dataset, metric_type="cosine", **FLAT)
    assert segment.report.rows_indexed == 600 and "not kept" in segment.training.report.notes[0]


def test_codes_too_large_for_cloudflare_r2_are_refused_with_the_remedy(dataset, monkeypatch):
    shape, snapshot = audits.MODEL.to_model().shape, Snapshot.open(dataset, None)
    room.require_upload(snapshot, shape, 4 * 10**9)
    # Only the address is looked at, and nothing is sent to it.
    r2 = snapshot.with_options({"aws_endpoint": "http://127.0.0.1/r2.cloudflarestorage.com"})
    room.require_upload(r2, shape, 3 * 10**9)
    with pytest.raises(StorageError, match="LANCE_INITIAL_UPLOAD_SIZE=12800000"):
        room.require_upload(r2, shape, 4 * 10**9)
    monkeypatch.setenv("LANCE_INITIAL_UPLOAD_SIZE", "12800000")
    room.require_upload(r2, shape, 4 * 10**9)


def test_a_graph_of_many_blocks_reads_the_column_once(dataset, local, monkeypatch):
    monkeypatch.setattr("lance_cuvs.search.self_join._CPU_BLOCK_ROWS", 300)
    options = {"k": 2, "filter": "id % 10 = 0", "backend": "cpu"}
    before = dataset.io_stats_snapshot().read_bytes
    edges = lance_cuvs.knn_graph(dataset, "v", **options).read_all()
    assert COLUMN_BYTES < dataset.io_stats_snapshot().read_bytes - before < 1.2 * COLUMN_BYTES
    assert edges == lance_cuvs.knn_graph(local, "v", **options).read_all()
