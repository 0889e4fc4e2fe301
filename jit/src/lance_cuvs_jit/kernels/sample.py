"""Kernels that gather and measure chosen rows of the training sample."""

from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.codes import quantized
from lance_cuvs_jit.kernels.ptx import Address, F64s, I32s, Int, Real, U8s, cuda, i32
from lance_cuvs_jit.tiling import BLOCK_THREADS, BLOCK_WARPS


def gather_quantized(
    data: Address,
    row_stride: Int,
    stride: Int,
    itemsize: Int,
    count: Int,
    dimension: Int,
    inv_norms: F64s,
    labels: I32s,
    centroids: F64s,
    unit: Int,
    residual: Int,
    chosen: I32s,
    scale: Real,
    out: Address,
    out_itemsize: Int,
) -> None:
    """Write each chosen row's vector to be quantized, times `scale`. A block takes a row."""
    rows = (
        data, row_stride, stride, itemsize, count, dimension, inv_norms, labels, centroids, unit,
        residual,
    )  # fmt: skip
    for j in range(cuda.threadIdx.x, dimension, BLOCK_THREADS):
        value = quantized(rows, chosen[cuda.blockIdx.x], j) * scale
        ptx.store_float(out + (cuda.blockIdx.x * dimension + j) * out_itemsize, value, out_itemsize)


def square_quantized(
    data: Address,
    row_stride: Int,
    stride: Int,
    itemsize: Int,
    count: Int,
    dimension: Int,
    inv_norms: F64s,
    labels: I32s,
    centroids: F64s,
    unit: Int,
    residual: Int,
    chosen: I32s,
    num_chosen: Int,
    out: F64s,
) -> None:
    """Write the squared length of each chosen row's vector to be quantized, a warp per row."""
    rows = (
        data, row_stride, stride, itemsize, count, dimension, inv_norms, labels, centroids, unit,
        residual,
    )  # fmt: skip
    place = cuda.blockIdx.x * BLOCK_WARPS + (cuda.threadIdx.x >> 5)
    if place >= num_chosen:
        return
    squares = 0.0
    for j in range(cuda.threadIdx.x & 31, dimension, 32):
        value = quantized(rows, chosen[place], j)
        squares += value * value
    squares = ptx.warp_sum(squares, 32)
    if not cuda.threadIdx.x & 31:
        out[place] = squares


def cost_pairs(
    data: Address,
    row_stride: Int,
    stride: Int,
    itemsize: Int,
    count: Int,
    dimension: Int,
    inv_norms: F64s,
    labels: I32s,
    centroids: F64s,
    unit: Int,
    residual: Int,
    chosen: I32s,
    places: I32s,
    num_pairs: Int,
    per_query: Int,
    queries: F64s,
    decoding: Int,
    codes: U8s,
    code_bytes: Int,
    codebook: F64s,
    num_codes: Int,
    width: Int,
    out: F64s,
) -> None:
    """Write a query's cost for a chosen row, or if `decoding` for its code, a warp per pair."""
    rows = (
        data, row_stride, stride, itemsize, count, dimension, inv_norms, labels, centroids, unit,
        residual,
    )  # fmt: skip
    pair = cuda.blockIdx.x * BLOCK_WARPS + (cuda.threadIdx.x >> 5)
    if pair >= num_pairs:
        return
    place, query, cost = places[pair], ptx.quotient(pair, per_query), 0.0
    for j in range(cuda.threadIdx.x & 31, dimension, 32):
        if decoding:
            part = ptx.quotient(j, width)
            if num_codes == 256:
                code = i32(codes[place * code_bytes + part])
            else:
                code = i32(codes[place * code_bytes + (part >> 1)] >> 4 * (part & 1) & 15)
            value = codebook[(part * (num_codes - 1) + code) * width + j]
        else:
            value = quantized(rows, chosen[place], j)
        asked = queries[query * dimension + j]
        if residual:
            offset = asked - centroids[labels[chosen[place]] * dimension + j] - value
            cost += offset * offset
        else:
            cost -= asked * value
    cost = ptx.warp_sum(cost, 32)
    if not cuda.threadIdx.x & 31:
        out[pair] = cost
