"""One version of a dataset, which any process can open again."""

from __future__ import annotations

import copy
import os
import re
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import lance

from lance_cuvs.errors import InvalidArgumentError, StorageError
from lance_cuvs.storage import guarded, local_path, shown


class Snapshot:
    """Pickles as an address, and opens it on first use."""

    def __init__(self, uri: str, options: dict[str, Any], dataset: lance.LanceDataset) -> None:
        self.uri = uri
        self.version: int = dataset.version
        self.committed_ns = _committed_ns(dataset)
        self._options = options  # Keyword arguments of `lance.dataset`. They hold secrets.
        self._dataset: lance.LanceDataset | None = dataset
        self._lock = threading.Lock()

    @classmethod
    def open(cls, dataset_uri: object, storage_options: Mapping[str, str] | None) -> Snapshot:
        if isinstance(dataset_uri, lance.LanceDataset):
            return cls._of_handle(dataset_uri, storage_options)
        if not isinstance(dataset_uri, str | os.PathLike):
            raise InvalidArgumentError(
                f"dataset_uri is a {type(dataset_uri).__name__}; pass a path, a URI or an open "
                "LanceDataset."
            )
        uri = _absolute(os.fsdecode(dataset_uri))
        options = {"storage_options": dict(storage_options) if storage_options else None}
        dataset = _open(uri, None, options)
        if dataset is None:
            raise InvalidArgumentError(
                f"There is no Lance dataset at {shown(uri)}; pass the directory that holds its "
                "_versions folder."
            )
        return cls(uri, options, dataset)

    @classmethod
    def _of_handle(
        cls, handle: lance.LanceDataset, storage_options: Mapping[str, str] | None
    ) -> Snapshot:
        merged = {**(handle.initial_storage_options or {}), **(storage_options or {})}
        options = {
            "storage_options": merged or None,
            "base_store_params": handle._base_store_params,
        }
        root = _absolute(str(handle.uri))
        with guarded(f"open {shown(root)}", _secrets(options)):
            branches = list(handle.branches.list())
        if not (branches or storage_options) and root == handle.uri:
            # A copy, because the caller's handle moves to the new version when it writes.
            return cls(root, options, copy.copy(handle))
        # A handle tells neither its branch nor the directory that its relative path started from.
        for uri in (root, *(f"{root.rstrip('/')}/tree/{branch}" for branch in branches)):
            dataset = _open(uri, handle.version, options)
            if dataset is not None and _committed_ns(dataset) == _committed_ns(handle):
                return cls(uri, options, dataset)
        raise InvalidArgumentError(
            f"The open dataset's version {handle.version} is not at {shown(root)}; open it again, "
            "by its absolute path."
        )

    @property
    def dataset(self) -> lance.LanceDataset:
        with self._lock:
            if self._dataset is None:
                dataset = _open(self.uri, self.version, self._options)
                if dataset is None or _committed_ns(dataset) != self.committed_ns:
                    raise StorageError(
                        f"This process cannot find {self}: it is out of reach, or was removed or "
                        "replaced. Keep it where every worker can read it."
                    )
                self._dataset = dataset
            return self._dataset

    @property
    def directory(self) -> Path | None:
        """Where the dataset is, if it is on a local file system."""
        return Path(self.uri) if os.path.isabs(self.uri) else None

    def at_version(self, version: int) -> Snapshot:
        dataset = self.dataset
        with guarded(f"open version {version} of {shown(self.uri)}", _secrets(self._options)):
            return Snapshot(self.uri, self._options, dataset.checkout_version(version))

    def reading(self, part: str = "") -> AbstractContextManager[None]:
        return guarded(f"read {part}{self}", _secrets(self._options))

    def __repr__(self) -> str:
        return f"version {self.version} of {shown(self.uri)}"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_dataset": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())


def _open(uri: str, version: int | None, options: dict[str, Any]) -> lance.LanceDataset | None:
    with guarded(f"open {shown(uri)}", _secrets(options)):
        try:
            return lance.dataset(uri, version=version, **options)
        except ValueError as error:
            # Lance has no class for this case.
            if re.match("Dataset at path .* was not found", str(error)):
                return None
            raise


def _secrets(options: dict[str, Any]) -> dict[str, str]:
    """The storage options of the dataset and of its other bases, for `guarded` to hide."""
    stores = [options["storage_options"] or {}, *(options.get("base_store_params") or {}).values()]
    return {f"{at} {key}": value for at, store in enumerate(stores) for key, value in store.items()}


def _committed_ns(dataset: lance.LanceDataset) -> int:
    """Tells apart two datasets that had the same path and version number."""
    # The public `versions()` reads every manifest, and rounds to local time.
    return int(dataset._ds.current_version()["timestamp"])


def _absolute(uri: str) -> str:
    # Lance resolves ".." as text, so pages must be looked for in the same place.
    path = local_path(uri)
    return uri if path is None else os.path.normpath(path)
