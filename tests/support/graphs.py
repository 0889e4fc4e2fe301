"""A segment's graphs as Lance's own file reader gives them, and a plain walk over one."""

import json
from itertools import pairwise

import lance
import numpy as np
from lance.file import LanceFileReader

import lance_cuvs

GRAPH_TYPES = ["IVF_HNSW_SQ", "IVF_HNSW_FLAT", "IVF_HNSW_PQ", "IVF_HNSW_RQ"]


def indexed(uri, index_type="IVF_HNSW_SQ", backend="cpu", **options):
    """Build and commit an index, and return its segment."""
    dataset = lance.dataset(uri)
    segment = lance_cuvs.build_segment(dataset, index_type=index_type, backend=backend, **options)
    dataset.commit_existing_index_segments(**segment.commit_options(dataset))
    return segment


def read_graphs(uri, uuid):
    """For each partition: its entry point, and for each level a dict of lists by row."""
    reader = LanceFileReader(f"{uri}/_indices/{uuid}/index.idx")
    table, start = reader.read_all().to_table(), 0
    for note in map(json.loads, json.loads(reader.metadata().schema.metadata[b"lance:hnsw"])):
        offsets, levels = note["level_offsets"], []
        assert len(offsets) == note["params"]["max_level"] + 1
        for first, last in pairwise(offsets):
            rows = table.slice(start + first, last - first).to_pydict()
            assert [*map(len, rows["_distance"])] == [*map(len, rows["__neighbors"])]
            levels.append(dict(zip(rows["__vector_id"], rows["__neighbors"], strict=True)))
        start += offsets[-1]
        yield note["entry_point"], [level for level in levels if level]
    assert start == len(table)


def reached(lists, start):
    seen, waiting = {start}, [start]
    while waiting:
        new = set(lists[waiting.pop()]) - seen
        seen |= new
        waiting += new
    return seen


def is_strongly_connected(lists):
    back = {row: [] for row in lists}
    for row, neighbours in lists.items():
        for neighbour in neighbours:
            back[neighbour].append(row)
    return reached(lists, 0) == reached(back, 0) == set(lists)


def as_dict(neighbours):
    return {row: each[each >= 0].tolist() for row, each in enumerate(neighbours)}


def assert_sound(uri, segment):
    graphs = read_graphs(uri, segment.uuid)
    for (entry, levels), size in zip(graphs, segment.report.partition_sizes, strict=True):
        assert bool(levels) == bool(size)
        if size:
            assert list(levels[0]) == list(range(size)) and entry in levels[-1]
            assert is_strongly_connected(levels[0])
            assert max(map(len, levels[0].values())) <= 2 * segment.training.m


def found(dataset, queries, column="vector", **settings):
    """The `_rowid`s that Lance returns for each query."""
    nearest = {"column": column, "k": 10, "nprobes": 1000, **settings}
    tables = (
        dataset.to_table(["_distance"], with_row_id=True, nearest=nearest | {"q": q})
        for q in queries
    )
    return [each["_rowid"].to_numpy() for each in tables]


def overlap(some, others):
    return np.mean([np.isin(b, a).mean() for a, b in zip(some, others, strict=True)])
