import subprocess
import sys

import numpy as np
import pytest

import lance_cuvs
from lance_cuvs.lance_io.source.drawing import draw_positions
from reference import arrays_of
from samples import METRICS, blobs, digest_of, encoded, write

QUICK = {"num_sub_vectors": 2, "num_bits": 4}


def train(tmp_path, vectors, **options):
    return lance_cuvs.train_ivf(write(tmp_path / "source", vectors), "vector", **options)


def test_defaults_follow_the_data(tmp_path):
    training = train(tmp_path, blobs(13_000, 24), max_iters=1, backend="cpu")
    assert (training.num_partitions, training.num_sub_vectors, training.num_bits) == (3, 3, 8)
    assert training.metric_type == "L2"
    assert training.ivf_centroids().type.list_size == 24
    assert (len(training.pq_codebook()), training.pq_codebook().type.list_size) == (3 * 256, 8)


@pytest.mark.parametrize(
    ("given", "named"), [("EUCLIDEAN", "L2"), ("l2", "L2"), ("CoSine", "Cosine"), ("dot ", "Dot")]
)
def test_metrics_come_in_any_letter_case(tmp_path, given, named):
    training = train(tmp_path, blobs(50, 8), metric_type=given, backend="cpu", **QUICK)
    assert training.metric_type == named


def test_a_seed_gives_the_same_bytes_however_it_is_run(
    tmp_path, monkeypatch, exact_backend, index_type
):
    uri = write(tmp_path / "source", blobs(6000, 64), max_rows_per_file=2500)
    options = {"num_partitions": 70, "sample_rate": 16, "max_iters": 4, "backend": exact_backend}
    options |= {"index_type": index_type, "metric_type": "l2" if index_type == "IVF_PQ" else "dot"}
    first = lance_cuvs.train_ivf(uri, "vector", **options)
    monkeypatch.setenv("LANCE_CUVS_READ_PAGES", "0")
    again = lance_cuvs.train_ivf(uri, "vector", **options)
    program = (
        "import os, lance_cuvs; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        f"lance_cuvs.train_ivf({uri!r}, 'vector', **{options!r}).save({uri + '.model'!r})"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    elsewhere = lance_cuvs.IvfPqTrainingOutput.load(uri + ".model")
    reseeded = lance_cuvs.train_ivf(uri, "vector", seed=1, **options)

    prints = [each.to_model().fingerprint() for each in (first, again, elsewhere, reseeded)]
    assert prints[0] == prints[1] == prints[2] != prints[3]
    assert (list(first.report.rows_read), list(again.report.rows_read)) == (["pages"], ["scanner"])
    shards = []
    for batch_size in (64, 999):
        artifact = lance_cuvs.build_ivf_pq_artifact(
            uri, "vector", training=first, artifact_uri=tmp_path / str(batch_size),
            batch_size=batch_size, backend=exact_backend,
        )  # fmt: skip
        shards.append([each[0] for each in digest_of(f"{artifact.artifact_uri}/data").values()])
    assert shards[0] == shards[1]


@pytest.mark.parametrize("metric", METRICS)
def test_jit_and_cpu_take_the_same_steps(tmp_path, gpu_backend, metric):
    if gpu_backend != "jit":
        pytest.skip("cuVS assigns in its own precision")
    uri, options = write(tmp_path / "source", blobs(4000, 70)), {"num_partitions": 90, **QUICK}
    ours, theirs = (
        lance_cuvs.train_ivf_pq(uri, "vector", metric_type=metric, backend=name, **options)
        for name in ("jit", "cpu")
    )
    assert ours.report.partition_sizes == theirs.report.partition_sizes
    np.testing.assert_allclose(arrays_of(ours)[0], arrays_of(theirs)[0], atol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_positions_are_distinct_rising_and_new(seed):
    rng = np.random.default_rng(seed)
    num_rows = int(rng.choice([5, 127, 128, 129, 300, 32_768, 100_000]))
    taken = np.sort(rng.choice(num_rows, rng.integers(num_rows) * (seed % 2), replace=False))
    count = int(rng.integers(1, num_rows + 2) // rng.choice([1, 4]) + 1)
    drawn = draw_positions(rng, num_rows, count, taken)
    assert len(drawn) == min(count, num_rows - len(taken))
    assert (np.diff(drawn, prepend=-1, append=num_rows) > 0).all()
    assert not np.isin(drawn, taken).any()


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("null_share", [0, 0.7])
def test_the_sample_is_unbiased_on_sorted_data(tmp_path, backend, null_share):
    vectors = np.linspace(0, 1, 100_000, dtype=np.float32)[:, None].repeat(4, axis=1)
    nulls = np.random.default_rng(0).random(len(vectors)) < null_share
    uri = write(tmp_path / "source", vectors, nulls=nulls, max_rows_per_file=30_000)
    training = lance_cuvs.train_ivf_pq(uri, "vector", num_partitions=1, backend=backend, **QUICK)

    report = training.report
    assert report.rows_indexed == sum(report.partition_sizes) == 256 * 16
    assert sum(report.rows_read.values()) < 1.1 * 256 * 16 / (1 - null_share)
    np.testing.assert_allclose(arrays_of(training)[0], 0.5, atol=0.02)  # 4.4 sd


def halo(rng):
    core = 5 + 0.001 * rng.standard_normal((9000, 16))
    return np.vstack([core, 100 * rng.standard_normal((1000, 16))])


DISTRIBUTIONS = {
    "a dense core in a sparse halo": halo,
    "heavy tails": lambda rng: rng.standard_cauchy((10_000, 16)),
    "tight uneven blobs": lambda rng: (
        10 * rng.standard_normal((30, 16))[np.minimum(rng.geometric(0.3, 10_000), 29)]
        + 0.01 * rng.standard_normal((10_000, 16))
    ),
    "a line": lambda rng: np.sort(rng.lognormal(0, 2, (10_000, 1)), 0) + rng.random((10_000, 16)),
    "huge outliers": lambda rng: rng.standard_normal((10_000, 16)) * np.where(
        rng.random((10_000, 1)) < 0.003, 1e30, 1
    ),
}  # fmt: skip


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("draw", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_partitions_are_filled_and_balanced(tmp_path, exact_backend, draw, metric):
    vectors = draw(np.random.default_rng(0)).astype(np.float32)
    training = train(
        tmp_path, vectors, metric_type=metric, num_partitions=128, backend=exact_backend, **QUICK
    )
    sizes = np.bincount(encoded(vectors, training, exact_backend)[0], minlength=128)
    assert sizes.tolist() == training.report.partition_sizes
    assert sizes.min() > 0 and sizes.max() < 6 * sizes.mean()


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("name", [*DISTRIBUTIONS, "constant", "tiny"])
@pytest.mark.pairwise
def test_the_model_is_finite_whatever_the_values(tmp_path, backend, name, metric, index_type):
    draw = {
        **DISTRIBUTIONS,
        "constant": lambda rng: np.ones((1000, 16)),
        "tiny": lambda rng: 1e-40 * rng.standard_normal((1000, 16)),
    }[name]
    vectors = draw(np.random.default_rng(0))[::4].astype(np.float32)
    training = train(
        tmp_path,
        vectors,
        metric_type=metric,
        num_partitions=20,
        backend=backend,
        index_type=index_type,
        max_iters=10,
        **(QUICK if index_type == "IVF_PQ" else {}),
    )
    assert all(np.isfinite(each).all() for each in arrays_of(training))
    assert encoded(vectors, training, backend)[0].max() < 20


@pytest.mark.filterwarnings("error")
def test_centroids_stay_within_a_type_that_the_data_fills(tmp_path, backend):
    vectors = np.random.default_rng(0).uniform(-9000, 9000, (4000, 4))
    vectors[:, 0] = np.minimum(65_504, 80_000 - 2 * np.abs(vectors[:, 1]))
    training = train(
        tmp_path, vectors.astype(np.float16), num_partitions=100, backend=backend, **QUICK
    )
    assert arrays_of(training)[0].max() == 65_504


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("max_iters", [1, 50])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.pairwise
def test_just_enough_distinct_vectors_fill_every_partition(
    tmp_path, exact_backend, metric, dtype, max_iters
):
    rng = np.random.default_rng(0)
    distinct = rng.standard_normal((100, 8)).astype(dtype)
    vectors = rng.permutation(np.vstack([distinct, distinct[rng.integers(3, size=3000)]]))
    training = train(
        tmp_path, vectors, metric_type=metric, num_partitions=100, max_iters=max_iters,
        backend=exact_backend, **QUICK,
    )  # fmt: skip
    assert len(set(encoded(vectors, training, exact_backend)[0])) == 100


def test_the_partition_of_a_hub_is_probed_early(tmp_path, backend):
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((64, 512))
    centres[0] *= 1.2
    vectors = np.tile(centres, (80, 1)) + 1.4 * rng.standard_normal((64 * 80, 512))
    vectors[:2] = 0.45 * centres[0]  # most rows' nearest neighbour, in a far partition
    vectors = (3 + vectors).astype(np.float32)
    training = train(tmp_path, vectors, num_partitions=64, backend=backend, **QUICK)

    centroids = arrays_of(training)[0]
    home = encoded(vectors[:1], training, backend)[0][0]
    distances = np.square(centroids).sum(axis=1) - 2 * vectors @ centroids.T
    ranks = (distances < distances[:, home, None]).sum(axis=1)
    assert (ranks < 16).mean() > 0.9


def test_few_distinct_vectors_are_warned_of(tmp_path, backend):
    with pytest.warns(lance_cuvs.QualityWarning) as caught:
        training = train(
            tmp_path, blobs(5, 8).repeat(100, 0), num_partitions=50, backend=backend, **QUICK
        )
    assert any("distinct" in str(each.message) for each in caught)
    assert any("times the mean" in note for note in training.report.notes)


def test_training_stops_early_and_progress_rises_to_its_total(tmp_path, exact_backend):
    calls = []
    training = train(
        tmp_path, blobs(2000, 8, count=4, spread=0.05), num_partitions=4, max_iters=500,
        backend=exact_backend, progress=lambda *call: calls.append(call), **QUICK,
    )  # fmt: skip
    assert max(training.report.iterations.values()) < 100
    for stage in ("sample", "train_ivf", "train_pq"):
        done = [call[1] for call in calls if call[0] == stage]
        assert done == sorted(done)
        assert {call[2] for call in calls if call[0] == stage} == {done[-1]}


def test_barely_enough_rows_train(tmp_path, backend):
    training = train(
        tmp_path, blobs(256, 768), num_partitions=256, num_sub_vectors=16, backend=backend
    )
    assert training.report.partition_sizes == [1] * 256


@pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")
@pytest.mark.parametrize("sizing", [{}, {"target_partition_size": 100}])
def test_the_number_of_partitions_follows_the_valid_rows(tmp_path, sizing):
    nulls = np.arange(150_000) % 500 > 0
    uri, stages = write(tmp_path, blobs(len(nulls), 8), nulls=nulls), []
    segment = lance_cuvs.build_segment(
        uri, "vector", backend="cpu", progress=lambda *call: stages.append(call), **sizing
    )
    assert segment.training.num_partitions == (3 if sizing else 1)
    assert segment.report.rows_indexed == 300
    sampled = [done for stage, done, _ in stages if stage == "sample"]
    assert sampled == sorted(sampled)


@pytest.mark.parametrize("metric", METRICS)
def test_tight_clusters_far_apart_are_split_and_assigned_rightly(tmp_path, backend, metric):
    vectors = blobs(1500, 16, count=5, spread=0.001)
    training = train(
        tmp_path, vectors, metric_type=metric, num_partitions=470, backend=backend, **QUICK
    )
    labels, codes, _ = encoded(vectors, training, backend)
    assert len(set(labels)) == 470
    exact_labels, exact_codes, _ = encoded(vectors, training, "cpu")
    assert (labels != exact_labels).mean() < 0.002
    assert metric == "dot" or (codes != exact_codes).mean() < 0.01


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::lance_cuvs.QualityWarning")
def test_hubs_among_rows_that_score_alike_overflow_nothing(tmp_path):
    vectors = np.eye(48, dtype=np.float32)[np.random.default_rng(0).integers(48, size=3000)]
    training = train(
        tmp_path, vectors, metric_type="dot", num_partitions=100, backend="cpu", **QUICK
    )
    assert len(set(encoded(vectors, training, "cpu")[0])) == 48
