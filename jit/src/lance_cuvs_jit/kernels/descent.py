"""Search codes: the descent of `lance_cuvs.model.quantizers.search_codes.descent`, in float32.

A block is one warp, and a thread takes two rows. Their errors are too many for registers or shared
memory, so they stay in `scratch`, as `(blocks, components, rows of a block)`. To read them less
often, the *pull* of the other errors (their product with the covariance) is found for a *band* of
sub-vectors at once.
"""

import math

import numpy as np

from lance_cuvs.model.quantizers.search_codes.loss import FARTHEST, SHORTEST, SWEEPS
from lance_cuvs_jit.kernels import ptx
from lance_cuvs_jit.kernels.codes import Rows, quantized
from lance_cuvs_jit.kernels.ptx import (
    WARP,
    Address,
    F32Address,
    F64s,
    I32s,
    Int,
    Real,
    Registers,
    U8s,
    cuda,
    device,
    f32,
    i32,
)
from lance_cuvs_jit.tiling import (
    BAND,
    BAND_STEP,
    CODES_AT_ONCE,
    DESCENT_ROWS,
    DESCENT_STAGE_BYTES,
)

_PITCH = 4 * DESCENT_ROWS
"""Bytes from one component of a row to the next, in `scratch` and in shared memory."""
_LINE = 4 * CODES_AT_ONCE
_SUMS, _VALUES = 2 * BAND, 2 * BAND_STEP

Loss = tuple[float, F64s, F64s, float, float]
"""The loss's terms: the scale, the codewords' centre, the query mean's intercept and its slope by
the centroid, and 1 for residuals or else 0."""
Row = tuple[int, int, float, int, float]
"""A row's address, item size and inverse norm, its centroid's start, and its query mean's slope."""


@device
def _clamped(value: float) -> float:
    return f32(min(max(value, -FARTHEST), FARTHEST))


@device
def _described(
    rows: Rows, row: int, scale: float, slopes: F64s, targets: F64s
) -> tuple[Row, float]:
    """Return a row's `Row` tuple, and its target in the loss."""
    data, row_stride, _, itemsize, _, dimension, inv_norms, labels, _, unit, _ = rows
    squares = 0.0
    for j in range(dimension):
        value = quantized(rows, row, j)
        squares += value * value
    length = min(math.sqrt(squares) * scale, FARTHEST)
    inv_norm, slope = inv_norms[row] if unit else 1.0, slopes[0] + slopes[1] / (length + SHORTEST)
    target = f32(targets[0] + length * (targets[1] + length * targets[2]))
    return (data + row * row_stride, itemsize, inv_norm, labels[row] * dimension, slope), target


@device
def _pull_band(
    sums: Registers, matrix: int, errors: int, steps: int, shared: int, pulls: int
) -> None:
    """Multiply both rows' first errors by a band's `(components, BAND)` matrix."""
    values, coming = cuda.local.array(_VALUES, np.float32), cuda.local.array(_VALUES, np.float32)
    for i in range(_SUMS):
        sums[i] = 0
    matrix, own = matrix + 32 * cuda.threadIdx.x, i32(shared + 32 * cuda.threadIdx.x)
    low, high = _fetch_step(coming, errors, matrix)
    for _ in range(i32(steps)):
        cuda.syncwarp()
        ptx.store4_shared(own, low[0], low[1], low[2], low[3])
        ptx.store4_shared(own + 16, high[0], high[1], high[2], high[3])
        cuda.syncwarp()
        for i in range(_VALUES):
            values[i] = coming[i]
        errors, matrix = errors + BAND_STEP * _PITCH, matrix + 4 * BAND_STEP * BAND
        low, high = _fetch_step(coming, errors, matrix)  # the last of these is not used
        _add_step(sums, values, shared)
    for c in range(BAND):
        ptx.store2(pulls + c * _PITCH, sums[c], sums[BAND + c])


@device
def _fetch_step(values: Registers, errors: int, matrix: int) -> tuple[Registers, Registers]:
    """Load a step of both rows' errors, and return this thread's eight values of the matrix."""
    for k in range(BAND_STEP):
        values[2 * k], values[2 * k + 1] = ptx.load2_written(errors + k * _PITCH)
    return ptx.load4(matrix), ptx.load4(matrix + 16)


@device
def _add_products(sums: Registers, one: float, other: float, line: int) -> None:
    for c in range(0, BAND, 4):
        w0, w1, w2, w3 = ptx.load4_shared(line + 4 * c)
        sums[c] += one * w0
        sums[c + 1] += one * w1
        sums[c + 2] += one * w2
        sums[c + 3] += one * w3
        sums[BAND + c] += other * w0
        sums[BAND + c + 1] += other * w1
        sums[BAND + c + 2] += other * w2
        sums[BAND + c + 3] += other * w3


@device
def _add_step(sums: Registers, values: Registers, shared: int) -> None:
    """Add a step's products. Unrolled by hand, as a loop would index `values` in memory."""
    _add_products(sums, values[0], values[1], shared)
    _add_products(sums, values[2], values[3], shared + 4 * BAND)
    _add_products(sums, values[4], values[5], shared + 8 * BAND)
    _add_products(sums, values[6], values[7], shared + 12 * BAND)
    _add_products(sums, values[8], values[9], shared + 16 * BAND)
    _add_products(sums, values[10], values[11], shared + 20 * BAND)
    _add_products(sums, values[12], values[13], shared + 24 * BAND)
    _add_products(sums, values[14], values[15], shared + 28 * BAND)


@device
def _mean(error: float, query_mean: float, by_distance: float) -> float:
    """A component's part of the mean error."""
    return error * (by_distance * error - f32(2) * query_mean)


@device
def _bare(row: Row, j: int, stride: int, centroids: F64s, loss: Loss) -> tuple[float, float]:
    """Return a component's error if its codeword were zero, and its query mean."""
    data, itemsize, inv_norm, centroid_offset, slope = row
    scale, centre, intercept, centroid_slope, residual = loss
    centroid = centroids[centroid_offset + j]
    value = ptx.load_float(data + j * stride, itemsize) * inv_norm - residual * centroid
    query_mean = slope * (value * scale) + centroid_slope * centroid + intercept[j]
    return _clamped((centre[j] - value) * scale), _clamped(query_mean)


@device
def _pull_within(line: int, count: int, errors: int, pull: int) -> tuple[float, float]:
    """Return both rows' pull: that from outside the band, plus that of its first `count` errors."""
    factor = ptx.load(line + 4 * min(cuda.threadIdx.x, count - 1))
    outer0, outer1 = ptx.load2_written(pull)
    inner0 = inner1 = f32(0)
    for k in range(i32(count)):
        error0, error1 = ptx.load2_shared(errors + k * _PITCH)
        each = cuda.shfl_sync(WARP, factor, k)
        inner0, inner1 = inner0 + each * error0, inner1 + each * error1
    return outer0 + inner0, outer1 + inner1


@device
def _score(sums: Registers, words: int, terms: int, width: int, one: float, other: float) -> None:
    """Fill `sums` for 16 codewords: each row's variances, then each row's weighted mean errors."""
    for c in range(0, CODES_AT_ONCE, 4):
        sums[c], sums[c + 1], sums[c + 2], sums[c + 3] = ptx.load4_shared(words + 4 * c)
        s0, s1, s2, s3 = ptx.load4_shared(words + _LINE + 4 * c)
        for r in range(2):
            at, start = r * CODES_AT_ONCE + c, other if r else one
            sums[at], sums[at + 1] = sums[c], sums[c + 1]
            sums[at + 2], sums[at + 3] = sums[c + 2], sums[c + 3]
            at += 2 * CODES_AT_ONCE
            sums[at], sums[at + 1] = start + s0, start + s1
            sums[at + 2], sums[at + 3] = start + s2, start + s3
    words = i32(words + 2 * _LINE)
    for _ in range(i32(width)):
        factors = ptx.load4_shared(terms)
        for c in range(0, CODES_AT_ONCE, 4):
            w0, w1, w2, w3 = ptx.load4_shared(words + 4 * c)
            for r in range(4):
                sums[r * CODES_AT_ONCE + c] += factors[r] * w0
                sums[r * CODES_AT_ONCE + c + 1] += factors[r] * w1
                sums[r * CODES_AT_ONCE + c + 2] += factors[r] * w2
                sums[r * CODES_AT_ONCE + c + 3] += factors[r] * w3
        words, terms = i32(words + _LINE), i32(terms + 2 * _PITCH)


@device
def _cheaper(sums: Registers, r: int, first: int, least: float, code: int) -> tuple[float, int]:
    leader = least
    for c in range(CODES_AT_ONCE):
        excess = sums[(2 + r) * CODES_AT_ONCE + c]
        leader = min(leader, ptx.tag(sums[r * CODES_AT_ONCE + c] + excess * excess, c))
    return leader, i32(first + ptx.tag_of(leader)) if leader < least else i32(code)


@device
def _best_codes(
    sums: Registers, table: int, size: int, width: int, shared: int, terms: int, starts: Registers
) -> tuple[int, int]:
    """Return both rows' best codes in a sub-vector's `table`, staging a few runs at a time."""
    run_bytes = i32((width + 2) * _LINE)
    left, at = i32(size // CODES_AT_ONCE * run_bytes), i32(0)
    most, staged = i32(ptx.quotient(DESCENT_STAGE_BYTES, run_bytes) * run_bytes), i32(0)
    least0 = least1 = f32(math.inf)
    code0 = code1 = i32(0)
    for first in range(0, i32(size), CODES_AT_ONCE):
        if at == staged:
            at, staged = i32(0), min(most, left)
            cuda.syncwarp()
            for i in range(0, DESCENT_STAGE_BYTES, 512):  # with no branch, the loads overlap
                offset = min(i32(i + 16 * cuda.threadIdx.x), i32(staged - 16))
                ptx.copy16(shared + i + 16 * cuda.threadIdx.x, table + offset)
            cuda.syncwarp()
            table, left = table + staged, i32(left - staged)
        _score(sums, i32(shared + at), terms, width, starts[0], starts[1])
        least0, code0 = _cheaper(sums, 0, first, least0, code0)
        least1, code1 = _cheaper(sums, 1, first, least1, code1)
        at = i32(at + run_bytes)
    return code0, code1


def descend(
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
    width: Int,
    size: Int,
    scale: Real,
    centre: F64s,
    intercept: F64s,
    slopes: F64s,
    targets: F64s,
    root: Real,
    covariance: F32Address,
    bands: F32Address,
    table: F32Address,
    scratch: F32Address,
    scratch_components: Int,
    code_bytes: Int,
    out: U8s,
) -> None:
    """Code the `chosen` rows, or all if `num_chosen` is 0. `DescentTables` has the layouts."""
    rows = (
        data, row_stride, stride, itemsize, count, dimension, inv_norms, labels, centroids, unit,
        residual,
    )  # fmt: skip
    by_distance, weight = f32(residual), f32(root)
    loss = scale, centre, intercept, slopes[2], float(residual)
    total, lane = num_chosen if num_chosen else count, cuda.threadIdx.x
    place = cuda.blockIdx.x * DESCENT_ROWS + 2 * lane
    row0, row1 = min(place, total - 1), min(place + 1, total - 1)
    if num_chosen:
        row0, row1 = chosen[row0], chosen[row1]
    one, target0 = _described(rows, row0, scale, slopes, targets)
    other, target1 = _described(rows, row1, scale, slopes, targets)

    padded = scratch_components - BAND
    errors = scratch + cuda.blockIdx.x * scratch_components * _PITCH + 8 * lane
    pulls = errors + padded * _PITCH
    for j in range(padded):
        ptx.store2(errors + j * _PITCH, f32(0), f32(0))
    # After the stage: the band's errors; then for each component of the sub-vector both rows'
    # query means; and then their pulls and their terms of the mean.
    shared = ptx.shared_memory()
    near = i32(shared + DESCENT_STAGE_BYTES + 8 * lane)
    query_means = i32(near + BAND * _PITCH)
    terms = i32(query_means + width * _PITCH + 8 * lane)
    sums, starts = cuda.local.array(_SUMS, np.float32), cuda.local.array(2, np.float32)
    span, parts = BAND // width * width, dimension // width
    mean0 = mean1 = f32(0)
    low0 = low1 = i32(0)
    for sweep in range(SWEEPS):
        start = stop = 0
        matrix = bands
        for part in range(parts):
            first = part * width
            if first == stop:
                start, stop = first, min(first + span, dimension)
                steps = ((padded if sweep else start) + BAND_STEP - 1) // BAND_STEP
                _pull_band(sums, matrix, errors, steps, shared, pulls)
                matrix += 4 * BAND * padded
                for k in range(BAND):
                    error0, error1 = ptx.load2_written(errors + (start + k) * _PITCH)
                    ptx.store2_shared(near + k * _PITCH, error0, error1)
            own, bare0, bare1 = i32(near + (first - start) * _PITCH), f32(0), f32(0)
            for a in range(i32(width)):
                error0, query_mean0 = _bare(one, first + a, stride, centroids, loss)
                error1, query_mean1 = _bare(other, first + a, stride, centroids, loss)
                before0, before1 = ptx.load2_shared(own + a * _PITCH)
                mean0 -= _mean(before0, query_mean0, by_distance)
                mean1 -= _mean(before1, query_mean1, by_distance)
                bare0 += _mean(error0, query_mean0, by_distance)
                bare1 += _mean(error1, query_mean1, by_distance)
                ptx.store2_shared(own + a * _PITCH, error0, error1)
                ptx.store2_shared(query_means + a * _PITCH, query_mean0, query_mean1)
                term0 = f32(2) * weight * (by_distance * error0 - query_mean0)
                term1 = f32(2) * weight * (by_distance * error1 - query_mean1)
                ptx.store2_shared(terms + 2 * a * _PITCH + 8, term0, term1)
            known = (stop if sweep else first + width) - start
            for a in range(i32(width)):
                line = covariance + 4 * ((first + a) * dimension + start)
                pull = pulls + (first - start + a) * _PITCH
                pull0, pull1 = _pull_within(line, known, near, pull)
                ptx.store2_shared(terms + 2 * a * _PITCH, pull0, pull1)

            share = f32(1) if sweep else f32(part + 1) / f32(parts)
            starts[0] = weight * (mean0 + bare0 - share * target0)
            starts[1] = weight * (mean1 + bare1 - share * target1)
            words = table + part * size * (width + 2) * 4
            code0, code1 = _best_codes(sums, words, size, width, shared, terms, starts)
            word0 = words + (code0 >> 4) * (width + 2) * _LINE + 4 * (code0 & 15) + 2 * _LINE
            word1 = words + (code1 >> 4) * (width + 2) * _LINE + 4 * (code1 & 15) + 2 * _LINE
            for a in range(i32(width)):
                error0, error1 = ptx.load2_shared(own + a * _PITCH)
                error0 += ptx.load(word0 + a * _LINE)
                error1 += ptx.load(word1 + a * _LINE)
                query_mean0, query_mean1 = ptx.load2_shared(query_means + a * _PITCH)
                mean0 += _mean(error0, query_mean0, by_distance)
                mean1 += _mean(error1, query_mean1, by_distance)
                ptx.store2_shared(own + a * _PITCH, error0, error1)
                ptx.store2(errors + (first + a) * _PITCH, error0, error1)

            byte = part
            if size == CODES_AT_ONCE:  # 4 bits; the odd sub-vector writes the byte again
                byte = part >> 1
                if part & 1:
                    code0, code1 = i32(low0 | code0 << 4), i32(low1 | code1 << 4)
                low0, low1 = code0, code1
            if sweep == SWEEPS - 1 and place < total:
                out[place * code_bytes + byte] = code0
                if place + 1 < total:
                    out[(place + 1) * code_bytes + byte] = code1
