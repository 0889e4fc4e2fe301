"""Naming tables through a catalog, and finding every vector column for `--all`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

import lance_cuvs
from lance_cuvs.cli.options import as_dict, option, pairs
from lance_cuvs.cli.results import Job, Outcome, Result, Subject, skipped
from lance_cuvs.runtime.errors import InvalidArgumentError, InvalidColumnError, UsageError
from lance_cuvs.runtime.uris import shown

if TYPE_CHECKING:
    from lance_cuvs import Catalog, ColumnDescription

Named = Annotated[
    str | None,
    Argument(
        metavar="DATASET",
        help="A table's path or URI, or its name in --namespace. With --all: a database, or a "
        "namespace, by default the top one.",
        show_default=False,
    ),
]
All = Annotated[
    bool, Option("--all", help="Every vector column of every table. A failure stops no other.")
]


@dataclass
class Namespace:
    """The options that name a catalog."""

    namespace: Annotated[
        str | None,
        option("IMPL", "Name tables as team.docs, in a catalog: dir, rest, or a class's path."),
    ] = None
    namespace_options: Annotated[
        list[str] | None,
        option(
            "KEY=VALUE",
            "For the catalog, such as root=s3://lake or uri=URL; repeatable.",
            "--namespace-option",
            callback=pairs,
        ),
    ] = None

    def catalog(self, storage_options: dict[str, str]) -> "Catalog | None":
        if self.namespace is None:
            if self.namespace_options:
                raise UsageError("--namespace-option needs --namespace.")
            return None
        options = as_dict(self.namespace_options or [])
        return lance_cuvs.Catalog(self.namespace, options, storage_options=storage_options)

    def table(self, name: str | None, storage_options: dict[str, str]) -> "Table":
        return _table(self.catalog(storage_options), name, storage_options)


class Table(NamedTuple):
    dataset: Any
    """A path or URI, or the dataset that a catalog opened."""
    storage_options: dict[str, str] | None = None
    """None for an open dataset, where they would displace its catalog's credentials."""

    @property
    def uri(self) -> str:
        return str(getattr(self.dataset, "uri", self.dataset))


def _table(catalog: "Catalog | None", name: str | None, storage_options: dict[str, str]) -> Table:
    if name is None:
        raise UsageError("Name a table as DATASET, or with --all a database or a catalog.")
    if catalog is None:
        return Table(name, storage_options)
    if (dataset := catalog.open(name)) is None:
        raise InvalidArgumentError(f"The table {name!r} is declared, but has no data yet.")
    return Table(dataset)


class Found(NamedTuple):
    """A vector index, or a vector column that has none."""

    table: Table
    subject: Subject
    column: "ColumnDescription"


def refuse_with_all(arguments: Mapping[str, object]) -> None:
    """Refuse those of these options that were given, as they cannot suit every table."""
    for flag, value in arguments.items():
        if value is not None:
            raise UsageError(f"{flag} is for one table, so leave out either it or --all.")


@dataclass(frozen=True)
class Sweep:
    """Finds the jobs of `--all`. A table is opened only when its turn comes."""

    work: Callable[[Found], Result]
    key: str
    """The JSON key that is `none` for a table or a column that is passed over."""
    column: str | None

    def jobs(self, name: str | None, namespace: Namespace, options: dict[str, str]) -> Outcome:
        if (given := namespace.catalog(options)) is not None:
            catalog, top = given, name or ""
        elif name is not None:
            catalog, top = lance_cuvs.Catalog("dir", {"root": name}, storage_options=options), ""
        else:
            raise UsageError("--all needs a database's path or URI, or --namespace.")
        if jobs := self._in_namespace(catalog, top):
            return jobs
        place = shown(name) if name else "the catalog"
        try:  # it may be a single table
            columns = self._in_table(place, _table(given, name, options))
        except InvalidArgumentError:
            raise InvalidArgumentError(f"There are no tables in {place}.") from None
        return [Job(Subject(place), lambda: columns)]

    def _in_namespace(self, catalog: "Catalog", name: str) -> list[Job]:
        tables, children = catalog.tables(name), catalog.namespaces(name)
        return [
            *(Job(Subject(each), partial(self._open, catalog, each)) for each in tables),
            *(Job(Subject(each), partial(self._in_namespace, catalog, each)) for each in children),
        ]

    def _open(self, catalog: "Catalog", name: str) -> Outcome:
        if (dataset := catalog.open(name)) is None:
            return [] if self.column else skipped(self.key, "the table has no data yet.")
        return self._in_table(name, Table(dataset))

    def _in_table(self, name: str, table: Table) -> Outcome:
        columns = lance_cuvs.describe_columns(table.dataset, storage_options=table.storage_options)
        if self.column is not None:
            exact = [each for each in columns if each.column == self.column]
            columns = exact or [c for c in columns if c.column.lower() == self.column.lower()]
        elif not columns:
            return skipped(self.key, "the table has no vector column.")
        found = (
            Found(table, Subject(name, each.column, index), each)
            for each in columns
            for index in list[str | None](each.indexes) or [None]
        )
        return [Job(each.subject, partial(self._take, each)) for each in found]

    def _take(self, found: Found) -> Result:
        fault = found.column.fault
        if fault is None or found.column.indexes:
            return self.work(found)
        if self.column is not None:
            raise InvalidColumnError(fault)
        # Such lists may not be meant as vectors, so they must not fail every night.
        return skipped(self.key, f"it cannot be indexed as it is. {fault}")
