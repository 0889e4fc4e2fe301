"""A finished artifact."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.artifact import checksums
from lance_cuvs.artifact.locks import locked
from lance_cuvs.artifact.overlap import refuse_overlap
from lance_cuvs.artifact.records import Inventory, Manifest, StoredFile, to_json
from lance_cuvs.artifact.root import DATA, MANIFEST, MODEL, OWN, PLAN, VERSION_FILE, VERSIONS, Root
from lance_cuvs.artifact.shard_file import StoredShard, read_shard, schema
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.internals import precomputed_codes
from lance_cuvs.model.trained import IvfPqTrainingOutput, IvfTrainingOutput
from lance_cuvs.runtime.errors import (
    ArtifactConflictError,
    InvalidArgumentError,
    InvalidArtifactError,
)
from lance_cuvs.runtime.threads import each_file

ShardRows = tuple[int, NDArray[np.uint64], NDArray[np.uint32], NDArray[np.uint8]]


class StoredArtifact:
    def __init__(self, root: Root, manifest: Manifest, training: IvfTrainingOutput) -> None:
        self._root = root
        self.manifest = manifest
        self.training = training
        self.uri = root.uri
        self.is_local = root.path is not None
        self.files = sorted([MANIFEST, *(file.name for file in manifest.files)])
        self.origin = manifest.plan.origin
        self.shard_size = manifest.plan.shard_rows
        self.report = manifest.report

    @property
    def inventory(self) -> Inventory | None:
        return self.manifest.inventory

    def __repr__(self) -> str:
        return f"StoredArtifact({self._root.shown!r}, version={self.origin.version})"

    @classmethod
    def load(cls, uri: storage.Uri, storage_options: storage.Options = None) -> StoredArtifact:
        """Read and check everything but the data files, which `check_files` reads."""
        root = Root(uri, storage_options)
        with root.guarded("read"):
            if root.folder.size(VERSION_FILE) is None or root.folder.size(MANIFEST) is None:
                raise _not_finished(root)
            manifest = root.read(Manifest, MANIFEST)
            _check_version(root, manifest)
            model = _read_checked(root, manifest.plan.model_file)
            if manifest.sizes_file:
                sizes = np.frombuffer(_read_checked(root, manifest.sizes_file), "<i8").tolist()
                manifest = replace(manifest, report=replace(manifest.report, partition_sizes=sizes))
        return cls(root, manifest, IvfTrainingOutput.from_bytes(model, f"{root.shown}/{MODEL}"))

    def without_secrets(self) -> StoredArtifact:
        return self._reached_by(self._root.shown, storage.public_options(self._root.options))

    def with_options(self, storage_options: storage.Options) -> StoredArtifact:
        return self._reached_by(self.uri, self._root.options | dict(storage_options or {}))

    def _reached_by(self, uri: str, options: storage.Options) -> StoredArtifact:
        if self.is_local:
            return self
        return StoredArtifact(Root(uri, options), self.manifest, self.training)

    def index_options(self) -> dict[str, Any]:
        """Return the arguments with which Lance's `create_index` finalizes this artifact."""
        if not isinstance(self.training, IvfPqTrainingOutput) or self.training.m:
            raise InvalidArtifactError(
                f"{self._root.shown} holds {self.training.index_type}, and create_index is handed "
                "only IVF_PQ; use artifact.write_segment()."
            )
        if self._root.path is None:
            raise InvalidArtifactError(
                f"Lance finalizes only from a local path, and {self._root.shown} is not one; "
                "use artifact.write_segment(), or artifact.download(path).index_options()."
            )
        # Lance would pair this model with whatever codes are there by now.
        self.check_version()
        fragment_ids = self.origin.fragment_ids
        return {
            "column": self.origin.column,
            "index_type": "IVF_PQ",
            "metric": self.training.metric_type.lower(),
            "num_partitions": self.training.num_partitions,
            "num_sub_vectors": self.training.num_sub_vectors,
            "num_bits": self.training.num_bits,
            "ivf_centroids": self.training.ivf_centroids(),
            "pq_codebook": self.training.pq_codebook(),
            **precomputed_codes(self._root.path / DATA),
            **({} if fragment_ids is None else {"fragment_ids": list(fragment_ids)}),
        }

    def check_files(self) -> None:
        """Raise unless every file is there, byte for byte as it was committed."""
        root = self._root
        with root.guarded("check"):
            _check_version(root, self.manifest)
            root.read(Manifest, MANIFEST)
            faults = each_file(partial(checksums.fault, root.folder), self.manifest.files)
        if found := [fault for fault in faults if fault]:
            more = f" (and {len(found) - 1:,} more files)" if found[1:] else ""
            raise root.damaged(found[0] + more)

    def check_counts(self, source_rows: int) -> None:
        """Raise unless the shards account for that many rows, and the report for the shards."""
        shards, sizes = self.manifest.shards, self.report.partition_sizes
        if (read := sum(shard.source_rows for shard in shards)) != source_rows:
            raise self._root.damaged(f"its shards are for {read:,} rows, not {source_rows:,}")
        if len(sizes) != self.training.num_partitions:
            raise self._root.damaged("its report lacks the sizes of the partitions")

    def exists(self) -> bool:
        with self._root.guarded("read"):
            return self._root.folder.size(VERSION_FILE) is not None

    def check_version(self) -> None:
        """Raise if the artifact was replaced or added to since it was loaded."""
        with self._root.guarded("read"):
            _check_version(self._root, self.manifest)

    def shard_rows(self) -> Iterator[ShardRows]:
        """Yield each shard's index, row ids, partition ids and codes, empty shards included."""
        layout = schema(self.training.to_model().shape)
        for shard in self.manifest.shards:
            with self._root.guarded("read"):
                row_ids, partition_ids, codes = read_shard(self._root, shard, layout)
            yield shard.index, row_ids, partition_ids, codes

    def runs(self) -> list[StoredShard]:
        """Return the shards that have rows, as the runs of a merge."""
        self.check_version()
        shape = self.training.to_model().shape
        filled = [shard for shard in self.manifest.shards if shard.file]
        return [StoredShard(self._root, shard, shape) for shard in filled]

    def download(self, path: storage.Uri) -> StoredArtifact:
        """Copy to a local directory, checking each file. An interrupted copy can be repeated."""
        target = Root(path, None)
        if target.path is None:
            raise InvalidArgumentError(f"{target.shown} is not local; download to a local path.")
        doing = f"download {self._root.shown} to {target.shown}"
        with storage.guarded(doing, self._root.options):
            refuse_overlap(path, self.origin.uri)
            target.survey()
            with locked(target):
                self._copy_to(target)
        return StoredArtifact(target, self.manifest, self.training)

    def _copy_to(self, target: Root) -> None:
        def fetch(file: StoredFile) -> None:
            if checksums.fault(target.folder, file):
                with target.folder.staged(file.name) as path:
                    self._root.folder.copy_out(file.name, path)
                    if checksums.of_path(file.name, path) != file:
                        raise self._root.damaged(f"{file.name} does not match its checksum")
            target.sync(file.name)

        present = target.survey()
        copied = target.readable(Manifest, MANIFEST)
        same = copied is not None and copied.version_file == self.manifest.version_file
        if present & {VERSION_FILE, PLAN} and not same:
            raise ArtifactConflictError(
                f"{target.shown} holds another artifact; download to a new or empty directory."
            )
        *contents, version = self.manifest.files
        version_file = _read_checked(self._root, version)
        target.delete(present - set(self.files))
        format_version = self.training.to_model().format_version
        target.write(MANIFEST, to_json(self.manifest, format_version))
        each_file(fetch, contents)
        target.sync(MANIFEST, OWN, *([DATA] if self.manifest.has_data else []))
        target.commit(version_file)
        target.remove_empty_directories()


def _read_checked(root: Root, file: StoredFile) -> bytes:
    stored = root.folder.read(file.name)
    if stored is None or checksums.of_bytes(file.name, stored) != file:
        raise root.damaged(checksums.fault(root.folder, file) or f"{file.name} is changing")
    return stored


def _check_version(root: Root, manifest: Manifest) -> None:
    """Raise unless our version file is intact and the only one: Lance finalizes from the newest."""
    for name in root.folder.names(VERSIONS):
        if name.endswith(".manifest") and name != VERSION_FILE:
            raise InvalidArtifactError(
                f"The artifact at {root.shown} was altered through Lance, which added the version "
                f"{name}; build a new one in another directory."
            )
    if fault := checksums.fault(root.folder, manifest.version_file):
        raise InvalidArtifactError(
            f"The artifact at {root.shown} is damaged or was replaced: {fault}; load it anew, "
            "or build again with overwrite=True."
        )


def _not_finished(root: Root) -> InvalidArtifactError:
    root.refuse_newer_format()
    if root.folder.size(PLAN) is not None:
        return InvalidArtifactError(
            f"The artifact at {root.shown} is unfinished; repeat the call that began it to resume."
        )
    if root.folder.size(MANIFEST) is not None:
        return root.damaged(f"{VERSION_FILE} is missing")
    return InvalidArtifactError(
        f"There is no artifact at {root.shown}: {MANIFEST} is missing; pass the artifact_uri of "
        "a finished build."
    )
