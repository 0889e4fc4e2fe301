"""Datasets, columns, vectors and arguments in the forms that users have them."""

import inspect
import warnings

import lance
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import audits
import lance_cuvs
from audits import MODEL, assert_right, build, commit, create
from lance_cuvs import InvalidArgumentError, InvalidColumnError
from lance_cuvs.cli import main
from samples import encoded

VECTORS = audits.vectors(300, seed=0)


def refusal(kind, dataset, column="v"):
    with pytest.raises(kind) as caught:
        lance_cuvs.build_segment(dataset, column, training=MODEL, backend="cpu")
    return str(caught.value)


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_a_database_or_a_table_without_its_suffix_names_the_tables(request, tmp_path, place):
    root, options = str(tmp_path), {}
    if place == "s3":
        s3 = request.getfixturevalue("s3")
        root, options = s3.uri(tmp_path.name), s3.options
    for name in ("docs", "images"):
        create(f"{root}/{name}.lance", storage_options=options)
    both = f"{root}/docs.lance, {root}/images.lance"
    for typed, named in (("", both), ("/", both), ("/Docs", f"{root}/docs.lance"), ("/x", both)):
        with pytest.raises(InvalidArgumentError) as caught:
            lance_cuvs.describe_index(root + typed, storage_options=options)
        assert str(caught.value).endswith(f": {named}.")


@pytest.mark.parametrize("name", ["v.npy", "it's.parquet", "v.feather", "parts/0.parquet"])
def test_another_format_is_refused_with_python_that_converts_it(tmp_path, name):
    path, table = (
        tmp_path / name,
        audits.table(np.arange(300), 0).rename_columns(["id", "x", "vector"]),
    )
    path.parent.mkdir(exist_ok=True)
    writers = {".parquet": pa.parquet.write_table, ".feather": pa.feather.write_feather}
    writers.get(path.suffix, lambda _, path: np.save(path, VECTORS))(table, path)
    given = tmp_path / name.partition("/")[0]

    problem, _, code = refusal(InvalidArgumentError, given).partition("; convert it in Python: ")
    assert problem == f"{given} is not a Lance dataset"
    exec(code, {})
    segment = lance_cuvs.build_segment(
        given.with_suffix(".lance"), "vector", training=MODEL, backend="cpu"
    )
    assert segment.report.rows_indexed == 300


def test_any_other_file_is_called_a_file(tmp_path):
    (tmp_path / "v.fvecs").write_bytes(b"x")
    assert "is a file, and not a Lance" in refusal(InvalidArgumentError, tmp_path / "v.fvecs")


@pytest.mark.parametrize("column", ["v", "it's"])
@pytest.mark.parametrize("kind", [pa.list_(pa.float64()), pa.large_list(pa.float32())], ids=str)
def test_a_column_of_plain_lists_is_refused_with_the_line_that_casts_it(tmp_path, kind, column):
    lists = pa.array([None, *VECTORS.tolist()], kind)
    dataset = lance.write_dataset(pa.table({"id": np.arange(301), column: lists}), tmp_path)
    message = refusal(InvalidColumnError, dataset, column)
    assert message == refusal(InvalidColumnError, dataset, None)
    exec(message[message.index("dataset.alter_columns") :], {"dataset": dataset, "pa": pa})
    segment = lance_cuvs.build_segment(dataset, column, training=MODEL, backend="cpu")
    assert (segment.report.rows_indexed, segment.report.left_out_reasons) == (300, {"null": 1})


def test_lists_of_unequal_length_are_named_as_the_cause(tmp_path):
    dataset = lance.write_dataset(pa.table({"v": [[1.0, 2.0], [], [1.0, 2.0, 3.0]]}), tmp_path)
    assert "from 0 to 3 values" in refusal(InvalidColumnError, dataset)


def as_objects(rows):
    """As a pandas Series of arrays or lists gives itself to NumPy."""
    return np.fromiter(rows, object)


@pytest.mark.parametrize(
    "hold",
    [
        as_objects,
        lambda rows: as_objects(np.nan if row is None else row for row in rows),
        lambda rows: pa.array(rows),
        lambda rows: pa.chunked_array([rows[:1], rows[1:]], pa.large_list(pa.float32())),
        lambda rows: pa.array([rows[1], *rows])[1:],
    ],
    ids=["pandas", "pandas with NaN", "list", "chunked large list", "slice"],
)
def test_vectors_in_memory_encode_alike_however_they_are_held(hold):
    training = audits.model(index_type="IVF_FLAT")  # whose codes show the element type too
    partition_ids, codes, valid = encoded(hold([None, *VECTORS]), training, "cpu")
    expected = encoded(VECTORS, training, "cpu")
    assert valid.tolist() == [False] + [True] * 300
    np.testing.assert_array_equal(partition_ids[1:], expected[0])
    np.testing.assert_array_equal(codes[1:], expected[1])


def test_an_artifact_serves_as_a_model(tmp_path):
    uri, first = create(tmp_path / "source").uri, tmp_path / "first"
    lance_cuvs.build_ivf_pq_artifact(uri, "v", training=MODEL, artifact_uri=first, backend="cpu")
    options = [uri, "--model", f"{first}/", "--backend=cpu"]
    assert main(["encode", *options, "-o", str(tmp_path / "second")]) == 0
    assert main(["index", *options]) == 0
    for model in (
        lance_cuvs.IvfTrainingOutput.load(tmp_path / "second"),
        lance_cuvs.read_model(uri),
    ):
        assert model.pq_codebook() == MODEL.pq_codebook()


@pytest.mark.parametrize("wanted", [None, "b"])
def test_a_handle_that_was_checked_out_from_another_branch_is_read_where_it_is(tmp_path, wanted):
    main_line = create(tmp_path)
    first, second = (main_line.create_branch(name) for name in ("a/1", "b"))
    for count, each in enumerate((main_line, first, second), 1):
        audits.append(each, count)
    handle = first.checkout_version((wanted, None))
    segment = build(handle)
    assert segment.report.rows_indexed == audits.ROWS + (3 if wanted else 1)
    commit(handle, segment)
    reopened = lance.dataset(tmp_path).checkout_version((wanted, None))
    assert audits.unindexed(reopened) == 0
    assert_right(reopened)


@pytest.mark.parametrize("options", [{"timeout": 30}, {"secret": b"hush"}, "secret=hush", [1]])
def test_storage_options_that_are_not_text_are_refused_by_name(tmp_path, options):
    dataset = create(tmp_path / "source")
    for name, attempt in [
        ("storage_options", lambda **given: build(dataset, **given)),
        ("storage_options", lambda **given: build(dataset.uri, **given)),
        ("artifact_storage_options", lambda **given: build(dataset, **given)),
        ("storage_options", lambda **given: MODEL.save("memory://bucket/model", **given)),
        ("storage_options", lambda **given: MODEL.load("memory://bucket/model", **given)),
        (
            "storage_options",
            lambda **given: lance_cuvs.IvfPqArtifactOutput.load("memory://bucket/a", **given),
        ),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"^{name} ") as caught:
            attempt(**{name: options})
        assert "hush" not in str(caught.value)
    MODEL.save(tmp_path / "model", storage_options=options)  # a local file has no use for them


STRANGE = [10**400, float("nan"), b"x", {1: 2}, np.zeros((2, 3)), [[]], object()]
CALLS = [
    "train_ivf", "build_segment", "build_ivf_pq_artifact", "encode_vectors", "nearest_exact",
    "update_segment", "describe_index", "evaluate_index", "read_model", "tune", "maintain_index",
]  # fmt: skip


@pytest.mark.parametrize("name", CALLS)
def test_a_strange_value_for_any_argument_works_or_gives_our_error(tmp_path, name):
    dataset = create(tmp_path / "source")
    commit(dataset, build(dataset))
    call = getattr(lance_cuvs, name)
    usual = {
        "dataset": dataset, "dataset_uri": dataset, "column": "v", "training": MODEL,
        "vectors": VECTORS, "backend": "cpu", "target_recall": 0.5, "max_iters": 1,
        "artifact_uri": tmp_path / "artifact", "num_queries": 2, "max_bytes_per_row": 1,
    }  # fmt: skip
    if name == "nearest_exact":
        usual["queries"] = VECTORS[:1]
    if name == "maintain_index":
        lances = lance.LanceDataset.commit_existing_index_segments
        usual |= {"commit": lances, "rebuild": True, "min_recall": 0.01, "index_type": "IVF_FLAT"}
    parameters = inspect.signature(call).parameters
    usual = {key: value for key, value in usual.items() if key in parameters}
    faults = []
    for parameter in parameters:
        for value in STRANGE:
            try:
                with warnings.catch_warnings(action="ignore"):
                    call(**usual | {parameter: value})
            except lance_cuvs.LanceCuvsError:
                pass
            except Exception as error:
                faults.append(f"{parameter}={value!r:.20}: {error!r:.100}")
    assert faults == []
