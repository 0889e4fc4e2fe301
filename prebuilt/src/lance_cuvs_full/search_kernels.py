"""What an exact search needs around the graph's top-k kernel, as in `jit`'s shortlists.py."""

from __future__ import annotations

from lance_cuvs.backends.cuda.cost_bounds import LARGEST_HALF, NO_ROW, OUTLIER_BIAS

SOURCE = (
    f"""
constexpr double LARGEST_HALF = {LARGEST_HALF!r}, OUTLIER_BIAS = {OUTLIER_BIAS!r};
constexpr long long NO_ROW = {NO_ROW}LL;
"""
    r"""
extern "C" __global__ void store_vectors(
        const char* vectors, long long itemsize, const double* factors, long long has_factors,
        long long count, long long dimension, const double* centre, double scale, double square,
        double linear, double constant, long long first, char* points, long long panels,
        float* biases) {
    long long row = THREAD / 32, width = panels * PANEL_WIDTH;
    if (row >= count) return;
    double factor = has_factors ? factors[row] : 1, squares = 0;
    bool fits = true;
    for (int j = threadIdx.x % 32; j < width; j += 32) {
        double value = 0;
        if (j < dimension) {
            long long at = row * dimension + j;
            value = itemsize == 8 ? ((const double*)vectors)[at]
                : itemsize == 4 ? ((const float*)vectors)[at]
                : itemsize == 2 ? widened(((const unsigned short*)vectors)[at])
                : vectors[at / 8] >> (7 - j % 8) & 1;
            value = (__dmul_rn(value, factor) - centre[j]) * scale;
        }
        if (!(fabs(value) <= LARGEST_HALF)) value = 0, fits = false;
        squares += value * value;
        unsigned short half;
        asm("cvt.rn.f16.f64 %0, %1;" : "=h"(half) : "d"(value));
        ((unsigned short*)points)[(first + row) * width + j] = half;
    }
    for (int hop = 1; hop < 32; hop *= 2) squares += __shfl_xor_sync(~0u, squares, hop);
    double bias = square * squares - linear * sqrt(squares) - constant;
    if (!__all_sync(~0u, fits)) bias = OUTLIER_BIAS;
    if (threadIdx.x % 32 == 0) biases[first + row] = bias;
}

extern "C" __global__ void fill_lists(
        long long* lists, long long count, long long length, const long long* keys) {
    if (THREAD < count * length) lists[THREAD] = keys[THREAD / length];
}

extern "C" __global__ void list_pairs(
        const long long* lists, long long count, long long length, long long* tops,
        int* num_pairs, int* pair_lists, int* pair_rows) {
    if (THREAD >= count) return;
    long long top = tops[THREAD];
    lists += THREAD * length;
    tops[THREAD] = lists[0];
    auto is_new = [&](int at) { return lists[at] > top && (lists[at] & NO_ROW) != NO_ROW; };
    int found = 0;
    for (int at = 0; at < length; at++) found += is_new(at);
    if (!found) return;
    int pair = atomicAdd(num_pairs, found);
    for (int at = 0; at < length; at++)
        if (is_new(at)) pair_lists[pair] = THREAD, pair_rows[pair++] = lists[at] & NO_ROW;
}
"""
)
