"""`IndexSpec`: what is asked for wins over the live index, and that over the defaults."""

from types import SimpleNamespace

import numpy as np
import pytest

from lance_cuvs.model.spec import IndexSpec
from lance_cuvs.numerics.metric import Metric

COLUMN = SimpleNamespace(multivector=False, is_binary=False)
LIVE = IndexSpec.parse(
    index_type="IVF_PQ", metric_type="dot", num_sub_vectors=6, num_bits=4, codes="search",
    target_partition_size=100,
)  # fmt: skip
ASKED = {
    "index_type": "IVF_PQ", "metric_type": Metric.COSINE, "num_partitions": 7, "seed": 3,
    "target_partition_size": 50, "num_sub_vectors": 2, "num_bits": 8, "codes": "nearest",
}  # fmt: skip


@pytest.mark.parametrize("seed", range(20))
def test_resolving_keeps_what_was_asked_and_fills_the_rest_from_the_live_index(seed):
    rng = np.random.default_rng(seed)
    asked = IndexSpec.parse(**{name: each for name, each in ASKED.items() if rng.random() < 0.5})
    spec = asked.resolve(LIVE, COLUMN)
    assert asked.contradicted_by(vars(spec)) == []
    for name in LIVE.given().keys() - asked.given().keys() - {"target_partition_size"}:
        assert getattr(spec, name) == getattr(LIVE, name)


def test_another_type_keeps_the_metric_and_the_partition_size_but_not_the_code():
    spec = IndexSpec.parse(index_type="IvfRq").resolve(LIVE, COLUMN)
    assert (spec.metric_type, spec.partitions_for(1000)) == ("Dot", 10)
    assert (spec.num_sub_vectors, spec.num_bits, spec.codes) == (None, 5, "nearest")


def test_a_number_of_partitions_ends_the_live_partition_size():
    spec = IndexSpec(num_partitions=7).resolve(LIVE, COLUMN)
    assert (spec.partitions_for(1000), spec.target_partition_size) == (7, None)


@pytest.mark.parametrize(("asked", "index_type"), [({}, None), ({"num_bits": 4}, "IVF_PQ")])
def test_only_a_code_size_implies_a_type(asked, index_type):
    assert IndexSpec(**asked).resolve(IndexSpec(), COLUMN).index_type == index_type
