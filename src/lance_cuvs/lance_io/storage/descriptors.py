"""Reading and writing through file descriptors."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from numpy.typing import NDArray

_MOST_BYTES = 1 << 30
"""The most for one call. macOS refuses 2 GiB, where Linux only does less."""
_inlets: set[int] = set()


def read_exactly(descriptor: int, position: int, out: NDArray[Any]) -> None:
    rest = out.data.cast("B")
    while rest:
        count = os.preadv(descriptor, [rest[:_MOST_BYTES]], position)
        if count == 0:
            raise OSError(f"The file ends at byte {position:,} or before, which is too soon.")
        rest, position = rest[count:], position + count


def write_exactly(descriptor: int, position: int, content: bytes | memoryview) -> None:
    rest = memoryview(content).cast("B")
    while rest:
        count = os.pwrite(descriptor, rest[:_MOST_BYTES], position)
        rest, position = rest[count:], position + count


@contextmanager
def sole_writer(inlet: int) -> Iterator[BinaryIO]:
    """Open a pipe's writing end. A forked child does not keep it, or the pipe would never end."""
    with open(inlet, "wb") as file:
        _inlets.add(inlet)
        try:
            yield file
            file.flush()
        finally:
            _inlets.discard(inlet)


def _let_go_of_inlets() -> None:
    while _inlets:
        with open(os.devnull, "wb") as nothing:  # the child may yet close the same number
            os.dup2(nothing.fileno(), _inlets.pop(), inheritable=False)


os.register_at_fork(after_in_child=_let_go_of_inlets)
