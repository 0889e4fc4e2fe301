"""Encoding vectors that are already in memory, through the same encoders as a dataset."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.backends.contract import Encoder
from lance_cuvs.backends.flavours import import_failure
from lance_cuvs.backends.memory import Limits
from lance_cuvs.backends.request import Request
from lance_cuvs.backends.selector import Choice, choose
from lance_cuvs.build.costs import cpu_seconds
from lance_cuvs.build.encode.plan import plan_encoding
from lance_cuvs.build.tally import Tally, refuse_too_large
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.numerics.arrays import Floats, from_bytes
from lance_cuvs.numerics.matrices import to_bytes_matrix, to_matrix
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.numerics.screening import RowStatus
from lance_cuvs.runtime.device import Device, DeviceRows
from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.lanes import Lanes
from lance_cuvs.runtime.report import REPORT_KEY, DeviceReport, Report

_NULL = len(RowStatus)
_REASONS = {"null": _NULL, "non_finite": RowStatus.NON_FINITE, "zero_norm": RowStatus.ZERO_NORM}


@dataclass(frozen=True)
class _Input:
    rows: Floats | DeviceRows
    count: int
    dimension: int
    nulls: NDArray[np.bool_] | None = None
    device: Device | None = None


def encode_in_memory(vectors: Any, model: Model, request: Request) -> pa.Table:
    given, tally = _input(vectors, model.metric), Tally()
    model = model.for_vectors("vectors", given.dimension, given.rows.dtype)
    shape = model.shape
    partition_ids = np.zeros(given.count, np.uint32)
    codes = np.zeros((given.count, shape.code_bytes), np.uint8)
    status = np.zeros(given.count, np.uint8)
    with tally.timing("total"):
        if given.device is not None and request.backend != "cpu":
            request = replace(request, allowlists={"devices": [given.device.id.lower()]})
        choice = choose(request, shape, cpu_seconds(shape, given.count))
        device = choice.devices[0]
        loaded_bytes = choice.backend.encoding_memory(shape, batch_rows=0, lanes=0)
        plan = plan_encoding(
            choice.backend, shape, device, Limits().budget(device, model=loaded_bytes),
            num_vectors=given.count, batch_size=None, shard_rows=0,
        )  # fmt: skip
        rows = given.rows
        if isinstance(rows, DeviceRows) and given.device and device.index is None:
            from lance_cuvs.backends.cuda.arrays import to_host

            rows = to_host(rows, given.device)

        def encode(start: int, encoder: Encoder) -> int:
            stop = min(start + plan.batch_rows, given.count)
            if isinstance(rows, DeviceRows):
                encoded = encoder.encode(rows.slice(start, stop))
            else:
                encoder.buffer[: stop - start] = rows[start:stop]
                if given.nulls is not None and not shape.metric.on_bits:
                    encoder.buffer[: stop - start][given.nulls[start:stop]] = np.nan
                encoded = encoder.encode(stop - start)
            partition_ids[start:stop], codes[start:stop] = encoded.partition_ids, encoded.codes
            status[start:stop] = encoded.status
            return encoded.rechecked

        with (
            choice.backend.load(model, device) as loaded,
            Lanes(plan.lanes, partial(loaded.encoder, plan.batch_rows)) as lanes,
        ):
            tally.rechecked = sum(lanes.map(encode, range(0, given.count, plan.batch_rows)))
    refuse_too_large(status, np.arange(given.count), "Row")
    if given.nulls is not None:
        status[given.nulls] = _NULL
    if device.index is not None and given.device is None:
        tally.bytes_uploaded = given.count * shape.row_bytes
    valid = status == RowStatus.VALID
    partition_ids[~valid], codes[~valid] = 0, 0
    sizes = np.bincount(partition_ids[valid], minlength=shape.num_partitions)
    return pa.table(
        {"partition_id": partition_ids, "code": _typed(codes, shape), "valid": valid},
        metadata={REPORT_KEY: _report(choice, status, sizes, tally).to_json()},
    )


def _typed(codes: NDArray[np.uint8], shape: ModelShape) -> pa.Array:
    """Return the codes as the index's one Arrow column, or as a struct if it has several."""
    parts = zip(shape.fields, shape.split(codes), strict=True)
    columns = [from_bytes(field.type, part) for field, part in parts]
    return pa.StructArray.from_arrays(columns, fields=shape.fields) if columns[1:] else columns[0]


def _input(vectors: Any, metric: Metric) -> _Input:
    if interface := getattr(vectors, "__cuda_array_interface__", None):
        try:
            from lance_cuvs.backends.cuda.arrays import borrow
        except ImportError as error:
            raise import_failure("jit", error) from error
        rows, device = borrow("vectors", interface)
        return _Input(rows, rows.count, rows.dimension, device=device)
    matrix, nulls = (to_bytes_matrix if metric.on_bits else to_matrix)("vectors", vectors)
    if matrix.ndim != 2:
        raise InvalidArgumentError(
            f"vectors has shape {matrix.shape}; pass (rows, dimension), or for one vector "
            "vector[None]."
        )
    return _Input(matrix, matrix.shape[0], matrix.shape[1], nulls)


def _report(
    choice: Choice, status: NDArray[np.uint8], sizes: NDArray[np.int64], tally: Tally
) -> Report:
    counts = np.bincount(status, minlength=_NULL + 1).tolist()
    kept, device = counts[RowStatus.VALID], choice.devices[0]
    used = DeviceReport(device.id, device.name, kept, tally.bytes_uploaded, tally.seconds["total"])
    tally.left_out.update({why: counts[code] for why, code in _REASONS.items() if counts[code]})
    return tally.added_to(choice.report([used]), rows_indexed=kept, partition_sizes=sizes.tolist())
