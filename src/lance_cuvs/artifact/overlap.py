"""Keeping an artifact away from its source."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from lance_cuvs.lance_io import storage
from lance_cuvs.runtime.errors import ArtifactConflictError


def refuse_overlap(artifact_uri: storage.Uri, source_uri: str) -> None:
    artifact, source = storage.local_path(artifact_uri), storage.local_path(source_uri)
    if artifact is not None and source is not None:
        # A branch lies at <root>/tree/<name>, and shares the files of the dataset at <root>.
        roots = [each.parent for each in source.parents if each.name == "tree"]
        roots = [source, *(root for root in roots if (root / "_versions").is_dir())]
        inside = any(_within(artifact, part) for root in roots for part in (root, *_links_in(root)))
        around = _within(source, artifact)
    elif artifact is None and source is None:
        artifact_key, source_key = _key(artifact_uri), _key(source_uri)
        inside, around = (
            artifact_key.is_relative_to(source_key),
            source_key.is_relative_to(artifact_key),
        )
    else:
        return
    if inside or around:
        relation = "is" if inside and around else "lies inside" if inside else "contains"
        raise ArtifactConflictError(
            f"{storage.shown(artifact_uri)} {relation} the source dataset, "
            f"{storage.shown(source_uri)}; choose a directory beside it."
        )


def _within(inner: Path, outer: Path) -> bool:
    """Whether `inner` is in `outer`, as written or resolved. Inodes see through mounts and case."""
    for path in (Path(os.path.abspath(inner)), Path(os.path.realpath(inner))):
        for ancestor in (path, *path.parents):
            with suppress(OSError):
                if ancestor == outer or ancestor.samefile(outer):
                    return True
    return False


def _links_in(source: Path) -> list[Path]:
    """List the links in a dataset's directory: its `data` is sometimes one, to a larger disk."""
    return [entry for entry in source.glob("*") if entry.is_symlink()]


def _key(uri: storage.Uri) -> PurePosixPath:
    parts = urlsplit(storage.shown(uri))
    store = parts.scheme.partition("+")[0]
    return PurePosixPath(os.path.normpath(f"{store}/{parts.netloc}/{unquote(parts.path)}"))
