"""Refusing to rewrite an index whose manifest entries have fields that we do not know.

pylance shows only a part of each entry, and leaves out an index that is too new for it. So the
entries are read from the manifest's file.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from lance_cuvs.lance_io import protobuf
from lance_cuvs.lance_io.internals import index_section_offset
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.runtime.errors import InvalidSegmentError

_NEWEST_INDEX_VERSION = 3
# Field numbers in Lance's messages `IndexMetadata` and `Any`.
_COLUMNS, _NAME, _DETAILS, _INDEX_VERSION, _LAST_KNOWN = 2, 3, 6, 7, 10
_ANY_VALUE = 2
_DESCRIBED = {11: "covering columns", 12: "a clustering", 13: "metadata"}
_KNOWN_DETAILS: Mapping[int, set[int] | None] = {
    1: None, 2: None, 3: {1, 2, 3}, 4: {1, 2}, 5: {1}, 6: {1, 2}, 8: set(), 9: None,
}  # fmt: skip
"""The fields of `VectorIndexDetails`, and for each message among them its own fields."""


def require_known_entries(snapshot: Snapshot, name: str, field_id: int) -> None:
    """Refuse to update or replace an index whose entries have what a new one would lose.

    A column with an index that pylance hides is refused too: a new index would stand beside it
    unnoticed, and newer readers would go on searching the old one.
    """
    for entry in _entries(snapshot):
        own_name = bytes(entry.get(_NAME, b"")).decode()
        is_of_the_column = protobuf.integers(entry.get(_COLUMNS, b""))[:1] == [field_id]
        is_hidden = is_of_the_column and _index_version(entry) > _NEWEST_INDEX_VERSION
        if (own_name == name or is_hidden) and (unknown := next(_unknown_in(entry), None)):
            raise InvalidSegmentError(
                f"The index {own_name!r} has {unknown}, which lance-cuvs does not know and would "
                "lose. Keep it up with the program that built it, or upgrade lance-cuvs; or call "
                f"dataset.drop_index({own_name!r}) to build one without."
            )


def _index_version(entry: Mapping[int, memoryview]) -> int:
    return max(protobuf.integers(entry.get(_INDEX_VERSION, b"")), default=0)


def _entries(snapshot: Snapshot) -> list[dict[int, memoryview]]:
    with snapshot.reading("the indexes of "):
        if (offset := index_section_offset(snapshot.dataset)) is None:
            return []
        folder, name = snapshot.folder("_versions"), f"{2**64 - 1 - snapshot.version:020}.manifest"
        if folder.size(name) is None:  # a table by an older release counts upwards
            name = f"{snapshot.version}.manifest"
        length = int.from_bytes(folder.read_range(name, offset, 4), "little")
        section = folder.read_range(name, offset + 4, length) if length else b""
        return [protobuf.parsed(each) for number, each in protobuf.fields(section) if number == 1]


def _unknown_in(entry: Mapping[int, memoryview]) -> Iterator[str]:
    for number in entry:
        if number > _LAST_KNOWN:
            yield _DESCRIBED.get(number, f"field {number} in its manifest entry")
    if len(protobuf.integers(entry.get(_COLUMNS, b""))) > 1:
        yield "several columns"
    if (version := _index_version(entry)) > _NEWEST_INDEX_VERSION:
        yield f"version {version} of Lance's index format"
    details = protobuf.parsed(entry.get(_DETAILS, b"")).get(_ANY_VALUE, b"")
    for number, value in protobuf.fields(details):
        if number not in _KNOWN_DETAILS:
            yield f"field {number} in its details"
        elif (known := _KNOWN_DETAILS[number]) is not None:
            for inner in protobuf.parsed(value).keys() - known:
                yield f"field {number}.{inner} in its details"
