"""The index types: what each trains, and how it codes, checks and decodes a row."""

from lance_cuvs.model.quantizers.base import Quantizer
from lance_cuvs.model.quantizers.flat import FlatQuantizer
from lance_cuvs.model.quantizers.pq import ProductQuantizer
from lance_cuvs.model.quantizers.rq import RabitQuantizer
from lance_cuvs.model.quantizers.sq import ScalarQuantizer
from lance_cuvs.runtime.arguments import one_of

QUANTIZERS: dict[str, type[Quantizer]] = {
    each.index_type: each
    for each in (ProductQuantizer, RabitQuantizer, ScalarQuantizer, FlatQuantizer)
}
CODINGS = [*QUANTIZERS, "IVF_PQ:search"]


def parse_index_type(index_type: object) -> str:
    """Return an index type's name, given in Lance's spelling or LanceDB's, such as `IvfRq`."""
    unbroken = {name.replace("_", ""): name for name in QUANTIZERS}
    if isinstance(index_type, str):
        index_type = unbroken.get(index_type.strip().upper(), index_type)
    return one_of("index_type", index_type, list(QUANTIZERS))
