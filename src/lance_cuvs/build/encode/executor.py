"""Encoding a source's shards on any executor, for an artifact or straight for a segment."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.build.encode.plan import shard_rows_for
from lance_cuvs.build.encode.shard_log import ShardLog
from lance_cuvs.build.encode.shards import EncodingJob, Shard
from lance_cuvs.build.link.local import Linking
from lance_cuvs.build.tally import Tally
from lance_cuvs.build.warnings import (
    balance_warnings,
    graph_warnings,
    left_out_aside,
    left_out_warnings,
)
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model import ModelShape
from lance_cuvs.runtime.errors import InvalidDataError
from lance_cuvs.runtime.report import Report


@dataclass(frozen=True)
class StartedEncoding:
    shard_rows: int
    """The most rows in a shard: as many as were asked for, or fewer to fit in memory."""
    run: Callable[[EncodingJob, Sequence[Shard], ShardLog], Report]
    """A function that encodes the shards, records each in the log, and reports where they ran."""
    spare_host_bytes: int = 0
    """The bytes of this host's memory budget that its encoders leave unused."""


class Executor(Protocol):
    def start(self, source: Source, shape: ModelShape, shard_rows: int) -> StartedEncoding:
        """Plan the encoding, or raise if it cannot run. Hold nothing, as it may never be run."""

    def start_linking(self, shape: ModelShape, sizes: NDArray[np.int64]) -> Linking:
        """Plan the graphs of partitions of these sizes, in the same way."""


def start_encoding(source: Source, shape: ModelShape, executor: Executor) -> StartedEncoding:
    _require_rows(source, source.num_rows, Tally())
    return executor.start(source, shape, shard_rows_for(shape, source.num_rows, source.num_vectors))


def encode_shards(
    job: EncodingJob, encoding: StartedEncoding, shards: Sequence[Shard], shard_log: ShardLog
) -> tuple[Report, list[str]]:
    """Encode `shards` and record them in the log. Return the report and the caller's warnings."""
    with shard_log.tally.timing("encode"):
        report = encoding.run(job, shards, shard_log)
    _require_rows(job.source, shard_log.rows_indexed, shard_log.tally)
    warnings = left_out_warnings("the rows", shard_log.rows_indexed, shard_log.tally.left_out)
    if job.source.fragment_ids is None:  # a few fragments may well lie in a few partitions
        remedy = "look for duplicates, or train on this data"
        warnings += balance_warnings(shard_log.partition_sizes, remedy)
        warnings += graph_warnings(shard_log.partition_sizes) if job.model.graph else []
    return replace(shard_log.completed(report), notes=[*report.notes, *warnings]), warnings


def _require_rows(source: Source, rows: int, tally: Tally) -> None:
    """Refuse a whole column with no valid rows. A part, chosen by `fragment_ids`, may be empty."""
    if not rows and source.fragment_ids is None:
        left_out = left_out_aside(tally.left_out)
        raise InvalidDataError(
            f"Column {source.column.path!r} has no valid rows to index{left_out}; add some.",
            is_too_few_rows=not tally.unusable,
        )
