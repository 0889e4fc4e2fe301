"""Building a whole segment: first a plan, which writes nothing, and then the build itself."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace

from lance_cuvs.artifact.reuse import finished_origin
from lance_cuvs.artifact.root import Root
from lance_cuvs.build.artifacts import (
    ArtifactJob,
    build_artifact,
    check_artifact,
    open_executor,
    worth_of,
)
from lance_cuvs.build.planning import BuildRequest, ModelPlan, plan_model
from lance_cuvs.build.room import require_room_for_codes
from lance_cuvs.build.segments import SegmentJob, from_artifact, from_source
from lance_cuvs.build.train import TrainingJob
from lance_cuvs.build.writing_plan import writing_budget
from lance_cuvs.index.making import IndexTarget, make_segment
from lance_cuvs.index.segment import Segment
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.errors import InvalidArgumentError, LanceCuvsError, StaleSourceWarning, warn
from lance_cuvs.runtime.progress import Progress
from lance_cuvs.runtime.report import Report
from lance_cuvs.segment.files import require_writes_taken
from lance_cuvs.segment.written import WrittenSegment


@dataclass(frozen=True)
class BuildPlan:
    target: IndexTarget
    source: Source
    """The fragments and the version to encode."""
    request: BuildRequest
    model: ModelPlan


def plan_build(target: IndexTarget, source: Source, request: BuildRequest) -> BuildPlan:
    """Plan the build of `source`, raising every error that metadata alone can reveal."""
    if request.resources.uses_ray and request.artifact is None:
        raise InvalidArgumentError(
            "Ray's workers need a place for their shards; pass artifact_uri, on storage that "
            "every node reaches."
        )
    target.check()
    defaults = request.model_defaults or target.defaults
    model = plan_model(source, request, defaults, target.readers)
    size = model.spec.target_partition_size
    request = replace(request, spec=replace(request.spec, target_partition_size=size))
    if request.artifact and not request.overwrite:
        source = _version_to_finish(target, source, request.artifact)
    if request.artifact and isinstance(model.origin, IvfTrainingOutput):
        check_artifact(ArtifactJob(source, model.origin, request.artifact, request))
    return BuildPlan(target, source, request, model)


def run_build(plan: BuildPlan, progress: Progress, started: float) -> Segment:
    source, request = plan.source, plan.request
    _try_the_store(plan)
    if request.artifact is None and isinstance(plan.model.origin, TrainingJob):
        shape = plan.model.origin.shape  # before the type is chosen, its codes count as empty
        require_room_for_codes(
            source, shape, writing_budget(shape, request.resources.limits).unreserved
        )
    with open_executor(request.resources) as executor, ExitStack() as residence:
        is_read_again = source.fragment_ids is None and not request.resources.uses_ray
        training = plan.model.model(
            request.resources, progress, residence if is_read_again else None
        )

        def write(job: SegmentJob) -> tuple[WrittenSegment, Report]:
            if request.artifact is None:
                return from_source(
                    job, source, progress, filter_nan=request.filter_nan, on_encoded=residence.close
                )
            encoding = ArtifactJob(source, training, request.artifact, request)
            stored = build_artifact(encoding, executor, progress)
            residence.close()
            provenance = stored.inventory.provenance if stored.inventory else source.provenance
            return from_artifact(job, stored, provenance, progress, executor)

        return make_segment(
            plan.target,
            training,
            request,
            write,
            started=started,
            is_part=source.fragment_ids is not None,
            is_new_model=isinstance(plan.model.origin, TrainingJob),
        )


def _try_the_store(plan: BuildPlan) -> None:
    """Refuse a store that takes no writes. Meanwhile, fetch the manifests that name its readers."""
    spec, snapshot = plan.model.spec, plan.source.snapshot
    with ThreadPoolExecutor(1, "lance-cuvs-readers") as pool:
        if snapshot.is_on_a_store:
            # This only fills a cache, so a failure is left to the call that needs the answer.
            # Where no type is named, choosing one asks about IVF_RQ.
            pool.submit(plan.target.readers.fault, spec.index_type or "IVF_RQ", spec.metric_type)
        require_writes_taken(snapshot)


def _version_to_finish(target: IndexTarget, source: Source, root: Root) -> Source:
    """Return the source at the version that a finished, uncommitted artifact encoded.

    An artifact counts as uncommitted if the column's indexes are all older than it.
    """
    encoded = finished_origin(root)
    if encoded is None or encoded.version >= source.version:
        return source
    if any(index.newest_version >= encoded.version for index in target.indexes.by_name.values()):
        return source
    try:
        older = source.at_version(encoded.version)
    except LanceCuvsError:
        return source
    is_of_use, staleness = worth_of(older, source)
    if not is_of_use:
        return source
    warn(StaleSourceWarning, staleness)
    return older
