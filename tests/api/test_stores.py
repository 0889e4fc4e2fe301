"""Object stores as they are really set up: several keys, keys that expire, and faults."""

import json
import pickle
import shlex
import time

import lance
import pyarrow.fs
import pytest
from lance.namespace import DescribeTableResponse, LanceNamespace

import audits
import lance_cuvs
from audits import MODEL, assert_right, build, commit, create
from lance_cuvs import IvfPqArtifactOutput, StorageError
from lance_cuvs.artifact.records import Origin
from lance_cuvs.cli import main
from lance_cuvs.lance_io import storage
from s3_server import BUCKET, OTHER_BUCKET

ONCE = {"client_max_retries": "0"}


def becomes_known(s3, options, bucket=BUCKET):
    """The server reads its users again in the background."""
    for _ in range(200):
        try:
            return storage.write_file(s3.uri("probe", bucket), b"", options | ONCE)
        except StorageError:
            time.sleep(0.05)
    pytest.fail("the server did not admit the user")


def encode(dataset, artifact_uri, **options):
    return lance_cuvs.build_ivf_pq_artifact(
        dataset, "v", training=MODEL, artifact_uri=artifact_uri, backend="cpu", **options
    )


class Catalog(LanceNamespace):
    """Of one table. It hands out credentials that are always about to expire."""

    def __init__(self, s3, uri):
        self._s3, self._uri, self._count = s3, uri, 0
        self.revoke_and_renew()

    def revoke_and_renew(self):
        self._count += 1
        old, new = (f"session-{number}" for number in (self._count - 1, self._count))
        _, self.options = self._s3.admit(**{old: None, new: BUCKET})
        becomes_known(self._s3, self.options)

    def namespace_id(self):
        return f"catalog-{id(self)}"

    def describe_table(self, request):
        expiry = {"expires_at_millis": str(int(1000 * time.time()))}
        return DescribeTableResponse(location=self._uri, storage_options=self.options | expiry)


def test_a_build_outlives_the_credentials_of_its_namespace(s3, tmp_path):
    uri = s3.uri(f"{tmp_path.name}/table")
    create(uri, storage_options=s3.options)
    catalog = Catalog(s3, uri)
    first = catalog.options
    dataset = lance.dataset(namespace_client=catalog, table_id=["table"])
    artifact = encode(dataset, tmp_path / "artifact")
    segment = build(dataset, progress=lambda *_: catalog.revoke_and_renew())
    with pytest.raises(StorageError, match="403"):
        build(uri, storage_options=first | ONCE)

    artifact.verify()
    IvfPqArtifactOutput.load(tmp_path / "artifact").verify(dataset_uri=dataset)
    copy = pickle.loads(pickle.dumps(artifact.write_segment()))
    copy.discard(storage_options=catalog.options)
    catalog.revoke_and_renew()
    assert_right(commit(dataset, segment))
    assert lance_cuvs.describe_index(dataset).advice == "none"


@pytest.fixture
def two_stores(s3, tmp_path):
    """A dataset's URI and keys, and an artifact's. Neither's keys open the other."""
    ours, theirs = s3.admit(reader=BUCKET, builder=OTHER_BUCKET)
    becomes_known(s3, theirs, OTHER_BUCKET)
    uri = create(s3.uri(tmp_path.name), storage_options=ours).uri
    return uri, ours, s3.uri(tmp_path.name, OTHER_BUCKET), theirs


def test_the_source_and_the_artifact_each_have_their_own_keys(two_stores):
    uri, ours, work, theirs = two_stores
    with pytest.raises(StorageError, match="403"):
        encode(uri, work, storage_options=ours | ONCE)
    both = {"storage_options": ours, "artifact_storage_options": theirs}
    encode(uri, work, **both).verify()
    IvfPqArtifactOutput.load(work, **both).verify()
    dataset = lance.dataset(uri, storage_options=ours)
    IvfPqArtifactOutput.load(work, storage_options=theirs).verify(dataset_uri=dataset)
    segment = build(dataset, training=None, artifact_uri=work, artifact_storage_options=theirs)
    assert segment.training.pq_codebook() == MODEL.pq_codebook()
    assert_right(commit(dataset, segment))


def test_the_commands_and_their_python_keep_the_keys_apart(two_stores, capfd, monkeypatch):
    uri, ours, work, theirs = two_stores
    words = ["--json"]
    for flag, options in (("storage-option", ours), ("artifact-storage-option", theirs)):
        words += [f"--{flag}={key}={value}" for key, value in options.items()]
    lines = [
        f"train {uri} -o {work}.model --index-type IVF_FLAT --backend cpu",
        f"encode {uri} --model {work}.model -o {work} --backend cpu",
        f"verify {work}",
        f"inspect {work}",
    ]
    for line in lines:
        assert main([*shlex.split(line), *words]) == 0
    code = json.loads(capfd.readouterr().out.splitlines()[-1])["finalize"]
    assert "secret-of" not in code
    for prefix, options in (("", ours), ("ARTIFACT_", theirs)):
        for key in ("aws_access_key_id", "aws_secret_access_key"):
            monkeypatch.setenv(prefix + key.upper(), options[key])
    exec(code, {})
    assert audits.unindexed(lance.dataset(uri, storage_options=ours)) == 0


@pytest.mark.parametrize("folders", [[""], ["", "/data", "/_lance_cuvs/leases"]])
def test_empty_folders_that_a_console_made_are_no_foreign_files(s3, tmp_path, monkeypatch, folders):
    console = pyarrow.fs.S3FileSystem(
        access_key=s3.options["aws_access_key_id"],
        secret_key=s3.options["aws_secret_access_key"],
        endpoint_override=s3.options["aws_endpoint"],
        region=s3.options["aws_region"],
    )
    work = s3.uri(tmp_path.name)
    for folder in folders:
        console.create_dir(f"{BUCKET}/{tmp_path.name}{folder}")
    assert "" in storage.RemoteFolder(work, s3.options).names()
    artifact = encode(create(tmp_path / "source"), work, storage_options=s3.options)
    artifact.verify()
    assert lance_cuvs.IvfTrainingOutput.load(f"{work}/", storage_options=s3.options).num_partitions


def test_a_store_that_fails_to_delete_neither_hides_an_error_nor_makes_one(
    s3, tmp_path, monkeypatch
):
    def fail(folder, name):
        raise RuntimeError(f"503 for {s3.options['aws_secret_access_key']}")

    monkeypatch.setattr(storage.RemoteFolder, "delete", fail)
    dataset, options = create(tmp_path / "source"), {"storage_options": s3.options}
    with pytest.raises(ZeroDivisionError):
        encode(dataset, s3.uri(f"{tmp_path.name}/a"), progress=lambda *_: 1 / 0, **options)
    encode(dataset, s3.uri(f"{tmp_path.name}/b"), **options)
    IvfPqArtifactOutput.load(s3.uri(f"{tmp_path.name}/b"), **options).verify()


AZURE = "account.dfs.core.windows.net/t"


@pytest.mark.parametrize(
    ("uri", "recorded", "in_format_1"),
    [
        ("s3+ddb://b/t/?ddbTableName=x", "s3+ddb://b/t?ddbTableName=x", "s3+ddb://b/t"),
        ("s3+ddb://k:s@b/t?token=s&ddbTableName=x", "s3+ddb://b/t?ddbTableName=x", "s3+ddb://b/t"),
        (f"az://container@{AZURE}?sig=s", f"az://container@{AZURE}", f"az://{AZURE}"),
        (f"abfs://container@{AZURE}", f"abfs://container@{AZURE}", f"abfs://{AZURE}"),
        (f"abfss://user:s@{AZURE}", f"abfss://{AZURE}", f"abfss://{AZURE}"),
    ],
)
def test_a_recorded_uri_keeps_its_address_and_loses_its_secrets(uri, recorded, in_format_1):
    assert storage.canonical(uri) == recorded
    assert storage.redacted(f"at {recorded} it failed", None) == f"at {recorded} it failed"
    for stored in (recorded, in_format_1):
        assert Origin(stored, 1, "", "v").other_than(uri, "v") is None


def test_places_that_differ_only_in_their_container_or_query_are_told_apart():
    for one, other in [
        (f"az://one@{AZURE}", f"az://other@{AZURE}"),
        ("s3+ddb://b/t?ddbTableName=one", "s3+ddb://b/t?ddbTableName=other"),
    ]:
        assert "another source" in Origin(one, 1, "", "v").other_than(other, "v")
    assert storage.joined("s3+ddb://b/t/?a=b", "_indices") == "s3+ddb://b/t/_indices?a=b"


def test_only_secrets_are_hidden(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "y")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("HF_TOKEN", "hf_long-enough")
    text = "version 1 of the latest y: key=test, Bearerhf_long-enough"
    assert storage.redacted(text, None) == "version 1 of the latest y: key=***, Bearer***"


def test_graphs_are_built_and_kept_up_in_a_store(s3, tmp_path):
    dataset = create(s3.uri(f"{tmp_path.name}/table"), storage_options=s3.options)
    options = {"index_type": "IVF_HNSW_FLAT", "num_partitions": 2, "backend": "cpu"}
    for action in ("build", "update"):
        audits.append(dataset)
        result = lance_cuvs.maintain_index(
            dataset, commit=lance.LanceDataset.commit_existing_index_segments, **options
        )
        assert result.action == action
        assert_right(dataset)
