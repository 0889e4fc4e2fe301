"""One version of a dataset, which any process can open again."""

from __future__ import annotations

import copy
import inspect
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import datetime
from typing import Any, Protocol, TypeAlias, runtime_checkable

import lance
import pyarrow as pa
import pyarrow.compute as pc

from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.internals import committed_ns, plain_copy
from lance_cuvs.lance_io.source.access import Access
from lance_cuvs.lance_io.source.missing import no_dataset
from lance_cuvs.lance_io.storage import Folder, shown
from lance_cuvs.runtime.errors import InvalidArgumentError, StaleDatasetError, StorageError


@runtime_checkable
class Table(Protocol):
    """A LanceDB table, known without importing LanceDB."""

    def to_lance(self) -> lance.LanceDataset: ...


class Snapshot:
    """A dataset version. It pickles as an address with credentials, and reopens on first use."""

    def __init__(self, uri: str, access: Access, dataset: lance.LanceDataset) -> None:
        self.uri = uri
        self.version: int = dataset.version
        self.committed_ns = committed_ns(dataset)
        self._access = access
        self._dataset: lance.LanceDataset | None = dataset
        self._lock = threading.Lock()

    @classmethod
    def open(cls, dataset: object, storage_options: storage.Options) -> Snapshot:
        options = storage.checked_options(storage_options)
        if isinstance(dataset, Snapshot):
            return dataset
        if (handle := handle_of(dataset)) is not None:
            return cls._of_handle(handle, options)
        if not isinstance(dataset, str | os.PathLike):
            raise InvalidArgumentError(
                f"The dataset is a {type(dataset).__name__}; pass a path, a URI, an open "
                "LanceDataset or a LanceDB table."
            )
        uri, access = _absolute(os.fsdecode(dataset)), Access(options)
        opened = access.open(uri, None)
        if opened is None:
            raise no_dataset(uri, access)
        return cls(uri, access, opened)

    @classmethod
    def _of_handle(cls, handle: lance.LanceDataset, overrides: dict[str, str]) -> Snapshot:
        access, named = Access.of_handle(handle, overrides), _absolute(str(handle.uri))
        with storage.guarded(f"open {shown(named)}", access.secrets):
            branches = list(handle.branches.list())
        if not (branches or overrides) and named == handle.uri:
            return cls(named, access, plain_copy(handle))
        # A handle tells neither its branch nor the directory that its relative path started from.
        for uri in _main_and_branches(named, branches):
            dataset = access.open(uri, handle.version)
            if dataset is not None and committed_ns(dataset) == committed_ns(handle):
                return cls(uri, access, dataset)
        if named == handle.uri and access.open(named, None) is not None:
            raise StaleDatasetError(
                f"The dataset is open at version {handle.version} of {shown(named)}, which was "
                "cleaned up, or went when the dataset was recreated; call checkout_latest() or "
                "open it again, and repeat this call."
            )
        raise InvalidArgumentError(
            f"The open dataset's version {handle.version} is not at {shown(named)}; open it again, "
            "by its absolute path."
        )

    @property
    def dataset(self) -> lance.LanceDataset:
        with self._lock:
            if self._dataset is None:
                dataset = self._access.open(self.uri, self.version)
                if dataset is None or committed_ns(dataset) != self.committed_ns:
                    raise StorageError(
                        f"This process cannot find {self}: it is out of reach, or was removed or "
                        "replaced. Keep it where every worker can read it."
                    )
                self._dataset = dataset
            return self._dataset

    @property
    def is_local(self) -> bool:
        return self.uri.startswith("/")

    @property
    def is_on_a_store(self) -> bool:
        return not (self.is_local or self.uri.lower().startswith("memory:"))

    @property
    def has_equal_parts(self) -> bool:
        """Whether Lance keeps an upload's parts at one size, as it does for Cloudflare R2."""
        settings = {**os.environ, **self._access.storage_options}
        endpoints = (value for key, value in settings.items() if "endpoint" in key.lower())
        return self.is_on_a_store and any("r2.cloudflarestorage.com" in each for each in endpoints)

    def listed(self, names: Iterable[str]) -> dict[str, tuple[int, datetime]]:
        """Return the size and the time of last change of each of these files that exists."""
        wanted, found = pa.array(list(names)), {}
        with self.reading("the list of files of "):
            # A store lists in order of name, so `_indices` comes long before `data`.
            for batch in self.dataset.all_files():
                for file in batch.filter(pc.is_in(batch["path"], wanted)).to_pylist():
                    found[file["path"]] = file["size_bytes"], file["last_modified"]
                if len(found) == len(wanted):
                    break
        return found

    def at_version(self, version: int) -> Snapshot:
        dataset = self.dataset
        with self.guarded(f"open version {version} of {shown(self.uri)}"):
            return Snapshot(self.uri, self._access, dataset.checkout_version(version))

    def reopened(self, version: int | None = None) -> Snapshot | None:
        """Open a version afresh, past any cache; by default the latest. None if it is gone."""
        if self.uri.lower().startswith("memory:"):  # only its own handle reaches such a dataset
            with self.reading("the versions of "):
                versions = [each["version"] for each in self.dataset.version_refs()]
            wanted = version or max(versions)
            return self.at_version(wanted) if wanted in versions else None
        dataset = self._access.open(self.uri, version)
        return None if dataset is None else Snapshot(self.uri, self._access, dataset)

    def without_secrets(self) -> Snapshot:
        """Return a copy for users to pickle, which takes its credentials from the environment."""
        access = self._access.renewed(self._dataset).without_secrets()
        return self._reached_by(shown(self.uri), access)

    def without_catalog(self) -> Snapshot:
        """Return this version opened by its URI alone, without a catalog or a commit lock."""
        return copy.copy(self)  # as `__getstate__` has it

    def with_options(self, storage_options: storage.Options) -> Snapshot:
        if not (given := storage.checked_options(storage_options)):
            return self
        options = self._access.storage_options | given
        return self._reached_by(self.uri, replace(self._access, storage_options=options))

    def _reached_by(self, uri: str, access: Access) -> Snapshot:
        other = copy.copy(self)
        other.uri, other._access = uri, access
        return other

    def operations_after(self, version: int) -> Iterator[Any]:
        """Yield the operation of each later version up to this one; None if Lance has lost it."""
        for later in range(version + 1, self.version + 1):
            try:
                with self.reading():
                    transaction = self.dataset.read_transaction(later)
            except StorageError:
                transaction = None
            yield transaction and transaction.operation

    def folder(self, name: str) -> Folder:
        """A folder inside the dataset."""
        return self._access.folder(storage.joined(self.uri, name))

    def base_folder(self, base_id: int, kind: str, name: str) -> Folder:
        """Where a branch or a shallow clone finds `kind/name` in one of its other bases."""
        base = self.dataset.base_paths()[base_id]
        inner = f"{kind}/{name}" if base.is_dataset_root else name
        return self._access.for_base(base.path).folder(storage.joined(_absolute(base.path), inner))

    def guarded(self, doing: str) -> AbstractContextManager[None]:
        return storage.guarded(doing, self._secrets)

    def redacted(self, text: str) -> str:
        return storage.redacted(text, self._secrets())

    def _secrets(self) -> dict[str, str]:
        return self._access.renewed(self._dataset).secrets()

    def reading(self, part: str = "") -> AbstractContextManager[None]:
        return self.guarded(f"read {part}{self}")

    def __repr__(self) -> str:
        return f"version {self.version} of {shown(self.uri)}"

    def __getstate__(self) -> dict[str, Any]:
        # A namespace's client does not pickle, so another process gets its present credentials.
        access = replace(self._access.renewed(self._dataset), namespace=None)
        return {**self.__dict__, "_access": access, "_dataset": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.Lock())


Dataset: TypeAlias = str | os.PathLike[str] | lance.LanceDataset | Table | Snapshot


def handle_of(dataset: object) -> lance.LanceDataset | None:
    """Return the open dataset that the caller gave, or that of a LanceDB table; else None."""
    if not isinstance(dataset, Table):
        return dataset if isinstance(dataset, lance.LanceDataset) else None
    if inspect.iscoroutinefunction(dataset.to_lance):
        raise InvalidArgumentError("The table is asynchronous; pass `await table.to_lance()`.")
    with storage.guarded("open the LanceDB table as a Lance dataset", None):
        return dataset.to_lance()


def latest_copy(dataset: object) -> lance.LanceDataset | None:
    """Return a copy of the caller's open dataset or table, at the latest version; else None."""
    try:
        handle = handle_of(dataset)
    except StorageError:  # the table's own version was cleaned up
        move_to_latest(dataset)
        handle = handle_of(dataset)
    if handle is not None:
        move_to_latest(handle := plain_copy(handle))
    return handle


def move_to_latest(dataset: object) -> None:
    """Bring an open dataset or a LanceDB table to the latest version."""
    if checkout_latest := getattr(dataset, "checkout_latest", None):
        is_handle = isinstance(dataset, lance.LanceDataset)
        secrets = Access.of_handle(dataset, {}).secrets() if is_handle else None
        with storage.guarded("open the table's latest version", secrets):
            checkout_latest()


def _main_and_branches(uri: str, branches: list[str]) -> list[str]:
    """Return `uri`, which may be a branch's, then the URIs of main and the other branches."""
    address, mark, query = uri.partition("?") if "://" in uri else (uri, "", "")
    stems = (address.rstrip("/").removesuffix(f"/tree/{branch}") for branch in branches)
    main = min(stems, key=len, default=address) + mark + query
    others = (storage.joined(main, f"tree/{branch}") for branch in branches)
    return list(dict.fromkeys([uri, main, *others]))


def _absolute(uri: str) -> str:
    # Lance resolves ".." as text, so pages must be looked for in the same place.
    path = storage.local_path(uri)
    return uri if path is None else os.path.normpath(path)
