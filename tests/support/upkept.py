"""Updating an index as a user would, and reading back what it then holds."""

import numpy as np

import audits
import lance_cuvs
from histories import lance_rows
from lance_oracle import read_segment
from reference import assert_encoded


def update(dataset, **options):
    """Commit an update, if one is due, and return it."""
    segment = lance_cuvs.update_segment(dataset, **{"backend": "cpu", **options})
    if segment is not None:
        audits.commit(dataset, segment)
    return segment


def rows_encoded(segment):
    return sum(segment.report.rows_read.values())


def assert_holds_its_live_rows(dataset, uuid, training, column="v"):
    """The segment has one right entry for each valid row of its fragments, and no other."""
    (fragment_ids,) = (
        segment.fragment_ids
        for index in dataset.describe_indices()
        for segment in index.segments
        if segment.uuid == uuid
    )
    row_ids, vectors, _ = lance_rows(dataset, column)
    homes = dataset.get_row_addresses(row_ids.tolist()).to_numpy() >> 32
    wanted = np.flatnonzero(np.isin(homes, list(fragment_ids)) & np.isfinite(vectors).all(axis=1))
    wanted = wanted[np.argsort(row_ids[wanted])]
    stored = read_segment(f"{dataset.uri}/_indices/{uuid}/auxiliary.idx").sorted()
    np.testing.assert_array_equal(stored.row_ids, row_ids[wanted])
    if len(wanted):
        assert_encoded(vectors[wanted], training, stored.partition_ids, stored.codes)
