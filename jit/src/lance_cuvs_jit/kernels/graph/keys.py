"""Making a list's keys, and taking them apart."""

from lance_cuvs.graph.steps import MIXER, ROW_MASK
from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.ptx import device


@device
def _ordered(bits: int) -> int:
    """Turn a float's bits into an integer of the same order, or back."""
    return bits ^ (bits >> 31 & ROW_MASK)


@device
def key_of(cost: float, row: int, owner: int) -> int:
    return _ordered(ptx.bits_of(cost)) << 32 | (row ^ owner * MIXER) & ROW_MASK


@device
def cost_of(key: int) -> float:
    return ptx.float_of(_ordered(key >> 32))


@device
def row_of(key: int, owner: int) -> int:
    return (key ^ owner * MIXER) & ROW_MASK
