"""`maintain_index`, and the commit function that its caller hands in.

tests/cli has the decisions and the races, through the command.
"""

import inspect
import json
import os
import pickle
import threading
import traceback
from contextlib import nullcontext
from functools import partial

import lance
import numpy as np
import pytest
import typer
from lance.commit import CommitConflictError
from lance.namespace import DirectoryNamespace

import audits
import lance_cuvs
from lance_cuvs import InvalidArgumentError, NoIndexError, RecallError
from lance_cuvs.cli import app, main
from samples import digest_of

LANCES = lance.LanceDataset.commit_existing_index_segments


def maintain(dataset, **options):
    usual = {"commit": LANCES, "index_type": "IVF_FLAT", "backend": "cpu"}
    return lance_cuvs.maintain_index(dataset, **usual | options)


def folders(dataset):
    return set(os.listdir(folder)) if os.path.isdir(folder := f"{dataset.uri}/_indices") else set()


@pytest.fixture
def dataset(tmp_path):
    return audits.create(tmp_path / "table")


def test_one_call_builds_idles_updates_and_rebuilds(dataset, backend):
    def night():
        result = maintain(dataset, metric_type="cosine", rebuild_if_needed=True, backend=backend)
        assert (result.dataset_version, result.unindexed_rows) == (dataset.version, 0)
        assert audits.unindexed(dataset) == 0
        return result

    built = night()
    assert (built.action, built.reason, built.name) == ("build", "there is no index", "v_idx")
    assert audits.segment_uuids(dataset) == [built.uuid] and built.model.metric_type == "Cosine"
    assert (built.report.backend, built.report.rows_indexed) == (backend, audits.ROWS)
    idle = night()
    assert (idle.action, idle.uuid, idle.model, idle.index_type) == ("none", None, None, "IVF_FLAT")
    audits.append(lance.dataset(dataset.uri), 20)  # which our handle has not seen
    assert night().action == "update"
    audits.append(lance.dataset(dataset.uri), 4 * audits.ROWS)
    assert night().action == "rebuild"


def test_the_result_and_the_arguments_are_those_of_the_command(dataset, tmp_path, capfd):
    other = audits.create(tmp_path / "other").uri
    assert main(["index", other, "--index-type=IVF_FLAT", "--backend=cpu", "--json"]) == 0
    printed, result = json.loads(capfd.readouterr().out), maintain(dataset.uri)
    ours = json.loads(json.dumps(result.to_dict()))
    assert ours.keys() == vars(result).keys() == printed.keys() - {"warnings"}
    differing = {key for key in ours if ours[key] != printed[key]}
    assert differing == {"dataset_uri", "uuid", "model", "report"}
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()

    options = {each.name for each in typer.main.get_command(app).commands["index"].params}
    arguments = inspect.signature(lance_cuvs.maintain_index).parameters.keys()
    own = {"as_json", "verbose", "every", "namespace", "namespace_options"}
    assert options - own == arguments - {"commit"}


def test_a_dry_run_looks_at_the_latest_version_and_changes_nothing(dataset):
    maintain(dataset.uri)
    audits.append(lance.dataset(dataset.uri))
    before, result = digest_of(dataset.uri), maintain(dataset, dry_run=True, commit=pytest.fail)
    assert (result.action, result.dry_run, result.unindexed_rows) == ("update", True, 50)
    assert digest_of(dataset.uri) == before and dataset.version == 1


def test_a_model_is_given_as_itself_or_by_its_file(dataset, tmp_path):
    audits.MODEL.save(tmp_path / "model")
    for model in (audits.MODEL, tmp_path / "model"):
        maintain(dataset, model=model, index_type=None, rebuild=True)
        assert lance_cuvs.read_model(dataset).pq_codebook() == audits.MODEL.pq_codebook()
    audits.assert_right(dataset)


def test_the_function_gets_a_handle_and_lances_own_options(dataset):
    calls, lock = [], threading.Lock()

    def commit(handle, *, index_name, column, segments):
        calls.append((handle.uri, index_name, column, len(segments)))
        with lock:
            sent = pickle.loads(pickle.dumps(segments))
            handle.commit_existing_index_segments(index_name, column, sent)

    maintain(dataset, commit=commit)
    assert calls == [(dataset.uri, "v_idx", "v", 1)]
    audits.assert_right(dataset)


REFUSALS = [
    PermissionError("not now"),
    KeyboardInterrupt(),
    lance_cuvs.StaleDatasetError("of another table"),
    lance_cuvs.InvalidDataError("too few", is_too_few_rows=True),
    RecallError("the caller's own gate"),
]


@pytest.mark.parametrize("error", REFUSALS, ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("live", [False, True], ids=["build", "update"])
def test_a_refusal_reaches_the_caller_once_and_leaves_no_file(dataset, error, live):
    if live:
        maintain(dataset)
        audits.append(dataset)
    before, calls = digest_of(dataset.uri), []

    def refuse(handle, **options):
        calls.append(options["index_name"])
        assert len(options["segments"]) == 1 and "uuid" in repr(options)
        raise error

    with pytest.raises(type(error)) as caught:
        maintain(dataset, commit=refuse, rebuild_if_needed=True)
    assert caught.value is error and "Nothing was committed" in error.__notes__[-1]
    assert calls == ["v_idx"] and digest_of(dataset.uri) == before


@pytest.mark.parametrize(
    "keep", [list, pickle.dumps, lambda each: each[:], lambda each: each.copy()],
    ids=["list", "pickle", "slice", "copy"],
)  # fmt: skip
def test_a_commit_that_is_sent_after_its_function_failed_has_its_files(dataset, keep):
    queue = []

    def time_out(handle, **options):
        queue.append(options | {"segments": keep(options["segments"])})
        raise TimeoutError

    with pytest.raises(TimeoutError) as caught:
        maintain(dataset, commit=time_out)
    assert "outcome of the commit is unknown" in caught.value.__notes__[0]
    (options,) = queue
    if isinstance(options["segments"], bytes):
        options["segments"] = pickle.loads(options["segments"])
    audits.assert_right(dataset.commit_existing_index_segments(**options))
    assert audits.unindexed(dataset) == 0


@pytest.mark.parametrize("waits", [True, False])
def test_a_commit_that_was_only_queued_cannot_land_without_its_files(dataset, waits):
    queue, _ = [], maintain(dataset)

    def enqueue(handle, **options):
        queue.append(partial(LANCES, handle, **options))
        if waits:
            raise TimeoutError

    before = digest_of(dataset.uri)
    with pytest.raises(TimeoutError if waits else InvalidArgumentError):
        maintain(dataset, commit=enqueue, rebuild=True)
    with pytest.raises(CommitConflictError):
        queue[0]()
    assert digest_of(dataset.uri) == before


@pytest.mark.parametrize("moves", ["the caller's", "its own", "its own, after a conflict"])
def test_an_update_never_lands_beside_a_rebuild_however_handles_move(dataset, moves):
    maintain(dataset)
    audits.append(dataset)
    rivals = [partial(maintain, dataset, rebuild=True, num_partitions=3)]

    def commit(handle, **options):
        if rivals:
            rivals.pop()()
        if "conflict" in moves:
            with pytest.raises(CommitConflictError):
                LANCES(handle, **options)
        if "own" in moves:
            handle.checkout_latest()
        LANCES(handle, **options)

    assert maintain(dataset, commit=commit).action == "none"
    assert audits.partitions(dataset) == [3] and audits.unindexed(dataset) == 0
    assert len(folders(dataset)) == 2  # the first build's and the rebuild's


def test_a_function_that_retries_after_a_timeout_leaves_the_first_request_its_files(dataset):
    maintain(dataset)
    audits.append(dataset)
    sent = []

    def commit(handle, **options):
        if not sent:
            sent.append(options["segments"][0].uuid)
            audits.append(lance.dataset(dataset.uri))
            handle.checkout_latest()
        LANCES(handle, **options)

    result = maintain(dataset, commit=commit)
    assert result.unindexed_rows == 0 and {*sent, result.uuid} <= folders(dataset)


def test_a_secret_in_lances_error_does_not_reach_the_caller(dataset):
    def fail(handle, **options):
        raise OSError(f"ExpiredToken: hush-hush-token, for {options['segments'][0].uuid}")

    with pytest.raises(OSError, match="ExpiredToken") as caught:
        maintain(dataset.uri, commit=fail, storage_options={"aws_session_token": "hush-hush-token"})
    assert "hush-hush" not in "".join(traceback.format_exception(caught.value, limit=0))


def test_the_callers_lock_is_taken_for_the_commit_and_not_for_the_gates_clone(dataset):
    versions = []
    locked = lance.dataset(dataset.uri, commit_lock=lambda at: nullcontext(versions.append(at)))
    assert maintain(locked, min_recall=0.5, num_queries=5).dataset_version == 2
    assert versions == [2]


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_handle_whose_version_was_cleaned_up_still_serves(tmp_path, dry_run):
    table = (
        pytest.importorskip("lancedb")
        .connect(tmp_path)
        .create_table("t", audits.table(np.arange(400), 0))
    )
    old, writer = table.to_lance(), lance.dataset(tmp_path / "t.lance")
    audits.append(writer)
    audits.clean_up(writer)
    for stale in (old, table):
        result = maintain(stale, dry_run=dry_run, rebuild=True, storage_options={"timeout": "9s"})
        assert result.indexed_rows + result.unindexed_rows == 450


def test_an_error_after_the_commit_reaches_the_caller_and_says_that_it_landed(dataset):
    def fail_to_unlock(handle, **options):
        LANCES(handle, **options)
        raise RuntimeError("the lock was lost")

    with pytest.raises(RuntimeError, match="already committed"):
        maintain(dataset, commit=fail_to_unlock)
    audits.assert_right(dataset)
    assert maintain(dataset).action == "none"


def test_a_function_that_does_not_commit_is_no_success(dataset):
    with pytest.raises(InvalidArgumentError, match="no version has the new index"):
        maintain(dataset, commit=lambda *_, **__: None)
    assert dataset.version == 1 and not folders(dataset)


def test_after_a_conflict_it_catches_up_and_calls_again(dataset):
    outcomes = []

    def commit(handle, **options):
        if not outcomes:
            audits.compact(lance.dataset(dataset.uri))
        try:
            outcomes.append(LANCES(handle, **options).version)
        except CommitConflictError:
            outcomes.append("conflict")
            raise

    result = maintain(dataset, commit=commit)
    assert outcomes == ["conflict", result.dataset_version] and result.unindexed_rows == 0
    assert folders(dataset) == set(audits.segment_uuids(dataset))
    audits.assert_right(dataset)


def test_a_lancedb_table_sees_the_new_index(tmp_path):
    lancedb = pytest.importorskip("lancedb")
    table = lancedb.connect(tmp_path).create_table("t", audits.table(np.arange(400), 0))
    for action in ("build", "update"):
        audits.append(lance.dataset(tmp_path / "t.lance"))  # which the table has not seen
        assert maintain(table).action == action
        statistics = table.index_stats("v_idx")
        assert (statistics.num_indexed_rows, statistics.num_unindexed_rows) == (len(table), 0)
    assert len(table) == 500
    assert "ANNSubIndex" in table.search(audits.vectors(1, 1)[0]).explain_plan()


def test_a_branch_is_maintained_and_its_main_line_is_not(dataset):
    branch = dataset.create_branch("b")
    audits.append(branch)
    assert maintain(branch).indexed_rows == audits.ROWS + 50
    assert audits.unindexed(branch) == 0 and not lance.dataset(dataset.uri).describe_indices()


@pytest.mark.parametrize("is_overtaken", [False, True])
def test_a_catalogs_table_is_committed_through_the_catalog(tmp_path, monkeypatch, is_overtaken):
    settings = {"table_version_tracking_enabled": "true", "ops_metrics_enabled": "true"}
    client = DirectoryNamespace(root=str(tmp_path), manifest_enabled="true", **settings)
    place = {"namespace_client": client, "table_id": ["t"]}
    lance.write_dataset(audits.table(np.arange(400), 0), **place)
    dataset, check = lance.dataset(**place), lance_cuvs.Segment.commit_options

    def check_and_append(*arguments, **options):
        checked = check(*arguments, **options)
        lance.write_dataset(audits.table(np.arange(400, 410), 1), mode="append", **place)
        return checked

    if is_overtaken:
        monkeypatch.setattr(lance_cuvs.Segment, "commit_options", check_and_append)
    before = client.retrieve_ops_metrics()["create_table_version"]
    result = maintain(dataset, min_recall=0.5, num_queries=5)
    assert client.retrieve_ops_metrics()["create_table_version"] == before + 1 + is_overtaken
    assert dataset.version == lance.dataset(**place).version == result.dataset_version
    assert audits.unindexed(dataset) == result.unindexed_rows == 10 * is_overtaken


def test_below_the_recall_the_function_is_not_called(dataset):
    gate = {"num_partitions": 40, "min_recall": 0.95, "num_queries": 30}
    with pytest.raises(RecallError, match=r"below min_recall=0\.95") as caught:
        maintain(dataset, commit=pytest.fail, nprobes=1, **gate)
    assert 0 < pickle.loads(pickle.dumps(caught.value)).recall < 0.95 and not folders(dataset)
    assert maintain(dataset, nprobes=40, **gate).recall == 1


@pytest.mark.parametrize(
    "call", ["describe_index", "read_model", "update_segment", "evaluate_index"]
)
def test_a_missing_index_has_its_own_class_of_error(dataset, call):
    assert issubclass(NoIndexError, InvalidArgumentError)
    with pytest.raises(NoIndexError, match="build one first"):
        getattr(lance_cuvs, call)(dataset)


async def asynchronous(dataset, **options):
    pass


@pytest.mark.parametrize(
    ("options", "in_python", "words", "in_the_command"),
    [
        ({"metric_type": "dot"}, "rebuild=True", "--metric dot", "pass --rebuild to"),
        ({"name": "other"}, "name='other'", "--name other", "--name 'other'"),
        (
            {"k": 5},
            "k=5 has no effect without min_recall",
            "-k 5",
            "--k 5 has no effect without --",
        ),
        ({"ray_address": "x"}, 'executor="ray"', "--ray-address x", "needs --executor ray"),
    ],
)
def test_errors_name_arguments_in_python_and_options_in_the_command(
    dataset, capfd, options, in_python, words, in_the_command
):
    maintain(dataset)
    with pytest.raises(InvalidArgumentError, match=in_python) as caught:
        maintain(dataset, **options)
    assert "--" not in str(caught.value)
    assert main(["index", dataset.uri, *words.split()]) in (1, 2)
    assert in_the_command in capfd.readouterr().err


@pytest.mark.parametrize("commit", [None, "yes", asynchronous])
def test_what_cannot_commit_is_refused_before_any_work(dataset, commit):
    with pytest.raises(InvalidArgumentError, match="commit must be"):
        maintain(dataset, commit=commit, progress=pytest.fail)


@pytest.mark.parametrize("holds", ["notes", "another model", "a spent version", "other fragments"])
def test_a_dry_run_refuses_the_artifact_directory_that_the_run_would(dataset, tmp_path, holds):
    work, options = tmp_path / "work", {"index_type": None, "model": audits.MODEL, "rebuild": True}
    if holds == "notes":
        work.mkdir()
        (work / "notes.txt").write_text("mine")
    elif holds == "a spent version":
        maintain(dataset, artifact_uri=work, **options)
    else:
        other = {"training": audits.model(seed=1)} if "model" in holds else {"fragment_ids": [0]}
        audits.build(dataset, artifact_uri=work, **other).discard()
    messages = []
    for dry_run in (True, False):
        with pytest.raises(lance_cuvs.ArtifactConflictError) as caught:
            maintain(dataset, artifact_uri=work, dry_run=dry_run, **options)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
