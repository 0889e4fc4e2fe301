"""`inspect`, `verify` and `evaluate`."""

# ruff: noqa: F811 (the imported fixture)
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import lance_cuvs
from command_line import QUICK, ROWS, cli, vectors  # noqa: F401


@pytest.fixture(autouse=True)
def built(cli):
    return cli(f"build d.lance -o a {QUICK}")


def test_inspect_repeats_what_build_said(cli, built):
    assert cli("inspect a").out == built.out
    assert sum(cli("inspect a --json").document["report"]["partition_sizes"]) == ROWS


def test_verify_follows_a_moved_dataset_and_finds_damage(cli):
    assert cli("verify a --json").document["verified"] is True
    os.rename("d.lance", "moved.lance")
    cli("verify a", status=1)
    cli("verify a --dataset-uri moved.lance")
    shard = next(Path("a/data").iterdir())
    shard.write_bytes(shard.read_bytes()[::-1])
    assert "damaged" in cli("verify a --dataset-uri moved.lance", status=1).err


def test_evaluate_gives_the_curve_of_the_api_and_the_smallest_sufficient_nprobes(cli):
    queries = vectors(20, seed=1)
    np.save("q.npy", queries)
    artifact = lance_cuvs.IvfPqArtifactOutput.load("a")
    curve = artifact.evaluate(queries, k=5, nprobes=[1, 2, 4], refine_factor=50).to_pylist()
    line = "evaluate a --queries q.npy -k 5 --nprobes 1,2 --nprobes 4 --refine-factor 50"
    document = cli(f"{line} --target-recall {curve[1]['recall']} --json").document
    assert (document["curve"], document["nprobes"]) == (curve, 2)
    assert "nprobes=1, with refine_factor=50" in cli(f"{line} --target-recall 1%").out


def test_evaluate_says_what_to_try_when_the_target_is_out_of_reach(cli):
    assert "--refine-factor 10" in cli("evaluate a --num-queries 20 --target-recall 1").out


@pytest.mark.parametrize("name", ["absent.npy", "text.npy", "objects.npy"])
def test_unreadable_queries_are_named(cli, name):
    Path("text.npy").write_text("1,2,3\n4,5,6\n")
    np.save("objects.npy", np.array([[1.0], None], object))
    assert f"queries from {name}" in cli(f"evaluate a --queries {name}", status=1).err


def test_evaluate_draws_a_plot(cli):
    pytest.importorskip("matplotlib")
    assert ".png" in cli("evaluate a --plot recall.txt", status=1).err
    cli("evaluate a --num-queries 20 --plot plots/recall.svg")
    assert "Partition sizes" in Path("plots/recall.svg").read_text()


def test_a_plot_without_its_extra_names_the_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "lance-cuvs-core[plot]" in cli("evaluate a --plot recall.png", status=1).err
