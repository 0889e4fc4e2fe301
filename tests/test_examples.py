"""The manual's Python and the examples run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import lance
import numpy as np
import pytest

from samples import blobs, write

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_in(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def run(folder, *arguments):
    ran = subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=300
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def indexed_rows(folder):
    statistics = lance.dataset(folder / "vectors.lance").stats.index_stats("vector_idx")
    return statistics["num_indexed_rows"]


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "vectors.lance", blobs(9000, 16), max_rows_per_file=3000)
    return tmp_path


def test_the_readme_and_the_manual_build_an_index(folder):
    first, *rest = python_in("docs/indexing.md")
    assert first == python_in("README.md")[0]
    run(folder, "-c", "".join([first, *rest]))
    assert indexed_rows(folder) == 9000


def test_the_manual_builds_another_type_and_hands_centroids_to_hnsw(folder):
    shown = "print(dataset.describe_indices()[0].index_type)\n"
    program = "".join(block + shown for block in python_in("docs/index-types.md"))
    assert run(folder, "-c", program).split() == ["IVF_RQ", "IVF_HNSW_SQ"]
    assert indexed_rows(folder) == 9000


def test_the_manual_finalizes_what_the_command_built(folder):
    run(folder, "-m", "lance_cuvs", "build", "vectors.lance", "--output", "out")
    run(folder, "-c", python_in("docs/finalizing.md")[0])
    assert indexed_rows(folder) == 9000
    run(folder, "-m", "lance_cuvs", "build", "vectors.lance", "--output", "out", "--overwrite")
    load = python_in("docs/finalizing.md")[0].partition("segment =")[0]
    run(folder, "-c", load + python_in("docs/finalizing.md")[1])
    assert indexed_rows(folder) == 9000


@pytest.mark.parametrize("page", ["tuning", "search-codes"])
def test_the_pages_on_recall_build_an_index(tmp_path, page):
    write(tmp_path / "vectors.lance", blobs(2100, 8))
    run(tmp_path, "-c", "".join(python_in(f"docs/{page}.md")))
    assert indexed_rows(tmp_path) == 2100


def test_the_upkeep_page_updates_the_index(folder):
    append = "dataset.insert(dataset.head(500))\n"
    program = "".join([python_in("README.md")[0], append, *python_in("docs/upkeep.md")])
    assert "milliseconds" in run(folder, "-c", program)
    assert indexed_rows(folder) == 9500


def test_the_api_page_runs_from_top_to_bottom(folder):
    assert "nprobes" in run(folder, "-c", "".join(python_in("docs/api.md")))


def test_lancedb_searches_the_index(folder):
    pytest.importorskip("lancedb")
    program = python_in("README.md")[1] + "print(nearest.explain_plan())"
    assert "ANNSubIndex: name=vector_idx" in run(folder, "-c", program)
    assert indexed_rows(folder) == 9000


def test_the_demo_finds_its_query(tmp_path):
    assert "Nearest to row 42: [42, " in run(tmp_path, ROOT / "examples/demo.py")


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
