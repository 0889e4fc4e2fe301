"""Whether an index's `target_partition_size` is the user's choice, which a rebuild then keeps.

Every entry of ours has a target, so a hint tells a chosen one from the mean of a build.
"""

from __future__ import annotations

from collections.abc import Mapping

from lance_cuvs.segment.age import Age

_HINT = "lance_cuvs.partition_size_is_chosen"


def as_hints(*, is_chosen: bool) -> dict[str, str]:
    return {_HINT: str(is_chosen).lower()}


def is_chosen(hints: Mapping[str, str]) -> bool | None:
    """None for an index without the hint, such as one that Lance built."""
    return hints[_HINT] == "true" if _HINT in hints else None


def seems_chosen(target: int, age: Age, default_partitions: int) -> bool:
    """Whether the partitions follow from the target, and are not those of the default."""
    return default_partitions != age.trained_partitions == max(age.trained_rows // target, 1)
