"""Finding exact copies among rows. A copy may be missed, but none is made up."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import slices

COPIES_ROW_BYTES = 64
"""The scratch memory for each row."""
_PROBED, _VALUES_AT_ONCE = 64, 1 << 18


def originals_of(rows: NDArray[Any]) -> NDArray[np.intp]:
    """Return for each row the position of its first copy, which may be its own."""
    probed = rows[:, :: -(-rows.shape[1] // _PROBED)]
    # Not BLAS, whose order of summing may depend on the address.
    keys = np.einsum("rw,w->r", probed, np.sqrt(np.arange(2, 2 + probed.shape[1])))
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    originals = firsts[numbers]
    later = np.flatnonzero(originals != np.arange(len(rows)))
    for part in slices(len(later), max(_VALUES_AT_ONCE // rows.shape[1], 1)):
        some = later[part]
        unlike = some[(rows[some] != rows[originals[some]]).any(axis=1)]
        originals[unlike] = unlike
    return originals


def surplus_copies(rows: NDArray[Any], row_ids: NDArray[np.uint64], k: int) -> NDArray[np.intp]:
    """Return the positions of rows that have `k` copies with lower ids, and so lose every tie."""
    originals = originals_of(rows)
    in_crowds = np.flatnonzero(np.bincount(originals)[originals] > k)
    order = in_crowds[np.lexsort((row_ids[in_crowds], originals[in_crowds]))]
    return order[k:][originals[order[k:]] == originals[order[:-k]]]
