"""Reporting a failure of Lance or the operating system as a `StorageError` without secrets."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lance_cuvs.lance_io import internals
from lance_cuvs.runtime.errors import LanceCuvsError, StorageError
from lance_cuvs.runtime.secrets import Options, redacted


@contextmanager
def guarded(doing: str, options: Options | Callable[[], Options]) -> Iterator[None]:
    """Turn a failure of Lance or the OS into "Could not {doing}: ...", a `StorageError`.

    The secrets in `options` are hidden. Pass a function if they can change meanwhile.
    """
    try:
        yield
    except LanceCuvsError:
        raise
    except BaseException as error:
        if not internals.is_failure(error):
            raise
        if internals.is_interruption(error):
            raise KeyboardInterrupt from None
        secrets = options() if callable(options) else options
        # S3's own word for the cause comes last, after a thousand characters of Lance's.
        code = re.search(r"<Code>(\w+)</Code>", str(error))
        cause = f" (the store says {code[1]})" if code else ""
        failure = StorageError(redacted(f"Could not {doing}{cause}: {error}", secrets))
        failure.errno = getattr(error, "errno", None)
        try:
            raise failure from None
        finally:
            # `from None` only hides the original, whose text may hold a credential.
            failure.__context__ = None
