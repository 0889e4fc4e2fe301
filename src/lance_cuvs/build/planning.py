"""Deciding, before any row is read, which model a call uses: the caller's, a saved or a new one."""

from __future__ import annotations

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lance_cuvs.artifact.reuse import check_place, differences, reusable_model
from lance_cuvs.artifact.root import Root
from lance_cuvs.build.resources import Resources
from lance_cuvs.build.train import TrainingJob, available_rows, train
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Source, VectorColumn
from lance_cuvs.lance_io.source.queries import parse_queries
from lance_cuvs.model import rounded
from lance_cuvs.model.spec import IndexSpec, ResolvedSpec
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.numerics.matrices import to_bytes_matrix, to_matrix
from lance_cuvs.numerics.screening import as_points
from lance_cuvs.runtime.arguments import MAX_PARTITIONS, boolean
from lance_cuvs.runtime.errors import (
    InvalidArgumentError,
    QualityWarning,
    UsageError,
    if_interrupted,
    warn,
)
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.segment.old_releases import Readers
from lance_cuvs.training.search_codes.training import FEWEST_QUERIES


@dataclass(frozen=True)
class BuildRequest:
    """The checked arguments of a call that trains or encodes."""

    spec: IndexSpec
    resources: Resources
    filter_nan: bool = True
    model: IvfTrainingOutput | None = None
    queries: Any = None
    artifact: Root | None = None
    overwrite: bool = False
    ivf_centroids: Any = None

    def __post_init__(self) -> None:
        boolean("filter_nan", self.filter_nan)
        boolean("overwrite", self.overwrite)
        if self.model is not None:
            require_model(self.model)
            if self.ivf_centroids is not None:
                raise UsageError("A trained model has its centroids; leave out ivf_centroids.")

    @property
    def model_defaults(self) -> IndexSpec | None:
        """The defaults that a given model sets, in place of the live index's; None without one."""
        return IndexSpec(metric_type=self.model.to_model().metric) if self.model else None


@dataclass(frozen=True)
class ModelPlan:
    spec: ResolvedSpec
    origin: IvfTrainingOutput | TrainingJob
    """An existing model, rounded to the column's element type, or the job that trains one."""

    def model(
        self, resources: Resources, progress: Progress, residence: ExitStack | None = None
    ) -> IvfTrainingOutput:
        if isinstance(self.origin, IvfTrainingOutput):
            return self.origin
        with if_interrupted("Training wrote nothing; repeat the call."):
            model, warnings = train(replace(self.origin, residence=residence), resources, progress)
        warn(QualityWarning, *warnings)
        return model


def plan_model(
    source: Source, request: BuildRequest, live: IndexSpec, readers: Readers | None = None
) -> ModelPlan:
    """Choose the caller's model, a saved one or a new one, and refuse what metadata rules out.

    `live` gives the defaults for what the request leaves unset.
    """
    request.resources.check_for_ray()
    asked, model, column = request.spec, request.model, source.column
    live, queries = request.model_defaults or live, None
    if request.queries is not None:
        queries = _training_queries(request, asked.resolve(live, column), column)
        asked = replace(asked, queries=_digest(queries))
    centroids = None
    if request.ivf_centroids is not None:
        centroids = given_centroids(request.ivf_centroids, asked.num_partitions, column)
        asked = replace(asked, num_partitions=len(centroids), ivf_centroids=_digest(centroids))
    spec = asked.resolve(live, column)

    if model is not None and (contradictions := differences(model, asked)):
        raise InvalidArgumentError(
            f"The given model was trained with {contradictions}; leave out either the model or "
            "the option that contradicts it."
        )
    if (root := request.artifact) is not None:
        check_place(root, source)
        if model is None:
            model = reusable_model(root, source, asked, spec, overwrite=request.overwrite)
    if model is not None:
        return ModelPlan(spec, rounded_for(column, model))
    job = TrainingJob(source.whole(), spec, request.filter_nan, centroids, queries, readers)
    available_rows(job)
    return ModelPlan(spec, job)


def rounded_for(column: VectorColumn, training: IvfTrainingOutput) -> IvfTrainingOutput:
    """Return the model as an index of this column stores it, or raise if it does not fit."""
    return training.from_model(training.to_model().for_column(column), training.report)


def require_model(training: object, name: str = "training") -> IvfTrainingOutput:
    if not isinstance(training, IvfTrainingOutput):
        raise InvalidArgumentError(
            f"{name} is a {type(training).__name__}; pass what train_ivf, train_ivf_pq, "
            "IvfPqTrainingOutput.load or IvfPqTrainingOutput.from_arrays returned."
        )
    return training


def artifact_options(storage_options: dict[str, str] | None, own: object) -> dict[str, str] | None:
    """Return an artifact's own storage options if it has any, and else the dataset's."""
    if own is None:
        return storage_options
    return storage.checked_options(own, "artifact_storage_options")


def _digest(values: NDArray[Any]) -> str:
    return hashlib.sha256(values.data).hexdigest()[:16]


def given_centroids(given: Any, num_partitions: int | None, column: VectorColumn) -> NDArray[Any]:
    """Check the caller's centroids, and return a copy in the column's type."""
    if column.is_binary:
        values, nulls = to_bytes_matrix("ivf_centroids", given)
    else:
        values, nulls = to_matrix("ivf_centroids", given, takes_integers=True)
    if values.shape[1:] != (column.dimension,) or not 0 < len(values) <= MAX_PARTITIONS:
        raise InvalidArgumentError(
            f"ivf_centroids has shape {values.shape}; for column {column.path!r} it must be "
            f"(partitions, {column.dimension}), with 1 to {MAX_PARTITIONS:,} partitions."
        )
    if nulls is not None:
        raise InvalidArgumentError(f"Row {nulls.argmax()} of ivf_centroids is null; remove it.")
    if num_partitions not in (None, len(values)):
        raise InvalidArgumentError(
            f"ivf_centroids has {len(values):,} rows, but num_partitions={num_partitions}; leave "
            "that out."
        )
    return (values if column.is_binary else rounded("ivf_centroids", values, column.dtype)).copy()


def _training_queries(
    request: BuildRequest, spec: ResolvedSpec, column: VectorColumn
) -> NDArray[np.float64]:
    if request.model is None and spec.codes != "search":
        raise InvalidArgumentError(
            'queries are only for training search codes; pass codes="search", or leave them out.'
        )
    vectors = as_points(parse_queries(request.queries, column, spec.metric_type), spec.metric_type)
    if len(vectors) < FEWEST_QUERIES:
        raise InvalidArgumentError(
            f"{len(vectors):,} queries are too few to train search codes on; pass at least "
            f"{FEWEST_QUERIES}, or leave them out to learn from the rows."
        )
    return vectors
