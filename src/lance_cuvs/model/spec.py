"""Which index to build, and the one place where what was left open gets its default."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from lance_cuvs.graph.levels import LEAST_M, GraphParams
from lance_cuvs.lance_io.source import VectorColumn
from lance_cuvs.model import ModelShape
from lance_cuvs.model.index_types import INDEX_TYPES, has_graph, parse_index_type, plain_type
from lance_cuvs.model.quantizers.base import Quantizer
from lance_cuvs.model.quantizers.pq import ProductQuantizer
from lance_cuvs.model.quantizers.search_codes import SearchQuantizer
from lance_cuvs.numerics.metric import Metric, parse_metric
from lance_cuvs.runtime.arguments import MAX_PARTITIONS, one_of, whole_number
from lance_cuvs.runtime.errors import InvalidArgumentError

ROWS_PER_PARTITION = 4096
GRAPH_PARTITION_BYTES = 1 << 30
"""What a graph's partition takes of Lance's index cache, which by default holds 6 GiB."""
CODE_SIZES, GRAPH_SIZES = ("num_sub_vectors", "num_bits"), ("m", "ef_construction")


@dataclass(frozen=True, kw_only=True)
class IndexSpec:
    """The arguments that decide a model, named as in `build_segment`. None is one left open."""

    index_type: str | None = None
    metric_type: Metric | None = None
    num_partitions: int | None = None
    target_partition_size: int | None = None
    num_sub_vectors: int | None = None
    num_bits: int | None = None
    m: int | None = None
    ef_construction: int | None = None
    codes: str | None = None
    sample_rate: int | None = None
    max_iters: int | None = None
    seed: int | None = None
    queries: str | None = None
    """A digest of the queries that search codes learn from."""
    ivf_centroids: str | None = None
    """A digest of the centroids that the caller gave."""

    @classmethod
    def parse(cls, **arguments: Any) -> IndexSpec:
        """Check a caller's arguments, as far as that is possible without the column."""
        given = {name: value for name, value in arguments.items() if value is not None}
        if "codes" in given:
            given["codes"] = one_of("codes", given["codes"], ProductQuantizer.code_choices)
        if "metric_type" in given:
            given["metric_type"] = parse_metric(given["metric_type"])
        if "index_type" in given:
            given["index_type"] = parse_index_type(given["index_type"])
            INDEX_TYPES[given["index_type"]].check_options(given)
        most = {"num_partitions": MAX_PARTITIONS, "target_partition_size": 1 << 32}
        for name in [each for each in given if each not in ("index_type", "metric_type", "codes")]:
            least = {"seed": 0, "m": LEAST_M}.get(name, 1)
            given[name] = whole_number(name, given[name], least=least, most=most.get(name))
        return cls(**given)

    @classmethod
    def without_an_index(cls, column: VectorColumn) -> IndexSpec:
        """Return the defaults of the calls that neither look at a live index nor choose a type."""
        return cls(index_type=None if column.is_binary else "IVF_PQ")

    def given(self) -> dict[str, Any]:
        """Return the fields that are not open."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def for_column(self, column: VectorColumn) -> IndexSpec:
        """Return this spec without the metric or the codes that the column cannot have."""
        spec = replace(self, metric_type=column.only_metric or self.metric_type)
        if not column.is_binary:
            return spec
        index_type = "IVF_HNSW_FLAT" if has_graph(self.index_type) else None
        return replace(spec, index_type=index_type, num_sub_vectors=None, num_bits=None, codes=None)

    def only_training(self) -> IndexSpec:
        """Return just the fields that no index can contradict."""
        return IndexSpec(sample_rate=self.sample_rate, max_iters=self.max_iters, seed=self.seed)

    def resolve(self, live: IndexSpec, column: VectorColumn) -> ResolvedSpec:
        """Fill the open fields from the index that is being replaced, and then with defaults."""
        index_type, inherited = self.index_type or live.index_type, live.given()
        means_pq = self.given().keys() & {*CODE_SIZES, "codes", "queries"}
        means_graph = self.given().keys() & GRAPH_SIZES
        if index_type is None and column.is_binary:
            index_type = "IVF_HNSW_FLAT" if means_graph else "IVF_FLAT"
        elif index_type is None and means_graph:
            index_type = "IVF_HNSW_PQ" if means_pq else "IVF_HNSW_SQ"
        elif index_type is None and means_pq:
            index_type = ProductQuantizer.index_type
        if column.is_binary and plain_type(index_type or "") != "IVF_FLAT":
            raise InvalidArgumentError(
                f"Column {column.path!r} holds binary vectors, for which Lance has no "
                f"{index_type}; use IVF_FLAT or IVF_HNSW_FLAT."
            )
        if has_graph(index_type) != has_graph(live.index_type):
            for name in (*GRAPH_SIZES, "target_partition_size"):
                inherited.pop(name, None)
        if index_type != live.index_type:
            for name in (*CODE_SIZES, "codes"):
                inherited.pop(name, None)
        if self.num_partitions:
            inherited.pop("target_partition_size", None)
        if column.multivector or column.is_binary:  # which have only one
            inherited["metric_type"] = column.metric(self.metric_type)
        sizes = _default_sizes(index_type)
        return ResolvedSpec(**{**sizes, **inherited, **self.given(), "index_type": index_type})

    def partitions_for(self, num_vectors: int, like: ModelShape | None = None) -> int:
        """Return the number of partitions. For the default, `like` has the index's other sizes."""
        if self.num_partitions:
            return self.num_partitions
        if self.target_partition_size:
            return min(max(num_vectors // self.target_partition_size, 1), MAX_PARTITIONS)
        return default_partitions(num_vectors, like)

    def contradicted_by(self, facts: Mapping[str, Any]) -> list[str]:
        """Say in words each of an index's or a model's `facts` that differs from a given field."""
        return [
            f"no {name}, so {name}={asked} does not apply"
            if facts[name] is None
            else f"{name}={facts[name]} (not {asked})"
            for name, asked in self.given().items()
            if facts.get(name, asked) != asked
        ]


@dataclass(frozen=True, kw_only=True)
class ResolvedSpec(IndexSpec):
    """A spec with its defaults. What is still open follows from the data.

    The type is chosen from the sample, the partitions follow from the rows, and the sub-vectors
    from the dimension.
    """

    metric_type: Metric = Metric.L2
    codes: str = "nearest"
    sample_rate: int = 256
    max_iters: int = 50
    seed: int = 0

    def quantizer_for(self, dimension: int) -> Quantizer:
        """Return the quantizer of a spec whose type is not open."""
        if self.index_type not in INDEX_TYPES:
            raise InvalidArgumentError(
                f"The index is {self.index_type}, which lance-cuvs does not build; to replace it "
                f"with another type, pass index_type as one of {', '.join(INDEX_TYPES)}."
            )
        kind = INDEX_TYPES[self.index_type]
        kind.check_options(self.given())
        return (SearchQuantizer if self.codes == "search" else kind).create(dimension, vars(self))

    def graph(self) -> GraphParams | None:
        """Return the parameters of the type's graphs, if it has any."""
        sizes = {name: value for name, value in self.given().items() if name in GRAPH_SIZES}
        if has_graph(self.index_type):
            return GraphParams(**sizes)
        for name, value in sizes.items():
            raise InvalidArgumentError(
                f"{name}={value} does not apply to {self.index_type}, which has no graph; leave it "
                'out, or use index_type="IVF_HNSW_SQ".'
            )
        return None

    def recorded(self, num_vectors: int) -> dict[str, Any]:
        """Return the spec as a report's `options`, which saved models store."""
        sizes = _default_sizes(self.index_type)
        is_sized = self.num_partitions or self.target_partition_size
        return {
            **({} if self.index_type else {"index_type": "auto"}),  # a model knows its own
            "metric_type": str(self.metric_type),
            "num_partitions": self.partitions_for(num_vectors) if is_sized else None,
            **{name: getattr(self, name) for name in (*sizes, "sample_rate", "max_iters", "seed")},
            **({"codes": "search"} if self.codes == "search" else {}),
            **({"queries": self.queries} if self.queries else {}),
            **({"ivf_centroids": self.ivf_centroids} if self.ivf_centroids else {}),
        }


def _default_sizes(index_type: str | None) -> dict[str, int | None]:
    """Return the arguments that size a type's codes and graphs, with their defaults."""
    sizes = dict(INDEX_TYPES[index_type].defaults) if index_type in INDEX_TYPES else {}
    return sizes | (asdict(GraphParams()) if has_graph(index_type) else {})


def default_partitions(num_vectors: int, like: ModelShape | None) -> int:
    """Return the default number of partitions, for an index with the type and sizes of `like`.

    Without graphs, it grows only with the square root of a large table, as Lance compares each
    query with every centroid. A graph is hardly dearer to search for being large, so there are as
    few as the index cache allows: it must hold a partition, or each query reads that again.
    """
    if like and like.graph:
        return max(-(-num_vectors // graph_partition_rows(like)), 1)
    return max(min(num_vectors // ROWS_PER_PARTITION, math.isqrt(4 * num_vectors)), 1)


def graph_partition_rows(shape: ModelShape) -> int:
    """Return the most rows that a type with graphs has in a partition by default, on average."""
    assert shape.graph is not None
    return GRAPH_PARTITION_BYTES // (shape.encoded_bytes + 8 * shape.graph.built_m)
