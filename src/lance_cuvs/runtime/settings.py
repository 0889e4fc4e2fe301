"""Environment settings, read when they are used. An empty one counts as unset."""

from __future__ import annotations

import os
from collections.abc import Sequence

from lance_cuvs.runtime.arguments import one_of, whole_number

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def choice(name: str, choices: Sequence[str]) -> str:
    """Return the choice that an environment variable names, by default the first."""
    return one_of(name, text(name) or choices[0], choices)


def is_on(name: str) -> bool:
    """Whether an environment switch is on, as it is by default."""
    return choice(name, _ON + _OFF) in _ON


def count(name: str, *, most: int | None = None) -> int | None:
    if not (given := text(name)):
        return None
    return whole_number(name, int(given) if given.isdecimal() else given, most=most)
