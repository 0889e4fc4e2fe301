"""Rows that only seem new: updating any of a row's columns writes it again, with its old vector.

Lance's history does not say whether a `merge_insert` changed the vectors. But the row's dead entry
is still in the index, with the code that the row would get now.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.lance_io.source import Source
from lance_cuvs.lance_io.source.drawing import draw_rows
from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.base import Codes
from lance_cuvs.numerics.nearest import Scores
from lance_cuvs.numerics.screening import as_points
from lance_cuvs.segment.sorting import EncodedRows
from lance_cuvs.segment.stored import StoredSegment

_ROWS = 64
_MOST_DIFFERING = 0.25
"""Of a code's bytes. Another encoder may round each float32, or a few codewords, otherwise."""
_MOST_CHANCE = 0.8


class Moved(NamedTuple):
    share: float
    fragment_ids: set[int]
    """Those in which every row that was looked at had moved."""


def moved_rows(later: Source, segments: Sequence[StoredSegment], model: Model) -> Moved:
    """The later rows whose vectors the segments already have, judged by a sample."""
    rows, row_ids = draw_rows(later, model.metric, _ROWS, 0, most_reads=16 * _ROWS)
    if not len(rows):
        return Moved(0.0, set())
    points = as_points(rows, model.metric)
    labels = Scores(model.centroids, model.metric.by_dot).best(points).astype(np.uint32)
    # IVF_RQ's other fields differ from one encoder to the next.
    wanted = model.shape.split(model.quantizer.coder(model, np).encode(points, labels)[0])[0]
    is_found, by_chance = np.zeros(len(rows), bool), np.zeros(len(rows), bool)

    def look_at(block: EncodedRows) -> None:
        codes = model.shape.split(block.codes)[0]
        for at in np.flatnonzero(np.isin(labels, block.partition_ids)):
            beside = codes[slice(*block.partition_ids.searchsorted([labels[at], labels[at] + 1]))]
            if _are_alike(beside, wanted[at]).any():
                is_found[at] = True
            # Short codes are shared by different rows, as often as an entry's is by another.
            if _are_alike(beside, beside[at * len(beside) // len(rows)]).sum() > 1:
                by_chance[at] = True

    for segment in segments:
        segment.scan(look_at, labels)
    if (chance := by_chance.mean()) > _MOST_CHANCE:
        return Moved(0.0, set())
    homes = later.addresses_of(row_ids) >> 32
    share = max((is_found.mean() - chance) / (1 - chance), 0)
    return Moved(float(share), set(np.setdiff1d(homes[is_found], homes[~is_found]).tolist()))


def _are_alike(codes: Codes, code: Codes) -> NDArray[np.bool_]:
    return np.asarray(np.count_nonzero(codes != code, axis=1) <= _MOST_DIFFERING * len(code))
