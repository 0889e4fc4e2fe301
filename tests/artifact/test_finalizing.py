"""The route through Lance's `create_index`: what is refused or warned of, and what is not lost."""

import json
import pickle
import shutil
from datetime import timedelta

import lance
import numpy as np
import pyarrow as pa
import pytest

import audits
import lance_cuvs
from audits import MODEL, assert_right, commit, create, unindexed
from histories import vector_array
from lance_cuvs import (
    ExistingIndexWarning,
    InvalidArtifactError,
    IvfPqArtifactOutput,
    StaleSourceWarning,
)
from lance_cuvs.lance_io.source import spans
from samples import blobs, rows_of, write

pytestmark = pytest.mark.filterwarnings("error::lance_cuvs.LanceCuvsWarning")


@pytest.fixture
def uri(tmp_path, monkeypatch):
    monkeypatch.setenv("LANCE_CUVS_SHARD_ROWS", "20")
    return create(tmp_path / "source").uri


def encode(dataset, **options):
    root = f"{getattr(dataset, 'uri', dataset)}-artifact"
    settings = {"training": MODEL, "artifact_uri": root, "backend": "cpu", **options}
    return lance_cuvs.build_ivf_pq_artifact(dataset, "v", **settings)


def interrupt(uri):
    with pytest.raises(ZeroDivisionError):
        encode(uri, progress=lambda stage, done, total: 1 / (done < 300))


@pytest.mark.parametrize("loaded", [False, True])
def test_a_recreated_dataset_is_refused(uri, loaded):
    artifact = encode(uri)
    early = artifact.index_options()
    shutil.rmtree(uri)
    assert artifact.index_options() == early  # a source that cannot be opened is no obstacle
    dataset = create(uri, seed=1)
    artifact = IvfPqArtifactOutput.load(artifact.artifact_uri) if loaded else artifact
    for attempt in (
        artifact.index_options,
        artifact.write_segment,
        lambda: dataset.create_index(**early),
    ):
        with pytest.raises(InvalidArtifactError, match="recreated"):
            attempt()


def test_a_dataset_in_memory_is_encoded_verified_and_finalized(tmp_path):
    dataset = create("memory://table")
    artifact = encode(dataset, artifact_uri=tmp_path)
    IvfPqArtifactOutput.load(tmp_path).verify(dataset_uri=dataset)
    assert_right(dataset.create_index(**artifact.index_options()))
    audits.append(dataset)
    with pytest.warns(StaleSourceWarning, match="is at version 3"):
        artifact.verify(dataset_uri=dataset)


def test_an_artifact_without_an_inventory_works(uri):
    artifact = pickle.loads(pickle.dumps(encode(uri)))
    del vars(artifact._stored.manifest)["inventory"]
    artifact.verify()
    assert_right(commit(lance.dataset(uri), artifact.write_segment()))


def test_a_moved_dataset_is_checked_where_it_is_now(uri, tmp_path):
    artifact = encode(uri)
    moved = lance.dataset(shutil.move(uri, tmp_path / "moved"))
    create(uri, seed=1)
    assert_right(moved.create_index(**artifact.index_options(dataset_uri=moved)))


@pytest.mark.parametrize("damage", ["zeroed", "flipped", "copied"])
def test_a_damaged_shard_is_refused(uri, tmp_path, damage):
    early = encode(uri).index_options()
    first, second, *_ = sorted(tmp_path.glob("source-artifact/data/*"))
    data = first.read_bytes()
    first.write_bytes(
        {
            "zeroed": bytes(64) + data[64:],
            "flipped": bytes([data[0] ^ 1]) + data[1:],
            "copied": second.read_bytes(),
        }[damage]
    )
    with pytest.raises(InvalidArtifactError, match="damaged"):
        IvfPqArtifactOutput.load(f"{uri}-artifact").index_options()
    with pytest.raises(InvalidArtifactError, match="damaged"):
        lance.dataset(uri).create_index(**early)
    shutil.rmtree(f"{uri}-artifact")
    assert dict(early)["column"] == "v"


def test_options_warn_of_rows_that_were_added_after_they_were_taken(uri):
    options = encode(uri).index_options()
    audits.append(lance.dataset(uri))
    with pytest.warns(StaleSourceWarning, match="never on a later version"):
        lance.dataset(uri, version=1).create_index(**options)


def test_options_for_an_artifact_that_was_since_replaced_are_refused(uri):
    options = encode(uri).index_options().copy() | {"name": "ours"}
    assert type(pickle.loads(pickle.dumps(options))) is dict
    encode(uri, training=audits.model(seed=3), overwrite=True)
    with pytest.raises(InvalidArtifactError, match="replaced"):
        lance.dataset(uri).create_index(**options)
    assert lance.dataset(uri).version == 1


@pytest.mark.parametrize(
    "change",
    [audits.compact, audits.compact_first_fragment, audits.overwrite, audits.replace_column],
)
def test_a_retry_on_the_latest_version_is_refused(uri, change):
    artifact = encode(uri)
    early = artifact.index_options()
    change(lance.dataset(uri))
    for options in (lambda: early, artifact.index_options):
        with pytest.raises(InvalidArtifactError, match=r"write_segment.*overwrite=True"):
            lance.dataset(uri).create_index(**options())


@pytest.mark.parametrize(
    "change", [audits.append, audits.delete_fragment, audits.upsert, audits.compact_deferred]
)
def test_a_change_that_the_pinned_version_survives_is_only_a_warning(uri, change):
    audits.scalar_index(lance.dataset(uri))
    artifact = encode(uri)
    change(lance.dataset(uri))
    with pytest.warns(StaleSourceWarning, match="version=2"):
        options = artifact.index_options()
    lance.dataset(uri, version=2).create_index(**options)
    assert_right(lance.dataset(uri))


def test_an_index_of_another_name_or_metric_is_warned_of(uri):
    audits.lance_index(lance.dataset(uri), "prod_idx", "cosine")
    with pytest.warns(ExistingIndexWarning, match="for Cosine distance, but this model is for L2"):
        artifact = encode(uri)
    with pytest.warns(ExistingIndexWarning) as caught:
        artifact.index_options()
    assert "metric_type=cosine" in str(caught[0].message) and "'prod_idx'" in str(caught[1].message)
    with pytest.warns(ExistingIndexWarning, match="Cosine"):
        assert artifact.write_segment().name == "prod_idx"


@pytest.mark.parametrize("kind", ["parts", "multivector"])
def test_optimizing_keeps_the_partitions(tmp_path, kind):
    values = vector_array(blobs(8000, 16, count=400))
    if kind == "multivector":
        values = pa.ListArray.from_arrays(np.arange(0, 8001, 4), values)
    dataset = lance.write_dataset(pa.table({"v": values}), tmp_path / "d", max_rows_per_file=2000)
    training = lance_cuvs.train_ivf_pq(
        dataset, "v", metric_type="cosine", num_partitions=20, max_iters=5, backend="cpu"
    )
    if kind == "multivector":
        dataset.create_index(**encode(dataset, training=training).index_options())
    else:
        segments = [
            dataset.create_index_uncommitted(
                **encode(
                    dataset, training=training, fragment_ids=ids, overwrite=True
                ).index_options()
            )
            for ids in ([0], [1, 2, 3])
        ]
        dataset.commit_existing_index_segments("v_idx", "v", segments)
    assert dataset.describe_indices()[0].details["target_partition_size"] == 400
    dataset.optimize.optimize_indices()
    assert set(audits.partitions(dataset)) == {20}


def test_lances_upkeep_in_the_meantime_does_not_waste_the_artifact(uri):
    audits.append(audits.lance_index(lance.dataset(uri)))
    artifact = encode(uri)
    audits.optimize(lance.dataset(uri))
    with pytest.warns(StaleSourceWarning, match=r"index has changed.*write_segment"):
        artifact.index_options()
    segment = artifact.write_segment()
    dataset = commit(lance.dataset(uri), segment)
    assert (audits.segment_uuids(dataset), unindexed(dataset)) == ([segment.uuid], 0)


def test_resuming_after_a_compaction_says_so_first_and_keeps_the_model(uri):
    interrupt(uri)
    audits.compact(lance.dataset(uri))
    with pytest.raises(StaleSourceWarning, match=r"could not be committed.*same model"):
        encode(uri, progress=lambda *_: 1 / 0)
    with pytest.warns(StaleSourceWarning):
        segment = audits.build(uri, training=None, artifact_uri=f"{uri}-artifact")
    assert segment.training.pq_codebook() == MODEL.pq_codebook()
    assert unindexed(commit(lance.dataset(uri), segment)) == 0
    IvfPqArtifactOutput.load(f"{uri}-artifact").verify()


def test_resuming_after_a_small_compaction_keeps_the_rest(uri):
    interrupt(uri)
    audits.compact_first_fragment(lance.dataset(uri))
    with pytest.warns(StaleSourceWarning) as caught:
        artifact = encode(uri)
        dataset = commit(lance.dataset(uri), artifact.write_segment())
    assert "fragments [0]" in str(caught[0].message) and artifact.report.resumed_rows > 0
    assert unindexed(dataset) == 70
    assert_right(dataset)


def test_a_clean_up_during_the_build_is_warned_of_and_loses_nothing(uri):
    def progress(stage, done, total):
        if done == 200:
            audits.append(lance.dataset(uri))
            lance.dataset(uri).cleanup_old_versions(timedelta(0))

    with pytest.warns(StaleSourceWarning, match=r"version 1 .* is gone"):
        encode(uri, progress=progress)
    artifact = IvfPqArtifactOutput.load(f"{uri}-artifact")
    with pytest.raises(InvalidArtifactError, match="write_segment"):
        artifact.index_options()
    dataset = commit(lance.dataset(uri), artifact.write_segment())
    assert unindexed(dataset) == 50
    assert_right(dataset)


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """A dataset whose build met a NaN in its last shard."""
    monkeypatch.setenv("LANCE_CUVS_SHARD_ROWS", "20")
    vectors = audits.vectors(400, 0)
    vectors[390] = np.nan
    uri = write(tmp_path / "source", vectors, column="v")
    with pytest.raises(lance_cuvs.InvalidDataError, match="_rowid 390"):
        encode(uri, filter_nan=False)
    return uri


def test_a_late_nan_keeps_the_finished_shards(stopped):
    report = encode(stopped).report
    assert report.resumed_rows >= 340 and report.rows_indexed == 399


@pytest.mark.parametrize("training", [MODEL, audits.model(seed=3)])
@pytest.mark.parametrize("opened", [str, lance.dataset])
def test_work_that_met_a_nan_stands_in_no_later_calls_way(stopped, opened, training):
    lance.dataset(stopped).delete("_rowid = 390")
    artifact = encode(opened(stopped), training=training, filter_nan=False)
    assert (artifact.dataset_version, artifact.report.rows_indexed) == (2, 399)
    artifact.verify()


def test_resuming_follows_the_recorded_shards_not_todays_rule(uri, monkeypatch):
    interrupt(uri)
    monkeypatch.setattr(
        "lance_cuvs.lance_io.source.source.pack", lambda *given: spans.pack(*given)[::-1]
    )
    artifact = encode(uri)
    assert artifact.report.resumed_rows > 0
    wanted = lance.dataset(uri).to_table(columns=[], with_row_id=True)["_rowid"]
    assert rows_of(artifact)[0].tolist() == wanted.to_pylist()
    artifact.verify()


def test_the_rule_for_unrecorded_shards_is_that_of_the_first_release():
    fragments = [spans.Span(at, 0, rows) for at, rows in enumerate([25, 3, 0, 4, 10, 1])]
    cut = [[tuple(vars(span).values()) for span in shard] for shard in spans.pack(fragments, 10)]
    assert cut == [
        [(0, 0, 8)], [(0, 8, 16)], [(0, 16, 25)], [(1, 0, 3), (3, 0, 4)], [(4, 0, 10)], [(5, 0, 1)],
    ]  # fmt: skip


def test_the_first_release_finds_only_the_keys_that_it_knows(uri, tmp_path):
    def keys(path):
        stored = json.loads(path.read_bytes())
        content = stored["content"]
        parts = content, content["plan"], content["plan"]["origin"], content["shards"][0]
        return stored["format_version"], [list(part) for part in (*parts, content["report"])]

    encode(uri)
    released = audits.RELEASED / "artifact/_lance_cuvs/manifest.json"
    assert keys(tmp_path / "source-artifact/_lance_cuvs/manifest.json") == keys(released)
