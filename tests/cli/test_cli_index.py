"""`index`, the one command that commits."""

# ruff: noqa: F811 (the imported fixture)
from pathlib import Path

import lance
import pytest

import audits
from command_line import QUICK, ROWS, before_the_commit, cli, indexed_rows, write  # noqa: F401
from samples import digest_of

INDEX = f"index d.lance {QUICK}"


def live():
    (index,) = lance.dataset("d.lance").describe_indices()
    return index.name, index.details["metric_type"], [each.uuid for each in index.segments]


def test_it_builds_commits_and_reports_the_coverage(cli):
    document = cli(f"{INDEX} --metric cosine --json").document
    assert live() == ("vector_idx", "COSINE", [document["uuid"]])
    assert (document["indexed_rows"], document["unindexed_rows"]) == (ROWS, 0)
    assert (document["dataset_version"], indexed_rows("d.lance")) == (2, ROWS)


def test_a_rebuild_keeps_the_name_and_the_metric(cli):
    assert "prod, IVF_PQ on column vector" in cli(f"{INDEX} --metric dot --name prod").out
    old = live()
    cli(f"{INDEX} --rebuild")
    assert live()[:2] == old[:2] == ("prod", "DOT") and live() != old


@pytest.mark.parametrize(
    ("options", "index_type", "num_bits"),
    [("ivf_rq --num-bits 3", "IVF_RQ", 3), ("Ivf_Sq", "IVF_SQ", 8), ("IVF_FLAT", "IVF_FLAT", None)],
)
def test_it_builds_any_type_and_a_rebuild_keeps_it(cli, options, index_type, num_bits):
    for line in (f"--index-type {options}", "--rebuild"):
        document = cli(f"index d.lance --num-partitions 4 {line} --json").document
        assert (document["index_type"], document["model"]["num_bits"]) == (index_type, num_bits)
        assert lance.dataset("d.lance").describe_indices()[0].index_type == index_type
        assert live()[2] == [document["uuid"]] and indexed_rows("d.lance") == ROWS
    refused = cli("index d.lance --rebuild --num-sub-vectors 4", status=1)
    assert f"does not apply to {index_type}" in refused.err and not refused.trained


def test_it_takes_a_saved_model_a_finished_artifact_and_a_branch(cli):
    cli(f"train d.lance -o m {QUICK}")
    cli("encode d.lance --model m -o a")
    assert "encode:" not in cli("index d.lance --artifact-uri a").err
    assert not cli("index d.lance --model m --rebuild").trained
    write("e.lance").create_branch("b")
    cli("index e.lance/tree/b --model m")
    assert not lance.dataset("e.lance").describe_indices()
    assert (
        audits.unindexed(lance.dataset("e.lance").checkout_version(("b", None)), "vector_idx") == 0
    )


def test_it_commits_to_an_object_store(cli, s3):
    uri = s3.uri("cli/indexed.lance")
    write(uri, storage_options=s3.options)
    cli(f"index {uri} {QUICK}", *(f"--storage-option={k}={v}" for k, v in s3.options.items()))
    assert indexed_rows(uri, storage_options=s3.options) == ROWS


def test_another_writer_during_the_commit_costs_only_its_rows(cli, monkeypatch):
    before_the_commit(monkeypatch, lambda dataset: dataset.insert(dataset.head(7)))
    assert "Unindexed   7 rows" in cli(INDEX).out

    before_the_commit(monkeypatch, audits.optimize)
    document = cli(f"{INDEX} --rebuild --json").document
    assert (live()[2], document["unindexed_rows"]) == ([document["uuid"]], 0)


def test_an_index_that_appears_meanwhile_is_not_replaced(cli, monkeypatch):
    before_the_commit(
        monkeypatch, lambda ds: ds.create_index("vector", "IVF_FLAT", num_partitions=1)
    )
    assert "--rebuild" in cli(INDEX, status=1).err
    assert [path.name for path in Path("d.lance/_indices").iterdir()] == live()[2]


def test_a_commit_that_lance_left_empty_is_not_taken_for_an_index(cli, monkeypatch):
    def replace_the_rows(dataset):
        rows = dataset.to_table()
        dataset.delete("true")
        dataset.insert(rows)

    before_the_commit(monkeypatch, replace_the_rows)
    assert cli(f"{INDEX} --json").document["indexed_rows"] == indexed_rows("d.lance") == ROWS


def test_ctrl_c_before_the_commit_leaves_the_live_index(cli, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    cli(INDEX)
    before = digest_of("d.lance")
    before_the_commit(monkeypatch, stop)
    assert "the dataset is as it was" in cli(f"{INDEX} --rebuild", status=130).err
    assert digest_of("d.lance") == before


def test_ctrl_c_after_the_commit_says_so_and_keeps_the_files(cli, monkeypatch):
    commit = lance.LanceDataset.commit_existing_index_segments

    def interrupted(*arguments, **options):
        commit(*arguments, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(lance.LanceDataset, "commit_existing_index_segments", interrupted)
    assert "already committed" in cli(INDEX, status=130).err
    assert indexed_rows("d.lance") == ROWS


@pytest.mark.filterwarnings("ignore::lance_cuvs.ExistingIndexWarning")
def test_the_printed_python_replaces_the_live_index(cli):
    cli(f"{INDEX} --name prod --metric cosine")
    built = cli(f"build d.lance -o a {QUICK}")
    assert "warning: " in built.err and "--metric-type cosine" in built.err
    exec(built.code, {})
    assert live()[:2] == ("prod", "L2")


def test_a_graph_index_is_built_kept_up_and_advised_on(cli):
    line = "index d.lance --index-type ivf_hnsw_sq --m 8 --ef-construction 40"
    built = cli(f"{line} --min-recall 0.8 --ef 50 --num-queries 20").out
    assert "graphs with m=8 and ef_construction=40" in built and "at ef=50" in built
    write("d.lance", seed=1, mode="append")
    assert cli(f"{line} --json").document["action"] == "update"
    assert "has --m 8 (not 9)" in cli("index d.lance --m 9", status=1).err

    status = cli("status d.lance --target-recall 0.9 --num-queries 20 --json").document
    assert f".ef({status['setting']['ef']})" in status["lancedb"]
    names = {"dataset": lance.dataset("d.lance"), "query": [0.0] * 16}
    assert len(eval(status["lance"], names)) == 10
