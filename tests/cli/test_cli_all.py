"""`--all` and `--check`, on a LanceDB database."""

# ruff: noqa: F811 (the imported fixture)
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import lance
import lance_namespace
import numpy as np
import pyarrow as pa
import pytest

import lance_cuvs
from command_line import ROWS, cli, vectors, write  # noqa: F401
from histories import vector_array
from samples import digest_of

FLAT = "--index-type IVF_FLAT --no-progress"


@pytest.fixture
def db(cli):
    write("db/docs.lance", ["title", "body"])
    write("db/images.lance")
    lance.write_dataset({"id": [1, 2]}, "db/users.lance")
    return cli


def indexes(table):
    found = lance.dataset(f"db/{table}.lance").describe_indices()
    return {each.name: (each.index_type, each.details["metric_type"]) for each in found}


def outcomes(outcome, key):
    results = outcome.document["results"]
    return [(each["table"], each["column"], each.get(key)) for each in results]


def test_every_column_is_built_and_then_only_what_has_changed(db):
    first = db(f"index db --all --metric cosine {FLAT}").out.splitlines()
    assert [line.partition(" in ")[0] for line in first] == [
        "docs (title): Built title_idx (IVF_FLAT, Cosine, 900 rows)",
        "docs (body): Built body_idx (IVF_FLAT, Cosine, 900 rows)",
        "images (vector): Built vector_idx (IVF_FLAT, Cosine, 900 rows)",
        "users: Skipped, as the table has no vector column.",
    ]
    write("db/images.lance", mode="append")
    assert "images (vector): Would update" in db("index db --all --dry-run").out
    second = db("index db --all --json")
    assert outcomes(second, "action") == [
        ("docs", "title", "none"),
        ("docs", "body", "none"),
        ("images", "vector", "update"),
        ("users", None, "none"),
    ]
    alone = db("index db/images.lance --json").document
    assert second.document["results"][2].keys() == {"table", *alone}
    assert (second.document["failed"], alone["indexed_rows"]) == (0, 2 * ROWS)


def test_an_existing_index_keeps_its_metric_and_without_rebuild_its_type(db):
    db("index db/docs.lance --column body --metric dot --index-type IVF_SQ --name mine")
    db(f"index db --all --metric cosine --num-partitions 3 {FLAT}")
    assert indexes("docs") == {"mine": ("IVF_SQ", "DOT"), "title_idx": ("IVF_FLAT", "COSINE")}
    assert "keeps the metric Dot" in db(f"index db --all --metric l2 --rebuild {FLAT}").err
    assert indexes("docs") == {"mine": ("IVF_FLAT", "DOT"), "title_idx": ("IVF_FLAT", "COSINE")}


def test_bits_multivectors_and_nested_columns_are_covered_with_their_own_metrics(cli):
    floats = vector_array(vectors())
    columns = {
        "bits": vector_array(np.packbits(vectors() > 0, axis=1)),
        "tokens": pa.ListArray.from_arrays(np.arange(ROWS + 1, dtype=np.int32), floats),
        "meta": pa.StructArray.from_arrays([floats], ["a.b"]),
    }
    lance.write_dataset(pa.table(columns), "db/mixed.lance")
    cli("index db --all --metric dot --index-type IVF_HNSW_SQ")
    assert indexes("mixed") == {
        "bits_idx": ("IVF_HNSW_FLAT", "HAMMING"),
        "tokens_idx": ("IVF_HNSW_SQ", "COSINE"),
        "meta.`a.b`_idx": ("IVF_HNSW_SQ", "DOT"),
    }


def test_lists_that_cannot_be_indexed_are_named_with_the_remedy(cli):
    columns = {"plain": vectors().tolist(), "ints": vector_array(vectors().astype(np.int8))}
    dataset = lance.write_dataset(pa.table(columns), "db/pandas.lance")
    for command in ("index db --all", "status db --all --check"):
        plain, ints = cli(command).out.splitlines()
        assert plain.startswith("pandas (plain): Skipped") and "convert it to" in ints
        assert "alter_columns" in cli(f"{command} --column plain", status=1).out
    exec(plain[plain.index("dataset.alter") :], {"dataset": dataset, "pa": pa})
    assert "pandas (plain): Built" in cli("index db --all").out


@pytest.mark.parametrize(("rows", "is_indexed"), [(0, False), (255, False), (256, True)])
def test_the_check_is_content_after_a_run_however_small_a_table_is(cli, rows, is_indexed):
    lance.write_dataset(lance.dataset("d.lance").to_table().slice(0, rows), "db/small.lance")
    cli("status db --all --check", status=3 * is_indexed)
    assert cli("status db/small.lance --check --json", status=3).document["unindexed_rows"] == rows
    cli("index db --all")
    cli("status db --all --check")
    assert bool(indexes("small")) == is_indexed


@pytest.mark.parametrize("name", ["döcs 文", "a%20b", "a#b", "a`b", "a$b"])
def test_a_table_may_have_any_name(cli, name):
    write(f"db/{name}.lance")
    cli(f"index db --all {FLAT}")
    assert indexes(name)


def test_a_listing_that_one_table_spoils_stops_no_other(db, monkeypatch):
    """As when one table's folder cannot be read, which root cannot bring about."""

    def list_tables(*_):
        raise lance_namespace.PermissionDeniedError("of one folder")

    monkeypatch.setattr("lance.namespace.DirectoryNamespace.list_tables", list_tables)
    assert "warning: Only the folders" in db(f"index db --all {FLAT}").err
    assert indexes("images")


def test_a_mistyped_option_fails_on_the_first_night_even_if_no_index_is_new(db):
    db(f"index db --all {FLAT}")
    assert "'cosin'" in db("index db --all --metric cosin", status=1).out


def test_a_closed_pipe_stops_no_table(db):
    command = f"{sys.executable} -m lance_cuvs index db --all -v {FLAT} 2>&1 | true"
    subprocess.run(["bash", "-o", "pipefail", "-c", command], check=True)
    assert indexes("images")


@pytest.mark.filterwarnings("ignore::lance_cuvs.ExistingIndexWarning")
def test_each_index_of_a_column_is_kept_up(db):
    for name in ("one", "two"):
        db(f"index db/images.lance --name {name} --rebuild {FLAT}")
    write("db/images.lance", mode="append")
    results = db("index db --all --column VECTOR --json").document["results"]
    assert [(each["name"], each["action"]) for each in results] == [
        ("one", "update"),
        ("two", "update"),
    ]


@pytest.fixture
def broken(db):
    write("db/a-garbled.lance")
    next(Path("db/a-garbled.lance/_versions").glob("*.manifest")).write_bytes(bytes(100))
    write("db/b-lost.lance")
    shutil.rmtree("db/b-lost.lance/_versions")
    write("db/c-no-data.lance")
    shutil.rmtree("db/c-no-data.lance/data")
    return db


def test_a_table_that_fails_has_its_line_and_stops_no_other(broken):
    outcome = broken(f"index db --all {FLAT}", status=1)
    assert [line.split(": ")[1][:5] for line in outcome.out.splitlines()] == [
        *["error"] * 3,
        *["Built"] * 3,
        "Skipp",
    ]
    assert outcome.err == "error: failed for a-garbled, b-lost, c-no-data.\n"
    assert indexes("images")

    outcome = broken("index db --all --json", status=1)
    errors = [each["error"]["type"] for each in outcome.document["results"][:3]]
    assert errors == ["StorageError"] * 3 and outcome.document["failed"] == 3
    assert outcome.err.startswith("a-garbled: error: Could not open")


def test_a_failure_outranks_a_failed_check(broken):
    broken("status db --all --check", status=1)


def test_a_warning_names_its_table(db):
    lance.dataset("db/images.lance").update({"vector": "NULL"}, where="id < 600")
    outcome = db(f"index db --all --json {FLAT}")
    *docs, images, _ = outcome.document["results"]
    assert "null" in images["warnings"][0] and [each["warnings"] for each in docs] == [[], []]
    assert outcome.document["warnings"][0] == f"images (vector): {images['warnings'][0]}"
    assert outcome.err.startswith("warning: images (vector): ")


def test_sigterm_ends_the_run_and_keeps_the_results_so_far(db, monkeypatch):
    maintain = lance_cuvs.maintain_index

    def maintain_index(dataset, **options):
        if options["column"] == "body":
            os.kill(os.getpid(), signal.SIGTERM)
        return maintain(dataset, **options)

    monkeypatch.setattr(lance_cuvs, "maintain_index", maintain_index)
    outcome = db(f"index db --all --json {FLAT}", status=143)
    assert outcomes(outcome, "action") == [("docs", "title", "build")]
    assert outcome.err.startswith("docs (body): Interrupted.") and not indexes("images")


def test_sigterm_ends_the_run_even_if_it_surfaces_as_a_tables_error(db, monkeypatch):
    def maintain_index(*_, **__):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        raise OSError("a callback of the catalog failed")

    monkeypatch.setattr(lance_cuvs, "maintain_index", maintain_index)
    assert len(db("index db --all --json", status=143).document["results"]) == 1


def test_each_column_gets_an_artifact_of_its_own(db):
    db(f"index db --all --artifact-uri work {FLAT}")
    artifacts = [*map(lance_cuvs.IvfPqArtifactOutput.load, Path("work").iterdir())]
    assert sorted(each.column for each in artifacts) == ["body", "title", "vector"]


@pytest.mark.parametrize("place", ["db/docs.lance", "db/docs.lance/", "file://{}/db/docs.lance"])
def test_all_of_one_table_is_its_columns(db, tmp_path, place):
    outcome = db(f"index {place.format(tmp_path)} --all --json {FLAT}")
    assert [each[1:] for each in outcomes(outcome, "action")] == [
        ("title", "build"),
        ("body", "build"),
    ]


def test_the_check_exits_with_3_until_every_index_is_current(db):
    before = digest_of("db")
    assert db("status db --all").out.startswith("docs (title): Needs a build, as there is no")
    db("status db --all --check", status=3)
    db("status db/images.lance", status=1)
    assert db("status db/images.lance --check --json", status=3).document["advice"] == "build"
    db("status db/images.lance --check --column typo", status=1)
    assert digest_of("db") == before

    db(f"index db --all {FLAT}")
    db("status db --all --check")
    db("status db/images.lance --check")
    lance.dataset("db/images.lance").insert(lance.dataset("db/images.lance").head(5))
    db("status db/images.lance")
    db("status db/images.lance --check", status=3)
    outcome = db("status db --all --check --json", status=3)
    assert [advice for *_, advice in outcomes(outcome, "advice")] == [
        "none",
        "none",
        "update",
        "none",
    ]


def test_the_check_also_fails_where_no_search_reaches_the_target(db):
    db("index db/images.lance --num-sub-vectors 2 --num-bits 4 --num-partitions 1")
    line = "status db --all --column vector --check --num-queries 10 -k 1 --target-recall"
    assert "cheapest search" in db(line, "0.01").out
    assert "No search reaches 1" in db(line, "1", status=3).out


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("index", 2, "Name a table"),
        ("index --all", 2, "needs a database"),
        ("index db", 1, "index --all"),
        ("index typo --all", 1, "no tables in typo"),
        ("status typo --all --check", 1, "no tables in typo"),
        ("index db --all --column typo", 1, "none with that column"),
        ("index db --all --name x", 2, "--name is for one table"),
        ("index db --all --fragment-ids 0", 2, "--fragment-ids is for one table"),
        ("index db --all --model m", 2, "--model is for one table"),
        ("index db --all --nprobes 3", 2, "without --min-recall"),
        ("index 's3+ddb://bucket/db?ddbTableName=locks' --all", 1, "loses the query"),
        ("index db --all --namespace-option root=db", 2, "needs --namespace"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(db, line, status, expected):
    before = digest_of(".")
    outcome = db(line, status=status)
    assert outcome.out == "" and outcome.err.count("\n") == 1 and expected in outcome.err
    assert digest_of(".") == before


def test_lancedbs_own_tables_and_namespaces_are_found(cli):
    database = pytest.importorskip("lancedb").connect("db")
    database.create_namespace(["team"])
    rows = lance.dataset("d.lance").to_table()
    tables = [
        database.create_table("docs.v2", rows),
        database.create_table("docs", rows, namespace_path=["team"]),
    ]
    database.create_table("dropped", rows)
    database.drop_table("dropped")
    outcome = cli(f"index db --all --json {FLAT}")
    assert [table for table, *_ in outcomes(outcome, "action")] == ["`docs.v2`", "team.docs"]
    for table in tables:
        table.checkout_latest()
        assert "ANNSubIndex" in table.search(vectors()[0]).explain_plan()


@pytest.mark.gpu
def test_the_gpu_starts_once_for_all_the_tables(db, gpu_backend, monkeypatch):
    from cuda.bindings import driver

    lance_cuvs.devices()
    monkeypatch.setattr(driver, "cuInit", pytest.fail)
    outcome = db(f"index db --all --json --backend {gpu_backend}")
    reports = [each["report"] for each in outcome.document["results"][:3]]
    assert [(each["backend"], each["rows_indexed"]) for each in reports] == [
        (gpu_backend, ROWS)
    ] * 3
