"""The hot loops of the host. Nothing here checks an index.

Strides are in elements. Once scaled, points are float32 *tiles* of `(width, tile_rows())`, so that
a register holds one component of several points. The targets' *table* has blocks of
`(1 + width, block_targets())`, which begin with the biases.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from lance_cuvs.numerics.compiler import Array, Code, Value, Variable, vector_lanes

TARGET_PADDING = 32
_CACHED_VALUES = 1 << 16
"""The number of a table's values that stay in the cache while every tile passes them."""
_LARGEST_MAGNITUDE = 1e36
_LABELS_PER_BLOCK, _MEMBERS_AHEAD = 2048, 8


def tile_rows() -> int:
    return 2 * vector_lanes()


def block_targets() -> int:
    """Return the targets in a block: so many that a tile's sums fill half of the registers."""
    return vector_lanes() // 2


def _across(code: Code, width: Value) -> Iterator[tuple[Value, int]]:
    """Yield the start and length of each run of components: fours, and then single ones."""
    whole = width // 4 * 4
    yield from ((j, 4) for j in code.range(0, whole, 4))
    yield from ((j, 1) for j in code.range(whole, width))


def find_nearest(
    code: Code,
    points: Array,
    subspace_stride: Value,
    row_stride: Value,
    subspaces: Value,
    count: Value,
    width: Value,
    inv_norms: Array | None,
    centre: Array,
    scales: Array,
    targets: Array,
    table: Array,
    num_targets: Value,
    by_dot: Value,
    longest: Value,
    largest_bias: Value,
    rounding: Value,
    is_exact: Value,
    scratch: Array,
    batch_rows: Value,
    labels: Array,
    settled: Array,
) -> None:
    """Label each point with its best target, in one call, as threads queue for the GIL after each.

    `batch_rows` is a multiple of `tile_rows()`, and `scratch` has `width + 3` values for each.
    """
    padded_targets = (num_targets + (TARGET_PADDING - 1)) // TARGET_PADDING * TARGET_PADDING
    for first in code.range(0, count, batch_rows):
        for subspace in code.range(0, subspaces):
            batch = _Batch(
                code, points.after(subspace * subspace_stride + first * row_stride), row_stride,
                code.min(count - first, batch_rows), width, inv_norms and inv_norms.after(first),
                table.after(subspace * padded_targets * (width + 1)), num_targets,
                best=scratch, second=scratch.after(batch_rows),
                leaders=scratch.after(batch_rows * 2).view("uint32"),
                tiles=scratch.after(batch_rows * 3),
            )  # fmt: skip
            batch.narrow(centre.after(subspace * width), scales[subspace])
            batch.rank()
            with code.when(is_exact > 0):
                batch.lower_to_floors(by_dot, longest, largest_bias, rounding)
                own = targets.after(subspace * num_targets * width)
                batch.settle(own, by_dot, settled.after(first))
            for row in code.range(0, batch.count):
                labels[subspace * count + first + row] = batch.leaders[row]


@dataclass(frozen=True)
class _Batch:
    """Some points of one subspace. Each method writes a stage of the kernel."""

    code: Code
    points: Array
    row_stride: Value
    count: Value
    width: Value
    inv_norms: Array | None
    table: Array
    num_targets: Value
    best: Array
    second: Array
    leaders: Array
    tiles: Array

    def _place(self, row: Value, j: Value) -> Value:
        rows = tile_rows()
        return (row // rows * self.width + j) * rows + row % rows

    def narrow(self, centre: Array, scale: Value) -> None:
        """Scale the points into float32 tiles, padding the last by repeating the last point."""
        code, rows = self.code, tile_rows()
        for slot in code.range(0, (self.count + (rows - 1)) // rows * rows):
            row = code.min(slot, self.count - 1)
            self.best[slot] = self.second[slot] = code.full(-inf, "float32")
            self.leaders[slot] = code.full(0, "uint32")
            for j, lanes in _across(code, self.width):
                values = self.points.load(row * self.row_stride + j, lanes).astype("float64")
                values = values * self.inv_norms[row] if self.inv_norms else values
                narrowed = ((values - centre.load(j, lanes)) * scale).astype("float32")
                for lane in range(lanes):
                    self.tiles[self._place(slot, j) + lane * rows] = narrowed[lane]

    def rank(self) -> None:
        """Find each point's two best scores, and the target of the best. NaNs are passed over."""
        code, lanes, block = self.code, vector_lanes(), block_targets()
        stretch = (code.full(_CACHED_VALUES // block, "int64") // self.width + 1) * block
        kept = self.best, self.second, self.leaders
        for start in code.range(0, self.num_targets, stretch):
            for row in code.range(0, self.count, tile_rows()):
                places = row, row + lanes
                halves = [[Variable(each.load(at, lanes)) for each in kept] for at in places]
                for first in code.range(start, code.min(start + stretch, self.num_targets), block):
                    for target, scores in enumerate(self._tile_scores(row, first)):
                        label = first.astype("uint32").spread(lanes) + target
                        for score, (best, second, leader) in zip(scores, halves, strict=True):
                            leader.value = code.where(score > best.value, label, leader.value)
                            second.value = code.max(code.min(best.value, score), second.value)
                            best.value = code.max(score, best.value)
                for at, variables in zip(places, halves, strict=True):
                    for array, variable in zip(kept, variables, strict=True):
                        array[at] = variable.value

    def _tile_scores(self, row: Value, first: Value) -> list[list[Value]]:
        """Score a tile against a block of targets; return `[target][half of the tile]`."""
        code, lanes, block = self.code, vector_lanes(), block_targets()
        tile, table = self.tiles.after(row * self.width), self.table.after(first * (self.width + 1))
        sums = [
            [Variable(table[target].spread(lanes)) for _ in range(2)] for target in range(block)
        ]
        for j in code.range(0, self.width):
            halves = [tile.load(j * tile_rows() + at, lanes) for at in (0, lanes)]
            for target, pair in enumerate(sums):
                component = table[(j + 1) * block + target]
                for total, values in zip(pair, halves, strict=True):
                    total.value = code.multiply_add(values, component, total.value)
        return [[total.value for total in pair] for pair in sums]

    def lower_to_floors(
        self, by_dot: Value, longest: Value, largest_bias: Value, rounding: Value
    ) -> None:
        """Lower `best` to each point's floor: the least that its true winner can have scored."""
        code, rows = self.code, tile_rows()
        for row in code.range(0, self.count, rows):
            squares = Variable(code.full(0, "float32", rows))
            for j in code.range(0, self.width):
                values = self.tiles.load(row * self.width + j * rows, rows)
                squares.value = code.multiply_add(values, values, squares.value)
            length, best = code.sqrt(squares.value), self.best.load(row, rows)
            # By the triangle inequality, no target much longer than this can be the nearest.
            bound = (length + code.sqrt(code.max(squares.value - best * 2, 0))) * 1.25
            magnitude = code.where(
                by_dot > 0,
                length * longest.astype("float32") + largest_bias.astype("float32"),
                (length + bound * 0.5) * bound,
            )
            floor = best - magnitude * rounding.astype("float32") - 1e-30
            self.best[row] = code.where(magnitude < _LARGEST_MAGNITUDE, floor, -inf)

    def settle(self, targets: Array, by_dot: Value, settled: Array) -> None:
        """Where the second score reaches the floor, try in float64 every target that does."""
        code = self.code
        for row in code.range(0, self.count):
            floor = self.best[row]
            with code.when(~(self.second[row] < floor)):
                settled[row], least = code.full(1, "uint8"), Variable(code.full(inf, "float64"))
                for first in code.range(0, self.num_targets, TARGET_PADDING):
                    close = ~(self._row_scores(row, first) < floor)
                    present = code.min(self.num_targets - first, TARGET_PADDING)
                    for lane in code.range(0, code.where(close.any(), present, 0)):
                        with code.when(close[lane]):
                            target = targets.after((first + lane) * self.width)
                            cost = self._exact_cost(row, target, by_dot)
                            with code.when(cost < least.value):  # ties go to the lowest
                                least.value, self.leaders[row] = cost, first + lane

    def _row_scores(self, row: Value, first: Value) -> Value:
        """Score a point against several blocks at once, as a lone sum waits on each addition."""
        code, block = self.code, block_targets()
        starts = [(first + at) * (self.width + 1) for at in range(0, TARGET_PADDING, block)]
        sums = [Variable(self.table.load(start, block)) for start in starts]
        for j in code.range(0, self.width):
            value = self.tiles[self._place(row, j)]
            for total, start in zip(sums, starts, strict=True):
                components = self.table.load(start + (j + 1) * block, block)
                total.value = code.multiply_add(components, value, total.value)
        return code.joined([total.value for total in sums])

    def _exact_cost(self, row: Value, target: Array, by_dot: Value) -> Value:
        code, total = self.code, Variable(self.code.full(0, "float64"))
        for j in code.range(0, self.width):
            value = self.points[row * self.row_stride + j].astype("float64")
            offset = (value * self.inv_norms[row] if self.inv_norms else value) - target[j]
            total.value += code.where(by_dot > 0, value * target[j] * -1, offset * offset)
        return total.value


def add_members(
    code: Code,
    points: Array,
    row_stride: Value,
    count: Value,
    width: Value,
    inv_norms: Array | None,
    labels: Array,
    first: Value,
    last: Value,
    centroids: Array,
    counts: Array,
    shifts: Array,
    errors: Array,
) -> None:
    """Sum the members of one subspace's clusters `first` to `last - 1`, in point order.

    Their members lie scattered, so a block's are listed first, and then fetched ahead of their use.
    """
    members = code.scratch(_LABELS_PER_BLOCK, "int64")
    for start in code.range(0, count, _LABELS_PER_BLOCK):
        found = Variable(code.full(0, "int64"))
        for row in code.range(start, code.min(count, start + _LABELS_PER_BLOCK)):
            label = labels[row].astype("int64")
            members[found.value] = row  # kept only if it is one: a branch would be mispredicted
            found.value += ((label >= first) & (label < last)).astype("int64")
        for member in code.range(0, found.value):
            row = members[member]
            label = labels[row].astype("int64")
            later = members[code.min(member + _MEMBERS_AHEAD, found.value - 1)]
            squares = {lanes: Variable(code.full(0, "float64", lanes)) for lanes in (4, 1)}
            for j, lanes in _across(code, width):
                points.prefetch(later * row_stride + j)
                values = points.load(row * row_stride + j, lanes).astype("float64")
                values, at = values * inv_norms[row] if inv_norms else values, label * width + j
                # Offsets from the centroid keep their precision however far away the origin is.
                offsets = values - centroids.load(at, lanes)
                shifts[at] = shifts.load(at, lanes) + offsets
                squares[lanes].value += offsets * offsets
            counts[label] += 1
            errors[label] += sum((squares[4].value[lane] for lane in range(4)), squares[1].value)
