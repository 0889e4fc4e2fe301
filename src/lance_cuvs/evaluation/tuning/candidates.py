"""The index types and sizes worth trying, and their models."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

from lance_cuvs.build.resources import Resources
from lance_cuvs.build.train import TrainingJob, train, wanted_rows
from lance_cuvs.lance_io.source import Source, VectorColumn
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers import QUANTIZERS
from lance_cuvs.model.quantizers.base import Quantizer
from lance_cuvs.model.quantizers.flat import FlatQuantizer
from lance_cuvs.model.quantizers.pq import ProductQuantizer, sub_vector_choices
from lance_cuvs.model.quantizers.search_codes import SearchQuantizer
from lance_cuvs.model.quantizers.sq import ScalarQuantizer
from lance_cuvs.model.spec import IndexSpec, ResolvedSpec
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.progress import silent

_ROW_ID_BYTES = 8
_GRAPH_BYTES = 144
"""About what a graph of the default size adds to a row."""
_PRODUCT_SIZES = 3


class Candidate(NamedTuple):
    quantizer: Quantizer
    bytes_per_row: int
    has_graph: bool = False


def candidates(column: VectorColumn, most_bytes: int | None) -> list[Candidate]:
    """Return the candidates that fit `most_bytes` a row: largest first, and then the graph."""

    def sized(quantizer: Quantizer) -> Candidate:
        shape = ModelShape(Metric.L2, 1, quantizer, column.dtype)
        return Candidate(quantizer, shape.code_bytes + _ROW_ID_BYTES)

    flat = FlatQuantizer(column.dimension)
    quantizers = [flat] if column.is_binary else [flat, *_coded(column.dimension, most_bytes)]
    every = sorted(map(sized, dict.fromkeys(quantizers)), key=lambda each: -each.bytes_per_row)
    linked = sized(flat if column.is_binary else ScalarQuantizer(column.dimension, 8))
    every.append(Candidate(linked.quantizer, linked.bytes_per_row + _GRAPH_BYTES, has_graph=True))
    if fitting := [each for each in every if each.bytes_per_row <= (most_bytes or 1 << 62)]:
        return fitting
    least = every[0].bytes_per_row if column.is_binary else _ROW_ID_BYTES + 1
    raise InvalidArgumentError(
        f"No index fits max_bytes_per_row={most_bytes}, as a row's id alone takes "
        f"{_ROW_ID_BYTES}; allow at least {least}."
    )


def _coded(dimension: int, most_bytes: int | None) -> list[Quantizer]:
    quantizers = list[Quantizer]()
    for index_type, bits in [("IVF_SQ", 8), ("IVF_RQ", 4), ("IVF_RQ", 1)]:
        with suppress(InvalidArgumentError):  # not for this dimension
            quantizers.append(QUANTIZERS[index_type](dimension, bits))
    # From two bits a component, or the most that is allowed, down by halves.
    code_bytes = max(dimension // 4, 1)
    if most_bytes is not None:
        code_bytes = min(code_bytes, most_bytes - _ROW_ID_BYTES)
    sizes = [(8, code_bytes >> step) for step in range(_PRODUCT_SIZES)]
    for bits, most in [*sizes, (4, 2 * code_bytes)]:
        if counts := [each for each in sub_vector_choices(dimension, bits) if each <= most]:
            quantizers.append(ProductQuantizer(dimension, bits, counts[-1]))
    return quantizers


class CandidateTrainer:
    """Gives each candidate the model that a build would, but trains no centroids twice."""

    def __init__(
        self, source: Source, metric: Metric, resources: Resources, residence: ExitStack
    ) -> None:
        self._source, self._resources, self._residence = source, resources, residence
        self._centroids: dict[int, Floats] = {}
        """The centroids trained so far, by the size of their sample."""
        flat, self.warnings = self._trained(ResolvedSpec(index_type="IVF_FLAT", metric_type=metric))
        self.backend, self.num_partitions = flat.report.backend, flat.num_partitions
        self._spec = ResolvedSpec(metric_type=metric, num_partitions=flat.num_partitions)

    def model(self, candidate: Candidate) -> Model:
        """Train a candidate's model, with search codes where the backend has them."""
        if candidate.has_graph:  # which has far fewer partitions
            index_type = candidate.quantizer.index_type.replace("IVF_", "IVF_HNSW_")
            asked = IndexSpec(index_type=index_type, metric_type=self._spec.metric_type)
            job = TrainingJob(self._source, asked.resolve(IndexSpec(), self._source.column))
            return train(job, self._resources, silent)[0].to_model()
        quantizer = candidate.quantizer
        sizes = {name: getattr(quantizer, name) for name in quantizer.defaults}
        spec = replace(self._spec, index_type=quantizer.index_type, **sizes)
        if isinstance(quantizer, ProductQuantizer) and self.backend != "prebuilt":
            with suppress(InvalidArgumentError):  # the size is past the limits of search codes
                spec = replace(spec, codes=SearchQuantizer.create(quantizer.dimension, sizes).codes)
        return self._trained(spec)[0].to_model()

    def _trained(self, spec: ResolvedSpec) -> tuple[IvfTrainingOutput, list[str]]:
        job = TrainingJob(self._source, spec, residence=self._residence)
        job = replace(job, centroids=self._centroids.get(wanted_rows(job)))
        training, warnings = train(job, self._resources, silent)
        if spec.index_type != "IVF_RQ":  # IVF_RQ may move its centroids after training
            trained = replace(job, spec=replace(spec, num_partitions=training.num_partitions))
            self._centroids[wanted_rows(trained)] = training.to_model().centroids
        return training, warnings
