"""`tune`, and `--codes`."""

# ruff: noqa: F811 (the imported fixture)
import shlex

import lance
import numpy as np
import pytest

import samples
from command_line import cli, vectors  # noqa: F401
from searching import flat_data


def test_what_tune_prints_builds_and_searches(cli):
    samples.write("a b.lance", vectors(300), column="it's; v")
    cli("index 'a b.lance' --metric dot --index-type IVF_FLAT")
    tuned = cli("tune 'a b.lance' --target-recall 80% -k 5 --max-bytes-per-row 30 --json").document
    best = tuned["candidates"][0]
    assert tuned["metric_type"] == "Dot"

    built = cli("", *shlex.split(tuned["command"])[1:], "--json").document["model"]

    assert all(built[name] == best[name] for name in built.keys() & best.keys())
    found = eval(tuned["lance"], {"dataset": lance.dataset("a b.lance"), "query": vectors(1)[0]})
    assert len(found) == 5


def test_tune_plots_and_says_what_came_nearest(cli, tmp_path):
    pytest.importorskip("matplotlib")
    np.save("q.npy", vectors(40, seed=1))
    out = cli(
        "tune d.lance --target-recall 1 --max-bytes-per-row 9 --queries q.npy --plot p.png"
    ).out
    assert "Nearest came IVF_PQ" in out and "--max-bytes-per-row" in out
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_the_same_command_with_search_codes_is_right_every_night(cli):
    rows, queries = flat_data()
    samples.write("s.lance", rows[:3000])
    line = "index s.lance --codes search --num-bits 4 --max-iters 5"
    assert "chosen for search" in cli(line).out
    samples.write("s.lance", rows[3000:], mode="append")
    updated = cli(f"{line} --json").document
    assert (updated["action"], updated["model"]["codes"]) == ("update", "search")
    assert "has --codes search (not nearest)" in cli("index s.lance --codes nearest", status=1).err

    np.save("q.npy", queries)
    asking = "s.lance --codes search -o"
    for line in (f"train {asking} m", f"build {asking} work", "index s.lance --rebuild"):
        trained = cli(f"{line} --queries q.npy --num-bits 4 --max-iters 2 --json")
        assert "queries" in trained.document["model"]["report"]["options"]
