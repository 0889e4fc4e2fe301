"""The CPU's loops for the steps of a graph. graph/steps.py defines costs and keys.

A point is a stored row less `centre`, and has `width` words, a multiple of `vector_lanes()`. A word
is a float32, or where `centre` is of int16 a pair of those, which multiply twice as fast.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from math import inf
from operator import and_

from lance_cuvs.graph.steps import CANDIDATES, EMPTY, MIXER, ROW_MASK, Among
from lance_cuvs.numerics.compiler import Array, Code, Value, Variable, vector_lanes
from lance_cuvs.numerics.kernels import block_targets, tile_rows

_RIVALS = 4
"""How many kept rows a candidate is compared with at once. A lone sum would stall the CPU."""
_HIDDEN = 2 * CANDIDATES


def _ordered(bits: Value) -> Value:
    """Turn a float's bits into an integer of the same order, or back."""
    return bits ^ (bits >> 31 & ROW_MASK)


def _key(cost: Value, row: Value, owner: Value) -> Value:
    return _ordered(cost.bits()) << 32 | (row ^ owner * MIXER) & ROW_MASK


def _cost_of(key: Value) -> Value:
    return _ordered(key >> 32).as_float()


def _row_of(key: Value, owner: Value) -> Value:
    return (key ^ owner * MIXER) & ROW_MASK


@dataclass(frozen=True)
class _Points:
    code: Code
    rows: Array
    centre: Array
    width: Value

    @property
    def in_pairs(self) -> bool:
        return self.centre.itemsize == 2

    @property
    def word(self) -> str:
        return "uint32" if self.in_pairs else "float32"

    def load(self, row: Value, j: Value) -> Value:
        start, lanes = row * self.width + j, vector_lanes()
        if not self.in_pairs:
            return self.rows.load(start, lanes).astype("float32") - self.centre.load(j, lanes)
        stored = self.rows.load(start * 2, 2 * lanes).astype("int16")
        return (stored - self.centre.load(j * 2, 2 * lanes)).paired()

    def copy(self, row: Value, out: Array) -> None:
        for j in self.code.range(0, self.width, vector_lanes()):
            out[j] = self.load(row, j)

    def prefetch(self, row: Value) -> None:
        components = self.width * 2 if self.in_pairs else self.width
        self.rows.prefetch_span(row * components, components)

    def multiply_add(self, one: Value, other: Value, total: Value) -> Value:
        emit = self.code.multiply_add_pairs if self.in_pairs else self.code.multiply_add
        return emit(one, other, total)

    def as_float(self, total: Value) -> Value:
        return total.signed_float() if self.in_pairs else total


def _replace_worst(code: Code, heap: Array, length: Value, key: Value) -> None:
    """Put a key in place of the highest of a binary heap, which is the first."""
    at, child = Variable(code.full(0, "int64")), Variable(code.full(1, "int64"))
    for _ in code.repeat(lambda: child.value < length):
        other = code.min(child.value + 1, length - 1)
        higher = code.where(heap[other] > heap[child.value], other, child.value)
        sinks = heap[higher] > key
        heap[at.value] = heap[higher]
        at.value = code.where(sinks, higher, at.value)
        child.value = code.where(sinks, higher * 2 + 1, length)
    heap[at.value] = key


def keep_nearest(
    code: Code,
    asker_rows: Array,
    asker_centre: Array,
    asker_biases: Array,
    askers: Array,
    target_rows: Array,
    target_centre: Array,
    target_biases: Array,
    target_unit: Value,
    targets: Array,
    width: Value,
    tasks: Array,
    num_tasks: Value,
    among: Value,
    lists: Array,
    length: Value,
    scratch: Array,
    chunk: Value,
    by_differences: Value | None,
) -> None:
    """Offer targets to askers' heaps. A task is a range of `askers`, and then one of `targets`.

    `chunk` targets at a time are laid out in tiles, in `scratch`. That also holds their biases,
    and a block of askers. `by_differences` gives half the squared distance, without the biases.
    """
    lanes, tile, block = vector_lanes(), tile_rows(), block_targets()
    asking = _Points(code, asker_rows, asker_centre, width)
    offered = _Points(code, target_rows, target_centre, width)
    tiles, biases = scratch.view(asking.word), scratch.after(chunk * width)
    own = tiles.after(chunk * (width + 1))
    costs = code.scratch(block * tile, "float32")

    def lay_out(first: Value, count: Value) -> None:
        for slot in code.range(0, (count + (tile - 1)) // tile * tile):
            row = targets[first + code.min(slot, count - 1)]
            offered.prefetch(targets[first + code.min(slot + 2, count - 1)])
            bias = target_biases[row] if by_differences is None else code.full(0, "float32")
            biases[slot] = code.where(slot < count, bias, inf)
            for j in code.range(0, width, lanes):
                values = offered.load(row, j)
                place = (slot // tile * width + j) * tile + slot % tile
                for lane in range(lanes):
                    tiles[place + lane * tile] = values[lane]

    def score(first_slot: Value, rows: list[Value]) -> None:
        zero, columns = code.full(0, asking.word, lanes), tiles.after(first_slot * width)
        sums = [[Variable(zero), Variable(zero)] for _ in rows]
        for j in code.range(0, width):
            halves = [columns.load(j * tile + at, lanes) for at in (0, lanes)]
            for number, pair in enumerate(sums):
                component = own[width * number + j]
                for total, values in zip(pair, halves, strict=True):
                    one, other = values, component
                    if by_differences is not None:
                        one = other = values - component
                    total.value = asking.multiply_add(one, other, total.value)
        for number, (row, pair) in enumerate(zip(rows, sums, strict=True)):
            for at, total in zip((0, lanes), pair, strict=True):
                theirs = biases.load(first_slot + at, lanes)
                if by_differences is None:
                    product = asking.as_float(total.value) * target_unit.astype("float32")
                    costs[number * tile + at] = theirs + asker_biases[row] - product
                else:
                    costs[number * tile + at] = theirs + total.value * 0.5

    def offer(row: Value, first_target: Value, found: Array) -> None:
        heap = lists.after(row * length)
        close = Variable((~(found.load(0, tile) > _cost_of(heap[0]))).bits())
        for _ in code.repeat(lambda: close.value > 0):
            slot = code.lowest_bit(close.value)
            close.value &= close.value - 1
            target = targets[first_target + slot]
            key = _key(found[slot], target, row)
            is_barred = target.equals(row) & among.equals(Among.OTHERS.value)
            is_barred |= (target >= row) & among.equals(Among.EARLIER.value)
            with code.when((key < heap[0]) & ~is_barred):
                _replace_worst(code, heap, length, key)

    for task in code.range(0, num_tasks):
        start, stop, first_target, last_target = (tasks[task * 4 + at] for at in range(4))
        for first in code.range(first_target, last_target, chunk):
            count = code.min(last_target - first, chunk)
            lay_out(first, count)
            for at in code.range(start, stop, block):
                rows = [askers[code.min(at + number, stop - 1)] for number in range(block)]
                for number in code.range(0, block):
                    asking.copy(askers[code.min(at + number, stop - 1)], own.after(width * number))
                    later = askers[code.min(at + block + number, stop - 1)]
                    asking.prefetch(later)
                    lists.prefetch(later * length)
                for slot in code.range(0, count, tile):
                    score(slot, rows)
                    for number in code.range(0, code.min(stop - at, block)):
                        offer(askers[at + number], first + slot, costs.after(number * tile))


def prune(
    code: Code,
    rows: Array,
    centre: Array,
    width: Value,
    halves: Array,
    biases: Array,
    weights: Array,
    first: Value,
    last: Value,
    lists: Array,
    alpha: Value,
    fill: Value,
    keep: Value,
    scratch: Array,
    by_differences: Value | None,
) -> None:
    """Prune the sorted lists from `first` to `last`, in place. `scratch` has `keep + 1` points."""
    points, lanes = _Points(code, rows, centre, width), vector_lanes()
    scratch = scratch.view(points.word)
    kept_rows, owner = code.scratch(CANDIDATES, "int64"), scratch.after(keep * width)

    def sums(point: Array, others: list[Array]) -> list[Value]:
        """Return the point's product with each of `others`, or its squared distance from each."""
        totals = [Variable(code.full(0, points.word, lanes)) for _ in others]
        for j in code.range(0, width, lanes):
            values = point.load(j, lanes)
            for total, each in zip(totals, others, strict=True):
                one, other = values, each.load(j, lanes)
                if by_differences is not None:
                    one = other = values - other
                total.value = points.multiply_add(one, other, total.value)
        return [points.as_float(code.total(each.value)) for each in totals]

    def is_hidden(candidate: Value, point: Array, own: Value, count: Value) -> Value:
        tried = Variable(code.full(0, "int64"))
        for _ in code.repeat(lambda: tried.value < count):
            rivals, stays = [code.min(tried.value + at, count - 1) for at in range(_RIVALS)], []
            found = sums(point, [scratch.after(each * width) for each in rivals])
            for rival, total in zip(rivals, found, strict=True):
                other = kept_rows[rival]
                if by_differences is None:
                    between = code.max(halves[other] + halves[candidate] - total, 0)
                else:
                    between = total * 0.5
                stays.append(alpha.astype("float32") * weights[other] * between > own)
            tried.value = code.where(reduce(and_, stays), tried.value + _RIVALS, _HIDDEN)
        return tried.value.equals(_HIDDEN)

    def choose(row: Value, keys: Array) -> tuple[Value, Value]:
        """Return a bit for each candidate that none hides, and their count."""
        chosen, count = Variable(code.full(0, "int64")), Variable(code.full(0, "int64"))
        if by_differences is not None:
            points.copy(row, owner)
        for place in code.range(0, CANDIDATES):
            key, later = keys[place], keys[code.min(place + 4, CANDIDATES - 1)]
            with code.when((key < EMPTY) & (count.value < keep)):
                coming = _row_of(code.where(later < EMPTY, later, key), row)
                points.prefetch(coming)
                for each in (halves, biases, weights):
                    each.prefetch(coming)
                candidate, point = _row_of(key, row), scratch.after(count.value * width)
                points.copy(candidate, point)
                if by_differences is None:
                    own = biases[row] + biases[candidate] - _cost_of(key)
                    own = code.max(halves[row] + halves[candidate] - own, 0)
                else:
                    own = sums(point, [owner])[0] * 0.5
                with code.when(~is_hidden(candidate, point, weights[row] * own, count.value)):
                    kept_rows[count.value] = candidate
                    chosen.value |= code.full(1, "int64") << place
                    count.value += 1
        return chosen.value, count.value

    def thin(row: Value, keys: Array) -> None:
        chosen, count = choose(row, keys)
        lack, end = Variable(fill - count), Variable(code.full(0, "int64"))
        for place in code.range(0, CANDIDATES):
            key, was_chosen = keys[place], chosen >> place & 1
            keys[place] = code.full(EMPTY, "int64")
            with code.when((was_chosen > 0) | (lack.value > 0)):
                keys[end.value] = key
                end.value += 1
                lack.value += was_chosen - 1

    for row in code.range(first, last):
        keys = lists.after(row * CANDIDATES)
        with code.when((fill < CANDIDATES) & (keys[code.min(fill, CANDIDATES - 1)] < EMPTY)):
            thin(row, keys)


def link_back(
    code: Code, lists: Array, count: Value, first: Value, last: Value, both: Array
) -> None:
    """Insert in the sorted lists of `both`, from `first` to `last`, the rows that list them."""

    def insert(keys: Array, key: Value) -> None:
        rank = Variable(code.full(0, "int64"))
        for _ in code.repeat(lambda: keys[rank.value] < key):
            rank.value += 1
        moved = Variable(code.where(keys[rank.value].equals(key), code.full(EMPTY, "int64"), key))
        for _ in code.repeat(lambda: (moved.value < EMPTY) & (rank.value < CANDIDATES)):
            moved.value, keys[rank.value] = keys[rank.value], moved.value
            rank.value += 1

    def link(row: Value) -> None:
        keys, place = lists.after(row * CANDIDATES), Variable(code.full(0, "int64"))
        for _ in code.repeat(lambda: place.value < CANDIDATES):
            key = keys[place.value]
            other = _row_of(key, row)
            with code.when((key < EMPTY) & (other >= first) & (other < last)):
                theirs, back = both.after(other * CANDIDATES), _key(_cost_of(key), row, other)
                with code.when(back < theirs[CANDIDATES - 1]):
                    insert(theirs, back)
            place.value = code.where(key < EMPTY, place.value + 1, CANDIDATES)

    for row in code.range(0, count):
        link(row)
