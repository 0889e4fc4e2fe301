"""The credentials with which a dataset is opened again, and its folders are reached."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import lance

from lance_cuvs.lance_io import internals, storage
from lance_cuvs.lance_io.internals import Namespace

CATALOG_OPTIONS = "_lance_cuvs_options"
"""The attribute in which a client that we connected has its options, as errors may quote them."""


@dataclass(frozen=True, repr=False)
class Access:
    storage_options: dict[str, str]
    base_options: dict[str, dict[str, str]] = field(default_factory=dict)
    """The storage options of the dataset's other bases, by path."""
    namespace: Namespace | None = None

    @classmethod
    def of_handle(cls, handle: lance.LanceDataset, overrides: dict[str, str]) -> Access:
        return cls(
            (handle.initial_storage_options or {}) | overrides,
            internals.base_store_params(handle) or {},
            internals.namespace_of(handle),
        )

    def open(self, uri: str, version: int | None) -> lance.LanceDataset | None:
        """Open a version of a dataset, or return None if either does not exist."""
        if os.path.isfile(uri):  # Lance would retry for seconds
            return None
        with storage.guarded(f"open {storage.shown(uri)}", self.secrets):
            try:
                return internals.open_dataset(
                    uri,
                    version,
                    self.namespace,
                    storage_options=self.storage_options or None,
                    base_store_params=self.base_options or None,
                )
            except ValueError as error:
                if internals.is_missing_dataset(error):
                    return None
                raise

    def folder(self, uri: str) -> storage.Folder:
        if os.path.isabs(uri):
            return storage.LocalFolder(Path(uri))
        return storage.RemoteFolder(uri, self.storage_options, self.namespace)

    def for_base(self, path: str) -> Access:
        return Access(self.base_options[path]) if self.base_options.get(path) else self

    def renewed(self, dataset: lance.LanceDataset | None) -> Access:
        """Return this access with its namespace's current credentials, if a namespace answers."""
        if self.namespace and dataset is not None:
            with suppress(OSError):
                latest = dataset.latest_storage_options() or {}
                return replace(self, storage_options=self.storage_options | latest)
        return self

    def without_secrets(self) -> Access:
        bases = {
            storage.shown(path): storage.public_options(each)
            for path, each in self.base_options.items()
        }
        return Access(storage.public_options(self.storage_options), bases)

    def secrets(self) -> dict[str, str]:
        """The options of every store and of the catalog, for `guarded` to hide."""
        catalog = getattr(self.namespace and self.namespace.client, CATALOG_OPTIONS, {})
        stores = enumerate([self.storage_options, *self.base_options.values(), catalog])
        return {f"{at} {key}": value for at, store in stores for key, value in store.items()}
