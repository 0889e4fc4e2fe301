"""After each step of a random history, each live row is found once, by its present vector."""

import os
import re
from contextlib import suppress

import lance
import numpy as np
import pyarrow as pa
import pytest

import audits
import lance_cuvs
from audits import DIMENSION, NAME
from graphs import GRAPH_TYPES
from histories import vector_array
from samples import INDEX_TYPES
from upkept import assert_holds_its_live_rows, update

pytestmark = pytest.mark.filterwarnings("ignore::lance_cuvs.LanceCuvsWarning")
HISTORIES = int(os.environ.get("LANCE_CUVS_HISTORIES", 1))
STEPS = 14


class Table:
    """A dataset, and beside it what it should hold. A vector of None is null."""

    def __init__(self, path, index_type, stable, seed):
        self.rng, self.index_type = np.random.default_rng(seed), index_type
        self.uri, self.steps = audits.create(path, stable).uri, []
        self.rows = dict(enumerate(audits.vectors(audits.ROWS, 0)))
        self.next_id = audits.ROWS

    @property
    def dataset(self):
        return lance.dataset(self.uri)

    def append(self):
        """The largest make Lance split partitions."""
        ids = self.next_id + np.arange(self.rng.choice([1, 20, 150, 1200], p=[0.3, 0.3, 0.3, 0.1]))
        self.next_id += len(ids)
        self.dataset.insert(self._written(ids), max_rows_per_file=len(ids) // 2 + 5)

    def delete(self):
        self._delete(self._some_ids())

    def delete_the_newest(self):
        self._delete(sorted(self.rows)[max(len(self.rows) - 40, 300) :] or [-1])

    def update_vectors(self):
        ids, vector = self._some_ids()[:3], self.rng.integers(-8, 8, DIMENSION) / 4
        self.dataset.update({"v": str(vector.tolist())}, self._among(ids))
        self.rows |= dict.fromkeys(ids, vector)

    def update_to_null(self):
        ids = self._some_ids()[:5]
        self.dataset.update({"v": "NULL"}, self._among(ids))
        self.rows |= dict.fromkeys(ids)

    def update_another_column(self):
        self.dataset.update({"x": "x + 1"}, self._among(self._some_ids()))

    def merge_insert(self):
        self.next_id += 1
        rows = self._written(np.array([*self._some_ids(), self.next_id - 1]))
        merge = self.dataset.merge_insert("id").when_matched_update_all()
        merge.when_not_matched_insert_all().execute(rows)

    def merge_insert_one_column(self):
        rows = self._written(np.array(self._some_ids()[:4])).drop_columns("x")
        self.dataset.merge_insert("id").when_matched_update_all().execute(rows)

    def rewrite_in_place(self):
        dataset = self.dataset
        fragment = dataset.get_fragments()[self.rng.integers(len(dataset.get_fragments()))]
        rows = self._written(fragment.to_table(columns=["id"])["id"].to_numpy()).drop_columns("x")
        updated, fields = fragment.update_columns(rows, left_on="id")
        operation = lance.LanceOperation.Update(updated_fragments=[updated], fields_modified=fields)
        lance.LanceDataset.commit(self.uri, operation, read_version=dataset.version)

    def compact(self):
        audits.compact(self.dataset, target_rows_per_fragment=int(self.rng.choice([120, 1000])))

    def compact_deferred(self):
        audits.compact(
            self.dataset, True, target_rows_per_fragment=int(self.rng.choice([120, 1000]))
        )

    def optimize_indices(self):
        try:
            self.dataset.optimize.optimize_indices(num_indices_to_merge=self.rng.choice([None, 0]))
        except OSError as error:
            # Lance 15 cannot split a partition, even its own, when every new row is null.
            assert re.search(r"Not found: .*/ivf_\d+\.lance", str(error))

    def clean_up(self):
        audits.clean_up(self.dataset)

    def our_update(self):
        dataset = self.dataset
        if segment := update(dataset):
            assert_holds_its_live_rows(dataset, segment.uuid, segment.training)
        assert audits.unindexed(dataset) == 0 and len(audits.segment_uuids(dataset)) <= 3
        assert lance_cuvs.update_segment(dataset) is None

    def our_update_with_a_change_before_its_commit(self):
        earlier = lance_cuvs.update_segment(self.dataset, backend="cpu")
        self.take(self.rng.choice([*CHANGES, "our_update", "our_rebuild"]))
        if earlier and self.rng.random() < 0.5:
            with suppress(lance_cuvs.InvalidSegmentError):
                audits.commit(self.dataset, earlier)
        elif segment := update(dataset := self.dataset, earlier=earlier):
            assert_holds_its_live_rows(dataset, segment.uuid, segment.training)

    def our_rebuild(self):
        training = audits.model(seed=int(self.rng.integers(3)), index_type=self.index_type)
        audits.commit(self.dataset, audits.build(self.dataset, training=training))

    def a_part_with_another_model(self):
        self.append()
        dataset, training = self.dataset, audits.model(seed=7, index_type=self.index_type)
        newest = [max(dataset.fragment_ids())]
        audits.commit(dataset, audits.build(dataset, training=training, fragment_ids=newest))

    def lance_build(self):
        if self.index_type.endswith("_PQ"):  # one trained on so few rows would blur new ones
            return audits.lance_index(self.dataset, index_type=self.index_type)
        return self.dataset.create_index("v", self.index_type, NAME, num_partitions=3)

    def take(self, step):
        self.steps.append(str(step))
        getattr(self, step)()
        self.assert_found()

    def assert_found(self):
        ids = sorted(each for each, vector in self.rows.items() if vector is not None)
        # Lance clips a query to IVF_SQ's range.
        query = self.rng.standard_normal(DIMENSION, np.float32).clip(-2.5, 2.5)
        nearest = {"column": "v", "q": query, "k": 5 * self.next_id, "nprobes": 10_000}
        found = self.dataset.to_table(columns=["id", "_distance"], nearest=nearest).sort_by("id")
        assert found["id"].to_pylist() == ids, self.steps
        true = np.linalg.norm(np.array([self.rows[each] for each in ids]) - query, axis=1)
        distances = np.sqrt(np.maximum(found["_distance"], 0))
        np.testing.assert_allclose(distances, true, atol=0.4, err_msg=str(self.steps))

    def _written(self, ids):
        vectors = self.rng.standard_normal((len(ids), DIMENSION), np.float32).clip(-2.5, 2.5)
        nulls = self.rng.random(len(ids)) < self.rng.choice([0, 0.1])
        for each, vector, is_null in zip(ids.tolist(), vectors, nulls, strict=True):
            self.rows[each] = None if is_null else vector
        return pa.table({"id": ids, "x": np.zeros(len(ids)), "v": vector_array(vectors, nulls)})

    def _some_ids(self):
        among = sorted(self.rows)[-self.rng.choice([30, len(self.rows)]) :]
        return self.rng.choice(among, len(among) // 8 + 1, replace=False).tolist()

    def _delete(self, ids):
        self.dataset.delete(self._among(ids))
        self.rows = {each: self.rows[each] for each in self.rows.keys() - set(ids)}

    def _among(self, ids):
        return f"id IN ({', '.join(map(str, ids))})"


CHANGES = [
    *["append"] * 3,
    "delete",
    "delete_the_newest",
    "update_vectors",
    "update_to_null",
    "update_another_column",
    "merge_insert",
    "merge_insert_one_column",
    "rewrite_in_place",
    "compact",
    "compact_deferred",
    "optimize_indices",
    "clean_up",
]
UPKEEP = [
    *["our_update"] * 5,
    *["our_update_with_a_change_before_its_commit"] * 2,
    "our_rebuild",
    "a_part_with_another_model",
]


@pytest.mark.parametrize("seed", range(HISTORIES))
@pytest.mark.parametrize("stable", [False, True], ids=["addresses", "stable"])
@pytest.mark.parametrize("index_type", [*INDEX_TYPES, *GRAPH_TYPES])
def test_a_random_history(tmp_path, index_type, stable, seed):
    table = Table(tmp_path, index_type, stable, [seed, stable, *index_type.encode()])
    table.take("lance_build" if (seed + stable + len(index_type)) % 2 else "our_rebuild")
    for step in table.rng.choice(CHANGES + UPKEEP, STEPS):
        table.take(step)
    table.take("append")
    table.take("our_update")
