"""Lance's rules for IVF_RQ in plain float64, sharing no code with the library."""

import numpy as np

LARGEST = float(np.finfo(np.float32).max)


def rotated(rows, random_bytes):
    count, dimension = rows.shape
    window, half = 2 ** int(np.log2(dimension)), dimension // 2
    flips = np.unpackbits(np.reshape(random_bytes, (4, -1)), axis=1, bitorder="little")
    for step, flip in enumerate(flips):
        rows = np.where(flip, -rows, rows).astype(np.float64)
        part = slice(dimension - window, None) if step % 2 else slice(window)
        mixed = rows[:, part]
        for stage in range(int(np.log2(window))):
            a, b = np.moveaxis(mixed.reshape(count, -1, 2, 2**stage), 2, 0)
            mixed = np.stack([a + b, a - b], axis=2)
        rows[:, part] = mixed.reshape(count, window) / np.sqrt(window)
        if window < dimension:
            rows = np.hstack([rows[:, :half] + rows[:, half:], rows[:, :half] - rows[:, half:]])
    return rows if window == dimension else rows / 4


def _extra_layout(extra):
    """For each bit of a block, lowest first: its value's position, and which bit of that it is."""
    byte, bit = np.divmod(np.arange(64 * extra), 8)
    if extra in (1, 8):
        return np.divmod(8 * byte + bit, extra)
    if extra in (2, 3):
        positions, places = byte + 16 * (bit // 2), bit % 2
    elif extra in (4, 5):
        run = 8 if extra == 4 else 16
        positions, places = byte // run * 2 * run + byte % run + bit // 4 * run, bit % 4
    else:
        positions = np.where(bit < 6, byte, 48 + byte % 16)
        places = np.where(bit < 6, bit, byte // 16 * 2 + bit - 6)
    if extra % 2:
        positions[-64:], places[-64:] = 8 * bit[:64] + byte[:64], extra - 1
    return positions, places


def decoded(codes, dimension, bits):
    """From each row's columns side by side: `(grid points, factors)` at 1 bit, and at all bits."""
    signs, factors, extras = np.split(codes, [dimension // 8, dimension // 8 + 12], axis=1)
    positive = np.unpackbits(signs, axis=1, bitorder="little")
    readings = [(positive - 0.5, factors.copy().view(np.float32))]
    if extra := bits - 1:
        stored = np.unpackbits(extras[:, :-8], axis=1, bitorder="little")
        positions, places = _extra_layout(extra)
        weights = np.eye(64)[positions] * 2.0 ** places[:, None]
        values = (stored.reshape(-1, 64 * extra) @ weights).reshape(len(codes), -1)
        assert not values[:, dimension:].any()
        points = (positive - 1.0) * 2**extra + values[:, :dimension] + 0.5
        readings.append((points, extras[:, -8:].copy().view(np.float32)))
    return readings


def _lengths(rows):
    return np.sqrt(np.square(rows).sum(axis=1))


def sines(residuals, points):
    """Of the angle between each rotated residual and its grid point."""
    units = [each / _lengths(each)[:, None] for each in (residuals, points)]
    return _lengths(units[0] - units[1] * (units[0] * units[1]).sum(axis=1, keepdims=True))


def assert_rabit_codes(points, centroids, codes, random_bytes, bits, by_dot):
    """`centroids` has each row's own."""
    dimension, weight = points.shape[1], 1 if by_dot else 2
    r, c = rotated(points - centroids, random_bytes), rotated(centroids, random_bytes)
    lengths, readings = _lengths(r), decoded(codes, dimension, bits)
    # Nothing is certain of a residual that is only the rounding of the point.
    clear = lengths > 1e-9 * _lengths(points)
    r, c, lengths = r[clear], c[clear], lengths[clear]
    base = 1 - (r * c).sum(axis=1) if by_dot else lengths**2
    for y, stored in readings:
        assert np.isfinite(stored).all()
        y, stored = y[clear], stored[clear].astype(np.float64)
        assert (r * np.sign(y) >= -1e-5 * lengths[:, None]).all()
        scale = -weight * lengths / (r / lengths[:, None] * y).sum(axis=1)
        reach = _lengths(c) * _lengths(y)
        size = np.abs(base) + np.abs(scale) * reach + by_dot * lengths * _lengths(c)
        wanted, allowed = [base - scale * (c * y).sum(axis=1), scale], [size, np.abs(scale)]
        if stored.shape[1] == 3:
            unit = weight * 1.9 * lengths / np.sqrt(dimension - 1)
            tangents = dimension * (lengths / np.abs(r).sum(axis=1)) ** 2 - 1
            wanted.append(unit * np.sqrt(np.maximum(tangents, 0)))
            allowed.append(unit * (1 + tangents) / np.sqrt(np.maximum(tangents, 1e-5)))
        close = np.abs(stored.T - wanted) <= 1e-5 * np.array(allowed) + 1e-37
        farthest = (stored[:, 0] == LARGEST) & ~stored[:, 1:].any(axis=1)
        overflows = np.max([size, reach, np.abs(scale), lengths], axis=0) > LARGEST / 16
        assert (close.all(axis=0) | (farthest & overflows)).all()
    if bits > 1 and clear.any():
        # No worse than the stretch that puts the largest component on the top level.
        top, sizes = 2 ** (bits - 1) - 1, np.abs(r) / np.abs(r).max(axis=1, keepdims=True)
        plain = np.minimum(np.floor((top + 1) * sizes), top) + 0.5
        assert sines(r, y).mean() <= 1.02 * sines(sizes, plain).mean() + 1e-6
