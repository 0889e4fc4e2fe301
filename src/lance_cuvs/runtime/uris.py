"""Paths and URIs as users write them, and as we show and record them."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from lance_cuvs.runtime.errors import InvalidArgumentError

Uri = str | os.PathLike[str]

_FILE_URI = re.compile(r"file(?:[+-][a-z-]+)?:(?://(?:localhost)?)?(/.*)", re.I | re.S)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.I)
_COLLAPSED_URL = re.compile(r"(s3|s3\+ddb|gs|az|abfss|oss|hf|https?):/[^/]", re.I)
_USER_INFO = re.compile(r"([a-z][a-z0-9+.-]*)://([^\s@/]*(?::[^\s@]*)?)@", re.I)
_QUERY = re.compile(r"(://[^\s?]*)\?([^\s\"')]*)")
_AZURE_SCHEMES = ("az", "azure", "abfs", "abfss", "adl")
_ADDRESS_KEYS = ("ddbTableName",)
"""The only query parameters by which Lance finds a dataset. Any other may be a secret."""


def local_path(uri: Uri) -> Path | None:
    """The absolute path that `uri` spells, links not followed; None for an object store."""
    text = _text(uri)
    if found := _FILE_URI.fullmatch(text):
        return Path(unquote(found[1]))
    if _URL.match(text):
        return None
    if _COLLAPSED_URL.match(text):
        raise InvalidArgumentError(
            f"{shown(text.replace(':/', '://', 1))} has lost a slash, as a URI does inside a "
            "Path; pass it as a str."
        )
    return Path(os.path.expanduser(text)).absolute()


def joined(uri: Uri, name: str) -> str:
    """The place of `name` inside `uri`, whose query stays at the end."""
    if (path := local_path(uri)) is not None:
        return str(path / name)
    parts = urlsplit(_text(uri), allow_fragments=False)
    return parts._replace(path=f"{parts.path.rstrip('/')}/{name}").geturl()


def shown(uri: Uri) -> str:
    """`uri` without credentials, for messages and for files that we write."""
    text = _text(uri)
    if not _URL.match(text) or _FILE_URI.fullmatch(text):
        return text
    address, _, query = _USER_INFO.sub(_without_user, text).partition("?")
    return address + _public_part(query)


def canonical(uri: Uri) -> str:
    """One spelling for each place, valid from any working directory, without credentials."""
    if (path := local_path(uri)) is not None:
        return os.path.realpath(path)
    address, mark, query = shown(uri).partition("?")
    return address.rstrip("/") + mark + query


def is_recorded_as(uri: Uri, recorded: str) -> bool:
    """Whether a location `recorded` in a file is `uri`. Format 1 may omit query or container."""
    whole = canonical(uri)
    if local_path(uri) is not None:
        return recorded == whole
    address = whole.partition("?")[0]
    return recorded in (whole, address, _USER_INFO.sub(r"\1://", address))


def without_credentials(text: str) -> str:
    """Remove the credentials from every URL in a message."""
    text = _USER_INFO.sub(_without_user, text)
    return _QUERY.sub(lambda found: found[1] + _public_part(found[2]), text)


def _without_user(found: re.Match[str]) -> str:
    scheme, user = found.groups()
    is_container = scheme.lower() in _AZURE_SCHEMES and re.fullmatch(r"\$?[a-z0-9-]+", user)
    return found[0] if is_container else f"{scheme}://"


def _public_part(query: str) -> str:
    kept = [pair for pair in query.split("&") if pair.partition("=")[0] in _ADDRESS_KEYS]
    return "?" + "&".join(kept) if kept else ""


def _text(uri: Uri) -> str:
    text = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise InvalidArgumentError(f"{uri!r} is not a location; pass a path or a URI.")
    return text


def require_writable(directory: Path) -> None:
    nearest = next(each for each in (directory, *directory.parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InvalidArgumentError(f"{nearest} is no directory that you can write to; choose one.")
