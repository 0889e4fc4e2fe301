"""Everything that the library raises, warns of or logs on purpose."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("lance_cuvs")
"""The library's logger. It gets each stage and decision, at level INFO."""
NOTICE = {"is_notice": True}
"""The `extra` of a record that the command shows even without `--verbose`."""


class LanceCuvsError(Exception):
    """The base of every error of this library."""


class InvalidInputError(LanceCuvsError, ValueError):
    """The caller has to change something; the message gives the value and the remedy."""


class InvalidArgumentError(InvalidInputError):
    """An argument or an environment setting is not acceptable."""


class UsageError(InvalidArgumentError):
    """Arguments were given that do not go together."""


class NoIndexError(InvalidArgumentError):
    """The dataset has no vector index, or none of that name or column."""


class InvalidColumnError(InvalidInputError):
    """The column is missing, or does not hold vectors that Lance can index."""


class InvalidDataError(InvalidInputError):
    """The rows cannot be trained on or encoded."""

    def __init__(self, *args: object, is_too_few_rows: bool = False) -> None:
        super().__init__(*args)
        self.is_too_few_rows = is_too_few_rows


class InvalidModelError(InvalidInputError):
    """A model is malformed, damaged, too new, or does not fit the vectors."""


class InvalidArtifactError(InvalidInputError):
    """An artifact is absent, unfinished, damaged or too new."""


class ArtifactConflictError(InvalidInputError):
    """`artifact_uri` holds something else, overlaps a dataset, or is in use by another build."""


class InvalidSegmentError(InvalidInputError):
    """A segment cannot be committed to this dataset, or cannot be discarded."""


class StaleDatasetError(InvalidSegmentError):
    """The handle is too stale to commit the segment; call `checkout_latest()`, and try again."""


class MemoryLimitError(InvalidInputError):
    """The job cannot be made to fit the memory that it is allowed."""


class RecallError(LanceCuvsError):
    """A new index was not committed, because its measured `recall` is below `min_recall`."""

    def __init__(self, *args: object, recall: float | None = None) -> None:
        super().__init__(*args)
        self.recall = recall


class StorageError(LanceCuvsError, OSError):
    """Reading or writing failed."""


class DeviceError(LanceCuvsError, RuntimeError):
    """A GPU, its driver or a worker failed during a job."""


class BackendUnavailableError(LanceCuvsError, RuntimeError):
    """A backend cannot run here, or cannot take this job.

    `reason` is one of the stable codes that also appear as a report's `fallback_reason`.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


class LanceCuvsWarning(UserWarning):
    """The base of every warning of this library."""


class FallbackWarning(LanceCuvsWarning):
    """`backend="auto"` found no GPU that it could use, and ran on the CPU."""


class QualityWarning(LanceCuvsWarning):
    """The result is correct, but will probably make a poor index."""


class ExistingIndexWarning(LanceCuvsWarning):
    """The column has an index that the new one will not replace, or differs from."""


class StaleSourceWarning(LanceCuvsWarning):
    """The source dataset has versions newer than the one that was encoded."""


def warn(category: type[LanceCuvsWarning], *messages: str) -> None:
    """Issue warnings that point at the line which called the library, from any depth inside it."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("lance_cuvs."):
        frame, level = frame.f_back, level + 1
    for message in messages:
        warnings.warn(message, category, stacklevel=level)


@contextmanager
def if_interrupted(note: str) -> Iterator[None]:
    """Add a note to a `KeyboardInterrupt`, saying what was kept and what to do next."""
    try:
        yield
    except KeyboardInterrupt as error:
        error.add_note(note)
        raise
