"""The CPU's loops for exact search: the float64 costs of pairs, and each query's heap.

A sum's order depends only on the dimension, so that copies of a row tie, wherever they lie.
"""

from __future__ import annotations

from collections.abc import Callable

from lance_cuvs.numerics.compiler import Array, Code, Value, Variable
from lance_cuvs.numerics.screening import MIN_LENGTH

_LANES = 32
"""As many as a GPU's warp has, which adds in the same order."""
_PAIRS_AHEAD = 2

Term = Callable[[Value, int], Value]
"""A function that gives a sum's terms, from the first component and the number of lanes."""


def _sum(code: Code, width: Value, term: Term, dtype: str = "float64") -> Value:
    whole = width // _LANES * _LANES
    sums = Variable(code.full(0, dtype, _LANES))
    for j in code.range(0, whole, _LANES):
        sums.value += term(j, _LANES)
    total = Variable(code.total(sums.value))
    for j in code.range(whole, width):
        total.value += term(j, 1)
    return total.value


def find_inverse_norms(code: Code, rows: Array, count: Value, width: Value, out: Array) -> None:
    def square(j: Value, lanes: int) -> Value:
        values = rows.load(row * width + j, lanes).astype("float64")
        return values * values

    for row in code.range(0, count):
        length = code.sqrt(_sum(code, width, square))
        out[row] = code.where(length >= MIN_LENGTH, code.full(1, "float64") / length, 0)


def price_pairs(
    code: Code,
    queries: Array,
    query_factors: Array | None,
    rows: Array,
    row_factors: Array | None,
    width: Value,
    by_dot: Value | None,
    pair_queries: Array,
    pair_rows: Array,
    count: Value,
    costs: Array,
) -> None:
    """Write each pair's squared distance; or minus its product; or for bytes, its unequal bits."""

    def scaled(vectors: Array, factors: Array | None, vector: Value, j: Value, lanes: int) -> Value:
        values = vectors.load(vector * width + j, lanes).astype("float64")
        return values * factors[vector] if factors else values

    def of_floats(j: Value, lanes: int) -> Value:
        rows.prefetch(later * width + j)
        one = scaled(queries, query_factors, query, j, lanes)
        other = scaled(rows, row_factors, row, j, lanes)
        return (one - other) * (one - other) if by_dot is None else one * other * -1

    def of_bytes(j: Value, lanes: int) -> Value:
        unequal = queries.load(query * width + j, lanes) ^ rows.load(row * width + j, lanes)
        return code.count_bits(unequal).astype("uint32")

    for pair in code.range(0, count):
        query, row = pair_queries[pair], pair_rows[pair]
        later = pair_rows[code.min(pair + _PAIRS_AHEAD, count - 1)]
        if rows.itemsize == 1:
            costs[pair] = _sum(code, width, of_bytes, "uint32")
        else:
            costs[pair] = _sum(code, width, of_floats)


def offer_entries(
    code: Code,
    queries: Array,
    costs: Array,
    row_ids: Array,
    count: Value,
    k: Value,
    kept_costs: Array,
    kept_ids: Array,
    thresholds: Array,
) -> None:
    """Offer entries to their queries' heaps of `k` places."""

    def is_worse(cost: Value, row_id: Value, other_cost: Value, other_id: Value) -> Value:
        return (cost > other_cost) | cost.equals(other_cost) & (row_id > other_id)

    def replace_worst(heap: Array, ids: Array, cost: Value, row_id: Value) -> None:
        at, child = Variable(code.full(0, "int64")), Variable(code.full(1, "int64"))
        for _ in code.repeat(lambda: child.value < k):
            left, right = child.value, code.min(child.value + 1, k - 1)
            worse = code.where(
                is_worse(heap[right], ids[right], heap[left], ids[left]), right, left
            )
            sinks = is_worse(heap[worse], ids[worse], cost, row_id)
            heap[at.value], ids[at.value] = heap[worse], ids[worse]
            at.value = code.where(sinks, worse, at.value)
            child.value = code.where(sinks, worse * 2 + 1, k)
        heap[at.value], ids[at.value] = cost, row_id

    for entry in code.range(0, count):
        query = queries[entry]
        heap, ids = kept_costs.after(query * k), kept_ids.after(query * k)
        with code.when(is_worse(heap[0], ids[0], costs[entry], row_ids[entry])):
            replace_worst(heap, ids, costs[entry], row_ids[entry])
            thresholds[query] = heap[0]
