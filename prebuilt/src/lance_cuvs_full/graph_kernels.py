"""The kernels of a graph's steps and of exact search, which CuPy compiles once and caches.

cuVS's CAGRA is slower, has no seed, and leaves tight clusters out of reach. These give the same
graphs as `jit`'s, whose files say how each works. Every parameter is 8 bytes wide.
"""

from __future__ import annotations

import cupy

from lance_cuvs.backends.cuda.graph_sizes import ARITY, KERNEL_THREADS, PANEL_WIDTH, THREADS, TILE
from lance_cuvs.backends.cuda.workspace import Workspace
from lance_cuvs.graph.steps import CANDIDATES, EMPTY, LEAST_SQUARE, MIXER, ROW_MASK, Among
from lance_cuvs_full import search_kernels
from lance_cuvs_full.arrays import reporting_failures
from lance_cuvs_full.launching import Kernels

OLDEST_GPU = (7, 5)

_CONSTANTS = f"""
constexpr int ARITY = {ARITY}, PANEL_WIDTH = {PANEL_WIDTH}, THREADS = {THREADS}, TILE = {TILE};
constexpr int CANDIDATES = {CANDIDATES}, ROW_MASK = {ROW_MASK}, EARLIER = {Among.EARLIER:d};
constexpr long long EMPTY = {EMPTY}LL, MIXER = {MIXER}LL;
constexpr double LEAST_SQUARE = {LEAST_SQUARE!r};
"""

_KEYS = r"""
#define INF __int_as_float(0x7F800000)
#define THREAD (blockIdx.x * (long long)THREADS + threadIdx.x)

__device__ int ordered(int bits) { return bits ^ (bits >> 31 & ROW_MASK); }
__device__ int row_of(long long key, int owner) { return (key ^ owner * MIXER) & ROW_MASK; }
__device__ float cost_of(long long key) { return __int_as_float(ordered(key >> 32)); }
__device__ long long key_of(float cost, int row, int owner) {
    return ordered(__float_as_int(cost)) * (1LL << 32) | row_of(row, owner);
}
"""

_POINTS = r"""
__device__ float widened(unsigned short half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

// A warp writes a point, whose components `component` gives.
template <typename Component> __device__ void write_point(
        Component component, long long row, bool by_dot, const double* origin, char* points,
        int width, float* halves, float* biases, float* weights) {
    double sums[3] = {};
    for (int j = threadIdx.x % 32; j < width; j += 32) {
        unsigned short half;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(component(j)));
        ((unsigned short*)points)[row * width + j] = half;
        double value = widened(half), zero = by_dot ? origin[j] : 0;
        sums[0] += value * value;
        sums[1] += (value - zero) * (value - zero);
        sums[2] += value * zero;
    }
    for (double& sum : sums)
        for (int hop = 1; hop < 32; hop *= 2) sum += __shfl_xor_sync(~0u, sum, hop);
    if (threadIdx.x % 32) return;
    halves[row] = sums[0] / 2;
    biases[row] = by_dot ? sums[2] : sums[0] / 2;
    weights[row] = by_dot ? 1 / fmax(sums[1], LEAST_SQUARE) : 1;
}

extern "C" __global__ void store_points(
        const char* rows, long long itemsize, long long count, long long dimension,
        const float* centre, long long first, long long by_dot, const double* origin,
        char* points, long long panels, float* halves, float* biases, float* weights) {
    long long row = THREAD / 32;
    auto component = [&](int j) -> float {
        if (j >= dimension) return 0;
        const char* at = rows + (row * dimension + j) * itemsize;
        return (itemsize == 1 ? *(const unsigned char*)at : *(const float*)at) - centre[j];
    };
    if (row < count) write_point(component, first + row, by_dot, origin, points,
                                 panels * PANEL_WIDTH, halves, biases, weights);
}

extern "C" __global__ void average_points(
        const char* source, const int* members, const int* starts, long long count,
        long long by_dot, const double* origin, char* points, long long panels,
        float* halves, float* biases, float* weights) {
    long long cell = THREAD / 32, width = panels * PANEL_WIDTH;
    auto component = [&](int j) -> float {
        int first = starts[cell], last = starts[cell + 1], taken = 0;
        float total = 0;
        for (int at = first; at < last; at += max((last - first) / 256, 1), taken++)
            total += widened(((const unsigned short*)source)[members[at] * width + j]);
        return total / taken;
    };
    if (cell < count)
        write_point(component, cell, by_dot, origin, points, width, halves, biases, weights);
}
"""

_PRODUCTS = r"""
// One panel of some points. Its 16-byte chunks are permuted, so that loads meet no bank twice.
template <int ROWS> struct Panel {
    uint4 chunks[ROWS][8];

    __device__ void gather(const char* points, const int* rows, long long panels, int panel) {
        uint4 held[8];
        int chunk = threadIdx.x % 8, first = threadIdx.x / 8;
        for (int i = 0; i < 8; i++) {
            long long row = rows[first + i * ROWS / 8];
            held[i] = __ldg((const uint4*)points + (row * panels + panel) * 8 + chunk);
        }
        for (int i = 0; i < 8; i++) chunks[first + i * ROWS / 8][chunk ^ first % 8] = held[i];
    }

    // A chunk of each of 32 rows, as the tensor cores take them.
    __device__ void load(unsigned (&out)[4], int first, int chunk) const {
        const uint4* at = &chunks[first + threadIdx.x % 32][chunk ^ threadIdx.x % 8];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
            : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
            : "r"((unsigned)__cvta_generic_to_shared(at)) : "memory");
    }
};

// `sums[eight][2 * r + c]` is of the warp's row `lane / 4 + 8 * r`, and the column
// `8 * eight + 2 * (lane % 4) + c`.
template <int ROWS> __device__ void add_products(
        float (&sums)[ROWS / 8][8], const Panel<ROWS>& rows, const Panel<ROWS>& columns) {
    #pragma unroll
    for (int chunk = 0; chunk < 8; chunk += 2) {
        unsigned a[2][4], b[2][4];
        for (int k = 0; k < 2; k++) rows.load(a[k], threadIdx.x & ~31, chunk + k);
        #pragma unroll
        for (int at = 0; at < ROWS / 4; at++) {
            int eight = at / 2, slab = at % 2 * 2, e = eight % 4;
            if (at % 8 == 0)
                for (int k = 0; k < 2; k++) columns.load(b[k], 8 * eight, chunk + k);
            float* sum = sums[eight] + 2 * slab;
#if __CUDA_ARCH__ >= 800
            asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
                : "r"(a[0][slab]), "r"(a[0][slab + 1]), "r"(a[1][slab]), "r"(a[1][slab + 1]),
                  "r"(b[0][e]), "r"(b[1][e]));
#else
            for (int k = 0; k < 2; k++)
                asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                    "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                    : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
                    : "r"(a[k][slab]), "r"(a[k][slab + 1]), "r"(b[k][e]));
#endif
        }
    }
}
"""

_TOP_K = r"""
__device__ long long replace_worst(long long* heap, int length, long long key) {
    long long highest = key;
    for (int at = 0, child; ; at = child) {
        long long rising = key;
        child = 0;
        if (ARITY * at + 1 < length)
            for (int number = 1; number <= ARITY; number++) {
                int place = min(ARITY * at + number, length - 1);
                if (heap[place] > rising) rising = heap[place], child = place;
            }
        heap[at] = rising;
        highest = max(highest, rising);
        if (!child) return highest;
    }
}

extern "C" __global__ __launch_bounds__(TILE, 3) void keep_nearest(
        const char* points, const float* biases, long long count, const char* targets,
        const float* target_biases, long long num_targets, long long panels, long long among,
        long long in_cells, const int* askers, const int* tile_cells, const int* members,
        const int* starts, long long by_place, long long* lists, long long length) {
    __shared__ Panel<TILE> asking, offered;
    __shared__ int asker_rows[TILE], target_rows[TILE];
    __shared__ float tile_biases[TILE], strip[TILE][17];
    int thread = threadIdx.x, lane = thread % 32, first = 0, last = num_targets;
    int asker = blockIdx.x * TILE + thread;
    if (in_cells) {
        int cell = tile_cells[blockIdx.x];
        if (cell < 0) return;
        first = starts[cell], last = starts[cell + 1], asker = askers[asker];
    }
    bool asks = 0 <= asker && asker < count;
    asker_rows[thread] = asks ? asker : 0;
    long long* heap = lists + (by_place ? blockIdx.x * TILE + thread : asker) * length;
    long long highest = asks ? heap[0] : 0;
    float limit = asks ? cost_of(highest) : -INF, bias = asks ? biases[asker] : 0;

    for (int tile = first; tile < last; tile += TILE) {
        int target = min(tile + thread, last - 1);
        if (in_cells) target = members[target];
        __syncthreads();
        target_rows[thread] = target;
        tile_biases[thread] = tile + thread < last ? target_biases[target] : INF;
        float sums[TILE / 8][8] = {};
        for (int panel = 0; panel < panels; panel++) {
            __syncthreads();
            asking.gather(points, asker_rows, panels, panel);
            offered.gather(targets, target_rows, panels, panel);
            __syncthreads();
            add_products(sums, asking, offered);
        }
        #pragma unroll
        for (int start = 0; start < TILE; start += 16) {
            bool enters = false;
            #pragma unroll
            for (int r = 0; r < 4; r++) {
                int row = lane / 4 + 8 * r;
                float own = __shfl_sync(~0u, bias, row), worst = __shfl_sync(~0u, limit, row);
                for (int i = 0; i < 4; i++) {
                    int column = i / 2 * 8 + lane % 4 * 2 + i % 2;
                    float& cost = sums[start / 8 + i / 2][2 * r + i % 2];
                    cost = (own + tile_biases[start + column]) - cost;
                    enters |= cost <= worst;
                }
            }
            if (!__any_sync(~0u, enters)) continue;
            #pragma unroll
            for (int i = 0; i < 16; i++) {
                int row = thread - lane + lane / 4 + 4 * (i & 6);
                strip[row][(i & 8) + lane % 4 * 2 + i % 2] = sums[start / 8 + i / 8][i % 8];
            }
            __syncwarp();
            unsigned close = 0;
            for (int i = 0; i < 16; i++) close |= (strip[thread][i] <= limit) << i;
            for (; close; close &= close - 1) {
                int column = __ffs(close) - 1, row = target_rows[start + column];
                long long key = key_of(strip[thread][column], row, by_place ? 0 : asker);
                if (key < highest && !(among == EARLIER ? row >= asker : among && row == asker))
                    limit = cost_of(highest = replace_worst(heap, length, key));
            }
            __syncwarp();
        }
    }
}
"""

_PRUNING = r"""
extern "C" __global__ void prune(
        const char* points, long long panels, const float* halves, const float* biases,
        const float* weights, long long* lists, double alpha, long long fill, long long keep) {
    __shared__ Panel<CANDIDATES> candidates;
    __shared__ long long words[CANDIDATES], sorted[CANDIDATES];
    __shared__ int rows[CANDIDATES];
    __shared__ float half[CANDIDATES], own[CANDIDATES];
    int owner = blockIdx.x, thread = threadIdx.x, lane = thread % 32, rank = 0;
    lists += (long long)owner * CANDIDATES;
    long long key = words[thread] = lists[thread];
    __syncthreads();
    for (int other = 0; other < CANDIDATES; other++)
        rank += words[other] < key || (words[other] == key && other < thread);
    sorted[rank] = key;
    int filled = __syncthreads_count(key < EMPTY);
    if (filled <= fill) {
        lists[rank] = key;
        return;
    }

    key = sorted[thread];
    int row = rows[thread] = key < EMPTY ? row_of(key, owner) : owner;
    float product = biases[owner] + biases[row] - cost_of(key);
    half[thread] = halves[row];
    own[thread] = weights[owner] * fmaxf(halves[owner] + halves[row] - product, 0);
    float sums[CANDIDATES / 8][8] = {};
    for (int panel = 0; panel < panels; panel++) {
        __syncthreads();
        candidates.gather(points, rows, panels, panel);
        __syncthreads();
        add_products(sums, candidates, candidates);
    }
    #pragma unroll
    for (int r = 0; r < 4; r++) {
        int i = thread - lane + lane / 4 + 8 * r;
        float weight = (float)alpha * weights[rows[i]];
        unsigned long long hidden = 0;
        #pragma unroll
        for (int at = 0; at < CANDIDATES / 4; at++) {
            int j = at / 2 * 8 + lane % 4 * 2 + at % 2;
            float between = fmaxf(half[i] + half[j] - sums[at / 2][2 * r + at % 2], 0);
            hidden |= (unsigned long long)(weight * between <= own[j]) << j;
        }
        for (int hop = 1; hop < 4; hop *= 2) hidden |= __shfl_xor_sync(~0u, hidden, hop);
        if (lane % 4 == 0) words[i] = hidden;
    }
    __syncthreads();

    unsigned long long present = filled == CANDIDATES ? ~0ULL : (1ULL << filled) - 1;
    unsigned long long left = present, kept = 0;
    for (int count = 0; count < keep && left; count++) {
        int nearest = __ffsll(left) - 1;
        kept |= 1ULL << nearest;
        left &= ~(kept | words[nearest]);
    }
    for (int count = __popcll(kept); count < fill; count++) {
        left = present & ~kept;
        kept |= left & -left;
    }
    if (kept >> thread & 1) lists[__popcll(kept & ~(~0ULL << thread))] = key;
    if (thread >= __popcll(kept)) lists[thread] = EMPTY;
}
"""

_LISTS = r"""
extern "C" __global__ void rank_probes(
        const long long* lists, long long count, long long length, int* labels) {
    long long row = THREAD / length, rank = 0;
    if (row >= count) return;
    for (int other = 0; other < length; other++)
        rank += lists[row * length + other] < lists[THREAD];
    labels[rank * count + row] = row_of(lists[THREAD], row);
}

extern "C" __global__ void count_askers(const int* labels, long long count, int* counts) {
    if (THREAD < count) atomicAdd(counts + labels[THREAD], 1);
}

extern "C" __global__ void lay_tiles(int* counts, long long num_cells, int* tile_cells) {
    if (THREAD >= num_cells) return;
    int tiles = (counts[THREAD] + TILE - 1) / TILE, first = atomicAdd(counts + num_cells, tiles);
    counts[THREAD] = first * TILE;
    for (int tile = first; tile < first + tiles; tile++) tile_cells[tile] = THREAD;
}

extern "C" __global__ void place_askers(
        const int* labels, long long count, int* counts, int* askers) {
    if (THREAD < count) askers[atomicAdd(counts + labels[THREAD], 1)] = THREAD;
}

extern "C" __global__ void link_back(const long long* lists, long long count, long long* both) {
    long long row = THREAD / CANDIDATES, key = row < count ? lists[THREAD] : EMPTY;
    if (key == EMPTY) return;
    int other = row_of(key, row);
    key = key_of(cost_of(key), row, other);
    long long *place = both + (long long)other * CANDIDATES, *end = place + CANDIDATES;
    while (place < end && *(volatile long long*)place < key) place++;
    for (; place < end && key != EMPTY; place++) {
        long long earlier = atomicMin(place, key);
        key = earlier == key ? EMPTY : max(earlier, key);
    }
}

extern "C" __global__ void list_rows(
        const long long* lists, long long first, long long count, long long length,
        long long width, int* out) {
    if (THREAD >= count * width) return;
    long long owner = first + THREAD / width, key = lists[owner * length + THREAD % width];
    out[THREAD] = key < EMPTY ? row_of(key, owner) : -1;
}
"""

_SOURCES = [_CONSTANTS, _KEYS, _POINTS, _PRODUCTS, _TOP_K, _PRUNING, _LISTS, search_kernels.SOURCE]
KERNELS = Kernels(cupy.RawModule(code="".join(_SOURCES)))


def launch(workspace: Workspace, name: str, blocks: int, /, **arguments: object) -> None:
    with cupy.cuda.Stream.from_external(workspace.stream), reporting_failures(f"running {name}"):
        KERNELS.launch(name, blocks, KERNEL_THREADS[name], arguments)
