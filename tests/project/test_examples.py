"""The manual's Python and the examples run as they are written."""

import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest
import typer

import lance_cuvs
from histories import vector_array
from lance_cuvs.cli import app
from samples import blobs, write

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def python_in(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run(folder, *arguments):
    ran = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def assert_indexed(index_type, rows=10_000):
    dataset = lance.dataset("example.lance")
    assert [each.index_type for each in dataset.describe_indices()] == [index_type]
    assert dataset.stats.index_stats("vector_idx")["num_indexed_rows"] == rows


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Runs blocks of Python in one namespace, after the README's, and returns what they print."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LANCE_CUVS_BACKEND", "cpu")
    names = {}

    def follow(*blocks):
        for block in blocks:
            exec(block, names)
        return capsys.readouterr().out

    (example,) = python_in("README.md")
    assert follow(example) == example.rpartition("# ")[2]
    names.clear()
    return follow


def test_building_and_searching_from_lance_and_lancedb(follow):
    pytest.importorskip("lancedb")
    plan = follow(*python_in("docs/build.md"), "print(search.explain_plan())")
    assert plan.count("id: [[0,") == 2 and "ANNSubIndex: name=vector_idx" in plan
    assert_indexed("IVF_RQ")


def test_choosing_hnsw_and_then_search_codes(follow):
    write("example.lance", blobs(2100, 16), mode="overwrite")  # search codes take the CPU longer
    for block, index_type in zip(
        python_in("docs/choose.md"), ["IVF_HNSW_SQ", "IVF_PQ"], strict=True
    ):
        follow(block)
        assert_indexed(index_type, 2100)


def test_keeping_it_healthy(follow):
    dataset = lance.dataset("example.lance")
    dataset.insert(dataset.head(50))
    nightly, locking, by_steps = python_in("docs/upkeep.md")
    (measuring,), (every_table,) = python_in("docs/recall.md"), python_in("docs/schedule.md")
    assert follow(nightly) == "update 50 of the rows are unindexed\n"
    for block in (locking, by_steps, every_table):
        follow("dataset.insert(dataset.head(50))", block)
    assert "milliseconds" in follow(measuring.replace("nprobes=", "num_queries=20, nprobes="))
    assert_indexed("IVF_RQ", 10_200)


def test_exact_neighbours_and_removing_near_duplicates(follow):
    pytest.importorskip("lancedb")
    rows = blobs(900, 64, count=900) + np.random.default_rng(0).standard_normal((900, 64), "f4")
    copies = np.vstack([rows[:40], rows[:7]]) * np.float32(1.001)
    table = pa.table({"id": range(947), "vector": vector_array(np.vstack([rows, copies]))})
    lance.write_dataset(table, "example.lance", mode="overwrite")
    assert "'id': 900" in follow(*python_in("docs/neighbours.md"))
    assert lance.dataset("example.lance").to_table()["id"].to_pylist() == [*range(900)]


def test_building_in_parts(follow):
    dataset = lance.dataset("example.lance")
    dataset.insert(dataset.head(50))
    follow(*python_in("docs/scale.md"))
    assert_indexed("IVF_RQ", 10_050)


@pytest.mark.parametrize("way", ["segment", "create_index"])
def test_an_artifact_becomes_an_index(follow, way):
    write("example.lance", blobs(1000, 16), mode="overwrite")
    first, second = python_in("docs/artifacts.md")
    if way == "create_index":
        first = first.partition("segment =")[0] + second + "pinned.create_index(**options)"
    assert "recall" in follow(first)
    assert_indexed("IVF_PQ", 1000)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_line_parses(page):
    for line in re.findall(
        r"(?:^|`)lance-cuvs (?!builds|only)([a-z]+ [^`#\n]+)", page.read_text(), re.M
    ):
        command, words = typer.main.get_command(app), shlex.split(line)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(command.name, words)


def test_the_reference_names_all_that_is_public():
    text = (ROOT / "docs/reference.md").read_text()
    assert [name for name in lance_cuvs.__all__ if f"`{name}`" not in text] == []
    in_full = re.findall(r"^::: lance_cuvs\.(\w+)", (ROOT / "docs/api.md").read_text(), re.M)
    assert set(in_full) == {
        name for name in lance_cuvs.__all__ if not name.endswith(("Error", "Warning"))
    }


@pytest.mark.parametrize("name", lance_cuvs.__all__)
def test_a_docstring_describes_only_arguments_that_exist(name):
    """The site's build only warns of this."""
    public = getattr(lance_cuvs, name)
    assert inspect.getdoc(public)
    for each in [public, *filter(inspect.isfunction, vars(public).values())]:
        if section := re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(each) or "", re.M):
            described = re.findall(r"^    (\S[^:]*):", section[1], re.M)
            assert set(described) <= inspect.signature(each).parameters.keys()


@pytest.mark.parametrize("name", ["Dockerfile", "cronjob.yaml"])
def test_the_manual_shows_the_files_for_deploying_as_they_are(name):
    assert (ROOT / "deploy" / name).read_text() in (ROOT / "docs/schedule.md").read_text()


def test_the_cronjob_fits_kubernetes_schema():
    validate = pytest.importorskip("kubernetes_validate").validate
    manifest = pytest.importorskip("yaml").safe_load((ROOT / "deploy/cronjob.yaml").read_text())
    assert validate(manifest, "1.34", strict=True)


def test_the_crontabs_line_runs_with_crons_environment(tmp_path):
    line = re.search(r"^0 2 \* \* \* (.*)", (ROOT / "docs/schedule.md").read_text(), re.M)[1]
    line = line.replace("/tmp/", f"{tmp_path}/").replace("/opt/venv", sys.prefix)
    write(tmp_path / "db/docs.lance", blobs(1000, 16))
    (tmp_path / "lance-cuvs.env").write_text("DATABASE=db\nexport LANCE_CUVS_BACKEND=cpu\n")
    settings = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    assert subprocess.check_output(line, shell=True, cwd=tmp_path, env=settings) == b""
    assert "docs (vector): Built vector_idx" in (tmp_path / "lance-cuvs.log").read_text()


def test_the_demo_finds_its_query(tmp_path):
    assert "Nearest to row 42: [42, " in run(tmp_path, ROOT / "examples/demo.py")


@pytest.mark.slow
def test_the_embeddings_example_takes_a_file_and_matches_lance(tmp_path, backend):
    np.save(tmp_path / "own.npy", blobs(3000, 32, count=200))
    printed = run(
        tmp_path, ROOT / "examples/real_embeddings.py", "--npy=own.npy", f"--backends={backend}",
        "--num-partitions=16", "--num-sub-vectors=8", "--nprobes=4", "--queries=3000",
        "--lance-builds=1",
    )  # fmt: skip
    found = re.findall(r"^(\w+) (\w+): recall@10 ([\d.]+)", printed, re.M)
    recalls = {(metric, builder): float(recall) for metric, builder, recall in found}
    for metric in ("l2", "cosine", "dot"):
        # Lance's build has no seed, and varies by 0.005.
        assert recalls[metric, backend] > recalls[metric, "lance"] - 0.02 > 0.3


def test_the_example_leaves_two_segments_that_find_rows_of_every_fragment_once(tmp_path):
    assert run(tmp_path, ROOT / "examples/segments.py", tmp_path) == "4000 rows in 2 segments\n"

    dataset = lance.dataset(tmp_path / "vectors.lance")
    table = dataset.to_table(with_row_id=True)

    def search(row, k):
        query = np.array(table["vector"][row].as_py(), np.float32)
        nearest = {"column": "vector", "q": query, "k": k, "nprobes": 8}
        # fast_search reads the index alone, so that a row missing there is not found.
        found = dataset.to_table(["_distance"], nearest=nearest, with_row_id=True, fast_search=True)
        return found["_rowid"].to_pylist()

    row_ids = table["_rowid"].to_pylist()
    assert sorted(search(0, k=2 * len(table))) == row_ids
    for row in range(0, len(table), 199):
        assert search(row, k=1) == [row_ids[row]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
