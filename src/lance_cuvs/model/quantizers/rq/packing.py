"""Where Lance keeps each bit of a RaBitQ code."""

from __future__ import annotations

from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.numerics.arrays import pooled, transpose_groups, untranspose_groups

BLOCK = 64
"""The number of values in a packed block of extra codes. The last is padded with zeros."""

GROUP = 32
_ORDER_IN_GROUP = np.arange(16).reshape(2, 8).T.ravel()
_EACH_BYTE = 0x0101010101010101


def extra_bytes(dimension: int, extra_bits: int) -> int:
    return -(-dimension // BLOCK) * BLOCK * extra_bits // 8


def _words(extra_bits: int) -> list[list[tuple[int, int, int]]]:
    """Describe how a block, 8 words of 8 values, is packed. No bit leaves its byte of a word.

    Each packed word lists its fields from the lowest, as `(source word, first bit, width)`.
    """
    even = extra_bits // 2 * 2
    if even == 2:
        words = [[(word, 0, 2) for word in range(half, 8, 2)] for half in range(2)]
    elif even == 4:
        pairs = (
            [(0, 2), (1, 3), (4, 6), (5, 7)]
            if extra_bits == 5
            else [(0, 1), (2, 3), (4, 5), (6, 7)]
        )
        words = [[(word, 0, 4) for word in pair] for pair in pairs]
    elif even == 6:
        words = [[(word, 0, 6), (6 + word % 2, word // 2 * 2, 2)] for word in range(6)]
    else:
        words = [[(word, 0, 8)] for word in range(even)]
    return words + [[(word, even, 1) for word in range(8)]] * (extra_bits % 2)


def packed_bits(bits: Any, xp: ModuleType) -> Any:
    """Pack `(rows, a multiple of 8)` bits into bytes, lowest bit first."""
    return xp.packbits(bits.ravel(), bitorder="little").reshape(len(bits), -1)


def packed_extras(values: Any, extra_bits: int, xp: ModuleType) -> Any:
    """Pack extra codes, given as `(rows, dimension)` bytes, into Lance's blocks."""
    count, dimension = values.shape
    padded = xp.zeros((count, dimension + -dimension % BLOCK), np.uint8)
    padded[:, :dimension] = values
    if extra_bits == 1:
        return packed_bits(padded, xp)
    blocks = padded.view(np.uint64).reshape(-1, 8)
    packed = xp.zeros((len(blocks), extra_bits), np.uint64)
    for target, fields in enumerate(_words(extra_bits)):
        place = 0
        for word, first, width in fields:
            mask = np.uint64(_EACH_BYTE * ((1 << width) - 1))
            packed[:, target] |= (blocks[:, word] >> np.uint64(first) & mask) << np.uint64(place)
            place += width
    return packed.reshape(count, -1).view(np.uint8)


@cache
def bit_sources(extra_bits: int) -> NDArray[np.int32]:
    """Return the source of each bit of a packed block, lowest first, as `8 * value + bit`."""
    values, bits = np.divmod(np.arange(BLOCK * extra_bits), extra_bits)
    single = np.zeros((len(values), BLOCK), np.uint8)
    single[np.arange(len(values)), values] = 1 << bits
    landed = np.unpackbits(packed_extras(single, extra_bits, np), axis=1, bitorder="little")
    return (8 * values + bits)[landed.argmax(axis=0)].astype(np.int32)


def unpacked_extras(packed: NDArray[np.uint8], extra_bits: int) -> NDArray[np.uint8]:
    """Unpack extra codes to a byte a value: `(rows, dimension padded to whole blocks)`."""
    bits = np.unpackbits(packed, axis=1, bitorder="little").reshape(-1, BLOCK * extra_bits)
    spread = np.zeros((len(bits), 8 * BLOCK), np.uint8)
    spread[:, bit_sources(extra_bits)] = bits
    return np.packbits(spread, bitorder="little").reshape(len(packed), -1)


def interleave_signs(signs: NDArray[np.uint8], sizes: NDArray[np.int64]) -> None:
    """Cut each partition's sign codes into groups of 32 rows and a rest, and transpose each.

    In a whole group, rows 16 apart first swap nibbles, so that a byte has the low ones or the high.
    """
    lengths = _group_lengths(sizes)
    _swap_nibbles(signs, lengths, _ORDER_IN_GROUP, np.arange(16))
    transpose_groups(signs, lengths)


def deinterleave_signs(signs: NDArray[np.uint8], sizes: NDArray[np.int64]) -> None:
    lengths = _group_lengths(sizes)
    untranspose_groups(signs, lengths)
    _swap_nibbles(signs, lengths, np.arange(16), _ORDER_IN_GROUP)


def _group_lengths(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    counts = -(-sizes // GROUP)
    lengths = np.full(counts.sum(), GROUP)
    lengths[counts.cumsum()[sizes > 0] - 1] -= (-sizes % GROUP)[sizes > 0]
    return lengths


def _swap_nibbles(
    signs: NDArray[np.uint8],
    lengths: NDArray[np.int64],
    taken: NDArray[np.intp],
    put: NDArray[np.intp],
) -> None:
    """Swap nibbles between the halves of each whole group, and move rows `taken` to `put`."""
    starts = (lengths.cumsum() - lengths)[lengths == GROUP, None]
    early, late, swapped = pooled((3, len(starts), 16, signs.shape[1]), np.uint8)
    signs.take(starts + taken, axis=0, out=early, mode="clip")
    signs.take(starts + taken + 16, axis=0, out=late, mode="clip")
    np.right_shift(early, 4, out=swapped)
    swapped ^= late
    swapped &= 15
    late ^= swapped
    swapped <<= 4
    early ^= swapped
    signs[starts + put], signs[starts + put + 16] = early, late
