"""Whether a live segment's codes are those of its rows: by its checksums, or else by a sample."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.lance_io.source import Source
from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.pq import unpacked
from lance_cuvs.model.quantizers.search_codes import with_loss
from lance_cuvs.model.quantizers.search_codes.loss import SearchLoss
from lance_cuvs.numerics.arrays import Floats, sub_vectors
from lance_cuvs.numerics.screening import RowStatus, as_points, screen
from lance_cuvs.runtime.errors import InvalidModelError, StorageError
from lance_cuvs.segment.sorting import EncodedRows
from lance_cuvs.segment.stored import StoredSegment

Key = Callable[[EncodedRows], NDArray[Any]]
"""A function that ranks a segment's entries. The highest are checked against their rows."""

_ROWS_PER_KEY = 256
_NEAR_TIE, _MOST_EXCESS = 1.05, 1.5
"""Limits on the ratio of a code's error to that of the right code."""


def is_sound(
    segment: StoredSegment, source: Source, fragment_ids: set[int], loss: SearchLoss | None
) -> bool:
    """Whether a segment's codes are fit to copy. A false alarm costs only encoding them again."""
    try:
        if segment.checksums is not None:
            return segment.matches(segment.checksums)
        return not (any(segment.signs()) or _has_faults(segment, source, fragment_ids, loss))
    except StorageError:
        return False


def has_damaged_codes(
    segment: StoredSegment, source: Source, fragment_ids: set[int], turn: int
) -> bool:
    """Whether the part of a segment's codes that `turn` selects is damaged.

    Without checksums, zeros are a sign of damage. They can also be right, so those codes are
    sampled and compared with their rows.
    """
    if segment.checksums is not None:
        return not segment.matches(segment.checksums, turn)
    signs = segment.signs(turn)
    if signs.is_undecodable:
        return True
    if source.column.multivector:  # its entries repeat an id, and cannot be sampled by row
        return False
    if signs.repeats_an_id:
        return True
    with suppress(InvalidModelError):  # only Lance can judge the codes of its other types
        if signs.partitions_with_zeros:
            only = np.array(signs.partitions_with_zeros, np.uint32)
            return _has_faults(segment, source, fragment_ids, None, only)
    return False


def is_miscoded(
    segment: StoredSegment, source: Source, fragment_ids: set[int], loss: SearchLoss | None
) -> bool:
    """Whether Lance's upkeep has wrongly chosen any row's IVF_PQ codewords by dot product.

    Such rows are the newest, unless a compaction has hidden that, and they get long codewords. So
    the sample has the highest row ids and the longest codewords.
    """
    model, spaces = segment.model, segment.model.shape.sub_spaces
    squares = np.square(model.codebook, dtype=np.float64).sum(axis=2)

    def length(entries: EncodedRows) -> Floats:
        words = unpacked(entries.codes, spaces)
        return np.asarray(sum(squares[at, words[:, at]] for at in range(spaces.count)))

    points, entries = _sample(segment, source, fragment_ids, [lambda each: each.row_ids, length])
    if not len(points):
        return False
    words, by_dot = unpacked(entries.codes, spaces), np.zeros(len(points))
    for at, part in enumerate(sub_vectors(points, spaces.count)):
        by_dot += words[:, at] == (part @ model.codebook[at].T).argmax(axis=1)
    # A loss's summary gives other codes than the whole loss did.
    excess = _NEAR_TIE if loss is None else _MOST_EXCESS
    return bool(
        ((by_dot > 0.9 * spaces.count) & _far_off(points, entries, model, loss, excess)).any()
    )


def _has_faults(
    segment: StoredSegment,
    source: Source,
    fragment_ids: set[int],
    loss: SearchLoss | None,
    only: NDArray[np.uint32] | None = None,
) -> bool:
    points, entries = _sample(segment, source, fragment_ids, [_at_random, _zeros], only)
    if not len(points):
        return False
    model = segment.model
    if model.shape.sub_spaces.count:
        return bool(_far_off(points, entries, model, loss, _MOST_EXCESS).any())
    with np.errstate(all="ignore"):  # damaged floats can be anything
        checker = model.quantizer.lenient_checker(model)
        return bool(checker.faults(points, entries.partition_ids, entries.codes).any())


def _zeros(entries: EncodedRows) -> NDArray[np.intp]:
    return np.asarray(np.count_nonzero(entries.codes == 0, axis=1) + 8 * (entries.row_ids == 0))


def _at_random(entries: EncodedRows) -> NDArray[np.uint64]:
    return entries.row_ids * np.uint64(0x9E37_79B9_7F4A_7C15)


def _sample(
    segment: StoredSegment,
    source: Source,
    fragment_ids: set[int],
    keys: list[Key],
    only: NDArray[np.uint32] | None = None,
) -> tuple[NDArray[np.float64], EncodedRows]:
    """Return the points and the entries of the valid rows that rank highest by any key.

    `only` limits the sample to those partitions.
    """
    homes, lock = np.array([*fragment_ids], np.uint64), threading.Lock()
    best = EncodedRows.empty(0, segment.model.shape.code_bytes)

    def highest(entries: EncodedRows, among: NDArray[np.intp]) -> EncodedRows:
        ranked = (among[np.argsort(key(entries)[among])[-_ROWS_PER_KEY:]] for key in keys)
        return entries.take(np.unique(np.concatenate(list(ranked))))

    def look_at(block: EncodedRows) -> None:
        nonlocal best
        block = block._replace(row_ids=source.remapped(block.row_ids))
        is_covered = np.isin(source.addresses_of(block.row_ids) >> 32, homes)
        found = highest(block, np.flatnonzero(is_covered))
        with lock:
            both = EncodedRows.joined([best, found])
            best = highest(both, np.arange(len(both.row_ids)))

    segment.scan(look_at, only)
    if not len(best.row_ids):
        return np.empty((0, source.column.dimension)), best
    row_ids, vectors = source.vectors_of(np.unique(best.row_ids))
    valid = screen(vectors, segment.metric) == RowStatus.VALID
    # By entry and not by row: damage can give many entries one id.
    places = dict(zip(row_ids[valid].tolist(), np.flatnonzero(valid).tolist(), strict=True))
    entries = best.take(np.flatnonzero(np.isin(best.row_ids, row_ids[valid])))
    found = vectors[[places[each] for each in entries.row_ids.tolist()]]
    return as_points(found, segment.metric), entries


def _far_off(
    points: Floats, entries: EncodedRows, model: Model, loss: SearchLoss | None, excess: float
) -> NDArray[np.bool_]:
    """Return which IVF_PQ codes have over `excess` times the error of any that we might choose."""
    labels, decoder = entries.partition_ids, model.quantizer.decoder(model)
    models = [model] if loss is None else [model, with_loss(model, loss)]
    ours = (each.quantizer.coder(each, np).encode(points, labels)[0] for each in models)
    quantized = points if decoder.by_dot else points - model.centroids[labels]
    error, *right = (
        np.square(decoder.rows(codes) - quantized).sum(axis=1) for codes in (entries.codes, *ours)
    )
    allowed = excess * np.max(right, axis=0) + 1e-3 * np.vecdot(quantized, quantized)
    return np.asarray(error > allowed)
