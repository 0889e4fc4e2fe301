import lance
import numpy as np
import pyarrow as pa
import pytest
from source_reads import open_source, take_all

from histories import vector_array
from lance_cuvs.lance_io.source import Source, Span, split
from lance_cuvs.lance_io.source.spans import group, pack
from lance_cuvs.runtime.errors import InvalidArgumentError


def rows_of(spans):
    return [(span.fragment_id, row) for span in spans for row in range(span.start, span.stop)]


def test_small_fragments_are_packed_and_large_ones_cut_evenly():
    spans = [Span(at, 0, rows) for at, rows in enumerate([3, 0, 4, 21, 2])]
    assert pack(spans, 10) == [
        (Span(0, 0, 3), Span(2, 0, 4)),
        (Span(3, 0, 7),),
        (Span(3, 7, 14),),
        (Span(3, 14, 21), Span(4, 0, 2)),
    ]


def test_shards_spans_and_picks_hold_every_row_once_in_order():
    rng = np.random.default_rng(0)
    for _ in range(200):
        sizes = dict(enumerate(rng.choice([0, 1, 5, 60, 200], rng.integers(8)).tolist()))
        spans, most = [Span(at, 0, rows) for at, rows in sizes.items()], int(rng.integers(1, 90))
        shards, rows = pack(spans, most), rows_of(spans)
        assert all(0 < len(rows_of(shard)) <= most for shard in shards)
        parts = list(split((span for shard in shards for span in shard), 7))
        assert rows_of(parts) == rows
        assert all(0 < part.rows <= 7 for part in parts)

        positions = np.flatnonzero(rng.random(len(rows)) < rng.choice([0.03, 0.5, 1]))
        groups = list(group(positions, sizes, most, window=30))
        assert all(0 < picks.rows <= most for picks in groups)
        picked = [(picks.fragment_id, row) for picks in groups for row in picks.positions]
        assert picked == [rows[at] for at in positions]


@pytest.mark.parametrize(("stride", "tasks"), [(10, 8), (16, 8), (64, 8), (256, 4), (1024, 1)])
def test_a_sparser_sample_never_takes_more_tasks(stride, tasks):
    """The default number of partitions samples one row in 16, and each task costs a millisecond."""
    rows = 1 << 20
    assert len(list(group(np.arange(0, rows, stride), {0: rows}, rows, window=rows // 8))) == tasks


@pytest.fixture
def dataset(tmp_path):
    values = np.random.default_rng(0).random((20_000, 256), np.float32)
    return lance.write_dataset(pa.table({"v": vector_array(values)}), tmp_path)


@pytest.mark.parametrize("positions", [[2, 1], [1, 1], [-1], [20_000]])
def test_positions_out_of_order_or_range_are_refused(dataset, positions):
    with pytest.raises(InvalidArgumentError, match="rise within"):
        Source.open(dataset, "v").pick(np.array(positions), 10)


def test_a_sparse_sample_reads_little_more_than_its_rows(dataset):
    source = open_source(dataset, "v", pages=False)
    dataset.io_stats_incremental()
    assert len(take_all(source, range(0, 20_000, 50)).row_ids) == 400
    assert 400 * 1024 <= dataset.io_stats_incremental().read_bytes < 2 * 400 * 1024


def test_a_dense_sample_reads_a_few_long_ranges(dataset):
    source = open_source(dataset, "v", pages=False)
    dataset.io_stats_incremental()
    assert len(take_all(source, range(0, 20_000, 8), max_rows=5000).row_ids) == 2500
    assert 0 < dataset.io_stats_incremental().read_iops < 20
