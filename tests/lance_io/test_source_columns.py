import lance
import numpy as np
import pyarrow as pa
import pytest
from source_reads import assert_holds, assert_matches_lance, open_source, read_all, take_all

from histories import vector_array
from lance_cuvs.lance_io.source import Source, VectorColumn
from lance_cuvs.runtime.arguments import MAX_DIMENSION
from lance_cuvs.runtime.errors import InvalidColumnError

BFLOAT16 = pa.field("item", pa.binary(2), metadata={"ARROW:extension:name": "lance.bfloat16"})
NAMES = ["a b", "a-b", "select", "Vec", "véc 向量", "1+1", 'a"b', "a'; --", "*", "row_id"]


def normal(rows, dimension, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, dimension), np.float32)


def write(tmp_path, columns, **options):
    return lance.write_dataset(pa.table(columns), tmp_path / "data", **options)


def struct(mask=None, **children):
    return pa.StructArray.from_arrays(list(children.values()), list(children), mask=mask)


def multivectors(counts, values, null_rows=None, **masks):
    offsets = pa.array(np.cumsum([0, *counts]), pa.int32())
    mask = None if null_rows is None else pa.array(null_rows)
    return pa.ListArray.from_arrays(offsets, vector_array(values, **masks), mask=mask)


@pytest.mark.parametrize(
    ("name", "nested"), [(name, False) for name in NAMES] + [(n, True) for n in ["e", "a.b", "a`b"]]
)
def test_awkward_names_read_their_own_column_and_give_a_path_that_lance_indexes(
    tmp_path, name, nested
):
    values = normal(40, 64)
    columns = {
        "a": vector_array(-values),
        name: vector_array(values),
        "b": vector_array(values + 1),
    }
    dataset = write(tmp_path, {"s": struct(**columns)} if nested else columns)
    for pages in (True, False):
        source = open_source(dataset, f"s.{name}" if nested else name, pages=pages)
        read = read_all(source)
        assert read.paths == {"pages" if pages else "scanner": 40}
        assert_holds(read, np.arange(40), values, [])
        assert_holds(take_all(source, [1, 38]), [1, 38], values[[1, 38]], [])
    assert Source.open(dataset, source.column.path).column == source.column
    if name != "row_id":  # Lance's own encoder uses that name.
        model = {
            "ivf_centroids": values[:1],
            "pq_codebook": values.reshape(-1)[:1024].reshape(2, 16, 32),
        }
        dataset.create_index(source.column.path, "IVF_PQ", num_sub_vectors=2, num_bits=4, **model)
        assert dataset.describe_indices()[0].num_rows_indexed == 40


def test_a_top_level_backtick_is_refused(tmp_path):
    with pytest.raises(InvalidColumnError, match=r"'a`b'.*another name"):
        Source.open(write(tmp_path, {"a`b": vector_array(normal(3, 4))}), "a`b")


@pytest.mark.parametrize("key", ["packed", "lance-encoding:packed"])
@pytest.mark.parametrize(
    "value", ["true", "TRUE", "1", "yes", "on", "y", "t", " true", "false", ""]
)
def test_a_struct_that_lance_packs_is_refused(tmp_path, key, value):
    column = struct(a=vector_array(normal(3, 4)), b=vector_array(normal(3, 4, seed=1)))
    schema = pa.schema([pa.field("s", column.type, metadata={key: value})])
    dataset = lance.write_dataset(pa.table([column], schema=schema), tmp_path)
    if len(dataset.get_fragment(0).data_files()[0].fields) == 1:
        with pytest.raises(InvalidColumnError, match="packed struct"):
            Source.open(dataset, "s.b")
    else:
        assert_holds(read_all(open_source(dataset, "s.b")), [0, 1, 2], normal(3, 4, seed=1), [])


def test_letter_case_is_ignored_unless_it_tells_columns_apart(tmp_path):
    vectors = vector_array(normal(3, 4))
    dataset = write(tmp_path, {"Vec": vectors, "VEC": vectors, "Other": vectors})
    assert Source.open(dataset, "other").column.path == "Other"
    assert Source.open(dataset, "VEC").column.path == "VEC"
    with pytest.raises(InvalidColumnError, match=r"several.*'Vec', 'VEC'"):
        Source.open(dataset, "vec")


@pytest.mark.parametrize("name", ["vectr", "", "vector AS x", "vector[1]", "`", "s.", "_rowid", 0])
def test_an_unknown_name_lists_the_vector_columns(tmp_path, name):
    vectors = vector_array(normal(3, 4))
    dataset = write(tmp_path, {"id": [1, 2, 3], "vector": vectors, "s": struct(e=vectors)})
    with pytest.raises(InvalidColumnError, match=r"vector columns: 'vector', 's\.e'\.$"):
        Source.open(dataset, name)


def test_no_name_means_the_only_vector_column(tmp_path):
    vectors = vector_array(normal(3, 4).astype(np.float16))
    one = write(tmp_path / "one", {"id": [1, 2, 3], "s": struct(e=vectors)})
    assert Source.open(one, None).column == VectorColumn("s.e", 4, np.dtype("float16"), False)
    with pytest.raises(InvalidColumnError, match="'a', 'b'"):
        Source.open(write(tmp_path / "two", {"a": vectors, "b": vectors}), None)
    with pytest.raises(InvalidColumnError, match=r"none of .*'id'"):
        Source.open(write(tmp_path / "none", {"id": [1]}), None)


def test_no_name_explains_a_column_that_is_nearly_vectors(tmp_path):
    dataset = write(tmp_path, {"id": [1], "embedding": [[1.0, 2.0]]})
    with pytest.raises(InvalidColumnError, match=r"'embedding'.*pa\.list_"):
        Source.open(dataset, None)


@pytest.mark.parametrize(
    ("column_type", "advice"),
    [
        (pa.list_(pa.float32()), r"alter_columns.*float32\(\), dimension\)"),
        (pa.large_list(pa.float64()), r"alter_columns.*float32\(\), dimension\)"),
        (pa.list_(pa.list_(pa.float32())), r"alter_columns.*pa.list_\(pa.list_\("),
        (pa.large_list(pa.list_(pa.float32(), 4)), "several vectors a row"),
        (pa.list_(pa.int8(), 4), r"convert it to pa.list_\(pa.float32\(\), 4\)"),
        (pa.list_(pa.list_(pa.uint8(), 4)), "only if they are floats; give each"),
        (pa.list_(BFLOAT16, 4), "only on float16.*convert it"),
        (pa.fixed_shape_tensor(pa.float32(), [2, 3]), r"one axis.*, 6\)"),
        (pa.list_(pa.float32(), MAX_DIMENSION + 1), "65537.*65,536"),
        (pa.string(), "not a vector"),
    ],
    ids=str,
)
def test_a_type_that_lance_cannot_index_is_refused_with_a_remedy(tmp_path, column_type, advice):
    dataset = lance.write_dataset([], tmp_path, schema=pa.schema({"v": column_type}))
    with pytest.raises(InvalidColumnError, match=advice):
        Source.open(dataset, "v")


@pytest.mark.parametrize("version", ["2.0", "2.2"])
def test_tensors_are_vectors(tmp_path, version):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(normal(200, 64))
    dataset = write(tmp_path, {"v": tensors}, data_storage_version=version)
    assert assert_matches_lance(dataset, "v") == {"pages": 200}


@pytest.mark.parametrize("dimension", [4, 64])
def test_values_under_null_rows_and_null_parents_are_never_read(tmp_path, dimension):
    values, rows = normal(90, dimension), np.arange(90)
    inner = struct(pa.array(rows % 5 == 0), e=vector_array(values, rows % 7 == 0), n=pa.array(rows))
    dataset = write(tmp_path, {"s": struct(pa.array(rows % 3 == 0), t=inner)})
    valid = (rows % 3 != 0) & (rows % 5 != 0) & (rows % 7 != 0)
    source = open_source(dataset, "s.t.e")
    assert_holds(read_all(source, 50, 7), rows[valid], values[valid], rows[~valid])
    for picked in (rows[::2], np.array([3, 20, 44, 77])):
        kept = picked[valid[picked]]
        assert_holds(take_all(source, picked), kept, values[kept], picked[~valid[picked]])


def test_a_null_component_becomes_nan(tmp_path):
    values = normal(10, 64)
    dataset = write(tmp_path, {"v": vector_array(values, None, values > 2)})
    expected = np.where(values > 2, np.nan, values)
    assert np.isnan(expected).any()
    assert_holds(read_all(open_source(dataset, "v")), np.arange(10), expected, [])


def test_a_column_added_without_data_is_all_null_rows(tmp_path):
    dataset = write(tmp_path, {"id": np.arange(30)})
    dataset.add_columns(pa.field("v", pa.list_(pa.float32(), 64)))
    dataset.insert(pa.table({"id": [30, 31], "v": vector_array(normal(2, 64))}))
    assert assert_matches_lance(dataset, "v") == {"scanner": 30, "pages": 2}
    assert len(read_all(open_source(dataset, "v")).null_row_ids) == 30


@pytest.mark.parametrize("version", ["2.0", "2.2"])
def test_multivectors_repeat_their_row_id_across_batches(tmp_path, version):
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 6, 200)
    counts[17] = 450  # More than any buffer below holds.
    values = normal(counts.sum(), 64)
    column = multivectors(counts, values, np.arange(200) % 9 == 0, null_components=values > 3.5)
    dataset = write(tmp_path, {"v": column}, max_rows_per_file=120, data_storage_version=version)
    dataset.delete("_rowid % 10 = 3")
    assert assert_matches_lance(dataset, "v") == {"pages": 180}
    source = open_source(dataset, "v")
    assert source.column.multivector
    assert source.num_vectors == len(read_all(source, capacity=3).row_ids)


def test_a_null_inner_vector_becomes_nan(tmp_path):
    values = normal(3, 4)
    inner = vector_array(values, np.array([False, True, False]))
    dataset = write(tmp_path, {"v": pa.ListArray.from_arrays([0, 2, 3], inner)})
    expected = np.where([[False], [True], [False]], np.nan, values)
    assert_holds(read_all(open_source(dataset, "v")), [0, 0, 1], expected, [])


def test_the_estimate_of_inner_vectors_looks_at_the_whole_dataset(tmp_path):
    counts = np.arange(5000) // 500
    dataset = write(tmp_path, {"v": multivectors(counts, normal(counts.sum(), 2))})
    assert Source.open(dataset, "v").num_vectors == pytest.approx(counts.sum(), rel=0.05)
