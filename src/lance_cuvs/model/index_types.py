"""The index types. Each is a quantizer, with or without a graph over each partition's rows."""

from __future__ import annotations

from lance_cuvs.model.quantizers import QUANTIZERS
from lance_cuvs.runtime.arguments import one_of


def plain_type(index_type: str) -> str:
    """Return the type that has the same codes, and no graph."""
    return index_type.replace("_HNSW_", "_")


def has_graph(index_type: str | None) -> bool:
    return "_HNSW_" in (index_type or "")


INDEX_TYPES = QUANTIZERS | {
    name.replace("IVF_", "IVF_HNSW_"): kind for name, kind in QUANTIZERS.items()
}
"""The class of each type's quantizer."""


def parse_index_type(index_type: object) -> str:
    """Return an index type's name, given in Lance's spelling or LanceDB's, such as `IvfRq`."""
    unbroken = {name.replace("_", ""): name for name in INDEX_TYPES}
    unbroken |= {name.removeprefix("IVF"): unbroken[name] for name in unbroken if "HNSW" in name}
    if isinstance(index_type, str):
        index_type = unbroken.get(index_type.strip().upper(), index_type)
    return one_of("index_type", index_type, list(INDEX_TYPES))
