"""Locations as users spell them, and errors without secrets."""

import pickle
from pathlib import Path

import pytest

from lance_cuvs.lance_io import storage
from lance_cuvs.runtime.errors import InvalidArgumentError, InvalidModelError, StorageError


def test_every_spelling_reaches_the_same_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "new dir/a%20b#c"
    path = tmp_path / name
    assert storage.read_file(path, None) is None
    storage.write_file(path, b"", None)
    (tmp_path / "link").symlink_to(path)
    for spelt in (name, Path(name), str(path), path.as_uri(), f"~/{name}", f"x/../{name}", "link"):
        storage.write_file(spelt, repr(spelt).encode(), None)
        assert path.read_bytes() == storage.read_file(spelt, None) == repr(spelt).encode()
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    (tmp_path / "directory").mkdir()
    with pytest.raises(StorageError, match="Is a directory"):
        storage.write_file(tmp_path / "directory", b"data", None)
    assert list(tmp_path.rglob("*")) == [tmp_path / "directory"]


@pytest.mark.parametrize("uri", ["", " ", None, 5, b"x", Path("s3://bucket/x"), "memory://a/b"])
def test_what_is_no_location_is_refused(tmp_path, monkeypatch, uri):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidArgumentError):
        storage.write_file(uri, b"data", None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("s3://id:se/cr+et@bucket/a", "s3://bucket/a"),
        ("az://container/a?sv=1&sig=secret", "az://container/a"),
        ("s3://bucket/a@b", "s3://bucket/a@b"),
        ("abfss://container@account/a", "abfss://container@account/a"),
        ("local/a?b@c", "local/a?b@c"),
    ],
)
def test_a_shown_uri_keeps_all_but_credentials(uri, shown):
    assert storage.shown(uri) == shown


@pytest.mark.parametrize("kind", [OSError, ValueError, RuntimeError])
def test_no_secret_is_left_in_a_failure_or_its_chain(monkeypatch, kind):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "from-environment")
    options = {"AWS_SECRET_ACCESS_KEY": "a/b+c", "region": "north"}
    with pytest.raises(StorageError) as caught, storage.guarded("read it", options):
        raise kind("a/b+c a%2Fb%2Bc from-environment north x://u:p@host/a?sig=1 failed")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert str(error) == "Could not read it: *** *** *** north x://host/a failed"
        assert (error.__cause__, error.__context__) == (None, None)


@pytest.mark.parametrize("error", [InvalidModelError("ours"), KeyboardInterrupt(), TypeError()])
def test_other_errors_pass_through(error):
    with pytest.raises(type(error)) as caught, storage.guarded("read it", None):
        raise error
    assert caught.value is error
