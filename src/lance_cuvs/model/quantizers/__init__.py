"""The quantizers: what each trains, and how it codes, checks and decodes a row."""

from lance_cuvs.model.quantizers.base import Quantizer
from lance_cuvs.model.quantizers.flat import FlatQuantizer
from lance_cuvs.model.quantizers.pq import ProductQuantizer
from lance_cuvs.model.quantizers.rq import RabitQuantizer
from lance_cuvs.model.quantizers.sq import ScalarQuantizer

QUANTIZERS: dict[str, type[Quantizer]] = {
    each.index_type: each
    for each in (ProductQuantizer, RabitQuantizer, ScalarQuantizer, FlatQuantizer)
}
CODINGS = [*QUANTIZERS, "IVF_PQ:search"]
