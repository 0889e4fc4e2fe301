"""Segments on branches, object stores and LanceDB tables, and from artifacts."""

import asyncio
import pickle

import lance
import numpy as np
import pytest

import audits
import lance_cuvs
from audits import MODEL, assert_right, build, commit, create, unindexed
from lance_cuvs import InvalidSegmentError, IvfPqArtifactOutput, StaleSourceWarning
from s3_server import SECRET_KEY


@pytest.mark.parametrize("way", ["created", "checked out", "by path"])
def test_a_branch_gets_its_own_index(tmp_path, way):
    main = create(tmp_path)
    branch = main.create_branch("b")
    audits.append(branch)
    handle = {
        "created": branch,
        "checked out": main.checkout_version(("b", None)),
        "by path": lance.dataset(tmp_path / "tree/b"),
    }[way]
    segment = build(handle)
    with pytest.raises(InvalidSegmentError, match="another dataset or branch"):
        segment.commit_options(main)
    commit(handle, segment)

    assert not (tmp_path / "_indices").exists() and not lance.dataset(tmp_path).describe_indices()
    reopened = lance.dataset(tmp_path).checkout_version(("b", None))
    assert unindexed(reopened) == 0
    assert_right(reopened)
    with pytest.raises(InvalidSegmentError, match="is committed"):
        segment.discard()


def test_a_shallow_clone_replaces_the_index_that_it_inherited(tmp_path):
    base = audits.lance_index(create(tmp_path / "base"))
    clone = base.shallow_clone(str(tmp_path / "clone"), base.version)
    segment = build(clone)
    assert audits.segment_uuids(commit(clone, segment)) == [segment.uuid]
    assert_right(clone)


def test_a_relative_path_outlives_the_working_directory(tmp_path, monkeypatch):
    create(tmp_path / "a b#c.lance")
    monkeypatch.chdir(tmp_path)
    dataset = lance.dataset("a b#c.lance")
    kept, dropped = build(dataset), build("a b#c.lance")
    assert_right(commit(dataset, kept))
    monkeypatch.chdir("/")
    dropped.discard()
    assert [path.name for path in tmp_path.glob("*/_indices/*")] == [kept.uuid]


def test_a_dataset_in_memory_is_refused_before_training():
    with pytest.raises(lance_cuvs.InvalidArgumentError, match="memory://"):
        build(create("memory://table"), training=None, progress=lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("index_type", "with_artifact"),
    [("IVF_PQ", True), ("IVF_RQ", False), ("IVF_SQ", False), ("IVF_FLAT", True)],
)
def test_an_object_store_needs_no_download(s3, with_artifact, index_type):
    remote = {"storage_options": s3.options}
    dataset = create(s3.uri(f"segments/{index_type}"), **remote)
    session = dataset.new_file_session()
    options = (
        {"artifact_uri": s3.uri(f"segments/shards-{index_type}"), **remote} if with_artifact else {}
    )
    options["training"] = audits.model(index_type=index_type)
    segment, dropped, damaged = (build(dataset, **options) for _ in range(3))
    session.upload_file(__file__, f"_indices/{damaged.uuid}/index.idx")
    with pytest.raises(InvalidSegmentError, match=r"index\.idx has") as caught:
        damaged.commit_options(dataset)
    assert SECRET_KEY not in f"{caught.value} {segment!r} {segment.report.to_json()}"
    for each in (dropped, damaged):
        pickle.loads(pickle.dumps(each)).discard(**remote)

    assert_right(commit(dataset, segment))
    assert {name.split("/")[1] for name in session.list("_indices")} == {segment.uuid}


def test_an_artifact_reaches_a_store_through_the_handle_that_built_it(s3, tmp_path):
    dataset = create(s3.uri("segments/by-handle"), storage_options=s3.options)
    artifact = lance_cuvs.build_ivf_pq_artifact(
        dataset, "v", training=MODEL, artifact_uri=tmp_path, backend="cpu"
    )
    assert_right(commit(dataset, artifact.write_segment()))
    assert_right(
        commit(dataset, IvfPqArtifactOutput.load(tmp_path).write_segment(dataset_uri=dataset))
    )


def test_a_lancedb_table_serves_as_a_dataset_everywhere(tmp_path):
    lancedb = pytest.importorskip("lancedb")
    table = lancedb.connect(tmp_path).create_table("t", audits.table(np.arange(audits.ROWS), 0))
    cpu, query = {"backend": "cpu"}, audits.vectors(audits.ROWS, 0)[9]
    training = lance_cuvs.train_ivf_pq(table, "v", num_sub_vectors=8, max_iters=2, **cpu)
    artifact = lance_cuvs.build_ivf_pq_artifact(
        table, "v", training=training, artifact_uri=tmp_path / "artifact", **cpu
    )
    artifact.verify(dataset_uri=table)
    assert artifact.evaluate(num_queries=5, dataset_uri=table, **cpu)["recall"][0].as_py() > 0.8
    assert lance_cuvs.nearest_exact(table, "v", query, k=1, **cpu)["_rowid"].to_pylist() == [9]

    segment = build(table)
    table.to_lance().commit_existing_index_segments(**segment.commit_options(table))

    table.checkout_latest()
    for rows in (audits.ROWS, audits.ROWS + 50):
        statistics = table.index_stats(segment.name)
        assert (statistics.num_indexed_rows, statistics.index_type) == (rows, "IVF_PQ")
        assert "ANNSubIndex" in table.search(query).explain_plan()
        assert table.search(query).limit(1).to_arrow()["id"].to_pylist() == [9]
        table.add(audits.table(np.arange(50) + 9 * rows, rows))
        table.optimize()


def test_an_asynchronous_table_is_refused_with_the_way_forward(tmp_path):
    lancedb = pytest.importorskip("lancedb")
    create(tmp_path / "t.lance")

    async def opened():
        return await (await lancedb.connect_async(tmp_path)).open_table("t")

    with pytest.raises(lance_cuvs.InvalidArgumentError, match=r"await table\.to_lance"):
        build(asyncio.run(opened()))


@pytest.mark.parametrize("stage", ["encode", "write"])
def test_a_build_with_an_artifact_resumes_without_training(
    tmp_path, monkeypatch, backend, stage, index_type
):
    monkeypatch.setenv("LANCE_CUVS_SHARD_ROWS", "20")
    dataset, stages = create(tmp_path / "source"), set()
    options = {"training": None, "index_type": index_type, "max_iters": 2, "backend": backend}
    options["artifact_uri"] = tmp_path / "work"

    def stop(now, done, total):
        if now == stage and done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(dataset, progress=stop, **options)
    with pytest.raises(lance_cuvs.ArtifactConflictError, match=r"seed=0 \(not 1\)"):
        build(dataset, seed=1, **options)
    segment = build(dataset, progress=lambda stage, *_: stages.add(stage), **options)

    assert stages == {stage, "write"}
    assert stage == "write" or segment.report.resumed_rows >= 100
    assert len(audits.segment_uuids(commit(dataset, segment))) == 1
    assert unindexed(dataset) == 0


@pytest.mark.parametrize("stage", ["encode", "write"])
def test_an_append_does_not_waste_an_interrupted_build(tmp_path, monkeypatch, stage):
    monkeypatch.setenv("LANCE_CUVS_SHARD_ROWS", "20")
    dataset, work = create(tmp_path / "source"), {"artifact_uri": tmp_path / "work"}
    with pytest.raises(ZeroDivisionError):
        build(dataset, progress=lambda now, done, _: 1 / (now != stage or done < 300), **work)
    audits.append(dataset)
    with pytest.warns(StaleSourceWarning, match="Resuming the build of version 1"):
        segment = build(dataset, **work)
    assert unindexed(commit(dataset, segment)) == 50
    assert_right(dataset)
    with pytest.raises(lance_cuvs.ArtifactConflictError, match="version 1 of the source, not 3"):
        build(dataset, **work)  # once used, it must not pass for a rebuild
