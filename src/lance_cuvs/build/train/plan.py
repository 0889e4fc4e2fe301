"""Planning the training sample's size and place within a budget. Nothing here allocates."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lance_cuvs.backends.contract import Backend, Memory
from lance_cuvs.backends.memory import Budget
from lance_cuvs.build.costs import worthwhile_devices
from lance_cuvs.build.encode.plan import SCANNER_BYTES, EncodingPlan, plan_encoding
from lance_cuvs.model import ModelShape
from lance_cuvs.model.quantizers.flat import NoCodes
from lance_cuvs.runtime.device import Device, usable_cores
from lance_cuvs.runtime.errors import MemoryLimitError
from lance_cuvs.runtime.threads import MAX_THREADS
from lance_cuvs.training.choice import Undecided, neighbours
from lance_cuvs.training.groups import Grouping, most_centroids
from lance_cuvs.training.hubs import poll_bytes, polled_rows
from lance_cuvs.training.search_codes import training as search
from lance_cuvs.training.search_codes.neighbours import MOST_SEARCHED
from lance_cuvs.training.weighting import MOST_REPEATS

MAX_SAMPLE_ROWS = (1 << 31) - 1024
_SAMPLE_BATCH_BYTES = 16 << 20
_BYTES_PER_ROW = 48
"""A sampled row's host bytes: its drawn position, then its label, gain and place in a group."""
_MODEL_COPIES = 4
"""The float64 copies of the centroids: the centroids, their means, and the next of each."""
_THREAD_BYTES = 12 << 20
_PRODUCTS_FOR_SEVERAL_GPUS = 4e14  # two seconds of an H100
_TYPICAL_PASSES = 4
_PASS_LANES = 6
"""The most GPU lanes in a pass over a streamed sample. They only copy, and each pass opens them."""


@dataclass(frozen=True)
class TrainingPlan:
    sample_rows: int
    codebook_rows: int
    batch_rows: int
    lanes: int
    threads: int


@dataclass(frozen=True)
class _Sizes:
    rows: int
    repeats: int = 1
    """The most rows that the codebook is trained on, as a multiple of the sample's rows."""
    width: int = 1
    """The number of lanes, and of threads."""


def fewest_sample_rows(shape: ModelShape) -> int:
    return max(shape.num_partitions, shape.sub_spaces.size)


def plan_training(
    backend: Backend, shape: ModelShape, budget: Budget, sample_rows: int, codebook_rows: int
) -> TrainingPlan:
    """Plan training within the budget, giving up lanes and threads before any of the sample.

    The budget's reserved bytes reduce only the lanes and threads, never the sample.
    """
    sample_rows = max(sample_rows, fewest_sample_rows(shape))
    batch_rows, cores = _batch_rows(shape, budget, sample_rows), usable_cores()

    def plan(sizes: _Sizes) -> TrainingPlan:
        codebook = min(sizes.repeats * sizes.rows, codebook_rows)
        lanes, threads = min(sizes.width, MAX_THREADS), min(sizes.width, cores)
        return TrainingPlan(sizes.rows, codebook, batch_rows, lanes, threads)

    def need(sizes: _Sizes) -> Memory:
        tried, rows = plan(sizes), sizes.rows
        training = backend.training_memory(shape, rows, tried.codebook_rows, tried.threads)
        lane = batch_rows * shape.row_bytes + SCANNER_BYTES
        loading = _BYTES_PER_ROW * rows + tried.lanes * lane
        polled = polled_rows(shape, rows) * shape.row_bytes
        searching = search.host_bytes(shape, rows) if shape.quantizer.codes == "search" else 0
        choosing = _choosing_bytes(shape, tried.lanes, batch_rows)
        return replace(training, host=training.host + loading + polled + searching + choosing)

    sizes, whole = _Sizes(fewest_sample_rows(shape)), Budget(budget.allowed)
    budget.require("Training", need(sizes))
    sizes = whole.fit(
        sizes, need, "rows", range(min(sample_rows, MAX_SAMPLE_ROWS), sizes.rows - 1, -1)
    )
    sizes = whole.fit(sizes, need, "repeats", range(MOST_REPEATS, 0, -1))
    return plan(budget.fit(sizes, need, "width", range(max(cores, 4), 0, -1)))


@dataclass(frozen=True)
class StreamingPlan:
    """The plan for training on a sample that stays on the host, and is streamed to the devices."""

    sampling: TrainingPlan
    in_file: bool
    group_size: int
    group: TrainingPlan
    passes: EncodingPlan
    codebook: TrainingPlan

    def grouping(self, shape: ModelShape, rows: int) -> Grouping:
        grouping = Grouping.of(shape.num_partitions, rows, self.group_size, self.group.sample_rows)
        assert grouping is not None
        return grouping


def plan_streaming(
    backend: Backend,
    shape: ModelShape,
    devices: list[Device],
    budget: Budget,
    sample_rows: int,
    codebook_rows: int,
    temporary_bytes: int,
) -> StreamingPlan | None:
    """Plan training on a sample that stays on the host, or return None if that cannot fit.

    A sample that would crowd the host's memory goes to a temporary file.
    """
    host, model = budget.allowed.host, 8 * shape.num_partitions * shape.dimension
    polling = poll_bytes(shape, sample_rows) + polled_rows(shape, sample_rows) * shape.row_bytes
    fixed = (
        _MODEL_COPIES * model
        + polling
        + _choosing_bytes(shape, 1, _batch_rows(shape, budget, sample_rows))
    )
    rows = min(sample_rows, MAX_SAMPLE_ROWS, (3 * host // 4 - fixed) // _BYTES_PER_ROW)
    left = host - fixed - rows * _BYTES_PER_ROW
    if in_file := devices[0].index is None or rows * shape.row_bytes > left // 2:
        rows = min(rows, temporary_bytes // shape.row_bytes)
    if rows < fewest_sample_rows(shape):
        return None
    held = 0 if in_file else rows * shape.row_bytes
    left -= held

    batch_rows, cores = _batch_rows(shape, budget, rows), usable_cores()
    lanes = (left - budget.reserved) // (batch_rows * shape.row_bytes + SCANNER_BYTES)
    width = max(min(lanes, max(cores, 4)), 1)
    sampling = TrainingPlan(rows, 0, batch_rows, min(width, MAX_THREADS), min(width, cores))
    each = (left - sampling.threads * _THREAD_BYTES) // len(devices)
    lane = replace(budget.with_host(each), reserved=budget.reserved // len(devices))
    # The codebook comes after the passes, whose threads leave memory behind.
    last = Budget(replace(budget.allowed, host=budget.unreserved - held - model))
    uncoded = replace(shape, quantizer=NoCodes(shape.dimension))
    grouped = replace(
        uncoded, num_partitions=most_centroids(shape.num_partitions, backend.group_size)
    )
    useful = MOST_SEARCHED if shape.quantizer.codes == "search" else 2 * codebook_rows
    try:
        group = plan_training(backend, grouped, lane, rows, 0)
        if group.threads < cores:  # smaller groups cost less than idle cores
            group = plan_training(backend, grouped, lane, group.sample_rows // 2, 0)
        passes = plan_encoding(
            backend, uncoded, devices[0], lane, num_vectors=rows, batch_size=None, shard_rows=0,
            most_gpu_lanes=_PASS_LANES,
        )  # fmt: skip
        codebook = plan_training(backend, shape, last, min(rows, useful), codebook_rows)
    except MemoryLimitError:
        return None
    return StreamingPlan(sampling, in_file, backend.group_size, group, passes, codebook)


def _choosing_bytes(shape: ModelShape, lanes: int, batch_rows: int) -> int:
    is_choosing = isinstance(shape.quantizer, Undecided)
    return neighbours.host_bytes(shape, lanes, batch_rows) if is_choosing else 0


def _batch_rows(shape: ModelShape, budget: Budget, sample_rows: int) -> int:
    batch_bytes = min(_SAMPLE_BATCH_BYTES, budget.allowed.host // 64)
    if isinstance(shape.quantizer, Undecided):  # its lanes read more than the sample
        sample_rows = max(sample_rows, neighbours.BLOCK_ROWS)
    return min(max(batch_bytes // shape.row_bytes, 1), sample_rows)


def training_devices(shape: ModelShape, rows: int, most: int) -> int:
    """Return how many GPUs to train on, up to `most`.

    Several GPUs need the sample on the host, which pays only where an iteration is long.
    """
    if rows * shape.num_partitions * shape.dimension < _PRODUCTS_FOR_SEVERAL_GPUS:
        return 1
    return worthwhile_devices(shape, rows * _TYPICAL_PASSES, most)
