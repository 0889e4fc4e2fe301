"""The version of the source that an artifact describes, and what has become of it."""

from __future__ import annotations

import os

import lance

from lance_cuvs.artifact.records import Origin
from lance_cuvs.artifact.stored import StoredArtifact
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Provenance, Snapshot, Source
from lance_cuvs.runtime.errors import InvalidArgumentError, InvalidArtifactError, InvalidColumnError

USE_A_SEGMENT = "artifact.write_segment() gives a segment that is checked when it is committed."


def open_latest(
    origin: Origin, dataset_uri: object, storage_options: dict[str, str] | None
) -> Snapshot:
    """Open the latest version of the dataset at `dataset_uri`, or else where the source was."""
    if dataset_uri is not None:
        # An open dataset has its own credentials, which may not be those of the artifact's store.
        is_open = not isinstance(dataset_uri, str | os.PathLike)
        latest = Snapshot.open(dataset_uri, None if is_open else storage_options).reopened()
    else:
        try:
            latest = Snapshot.open(origin.uri, storage_options)
        except InvalidArgumentError:
            latest = None
    if latest is None:
        raise InvalidArtifactError(
            f"The artifact's source is no longer at {storage.shown(origin.uri)}; if it has moved, "
            "pass its new place as dataset_uri."
        )
    return latest


def encoded_source(origin: Origin, latest: Snapshot) -> Source:
    pinned = latest if latest.version == origin.version else latest.reopened(origin.version)
    if pinned is None:
        raise InvalidArtifactError(
            f"The artifact describes version {origin.version} of {storage.shown(latest.uri)}, "
            "which is gone: it was cleaned up, or the dataset was recreated. It is not safe to "
            "finalize on any other. After a clean-up, artifact.write_segment() may still work; "
            "otherwise build again with overwrite=True."
        )
    try:
        source = Source(pinned, origin.column, origin.fragment_ids)
    except (InvalidArgumentError, InvalidColumnError) as error:
        raise _recreated(pinned) from error
    if source.identity != origin.identity:
        raise _recreated(pinned)
    return source


def provenance_of(stored: StoredArtifact, latest: Snapshot) -> Provenance:
    """Return the artifact's provenance, or raise if none of its rows are still in `latest`."""
    if stored.inventory:
        provenance = stored.inventory.provenance
    else:
        provenance = encoded_source(stored.origin, latest).provenance
    if not provenance.current_in(latest):
        raise InvalidArtifactError(
            f"The artifact would cover nothing in {latest}: its rows were all compacted, "
            "overwritten or deleted, or this is another or a recreated dataset. Build again with "
            "overwrite=True, and with training=artifact.training to keep the model."
        )
    return provenance


def staleness(pinned: Snapshot, latest: Snapshot) -> list[str]:
    """Return a warning if the source's rows have changed since the pinned version."""
    with latest.reading():
        if latest.version == pinned.version or _contents(latest.dataset) == _contents(
            pinned.dataset
        ):
            return []
    return [
        f"The artifact describes {pinned}, which has changed since and is at version "
        f"{latest.version}. Finalize on lance.dataset(uri, version={pinned.version}), never on a "
        f"later version, where Lance would silently miss new and rewritten rows. {USE_A_SEGMENT}"
    ]


def _recreated(pinned: Snapshot) -> InvalidArtifactError:
    return InvalidArtifactError(
        f"The artifact was not built from {pinned}: the dataset was recreated, or is another one. "
        "Pass the original as dataset_uri, or build again with overwrite=True."
    )


def _contents(dataset: lance.LanceDataset) -> object:
    """Return what a version holds, less its indexes and settings."""
    return dataset.lance_schema, [fragment.metadata for fragment in dataset.get_fragments()]
