"""Environment settings, read when they are used."""

from __future__ import annotations

import os
from collections.abc import Sequence

from lance_cuvs.arguments import one_of


def choice(name: str, choices: Sequence[str]) -> str:
    """The first of `choices` unless the variable names another."""
    return one_of(name, os.environ.get(name) or choices[0], choices)
