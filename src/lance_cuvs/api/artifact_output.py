"""A finished artifact as users hold it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import pyarrow as pa

from lance_cuvs.artifact import StoredArtifact, finalizing, source_version
from lance_cuvs.backends.memory import Size
from lance_cuvs.backends.request import DeviceList
from lance_cuvs.build.planning import BuildRequest, artifact_options
from lance_cuvs.build.resources import Resources
from lance_cuvs.build.segments import SegmentJob, from_artifact
from lance_cuvs.evaluation.predicted import parse_nprobes, predict_recall
from lance_cuvs.evaluation.recall import QueryRequest
from lance_cuvs.evaluation.settings import USUAL_NPROBES
from lance_cuvs.evaluation.verification import verify_rows
from lance_cuvs.index.making import IndexTarget, make_segment
from lance_cuvs.index.segment import Segment
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Dataset, Snapshot, Source
from lance_cuvs.lance_io.source.column import path_of
from lance_cuvs.lance_io.source.queries import refuse_multivectors
from lance_cuvs.model.spec import IndexSpec
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.arguments import optional_number
from lance_cuvs.runtime.errors import (
    LanceCuvsError,
    StaleSourceWarning,
    warn,
)
from lance_cuvs.runtime.progress import Progress, reporting
from lance_cuvs.runtime.report import Report
from lance_cuvs.segment.files import require_writes_taken
from lance_cuvs.segment.written import WrittenSegment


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
        own = artifact_options(storage_options, artifact_storage_options)
        return cls(StoredArtifact.load(uri, own), storage_options)

    @property
    def artifact_uri(self) -> str:
        """The artifact's path or URI, spelt as it was given."""
        return self._stored.uri

    @property
    def files(self) -> list[str]:
        """The paths of the artifact's files, relative to `artifact_uri`."""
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
        backend: str | None = None,
        devices: DeviceList = None,
        memory_limit: Size = None,
        host_memory_limit: Size = None,
        progress: Progress | bool | None = None,
        storage_options: dict[str, str] | None = None,
        artifact_storage_options: dict[str, str] | None = None,
    ) -> Segment:
        """Merge the shards, checking each, into a new `_indices/<uuid>/` of the source.

        Any graphs are built now. Arguments not described here are as for `build_segment`.

        Args:
            dataset_uri: Where the source is now, if it has moved.
            backend: By default `cpu` if that made the artifact, and else `auto`.
        """
        self._admit(storage_options, artifact_storage_options)
        stored = self._stored
        started = time.perf_counter() - stored.report.seconds.get("total", 0)
        if backend is None:
            backend = "cpu" if stored.report.backend == "cpu" else "auto"
        resources = Resources.parse(backend, devices, memory_limit, host_memory_limit)
        request = BuildRequest(
            IndexSpec.parse(target_partition_size=target_partition_size), resources
        )
        with reporting(progress) as report_progress:
            latest = self._latest(dataset_uri)
            provenance = source_version.provenance_of(stored, latest)
            column = path_of(latest.dataset.lance_schema, provenance.field_id) or self.column
            target = IndexTarget.find(Source(latest, column, None), name)
            target.check()
            require_writes_taken(latest)

            def write(job: SegmentJob) -> tuple[WrittenSegment, Report]:
                return from_artifact(job, stored, provenance, report_progress)

            is_part = self.fragment_ids is not None
            return make_segment(
                target, self.training, request, write, started=started, is_part=is_part
            )

    def index_options(
        self,
        *,
        dataset_uri: Dataset | None = None,
        storage_options: dict[str, str] | None = None,
        artifact_storage_options: dict[str, str] | None = None,
    ) -> dict[str, Any]:
        """Return every argument of Lance's `create_index`, to be called on `dataset_version`.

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
        """Copy the artifact to a local directory, where `create_index` can read it."""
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
        """Raise `InvalidArtifactError` unless the artifact matches the version that it encoded.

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
        nprobes: int | Iterable[int] = USUAL_NPROBES,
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
        For a type with graphs it is that of scanning the partitions, which a wide `ef` approaches.

        Args:
            queries: As for `nearest_exact`. By default `num_queries` rows are drawn with `seed`,
                and neither a row nor its near copies count as its neighbours.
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
        settings = parse_nprobes(nprobes, self.training.num_partitions)
        factor = optional_number("refine_factor", refine_factor) or 1
        asked, resources = QueryRequest(queries, k, num_queries, seed), Resources.parse(backend)
        with reporting(progress) as report_progress:
            source = source_version.encoded_source(self._stored.origin, self._latest(dataset_uri))
            refuse_multivectors(source.column, "evaluate", "commit it, and use evaluate_index")
            trial = asked.trial(source, self.training.to_model().metric)
            self._stored.check_files()
            return predict_recall(self._stored, trial, settings, factor, resources, report_progress)

    def _admit(self, storage_options: object, artifact_storage_options: object) -> None:
        """Use these credentials from now on."""
        given = storage.checked_options(storage_options)
        if own := artifact_options(given, artifact_storage_options):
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
