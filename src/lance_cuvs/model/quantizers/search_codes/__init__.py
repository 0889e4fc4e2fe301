"""IVF_PQ whose codes are chosen for search. To Lance it is IVF_PQ like any other."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from types import ModuleType

import numpy as np

from lance_cuvs.model import Model
from lance_cuvs.model.quantizers.base import CodeChecker, Coder
from lance_cuvs.model.quantizers.pq import ProductQuantizer
from lance_cuvs.model.quantizers.search_codes.descent import Descent
from lance_cuvs.model.quantizers.search_codes.loss import SearchLoss
from lance_cuvs.runtime.errors import InvalidArgumentError

MAX_DIMENSION, MAX_WIDTH = 4096, 32


@dataclass(frozen=True)
class SearchQuantizer(ProductQuantizer):
    """IVF_PQ with codes that minimise the model's search `loss`."""

    codes = "search"
    format_version = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dimension > MAX_DIMENSION:
            raise InvalidArgumentError(
                f'codes="search" takes at most {MAX_DIMENSION:,} dimensions, not '
                f'{self.dimension:,}; use codes="nearest".'
            )
        if self.sub_spaces.width > MAX_WIDTH:
            raise InvalidArgumentError(
                f'codes="search" takes sub-vectors of at most {MAX_WIDTH} components, not '
                f"{self.sub_spaces.width}; raise num_sub_vectors."
            )

    def __str__(self) -> str:
        return f"{super().__str__()}, chosen for search"

    @property
    def coding_seconds(self) -> float:
        spaces = self.sub_spaces
        return 4e-9 * spaces.count * spaces.size + 1e-10 * self.dimension**2

    @property
    def coder_values(self) -> int:
        return 2 * self.dimension**2 + 4 * self.sub_spaces.size * self.dimension

    def coder(self, model: Model, xp: ModuleType) -> Coder:
        assert xp is np, "jit has a kernel, and prebuilt declines"
        return Descent(model)

    def checker(self, model: Model) -> CodeChecker:
        return Descent(model)


def with_loss(model: Model, loss: SearchLoss | None) -> Model:
    """Give an IVF_PQ model a search loss. With None, return any model as Lance sees it."""
    if loss is model.loss:
        return model
    kind = ProductQuantizer if loss is None else SearchQuantizer
    return replace(model, quantizer=kind(**asdict(model.quantizer)), loss=loss)
