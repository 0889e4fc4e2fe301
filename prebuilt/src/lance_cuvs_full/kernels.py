"""The few element-wise steps around cuVS, which CuPy compiles once and caches."""

from __future__ import annotations

from typing import Any

import cupy

from lance_cuvs.numerics.screening import MAX_MAGNITUDE, MIN_LENGTH, RowStatus
from lance_cuvs_full.launching import Kernels

_ROWS_PER_BLOCK = 8

# A warp takes a row. Every parameter is a pointer, a `long long` or a `double`.
MODULE = cupy.RawModule(
    code=rf"""
#define ROW_AND_LANE \
    long long row = blockIdx.x * {_ROWS_PER_BLOCK}LL + threadIdx.x / 32; \
    int lane = threadIdx.x % 32; \
    if (row >= count) return;

__device__ double load(const char* at, long long itemsize) {{
    if (itemsize == 8) return *(const double*)at;
    if (itemsize == 4) return *(const float*)at;
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(*(const unsigned short*)at));
    return value;
}}

extern "C" __global__ void scale_rows(
        long long count, const char* data, long long row_stride, long long stride,
        long long itemsize, long long dimension, long long normalize, long long refuse_zero,
        const double* centre, const double* scale, double clamp,
        const int* labels, const double* columns, long long size,
        float* out, long long pitch, unsigned char* status) {{
    ROW_AND_LANE
    data += row * row_stride;
    double squares = 0;
    bool finite = true;
    for (int j = lane; j < dimension; j += 32) {{
        double value = load(data + j * stride, itemsize);
        squares += value * value;
        finite = finite && isfinite(value);
    }}
    for (int hop = 1; hop < 32; hop *= 2) squares += __shfl_xor_sync(~0u, squares, hop);
    bool zero = squares < {MIN_LENGTH**2!r};
    int verdict = !__all_sync(~0u, finite) ? {RowStatus.NON_FINITE:d}
        : squares > {MAX_MAGNITUDE**2!r} ? {RowStatus.TOO_LARGE:d}
        : zero && refuse_zero ? {RowStatus.ZERO_NORM:d} : 0;
    if (lane == 0 && status) status[row] = verdict;
    double inv_norm = !normalize ? 1.0 : zero ? 0.0 : 1 / sqrt(squares);
    for (int j = lane; j < pitch; j += 32) {{
        double value = 1;  // a spare column picks up a bias
        if (j < dimension) {{
            value = load(data + j * stride, itemsize) * inv_norm;
            if (labels) value -= columns[j * size + labels[row]];
            value = (value - centre[j]) * scale[j];
        }}
        out[row * pitch + j] = verdict ? 0.0 : fmin(fmax(value, -clamp), clamp);
    }}
}}

// Each row's best centroid in float64; a bad row's is the first. `columns` has one in each.
extern "C" __global__ void nearest_exactly(
        long long count, const char* data, long long row_stride, long long stride,
        long long itemsize, long long dimension, long long normalize, long long by_dot,
        const double* columns, long long size, int* labels) {{
    ROW_AND_LANE
    data += row * row_stride;
    double squares = 0, least = 1.7e308;
    for (int j = lane; j < dimension; j += 32) {{
        double value = load(data + j * stride, itemsize);
        squares += value * value;
    }}
    for (int hop = 1; hop < 32; hop *= 2) squares += __shfl_xor_sync(~0u, squares, hop);
    double inv_norm = normalize ? 1 / sqrt(squares) : 1.0;
    int best = 0;
    for (int label = lane; label < size; label += 32) {{
        double cost = 0;
        for (int j = 0; j < dimension; j++) {{
            double value = load(data + j * stride, itemsize) * inv_norm;
            double centroid = columns[j * size + label];
            cost += by_dot ? -value * centroid : (value - centroid) * (value - centroid);
        }}
        if (cost < least) least = cost, best = label;
    }}
    for (int hop = 1; hop < 32; hop *= 2) {{
        double cost = __shfl_xor_sync(~0u, least, hop);
        int label = __shfl_xor_sync(~0u, best, hop);
        if (cost < least || (cost == least && label < best)) least = cost, best = label;
    }}
    if (lane == 0) labels[row] = best;
}}

// The chosen rows' squared distances from their centroids; without labels, from the first.
extern "C" __global__ void square_offsets(
        long long count, const float* points, long long dimension, const int* chosen,
        const int* labels, const float* centroids, double* out) {{
    ROW_AND_LANE
    long long from = chosen[row], label = labels ? labels[from] : 0;
    double squares = 0;
    for (int j = lane; j < dimension; j += 32) {{
        double offset = (double)points[from * dimension + j] - centroids[label * dimension + j];
        squares += offset * offset;
    }}
    for (int hop = 1; hop < 32; hop *= 2) squares += __shfl_xor_sync(~0u, squares, hop);
    if (lane == 0) out[row] = squares;
}}

// The chosen rows, each less its centroid if there are any.
extern "C" __global__ void gather_rows(
        long long count, const float* points, long long dimension, const int* chosen,
        const int* labels, const float* centroids, float* out) {{
    ROW_AND_LANE
    long long from = chosen[row];
    for (int j = lane; j < dimension; j += 32)
        out[row * dimension + j] = points[from * dimension + j]
            - (centroids ? centroids[labels[from] * dimension + j] : 0);
}}

// Adds each part of a row to `sums[part][label]`; see `find_means`.
extern "C" __global__ void add_members(
        long long count, const float* points, long long parts, long long width,
        const char* labels, long long label_bits, long long size,
        const float* centroids, double* sums) {{
    ROW_AND_LANE
    double squares = 0, *sum = 0;
    for (int j = lane; j < parts * width; j += 32) {{
        long long part = j / (int)width, at = row * parts + part, column = j - part * width;
        long long label = label_bits == 32 ? ((const int*)labels)[at]
            : label_bits == 8 ? labels[at] & 255 : labels[at / 2] >> at % 2 * 4 & 15;
        double value = points[row * parts * width + j];
        value -= centroids[(part * size + label) * width + column];
        sum = sums + (part * size + label) * (width + 2);
        atomicAdd(sum + column, value);
        if (column == 0) atomicAdd(sum + width, 1.0);
        if (parts > 1) atomicAdd(sum + width + 1, value * value);
        else squares += value * value;
    }}
    if (parts == 1 && sum) atomicAdd(sum + width + 1, squares);
}}
"""
)
_KERNELS = Kernels(MODULE)


def run(name: str, /, **arguments: Any) -> None:
    """Run a kernel over `count` rows and wait, as cuVS heeds no stream but its own."""
    with cupy.cuda.Stream.ptds as stream:
        blocks = -(-arguments["count"] // _ROWS_PER_BLOCK)
        _KERNELS.launch(name, blocks, 32 * _ROWS_PER_BLOCK, arguments)
        stream.synchronize()
