"""All that we use of pylance beyond its documented API: private names, and the text of errors.

tests/lance_io/test_internals.py has a test for each, so that a new release names what it changed.
"""

from __future__ import annotations

import copy
import re
from pathlib import Path
from typing import Any, NamedTuple

import lance
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.lance_io import protobuf

_WRITER = re.compile(rb"\x6a.\x0a\x05lance\x12.(\d+)\.(\d+)\.(\d+)", re.S)


class Namespace(NamedTuple):
    """The catalog that a table was opened through, and that renews its credentials."""

    client: Any
    table_id: list[str]
    manages_versions: bool


def namespace_of(dataset: lance.LanceDataset) -> Namespace | None:
    if dataset._namespace_client is None:
        return None
    manages_versions = dataset._namespace_client_managed_versioning
    return Namespace(dataset._namespace_client, dataset._table_id, manages_versions)


def base_store_params(dataset: lance.LanceDataset) -> dict[str, dict[str, str]] | None:
    """Return the storage options of the dataset's other bases, by path."""
    return dataset._base_store_params


def open_dataset(
    uri: str, version: int | None, namespace: Namespace | None, **options: Any
) -> lance.LanceDataset:
    """Open a dataset at a URI, with its namespace if it has one.

    `lance.dataset` takes a namespace only in place of a URI, and so reaches no branch.
    """
    if namespace is None:
        return lance.dataset(uri, version=version, **options)
    return lance.LanceDataset(
        uri,
        version,
        namespace_client=namespace.client,
        table_id=namespace.table_id,
        namespace_client_managed_versioning=namespace.manages_versions,
        **options,
    )


def plain_copy(dataset: lance.LanceDataset) -> lance.LanceDataset:
    """A handle that stays at this version, and whose scans have no default filter or limit."""
    handle = copy.copy(dataset)
    handle._default_scan_options = None
    return handle


def committed_ns(dataset: lance.LanceDataset) -> int:
    """Return the version's commit time, which tells apart datasets of one path and version."""
    # The public `versions()` reads every manifest, and rounds to local time.
    return int(dataset._ds.current_version()["timestamp"])


def writer_version(dataset: lance.LanceDataset) -> tuple[int, ...] | None:
    """The release of Lance that wrote this version, as field 13 of its manifest has it."""
    found = _WRITER.findall(dataset._ds.serialized_manifest())
    return tuple(map(int, found[-1])) if found else None


def index_section_offset(dataset: lance.LanceDataset) -> int | None:
    """Where this version's manifest file lists its indexes, as field 6 of the manifest has it."""
    found = protobuf.parsed(dataset._ds.serialized_manifest()).get(6)
    return None if found is None else protobuf.integers(found)[0]


def file_name(file: lance.fragment.DataFile) -> str:
    """Return a data file's `path`. That property defines a class each time, which is slow."""
    return str(file._path)


def take_by_row_id(
    dataset: lance.LanceDataset, row_ids: NDArray[np.uint64], columns: list[str]
) -> pa.Table:
    """Fetch rows by id, leaving out those that no longer exist."""
    return dataset._take_rows(row_ids.tolist(), columns)


def precomputed_codes(data_folder: Path) -> dict[str, Any]:
    """The arguments by which `create_index` reads its codes from another dataset."""
    # Lance needs the list but ignores its content, and cuts a final "data" off the path.
    return {"precomputed_shuffle_buffers": [], "precomputed_shuffle_buffers_path": str(data_folder)}


def is_failure(error: BaseException) -> bool:
    """Whether Lance may report I/O by this error. A Rust panic's class cannot be imported."""
    kinds = OSError | ValueError | RuntimeError | pa.ArrowException
    return isinstance(error, kinds) or type(error).__name__ == "PanicException"


def is_interruption(error: BaseException) -> bool:
    """Whether the error is a Ctrl-C that a scan caught and reported as an error of its own."""
    return bool(re.search(r"External error: KeyboardInterrupt:\s*$", str(error)))


def is_missing_dataset(error: Exception) -> bool:
    pattern = "Dataset at path .* was not found"
    return isinstance(error, ValueError) and bool(re.match(pattern, str(error)))
