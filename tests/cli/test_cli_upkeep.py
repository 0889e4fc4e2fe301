"""`index` as a scheduler runs it, and `status`."""

# ruff: noqa: F811 (the imported fixture)
import os
import shutil

import lance
import numpy as np
import pyarrow as pa
import pytest

import audits
from command_line import QUICK, ROWS, before_the_commit, cli, vectors, write  # noqa: F401
from histories import vector_array
from lance_cuvs import evaluate_index
from lance_cuvs.cli import main
from samples import digest_of

INDEX = f"index d.lance {QUICK} --json"
FLAT = "index d.lance --index-type IVF_FLAT --json"


def append(dataset=None, rows=30, shift=0):
    dataset = dataset or lance.dataset("d.lance")
    ids = 10_000 * dataset.version + np.arange(rows)
    new = vectors(rows, seed=dataset.version) + shift
    dataset.insert(pa.table({"id": ids, "vector": vector_array(new)}))


def assert_no_stray_files():
    dataset = lance.dataset("d.lance")
    versions = (dataset.checkout_version(each["version"]) for each in dataset.versions())
    indexes = [index for version in versions for index in version.describe_indices()]
    committed = {segment.uuid for index in indexes for segment in index.segments}
    assert set(os.listdir("d.lance/_indices")) <= committed


def test_the_same_command_builds_idles_and_updates(cli):
    line = f"{INDEX} --metric cosine --name prod --rebuild-if-needed"
    assert cli(line).document["action"] == "build"
    before = digest_of("d.lance")
    idle = cli(line).document
    assert (idle["action"], idle["dataset_version"], digest_of("d.lance")) == ("none", 2, before)
    append()
    updated = cli(line)
    assert not updated.trained and updated.document.keys() == idle.keys()
    facts = [updated.document[key] for key in ("action", "indexed_rows", "segments", "warnings")]
    assert facts == ["update", ROWS + 30, 2, []]
    assert cli("index d.lance").out == "Nothing to do: every row is indexed.\n"


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--metric dot", "has --metric-type L2 (not Dot)"),
        ("--index-type IVF_SQ", "has --index-type IVF_PQ (not IVF_SQ)"),
        ("--num-partitions 5", "has --num-partitions 4 (not 5)"),
        ("--num-bits 8 --num-sub-vectors 2", "(not 2), and has --num-bits 4 (not 8)"),
        ("--target-partition-size 10", "has --target-partition-size 225 (not 10)"),
        ("--name other", "already has the index 'vector_idx'"),
        ("--model m", "another model"),
        ("--fragment-ids 3", "as a whole"),
    ],
)
def test_an_option_that_contradicts_the_index_is_refused(cli, option, expected):
    cli(INDEX)
    cli(f"train d.lance -o m {QUICK} --seed 1")
    append()
    before, refused = digest_of("d.lance"), cli(f"index d.lance {option}", status=1)
    assert expected in refused.err and "pass --rebuild" in refused.err
    assert digest_of("d.lance") == before


@pytest.mark.parametrize("change", ["id >= 0", "id >= 100", None])
def test_a_table_too_small_to_train_on_is_no_error(cli, change):
    dataset = lance.dataset("d.lance")
    dataset.delete(change) if change else dataset.update({"vector": "NULL"}, "id >= 100")
    assert "Nothing to do: the table is too small to train on yet" in cli("index d.lance").out
    assert lance.dataset("d.lance").version == 2 and not os.path.exists("d.lance/_indices")


def test_an_untrained_index_is_built_as_it_was_declared(cli):
    lance.dataset("d.lance").create_index("vector", "IVF_SQ", "later", metric="dot", train=False)
    document = cli("index d.lance --json").document
    facts = document["name"], document["index_type"], document["model"]["metric_type"]
    assert (*facts, document["segments"]) == ("later", "IVF_SQ", "Dot", 1)


def test_a_dry_run_says_what_then_happens(cli):
    line = f"{INDEX} --rebuild-if-needed"
    for action, shift in (("build", None), ("none", None), ("update", 0), ("rebuild", 5)):
        if shift is not None:
            append(rows=200, shift=shift)
        before = digest_of("d.lance")
        assert cli(f"{line} --dry-run").document["action"] == action
        assert digest_of("d.lance") == before
        assert cli(line).document["action"] == action
    assert cli(line).document["action"] == "none"
    write("e.lance")
    assert "too small" in cli("index e.lance --num-partitions 1000 --dry-run").out
    assert "must divide" in cli("index e.lance --num-sub-vectors 5 --dry-run", status=1).err


def test_without_leave_to_rebuild_it_updates_and_warns(cli):
    cli(INDEX)
    append(rows=200, shift=5)
    document = cli(INDEX).document
    assert document["action"] == "update" and "needs a rebuild" in document["warnings"][0]


def test_a_table_that_has_outgrown_its_partitions_gets_more(cli):
    cli(f"{FLAT} --num-partitions 10")
    append(rows=3 * ROWS)
    document = cli(f"{FLAT} --rebuild-if-needed").document
    assert (document["action"], document["model"]["num_partitions"]) == ("rebuild", 20)


@pytest.mark.parametrize("live", [False, True], ids=["build", "update"])
def test_below_the_recall_nothing_is_committed(cli, live):
    if live:
        cli(INDEX)
        append()
    line, before = f"{INDEX} --min-recall 90% --num-queries 40 --nprobes 4", digest_of("d.lance")
    assert "below --min-recall 0.9" in cli(line, status=1).err
    assert digest_of("d.lance") == before
    passed = cli(f"{line} --refine-factor 30").document
    search = {"nprobes": 4, "refine_factor": 30, "num_queries": 40}
    measured = evaluate_index("d.lance", **search)["recall"][0].as_py()
    assert passed["recall"] == measured >= 0.9


def test_an_update_below_the_recall_becomes_a_rebuild_where_allowed(cli):
    line = "index d.lance --index-type IVF_SQ --json"
    cli(line)
    append(rows=12, shift=8)  # too few to see as drift, and clipped to nothing
    np.save("q.npy", vectors(20) + 8)
    line += " --min-recall 0.8 --queries q.npy -k 3"
    cli(line, status=1)
    assert cli(f"{line} --rebuild-if-needed").document["action"] == "rebuild"
    assert_no_stray_files()


@pytest.mark.parametrize("place", ["branch", "s3", "deferred"])
def test_the_recall_is_measured_wherever_the_dataset_is(cli, request, place):
    uri, options = "d.lance", {}
    if place == "s3":
        s3 = request.getfixturevalue("s3")
        uri, options = s3.uri("cli/nightly.lance"), s3.options
        write(uri, storage_options=options)
    words = [f"--storage-option={key}={value}" for key, value in options.items()]
    cli(f"index {uri} --index-type IVF_FLAT", *words)
    dataset = lance.dataset(uri, storage_options=options)
    if place == "branch":
        dataset, uri = dataset.create_branch("b"), "d.lance/tree/b"
    if place == "deferred":
        audits.compact_deferred(dataset)
    append(dataset)
    document = cli(f"index {uri} --min-recall 1 --num-queries 20 --json", *words).document
    assert (document["recall"], document["segments"], document["unindexed_rows"]) == (1, 2, 0)


def compact(dataset):
    dataset.optimize.compact_files()


def another_index(dataset):
    assert main([*FLAT.split()[:-1], "--no-progress"]) == 0


@pytest.mark.parametrize("live", [False, True], ids=["build", "update"])
@pytest.mark.parametrize("writer", [append, compact, another_index])
def test_it_catches_up_on_only_what_changed(cli, monkeypatch, live, writer):
    if live:
        cli(FLAT)
        append(rows=20)
        append(rows=20)
    spans = audits.spans_read(monkeypatch)
    # The first change makes the first attempt fail, so that the second meets the writer's.
    conflict = lambda dataset: (dataset.restore(), writer(lance.dataset("d.lance")))  # noqa: E731
    before_the_commit(monkeypatch, conflict, checked=False)
    document = cli(FLAT).document

    own = 40 if live else ROWS
    assert sum(span.rows for span in spans) == own + (30 if writer is append else own)
    assert (
        document["unindexed_rows"] == audits.unindexed(lance.dataset("d.lance"), "vector_idx") == 0
    )
    assert (document["action"] == "none") == (writer is another_index)
    assert_no_stray_files()


def test_it_survives_a_compaction_and_a_clean_up(cli, monkeypatch):
    cli(FLAT)
    append()
    before_the_commit(monkeypatch, lambda dataset: (compact(dataset), audits.clean_up(dataset)))
    assert cli(FLAT).document["unindexed_rows"] == 0


def test_a_build_that_takes_an_updates_place_is_measured_too(cli, monkeypatch):
    cli(FLAT)
    append()
    before_the_commit(monkeypatch, lambda dataset: dataset.drop_index("vector_idx"))
    assert "below --min-recall" in cli("index d.lance --min-recall 1", status=1).err


def test_a_rebuild_that_we_chose_gives_way_to_someone_elses(cli, monkeypatch):
    cli(INDEX)
    append(rows=200, shift=5)
    options = {"metric": "cosine", "num_partitions": 1, "replace": True}
    before_the_commit(
        monkeypatch, lambda dataset: dataset.create_index("vector", "IVF_SQ", **options)
    )
    document = cli("index d.lance --rebuild-if-needed --json").document
    assert (document["action"], document["index_type"]) == ("none", "IVF_SQ")
    assert_no_stray_files()


def test_the_line_still_holds_after_lance_has_split_partitions_or_a_column_is_added(cli):
    line = f"{FLAT} --num-partitions 4 --max-segments 1"
    cli(line)
    append(rows=5000)
    dataset = lance.dataset("d.lance")
    dataset.optimize.optimize_indices()
    assert audits.partitions(dataset, "vector_idx") != [4]
    append()
    lance.dataset("d.lance").add_columns({"other": "vector"})
    assert cli(line).document["segments"] == 1


def test_a_rebuild_that_we_chose_replaces_only_its_own_spent_artifact(cli):
    line = f"{INDEX} --rebuild-if-needed -o"
    cli(f"{line} a")
    write("e.lance")
    cli(f"build e.lance {QUICK} -o foreign")
    append(rows=200, shift=5)
    assert "holds work for" in cli(f"{line} foreign", status=1).err
    assert cli(f"{line} a").document["action"] == "rebuild"


def test_it_gives_up_after_some_conflicts(cli, monkeypatch):
    cli(FLAT)
    append()
    before_the_commit(monkeypatch, *[lambda dataset: dataset.restore()] * 99)
    assert "8 times, and the index is as it was" in cli(FLAT, status=1).err
    assert_no_stray_files()


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("index d.lance --nprobes 4", 2, "--min-recall"),
        ("index d.lance --min-recall 90", 2, "0.9 or 90%"),
        ("index d.lance --min-recall 0.9 --filter 'no such'", 1, "does not take --filter"),
        ("index d.lance --rebuild-if-needed --fragment-ids 0", 2, "whole table"),
        ("status d.lance", 1, "no vector index"),
        ("status d.lance -k 5", 2, "--target-recall"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, line, status, expected):
    refused = cli(line, status=status)
    assert expected in refused.err and not refused.trained


def test_status_describes_and_prints_searches_that_reach_the_target(cli):
    cli(INDEX)
    append()
    assert "Advice      update, as 30 of the rows are unindexed" in cli("status d.lance").out
    line = "status d.lance --target-recall 0.9 --num-queries 30 --filter 'id >= 50'"
    document = cli(f"{line} --json").document
    assert "lower after an update" in document["warnings"][0]
    enough = [each for each in document["curve"] if each["recall"] >= 0.9]
    enough.sort(key=lambda each: each["milliseconds"])
    plain = next(each for each in enough if each["search_effort"] is None)
    saves_enough = 1.05 * enough[0]["milliseconds"] < plain["milliseconds"]
    assert document["setting"] == (enough[0] if saves_enough else plain)

    names = {"dataset": lance.dataset("d.lance"), "query": vectors()[77]}
    found = eval(document["lance"], names)["id"].to_pylist()
    assert found[0] == 77 and len(found) == 10 and min(found) >= 50
    names["table"] = pytest.importorskip("lancedb").connect(".").open_table("d")
    assert eval(document["lancedb"], names)["id"].to_pylist() == found


def test_status_says_when_no_search_reaches_the_target(cli):
    cli("index d.lance --num-sub-vectors 2 --num-bits 4 --num-partitions 1")
    append(rows=3000, shift=9)
    cli("index d.lance")
    assert (
        "No search reaches 0.99" in cli("status d.lance --target-recall 99% --num-queries 20").out
    )


def test_the_nightly_line_with_an_artifact_outlives_an_overwrite(cli):
    line = f"{INDEX} --rebuild-if-needed -o work"
    cli(line)
    write("d.lance", seed=1, mode="overwrite")
    assert cli(line).document["action"] == "build"
    shutil.rmtree("d.lance")
    for _ in range(5):
        write("d.lance", columns=["old"], mode="overwrite")
    write("d.lance", mode="overwrite")
    assert cli(line).document["action"] == "build"


@pytest.mark.parametrize(("value", "status"), [("NULL", 0), (str([0.0] * 16), 1)])
def test_only_rows_that_wait_for_their_vectors_make_a_table_too_small(cli, value, status):
    lance.dataset("d.lance").update({"vector": value})
    assert ("too small" in cli(f"{INDEX} --metric cosine", status=status).out) == (status == 0)


@pytest.mark.parametrize("option", ["--fragment-ids 99", "--memory-limit junk"])
def test_a_dry_run_refuses_what_the_real_one_would(cli, option):
    assert (
        cli(f"{INDEX} --dry-run {option}", status=1).err == cli(f"{INDEX} {option}", status=1).err
    )
    assert "--artifact-uri" in cli(f"{INDEX} --dry-run --executor ray", status=1).err


def test_the_search_that_status_prints_is_not_spoilt_by_a_filter(cli):
    cli(f"{FLAT} --num-partitions 30")
    document = cli("status d.lance --target-recall 0.5 --num-queries 20 --json").document
    dataset, query = lance.dataset("d.lance"), vectors()[77]
    narrow = {"filter": "id % 75 = 0", "prefilter": True}
    line = document["lance"].removesuffix(")") + ", **narrow)"
    assert len(eval(line, {"dataset": dataset, "query": query, "narrow": narrow})) == 10
    nprobes, effort = (document["setting"][name] for name in ("nprobes", "search_effort"))
    call = f".minimum_nprobes({nprobes})" if nprobes else f".search_effort({effort})"
    assert call in document["lancedb"]


@pytest.mark.parametrize(
    ("quicker", "in_lance", "in_lancedb"),
    [
        ("search_effort", "'search_effort'", ".search_effort("),
        ("approx_mode", "'approx_mode'", ".approx_mode('"),
        ("quantized_refine_factor", "'quantized_refine_factor'", ".minimum_nprobes("),
        (None, "'minimum_nprobes'", ".minimum_nprobes("),
    ],
)
def test_status_advises_a_further_setting_only_where_it_is_quicker(
    cli, monkeypatch, quicker, in_lance, in_lancedb
):
    def milliseconds(_, setting):
        is_quick = quicker and getattr(setting, quicker) is not None
        return 1 if is_quick else 10 - 0.1 * any(each is not None for each in setting[3:])

    monkeypatch.setattr("lance_cuvs.evaluation.measured.LanceSearcher.milliseconds", milliseconds)
    cli("index d.lance --index-type IVF_RQ --num-partitions 4")
    document = cli("status d.lance --target-recall 0.7 --num-queries 8 --json").document
    assert in_lance in document["lance"] and in_lancedb in document["lancedb"]
    assert "quantized" not in document["lancedb"]
    scope = {"dataset": lance.dataset("d.lance"), "query": vectors()[77]}
    scope["table"] = pytest.importorskip("lancedb").connect(".").open_table("d")
    assert len(eval(document["lance"], scope)) == len(eval(document["lancedb"], scope)) == 10


@pytest.mark.parametrize("option", ["--refine-factor 4000000000", f"--nprobes {10**19}"])
def test_a_search_past_lances_limits_is_refused_before_the_build(cli, option):
    refused = cli(f"{FLAT} --min-recall 0.5 {option}", status=1)
    assert "past the limit" in refused.err and not refused.trained


def test_the_largest_refine_factor_with_the_largest_k_is_no_larger_than_the_table(cli):
    line = f"{FLAT} --min-recall 1 --num-queries 2 -k 1000000 --refine-factor {1 << 20}"
    assert cli(line).document["recall"] == 1


def test_an_update_says_that_it_does_not_use_ray(cli):
    cli(FLAT)
    append()
    assert "only builds run on Ray" in cli(f"{FLAT} --executor ray -o a").document["warnings"][0]


def test_bits_are_indexed_kept_up_and_measured(cli):
    bits = np.random.default_rng(0).integers(256, size=(300, 8), dtype=np.uint8)
    dataset = lance.write_dataset(pa.table({"vector": vector_array(bits)}), "bits.lance")
    assert "IVF_FLAT, Hamming" in cli("index bits.lance").out
    dataset.insert(dataset.head(50))
    assert cli("index bits.lance --json").document["action"] == "update"
    document = cli("status bits.lance --target-recall 1 --num-queries 5 --json").document
    scope = {"dataset": lance.dataset("bits.lance"), "query": bits[77]}
    assert eval(document["lance"], scope)["_distance"][0].as_py() == 0
    assert "IVF_FLAT" in cli("build bits.lance -o artifact").out


def test_the_same_centroids_serve_every_night_and_others_need_a_rebuild(cli):
    np.save("own.npy", vectors()[:3])
    np.save("other.npy", vectors()[3:6])
    cli(f"{FLAT} --ivf-centroids own.npy")
    append()
    assert cli(f"{FLAT} --ivf-centroids own.npy --json").document["action"] == "update"
    assert "other centroids" in cli(f"{FLAT} --ivf-centroids other.npy", status=1).err
    cli(f"{FLAT} --ivf-centroids other.npy --rebuild")
    stored = lance.dataset("d.lance").centroids(index_name="vector_idx")
    assert stored == vector_array(vectors()[3:6])


@pytest.mark.parametrize("others", [{}, {"bytes": vector_array(np.ones((1, 4), np.int8))}])
def test_a_column_past_the_limit_is_named_without_being_asked_for(cli, others):
    wide = vector_array(np.ones((1, 65_537), np.float32))
    lance.write_dataset(pa.table({"vector": wide, **others}), "wide.lance")
    assert "1 to 65,536" in cli("index wide.lance", status=1).err
