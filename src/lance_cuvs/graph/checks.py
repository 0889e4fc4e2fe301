"""What a graph must satisfy. Lance commits one that does not, and its searches just miss rows."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.graph.levels import MAX_LEVELS, Graph
from lance_cuvs.graph.reach import count_cut_off
from lance_cuvs.numerics.arrays import slices
from lance_cuvs.runtime.errors import DeviceError
from lance_cuvs.runtime.threads import each_block

_BLOCK_VALUES = 1 << 20


def require_sound(graph: Graph) -> None:
    if fault := fault_of(graph):
        raise DeviceError(
            f"A graph came out wrong, as {fault}, so no index was written. Repeat the call, and "
            "if that fails too, use another backend and report it."
        )


def fault_of(graph: Graph) -> str | None:
    """Say what is wrong with a graph, if anything."""
    if not (rows := graph.rows):
        return None
    if len(graph.levels) > MAX_LEVELS:
        return f"it has over {MAX_LEVELS} levels"
    if not np.array_equal(graph.levels[0].members, np.arange(rows)):
        return "level 0 does not list every row in order"
    below = graph.levels[0].members
    for number, (members, neighbours) in enumerate(graph.levels):
        if len(neighbours) != len(members) or not are_below(neighbours, rows):
            return f"level {number} has lists of rows that do not exist"
        if number and not (np.diff(members) > 0).all():
            return f"level {number} lists its rows out of order"
        if number and not np.isin(members, below).all():
            return f"level {number} has rows that the level below lacks"
        if number and not np.isin(neighbours[neighbours >= 0], members).all():
            return f"level {number} leads to rows that it lacks"
        below = members
    if graph.entry_point not in below:
        return "its entry point is not on the top level"
    if cut_off := count_cut_off(graph.levels[0].neighbours, graph.entry_point):
        return f"{cut_off:,} of its {rows:,} rows are cut off from the others"
    return None


def are_below(lists: NDArray[np.int32], limit: int) -> bool:
    """Whether the lists hold only padding, and rows below `limit`."""
    values = lists.reshape(-1)
    blocks = (values[part] for part in slices(len(values), _BLOCK_VALUES))
    with each_block(lambda block: block.min() >= -1 and block.max() < limit, blocks) as verdicts:
        return all(verdicts)
