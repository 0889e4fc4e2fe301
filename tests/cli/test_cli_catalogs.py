"""`--namespace`, with Lance's own directory catalog, and that behind its REST server."""

# ruff: noqa: F811 (the imported fixture)
import shlex
import socket
from contextlib import contextmanager

import lance
import lance_namespace
import pytest
from lance.namespace import DirectoryNamespace, RestAdapter
from lance_namespace import CreateNamespaceRequest, DeclareTableRequest

import lance_cuvs
from command_line import ROWS, cli  # noqa: F401
from s3_server import ACCESS_KEY, SECRET_KEY

FLAT = "--index-type IVF_FLAT --no-progress"
TABLES = {"top": ["top"], "team.docs": ["team", "docs"], "team.old.`v1.2`": ["team", "old", "v1.2"]}
VERSIONED = {"table_version_tracking_enabled": "true", "manifest_enabled": "true"}


def fill(properties, storage_options=None):
    client, rows = DirectoryNamespace(**properties), lance.dataset("d.lance").to_table()
    for namespace in (["team"], ["team", "old"]):
        client.create_namespace(CreateNamespaceRequest(id=namespace))
    client.declare_table(DeclareTableRequest(id=["team", "planned"]))
    return {
        name: lance.write_dataset(
            rows, namespace_client=client, table_id=parts, storage_options=storage_options
        )
        for name, parts in TABLES.items()
    }


def flags(impl, properties):
    options = (f"--namespace-option={key}={value}" for key, value in properties.items())
    return shlex.join(["--namespace", impl, *options])


@contextmanager
def served(impl, properties):
    """Gives the options that name the catalog."""
    if impl == "dir":
        yield flags(impl, properties)
        return
    with RestAdapter("dir", properties, host="127.0.0.1", port=0) as server:
        yield flags(impl, {"uri": f"http://127.0.0.1:{server.port}"})


def indexed(datasets):
    for each in datasets.values():
        each.checkout_latest()
    return {name for name, each in datasets.items() if each.describe_indices()}


@pytest.mark.parametrize("impl", ["dir", "rest"])
@pytest.mark.parametrize("settings", [{}, VERSIONED], ids=["plain", "versioned"])
def test_one_table_then_a_namespace_then_all(cli, tmp_path, impl, settings):
    datasets = fill(properties := {"root": str(tmp_path / "lake"), **settings})
    with served(impl, properties) as catalog:
        cli(f"status team.docs --check {catalog}", status=3)
        assert cli(f"index team.docs {catalog} {FLAT} --json").document["indexed_rows"] == ROWS
        assert indexed(datasets) == {"team.docs"}
        cli(f"status team.docs --check {catalog}")

        results = cli(f"index team --all {catalog} {FLAT} --json").document["results"]
        assert [(each["table"], each["action"]) for each in results] == [
            ("team.docs", "none"),
            ("team.planned", "none"),
            ("team.old.`v1.2`", "build"),
        ]
        cli(f"status {catalog}", results[-1]["table"], "--check")
        cli(f"status --all --check {catalog}", status=3)
        cli(f"index --all {catalog} {FLAT}")
        cli(f"status --all --check {catalog}")
    assert indexed(datasets) == set(TABLES)


class Counting(DirectoryNamespace):
    """A catalog of another kind, which lists one name a page, and refuses a namespace."""

    commits = 0

    def create_table_version(self, request):
        Counting.commits += 1
        return super().create_table_version(request)

    def list_tables(self, request):
        if request.id == ["team", "old"]:
            raise lance_namespace.PermissionDeniedError("not with the token sesame-1234")
        return super().list_tables(request.model_copy(update={"limit": 1}))


def test_commits_go_through_the_catalog_and_a_refused_namespace_stops_no_other(
    cli, tmp_path, monkeypatch
):
    datasets = fill(properties := {"root": str(tmp_path / "lake"), **VERSIONED})
    monkeypatch.setattr(Counting, "commits", 0)
    catalog = flags(f"{__name__}.Counting", properties | {"token": "sesame-1234"})
    outcome = cli(f"index --all {catalog} {FLAT}", status=1)
    assert outcome.out.splitlines()[-2:] == [
        "team.planned: Skipped, as the table has no data yet.",
        "team.old: error: Could not list the tables of 'team.old': not with the token ***",
    ]
    assert indexed(datasets) == {"top", "team.docs"} and Counting.commits == 2


@pytest.mark.parametrize("way", ["dir", "storage options", "database", "vended"])
def test_a_night_on_a_store_with_the_catalogs_credentials(cli, s3, tmp_path, way):
    root = {"root": s3.uri(tmp_path.name)}
    properties = root | {f"storage.{key}": value for key, value in s3.options.items()}
    datasets = fill(properties, s3.options)
    typed = shlex.join(f"--storage-option={key}={value}" for key, value in s3.options.items())
    with served("rest", properties | {"vend_input_storage_options": "true"}) as vending:
        catalog = {
            "dir": flags("dir", properties),
            "storage options": f"{flags('dir', root)} {typed}",
            "database": f"{root['root']} {typed}",
            # The catalog's keys come first, as in Lance.
            "vended": f"{vending} --storage-option aws_secret_access_key=outdated",
        }[way]
        said = [cli(f"index --all --verbose {catalog} {FLAT}")]
        assert indexed(datasets) == set(TABLES)
        datasets["team.docs"].insert(datasets["top"].head(7))
        said.append(cli(f"status --all --check --json {catalog}", status=3))
        said.append(cli(f"index --all --verbose --min-recall 0.1 --num-queries 5 {catalog}"))
        assert "team.docs (vector): Updated" in said[-1].out
        cli(f"status --all --check {catalog}")
    text = "".join(each.out + each.err for each in said)
    assert SECRET_KEY not in text and ACCESS_KEY not in text


class Expiring(DirectoryNamespace):
    """A catalog whose token stops working, and that then quotes it."""

    has_expired = False

    def list_table_versions(self, request):
        if Expiring.has_expired:
            raise lance_namespace.UnauthenticatedError("sesame-1234 has expired")
        return super().list_table_versions(request)


def test_no_error_of_an_opened_table_quotes_the_catalogs_token(cli, tmp_path, monkeypatch):
    fill(properties := {"root": str(tmp_path / "lake"), **VERSIONED})
    token = {"header.Authorization": "Bearer sesame-1234"}
    catalog = lance_cuvs.Catalog(f"{__name__}.Expiring", properties | token)
    dataset = catalog.open("top")
    monkeypatch.setattr(Expiring, "has_expired", True)
    for call in (
        lambda: catalog.open("top"),
        lambda: lance_cuvs.maintain_index(dataset, commit=print),
    ):
        with pytest.raises(lance_cuvs.StorageError, match=r"\*\*\* has expired"):
            call()


def test_a_token_without_its_quotes_is_not_taken_for_a_name(cli):
    line = "index --all --namespace dir --namespace-option header.Authorization=Bearer sesame"
    said = cli(line, status=2).err
    assert "put quotes" in said and "sesame" not in said


def test_wrong_keys_are_named_at_the_start_of_the_error(cli, s3, tmp_path):
    options = s3.options | {"aws_access_key_id": "dummy-unknown-id", "client_max_retries": "0"}
    typed = [f"--storage-option={key}={value}" for key, value in options.items()]
    said = cli(f"index {s3.uri(tmp_path.name)} --all", *typed, status=1).err
    assert "(the store says InvalidAccessKeyId)" in said[:120] and "dummy-unknown-id" not in said


def test_a_table_on_a_store_may_have_a_name_that_a_url_escapes(cli, s3, tmp_path):
    uri = s3.uri(f"{tmp_path.name}/d%C3%B6cs%20%231.lance")
    dataset = lance.write_dataset(lance.dataset("d.lance"), uri, storage_options=s3.options)
    typed = [f"--storage-option={key}={value}" for key, value in s3.options.items()]
    cli(f"index {s3.uri(tmp_path.name)} --all {FLAT}", *typed)
    assert indexed({"it": dataset})


def test_tune_prints_a_command_that_goes_through_the_catalog(cli, tmp_path):
    datasets = fill(properties := {"root": str(tmp_path / "lake")})
    line = f"tune top {flags('dir', properties)} --target-recall 0.2 --max-bytes-per-row 13 --json"
    _, *words = shlex.split(cli(line).document["command"])
    assert words[:4] == ["index", "top", "--namespace", "dir"]
    cli(shlex.join(words), "--namespace-option", "root=lake")
    assert indexed(datasets) == {"top"}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("team.typo --namespace dir --namespace-option root=lake", "no table 'team.typo'"),
        ("team.old.v1.2 --namespace dir --namespace-option root=lake", "backticks"),
        ("team..docs --namespace dir --namespace-option root=lake", "no name in a catalog"),
        ("'team.`docs' --namespace dir --namespace-option root=lake", "no name in a catalog"),
        ("team.planned --namespace dir --namespace-option root=lake", "no data yet"),
        ("typo --all --namespace dir --namespace-option root=lake", "no tables in typo"),
        ("top --namespace dir", "'root'"),
        ("top --namespace glue", "no kind of catalog called 'glue'"),
        ("top --namespace absent.Catalog", "No module named 'absent'"),
    ],
)
def test_a_wrong_name_or_catalog_gets_one_line(cli, tmp_path, words, expected):
    fill({"root": str(tmp_path / "lake")})
    outcome = cli(f"index {words}", status=1)
    assert outcome.err.count("\n") == 1 and expected in outcome.err


def test_a_server_that_is_down_is_a_storage_error_without_the_password():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        uri = f"http://me:hunter2@127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(lance_cuvs.StorageError, match="list the tables") as caught:
            lance_cuvs.Catalog("rest", {"uri": uri}).tables()
    assert "hunter2" not in str(caught.value) and caught.value.__context__ is None
