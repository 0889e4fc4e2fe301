"""The mistakes that Lance commits without a word are refused, and any lists can be connected."""

import lance
import numpy as np
import pytest

import lance_cuvs
from graphs import as_dict, is_strongly_connected
from lance_cuvs.graph import edges
from lance_cuvs.graph.checks import fault_of
from lance_cuvs.graph.construction import Probing, _grouped
from lance_cuvs.graph.levels import Graph, Level
from lance_cuvs.graph.reach import connect, count_cut_off
from samples import blobs, write


def ring(rows=8, changes=(), members=None, upper=((1, 5), ((5,), (1,))), entry=1):
    neighbours = np.int32([[(row + 1) % rows, -1] for row in range(rows)])
    for row, neighbour in changes:
        neighbours[row, 0] = neighbour
    bottom = Level(np.int32(members or range(rows)), neighbours)
    return Graph(entry, [bottom, Level(*map(np.int32, upper))])


@pytest.mark.parametrize(
    ("graph", "fault"),
    [
        (ring(), None),
        (ring(changes=[(3, 8)]), "level 0 has lists of rows that do not exist"),
        (ring(changes=[(3, -2)]), "level 0 has lists of rows that do not exist"),
        (ring(changes=[(3, 0), (7, 4)]), "4 of its 8 rows are cut off from the others"),
        (ring(changes=[(1, -1)]), "7 of its 8 rows are cut off from the others"),
        (ring(changes=[(0, 7)]), "7 of its 8 rows are cut off from the others"),
        (ring(members=[1, 0, *range(2, 8)]), "level 0 does not list every row in order"),
        (ring(members=range(7)), "level 0 has lists of rows that do not exist"),
        (ring(entry=2), "its entry point is not on the top level"),
        (ring(upper=((1, 5), ((5,), (2,)))), "level 1 leads to rows that it lacks"),
        (ring(upper=((5, 1), ((1,), (5,)))), "level 1 lists its rows out of order"),
        (ring(upper=((1, 9), ((1,), (1,)))), "level 1 has rows that the level below lacks"),
        (Graph(1, ring().levels + ring().levels[1:] * 6), "it has over 7 levels"),
    ],
)
def test_each_mistake_is_named(graph, fault):
    assert fault_of(graph) == fault


@pytest.mark.parametrize("seed", range(60))
def test_any_lists_are_connected_without_losing_an_edge(seed, monkeypatch):
    monkeypatch.setattr("lance_cuvs.graph.reach._FEWEST_SHARED", [1, 4, 1000][seed % 3])
    rng = np.random.default_rng(seed)
    rows, width = int(rng.integers(1, 200)), int(rng.integers(3, 9))
    groups = rng.integers(rng.choice([1, 3, rows]), size=rows)
    # Edges stay in a group, or all lead to a few hubs.
    pools = [np.flatnonzero(groups == each)[: rng.choice([2, rows])] for each in groups]
    lists = np.int32([rng.choice(pool, width) for pool in pools])
    lists[rng.random(lists.shape) < rng.choice([0, 0.5, 1])] = -1
    lists[:, -2:] = -1
    root, before = int(rng.integers(rows)), lists.copy()
    assert (count_cut_off(lists, root) == 0) == is_strongly_connected(as_dict(lists))

    connect(lists, root)
    assert is_strongly_connected(as_dict(lists)) and count_cut_off(lists, root) == 0
    np.testing.assert_array_equal(lists[:, :-2], before[:, :-2])


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_long_edges_are_added_as_one_thread_would(threads, monkeypatch):
    monkeypatch.setattr(edges, "stage_threads", lambda: threads)
    monkeypatch.setattr(edges, "_FEWEST_ROWS", 4)
    rng = np.random.default_rng(threads)
    owners = rng.permutation(300)[:200].astype(np.int32)
    kept = (rng.integers(-5, 40, (200, 3))).clip(-1).astype(np.int32)
    wanted = [[*rng.choice(300, rng.integers(9), replace=False)] for _ in range(300)]
    lists = np.int32([each + [-1] * (10 - len(each)) for each in wanted])

    forth = [(source, target) for source in range(200) for target in kept[source]]
    back = [(target, source) for column in kept.T for source, target in enumerate(column)]
    for source, target in forth + back:
        own = wanted[owners[source]]
        if min(source, target) >= 0 and len(own) < 8 and owners[target] not in own:
            own.append(owners[target])
    edges.add_both_ways(lists, owners, kept, room=8)
    assert [[*each[each >= 0]] for each in lists] == wanted


def test_a_faulty_graph_leaves_no_files(tmp_path, monkeypatch):
    uri = write(tmp_path, blobs(300, 8))
    monkeypatch.setattr("lance_cuvs.graph.construction.connect", lambda lists, _: lists.fill(-1))
    with pytest.raises(lance_cuvs.DeviceError, match="299 of its 300 rows are cut off"):
        lance_cuvs.build_segment(lance.dataset(uri), index_type="IVF_HNSW_SQ", backend="cpu")
    assert not (tmp_path / "_indices").exists()


@pytest.mark.parametrize("share_in_one", [0, 0.5, 1])
def test_no_cell_is_empty_or_far_above_the_mean(share_in_one):
    rng = np.random.default_rng(0)
    labels = np.int32(rng.integers(40, size=10_000) * (rng.random(10_000) >= share_in_one))
    members, starts = _grouped(labels, 50)
    assert sorted(members) == list(range(10_000))
    assert 1 <= np.diff(starts).min() <= np.diff(starts).max() <= 2 * 200
    assert all(np.ptp(labels[cell]) == 0 for cell in np.split(members, starts[1:-1]))


@pytest.mark.parametrize("scanned", [1, 8192, 100_000, 1 << 22])
@pytest.mark.parametrize("rows", [2049, 20_000, 10**6, 1 << 27])
def test_a_row_probes_some_cells_but_not_all(rows, scanned):
    probing = Probing.of(rows, scanned)
    assert (probing is None) == (rows <= 2 * scanned)
    assert probing is None or 4 <= probing.probes < probing.cells
