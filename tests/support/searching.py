"""Data on which search codes gain, made-up losses, and the loss written out in float64."""

import lance
import numpy as np
from benchmarks.distributions import blobs
from benchmarks.recall import true_neighbours

import lance_cuvs
from lance_cuvs.model.quantizers.search_codes import with_loss
from lance_cuvs.model.quantizers.search_codes.loss import SearchLoss
from reference import points_of
from samples import model_near

SIZES = {"num_partitions": 8, "num_sub_vectors": 8, "num_bits": 4, "max_iters": 10}


def flat_data(rows=4000, queries=1000):
    """Twelve dimensions within 32."""
    rng = np.random.default_rng(0)
    drawn = blobs(rng, rows + queries, 12) @ rng.standard_normal((12, 32))
    drawn += 0.1 * rng.standard_normal(drawn.shape)
    return np.split(drawn.astype(np.float32), [rows])


def built(uri, **options):
    dataset = lance.dataset(uri)
    segment = lance_cuvs.build_segment(dataset, "vector", **{"backend": "cpu", **SIZES, **options})
    dataset.commit_existing_index_segments(**segment.commit_options(dataset))
    return segment.training


def recall(uri, queries, metric="l2", **settings):
    """By Lance, with every partition probed."""
    dataset = lance.dataset(uri)
    table = dataset.to_table(with_row_id=True)
    rows = np.stack(table["vector"].to_numpy(zero_copy_only=False))
    truth = table["_rowid"].to_numpy()[true_neighbours(queries, rows, metric)]
    nearest = {"column": "vector", "q": queries, "k": 10, "nprobes": 99, **settings}
    found = dataset.to_table(["_distance"], with_row_id=True, nearest=nearest)
    wanted = truth[found["query_index"].to_numpy()]
    return (wanted == found["_rowid"].to_numpy()[:, None]).sum() / truth.size


def with_made_up_loss(vectors, metric, sub_vectors, bits, seed=0):
    rng, dimension = np.random.default_rng(seed), vectors.shape[1]
    model = model_near(vectors, metric, 4, sub_vectors, bits, seed).to_model()
    factors = rng.standard_normal((dimension, dimension // 2 + 1))
    covariance = (factors @ factors.T / dimension + 0.05 * np.eye(dimension)) / dimension
    spread = np.linalg.norm(points_of(vectors, metric).std(axis=0))
    loss = SearchLoss(
        scale=1 / float(spread),
        slopes=np.array([-0.3, -0.2, 0.05 / spread]),
        intercept=0.01 * rng.standard_normal(dimension),
        covariance=covariance.astype(np.float32),
        weight=0.2,
        targets=np.array([0.05, 0.02, 0.01]),
    )
    report = lance_cuvs.Report("external")
    return lance_cuvs.IvfTrainingOutput.from_model(with_loss(model, loss), report)


def words_of(codes, bits):
    nibbles = np.stack([codes & 15, codes >> 4], axis=2).reshape(len(codes), -1)
    return codes if bits == 8 else nibbles


def losses(vectors, training, labels, words):
    """As the docstrings of `SearchLoss` define them."""
    model, by_dot = training.to_model(), training.metric_type == "Dot"
    loss, centroids = model.loss, model.centroids[labels].astype(np.float64)
    r = loss.scale * (points_of(vectors, training.metric_type.lower()) - (not by_dot) * centroids)
    n = np.linalg.norm(r, axis=1)
    decoded = model.codebook[np.arange(words.shape[1]), words].reshape(r.shape)
    e = loss.scale * decoded.astype(np.float64) - r
    lean = (loss.slopes[0] + loss.slopes[1] / (n + 1e-6))[:, None] * r
    lean += loss.slopes[2] * centroids + loss.intercept
    mean = (not by_dot) * (e * e).sum(1) - 2 * (lean * e).sum(1)
    target = loss.targets[0] + loss.targets[1] * n + loss.targets[2] * n * n
    return 4 * (e @ loss.covariance * e).sum(1) + loss.weight * (mean - target) ** 2


def assert_descended(vectors, training, labels, codes):
    """No other last codeword has a lower loss, and the checker agrees with the rest."""
    words = words_of(codes, training.num_bits)
    found, least = losses(vectors, training, labels, words), np.inf
    for word in range(1 << training.num_bits):
        others = np.column_stack([words[:, :-1], np.full(len(words), word)])
        least = np.minimum(least, losses(vectors, training, labels, others))
    assert (found <= 1.001 * least).all()
    model = training.to_model()
    points = points_of(vectors, training.metric_type.lower())
    assert not model.quantizer.checker(model).faults(points, labels, codes).any()
