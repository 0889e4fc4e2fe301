"""Reading a partition's codes back, as the points that its graph links."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.graph.placing import EXAMPLES, Placing
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers.base import Codes, Placer
from lance_cuvs.numerics.arrays import slices
from lance_cuvs.runtime.lanes import Lanes
from lance_cuvs.runtime.threads import each_block
from lance_cuvs.segment.merge import PartitionSlices
from lance_cuvs.segment.reader import CodeReader

_BLOCK_BYTES, _DECODED_VALUES = 8 << 20, 1 << 18
DECODING_BYTES = 48 * _DECODED_VALUES
"""What one thread takes to decode rows, with the blocks that wait for the device."""
_THIN_SHARE, _THIN_VALUES = 32, 1 << 22
"""One row in so many, up to so many values, shows how far a row's neighbours lie."""


@dataclass(frozen=True)
class LinkingJob:
    """All that a worker needs to build a segment's graphs. It is pickled for Ray's workers."""

    snapshot: Snapshot
    uuid: str
    model: Model
    sizes: NDArray[np.int64]
    seed: int
    copy: Path | None = None
    """A local folder with a copy of the codes, which saves downloading them."""

    @cached_property
    def _reader(self) -> CodeReader:
        return CodeReader(self.snapshot, self.uuid, self.model, self.copy)

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return self.sizes.cumsum() - self.sizes

    def codes_of(self, partition: int) -> list[Codes]:
        """Read a partition's codes, in blocks."""
        shape, reader = self.model.shape, self._reader
        most_rows = max(_BLOCK_BYTES // shape.encoded_bytes, 1)
        parts = PartitionSlices.of(self.sizes[[partition]], most_rows, shape.quantizer.group_rows)

        def read(at: int) -> Codes:
            start = int(self._starts[partition] + parts.starts[at])
            return reader.rows(start, parts.sizes[[at]])[1]

        with each_block(read, range(len(parts.sizes))) as blocks:
            return list(blocks)


@dataclass(frozen=True)
class Partition:
    """A partition's codes, and how they become points."""

    model: Model
    rows: int
    blocks: list[Codes]
    placer: Placer
    placing: Placing
    are_bytes: bool

    @classmethod
    def read(cls, job: LinkingJob, partition: int, rng: np.random.Generator) -> Partition:
        model, rows, blocks = job.model, int(job.sizes[partition]), job.codes_of(partition)
        placer = model.quantizer.placer(model, partition)
        examples = placer.points(_drawn(blocks, EXAMPLES, rng))
        placing = Placing.fit(examples, placer.origin if model.metric.by_dot else None)
        if not (are_bytes := examples.dtype == np.uint8):
            count = min(rows // _THIN_SHARE, _THIN_VALUES // model.shape.components)
            others = _parts([_drawn(blocks, count, rng)], model.shape)
            if count and placing.blurs(examples, map(placer.points, others)):
                placing = placing.by_differences()
        return cls(model, rows, blocks, placer, placing, are_bytes)

    @contextmanager
    def stored(self, threads: int) -> Iterator[Iterator[NDArray[Any]]]:
        """Give up the codes, for blocks of rows as `Steps.points` takes them."""
        if self.are_bytes:
            # Bits take 8 times the room, so only a block at a time is unpacked.
            yield map(self.placer.points, _drained(self.blocks))
            return
        with Lanes(threads, nullcontext) as lanes:
            parts = _parts(_drained(self.blocks), self.model.shape)
            yield lanes.map(lambda part, _: self.placing.stored(self.placer.points(part)), parts)


def _drawn(blocks: list[Codes], count: int, rng: np.random.Generator) -> Codes:
    """Draw about `count` codes from all over the blocks."""
    share = min(count / sum(map(len, blocks)), 1)
    drawn = (
        rng.choice(len(each), max(int(share * len(each)), 1), replace=False) for each in blocks
    )
    return np.concatenate([each[rows] for each, rows in zip(blocks, drawn, strict=True)])


def _parts(blocks: Iterable[Codes], shape: ModelShape) -> Iterator[Codes]:
    step = max(_DECODED_VALUES // shape.components, 1)
    return (each[part] for each in blocks for part in slices(len(each), step))


def _drained(blocks: list[Codes]) -> Iterator[Codes]:
    """Yield the blocks in order, and keep none."""
    blocks.reverse()
    while blocks:
        yield blocks.pop()
