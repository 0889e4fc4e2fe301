"""Damaged, altered and newer artifacts are refused by name."""

import hashlib
import json
import random
import re

import lance
import pytest

import made_up
from lance_cuvs.artifact import StoredArtifact
from lance_cuvs.runtime.errors import ArtifactConflictError, InvalidArtifactError
from lance_cuvs.runtime.report import Report


def test_any_change_to_any_file_is_found_and_named(tmp_path):
    artifact, choose = made_up.built(tmp_path), random.Random(0)
    for name, data in made_up.contents(tmp_path).items():
        spots = [0, len(data) - 1, *choose.sample(range(len(data)), 8)]
        flipped = [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in spots]
        for damaged in (None, b"", data[:-1], data + b"x", *flipped):
            (tmp_path / name).unlink() if damaged is None else (tmp_path / name).write_bytes(
                damaged
            )
            with pytest.raises(InvalidArtifactError, match=re.escape(name)):
                artifact.check_files()
            with pytest.raises(InvalidArtifactError, match=re.escape(name)):
                StoredArtifact.load(tmp_path).check_files()
        (tmp_path / name).write_bytes(data)
    artifact.check_files()


@pytest.mark.parametrize("victim", ["data/*-000001-*", "*/model.arrow", "*/manifest.json", "_v*/*"])
def test_a_damaged_artifact_is_not_returned_but_can_be_overwritten(tmp_path, victim):
    made_up.built(tmp_path)
    (path,) = tmp_path.glob(victim)
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(InvalidArtifactError, match="overwrite=True"):
        made_up.opened(tmp_path)
    made_up.built(tmp_path, overwrite=True).check_files()


def test_checksums_are_as_documented(tmp_path):
    with made_up.opened(tmp_path) as build:
        build.record(made_up.write(build.writer, 0, made_up.shard(0, rows=300_000)))
        build.commit(1, Report("cpu"))
    content = json.loads((tmp_path / "_lance_cuvs/manifest.json").read_text())["content"]
    for file in (content["shards"][0]["file"], content["version_file"]):
        data, block = (tmp_path / file["name"]).read_bytes(), 4 * 2**20
        digests = [hashlib.sha256(data[at : at + block]) for at in range(0, len(data), block)]
        whole = hashlib.sha256(b"".join(digest.digest() for digest in digests))
        assert (file["size"], file["checksum"]) == (len(data), whole.hexdigest())


def test_a_version_added_through_lance_is_refused(tmp_path):
    artifact = made_up.built(tmp_path)
    lance.dataset(tmp_path).delete("row_id = 5")
    for use in (
        artifact.check_files,
        artifact.index_options,
        lambda: StoredArtifact.load(tmp_path),
    ):
        with pytest.raises(InvalidArtifactError, match="altered through Lance"):
            use()


@pytest.mark.parametrize("with_new_files", [False, True])
@pytest.mark.parametrize(
    ("earlier", "name"), [(made_up.built, "manifest.json"), (made_up.abandoned, "plan.json")]
)
def test_a_newer_format_is_neither_read_nor_overwritten(tmp_path, earlier, name, with_new_files):
    earlier(tmp_path)
    (tmp_path / "_lance_cuvs" / name).write_text('{"format_version": 99}')
    if with_new_files:
        (tmp_path / "_lance_cuvs/novelty").touch()
    before = made_up.contents(tmp_path)
    with pytest.raises(InvalidArtifactError, match=r"format 99.*upgrade"):
        StoredArtifact.load(tmp_path)
    with pytest.raises(InvalidArtifactError, match=r"format 99.*upgrade"):
        made_up.opened(tmp_path, overwrite=True)
    assert made_up.contents(tmp_path) == before


def test_loading_says_what_is_there_instead(tmp_path):
    made_up.abandoned(tmp_path / "begun")
    (tmp_path / "file").touch()
    for name, message in {
        "absent": "no artifact",
        "file": "no artifact",
        "begun": "resume",
    }.items():
        with pytest.raises(InvalidArtifactError, match=message):
            StoredArtifact.load(tmp_path / name)
    assert not (tmp_path / "absent").exists()


def test_a_download_spares_other_work_and_never_commits_damage(tmp_path):
    artifact = made_up.built(tmp_path / "out")
    made_up.built(tmp_path / "other")
    made_up.abandoned(tmp_path / "begun")
    before = made_up.contents(tmp_path)
    for target in (tmp_path / "other", tmp_path / "begun", tmp_path):
        with pytest.raises(ArtifactConflictError, match="empty directory"):
            artifact.download(target)
    assert artifact.download(tmp_path / "out").files == artifact.files
    assert made_up.contents(tmp_path) == before

    (tmp_path / "out" / artifact.files[-1]).write_bytes(b"cut")
    with pytest.raises(InvalidArtifactError, match=artifact.files[-1]):
        artifact.download(tmp_path / "copy")
    with pytest.raises(ValueError, match="not found"):
        lance.dataset(tmp_path / "copy")
