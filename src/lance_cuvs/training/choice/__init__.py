"""Choosing the index type: the smallest code that ranks neighbours nearly as IVF_FLAT does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lance_cuvs.model import ModelShape
from lance_cuvs.model.quantizers.base import Learnt, Quantizer
from lance_cuvs.model.quantizers.flat import FlatQuantizer, NoCodes
from lance_cuvs.model.quantizers.rq import RabitQuantizer, placement
from lance_cuvs.model.quantizers.sq import ScalarQuantizer
from lance_cuvs.model.quantizers.sq.bounds import chosen_bounds, summaries
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.training.choice.clipping import Clipping
from lance_cuvs.training.choice.neighbours import Neighbours
from lance_cuvs.training.choice.prediction import Prediction

Misreading = Callable[[str, Metric], str | None]
"""A function that says why the table's readers would search a type wrongly, or returns None."""
Scan = Callable[[Callable[[Floats], object]], None]
"""A function that passes every row of the column, in batches, to a callback."""

REASON = "Chose "
"""The prefix of the report's note on why a type was chosen."""
FEWEST_ROWS = 256
"""The fewest rows to choose a type from. Fewer say too little, and an index keeps its type."""
_ENOUGH = 0.92
"""The share of IVF_FLAT's recall that a type must predict: the promised 0.9, and room for error."""


@dataclass(frozen=True)
class Undecided(NoCodes):
    """A placeholder quantizer while the centroids are trained. It observes what IVF_SQ needs."""

    observed_rows = 1 << 14  # fewer than IVF_SQ, as most data never needs them

    def observe(self, rows: Floats, metric: Metric) -> Floats:
        return summaries(rows, metric)


@dataclass(frozen=True)
class TypeChoice:
    quantizer: Quantizer
    observed: Floats
    """The observations that the chosen quantizer is trained from."""
    reason: str


def choose_type(
    shape: ModelShape, learnt: Learnt, neighbours: Neighbours, misread: Misreading, scan: Scan
) -> TypeChoice:
    prediction, faults = Prediction(neighbours, learnt.centroids), dict[str, str]()
    for quantizer in _by_bits(shape):
        name, observed = quantizer.index_type, learnt.observed
        if fault := misread(name, shape.metric):
            faults[name] = f"{name} is out, as {fault}"
            continue
        if isinstance(quantizer, RabitQuantizer):
            if fault := _fault_of_rq(neighbours.queries, shape.metric):
                faults[name] = fault
                continue
            observed, recall = neighbours.queries, prediction.of_rq(quantizer.num_bits)
        else:
            bounds = chosen_bounds(observed, shape.dimension, shape.metric)
            recall = _recall_of_sq(prediction, neighbours, bounds, scan)
        if recall >= _ENOUGH:
            finding = f"with {quantizer} it should find {recall:.0%} of what IVF_FLAT does"
            return TypeChoice(quantizer, observed, _reason(name, shape, faults, finding))
        faults[name] = f"{name} with {quantizer} might find only {int(100 * recall)}%"
    reason = _reason("IVF_FLAT", shape, faults)
    return TypeChoice(FlatQuantizer(shape.dimension), learnt.observed, reason)


def _fault_of_rq(points: Floats, metric: Metric) -> str | None:
    """Say why IVF_RQ would fail these rows at any number of bits, or return None."""
    if metric.by_dot and placement.length_if_short(points):
        return "IVF_RQ does not keep its recall under dot with such short vectors"
    if placement.are_too_long(points):
        return "Lance's upkeep of IVF_RQ overflows with such long vectors"
    return None


def _recall_of_sq(
    prediction: Prediction, neighbours: Neighbours, bounds: tuple[float, float], scan: Scan
) -> float:
    """Predict IVF_SQ's recall. The whole column is read only if the sample's recall is enough."""
    if (recall := prediction.of_sq(*bounds)) < _ENOUGH:
        return recall
    clipping = Clipping(neighbours.queries, prediction.result_costs(), neighbours.metric, bounds)
    scan(clipping.compare)
    return recall * clipping.recall


def _by_bits(shape: ModelShape) -> list[Quantizer]:
    """List the candidates: Lance's default IVF_RQ, then finer codes smaller than the vectors."""

    def is_smaller(quantizer: Quantizer) -> bool:
        return ModelShape(shape.metric, 1, quantizer, shape.dtype).code_bytes < shape.row_bytes

    scalar = ScalarQuantizer(shape.dimension, 8)
    if not RabitQuantizer.takes(shape.dimension):
        return [scalar]
    usual, *finer = (RabitQuantizer(shape.dimension, bits) for bits in range(5, 10))
    return [usual, *filter(is_smaller, [*finer[:2], scalar, *finer[2:]])]


def _reason(chosen: str, shape: ModelShape, faults: dict[str, str], *finding: str) -> str:
    grounds = [*finding, *faults.values()]
    if not RabitQuantizer.takes(shape.dimension):
        grounds.append(f"IVF_RQ does not take {shape.dimension:,} dimensions")
    reason = f"{REASON}{chosen} from the sample: {'; '.join(grounds)}."
    if chosen != "IVF_FLAT":
        return reason
    return (
        f"{reason} It is a second copy of the vectors, {shape.row_bytes:,} bytes each; for a "
        "smaller index, name an index_type and search with a refine_factor."
    )
