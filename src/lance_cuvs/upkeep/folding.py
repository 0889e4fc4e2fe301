"""Which segments an update rewrites along with the new rows.

Each segment adds to the cost of every search, and each rewrite to the cost of one update. So an
index usually has a large segment and a small one, and a third only while updates are tiny.
"""

from __future__ import annotations

from collections.abc import Mapping

from lance_cuvs.upkeep.index import MAX_SEGMENTS

_SECOND_RATIO = 32
"""The second segment is rewritten by an update at least a 32nd of its size."""
_LARGEST_RATIO = 8


def segments_to_fold(rows: Mapping[str, int], worn: set[str], new_rows: int) -> set[str]:
    """`rows` are each segment's live rows. Those `worn` are rewritten whatever their size."""
    kept = sorted(rows.keys() - worn, key=lambda uuid: (-rows[uuid], uuid))
    carried = new_rows + sum(rows[uuid] for uuid in worn)
    while kept and _folds(len(kept), rows[kept[-1]], carried, new_rows):
        carried += rows[kept.pop()]
    return rows.keys() - set(kept)


def _folds(place: int, rows: int, carried: int, new_rows: int) -> bool:
    """Whether the smallest segment left, the `place`-th by size, joins the rows `carried`."""
    if place >= MAX_SEGMENTS:
        return True
    if place > 1:
        return rows <= _SECOND_RATIO * carried
    # By then, rewriting the small segment at each update has cost as much as this will.
    has_paid = carried**2 >= 2 * new_rows * rows
    return has_paid and rows <= _LARGEST_RATIO * carried
