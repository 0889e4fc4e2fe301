"""A finished artifact as users hold it."""

from __future__ import annotations

import os
from typing import Any

from lance_cuvs import storage
from lance_cuvs.artifact import StoredArtifact
from lance_cuvs.report import Report
from lance_cuvs.training_output import IvfPqTrainingOutput


class IvfPqArtifactOutput:
    """The partition and PQ code of every valid row of one version of a dataset."""

    def __init__(
        self, stored: StoredArtifact, storage_options: dict[str, str] | None = None
    ) -> None:
        self._stored, self._storage_options = stored, storage_options

    @classmethod
    def load(
        cls, uri: str | os.PathLike[str], *, storage_options: dict[str, str] | None = None
    ) -> IvfPqArtifactOutput:
        """Open a finished artifact. Unfinished, damaged and newer ones are refused."""
        return cls(StoredArtifact.load(uri, storage_options), storage_options)

    @property
    def artifact_uri(self) -> str:
        """Spelt as it was given."""
        return self._stored.uri

    @property
    def files(self) -> list[str]:
        """Relative to `artifact_uri`."""
        return list(self._stored.files)

    @property
    def dataset_uri(self) -> str:
        return self._stored.origin.uri

    @property
    def dataset_version(self) -> int:
        """The version that was encoded, and the only one that it is safe to finalize on."""
        return self._stored.origin.version

    @property
    def column(self) -> str:
        return self._stored.origin.column

    @property
    def fragment_ids(self) -> list[int] | None:
        ids = self._stored.origin.fragment_ids
        return None if ids is None else list(ids)

    @property
    def training(self) -> IvfPqTrainingOutput:
        """The model, in the column's element type."""
        return self._stored.training

    @property
    def report(self) -> Report:
        return self._stored.report

    def index_options(self) -> dict[str, Any]:
        """Every argument of Lance's `create_index`, to be called on `dataset_version`.

        With `fragment_ids`, pass them to `create_index_uncommitted` instead: `create_index`
        would return normally and commit nothing.
        """
        return self._stored.index_options()

    def download(self, path: str | os.PathLike[str]) -> IvfPqArtifactOutput:
        """Copy to a local directory, from where Lance can finalize."""
        return IvfPqArtifactOutput(self._stored.download(path), self._storage_options)

    def __repr__(self) -> str:
        return (
            f"IvfPqArtifactOutput({storage.shown(self.artifact_uri)!r}, column={self.column!r}, "
            f"dataset_version={self.dataset_version}, rows={self.report.rows_indexed})"
        )
