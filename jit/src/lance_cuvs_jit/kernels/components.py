"""IVF_SQ and IVF_FLAT, which code each component by itself. A warp takes a row."""

from lance_cuvs.model.quantizers.sq.bounds import TOP
from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.ptx import Address, F64s, Int, Real, U8s, cuda
from lance_cuvs_jit.tiling import BLOCK_WARPS


def code_scalar(
    data: Address,
    row_stride: Int,
    stride: Int,
    itemsize: Int,
    count: Int,
    dimension: Int,
    status: U8s,
    inv_norms: F64s,
    unit: Int,
    low: Real,
    high: Real,
    out: U8s,
) -> None:
    row = cuda.blockIdx.x * BLOCK_WARPS + (cuda.threadIdx.x >> 5)
    if row >= count or status[row]:
        return
    for j in range(cuda.threadIdx.x & 31, dimension, 32):
        value = ptx.load_float(data + row * row_stride + j * stride, itemsize)
        if unit:
            value = ptx.rounded(value * inv_norms[row], itemsize)
        out[row * dimension + j] = int(min(max((value - low) * TOP / (high - low), 0.0), TOP))


def code_flat(
    data: Address,
    row_stride: Int,
    stride: Int,
    itemsize: Int,
    count: Int,
    dimension: Int,
    status: U8s,
    inv_norms: F64s,
    unit: Int,
    out: Address,
) -> None:
    row = cuda.blockIdx.x * BLOCK_WARPS + (cuda.threadIdx.x >> 5)
    if row >= count or status[row]:
        return
    inv_norm = inv_norms[row] if unit else 1.0
    for j in range(cuda.threadIdx.x & 31, dimension, 32):
        value = ptx.load_float(data + row * row_stride + j * stride, itemsize)
        ptx.store_float(out + (row * dimension + j) * itemsize, value * inv_norm, itemsize)
