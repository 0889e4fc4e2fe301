"""Checks of single arguments, made before any data is read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from lance_cuvs.runtime.errors import InvalidArgumentError

MAX_DIMENSION = 65_536
MAX_PARTITIONS = 1 << 22


def one_of(name: str, value: object, choices: Sequence[str]) -> str:
    """Return the choice that `value` spells, in any letter case."""
    for choice in choices:
        if isinstance(value, str) and value.strip().lower() == choice.lower():
            return choice
    raise InvalidArgumentError(
        f"{name}={value!r} is not supported; use one of {', '.join(choices)}."
    )


def boolean(name: str, value: object) -> bool:
    """Return `value` as a bool. Text such as "false" is refused, as it would count as true."""
    if not isinstance(value, bool | np.bool_ | Integral) or value not in (0, 1):
        raise InvalidArgumentError(f"{name}={value!r} must be True or False.")
    return bool(value)


def whole_number(name: str, value: object, *, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InvalidArgumentError(f"{name}={value!r} must be a whole number, at least {least}.")
    if most is not None and int(value) > most:
        raise InvalidArgumentError(f"{name}={value!r} is past the limit; use at most {most:,}.")
    return int(value)


def one_or_several(name: str, values: object, noun: str) -> list[object]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    if not (given := list(values)):
        raise InvalidArgumentError(f"{name} is empty; pass at least one {noun}.")
    return given


def optional_number(
    name: str, value: object, *, least: int = 1, most: int | None = None
) -> int | None:
    return None if value is None else whole_number(name, value, least=least, most=most)


def share(name: str, value: Any) -> float:
    """Return `value` as a recall or another share, or raise unless it is above 0 and at most 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or value <= 0 or not value <= 1:
        raise InvalidArgumentError(f"{name}={value!r} must be above 0 and at most 1, such as 0.9.")
    return float(value)
