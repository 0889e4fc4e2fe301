import pytest
from source_reads import assert_matches_lance

from histories import random_history


@pytest.mark.parametrize("seed", range(60))
def test_both_paths_read_what_lance_reads_after_a_random_history(tmp_path, seed):
    history = random_history(tmp_path / "data", seed)
    assert_matches_lance(history.dataset, history.column, seed)
