"""The library's log, and `--verbose`."""

# ruff: noqa: F811 (the imported fixture)
import logging
import re
from datetime import datetime

import lance

import lance_cuvs
from command_line import before_the_commit, cli, write  # noqa: F401


def assert_in_order(lines, *starts):
    rest = iter(lines)
    for start in starts:
        assert any(re.match(start, line) for line in rest), (start, lines)


def test_the_library_logs_each_stage_and_decision_and_prints_nothing(cli, caplog, capfd):
    with caplog.at_level(logging.INFO, "lance_cuvs"):
        lance_cuvs.maintain_index(
            "d.lance", min_recall=0.1, num_queries=5,
            commit=lance.LanceDataset.commit_existing_index_segments,
        )  # fmt: skip
    assert_in_order(
        caplog.messages,
        r"In version 1 of .*d.lance: build vector_idx, as there is no index",
        "Using the cpu backend",
        "sample: .*done in",
        "Trained IVF_",
        "Chose IVF_",
        "encode: 900 done in",
        "Wrote segment .*900 rows",
        "The new index has recall",
        "Committing vector_idx on version 1",
        "Committed vector_idx as version 2",
    )
    assert capfd.readouterr() == ("", "")


def test_without_a_terminal_each_line_is_plain_and_has_its_time(cli):
    lance.dataset("d.lance").update({"vector": "NULL"}, where="id < 600")
    outcome = cli("index d.lance --index-type IVF_FLAT --verbose --json")
    times, lines = zip(*(line.split(" ", 1) for line in outcome.err.splitlines()), strict=True)
    assert all(datetime.fromisoformat(each).tzinfo for each in times)
    assert_in_order(lines, "In version", "encode: ", "Committed")
    assert any(line.startswith("warning: ") for line in lines)
    assert outcome.document["action"] == "build" and outcome.err.replace("\n", "").isprintable()
    assert re.match(r"\d{4}-\S+ error: ", cli("status absent -v", status=1).err)


def test_without_the_option_a_quiet_night_says_nothing_on_standard_error(cli):
    assert cli("index d.lance --index-type IVF_FLAT --no-progress").err == ""
    assert cli("index d.lance").err == ""
    assert "nothing to do for vector_idx" in cli("index d.lance -v").err


def test_a_conflict_and_the_table_that_it_is_in_are_logged(cli, monkeypatch):
    write("db/d.lance")
    monkeypatch.chdir("db")
    before_the_commit(monkeypatch, lambda dataset: dataset.optimize.compact_files())
    outcome = cli("index . --all --index-type IVF_FLAT --verbose")
    assert re.search(r" d \(vector\): Trying again: .*\n(.*\n)*.*Committed", outcome.err)
