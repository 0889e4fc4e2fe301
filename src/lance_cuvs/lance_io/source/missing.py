"""What to tell a user whose path holds no Lance dataset."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source.access import Access
from lance_cuvs.runtime.errors import InvalidArgumentError, LanceCuvsError

TABLE_SUFFIX = ".lance"
_MOST_LISTED = 10
_FROM_NUMPY = (
    "import lance, numpy, pyarrow; v = numpy.load({source!r}); lance.write_dataset(pyarrow.table("
    "{{'vector': pyarrow.FixedSizeListArray.from_arrays(v.ravel(), v.shape[1])}}), {target!r})"
)
_FROM_ARROW = (
    "import lance, pyarrow.dataset; lance.write_dataset(pyarrow.dataset.dataset({source!r}, "
    "format={format!r}), {target!r})"
)
_ARROW_FORMATS = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".jsonl": "json",
}


def no_dataset(uri: str, access: Access) -> InvalidArgumentError:
    shown = storage.shown(uri)
    if code := _conversion(uri):
        return InvalidArgumentError(f"{shown} is not a Lance dataset; convert it in Python: {code}")
    if os.path.isfile(uri):
        return InvalidArgumentError(
            f"{shown} is a file, and not a Lance dataset, which is a directory; write one with "
            "lance.write_dataset."
        )
    remedy = "pass the directory that holds its _versions folder"
    parent, _, name = storage.canonical(uri).rpartition("/")
    if tables := tables_in(uri, access):
        remedy = (
            "it is a database, so use `lance-cuvs index --all`, or pass one of its tables: "
            + _listed(uri, tables)
        )
    elif tables := tables_in(parent or "/", access):
        meant = [each for each in tables if each.lower() == f"{name}{TABLE_SUFFIX}".lower()]
        remedy = f"pass a table that lies beside it: {_listed(parent or '/', meant or tables)}"
    return InvalidArgumentError(f"There is no Lance dataset at {shown}; {remedy}.")


def _conversion(uri: str) -> str | None:
    """Return Python code that converts a local file or folder to a dataset beside it, if any."""
    path = Path(uri)
    if not (path.is_absolute() and os.path.exists(path)):
        return None
    names = {"source": uri, "target": os.path.splitext(uri)[0] + TABLE_SUFFIX}
    if path.suffix.lower() == ".npy":
        return _FROM_NUMPY.format(**names)
    if path.is_file():
        kind = _ARROW_FORMATS.get(path.suffix.lower())
    elif any(path.glob(f"*{TABLE_SUFFIX}")):
        kind = None
    else:
        kind = "parquet" if any(path.glob("*.parquet")) else None
    return kind and _FROM_ARROW.format(**names, format=kind)


def tables_in(uri: str, access: Access) -> list[str]:
    """Return the names of a database's table folders; none if it cannot be listed."""
    with suppress(LanceCuvsError), storage.guarded("list tables", access.secrets):
        names = access.folder(uri).subfolders()
        return sorted(name for name in names if name.endswith(TABLE_SUFFIX))
    return []


def _listed(folder: str, tables: list[str]) -> str:
    paths = [storage.shown(storage.joined(folder, name)) for name in tables[:_MOST_LISTED]]
    more = len(tables) - len(paths)
    return ", ".join(paths) + (f" and {more:,} more" if more else "")
