"""The recall that Lance will reach with an artifact.

Refining ranks more rows exactly, so it finds every true neighbour that is among them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lance_cuvs.artifact import StoredArtifact
from lance_cuvs.backends.memory import Limits
from lance_cuvs.backends.request import Request
from lance_cuvs.runtime.arguments import one_or_several, whole_number
from lance_cuvs.runtime.device import CPU
from lance_cuvs.runtime.errors import InvalidDataError
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.report import REPORT_KEY
from lance_cuvs.runtime.threads import single_threaded_blas
from lance_cuvs.search.exact import ExactSearch, require_room, search_exactly
from lance_cuvs.search.index_search import IndexSearch
from lance_cuvs.search.ranking import Entries


@dataclass(frozen=True)
class Evaluation:
    search: ExactSearch
    own_ids: NDArray[np.uint64] | None
    """The row that each query was drawn from, which does not count as its neighbour."""
    nprobes: list[int]
    """Rising, and at most the number of partitions."""
    refine_factor: int


def parse_nprobes(nprobes: Any, num_partitions: int) -> list[int]:
    given = one_or_several("nprobes", nprobes, "number of partitions")
    return sorted({min(whole_number("nprobes", each), num_partitions) for each in given})


def predict_recall(
    stored: StoredArtifact, evaluation: Evaluation, request: Request, progress: Progress
) -> pa.Table:
    search, own_ids, nprobes = evaluation.search, evaluation.own_ids, evaluation.nprobes
    spare = own_ids is not None  # a place for the query's own row
    kept = min(search.k * evaluation.refine_factor, search.source.num_rows)
    places = (kept + spare) * (len(nprobes) + 1) + nprobes[-1]
    require_room(search, places, Limits().budget(CPU), "or lower k or refine_factor")

    nearest, report = search_exactly(
        replace(search, k=search.k + spare), request, Limits(), progress
    )
    truth = without_own(nearest, own_ids, search.k)
    if not len(truth.row_ids):
        raise InvalidDataError(
            "The artifact has too few valid rows for any query to have a neighbour; evaluate one "
            "that covers more rows."
        )
    with single_threaded_blas():
        index = IndexSearch(stored.training.to_model(), search.queries, nprobes, kept + spare)
        index.scan(stored, progress)
    recall = [_share_found(truth, without_own(each, own_ids, kept)) for each in index.results()]
    return pa.table(
        {"nprobes": nprobes, "recall": recall, "scanned": index.scanned()},
        metadata={REPORT_KEY: report.to_json()},
    )


def without_own(entries: Entries, own_ids: NDArray[np.uint64] | None, k: int) -> Entries:
    if own_ids is not None:
        entries = entries.at(entries.row_ids != own_ids[entries.queries])
    return entries.at(entries.places() < k)


def _share_found(truth: Entries, found: Entries) -> float:
    both = Entries.joined([truth, found])
    both = both.at(np.lexsort((both.row_ids, both.queries)))
    twice = (np.diff(both.queries) == 0) & (np.diff(both.row_ids) == 0)
    return int(twice.sum()) / len(truth.row_ids)
