"""PQ codes: residuals are formed in float64, ranked in float32, and settled where close."""

import math

import numpy as np

from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.ptx import (
    WARP,
    Address,
    F32Address,
    F32s,
    F64s,
    I32s,
    Int,
    Registers,
    U8s,
    cuda,
    device,
    f32,
    i32,
)
from lance_cuvs_jit.kernels.settle import better_of_warp
from lance_cuvs_jit.tiling import (
    CODE_COMPONENTS,
    CODE_PITCH,
    CODE_ROWS,
    CODE_THREADS,
    CODES_AT_ONCE,
    PADDING_BIAS,
)

_FARTHEST = 1e18  # longer codewords overflow float32 scores, so only float64 looks at them
_SUMS = 4 * CODES_AT_ONCE

Rows = tuple[int, int, int, int, int, int, F64s, I32s, F64s, int, int]
"""The rows that `quantized` reads: data, row stride, stride, item size, count, dimension, inverse
norms, partitions, centroids, and whether to normalise and to subtract the centroid."""


@device
def quantized(rows: Rows, row: int, j: int) -> float:
    """Component `j` of what Lance quantizes for a row."""
    data, row_stride, stride, itemsize, _, dimension = rows[:6]
    inv_norms, labels, centroids, unit, residual = rows[6:]
    value = ptx.load_float(data + row * row_stride + j * stride, itemsize)
    if unit:
        value *= inv_norms[row]
    if residual:
        value -= centroids[labels[row] * dimension + j]
    return value


def tabulate_codes(
    codebook: F64s,
    num_codes: Int,
    width: Int,
    repeated: U8s,
    centre: F64s,
    scales: F64s,
    table: F32s,
    padded: Int,
) -> None:
    """Fill the `(width + 1, padded)` tables: biases, then scaled codewords. A block per table."""
    part, code = cuda.blockIdx.x, cuda.threadIdx.x
    if code >= padded:
        return
    index, column = part * num_codes + code, part * (width + 1) * padded + code
    usable = code < num_codes and not repeated[index]
    squares = 0.0
    for j in range(width):
        value = 0.0
        if usable:
            value = (codebook[index * width + j] - centre[part * width + j]) * scales[part]
        table[column + (j + 1) * padded] = value if abs(value) < _FARTHEST else 0.0
        squares += value * value
    table[column] = f32(-squares / 2) if usable and squares < _FARTHEST**2 else PADDING_BIAS


@device
def _stage(
    rows: Rows,
    first_row: int,
    first: int,
    count: int,
    centre: F64s,
    scale: float,
    shared: int,
    staged: F32s,
    keeps: bool,
    is_kept: bool,
) -> None:
    """Fill `shared[j][row]` with `count` components of the block's rows, scaled.

    Those that are needed again are kept in `staged`, as most GPUs are slow at float64.
    """
    cuda.syncthreads()  # the last piece is no longer being read
    for j in range(cuda.threadIdx.x & 7, count, 8):
        for i in range(CODE_ROWS * 8 // CODE_THREADS):
            slot = (cuda.threadIdx.x >> 3) + i * (CODE_THREADS // 8)
            row = min(first_row + slot, rows[4] - 1)
            if is_kept:
                value = staged[row * rows[5] + first + j]
            else:
                value = f32((quantized(rows, row, first + j) - centre[first + j]) * scale)
                if keeps:
                    staged[row * rows[5] + first + j] = value
            ptx.store_shared(shared + (j * CODE_PITCH + slot) * 4, value)
    cuda.syncthreads()


@device
def _add_component(sums: Registers, values: Registers, words: int) -> None:
    for c in range(0, CODES_AT_ONCE, 4):
        w0, w1, w2, w3 = ptx.load4(words + c * 4)
        for r in range(4):
            sums[r * CODES_AT_ONCE + c] += values[r] * w0
            sums[r * CODES_AT_ONCE + c + 1] += values[r] * w1
            sums[r * CODES_AT_ONCE + c + 2] += values[r] * w2
            sums[r * CODES_AT_ONCE + c + 3] += values[r] * w3


@device
def _start_from_biases(sums: Registers, biases: int) -> None:
    for c in range(0, CODES_AT_ONCE, 4):
        b0, b1, b2, b3 = ptx.load4(biases + c * 4)
        for r in range(4):
            at = r * CODES_AT_ONCE + c
            sums[at], sums[at + 1], sums[at + 2], sums[at + 3] = b0, b1, b2, b3


@device
def _keep_leaders(
    sums: Registers, r: int, first: int, best: Registers, second: Registers, codes: Registers
) -> None:
    leader, runner_up = best[r], second[r]
    for c in range(CODES_AT_ONCE):
        score = ptx.tag(sums[r * CODES_AT_ONCE + c], c)
        runner_up = max(runner_up, min(leader, score))
        leader = max(leader, score)
    codes[r] = i32(first + ptx.tag_of(leader)) if leader != best[r] else codes[r]
    best[r], second[r] = leader, runner_up


@device
def _is_safe(best: float, second: float, squares: float, width: int) -> bool:
    length = math.sqrt(squares)
    # By the triangle inequality no codeword much longer than this can be the nearest.
    longest = f32(1.25) * (length + math.sqrt(max(squares - f32(2) * best, f32(0))))
    magnitude = length * longest + longest * longest / f32(2)
    # Twice the error of the float32 sum, its inputs and the tag.
    margin = magnitude * f32(width + 36) * f32(2.0**-23) + f32(1e-30)
    return longest < f32(_FARTHEST) and best - second > margin


@device
def _exact_code(rows: Rows, row: int, part: int, width: int, codebook: F64s, num_codes: int) -> int:
    cost, label = math.inf, 0
    for code in range(cuda.threadIdx.x & 31, num_codes, 32):
        total = 0.0
        for j in range(width):
            word = codebook[(part * num_codes + code) * width + j]
            offset = quantized(rows, row, part * width + j) - word
            total += offset * offset
        if total < cost:
            cost, label = total, code
    return better_of_warp(cost, label, 1)[1]


def find_codes(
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
    width: Int,
    num_codes: Int,
    centre: F64s,
    scales: F64s,
    table: F32Address,
    padded: Int,
    staged: F32s,
    training: Int,
    assignments: I32s,
    codebook: F64s,
    code_bytes: Int,
    per_byte: Int,
    status: U8s,
    rechecked: U8s,
    out: U8s,
) -> None:
    """Find the rows' PQ codes. A block takes one byte of code for a tile of rows.

    A thread ranks 16 codewords for 4 rows at once. In `training`, near ties are not settled, and
    codes go to `assignments[sub-vector][row]`.
    """
    rows = (
        data, row_stride, stride, itemsize, count, dimension, inv_norms, labels, centroids, unit,
        residual,
    )  # fmt: skip
    # Neighbouring blocks take the same rows, and so find them in the L2 cache.
    byte, first_row = cuda.blockIdx.x % code_bytes, cuda.blockIdx.x // code_bytes * CODE_ROWS
    shared, thread = ptx.shared_memory(), cuda.threadIdx.x
    sums, values = cuda.local.array(_SUMS, np.float32), cuda.local.array(4, np.float32)
    best, second = cuda.local.array(4, np.float32), cuda.local.array(4, np.float32)
    squares, codes = cuda.local.array(4, np.float32), cuda.local.array(4, np.int32)
    packed = 0  # a byte for each of the thread's rows
    for nibble in range(per_byte):
        part = byte * per_byte + nibble
        for r in range(4):
            best[r] = second[r] = PADDING_BIAS
            codes[r] = 0
        for first_code in range(0, num_codes, CODES_AT_ONCE):
            words = table + (part * (width + 1) * padded + first_code) * 4
            _start_from_biases(sums, words)
            for r in range(4):
                squares[r] = 0
            for start in range(0, width, CODE_COMPONENTS):
                piece = min(width - start, CODE_COMPONENTS)
                if first_code == 0 or width > CODE_COMPONENTS:
                    _stage(
                        rows, first_row, part * width + start, piece, centre, scales[part], shared,
                        staged, width > CODE_COMPONENTS, first_code > 0,
                    )  # fmt: skip
                at = i32(shared + thread * 16)
                for _ in range(i32(piece)):
                    values[0], values[1], values[2], values[3] = ptx.load4_shared(at)
                    at, words = i32(at + CODE_PITCH * 4), words + padded * 4
                    _add_component(sums, values, words)
                    for r in range(4):
                        squares[r] += values[r] * values[r]
            _keep_leaders(sums, 0, first_code, best, second, codes)
            _keep_leaders(sums, 1, first_code, best, second, codes)
            _keep_leaders(sums, 2, first_code, best, second, codes)
            _keep_leaders(sums, 3, first_code, best, second, codes)

        found, unsure = 0, 0
        for r in range(4):
            found |= min(codes[r], num_codes - 1) << 8 * r
            unsure |= (not _is_safe(best[r], second[r], squares[r], width)) << r
        for r in range(4):
            row, code = first_row + 4 * thread + r, (found >> 8 * r) & 255
            if training:
                if row < count:
                    assignments[part * count + row] = code
                continue
            waiting = cuda.ballot_sync(WARP, (unsure >> r) & 1 and row < count and not status[row])
            waiting &= WARP  # numba widens the ballot with its sign
            while waiting:
                lane = cuda.ffs(waiting) - 1
                waiting &= waiting - 1
                theirs = row + 4 * (lane - (thread & 31))
                exact = _exact_code(rows, theirs, part, width, codebook, num_codes)
                if lane == thread & 31:
                    code, rechecked[row] = exact, 1
            packed |= code << (8 * r + 4 * nibble)
    for r in range(4):
        row = first_row + 4 * thread + r
        if not training and row < count:
            out[row * code_bytes + byte] = packed >> 8 * r
