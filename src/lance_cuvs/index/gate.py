"""The recall gate: Lance searches a new index on a scratch clone, before it may be committed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lance_cuvs.build.resources import Resources
from lance_cuvs.evaluation.measured import LanceSearcher
from lance_cuvs.evaluation.recall import GroundTruth, QueryRequest
from lance_cuvs.evaluation.settings import Setting
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Snapshot, Source
from lance_cuvs.numerics.metric import Metric
from lance_cuvs.runtime.errors import RecallError, log
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.segment.format.layout import AUXILIARY_FILE, INDEX_FILE, INDICES


@dataclass(frozen=True)
class RecallGate:
    min_recall: float
    setting: Setting
    asked: QueryRequest

    def measure(
        self,
        source: Source,
        metric: Metric,
        options: dict[str, Any],
        resources: Resources,
        progress: Progress,
    ) -> float:
        """Return the recall of the index that these commit options make, or raise `RecallError`."""
        truth = GroundTruth(self.asked.trial(source, metric), resources, progress)
        with _committed_on_a_clone(source.snapshot, options) as clone:
            searcher = LanceSearcher(truth, clone, options["index_name"], self.asked.filter)
            recall = searcher.recall(self.setting).value
        log.info("The new index has recall %.3f at %s.", recall, self.setting)
        if recall < self.min_recall:
            raise RecallError(
                f"The new index has recall {recall:.3f} at {self.setting}, below "
                f"min_recall={self.min_recall:g}, so nothing was committed. Pass the nprobes, "
                "refine_factor and other settings of your searches, or rebuild with a larger code.",
                recall=recall,
            )
        return recall


@contextmanager
def _committed_on_a_clone(snapshot: Snapshot, options: dict[str, Any]) -> Iterator[Snapshot]:
    """Make the commit on a temporary clone, as Lance searches only what has been committed."""
    with storage.scratch_folder() as scratch:
        root = scratch / "clone.lance"
        with snapshot.guarded(f"try the index on a clone of {snapshot}"):
            clone = snapshot.without_catalog().dataset.shallow_clone(root, snapshot.version)
            for entry in options["segments"]:
                _lend_files(snapshot, f"{INDICES}/{entry.uuid}", root)
            # The clone has no earlier version for Lance to compare the fragments with.
            entries = [replace(each, dataset_version=clone.version) for each in options["segments"]]
            clone.commit_existing_index_segments(**{**options, "segments": entries})
        yield Snapshot.open(clone, None)


def _lend_files(snapshot: Snapshot, name: str, root: Path) -> None:
    folder = snapshot.folder(name)
    (root / name).mkdir(parents=True)
    for file in (INDEX_FILE, AUXILIARY_FILE):
        if isinstance(folder, storage.LocalFolder):
            os.symlink(folder.root / file, root / name / file)
        else:
            folder.copy_out(file, root / name / file)
