"""Finding the segments in which Lance's own upkeep has left wrong codes."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.arrays import sub_vectors
from lance_cuvs.model import Floats, Model
from lance_cuvs.quantizers.pq import unpacked
from lance_cuvs.quantizers.search import with_loss
from lance_cuvs.quantizers.search.loss import SearchLoss
from lance_cuvs.screening import RowStatus, screen
from lance_cuvs.segment.stored import StoredSegment
from lance_cuvs.source import Source

_PARTITIONS, _ROWS = 8, 16
_MOST_EXCESS = 1.5
"""Of a code's error over the right one's. A near tie that went the other way is close to 1."""


def is_miscoded(
    segment: StoredSegment, source: Source, fragment_ids: set[int], loss: SearchLoss | None
) -> bool:
    """Judged by the likeliest rows of a few partitions. The codes must stand for whole vectors."""
    model, sizes = segment.model, segment.partition_sizes
    filled, starts = np.flatnonzero(sizes), sizes.cumsum() - sizes
    models = [model] if loss is None else [model, with_loss(model, loss)]
    coders = [each.quantizer.coder(each, np) for each in models]
    decoder = model.quantizer.estimator(model)
    for partition in filled[:: -(-len(filled) // _PARTITIONS) or 1]:
        row_ids, codes = segment.rows(int(starts[partition]), sizes[partition, None])
        suspects = _suspects(row_ids, decoder.rows(codes), source, fragment_ids)
        found, vectors = source.vectors_of(row_ids[suspects])
        valid = screen(vectors, model.metric) == RowStatus.VALID
        if not valid.any():
            continue
        points = vectors[valid].astype(np.float64)
        stored = codes[suspects[row_ids[suspects].searchsorted(found[valid])]]
        labels = np.full(len(points), partition, np.uint32)
        tried = [stored, *(coder.encode(points, labels)[0] for coder in coders)]
        error, *right = (np.square(decoder.rows(each) - points).sum(1) for each in tried)
        wrong = error > _MOST_EXCESS * np.max(right, axis=0) + 1e-3 * np.vecdot(points, points)
        if loss is not None:  # whose summary gives other codes than the whole loss did
            wrong &= _is_by_dot_product(points, stored, model)
        if wrong.any():
            return True
    return False


def _is_by_dot_product(points: Floats, codes: NDArray[np.uint8], model: Model) -> NDArray[np.bool_]:
    """Whether nearly every codeword is the one that Lance would pick."""
    spaces = model.shape.sub_spaces
    products = sub_vectors(points, spaces.count) @ model.codebook.swapaxes(1, 2)
    return np.asarray(np.mean(unpacked(codes, spaces) == products.argmax(axis=2).T, axis=1) > 0.9)


def _suspects(
    row_ids: NDArray[np.uint64], decoded: Floats, source: Source, fragment_ids: set[int]
) -> NDArray[np.intp]:
    """Places by rising id: the newest rows, and the longest, as a dot product picks long words."""
    homes = source.addresses_of(row_ids) >> 32
    covered = np.flatnonzero(np.isin(homes, np.array([*fragment_ids], np.uint64)))
    keys = row_ids, np.vecdot(decoded, decoded)
    places = np.union1d(*(covered[np.argsort(key[covered])[-_ROWS:]] for key in keys))
    return places[np.argsort(row_ids[places])]
