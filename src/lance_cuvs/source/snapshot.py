"""One version of a dataset, which any process can open again."""

from __future__ import annotations

import copy
import inspect
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable
from urllib.parse import urlsplit

import lance

from lance_cuvs.errors import InvalidArgumentError, StorageError
from lance_cuvs.storage import Folder, LocalFolder, RemoteFolder, guarded, local_path, shown


@runtime_checkable
class Table(Protocol):
    """A LanceDB table, known without importing LanceDB."""

    def to_lance(self) -> lance.LanceDataset: ...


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
        if isinstance(dataset_uri, Snapshot):
            return dataset_uri
        if isinstance(dataset_uri, Table):
            dataset_uri = _dataset_of(dataset_uri)
        if isinstance(dataset_uri, lance.LanceDataset):
            return cls._of_handle(dataset_uri, storage_options)
        if not isinstance(dataset_uri, str | os.PathLike):
            raise InvalidArgumentError(
                f"dataset_uri is a {type(dataset_uri).__name__}; pass a path, a URI, an open "
                "LanceDataset or a LanceDB table."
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
        with self.guarded(f"open version {version} of {shown(self.uri)}"):
            return Snapshot(self.uri, self._options, dataset.checkout_version(version))

    def reopened(self, version: int | None = None) -> Snapshot | None:
        """What is stored here now as that version, by default the latest. No cache answers."""
        if self.uri.lower().startswith("memory:"):  # only its own handle reaches such a dataset
            with self.reading("the versions of "):
                versions = [each["version"] for each in self.dataset.version_refs()]
            return (
                self.at_version(version or max(versions)) if version in (None, *versions) else None
            )
        dataset = _open(self.uri, version, self._options)
        return None if dataset is None else Snapshot(self.uri, self._options, dataset)

    def operations_after(self, version: int) -> Iterator[Any]:
        """What made each later version up to this one; None where Lance no longer knows."""
        for later in range(version + 1, self.version + 1):
            try:
                with self.reading():
                    transaction = self.dataset.read_transaction(later)
            except StorageError:
                transaction = None
            yield transaction and transaction.operation

    def folder(self, name: str) -> Folder:
        """A folder inside the dataset."""
        return _folder(self.uri, name, self._options["storage_options"])

    def base_folder(self, base_id: int, kind: str, name: str) -> Folder:
        """Where a branch or a shallow clone finds `kind/name` in one of its other bases."""
        base = self.dataset.base_paths()[base_id]
        options = (self._options.get("base_store_params") or {}).get(base.path)
        inner = f"{kind}/{name}" if base.is_dataset_root else name
        return _folder(_absolute(base.path), inner, options or self._options["storage_options"])

    def guarded(self, doing: str) -> AbstractContextManager[None]:
        return guarded(doing, _secrets(self._options))

    def reading(self, part: str = "") -> AbstractContextManager[None]:
        return self.guarded(f"read {part}{self}")

    def __repr__(self) -> str:
        return f"version {self.version} of {shown(self.uri)}"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_dataset": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())


Dataset: TypeAlias = str | os.PathLike[str] | lance.LanceDataset | Table | Snapshot


def _folder(uri: str, name: str, storage_options: Mapping[str, str] | None) -> Folder:
    if os.path.isabs(uri):
        return LocalFolder(Path(uri, name))
    parts = urlsplit(uri, allow_fragments=False)
    inner = parts._replace(path=f"{parts.path.rstrip('/')}/{name}").geturl()
    return RemoteFolder(inner, storage_options)


def _dataset_of(table: Table) -> lance.LanceDataset:
    if inspect.iscoroutinefunction(table.to_lance):
        raise InvalidArgumentError("The table is asynchronous; pass `await table.to_lance()`.")
    with guarded("open the LanceDB table as a Lance dataset", None):
        return table.to_lance()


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
