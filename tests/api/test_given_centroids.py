"""`ivf_centroids`: the caller's partitions, with only the quantizer trained."""

import lance
import numpy as np
import pyarrow as pa
import pytest

import lance_cuvs
from graphs import indexed
from histories import vector_array
from lance_cuvs import ArtifactConflictError, InvalidInputError, build_segment, train_ivf
from lance_oracle import read_index
from quality_data import METRICS, bits, normal, written

ROWS = 0.03 * normal(600)  # so short that IVF_RQ would move its own centroids for dot
CENTROIDS = normal(5, seed=1) * np.float32([[0.1], [0.11], [0.12], [0.13], [0.14]])

pytestmark = pytest.mark.filterwarnings("ignore::lance_cuvs.QualityWarning")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return written(tmp_path_factory.mktemp("table"), ROWS)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("index_type", [None, "IVF_PQ", "IVF_RQ", "IVF_SQ", "IVF_HNSW_FLAT"])
def test_rows_go_where_lance_puts_them(tmp_path, backend, metric, index_type):
    ours, theirs = (written(tmp_path / name, ROWS) for name in "ab")
    indexed(ours.uri, index_type, backend, metric_type=metric, ivf_centroids=CENTROIDS, max_iters=3)
    theirs.create_index("v", "IVF_FLAT", metric=metric, ivf_centroids=CENTROIDS)
    ours.checkout_latest()
    assert lance_cuvs.read_model(ours).ivf_centroids() == theirs.centroids(index_name="v_idx")
    found, expected = (read_index(each, "v_idx").partition_ids for each in (ours, theirs))
    assert np.mean(found != expected) <= (0.01 if backend == "prebuilt" else 0)
    scores = lance_cuvs.evaluate_index(
        ours, nprobes=5, refine_factor=10, num_queries=10, backend="cpu"
    )
    assert scores["recall"][0].as_py() > 0.9


@pytest.mark.parametrize(
    "given",
    [
        CENTROIDS.astype(">f8", order="F"),
        CENTROIDS.tolist(),
        vector_array(np.vstack([ROWS[:2], CENTROIDS]))[2:],
        pa.FixedShapeTensorArray.from_numpy_ndarray(CENTROIDS),
    ],
    ids=lambda given: type(given).__name__,
)
def test_centroids_may_come_in_any_form_that_lance_takes(table, given):
    model = train_ivf(
        table, index_type="IVF_SQ", ivf_centroids=given, num_partitions=5, backend="cpu"
    )
    assert model.ivf_centroids() == vector_array(CENTROIDS)
    assert model.report.iterations["train_ivf"] == 0 and CENTROIDS.flags.writeable


def test_the_codebook_is_that_of_a_training_with_the_same_centroids(table, exact_backend):
    own = train_ivf(table, num_partitions=5, max_iters=3, backend=exact_backend)
    again = train_ivf(table, ivf_centroids=own.ivf_centroids(), max_iters=3, backend=exact_backend)
    assert again.pq_codebook() == own.pq_codebook()


@pytest.mark.parametrize("index_type", [None, "IVF_FLAT", "IVF_PQ", "IVF_HNSW_SQ"])
def test_there_may_be_more_centroids_than_rows(tmp_path, backend, index_type):
    written(tmp_path, ROWS[:300])
    segment = indexed(
        tmp_path, index_type, backend, ivf_centroids=0.03 * normal(900, seed=1), max_iters=2
    )
    assert segment.training.num_partitions == 900
    assert len(read_index(lance.dataset(tmp_path), "v_idx").row_ids) == 300


def test_binary_centroids_are_bytes(tmp_path, backend):
    dataset, centroids = written(tmp_path, bits(300)), bits(4, seed=1)
    for given in (centroids, vector_array(centroids)):
        model = train_ivf(dataset, ivf_centroids=given, backend=backend)
        assert model.ivf_centroids() == vector_array(centroids)


def test_an_artifact_is_resumed_only_with_its_own_centroids(tmp_path):
    dataset = written(tmp_path / "rows", ROWS)
    options = {"index_type": "IVF_FLAT", "artifact_uri": tmp_path / "artifact", "backend": "cpu"}
    build_segment(dataset, ivf_centroids=CENTROIDS, **options)
    again = build_segment(dataset, ivf_centroids=CENTROIDS.tolist(), **options)
    assert again.training.ivf_centroids() == vector_array(CENTROIDS)
    with pytest.raises(ArtifactConflictError, match="other centroids"):
        build_segment(dataset, ivf_centroids=-CENTROIDS, **options)
    other = build_segment(dataset, ivf_centroids=-CENTROIDS, overwrite=True, **options)
    assert other.training.ivf_centroids() == vector_array(-CENTROIDS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ivf_centroids": CENTROIDS[:, :3]}, r"shape \(5, 3\).*\(partitions, 16\)"),
        ({"ivf_centroids": CENTROIDS[0]}, r"shape \(16,\)"),
        ({"ivf_centroids": CENTROIDS[:0]}, r"shape \(0, 16\)"),
        ({"ivf_centroids": CENTROIDS * np.nan}, "NaN or infinity in the ivf_centroids"),
        ({"ivf_centroids": CENTROIDS * np.float64(1e60)}, "cannot be represented in a float32"),
        ({"ivf_centroids": vector_array(CENTROIDS, np.arange(5) == 2)}, "Row 2 of ivf_centroids"),
        ({"ivf_centroids": CENTROIDS, "num_partitions": 4}, "5 rows, but num_partitions=4"),
    ],
)
def test_bad_centroids_are_refused(table, options, message):
    with pytest.raises(InvalidInputError, match=message):
        build_segment(table, **options)


def test_a_model_leaves_no_room_for_centroids(table):
    model = train_ivf(table, index_type="IVF_FLAT", backend="cpu")
    with pytest.raises(InvalidInputError, match="leave out ivf_centroids"):
        build_segment(table, training=model, ivf_centroids=CENTROIDS)
