"""Lance's fast rotation: rounds of random signs and a Hadamard transform."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

ROUNDS = 4
_WIDEST_MATRIX = 1024
"""The largest dimension at which one matrix product is quicker than the rotation's many steps."""


def signs_of(codebook: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Unpack the rotation's signs: `(ROUNDS, dimension)`, each 1 or -1."""
    return 1 - 2 * np.unpackbits(codebook, axis=1, bitorder="little").astype(np.float32)


def window_of(dimension: int) -> int:
    """How many components a round transforms: the first, and in odd rounds the last."""
    return 1 << dimension.bit_length() - 1


def matrix_values(dimension: int) -> int:
    """Return the number of values in the rotation's matrix, or 0 if it is too wide to hold."""
    return dimension * dimension if dimension <= _WIDEST_MATRIX else 0


class Rotation:
    """Lance's orthogonal rotation, to be called on `(rows, dimension)` arrays of `dtype`."""

    def __init__(self, codebook: NDArray[np.uint8], xp: ModuleType, dtype: DTypeLike) -> None:
        self._xp, self._signs = xp, xp.asarray(signs_of(codebook), dtype)
        dimension = self._signs.shape[1]
        self._window = window_of(dimension)
        # A Hadamard matrix is the Kronecker product of any two that are as large together.
        side = 1 << self._window.bit_length() // 2
        self._left, self._right = (
            xp.asarray(_hadamard(size), dtype) for size in (side, self._window // side)
        )
        self._matrix = None
        if matrix_values(dimension):
            self._matrix = self._in_rounds(xp.eye(dimension, dtype=dtype))

    def __call__(self, rows: Any) -> Any:
        return self._in_rounds(rows) if self._matrix is None else rows @ self._matrix

    def _in_rounds(self, rows: Any) -> Any:
        (count, dimension), window = rows.shape, self._window
        for number, signs in enumerate(self._signs):
            rows = rows * signs
            part = rows[:, -window:] if number % 2 else rows[:, :window]
            mixed = part.reshape(-1, len(self._right)) @ self._right
            mixed = self._left @ mixed.reshape(count, len(self._left), len(self._right))
            part[...] = mixed.reshape(count, window)
            if window < dimension:
                first, second = rows[:, : dimension // 2], rows[:, dimension // 2 :]
                rows = self._xp.concatenate([first + second, first - second], axis=1)
                rows *= math.sqrt(0.5)
        return rows


def _hadamard(size: int) -> NDArray[np.float64]:
    """Return Sylvester's Hadamard matrix, made orthonormal."""
    indices = np.arange(size)
    return (-1.0) ** np.bitwise_count(indices[:, None] & indices) / math.sqrt(size)
