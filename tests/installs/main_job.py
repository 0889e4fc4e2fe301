"""Build, commit and search an index with whatever is installed, and print how it went as JSON.

Given the names of flavours, also fail unless they are the installed ones, and whole.
"""

import json
import sys
import tempfile
import warnings
from importlib.metadata import entry_points
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import lance_cuvs

ROWS, DIMENSION = 2000, 32


def train(uri, backend):
    return lance_cuvs.train_ivf_pq(
        uri, "vector", metric_type="cosine", num_partitions=4, num_sub_vectors=8, backend=backend
    )


def index_and_search(uri, vectors):
    dataset = lance.dataset(uri)
    segment = lance_cuvs.build_segment(dataset, "vector", training=train(uri, "auto"))
    dataset.commit_existing_index_segments(**segment.commit_options(dataset))
    assert segment.report.rows_indexed == ROWS

    for row in (0, ROWS // 2, ROWS - 1):
        search = lance.dataset(uri).scanner(
            columns=["id", "_distance"], nearest={"column": "vector", "q": vectors[row], "k": 1}
        )
        assert "ANNSubIndex" in search.explain_plan()
        assert search.to_table()["id"].to_pylist() == [row]
    return segment.report


def refusal(uri, backend):
    """The reason that asking for `backend` by name gives, or None if it runs."""
    try:
        train(uri, backend)
    except lance_cuvs.BackendUnavailableError as error:
        return error.reason
    return None


def main(folder, expected_flavours):
    uri = folder / "vectors.lance"
    vectors = np.random.default_rng(0).standard_normal((ROWS, DIMENSION), dtype=np.float32)
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), DIMENSION)
    lance.write_dataset(pa.table({"id": np.arange(ROWS), "vector": column}), uri)

    with warnings.catch_warnings(record=True) as caught:
        report = index_and_search(uri, vectors)
    flavours = entry_points(group="lance_cuvs.backends").names - {"cpu"}
    refusals = {name: refusal(uri, name) for name in flavours}
    outcome = {
        "backend": report.backend,
        "fallback_reason": report.fallback_reason,
        "passed_over": report.passed_over,
        "warnings": [[each.category.__name__, str(each.message)] for each in caught],
        "refusals": refusals,
    }
    print(json.dumps(outcome))

    if expected_flavours:
        assert flavours == expected_flavours
        assert set(refusals.values()) <= {None, "no_driver", "driver_too_old", "no_device"}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), set(sys.argv[1:]))
