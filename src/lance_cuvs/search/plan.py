"""Planning an exact search's batches and lanes within a budget. Nothing here allocates or reads."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lance_cuvs.backends.contract import Backend, Memory, SearchShape
from lance_cuvs.backends.memory import Budget
from lance_cuvs.build.encode.plan import SCANNER_BYTES, halvings
from lance_cuvs.lance_io.source import Source
from lance_cuvs.lance_io.source.ahead import AHEAD_BYTES
from lance_cuvs.numerics.ranking import ENTRY_BYTES
from lance_cuvs.runtime.device import Device, usable_cores
from lance_cuvs.runtime.threads import MAX_THREADS

_BATCH_BYTES, _BATCH_VALUES = 32 << 20, 1 << 26
_FEWEST_BATCH_ROWS, _MOST_BATCH_ROWS = 256, 1 << 18
_CPU_BATCH_SECONDS = 0.2  # keeps Ctrl-C and progress prompt
_QUERIES_IN_FLIGHT, _FEWEST_GPU_LANES = 1 << 19, 4
"""The queries, summed over the lanes, that keep a GPU busy while lanes read."""
_BATCHES_PER_LANE = 6
"""The fewest that repay pinning a lane's memory."""


@dataclass(frozen=True)
class SearchPlan:
    batch_rows: int
    lanes: int
    ahead_bytes: int


def core_seconds(shape: SearchShape) -> float:
    """Estimate the seconds that one core takes to compare a row with every query."""
    return 1e-9 * (shape.components * (shape.queries / 40 + 10) + shape.queries)


def cpu_seconds(shape: SearchShape, rows: int) -> float:
    return float(rows * core_seconds(shape) / min(usable_cores(), 4) ** 0.7)


def ranking_bytes(shape: SearchShape) -> int:
    return shape.queries * (shape.k * ENTRY_BYTES + shape.query_bytes + 32)


def plan_search(
    backend: Backend,
    shape: SearchShape,
    device: Device,
    budget: Budget,
    source: Source,
    remedy: str,
) -> SearchPlan:
    """Plan the search, shrinking its batches and lanes until they fit. Raise if they never do."""
    rows = min(_BATCH_BYTES // shape.row_bytes, _BATCH_VALUES // shape.components, _MOST_BATCH_ROWS)
    if device.index is None:
        rows, lanes = min(rows, int(_CPU_BATCH_SECONDS / core_seconds(shape))), usable_cores()
    else:
        lanes = min(source.num_vectors // max(rows, 1) // _BATCHES_PER_LANE, MAX_THREADS)
        lanes = max(min(_QUERIES_IN_FLIGHT // shape.queries, lanes), _FEWEST_GPU_LANES)
    rows = max(min(max(rows, _FEWEST_BATCH_ROWS), source.num_vectors), 1)
    ahead = min(AHEAD_BYTES, 2 * source.num_vectors * shape.row_bytes) if source.is_remote else 0
    plan = SearchPlan(rows, max(min(lanes, -(-source.num_vectors // rows)), 1), ahead)

    def need(plan: SearchPlan) -> Memory:
        lanes = backend.searching_memory(shape, plan.batch_rows, plan.lanes)
        scanners = plan.lanes * min(4 * plan.batch_rows * shape.row_bytes, SCANNER_BYTES)
        return replace(
            lanes, host=lanes.host + max(scanners, plan.ahead_bytes) + ranking_bytes(shape)
        )

    for name, floor in [
        ("ahead_bytes", AHEAD_BYTES // 8),
        ("lanes", 4),
        ("batch_rows", max((1 << 20) // shape.row_bytes, _FEWEST_BATCH_ROWS)),
        ("lanes", 1),
        ("ahead_bytes", 0),
        ("batch_rows", _FEWEST_BATCH_ROWS),
    ]:
        plan = budget.fit(plan, need, name, halvings(getattr(plan, name), floor))
    doing = f"Ranking {shape.k:,} rows for each of {shape.queries:,} query vectors"
    budget.require(doing, need(plan), remedy=remedy)
    return plan
