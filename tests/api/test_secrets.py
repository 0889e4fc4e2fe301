"""No credential reaches a message or a pickle."""

import json
import pickle

import lance
import pytest

import audits
import lance_cuvs
from lance_cuvs.cli import main
from lance_cuvs.lance_io import storage
from s3_server import ACCESS_KEY, SECRET_KEY

SECRET = "wJalrXUtnFEMI/K7MDENG"


@pytest.mark.parametrize(
    "words",
    [
        ["index", "d.lance", "--storage-option", "secret_access_key=", SECRET],
        ["index", "--storage-option", "secret_access_key=", SECRET],
        ["index", "d.lance", "--storage-option=secret_access_key=", f"-{SECRET}"],
        ["index", "d.lance", "--storage-option", "secret_access_key", "=", SECRET],
        ["index", "d.lance", "--storage-option", "region=x", f"anything={SECRET}"],
        ["status", "d.lance", json.dumps({"secret_access_key": SECRET})],
        ["status", json.dumps({"secret_access_key": SECRET})],
        ["status", "d.lance", "--storage-option", json.dumps({"account_key": f"{SECRET}=="})],
        ["status", "d.lance", f"--secret-access-key={SECRET}"],
        ["status", "d.lance", f"--{SECRET}"],
        [SECRET, "status"],
    ],
    ids=range(11),
)
def test_a_stray_word_is_never_repeated(capfd, monkeypatch, tmp_path, words):
    monkeypatch.chdir(tmp_path)
    assert main([*words, "--json"]) in (1, 2)
    out, err = capfd.readouterr()
    assert json.loads(out)["error"]["message"]
    assert [
        part
        for part in ("wJalr", "K7MDENG", "-w")
        if part in (out + err).replace(str(tmp_path), "")
    ] == []


def test_a_misspelt_option_is_still_named(capfd):
    assert main(["index", "d.lance", "--num-partitons", "4"]) == 2
    assert "--num-partitons" in capfd.readouterr().err


@pytest.mark.parametrize(
    "name",
    [
        "ALIBABA_CLOUD_ACCESS_KEY_SECRET", "AWS_SESSION_TOKEN", "AZBLOB_ACCOUNT_KEY",
        "AZURE_STORAGE_SAS_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY", "HF_TOKEN", "HUGGINGFACE_TOKEN",
        "IDENTITY_HEADER", "OSS_ACCESS_KEY_ID", "TENCENTCLOUD_SECRET_ID",
        "VOLCENGINE_SECRET_ACCESS_KEY", "NEXT_YEARS_CLOUD_API_KEY", "secret_access_key",
    ],
)  # fmt: skip
def test_a_secret_in_the_environment_is_hidden_whatever_its_cloud(monkeypatch, name):
    monkeypatch.setenv(name, SECRET)
    with pytest.raises(lance_cuvs.StorageError) as caught, storage.guarded("read", None):
        raise OSError(f"403 for {SECRET}")
    assert str(caught.value) == "Could not read: 403 for ***"


def test_other_programs_settings_do_not_blot_out_a_message(monkeypatch):
    settings = {
        "GIT_AUTHOR_NAME": "somebody",
        "TOKENIZERS_CACHE": "/var/cache",
        "SORT_KEY": "vector_idx",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    text = "No vector_idx in /var/cache/somebody"
    assert storage.redacted(text, None) == text


def test_a_token_is_hidden_without_its_scheme():
    options = {"header.Authorization": f"Bearer {SECRET}"}
    assert storage.redacted(f"{SECRET} has expired", options) == "*** has expired"


def copied(value):
    pickled = pickle.dumps(value)
    assert SECRET_KEY.encode() not in pickled and ACCESS_KEY.encode() not in pickled
    return pickle.loads(pickled)


@pytest.fixture
def dataset(s3, tmp_path):
    return audits.create(s3.uri(tmp_path.name), storage_options=s3.options)


def test_a_pickled_segment_uses_the_credentials_of_the_handle_or_those_given(s3, dataset):
    kept, given, handed = (audits.build(dataset) for _ in range(3))
    keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
    copied(given).discard(storage_options=keys)
    (handed := copied(handed)).commit_options(dataset)
    copied(handed)
    handed.discard()
    audits.assert_right(audits.commit(dataset, copied(kept)))
    assert {name.split("/")[1] for name in dataset.new_file_session().list("_indices")} == {
        kept.uuid
    }


def test_each_call_of_a_pickled_artifact_can_be_given_credentials(s3, dataset, tmp_path):
    given = {"storage_options": s3.options}
    artifact = lance_cuvs.build_ivf_pq_artifact(
        dataset.uri, "v", training=audits.MODEL, artifact_uri=f"{dataset.uri}-work", backend="cpu",
        **given,
    )  # fmt: skip
    copied(artifact).verify(**given)
    copied(artifact).verify(dataset_uri=dataset, artifact_storage_options=s3.options)
    assert (
        copied(artifact).evaluate(num_queries=5, backend="cpu", **given)["recall"][-1].as_py() > 0.9
    )
    assert copied(copied(artifact).download(tmp_path / "here", **given)).index_options(**given)
    segment = copied(copied(artifact).write_segment(**given))
    audits.assert_right(audits.commit(lance.dataset(dataset.uri, **given), segment))


def test_a_pickle_keeps_the_store_even_where_its_name_is_the_keys():
    where = {"aws_endpoint": "http://minio:9000", "aws_server_side_encryption": "AES256"}
    options = where | {"aws_access_key_id": "minio", "other_endpoint": "http://me:secret@minio"}
    assert storage.public_options(options) == where | {"other_endpoint": "http://minio"}
