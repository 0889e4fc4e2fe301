"""Files on a local disk or an object store, and failures that give away no secret."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pyarrow as pa
from lance.file import LanceFileReader, LanceFileSession

from lance_cuvs.errors import InvalidArgumentError, LanceCuvsError, StorageError

Uri = str | os.PathLike[str]
Options = Mapping[str, str] | None

_FILE_URI = re.compile(r"file(?:[+-][a-z-]+)?:(?://(?:localhost)?)?(/.*)", re.I | re.S)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.I)
_COLLAPSED_URL = re.compile(r"(s3|s3\+ddb|gs|az|abfss|oss|hf|https?):/[^/]", re.I)
# In abfss://container@account, what looks like a user is part of the address.
_USER_INFO = re.compile(r"(?<!abfss)://[^\s@/]*(?::[^\s@]*)?@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s\"')]*")
_SECRET_NAME = re.compile(r"key|secret|token|password|credential|signature|sas|auth|service_acc")
_CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "OSS_", "HF_")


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


def shown(uri: Uri) -> str:
    """`uri` without credentials, for messages and for files that we write."""
    text = _text(uri)
    if _URL.match(text) and not _FILE_URI.fullmatch(text):
        return _USER_INFO.sub("://", text).partition("?")[0]
    return text


def canonical(uri: Uri) -> str:
    """One spelling for each place, valid from any working directory, without credentials."""
    path = local_path(uri)
    return shown(uri).rstrip("/") if path is None else os.path.realpath(path)


def redacted(text: str, options: Options) -> str:
    """`text` without the credentials in `options`, in the environment or in any URL."""
    cloud = [each for each in os.environ.items() if each[0].startswith(_CLOUD_VARIABLES)]
    hidden = {
        str(value)
        for name, value in (*(options or {}).items(), *cloud)
        if _SECRET_NAME.search(str(name).lower()) and str(value).lower() not in ("true", "false")
    }
    text = _QUERY.sub(r"\1", _USER_INFO.sub("://", text))
    for secret in sorted(filter(None, hidden), key=len, reverse=True):
        text = text.replace(secret, "***").replace(quote(secret, safe=""), "***")
    return text


@contextmanager
def guarded(doing: str, options: Options) -> Iterator[None]:
    """Turn a failure of Lance or the OS into "Could not {doing}: ...", a `StorageError`."""
    try:
        yield
    except LanceCuvsError:
        raise
    except BaseException as error:
        # Lance reports I/O as any of these. The class of a Rust panic cannot be imported.
        expected = OSError | ValueError | RuntimeError | pa.ArrowException
        if not isinstance(error, expected) and type(error).__name__ != "PanicException":
            raise
        failure = StorageError(redacted(f"Could not {doing}: {error}", options))
        failure.errno = getattr(error, "errno", None)
        try:
            raise failure from None
        finally:
            # `from None` only hides the original, whose text may hold a credential.
            failure.__context__ = None


def read_file(uri: Uri, options: Options) -> bytes | None:
    """The content of a file, or None if there is none."""
    with guarded(f"read {shown(uri)}", options):
        folder, name = _parent_and_name(uri, options)
        return folder.read(name)


def write_file(uri: Uri, data: bytes, options: Options) -> None:
    """Create or replace a file in one step, making its parents."""
    with guarded(f"write {shown(uri)}", options):
        folder, name = _parent_and_name(uri, options)
        with folder.staged(name) as path:
            path.write_bytes(data)
            sync(path)


def require_writable(directory: Path) -> None:
    nearest = next(each for each in (directory, *directory.parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InvalidArgumentError(f"{nearest} is no directory that you can write to; choose one.")


def sync(path: Path) -> None:
    """Wait until a local file, or the entries of a directory, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LocalFolder:
    """Files under a directory, by relative name. Callers wrap its methods in `guarded`."""

    def __init__(self, root: Path, staging: str = "") -> None:
        self.root = root
        self._staging = root / staging

    def names(self, under: str = "") -> Iterator[str]:
        """Every file, lazily. A link counts as a file and is never followed."""
        try:
            entries = list(os.scandir(self.root / under))
        except FileNotFoundError:
            return
        for entry in entries:
            name = f"{under}/{entry.name}" if under else entry.name
            if entry.is_dir(follow_symlinks=False):
                yield from self.names(name)
            else:
                yield name

    def size(self, name: str) -> int | None:
        path = self.root / name
        return path.stat().st_size if path.is_file() else None

    def read(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        with open(self.root / name, "rb") as file:
            file.seek(offset)
            return file.read(length)

    def open_reader(self, name: str, columns: list[str] | None = None) -> LanceFileReader:
        return LanceFileReader(str(self.root / name), columns=columns)

    def copy_out(self, name: str, path: Path) -> None:
        shutil.copyfile(self.root / name, path)

    def delete(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    @contextmanager
    def staged(self, name: str) -> Iterator[Path]:
        """Lend a local path to write; on success the file becomes `name`, in one step."""
        self._staging.mkdir(parents=True, exist_ok=True)
        path, target = self._staging / f".tmp{secrets.token_hex(8)}", self.root / name
        try:
            yield path
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        finally:
            path.unlink(missing_ok=True)


class RemoteFolder:
    """The same under a prefix of an object store, reached through Lance's own client."""

    def __init__(self, uri: str, options: Options) -> None:
        if uri.lower().startswith("memory:") or "#" in uri:
            raise InvalidArgumentError(
                f"Files cannot be kept at {shown(uri)}; use a local path or an object store, "
                "and spell a '#' in a URI as '%23'."
            )
        self._session = LanceFileSession(uri, storage_options=dict(options or {}))

    def names(self, under: str = "") -> Iterator[str]:
        yield from self._session.list(under or None)

    def size(self, name: str) -> int | None:
        return self._session.size(name) if self._session.contains(name) else None

    def read(self, name: str) -> bytes | None:
        # One request for the content: a size and then a range could straddle a replacement.
        with tempfile.TemporaryDirectory() as scratch:
            try:
                self.copy_out(name, Path(scratch, "file"))
            except OSError:
                if self._session.contains(name):
                    raise
                return None
            return Path(scratch, "file").read_bytes()

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        return self._session.read_range(name, offset, length)

    def open_reader(self, name: str, columns: list[str] | None = None) -> LanceFileReader:
        return self._session.open_reader(name, columns)

    def copy_out(self, name: str, path: Path) -> None:
        self._session.download_file(name, path)

    def delete(self, name: str) -> None:
        try:
            self._session.delete_file(name)
        except OSError:
            if self._session.contains(name):
                raise

    @contextmanager
    def staged(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch, "file")
            self._session.upload_file(Path(scratch, "file"), name)


Folder = LocalFolder | RemoteFolder


def _text(uri: Uri) -> str:
    text = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise InvalidArgumentError(f"{uri!r} is not a location; pass a path or a URI.")
    return text


def _parent_and_name(uri: Uri, options: Options) -> tuple[Folder, str]:
    if (path := local_path(uri)) is not None:
        path = Path(os.path.realpath(path))
        return LocalFolder(path.parent), path.name
    parts = urlsplit(os.fspath(uri), allow_fragments=False)
    parent, _, name = parts.path.rpartition("/")
    if not name:
        raise InvalidArgumentError(f"{shown(uri)} names no file; add a file name.")
    return RemoteFolder(parts._replace(path=parent).geturl(), options), unquote(name)
