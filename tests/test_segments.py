import subprocess
import sys
from pathlib import Path

import lance
import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("example", ["segments.py", "append.py"])
def test_an_example_leaves_two_segments_that_find_rows_of_every_fragment_once(example, tmp_path):
    command = [sys.executable, EXAMPLES / example, tmp_path]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (ran.returncode, ran.stdout) == (0, "4000 rows in 2 segments\n"), ran.stderr

    dataset = lance.dataset(tmp_path / "vectors.lance")
    table = dataset.to_table(with_row_id=True)

    def search(row, k):
        query = np.array(table["vector"][row].as_py(), np.float32)
        nearest = {"column": "vector", "q": query, "k": k, "nprobes": 8}
        # fast_search reads the index alone, so that a row missing there is not found.
        found = dataset.to_table(["_distance"], nearest=nearest, with_row_id=True, fast_search=True)
        return found["_rowid"].to_pylist()

    row_ids = table["_rowid"].to_pylist()
    assert sorted(search(0, k=2 * len(table))) == row_ids
    for row in range(0, len(table), 199):
        assert search(row, k=1) == [row_ids[row]]
