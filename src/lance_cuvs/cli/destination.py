"""Refusing a bad `--output` before any time is spent on training."""

from lance_cuvs.artifact.overlap import refuse_overlap
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.errors import InvalidArgumentError, InvalidModelError


def check_model_file(uri: str, source: Source, options: storage.Options, overwrite: bool) -> None:
    refuse_overlap(uri, source.uri)
    shown = storage.shown(uri)
    if (path := storage.local_path(uri)) is not None:
        if path.is_dir():
            raise InvalidArgumentError(f"{shown} is a directory; name a file for the model.")
        storage.require_writable(path.parent)
    if not (stored := storage.read_file(uri, options)):
        return
    try:
        IvfTrainingOutput.from_bytes(stored, shown)
    except InvalidModelError:
        raise InvalidArgumentError(
            f"{shown} exists and is not a model that we can read, so it is never replaced; "
            "choose another file."
        ) from None
    if not overwrite:
        raise InvalidArgumentError(f"{shown} holds a model; pass --overwrite to replace it.")
