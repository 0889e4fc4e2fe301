"""Each backend's steps of a graph, against float64 arithmetic and plain loops."""

from contextlib import contextmanager

import numpy as np
import pytest

from lance_cuvs.backends.cpu import graph_kernels, graph_steps
from lance_cuvs.backends.cpu.backend import CpuBackend
from lance_cuvs.backends.flavours import flavour
from lance_cuvs.graph.construction import Construction
from lance_cuvs.graph.levels import GraphParams
from lance_cuvs.graph.placing import Placing
from lance_cuvs.graph.steps import CANDIDATES, MIXER, ROW_MASK, Among, Cells, Pruning
from lance_cuvs.numerics import compiler, kernels
from lance_cuvs.numerics.metric import Metric
from samples import blobs


@contextmanager
def stored(name, rows, origin=None, most_bytes=1 << 30):
    backend = CpuBackend() if name == "cpu" else flavour(name)
    with backend.graph_steps(len(rows), backend.devices()[0], most_bytes) as steps:
        placing = Placing.fit(rows, origin)
        blocks = [placing.stored(each) for each in np.array_split(rows, min(3, len(rows)))]
        yield steps, steps.points(blocks, len(rows), placing.frame)


def codes(rows, dimension, top=256):
    return np.random.default_rng(dimension).integers(top, size=(rows, dimension), dtype=np.uint8)


def squares_between(rows):
    values = rows.astype(np.float64)
    lengths = np.vecdot(values, values)
    return lengths[:, None] + lengths - 2 * values @ values.T


def cheapest(costs, owner, allowed):
    """Ties go by the mixed number."""
    return sorted(allowed, key=lambda row: (costs[owner, row], (row ^ owner * MIXER) & ROW_MASK))


def in_order(steps, points, lists):
    every = Pruning(alpha=1.0, fill=CANDIDATES, keep=CANDIDATES)
    return steps.rows_of(steps.prune(points, lists, every), CANDIDATES)


def lists_of(neighbours):
    return [each[each >= 0].tolist() for each in neighbours]


@pytest.mark.parametrize(
    ("rows", "dimension", "top"), [(1, 3, 256), (40, 1, 256), (300, 70, 256), (385, 200, 2)]
)
@pytest.mark.parametrize("among", [Among.OTHERS, Among.EARLIER])
def test_the_nearest_bytes_are_exact_even_in_ties(backend, rows, dimension, top, among):
    data = codes(rows, dimension, top)
    with stored(backend, data) as (steps, points):
        found = in_order(steps, points, steps.nearest(points, points, CANDIDATES, among))
    costs = squares_between(data)
    for row, listed in enumerate(lists_of(found)):
        allowed = range(row) if among == Among.EARLIER else set(range(rows)) - {row}
        assert listed == cheapest(costs, row, allowed)[:CANDIDATES]


@pytest.mark.parametrize("dimension", [64, 384, 32_768, 40_000])
def test_the_cpus_whole_numbers_do_not_overflow(dimension):
    # Most rows are zero, so the centre is too, and the others are as far from it as can be.
    levels = np.array([0] * 6 + [255, 255, 240, 240, 200], np.uint8)
    data = levels[:, None].repeat(dimension, axis=1)
    cells = Cells(np.arange(11, dtype=np.int32), np.array([0, 6, 8, 10, 11], np.int32))
    with stored("cpu", data) as (steps, points):
        labels = steps.nearest_labels(points, steps.means(points, cells))
        nearest = steps.nearest(points, points, CANDIDATES, Among.OTHERS)
        kept = lists_of(steps.rows_of(steps.prune(points, nearest, Pruning(1.0, 0, 9)), 9))
    assert labels.tolist() == [0] * 6 + [1, 1, 2, 2, 3]
    assert levels[kept[10]].tolist() == [240, 0]


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e14, 0), (1e-9, 0), (1, 300)])
@pytest.mark.parametrize("by_dot", [False, True])
def test_the_nearest_floats_are_nearly_those_of_float64(backend, scale, offset, by_dot):
    data = (blobs(400, 24, np.float64) + offset) * scale
    with stored(backend, data, 0.0 if by_dot else None) as (steps, points):
        candidates = steps.nearest(points, points, CANDIDATES, Among.OTHERS)
        found = in_order(steps, points, candidates)
    costs = -data @ data.T if by_dot else squares_between(data)
    np.fill_diagonal(costs, np.inf)
    true = np.argsort(costs)[:, :CANDIDATES]
    assert np.mean([np.isin(*pair) for pair in zip(found, true, strict=True)]) > 0.995


def test_a_row_sees_exactly_the_members_of_its_nearest_cells(backend):
    data, rng = codes(900, 20), np.random.default_rng(0)
    starts = np.array([0, 1, 4, 132, 261, 300, 700, 900], np.int32)
    cells, rounds = Cells(rng.permutation(900).astype(np.int32), starts), []
    with stored(backend, data) as (steps, points):
        centres = steps.means(points, Cells.singly(np.arange(7, dtype=np.int32)))
        labels = steps.nearest_labels(points, centres)
        probes = steps.nearest(points, centres, 3, Among.ALL)
        lists = steps.nearest_in_cells(
            points, cells, probes, Among.OTHERS, lambda: rounds.append(1)
        )
        found = in_order(steps, points, lists)
    costs, members = squares_between(data), np.split(cells.members, starts[1:-1])
    assert len(rounds) == 3
    for row, listed in enumerate(lists_of(found)):
        probed = cheapest(costs, row, range(7))[:3]
        allowed = set(np.concatenate([members[each] for each in probed]).tolist()) - {row}
        assert labels[row] == probed[0] and listed == cheapest(costs, row, allowed)[:CANDIDATES]


def test_a_cells_mean_is_the_nearest_centre_of_its_tight_cluster(backend):
    rng = np.random.default_rng(0)
    labels = np.sort(rng.integers(5, size=1500))
    data = 4 * rng.standard_normal((5, 70))[labels] + rng.standard_normal((1500, 70))
    cells = Cells(np.arange(1500, dtype=np.int32), labels.searchsorted(range(6)).astype(np.int32))
    with stored(backend, data) as (steps, points):
        found = steps.nearest_labels(points, steps.means(points, cells))
    np.testing.assert_array_equal(found, labels)


@pytest.mark.parametrize(
    ("pruning", "links_back"),
    [(Pruning(1.0, 0, 5), False), (Pruning(1.25, 6, 12), True), (Pruning(2.0, 30, 64), True)],
)
@pytest.mark.parametrize("by_dot", [False, True])
def test_pruning_keeps_what_no_kept_row_hides(backend, pruning, links_back, by_dot):
    data = codes(200, 66, 8) + 1
    data[150:] = data[:2].repeat(25, axis=0)
    with stored(backend, data, 0.0 if by_dot else None) as (steps, points):
        candidates = steps.nearest(points, points, CANDIDATES, Among.OTHERS)
        pruned = steps.prune(points, candidates, pruning)
        found = lists_of(steps.rows_of(steps.link_back(pruned) if links_back else pruned, 50))

    values = data.astype(np.float64)
    between = squares_between(data)
    costs = -values @ values.T if by_dot else between
    if by_dot:  # the distances of the inverted rows, times the candidate's squared length
        between = between / np.vecdot(values, values)[:, None]
    wanted = []
    for row in range(200):
        near, kept = cheapest(costs, row, set(range(200)) - {row})[:CANDIDATES], []
        for each in near:
            if all(pruning.alpha * between[other, each] > between[row, each] for other in kept):
                kept.append(each)
        kept = kept[: pruning.keep]
        wanted.append(kept + [e for e in near if e not in kept][: max(pruning.fill - len(kept), 0)])
    back = [[r for r in range(200) if links_back and row in wanted[r]] for row in range(200)]
    wanted = [cheapest(costs, r, {*wanted[r], *back[r]})[:50] for r in range(200)]
    # Under dot the weights are rounded, which can turn a tie.
    assert np.mean([a == b for a, b in zip(found, wanted, strict=True)]) >= (0.9 if by_dot else 1)


def graph_by(name, data, scanned_rows=None, **options):
    with stored(name, data, **options) as (steps, points):
        if scanned_rows:
            steps.scanned_rows = lambda rows: scanned_rows
        rng = np.random.default_rng(0)
        graph = Construction(steps, GraphParams(), Metric.L2, rng, lambda _: None).graph(
            points, len(data)
        )
    return [graph.entry_point, *(each for level in graph.levels for each in level)]


@pytest.mark.each_environment
def test_the_cpus_graph_of_bytes_is_the_same_at_both_widths_of_register(monkeypatch):
    data, graphs = codes(500, 70), []
    for lanes in (8, 16):
        for module in (compiler, kernels, graph_kernels, graph_steps):
            monkeypatch.setattr(module, "vector_lanes", lambda lanes=lanes: lanes)
        graphs.append(graph_by("cpu", data))
    np.testing.assert_equal(*graphs)


def test_a_gpu_builds_the_cpus_graph_where_both_compare_all_pairs(gpu_backend):
    data = (30 * blobs(3000, 100) + 128).clip(0, 255).astype(np.uint8)
    np.testing.assert_equal(graph_by(gpu_backend, data), graph_by("cpu", data))


def test_the_graph_is_the_same_in_the_hosts_memory(gpu_backend):
    data = blobs(5000, 40)
    spilt = graph_by(gpu_backend, data, 1024, most_bytes=0)
    np.testing.assert_equal(spilt, graph_by(gpu_backend, data, 1024))
