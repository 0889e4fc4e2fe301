"""What the `progress` argument means."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from lance_cuvs.backends.contract import Progress
from lance_cuvs.errors import InvalidArgumentError


@contextmanager
def reporting(progress: Progress | bool | None) -> Iterator[Progress]:
    if progress is None or progress is False:
        yield lambda stage, done, total: None
    elif callable(progress):
        yield progress
    else:
        raise InvalidArgumentError(
            f"progress={progress!r} must be True, None or a function of (stage, done, total)."
        )
