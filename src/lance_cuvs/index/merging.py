"""Which segments an update rewrites along with the new rows.

Each segment adds to the cost of every search, and each rewrite to the cost of one update. So an
index usually has a large segment and a small one, and a third only while updates are tiny.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from lance_cuvs.segment.live import LiveSegment

_SECOND_RATIO = 32
"""The second segment is rewritten by an update at least a 32nd of its size."""
_LARGEST_RATIO = 8


def segments_to_merge(
    rows: Mapping[str, int], must_go: set[str], new_rows: int, most: int
) -> set[str]:
    """Leaves `most`, with the new one. `rows` are each one's live rows. `must_go` never stay."""
    kept = sorted(rows.keys() - must_go, key=lambda uuid: (-rows[uuid], uuid))
    carried = new_rows + sum(rows[uuid] for uuid in must_go)
    while kept and (len(kept) >= most or _pays(len(kept), rows[kept[-1]], carried, new_rows)):
        carried += rows[kept.pop()]
    return rows.keys() - set(kept)


def with_the_newer(merged: set[str], segments: Mapping[str, LiveSegment]) -> set[str]:
    """The order of the segments tells the age of the rows, so none may overtake another."""
    oldest = min((segments[uuid].version for uuid in merged), default=math.inf)
    return {uuid for uuid, each in segments.items() if each.version >= oldest}


def _pays(place: int, rows: int, carried: int, new_rows: int) -> bool:
    """Whether the smallest segment left, the `place`-th by size, joins the rows `carried`."""
    if place > 1:
        return rows <= _SECOND_RATIO * carried
    # By then, rewriting the small segment at each update has cost as much as this will.
    has_paid = carried**2 >= 2 * new_rows * rows
    return has_paid and rows <= _LARGEST_RATIO * carried
