"""What an exact search needs around the graph's top-k kernel, as in `jit`'s search.py."""

from __future__ import annotations

from lance_cuvs.backends.cuda.cost_bounds import (
    HIGHEST_CEILING,
    LARGEST_HALF,
    LOWEST_CEILING,
    NO_ROW,
    OUTLIER_BIAS,
)

SOURCE = (
    f"""
constexpr double LARGEST_HALF = {LARGEST_HALF!r}, OUTLIER_BIAS = {OUTLIER_BIAS!r};
constexpr double LOWEST_CEILING = {LOWEST_CEILING!r}, HIGHEST_CEILING = {HIGHEST_CEILING!r};
constexpr long long NO_ROW = {NO_ROW}LL;
"""
    r"""
struct Vector {
    const char* values;
    long long itemsize;
    double factor;

    // Rounded as on the host. A plain product could be fused with the next sum.
    __device__ double operator[](int j) const {
        return __dmul_rn(factor, itemsize == 8 ? ((const double*)values)[j]
            : itemsize == 4 ? ((const float*)values)[j]
            : widened(((const unsigned short*)values)[j]));
    }
};

extern "C" __global__ void store_vectors(
        const char* vectors, long long itemsize, const double* factors, long long has_factors,
        long long count, long long dimension, const double* centre, double scale, double square,
        double linear, double constant, char* points, long long panels, float* biases) {
    long long row = THREAD / 32, width = panels * PANEL_WIDTH;
    if (row >= count) return;
    Vector vector{vectors + row * dimension * itemsize, itemsize, has_factors ? factors[row] : 1};
    double squares = 0;
    bool fits = true;
    for (int j = threadIdx.x % 32; j < width; j += 32) {
        double value = 0;
        if (j < dimension) {
            value = itemsize > 1 ? vector[j] : vectors[(row * dimension + j) / 8] >> 7 - j % 8 & 1;
            value = (value - centre[j]) * scale;
        }
        if (!(fabs(value) <= LARGEST_HALF)) value = 0, fits = false;
        squares += value * value;
        unsigned short half;
        asm("cvt.rn.f16.f64 %0, %1;" : "=h"(half) : "d"(value));
        ((unsigned short*)points)[row * width + j] = half;
    }
    for (int hop = 1; hop < 32; hop *= 2) squares += __shfl_xor_sync(~0u, squares, hop);
    double bias = square * squares - linear * sqrt(squares) - constant;
    if (!__all_sync(~0u, fits)) bias = OUTLIER_BIAS;
    if (threadIdx.x % 32 == 0) biases[row] = bias;
}

__device__ long long ceiling_of(double threshold, double scale, double slope, double offset) {
    double limit = threshold * scale * slope;
    limit += fabs(limit) / (1LL << 40) + offset;
    limit += fabs(limit) / (1 << 22);
    limit = limit < HIGHEST_CEILING ? fmax(limit, LOWEST_CEILING) : HIGHEST_CEILING;
    return key_of(limit, 0, 0) | NO_ROW;
}

extern "C" __global__ void fill_lists(
        long long* lists, long long count, long long length, long long in_cells, const int* askers,
        const double* thresholds, double scale, const double* slopes, const double* offsets) {
    if (THREAD >= count * length) return;
    long long query = in_cells ? askers[THREAD / length] : THREAD / length;
    lists[THREAD] = ceiling_of(thresholds[query], scale, slopes[query], offsets[query]);
}

__device__ double exact_cost(Vector query, Vector row, int dimension, bool by_dot) {
    auto term = [&](int j) -> double {
        if (row.itemsize == 1) return __popc((query.values[j] ^ row.values[j]) & 255);
        double one = query[j], other = row[j];
        return by_dot ? __dmul_rn(-one, other) : __dmul_rn(one - other, one - other);
    };
    double total = 0;
    for (int j = threadIdx.x % 32; j < (dimension & -32); j += 32) total += term(j);
    for (int hop = 1; hop < 32; hop *= 2) total += __shfl_xor_sync(~0u, total, hop);
    for (int j = dimension & -32; j < dimension; j++) total += term(j);
    return total;
}

__device__ void offer(double* costs, long long* ids, long long k, double cost, long long row_id) {
    auto is_worse = [&](long long at, double other_cost, long long other_id) {
        return costs[at] > other_cost || (costs[at] == other_cost && ids[at] > other_id);
    };
    if (!is_worse(0, cost, row_id)) return;
    long long at = 0;
    for (long long child = 1; child < k; at = child, child = 2 * at + 1) {
        if (child + 1 < k) child += is_worse(child + 1, costs[child], ids[child]);
        if (!is_worse(child, cost, row_id)) break;
        costs[at] = costs[child], ids[at] = ids[child];
    }
    costs[at] = cost, ids[at] = row_id;
}

extern "C" __global__ void rank_lists(
        const long long* lists, long long count, long long length, long long in_cells,
        const int* askers, double* thresholds, double scale, const double* slopes,
        const double* offsets, const char* queries, long long query_itemsize,
        const double* query_factors, long long k, double* kept_costs, long long* kept_ids,
        const char* rows, long long itemsize, const double* row_factors, const long long* row_ids,
        long long has_factors, long long dimension, long long by_dot, long long is_again,
        long long* tops, unsigned char* is_priced, int* num_crowded, int* crowded) {
    long long place = THREAD / 32;
    if (place >= count) return;
    long long query = in_cells ? askers[place] : place, top = tops[query];
    double threshold = thresholds[query], slope = slopes[query], offset = offsets[query];
    long long ceiling = ceiling_of(threshold, scale, slope, offset);
    Vector asking{queries + query * dimension * query_itemsize, query_itemsize,
                  has_factors ? query_factors[query] : 1};
    lists += place * length;
    for (long long end = length, lane = threadIdx.x % 32; end > 0; end -= 32) {
        long long own = lane < end ? lists[end - 1 - lane] : NO_ROW;
        bool is_new = (own & NO_ROW) != NO_ROW && (own > top || !is_again);
        while (unsigned waiting = __ballot_sync(~0u, is_new && own < ceiling)) {
            int chosen = __ffs(waiting) - 1, row = __shfl_sync(~0u, (int)own, chosen);
            is_new &= lane != chosen;
            Vector offered{rows + row * dimension * itemsize, itemsize,
                           has_factors ? row_factors[row] : 1};
            double cost = exact_cost(asking, offered, dimension, by_dot);
            if (lane == 0) {
                offer(kept_costs + query * k, kept_ids + query * k, k, cost, row_ids[row]);
                threshold = kept_costs[query * k], is_priced[row] = 1;
            }
            threshold = __shfl_sync(~0u, threshold, 0);
            ceiling = ceiling_of(threshold, scale, slope, offset);
        }
    }
    __syncwarp();
    if (threadIdx.x % 32) return;
    thresholds[query] = threshold, tops[query] = lists[0];
    if ((lists[0] & NO_ROW) != NO_ROW && lists[0] < ceiling)
        crowded[atomicAdd(num_crowded, 1)] = query;
}
"""
)
