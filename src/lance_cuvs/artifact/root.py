"""An artifact's directory: what its files are called, and which files are ours."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from lance_cuvs.artifact.records import Document, Manifest, NewerFormatError, Plan, from_json
from lance_cuvs.lance_io import storage
from lance_cuvs.model.saved import MODEL_IN_ARTIFACT
from lance_cuvs.runtime.errors import (
    ArtifactConflictError,
    InvalidArgumentError,
    InvalidArtifactError,
)
from lance_cuvs.runtime.threads import each_file

OWN = "_lance_cuvs"
MODEL = MODEL_IN_ARTIFACT
MANIFEST = f"{OWN}/manifest.json"
SIZES = f"{OWN}/partition_sizes.bin"
PLAN = f"{OWN}/plan.json"
RECEIPTS = f"{OWN}/receipts"
STAGING = f"{OWN}/staging"
LOCK = f"{OWN}/lock"
LEASES = f"{OWN}/leases"
DATA = "data"
VERSIONS = "_versions"
VERSION_FILE = f"{VERSIONS}/{2**64 - 2}.manifest"
"""Lance's name for version 1. Its appearance is the commit, for Lance and for us."""

_WORK = re.compile(
    rf"{re.escape(MODEL)}|{re.escape(MANIFEST)}|{re.escape(PLAN)}|{re.escape(SIZES)}"
    rf"|{RECEIPTS}/[0-9a-f]{{16}}(-\d+)?\.jsonl|{STAGING}/\.tmp\w+"
    rf"|{DATA}/cuvs-[0-9a-f]{{16}}-\d+-[0-9a-f]{{16}}\.lance"
)
_LOCKS = re.compile(rf"{LOCK}|{LEASES}/[0-9a-f]{{16}}(\.beat)?")


def fresh_data_name(build_id: str, index: int) -> str:
    """Name a shard's file uniquely, so that no late or repeated write touches a recorded one."""
    return f"{DATA}/cuvs-{build_id}-{index:06}-{secrets.token_hex(8)}.lance"


class Root:
    """An artifact's directory. It pickles, and stays valid when the working directory changes."""

    def __init__(self, uri: storage.Uri, options: storage.Options) -> None:
        path = storage.local_path(uri)
        self.path = None if path is None else Path(os.path.realpath(path))
        self.uri = os.fspath(uri)
        self.shown = storage.shown(uri)
        self.options = storage.options_for(uri, options)
        if re.search(r"[\x00-\x1f\x7f]", str(self.path or uri)):
            raise InvalidArgumentError(
                f"{self.shown!r} has a control character, which Lance refuses; choose another "
                "directory."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "folder"}

    @cached_property
    def folder(self) -> storage.Folder:
        if self.path is None:
            return storage.RemoteFolder(self.uri, self.options)
        return storage.LocalFolder(self.path, STAGING)

    def guarded(self, verb: str) -> AbstractContextManager[None]:
        return storage.guarded(f"{verb} the artifact at {self.shown}", self.options)

    def read(self, kind: type[Document], name: str) -> Document:
        return from_json(kind, self.folder.read(name), f"{self.shown}/{name}")

    def write(self, name: str, data: bytes) -> None:
        with self.folder.staged(name) as path:
            path.write_bytes(data)

    def sync(self, *names: str) -> None:
        """Make files or directories survive a power cut, as an object store does unasked."""
        if self.path is not None:
            for name in names:
                storage.sync(self.path / name)

    def commit(self, version_file: bytes) -> None:
        with self.folder.staged(VERSION_FILE) as path:
            path.write_bytes(version_file)
            if self.path is not None:
                storage.sync(path)
        self.sync(VERSIONS, ".")

    def survey(self) -> set[str]:
        """List our files, locks aside, and refuse a place that holds anything else."""
        if self.path is not None and self.path.exists() and not self.path.is_dir():
            raise ArtifactConflictError(f"{self.shown} is a file; choose a new or empty directory.")
        ours = set()
        for name in self.folder.names():
            if name == VERSION_FILE or _WORK.fullmatch(name):
                ours.add(name)
            elif not (_LOCKS.fullmatch(name) or self._is_empty_folder(name)):
                self.refuse_newer_format()
                raise self._foreign(name)
        if ours == {VERSION_FILE}:
            raise self._foreign(VERSION_FILE)
        return ours

    def own_files(self) -> set[str]:
        """List our files but for locks and the version file, ignoring any that are not ours."""
        return {name for name in self.folder.names() if _WORK.fullmatch(name)}

    def refuse_newer_format(self) -> None:
        self.readable(Manifest, MANIFEST)
        self.readable(Plan, PLAN)

    def readable(self, kind: type[Document], name: str) -> Document | None:
        """Read a document, or return None if it is missing or damaged."""
        try:
            return self.read(kind, name)
        except NewerFormatError:
            raise
        except InvalidArtifactError:
            return None

    def delete(self, names: Iterable[str]) -> None:
        """Delete in an order that leaves nothing misleading behind, wherever it is cut short."""
        doomed = set(names)
        for claim in (VERSION_FILE, PLAN):
            if claim in doomed:
                doomed.remove(claim)
                self.folder.delete(claim)
                self.sync(os.path.dirname(claim))
        each_file(self.folder.delete, doomed)

    def remove_empty_directories(self) -> None:
        if self.path is not None:
            for name in (RECEIPTS, STAGING):
                with suppress(OSError):
                    (self.path / name).rmdir()

    def damaged(self, fault: str) -> InvalidArtifactError:
        return InvalidArtifactError(
            f"The artifact at {self.shown} is damaged: {fault}; restore it, or build again with "
            "overwrite=True."
        )

    def occupied(self, by: str) -> ArtifactConflictError:
        return ArtifactConflictError(
            f"{self.shown} holds {by}; pass overwrite=True to replace it, or choose another "
            "directory."
        )

    def _is_empty_folder(self, name: str) -> bool:
        """Whether a name is a console's empty folder: a key whose final slash Lance leaves off."""
        return self.path is None and (not name or self.folder.size(name) is None)

    def _foreign(self, name: str) -> ArtifactConflictError:
        return ArtifactConflictError(
            f"{self.shown} holds {name!r}, which lance-cuvs did not write and never deletes, "
            "even with overwrite=True; choose a new or empty directory, or move that away."
        )
