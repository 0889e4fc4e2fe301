"""The version of the source that an artifact describes, and what has become of it."""

from __future__ import annotations

import lance

from lance_cuvs import storage
from lance_cuvs.artifact import Origin
from lance_cuvs.errors import (
    InvalidArgumentError,
    InvalidArtifactError,
    InvalidColumnError,
    StorageError,
)
from lance_cuvs.source import Source
from lance_cuvs.source.snapshot import Snapshot


def open_pinned(
    origin: Origin, dataset_uri: object, storage_options: dict[str, str] | None
) -> tuple[Source, str | None]:
    """Also returns a warning, if the source's rows have changed since."""
    try:
        found = Snapshot.open(origin.uri if dataset_uri is None else dataset_uri, storage_options)
    except InvalidArgumentError as error:
        if dataset_uri is not None:
            raise
        raise InvalidArtifactError(
            f"The artifact's source is no longer at {storage.shown(origin.uri)}; if it has moved, "
            "pass its new place as dataset_uri."
        ) from error
    pinned = _at_version(found, origin.version)
    try:
        source = Source(pinned, origin.column, origin.fragment_ids)
    except (InvalidArgumentError, InvalidColumnError) as error:
        raise _recreated(pinned) from error
    if source.identity != origin.identity:
        raise _recreated(pinned)
    return source, _staleness(pinned, found.at_version(source.latest_version()))


def _at_version(found: Snapshot, version: int) -> Snapshot:
    try:
        return found.at_version(version)
    except StorageError as error:
        with found.reading("the versions up to "):
            if any(each["version"] == version for each in found.dataset.versions()):
                raise
        raise InvalidArtifactError(
            f"The artifact describes version {version} of {storage.shown(found.uri)}, which is "
            "gone: it was cleaned up, or the dataset was recreated. It is not safe to finalize on "
            "any other; build again with overwrite=True."
        ) from error


def _recreated(pinned: Snapshot) -> InvalidArtifactError:
    return InvalidArtifactError(
        f"The artifact was not built from {pinned}: the dataset was recreated, or is another one. "
        "Pass the original as dataset_uri, or build again with overwrite=True."
    )


def _staleness(pinned: Snapshot, latest: Snapshot) -> str | None:
    with latest.reading():
        if latest.version == pinned.version or _contents(latest.dataset) == _contents(
            pinned.dataset
        ):
            return None
    return (
        f"The artifact describes {pinned}, which has changed since and is at version "
        f"{latest.version}. Finalize on lance.dataset(uri, version={pinned.version}), never on a "
        "later version, where Lance would silently miss new and rewritten rows. Those then stay "
        "unindexed until optimize_indices. After a compaction or an overwrite Lance refuses the "
        "commit; build again with overwrite=True."
    )


def _contents(dataset: lance.LanceDataset) -> object:
    """What a version holds, less its indexes and settings."""
    return dataset.lance_schema, [fragment.metadata for fragment in dataset.get_fragments()]
