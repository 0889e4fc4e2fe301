"""The recall that Lance will reach with an artifact, predicted without committing it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import pyarrow as pa

from lance_cuvs.artifact import StoredArtifact
from lance_cuvs.backends.contract import Memory
from lance_cuvs.build.resources import Resources
from lance_cuvs.evaluation.recall import GroundTruth, Trial
from lance_cuvs.numerics.screening import widened
from lance_cuvs.runtime.arguments import one_or_several, whole_number
from lance_cuvs.runtime.device import CPU
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.report import REPORT_KEY
from lance_cuvs.runtime.threads import single_threaded_blas
from lance_cuvs.search.index_search import IndexSearch
from lance_cuvs.search.plan import ranking_bytes


def parse_nprobes(nprobes: Any, num_partitions: int) -> list[int]:
    given = one_or_several("nprobes", nprobes, "number of partitions")
    return sorted({min(whole_number("nprobes", each), num_partitions) for each in given})


def predict_recall(
    stored: StoredArtifact,
    trial: Trial,
    nprobes: list[int],
    refine_factor: int,
    resources: Resources,
    progress: Progress,
) -> pa.Table:
    """Score each of these rising `nprobes`, by searching the artifact's codes as Lance would."""
    search = trial.search
    kept = min(search.k * refine_factor, search.source.num_rows)
    places = (kept + trial.spare_places) * (len(nprobes) + 1) + nprobes[-1]
    resources.limits.budget(CPU).require(
        f"Ranking {places:,} rows for each of {len(search.queries):,} queries",
        Memory(ranking_bytes(replace(search.shape, k=places))),
        remedy="pass fewer queries, or a lower k or refine_factor",
    )
    truth = GroundTruth(trial, resources, progress)
    with single_threaded_blas():
        depth = kept + int(truth.copy_counts.max())
        index = IndexSearch(stored.training.to_model(), widened(search.matrix), nprobes, depth)
        index.scan(stored, progress)
    recalls = [truth.recall(found, kept).value for found in index.results()]
    return pa.table(
        {"nprobes": nprobes, "recall": recalls, "scanned": index.scanned()},
        metadata={REPORT_KEY: truth.report.to_json()},
    )
