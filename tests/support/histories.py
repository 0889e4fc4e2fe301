"""Seeded random dataset histories, and what Lance itself says that a column holds."""

from dataclasses import dataclass, field

import lance
import numpy as np
import pyarrow as pa


def vector_array(values, null_rows=None, null_components=None):
    """Make a fixed_size_list array that keeps finite `values` under its null slots."""
    mask = None if null_components is None else null_components.ravel()
    return pa.FixedSizeListArray.from_arrays(
        pa.array(values.ravel(), mask=mask),
        values.shape[1],
        mask=None if null_rows is None else pa.array(null_rows),
    )


def lance_rows(dataset, column):
    """Return (row id of each vector, the vectors, ids of null rows) by a plain scan.

    Null components are NaN. It goes through Python lists, to share nothing with our reader.
    """
    table = dataset.to_table(columns=[column], with_row_id=True)
    values = table.column(0).combine_chunks()
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    multivector = pa.types.is_list(values.type)
    vector_type = values.type.value_type if multivector else values.type
    width = vector_type.list_size
    row_ids, vectors, null_row_ids = [], [], []
    for row_id, row in zip(table["_rowid"].to_pylist(), values.to_pylist(), strict=True):
        if not row:
            null_row_ids.append(row_id)
            continue
        for vector in row if multivector else [row]:
            row_ids.append(row_id)
            vectors.append(vector or [None] * width)
    matrix = np.array(vectors, f"f{max(vector_type.value_type.byte_width, 2)}").reshape(-1, width)
    return np.array(row_ids, np.uint64), matrix, np.array(null_row_ids, np.uint64)


@dataclass
class History:
    """A dataset that is changed step by step. `column` follows the vectors through renames.

    Every row has a distinct `id`. A `decoy` column of the same type sits beside the vectors, so
    that reading the wrong column cannot pass.
    """

    uri: str
    rng: np.random.Generator = field(repr=False)
    dimension: int
    dtype: str
    file_version: str
    stable_row_ids: bool
    nulls: bool
    compression: str | None
    rows: int
    column: str = "vector"
    steps: list[str] = field(default_factory=list)
    next_id: int = 0

    @property
    def dataset(self):
        return lance.dataset(self.uri)

    def vectors(self, rows):
        values = self.rng.standard_normal((rows, self.dimension)).astype(self.dtype)
        if not self.nulls or self.rng.random() < 0.5:
            return vector_array(values)
        if self.rng.random() < 0.3:
            return vector_array(values, None, self.rng.random(values.shape) < 0.1 / self.dimension)
        return vector_array(values, self.rng.random(rows) < 0.2)

    def create(self):
        vector = pa.list_(pa.from_numpy_dtype(np.dtype(self.dtype)), self.dimension)
        metadata = self.compression and {"lance-encoding:compression": self.compression}
        fields = [pa.field(name, vector, metadata=metadata) for name in (self.column, "decoy")]
        fields += [pa.field("id", pa.int64()), pa.field("label", pa.string())]
        lance.write_dataset(
            self._table(pa.schema([fields[at] for at in self.rng.permutation(4)]), self.rows),
            self.uri,
            max_rows_per_file=int(self.rng.integers(self.rows // 4 + 1, self.rows + 1)),
            data_storage_version=self.file_version,
            enable_stable_row_ids=self.stable_row_ids,
        )

    def append(self):
        rows = int(self.rng.choice([1, 7, self.rows // 2 + 1]))
        self.dataset.insert(self._table(self.dataset.schema, rows))

    def delete(self):
        self.dataset.delete(self._some_rows())

    def delete_range(self):
        start = self.rng.integers(self.next_id)
        self.dataset.delete(f"id >= {start} AND id < {start + self.rows // 3}")

    def update_labels(self):
        self.dataset.update({"label": "'updated'"}, self._some_rows())

    def upsert(self):
        ids = self._some_ids(self.dataset)
        table = self._table(self.dataset.schema, len(ids), ids)
        self.dataset.merge_insert("id").when_matched_update_all().execute(table)

    def update_vectors(self):
        """Update a subset of the columns, which replaces the vectors' file within fragments."""
        ids = self._some_ids(self.dataset)
        schema = pa.schema([self.dataset.schema.field(name) for name in ("id", self.column)])
        table = self._table(schema, len(ids), ids)
        self.dataset.merge_insert("id").when_matched_update_all().execute(table)

    def compact(self):
        self.dataset.optimize.compact_files(target_rows_per_fragment=self.rows // 2 + 1)

    def add_column(self):
        self.dataset.add_columns({f"extra{len(self.steps)}": "id * 2"})

    def replace_decoy(self):
        self._replace("decoy")

    def replace_vectors(self):
        """Drop the column and add one of the same name. The old values stay in their files."""
        self._replace(self.column)

    def rename(self):
        name = f"vector{len(self.steps)}"
        self.dataset.alter_columns({"path": self.column, "name": name})
        self.column = name

    def swap_names(self):
        """Afterwards each name in the files belongs to the other column."""
        for old, new in (("decoy", "spare"), (self.column, "decoy"), ("spare", self.column)):
            self.dataset.alter_columns({"path": old, "name": new})

    def cast(self):
        self.dtype = "float64" if self.dtype == "float32" else "float32"
        vector = pa.list_(pa.from_numpy_dtype(np.dtype(self.dtype)), self.dimension)
        for name in (self.column, "decoy"):
            self.dataset.alter_columns({"path": name, "data_type": vector})

    def delete_and_restore(self):
        before = self.dataset
        self.dataset.delete("id % 2 = 0")
        before.restore()

    def _replace(self, name):
        self.dataset.drop_columns([name])
        self.dataset.add_columns(pa.table({name: self.vectors(self.dataset.count_rows())}))

    def _some_rows(self):
        modulus = self.rng.integers(3, 12)
        return f"id % {modulus} = {self.rng.integers(modulus)}"

    def _some_ids(self, dataset):
        ids = dataset.to_table(columns=["id"])["id"].to_numpy()
        return self.rng.choice(np.sort(ids), len(ids) // 8 + 1, replace=False)

    def _table(self, schema, rows, ids=None):
        if ids is None:
            ids = np.arange(self.next_id, self.next_id + rows)
            self.next_id += rows
        columns = [
            self.vectors(rows) if pa.types.is_fixed_size_list(each.type) else pa.array(ids)
            for each in schema
        ]
        return pa.table(columns, schema.names).cast(schema)


STEPS = (
    "append",
    "delete",
    "delete_range",
    "update_labels",
    "upsert",
    "update_vectors",
    "compact",
    "add_column",
    "replace_decoy",
    "replace_vectors",
    "rename",
    "swap_names",
    "cast",
    "delete_and_restore",
)
# Legacy files cannot mark nulls, so Lance refuses to add a column beside deleted rows.
_NOT_LEGACY = {"update_vectors", "add_column", "replace_decoy", "replace_vectors", "cast"}


def random_history(uri, seed, *, rows=300, steps=5, **fixed):
    """Write about `rows` rows at `uri`, apply random steps, and return the `History`.

    `fixed` pins any of dimension (else a multiple of 8), dtype, file_version, stable_row_ids,
    nulls and compression. The history's repr says what was done.
    """
    rng = np.random.default_rng(seed)
    traits = {
        "dimension": int(rng.choice([8, 32, 64, 128, 136, 256])),
        "dtype": str(rng.choice(["float16", "float32", "float32", "float64"])),
        "file_version": str(
            rng.choice(["legacy", "2.0", "2.0", "2.1", "2.1", "2.2", "2.2", "2.2"])
        ),
        "stable_row_ids": bool(rng.random() < 0.5),
        "nulls": bool(rng.random() < 0.3),
        "compression": rng.choice([None, None, None, None, "zstd", "lz4"]),
    } | fixed
    legacy = traits["file_version"] == "legacy"
    traits["nulls"] &= not legacy
    history = History(str(uri), rng, rows=rows, **traits)
    history.create()
    for step in rng.choice([each for each in STEPS if not (legacy and each in _NOT_LEGACY)], steps):
        history.steps.append(str(step))
        getattr(history, step)()
    return history
