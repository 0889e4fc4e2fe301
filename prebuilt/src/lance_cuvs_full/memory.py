"""Memory estimates for cuVS and our buffers. cuVS's own scratch is estimated from its sources."""

from __future__ import annotations

from lance_cuvs.backends.contract import Memory
from lance_cuvs.backends.cuda.bit_encoder import bit_encoding_memory
from lance_cuvs.model import ModelShape
from lance_cuvs.model.quantizers.base import NARROWEST_CODED
from lance_cuvs.training.hubs import poll_bytes

CALLS_AT_ONCE = 3
"""The most cuVS calls that run at once, as one batch does not fill a large GPU."""
_SCRATCH_BYTES = 576 << 20
_LIBRARY_BYTES = 64 << 20  # cuBLAS's workspace and the like
_VALUES_PER_CODING = 1 << 24
_CODING_BYTES_PER_VALUE = 64


def result_bytes(shape: ModelShape) -> int:
    """Return the bytes of a row's partition id, code and status."""
    return 4 + shape.code_bytes + 1


def _scratch_per_row(shape: ModelShape) -> int:
    """Return cuVS's bytes per row: two float32 copies, and at worst a distance per centroid."""
    return 4 * (2 * shape.dimension + shape.num_partitions)


def transform_rows(shape: ModelShape) -> int:
    """The most rows for one cuVS call: bounds its scratch, and keeps 32-bit indices valid."""
    return max(_SCRATCH_BYTES // _scratch_per_row(shape), 64)


def _coded_width(shape: ModelShape) -> int:
    return max(shape.dimension, NARROWEST_CODED)


def coding_rows(shape: ModelShape) -> int:
    """The most rows that array code takes at once."""
    return max(_VALUES_PER_CODING // _coded_width(shape), 1)


def _model_bytes(shape: ModelShape) -> int:
    return (
        4
        * (shape.dimension + 8)
        * (3 * shape.num_partitions + shape.sub_spaces.size + shape.dimension)
    )


def encoding_memory(shape: ModelShape, batch_rows: int, lanes: int) -> Memory:
    if shape.metric.on_bits:
        return bit_encoding_memory(shape, batch_rows, lanes)
    copied = batch_rows * (shape.row_bytes + result_bytes(shape))
    scaled = 4 * batch_rows * (shape.dimension + 1)
    scratch = min(batch_rows, transform_rows(shape)) * _scratch_per_row(shape) + _LIBRARY_BYTES
    model, calls = _model_bytes(shape), min(lanes or CALLS_AT_ONCE, CALLS_AT_ONCE)
    on_device = calls * (model + scratch) + lanes * (copied + scaled)
    on_device += 8 * shape.num_partitions * shape.dimension  # if they are crowded
    if not shape.sub_spaces.count:
        values = min(batch_rows, coding_rows(shape)) * _coded_width(shape)
        on_device += values * _CODING_BYTES_PER_VALUE + 16 * shape.quantizer.coder_values
        on_device += _LIBRARY_BYTES
    return Memory(2 * model + lanes * copied, on_device)


def training_memory(shape: ModelShape, rows: int, codebook_rows: int, threads: int) -> Memory:
    # The sample as stored and as scaled, cuVS's own copy, and its largest coarse cluster.
    sample = rows * (shape.row_bytes + 9 * shape.dimension + 32)
    sample += codebook_rows * (12 * shape.dimension + 48 + result_bytes(shape))
    scratch = min(rows * _scratch_per_row(shape), 2 * _SCRATCH_BYTES) + _LIBRARY_BYTES
    model = _model_bytes(shape)
    codes = 3 * codebook_rows * shape.sub_spaces.count  # fetched for each split, and unpacked
    return Memory(
        2 * model + 16 * rows + codes + poll_bytes(shape, rows), sample + scratch + 4 * model
    )
