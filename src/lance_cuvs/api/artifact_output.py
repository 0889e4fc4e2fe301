"""A finished artifact as users hold it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from lance_cuvs.artifact import StoredArtifact, finalizing, source_version
from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import Request
from lance_cuvs.build import planning as calls
from lance_cuvs.build import segments
from lance_cuvs.evaluation.predicted import Evaluation, parse_nprobes, predict_recall
from lance_cuvs.evaluation.verification import verify_rows
from lance_cuvs.index.inheritance import inheriting
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.index.segment import Segment
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Dataset, Snapshot, Source
from lance_cuvs.lance_io.source.column import path_of
from lance_cuvs.lance_io.source.queries import (
    MAX_QUERIES,
    draw_queries,
    parse_queries,
    refuse_multivectors,
)
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.arguments import whole_number
from lance_cuvs.runtime.errors import (
    ExistingIndexWarning,
    LanceCuvsError,
    QualityWarning,
    StaleSourceWarning,
    warn,
)
from lance_cuvs.runtime.progress import Progress, reporting
from lance_cuvs.runtime.report import Report
from lance_cuvs.search.exact import ExactSearch
from lance_cuvs.segment.files import require_room
from lance_cuvs.segment.live import ColumnIndexes
from lance_cuvs.segment.old_releases import Readers
from lance_cuvs.segment.written import parse_partition_size


class IvfPqArtifactOutput:
    """The partition and code of every valid row of one version of a dataset, for any index type.

    It pickles without credentials, so its calls also take the two storage options of `load`.
    """

    def __init__(
        self,
        stored: StoredArtifact,
        storage_options: dict[str, str] | None = None,
        snapshot: Snapshot | None = None,
    ) -> None:
        self._stored, self._storage_options = stored, storage_options
        self._snapshot = snapshot  # the way to the source, if it was opened with other options

    @classmethod
    def load(
        cls,
        uri: str | os.PathLike[str],
        *,
        storage_options: dict[str, str] | None = None,
        artifact_storage_options: dict[str, str] | None = None,
    ) -> IvfPqArtifactOutput:
        """Open a finished artifact. Unfinished, damaged and newer ones are refused.

        `storage_options` are for its source, and for the artifact too unless it has its own.
        """
        own = calls.artifact_options(storage_options, artifact_storage_options)
        return cls(StoredArtifact.load(uri, own), storage_options)

    @property
    def artifact_uri(self) -> str:
        """Written as it was given."""
        return self._stored.uri

    @property
    def files(self) -> list[str]:
        """Relative to `artifact_uri`."""
        return list(self._stored.files)

    @property
    def dataset_uri(self) -> str:
        return self._stored.origin.uri

    @property
    def dataset_version(self) -> int:
        """The version that was encoded, and the only one on which `create_index` is safe."""
        return self._stored.origin.version

    @property
    def column(self) -> str:
        return self._stored.origin.column

    @property
    def fragment_ids(self) -> list[int] | None:
        ids = self._stored.origin.fragment_ids
        return None if ids is None else list(ids)

    @property
    def training(self) -> IvfTrainingOutput:
        """The model, in the column's element type."""
        return self._stored.training

    @property
    def report(self) -> Report:
        return self._stored.report

    def write_segment(
        self,
        name: str | None = None,
        *,
        target_partition_size: int | None = None,
        dataset_uri: Dataset | None = None,
        host_memory_limit: Size = None,
        progress: Progress | bool | None = None,
        storage_options: dict[str, str] | None = None,
        artifact_storage_options: dict[str, str] | None = None,
    ) -> Segment:
        """Merge the shards, checking each, into a new `_indices/<uuid>/` of the source.

        Arguments not described here are as for `build_segment`.

        Args:
            dataset_uri: Where the source is now, if it has moved.
        """
        self._admit(storage_options, artifact_storage_options)
        stored, started = self._stored, time.perf_counter()
        target, model = parse_partition_size(target_partition_size), self.training.to_model()
        backend = "cpu" if stored.report.backend == "cpu" else "auto"
        resources = calls.parse_resources(backend, None, None, host_memory_limit)
        with reporting(progress) as report_progress:
            latest = self._latest(dataset_uri)
            provenance = source_version.provenance_of(stored, latest)
            require_room(latest)
            column = path_of(latest.dataset.lance_schema, provenance.field_id) or self.column
            indexes = ColumnIndexes(latest, provenance.field_id, column)
            name = indexes.name_for(name)
            warn(ExistingIndexWarning, *indexes.shadowing(name))
            warn(ExistingIndexWarning, *indexes.change_of_metric(name, model.metric))
            job = segments.SegmentJob(
                snapshot=latest,
                model=model,
                interleaved=self.fragment_ids is None,
                target_partition_size=target,
                limits=resources.limits,
                codes=self.training.codes_asked,
            )
            warn(QualityWarning, *Readers(latest).warnings(model))
            if live := indexes.by_name.get(name):
                job = inheriting(job, OpenIndex(Source(latest, column, None), live))
            written, report = segments.from_artifact(job, stored, provenance, report_progress)
        total = report.seconds.get("total", 0) + time.perf_counter() - started
        report = replace(report, seconds=report.seconds | {"total": total})
        return Segment(name, written, self.training.report, report, latest, resources)

    def index_options(
        self,
        *,
        dataset_uri: Dataset | None = None,
        storage_options: dict[str, str] | None = None,
        artifact_storage_options: dict[str, str] | None = None,
    ) -> dict[str, Any]:
        """Every argument of Lance's `create_index`, to be called on `dataset_version`.

        For `IVF_PQ` only, and `write_segment` is faster and safer. With `fragment_ids`, pass these
        options to `create_index_uncommitted`: `create_index` would return and commit nothing.

        The files are checked, and so is the source if it can be opened.

        Args:
            dataset_uri: Where the source is now, if it has moved.
        """
        self._admit(storage_options, artifact_storage_options)
        options = self._stored.index_options()
        check = finalizing.Check(self._stored, partial(self._reachable_latest, dataset_uri))
        options |= finalizing.partition_size_option(self._stored, check.run())
        return finalizing.IndexOptions(options, check.repeat)

    def download(
        self,
        path: str | os.PathLike[str],
        *,
        storage_options: dict[str, str] | None = None,
        artifact_storage_options: dict[str, str] | None = None,
    ) -> IvfPqArtifactOutput:
        """Copy to a local directory, from where `create_index` can read it."""
        self._admit(storage_options, artifact_storage_options)
        return IvfPqArtifactOutput(
            self._stored.download(path), self._storage_options, self._snapshot
        )

    def verify(
        self,
        *,
        dataset_uri: Dataset | None = None,
        storage_options: dict[str, str] | None = None,
        artifact_storage_options: dict[str, str] | None = None,
    ) -> None:
        """Raise `InvalidArtifactError` unless this is what its source's version encodes to.

        Every file and every row id is checked, and the partitions and codes of a sample, for which
        the column is read once. Warns if the source's rows have changed since.

        Args:
            dataset_uri: Where the source is now, if it has moved.
        """
        self._admit(storage_options, artifact_storage_options)
        self._stored.check_files()
        latest = self._latest(dataset_uri)
        source = source_version.encoded_source(self._stored.origin, latest)
        verify_rows(self._stored, source)
        warn(StaleSourceWarning, *source_version.staleness(source.snapshot, latest))

    def evaluate(
        self,
        queries: Any = None,
        *,
        k: int = 10,
        nprobes: int | Iterable[int] = (1, 2, 4, 8, 16, 32, 64, 128),
        refine_factor: int | None = None,
        num_queries: int = 1000,
        seed: int = 0,
        backend: str = "auto",
        dataset_uri: Dataset | None = None,
        progress: Progress | bool | None = None,
        storage_options: dict[str, str] | None = None,
        artifact_storage_options: dict[str, str] | None = None,
    ) -> pa.Table:
        """Predict the recall that Lance's searches will have once this artifact is finalized.

        A segment is scored against its own fragments. Where `k` cuts through identical rows, Lance
        may return any of them, and each counts as found. For IVF_RQ this is the recall with
        `approx_mode="accurate"`, which Lance's default falls short of on data far from the origin.

        Args:
            queries: As for `nearest_exact`. By default `num_queries` rows are drawn with `seed`,
                and none counts as its own neighbour.
            nprobes: The settings to score. Those past the number of partitions count as that.
            refine_factor: As in Lance: this many times `k` rows are ranked again, exactly.
            backend: What finds the exact neighbours.
            dataset_uri: Where the source is now, if it has moved.

        Returns:
            A row for each distinct setting, in rising order: `nprobes`, `recall` at `k`, and
            `scanned`, the mean share of rows in the probed partitions. The schema's metadata has
            the exact search's report, as JSON, under `lance_cuvs.report`.
        """
        self._admit(storage_options, artifact_storage_options)
        k, seed = whole_number("k", k), whole_number("seed", seed, least=0)
        settings = parse_nprobes(nprobes, self.training.num_partitions)
        factor = 1 if refine_factor is None else whole_number("refine_factor", refine_factor)
        num_queries = whole_number("num_queries", num_queries, most=MAX_QUERIES)
        request, metric = Request.parse(backend), self.training.to_model().metric
        with reporting(progress) as report_progress:
            source = source_version.encoded_source(self._stored.origin, self._latest(dataset_uri))
            refuse_multivectors(source.column)
            if queries is None:
                vectors, own_ids = draw_queries(source, metric, num_queries, seed)
            else:
                vectors, own_ids = parse_queries(queries, source.column, metric), None
            self._stored.check_files()
            search = ExactSearch(source, metric, vectors, min(k, max(source.num_rows, 1)))
            evaluation = Evaluation(search, own_ids, settings, factor)
            return predict_recall(self._stored, evaluation, request, report_progress)

    def _admit(self, storage_options: object, artifact_storage_options: object) -> None:
        """Use these credentials from now on."""
        given = storage.checked_options(storage_options)
        if own := calls.artifact_options(given, artifact_storage_options):
            self._stored = self._stored.with_options(own)
        if given:
            self._storage_options = (self._storage_options or {}) | given
            self._snapshot = self._snapshot and self._snapshot.with_options(given)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "_stored": self._stored.without_secrets(),
            "_storage_options": storage.public_options(self._storage_options),
            "_snapshot": self._snapshot and self._snapshot.without_secrets(),
        }

    def _latest(self, dataset_uri: Dataset | None) -> Snapshot:
        known = self._snapshot if dataset_uri is None else dataset_uri
        return source_version.open_latest(self._stored.origin, known, self._storage_options)

    def _reachable_latest(self, dataset_uri: Dataset | None) -> Snapshot | None:
        if dataset_uri is not None:
            return self._latest(dataset_uri)
        # With no options at all, a store's client would spend long looking for credentials.
        is_remote = storage.local_path(self.dataset_uri) is None
        if is_remote and not (self._snapshot or self._storage_options):
            return None
        try:
            return self._latest(None)
        except LanceCuvsError:
            return None

    def __repr__(self) -> str:
        return (
            f"IvfPqArtifactOutput({storage.shown(self.artifact_uri)!r}, column={self.column!r}, "
            f"dataset_version={self.dataset_version}, rows={self.report.rows_indexed})"
        )
