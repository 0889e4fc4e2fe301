"""IVF_RQ, which is RaBitQ: the rotated residual's signs, and extra bits for its magnitudes."""

from __future__ import annotations

from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.model import Model, ModelShape
from lance_cuvs.model.quantizers.base import Codes, Learnt, Placer, Quantizer
from lance_cuvs.model.quantizers.rq import packing, placement
from lance_cuvs.model.quantizers.rq.coding import RabitCoder
from lance_cuvs.model.quantizers.rq.reading import RabitCodeChecker, RabitDecoder
from lance_cuvs.model.quantizers.rq.rotation import ROUNDS, matrix_values
from lance_cuvs.numerics.arrays import Floats
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.errors import InvalidArgumentError
from lance_cuvs.runtime.wording import counted

MAX_DIMENSION = 12_288
"""The largest dimension, at which a float32 row fills the shared memory every GPU gives a block."""


@dataclass(frozen=True)
class RabitQuantizer(Quantizer):
    """IVF_RQ. The codebook is the rotation's random bits, `(ROUNDS, dimension / 8)`."""

    index_type = "IVF_RQ"
    defaults: ClassVar = {"num_bits": 5}
    bit_choices = range(1, 10)
    group_rows = packing.GROUP
    observed_rows = placement.OBSERVED_ROWS

    num_bits: int = 5

    def __post_init__(self) -> None:
        if not self.takes(self.dimension):
            raise InvalidArgumentError(
                "IVF_RQ and IVF_HNSW_RQ need a dimension that is a multiple of 8, up to "
                f"{MAX_DIMENSION:,}, and these vectors have {self.dimension:,}; use another "
                "index_type, such as IVF_SQ or IVF_HNSW_SQ."
            )

    @staticmethod
    def takes(dimension: int) -> bool:
        return dimension % 8 == 0 and dimension <= MAX_DIMENSION

    @classmethod
    def oldest_reader(cls, metric: Metric) -> int:
        return 8  # which changed the factors, and kept the index's version

    def __str__(self) -> str:
        return f"{counted(self.num_bits, 'bit')} a component"

    @property
    def coding_seconds(self) -> float:
        return 1e-7 * max(self.dimension, 32)

    @property
    def coder_values(self) -> int:
        return matrix_values(self.dimension)

    @property
    def codebook_shape(self) -> tuple[int, ...]:
        return ROUNDS, self.dimension // 8

    def trained(self, shape: ModelShape, learnt: Learnt) -> tuple[Floats, NDArray[np.uint8]]:
        centroids = learnt.centroids
        if shape.metric.by_dot and not learnt.are_given:
            centroids = placement.centroids_for_dot(learnt.observed, centroids)
        rng = np.random.default_rng([learnt.seed, 2])
        return centroids, rng.integers(256, size=self.codebook_shape, dtype=np.uint8)

    def warnings(self, model: Model, observed: Floats) -> list[str]:
        return placement.warnings(model, observed)

    def fields(self, element: pa.DataType) -> list[pa.Field]:
        # With these in another order searches work, and Lance's upkeep fails later.
        kinds = {
            "_rabit_codes": pa.list_(pa.uint8(), self.dimension // 8),
            **dict.fromkeys(["__add_factors", "__scale_factors", "__error_factors"], pa.float32()),
        }
        if extra_bytes := packing.extra_bytes(self.dimension, self.num_bits - 1):
            kinds["__blocked_ex_codes"] = pa.list_(pa.uint8(), extra_bytes)
            kinds |= dict.fromkeys(["__add_factors_ex", "__scale_factors_ex"], pa.float32())
        return [pa.field(*each) for each in kinds.items()]

    def interleave(self, first_field: Codes, sizes: NDArray[np.int64]) -> None:
        packing.interleave_signs(first_field, sizes)

    def deinterleave(self, first_field: Codes, sizes: NDArray[np.int64]) -> None:
        packing.deinterleave_signs(first_field, sizes)

    def coder(self, model: Model, xp: ModuleType) -> RabitCoder:
        return RabitCoder(model, self.num_bits - 1, xp)

    def checker(self, model: Model) -> RabitCodeChecker:
        return RabitCodeChecker(model, self.num_bits - 1)

    def lenient_checker(self, model: Model) -> RabitCodeChecker:
        return RabitCodeChecker(model, self.num_bits - 1, is_lenient=True)

    def decoder(self, model: Model) -> RabitDecoder:
        return RabitDecoder(model, self.num_bits - 1)

    def placer(self, model: Model, partition: int) -> Placer:
        return self.decoder(model).placer(partition)
