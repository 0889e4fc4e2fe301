"""Lance's own searches of a committed index, scored and timed."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.evaluation.recall import GroundTruth, Recall
from lance_cuvs.evaluation.settings import Setting
from lance_cuvs.lance_io.source import Snapshot
from lance_cuvs.numerics.ranking import Entries
from lance_cuvs.runtime.device import usable_cores
from lance_cuvs.runtime.threads import each_file
from lance_cuvs.segment.live import ColumnIndexes

TIMED_QUERIES = 32


class LanceSearcher:
    """Has Lance search one index for a trial's queries."""

    def __init__(
        self,
        truth: GroundTruth,
        snapshot: Snapshot,
        name: str,
        filter: object = None,
        probes: str = "nprobes",
    ) -> None:
        """`snapshot` has the index and the truth's rows. Lance gets `nprobes` as `probes`."""
        self._truth, self._snapshot, self._probes = truth, snapshot, probes
        self._options: dict[str, Any] = (
            {} if filter is None else {"filter": filter, "prefilter": True}
        )
        source = truth.search.source
        indexes = ColumnIndexes(snapshot, source.field_id, source.column.path).by_name
        if len(indexes) > 1:
            # Lance would take the oldest index. With the fragments named, it adds the unindexed.
            segments, fragments = [*indexes[name].segments], snapshot.dataset.get_fragments()
            self._options |= {"index_segments": segments, "fragments": fragments, "prefilter": True}

    def recall(self, setting: Setting) -> Recall:
        search = self._truth.search
        is_multivector = search.source.column.multivector

        def find(query: int) -> Entries:
            copies, factor = int(self._truth.copy_counts[query]), setting.refine_factor or 1
            k, widened = search.k + copies, setting
            # Leave room for the copies, but refine only as many other rows as the setting would.
            # For multivectors a larger `k` would also deepen the search of each vector.
            if not is_multivector:
                candidates = search.k * factor + copies
                factor = candidates // k
                k = round(candidates / factor)
                widened = setting._replace(refine_factor=setting.refine_factor and factor)
            if setting.ef:
                least = widened.least_ef(k, is_multivector=is_multivector)
                widened = widened._replace(ef=max(setting.ef + copies, least))
            row_ids = self._search(query, k, widened)
            return Entries(np.full(len(row_ids), query), np.zeros(len(row_ids)), row_ids)

        found = each_file(find, range(len(search.queries)), max(usable_cores(), 2))
        return self._truth.recall(Entries.joined(found), search.k)

    def milliseconds(self, setting: Setting) -> float:
        search = self._truth.search
        queries = range(len(search.queries))[-TIMED_QUERIES:]
        return median_milliseconds(lambda query: self._search(query, search.k, setting), queries)

    def _search(self, query: int, k: int, setting: Setting) -> NDArray[np.uint64]:
        search = self._truth.search
        # Lance allocates for as many rows as it is told to refine.
        enough, factor = -(-search.source.num_rows // k), setting.quantized_refine_factor
        setting = setting._replace(
            refine_factor=setting.refine_factor and min(setting.refine_factor, enough),
            quantized_refine_factor=factor and min(factor, enough),
        )
        nearest = {
            "column": search.source.column.path,
            "q": search.queries[query],
            "k": k,
            "metric": search.metric.lower(),
            **setting.arguments(self._probes),
        }
        with self._snapshot.guarded(f"search {search.source.snapshot}"):
            scanner = self._snapshot.dataset.scanner(
                ["_distance"], with_row_id=True, nearest=nearest, **self._options
            )
            found = scanner.to_table()
        return np.asarray(found["_rowid"].to_numpy())


def median_milliseconds(search: Callable[[Any], object], queries: Iterable[Any]) -> float:
    """Time the searches one by one, and return the median. Load their partitions beforehand."""
    seconds = []
    for query in queries:
        started = time.perf_counter()
        search(query)
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds)
