"""The index types and sizes worth trying, and their models."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from lance_cuvs.build import planning as calls
from lance_cuvs.build.encode.shards import Resources
from lance_cuvs.build.train import train, wanted_rows
from lance_cuvs.lance_io.source import Source, VectorColumn
from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers import QUANTIZERS
from lance_cuvs.model.quantizers.base import Quantizer
from lance_cuvs.model.quantizers.pq import ProductQuantizer, sub_vector_choices
from lance_cuvs.model.quantizers.search_codes import SearchQuantizer
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.progress import silent

_ROW_ID_BYTES = 8
_PRODUCT_SIZES = 3


class Candidate(NamedTuple):
    quantizer: Quantizer
    bytes_per_row: int


def candidates(column: VectorColumn, most_bytes: int | None) -> list[Candidate]:
    """Largest first."""
    dimension, quantizers = column.dimension, list[Quantizer]()
    for index_type, bits in [("IVF_FLAT", None), ("IVF_SQ", 8), ("IVF_RQ", 4), ("IVF_RQ", 1)]:
        with suppress(InvalidArgumentError):  # not for this dimension
            quantizers.append(QUANTIZERS[index_type](dimension, bits))

    def sized(quantizer: Quantizer) -> Candidate:
        shape = ModelShape(Metric.L2, 1, quantizer, column.dtype)
        return Candidate(quantizer, shape.code_bytes + _ROW_ID_BYTES)

    # From two bits a component, or the most that is allowed, down by halves.
    code_bytes = max(dimension // 4, 1)
    if most_bytes is not None:
        code_bytes = min(code_bytes, most_bytes - _ROW_ID_BYTES)
    sizes = [(8, code_bytes >> step) for step in range(_PRODUCT_SIZES)]
    for bits, most in [*sizes, (4, 2 * code_bytes)]:
        if counts := [each for each in sub_vector_choices(dimension, bits) if each <= most]:
            quantizers.append(ProductQuantizer(dimension, bits, counts[-1]))
    every = sorted(map(sized, dict.fromkeys(quantizers)), key=lambda each: -each.bytes_per_row)
    if fitting := [each for each in every if each.bytes_per_row <= (most_bytes or 1 << 62)]:
        return fitting
    raise InvalidArgumentError(
        f"No index fits max_bytes_per_row={most_bytes}, as a row's id alone takes "
        f"{_ROW_ID_BYTES}; allow at least {_ROW_ID_BYTES + 1}."
    )


class Trainer:
    """Gives each candidate the model that a build would, but trains no centroids twice."""

    def __init__(self, source: Source, metric: Metric, resources: Resources) -> None:
        self._source, self._resources = source, resources
        self._options: dict[str, Any] = {"metric_type": metric.value}
        self._centroids: dict[int, Floats] = {}
        """By the size of their sample."""
        flat, self.backend, self.warnings = self._trained({"index_type": "IVF_FLAT"})
        self.num_partitions = self._options["num_partitions"] = len(flat.centroids)

    def model(self, quantizer: Quantizer) -> Model:
        """With search codes where the backend has them, and they gain."""
        options = {name: getattr(quantizer, name) for name in quantizer.defaults}
        if isinstance(quantizer, ProductQuantizer) and self.backend != "prebuilt":
            with suppress(InvalidArgumentError):  # past their limits
                options["codes"] = SearchQuantizer.create(quantizer.dimension, options).codes
        return self._trained({"index_type": quantizer.index_type, **options})[0]

    def _trained(self, options: dict[str, Any]) -> tuple[Model, str, list[str]]:
        job, _ = calls.training_job(self._source, self._options | options, filter_nan=True)
        job = replace(job, centroids=self._centroids.get(wanted_rows(job)))
        model, report, warnings = train(
            job, self._resources.request, self._resources.limits, silent
        )
        if options["index_type"] != "IVF_RQ":  # which may move them afterwards
            self._centroids[wanted_rows(replace(job, shape=model.shape))] = model.centroids
        return model, report.backend, warnings
