"""`Catalog`: finding and opening the tables of a Lance namespace."""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import lance
import lance_namespace
from lance_namespace import DescribeTableRequest, ListNamespacesRequest, ListTablesRequest

from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.internals import Namespace
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.lance_io.source.access import CATALOG_OPTIONS, Access
from lance_cuvs.lance_io.source.column import quoted
from lance_cuvs.lance_io.source.missing import TABLE_SUFFIX, tables_in
from lance_cuvs.runtime.errors import (
    InvalidArgumentError,
    LanceCuvsError,
    LanceCuvsWarning,
    StorageError,
    warn,
)

_STORAGE = "storage."
"""The prefix that makes a catalog's property a storage option."""


class Catalog:
    """A Lance catalog, or namespace, whose tables have names such as `team.docs`.

    A part of a name that has a dot goes between backticks, as in Lance's column names. A table
    that is opened here uses the catalog's credentials, renews them, and is committed through the
    catalog if that manages its versions.

    Args:
        impl: `dir`, `rest`, or the path of a class, as for `lance_namespace.connect`.
        options: That implementation's properties, such as `root` for `dir`, or `uri` for `rest`.
        storage_options: For the tables' object store. The catalog's own credentials come first.
    """

    def __init__(
        self,
        impl: str,
        options: dict[str, str] | None = None,
        *,
        storage_options: dict[str, str] | None = None,
    ) -> None:
        self._options = options = storage.checked_options(options, "options")
        # Lance uses a catalog's storage properties only for the catalog, not for its tables.
        self._storage_options = storage.checked_options(storage_options) | {
            key.removeprefix(_STORAGE): value
            for key, value in options.items()
            if key.startswith(_STORAGE)
        }
        self._root = None
        if impl == "dir" and "root" in options:
            self._root = options["root"] = _root(options["root"])
            options |= {_STORAGE + key: value for key, value in self._storage_options.items()}
        with self._asking("connect to the catalog"):
            self._client = _connect(impl, options)
        setattr(self._client, CATALOG_OPTIONS, options)

    def tables(self, namespace: str = "") -> list[str]:
        """Return the whole names of the tables directly in a namespace; by default, at the top."""
        try:
            return self._listed("tables", self._client.list_tables, ListTablesRequest, namespace)
        except StorageError as error:
            # Lance's directory catalog lists nothing if one table's folder cannot be read.
            if namespace or not (names := self._folders()):
                raise
            warn(LanceCuvsWarning, f"Only the folders named *{TABLE_SUFFIX} are listed. {error}")
            return [_name([each]) for each in names]

    def namespaces(self, namespace: str = "") -> list[str]:
        """Return the whole names of the namespaces directly in one; by default, at the top."""
        ask = self._client.list_namespaces
        return self._listed("namespaces", ask, ListNamespacesRequest, namespace)

    def open(self, table: str) -> lance.LanceDataset | None:
        """Open a table's latest version. Return None if it was declared, and never written."""
        table_id = _parts(table)
        try:
            found = self._describe(table)
        except InvalidArgumentError:
            # Lance's directory catalog lists, but cannot find, a name that a URL would escape.
            if not (self._root and len(table_id) == 1 and table in self.tables()):
                raise
            folder = table_id[0] + TABLE_SUFFIX
            uri = storage.joined(self._root, folder if self._root[0] == "/" else quote(folder))
            return Snapshot.open(uri, self._storage_options).dataset
        access = Access(
            self._storage_options | (found.storage_options or {}),
            namespace=Namespace(self._client, table_id, found.managed_versioning is True),
        )
        if found.location and (dataset := access.open(found.location, None)) is not None:
            return dataset
        if self._describe(table, check_declared=True).is_only_declared:
            return None
        place = storage.shown(found.location or "no location")
        raise StorageError(f"The catalog has the table {table!r} at {place}, but none is there.")

    def _folders(self) -> list[str]:
        if self._root is None:
            return []
        return [
            name.removesuffix(TABLE_SUFFIX)
            for name in tables_in(self._root, Access(self._storage_options))
        ]

    def _describe(self, table: str, **asked: bool) -> Any:
        with self._asking(f"look up the table {table!r}"):
            try:
                return self._client.describe_table(DescribeTableRequest(id=_parts(table), **asked))
            except (lance_namespace.TableNotFoundError, lance_namespace.NamespaceNotFoundError):
                raise InvalidArgumentError(
                    f"The catalog has no table {table!r}; name one as NAMESPACE.TABLE, with "
                    "backticks around a part that has a dot."
                ) from None

    def _listed(
        self, kind: str, ask: Callable[[Any], Any], request: Any, namespace: str
    ) -> list[str]:
        parent, names, tokens = _parts(namespace), set[str](), [None]
        with self._asking(f"list the {kind} of {repr(namespace) if parent else 'the catalog'}"):
            while True:
                try:
                    page = ask(request(id=parent, page_token=tokens[-1]))
                except lance_namespace.UnsupportedOperationError:
                    if kind == "tables":
                        raise
                    return []  # the catalog is flat
                names.update(getattr(page, kind))
                if not page.page_token:
                    return [_name([*parent, each]) for each in sorted(names)]
                if page.page_token in tokens:
                    raise OSError("it repeats a page of the list")
                tokens.append(page.page_token)

    @contextmanager
    def _asking(self, doing: str) -> Iterator[None]:
        """Report any failure as a `StorageError`: each implementation has errors of its own."""
        with storage.guarded(doing, self._options | self._storage_options):
            try:
                yield
            except LanceCuvsError:
                raise
            except Exception as error:
                raise OSError(str(error) or type(error).__name__) from None


def _connect(impl: str, options: dict[str, str]) -> Any:
    try:
        return lance_namespace.connect(impl, options)
    except ValueError:
        if impl in ("dir", "rest") or "." in impl:
            raise
    raise InvalidArgumentError(
        f"There is no kind of catalog called {impl!r}; name dir, rest, or the class of another, as "
        "in package.module.Class."
    )


def _root(uri: str) -> str:
    if (path := storage.local_path(uri)) is not None:
        return str(path)
    if "?" in uri:  # with `s3+ddb`, commits would go past their lock
        raise InvalidArgumentError(
            f"Lance's directory catalog loses the query of {storage.shown(uri)}; name each table "
            "by its own URI."
        )
    return uri


def _parts(name: str) -> list[str]:
    try:
        (parts,) = csv.reader([name], delimiter=".", quotechar="`", strict=True)
    except csv.Error:
        parts = [""]
    if not all(parts):
        raise InvalidArgumentError(
            f"{name!r} is no name in a catalog; write one as team.docs, or team.`docs.v2`."
        )
    return parts


def _name(parts: Sequence[str]) -> str:
    return ".".join(quoted(part) if set(part) & set(".`\r\n") else part for part in parts)
