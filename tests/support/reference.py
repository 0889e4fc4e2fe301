"""Lance's encoding rules in plain float64, sharing no code with the library."""

import numpy as np

from rabit_reference import assert_rabit_codes


def centroids_of(training):
    return training.ivf_centroids().flatten().to_numpy().reshape(training.num_partitions, -1)


def arrays_of(training):
    if training.index_type.replace("_HNSW", "") != "IVF_PQ":
        return centroids_of(training), training.to_model().codebook
    shape = training.num_sub_vectors, 2**training.num_bits, -1
    return centroids_of(training), training.pq_codebook().flatten().to_numpy().reshape(shape)


def points_of(vectors, metric):
    points = vectors.astype(np.float64)
    return points / lengths(points)[:, None] if metric.lower() == "cosine" else points


def unpacked(codes, num_bits):
    if num_bits == 8:
        return codes
    return np.stack([codes & 15, codes >> 4], axis=2).reshape(len(codes), -1)


def lengths(vectors):
    return np.sqrt(np.square(vectors).sum(axis=-1))


def _costs(points, targets, by_dot):
    if by_dot:
        return -points @ targets.T
    step = max(1, (1 << 20) // targets.size)
    blocks = (points[at : at + step, None] - targets for at in range(0, len(points), step))
    return np.concatenate([np.einsum("rtw,rtw->rt", block, block) for block in blocks])


def _misses(points, targets, chosen, *, exact, by_dot=False, magnitude):
    """Fail on any choice that is worse than a tie, and count those that are not the best."""
    costs = _costs(points, targets, by_dot)
    best = costs.min(axis=1)
    excess = costs[np.arange(len(points)), chosen] - best
    if by_dot:
        rounding = 1e-13 * magnitude * lengths(targets).max()
    else:
        rounding = 1e-13 * (best + magnitude * np.sqrt(best))
    allowed = rounding
    if not exact:  # TF32, on data moved to the origin
        centre = np.median(targets, axis=0)
        reach = lengths(points if by_dot else points - centre)
        allowed = rounding + 4e-3 * (reach + lengths(targets[chosen] - centre)) ** 2
        if by_dot:
            allowed = rounding + 4e-3 * reach * lengths(targets - centre).max()
    wrong = np.flatnonzero(excess > allowed)
    assert not wrong.size, f"rows {wrong[:5]} cost {excess[wrong[:5]]} more than {best[wrong[:5]]}"
    return np.count_nonzero(excess > rounding)


def assert_encoded(vectors, training, partition_ids, codes, backend="cpu"):
    """`prebuilt` may lose near ties, on at most 1% of choices; the others only rounding ties."""
    exact, metric = backend != "prebuilt", training.metric_type
    centroids, codebook = arrays_of(training)
    centroids, points = (
        centroids.astype(vectors.dtype).astype(np.float64),
        points_of(vectors, metric),
    )
    options = {"exact": exact, "magnitude": lengths(points)}
    misses = _misses(points, centroids, partition_ids, by_dot=metric == "Dot", **options)
    assert misses <= 1 + len(points) / 100
    if training.index_type.replace("_HNSW", "") == "IVF_RQ":
        own, bits = centroids[partition_ids], training.num_bits
        return assert_rabit_codes(points, own, codes, codebook, bits, metric == "Dot")
    if training.index_type.replace("_HNSW", "") != "IVF_PQ":
        return _assert_components(points, vectors.dtype, training, codes)
    codebook = codebook.astype(vectors.dtype).astype(np.float64)
    if metric != "Dot":
        points = points - centroids[partition_ids]
    parts, words = np.split(points, len(codebook), axis=1), unpacked(codes, training.num_bits)
    assert words.shape == (len(points), len(codebook))
    misses = sum(_misses(*each, **options) for each in zip(parts, codebook, words.T, strict=True))
    assert misses <= 1 + words.size / 100


def _assert_components(points, dtype, training, codes):
    """A unit vector may round either way, where it is within 1e-14 of doing so."""
    blur = 1e-14 * np.abs(points) * (training.metric_type == "Cosine")
    ends = [(points + each).astype(dtype).astype(np.float64) for each in (-blur, blur)]
    if training.index_type.replace("_HNSW", "") == "IVF_SQ":
        ((low, high),) = training.to_model().codebook
        ends = [np.floor(np.clip((each - low) * 255 / (high - low), 0, 255)) for each in ends]
    else:
        codes = np.ascontiguousarray(codes).view(dtype)
    assert ((ends[0] <= codes) & (codes <= ends[1])).all()


def squared_error(vectors, training, partition_ids, codes):
    """Mean squared distance from the vectors to what their codes decode to."""
    centroids, codebook = (each.astype(np.float64) for each in arrays_of(training))
    points = points_of(vectors, training.metric_type)
    if training.metric_type != "Dot":
        points = points - centroids[partition_ids]
    decoded = codebook[np.arange(len(codebook)), unpacked(codes, training.num_bits)]
    return np.square(points - decoded.reshape(points.shape)).sum(axis=1).mean()
