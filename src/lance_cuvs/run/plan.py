"""Sizes of samples, batches and shards within a budget. Nothing here allocates or reads."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from lance_cuvs.arguments import whole_number
from lance_cuvs.backends.contract import Backend, Memory
from lance_cuvs.backends.emphasis import MOST_REPEATS
from lance_cuvs.backends.hubs import polled_rows
from lance_cuvs.device import Device, usable_cores
from lance_cuvs.model import ModelShape
from lance_cuvs.quantizers.search import training as search
from lance_cuvs.run.memory import Budget

MAX_SHARD_ROWS = 1 << 20
SHARDS_IN_FLIGHT = 2
"""Per device: one can be encoded while another is written, and a kill loses no more."""
_GPU_SHARDS_IN_FLIGHT = 4
_SLOW_SHARD_ROWS, _SLOW_SHARD_BYTES = 1 << 16, 16 << 20
"""From either size on, a GPU fills a shard sooner than the host sorts and stores the one before."""
MAX_SAMPLE_ROWS = (1 << 31) - 1024

_MAX_LANES = 16
_FEWEST_GPU_BATCH_BYTES, _MOST_GPU_BATCH_BYTES = 16 << 20, 64 << 20
_PINNED_BYTES_PER_BATCH = 320 << 10
_SAMPLE_BATCH_BYTES = 16 << 20
_MAX_BATCH_ROWS = 1 << 22
_CPU_BATCH_SECONDS = 0.1  # keeps Ctrl-C and progress prompt
_FEWEST_BATCH_ROWS = 256
_FEWEST_SHARD_ROWS, _FEWEST_SHARD_BYTES = 1 << 12, 4 << 20
_MAX_SHARD_BYTES = 64 << 20
_SCANNER_BYTES = 32 << 20  # a lane's 8 MiB range, as Lance reads, decodes and frees it
ROWS_PER_PARTITION = 4096
_MAX_DEFAULT_PARTITIONS = 1 << 15


def default_partitions(num_vectors: int) -> int:
    return min(max(num_vectors // ROWS_PER_PARTITION, 1), _MAX_DEFAULT_PARTITIONS)


def core_seconds(shape: ModelShape, coding: bool = True) -> float:
    """What one row costs one core of the `cpu` backend, in encoding or else in an iteration."""
    scores = shape.num_partitions + shape.sub_spaces.count * shape.sub_spaces.size
    finding = 1e-9 * (shape.dimension * (shape.num_partitions / 40 + 10) + scores)
    return finding + coding * shape.quantizer.coding_seconds


def cpu_seconds(shape: ModelShape, rows: int, coding: bool = True) -> float:
    """For jobs of a few seconds, which gain little from more than four cores."""
    return rows * core_seconds(shape, coding) / min(usable_cores(), 4) ** 0.7


def worthwhile_devices(shape: ModelShape, rows: int, startup_seconds: float, most: int) -> int:
    """Add GPUs while the time that one more saves exceeds its start-up."""
    per_row = max(shape.row_bytes / 25e9, 2 * shape.dimension * shape.num_partitions / 400e12)
    count = 1
    while count < most and rows * per_row / (count * (count + 1)) > startup_seconds:
        count += 1
    return count


@dataclass(frozen=True)
class EncodingPlan:
    batch_rows: int
    lanes: int
    shard_rows: int
    shards_in_flight: int = SHARDS_IN_FLIGHT
    spare_host_bytes: int = 0
    """What is left of the budget."""


def shard_rows_for(shape: ModelShape, num_rows: int, num_vectors: int) -> int:
    """A sixteenth of the source, within bounds: several shards overlap, resume and spread."""
    if chosen := os.environ.get("LANCE_CUVS_SHARD_ROWS", "").strip():
        count = int(chosen) if chosen.isdecimal() else chosen
        return whole_number("LANCE_CUVS_SHARD_ROWS", count, most=MAX_SHARD_ROWS)
    wanted = max(-(-num_vectors // 16), 8 * _FEWEST_SHARD_ROWS)
    vectors = min(1 << (wanted - 1).bit_length(), MAX_SHARD_ROWS)
    vectors = min(vectors, _MAX_SHARD_BYTES // (12 + shape.code_bytes))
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
) -> EncodingPlan:
    """Shrink batches, then shards and lanes, until they fit. No shards are `shard_rows=0`.

    A GPU also gives up to half of its lanes if that makes room for `held_bytes` of codes, which
    costs less than putting them in files.
    """
    if device.index is None:
        most = max(int(_CPU_BATCH_SECONDS / core_seconds(shape)), _FEWEST_BATCH_ROWS)
        batch_rows, lanes = min(batch_size or most, 4 * most), usable_cores()
    else:
        batch_bytes = _gpu_batch_bytes(num_vectors * shape.row_bytes)
        batch_rows = batch_size or max(batch_bytes // shape.row_bytes, _FEWEST_BATCH_ROWS)
        lanes = min(max(usable_cores(), 4), _MAX_LANES)
    batch_rows = max(min(batch_rows, num_vectors, _MAX_BATCH_ROWS), 1)
    plan = EncodingPlan(batch_rows, max(min(lanes, -(-num_vectors // batch_rows)), 1), shard_rows)
    is_slow = shard_rows >= _SLOW_SHARD_ROWS or shard_rows * shape.code_bytes >= _SLOW_SHARD_BYTES
    if device.index is not None and is_slow:
        plan = replace(plan, shards_in_flight=_GPU_SHARDS_IN_FLIGHT)

    def need(plan: EncodingPlan) -> Memory:
        encoders = backend.encoding_memory(shape, plan.batch_rows, plan.lanes)
        if not plan.shard_rows:
            return encoders
        # A shard is held as encoded, perhaps compacted, and sorted.
        rows = plan.shards_in_flight * plan.shard_rows * vectors_per_row
        shards = 3 * rows * (16 + shape.code_bytes)
        scanner = min(4 * plan.batch_rows * shape.row_bytes, _SCANNER_BYTES)
        return replace(encoders, host=encoders.host + int(shards) + plan.lanes * scanner)

    def spare(plan: EncodingPlan) -> int:
        return budget.allowed.host - need(plan).host

    if device.index is not None:
        narrower = (replace(plan, lanes=lanes) for lanes in range(plan.lanes, plan.lanes // 2, -1))
        plan = next((each for each in narrower if spare(each) >= held_bytes), plan)
    fewest_shard_rows = min(_FEWEST_SHARD_ROWS, max(_FEWEST_SHARD_BYTES // shape.code_bytes, 1))
    floors = [
        ("batch_rows", max(_FEWEST_GPU_BATCH_BYTES // shape.row_bytes, _FEWEST_BATCH_ROWS)),
        ("shards_in_flight", SHARDS_IN_FLIGHT),
        ("batch_rows", max((1 << 20) // shape.row_bytes, _FEWEST_BATCH_ROWS)),
        ("lanes", 4),
        ("shard_rows", shard_rows if fixed_shards else fewest_shard_rows),
        ("lanes", 1),
        ("batch_rows", _FEWEST_BATCH_ROWS),
    ]
    for name, floor in floors:
        while not budget.covers(need(plan)) and getattr(plan, name) > floor:
            plan = replace(plan, **{name: max(getattr(plan, name) // 2, floor)})
    budget.require("Encoding", need(plan))
    return replace(plan, spare_host_bytes=spare(plan))


def _gpu_batch_bytes(source_bytes: int) -> int:
    """Balances two costs that no lane can overlap.

    A batch takes about 0.7 ms under the GIL. In that time every lane could pin, and later unpin,
    a third of a MiB more.
    """
    best = math.isqrt(source_bytes * _PINNED_BYTES_PER_BATCH)
    return min(max(best, _FEWEST_GPU_BATCH_BYTES), _MOST_GPU_BATCH_BYTES)


@dataclass(frozen=True)
class TrainingPlan:
    sample_rows: int
    codebook_rows: int
    batch_rows: int
    lanes: int
    threads: int


def fewest_sample_rows(shape: ModelShape) -> int:
    return max(shape.num_partitions, shape.sub_spaces.size)


def plan_training(
    backend: Backend, shape: ModelShape, budget: Budget, sample_rows: int, codebook_rows: int
) -> TrainingPlan:
    """Shrink the lanes and threads, and only then the sample, until they fit."""
    batch_bytes = min(_SAMPLE_BATCH_BYTES, budget.allowed.host // 64)
    batch_rows = min(max(batch_bytes // shape.row_bytes, 1), sample_rows)
    cores = usable_cores()

    def plan(rows: int, width: int, repeats: int = 1) -> TrainingPlan:
        lanes, threads = min(width, _MAX_LANES), min(width, cores)
        return TrainingPlan(rows, min(repeats * rows, codebook_rows), batch_rows, lanes, threads)

    def need(tried: TrainingPlan) -> Memory:
        rows = tried.sample_rows
        training = backend.training_memory(shape, rows, tried.codebook_rows, tried.threads)
        loading = 48 * rows + tried.lanes * (batch_rows * shape.row_bytes + _SCANNER_BYTES)
        polled = polled_rows(shape, rows) * shape.row_bytes
        searching = search.host_bytes(shape, rows) if shape.quantizer.codes == "search" else 0
        return replace(training, host=training.host + loading + polled + searching)

    def fits(rows: int, width: int = 1, repeats: int = 1) -> bool:
        return budget.covers(need(plan(rows, width, repeats)))

    fewest = fewest_sample_rows(shape)
    budget.require("Training", need(plan(fewest, 1)))
    rows = _largest(fewest, min(sample_rows, MAX_SAMPLE_ROWS), fits)
    repeats = _largest(1, MOST_REPEATS, partial(fits, rows, 1))
    return plan(rows, _largest(1, max(cores, 4), lambda width: fits(rows, width, repeats)), repeats)


def _largest(low: int, high: int, fits: Callable[[int], bool]) -> int:
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low
