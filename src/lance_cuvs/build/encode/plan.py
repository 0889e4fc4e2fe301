"""Planning the sizes of batches and shards within a budget. Nothing here allocates or reads."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from lance_cuvs.backends.contract import Backend, Memory
from lance_cuvs.backends.memory import Budget
from lance_cuvs.build.costs import core_seconds
from lance_cuvs.lance_io.source.ahead import AHEAD_BYTES
from lance_cuvs.model import ModelShape
from lance_cuvs.runtime import settings
from lance_cuvs.runtime.device import Device, usable_cores
from lance_cuvs.runtime.threads import MAX_THREADS, stage_threads
from lance_cuvs.segment.sorting import PAGE_BYTES, page_rows, sorting_row_bytes

MAX_SHARD_ROWS = 1 << 20
_SMALLEST_DEFAULT_SHARD = 1 << 15
_MAX_SHARD_BYTES = 64 << 20
SHARDS_IN_FLIGHT = 2
"""A device's shards in progress: one is encoded while one is written. A kill loses no more."""
_GPU_SHARDS_IN_FLIGHT = 4
_SLOW_SHARD_ROWS, _SLOW_SHARD_BYTES = 1 << 16, 16 << 20
"""The shard sizes from which a GPU fills a shard faster than the host sorts and stores one."""

_FEWEST_GPU_BATCH_BYTES, _MOST_GPU_BATCH_BYTES = 16 << 20, 64 << 20
_PINNED_BYTES_PER_BATCH = 320 << 10
_MAX_BATCH_ROWS = 1 << 22
_CPU_BATCH_SECONDS = 0.1  # keeps Ctrl-C and progress prompt
_FEWEST_BATCH_ROWS = 256
_FEWEST_SHARD_ROWS, _FEWEST_SHARD_BYTES = 1 << 12, 4 << 20
_FEWEST_AHEAD_BYTES = 32 << 20
SCANNER_BYTES = 32 << 20  # a lane's 8 MiB range, as Lance reads, decodes and frees it


@dataclass(frozen=True)
class EncodingPlan:
    batch_rows: int
    lanes: int
    shard_rows: int
    shards_in_flight: int = SHARDS_IN_FLIGHT
    ahead_bytes: int = 0
    """The memory for reading ahead of the lanes, from an object store."""
    spare_host_bytes: int = 0
    """The bytes of the host's memory budget that this plan leaves unused."""


def shard_rows_for(shape: ModelShape, num_rows: int, num_vectors: int) -> int:
    """Return the rows in a shard: about a sixteenth of the source, within bounds.

    With several shards, encoding overlaps writing, and a job can be resumed and spread over GPUs.
    """
    if chosen := settings.count("LANCE_CUVS_SHARD_ROWS", most=MAX_SHARD_ROWS):
        return chosen
    wanted = max(-(-num_vectors // 16), _SMALLEST_DEFAULT_SHARD)
    vectors = min(1 << (wanted - 1).bit_length(), MAX_SHARD_ROWS)
    vectors = min(vectors, _MAX_SHARD_BYTES // shape.encoded_bytes)
    return max(vectors * num_rows // max(num_vectors, num_rows, 1), 1)


def plan_encoding(
    backend: Backend,
    shape: ModelShape,
    device: Device,
    budget: Budget,
    *,
    num_vectors: int,
    batch_size: int | None,
    shard_rows: int,
    vectors_per_row: float = 1.0,
    fixed_shards: bool = False,
    held_bytes: int = 0,
    most_gpu_lanes: int = MAX_THREADS,
    is_remote: bool = False,
) -> EncodingPlan:
    """Plan encoding within the budget, shrinking batches, then shards and lanes, until they fit.

    `shard_rows=0` plans a job that makes no shards. A GPU also gives up to half of its lanes if
    that makes room for `held_bytes` of codes, which costs less than putting them in files.
    """
    if device.index is None:
        most = max(int(_CPU_BATCH_SECONDS / core_seconds(shape)), _FEWEST_BATCH_ROWS)
        batch_rows, lanes = min(batch_size or most, 4 * most), usable_cores()
    else:
        batch_bytes = _gpu_batch_bytes(num_vectors * shape.row_bytes)
        batch_rows = batch_size or max(batch_bytes // shape.row_bytes, _FEWEST_BATCH_ROWS)
        lanes = min(max(usable_cores(), 4), most_gpu_lanes)
    batch_rows = max(min(batch_rows, num_vectors, _MAX_BATCH_ROWS), 1)
    plan = EncodingPlan(batch_rows, max(min(lanes, -(-num_vectors // batch_rows)), 1), shard_rows)
    is_slow = shard_rows >= _SLOW_SHARD_ROWS or shard_rows * shape.code_bytes >= _SLOW_SHARD_BYTES
    if device.index is not None and is_slow:
        plan = replace(plan, shards_in_flight=_GPU_SHARDS_IN_FLIGHT)
    if is_remote:
        plan = replace(plan, ahead_bytes=min(AHEAD_BYTES, 2 * num_vectors * shape.row_bytes))

    def need(plan: EncodingPlan) -> Memory:
        encoders = backend.encoding_memory(shape, plan.batch_rows, plan.lanes)
        if not plan.shard_rows:
            return replace(encoders, host=encoders.host + plan.ahead_bytes)
        # A shard is held as encoded, perhaps compacted, and sorted.
        rows = plan.shards_in_flight * plan.shard_rows * vectors_per_row
        shards = int(3 * rows * sorting_row_bytes(shape)) + _left_by_writing(plan, shape)
        scanner = min(4 * plan.batch_rows * shape.row_bytes, SCANNER_BYTES)
        reading = max(plan.lanes * scanner, plan.ahead_bytes)
        return replace(encoders, host=encoders.host + shards + reading)

    def spare(plan: EncodingPlan) -> int:
        return budget.unreserved - need(plan).host

    if device.index is not None:
        narrower = (replace(plan, lanes=lanes) for lanes in range(plan.lanes, plan.lanes // 2, -1))
        plan = next((each for each in narrower if spare(each) >= held_bytes), plan)
    fewest_shard_rows = min(_FEWEST_SHARD_ROWS, -(-_FEWEST_SHARD_BYTES // (shape.code_bytes or 1)))
    floors = [
        ("ahead_bytes", AHEAD_BYTES // 4),
        ("batch_rows", max(_FEWEST_GPU_BATCH_BYTES // shape.row_bytes, _FEWEST_BATCH_ROWS)),
        ("shards_in_flight", SHARDS_IN_FLIGHT),
        ("batch_rows", max((1 << 20) // shape.row_bytes, _FEWEST_BATCH_ROWS)),
        ("ahead_bytes", _FEWEST_AHEAD_BYTES),
        ("lanes", 4),
        ("shard_rows", shard_rows if fixed_shards else fewest_shard_rows),
        ("lanes", 1),
        ("ahead_bytes", 0),
        ("batch_rows", _FEWEST_BATCH_ROWS),
    ]
    for name, floor in floors:
        plan = budget.fit(plan, need, name, halvings(getattr(plan, name), floor))
    budget.require("Encoding", need(plan))
    return replace(plan, spare_host_bytes=max(spare(plan), 0))


def halvings(size: int, floor: int) -> list[int]:
    return [size] if size <= floor else [size, *halvings(max(size // 2, floor), floor)]


def _left_by_writing(plan: EncodingPlan, shape: ModelShape) -> int:
    """Return the memory that threads keep after sharing a shard of several pages: a page each."""
    return stage_threads() * PAGE_BYTES if plan.shard_rows > page_rows(shape) else 0


def _gpu_batch_bytes(source_bytes: int) -> int:
    """Return the bytes in a GPU's batch, balancing two costs that lanes cannot overlap.

    A batch takes about 0.7 ms under the GIL. In that time every lane could pin, and later unpin,
    a third of a MiB more.
    """
    best = math.isqrt(source_bytes * _PINNED_BYTES_PER_BATCH)
    return min(max(best, _FEWEST_GPU_BATCH_BYTES), _MOST_GPU_BATCH_BYTES)
