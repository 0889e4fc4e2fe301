"""Deciding what `maintain_index` should do to one version of a dataset."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lance_cuvs.artifact.reuse import finished_origin
from lance_cuvs.artifact.root import Root
from lance_cuvs.artifact.source_version import encoded_source
from lance_cuvs.build.planning import BuildRequest, given_centroids
from lance_cuvs.index import health
from lance_cuvs.index.gate import RecallGate
from lance_cuvs.index.making import IndexTarget
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model.index_types import has_graph
from lance_cuvs.model.spec import CODE_SIZES, GRAPH_SIZES
from lance_cuvs.runtime.arguments import MAX_PARTITIONS
from lance_cuvs.runtime.errors import InvalidArgumentError, InvalidArtifactError, log
from lance_cuvs.segment.hints import Age, codes_asked

Action = Literal["build", "rebuild", "update", "none"]


@dataclass(frozen=True)
class MaintenanceRequest:
    """The checked arguments of `maintain_index`."""

    build: BuildRequest
    name: str | None
    fragment_ids: tuple[int, ...] | None
    rebuild: bool
    rebuild_if_needed: bool
    max_segments: int
    dry_run: bool
    gate: RecallGate | None


@dataclass(frozen=True)
class Step:
    action: Action
    reason: str
    target: IndexTarget

    @property
    def centroids(self) -> bytes | None:
        """The live index's centroids, which tell its model from another."""
        largest = self.target.live.largest if self.target.live else None
        return largest.centroids.tobytes() if largest and largest.is_readable else None


def decide(request: MaintenanceRequest, source: Source) -> Step:
    step = _next_step(request, source)
    what = "nothing to do for" if step.action == "none" else step.action
    log.info("In %s: %s %s, as %s.", source.snapshot, what, step.target.name, step.reason)
    return step


def _next_step(request: MaintenanceRequest, source: Source) -> Step:
    target = IndexTarget.find(source, request.name, request.max_segments)
    if (index := target.live) is None:
        if (others := target.indexes.by_name) and not request.rebuild:
            raise InvalidArgumentError(
                f"Column {source.column.path!r} already has the index {min(others)!r}; leave out "
                f"name={target.name!r} to go on with it, or pass rebuild=True to add another."
            )
        return Step("build", "there is no index", target)
    if request.rebuild:
        return Step("rebuild", "it was asked for", target)
    _require_agreement(request, index)
    if index.damaged and not index.largest.is_readable:
        return Step("rebuild", str(index.reason_to_update), target)
    if not (index.entry.fragment_ids or index.largest.is_readable):
        return Step("build", "the index is untrained", target)
    if request.rebuild_if_needed:
        description = health.describe(index)
        return Step(description.advice, description.reason, target)
    return Step(*health.advice_without_rebuilding(index), target)


def build_request(request: MaintenanceRequest, step: Step) -> BuildRequest:
    """Return the build request for a step. With `rebuild=True` it is the caller's, unchanged.

    Otherwise it may overwrite an outdated artifact, and scale the partitions to the table's growth.
    """
    build, live = request.build, step.target.live
    if request.rebuild:
        return build
    is_rebuild = step.action == "rebuild"
    if build.artifact and not build.overwrite and (is_rebuild or request.rebuild_if_needed):
        build = replace(build, overwrite=_has_spent_artifact(step.target, build.artifact))
    is_sized = build.model or build.spec.num_partitions or build.spec.target_partition_size
    is_sized = is_sized or build.ivf_centroids is not None
    if is_rebuild and live and not (is_sized or live.chosen_partition_size):
        build = replace(build, spec=replace(build.spec, num_partitions=_scaled_partitions(live)))
    return build


def _scaled_partitions(index: OpenIndex) -> int | None:
    """Return a rebuild's number of partitions: the default, kept near the index's own scale.

    It lies between the present number times the table's growth, and times the square root of that.
    Graphs are best few, so theirs need not grow at all.
    """
    if index.largest.is_readable:
        count, growth = index.num_partitions, health.growth(index)
    elif age := Age.from_hints(index.entry.hints):
        count, growth = age.trained_partitions, index.source.num_rows / max(age.trained_rows, 1)
    else:
        return None
    default = index.default_partitions(index.source.num_vectors)
    least_growth = 1 if has_graph(index.entry.index_type) else growth**0.5
    choices = count * least_growth, default, count * growth
    return min(max(round(statistics.median(choices)), 1), MAX_PARTITIONS)


def _has_spent_artifact(target: IndexTarget, root: Root) -> bool:
    """Whether `root` holds a finished build that the index, or the table, has overtaken."""
    origin, source = finished_origin(root), target.source
    if origin is None or origin.other_than(source.uri, source.column.path):
        return False
    if target.live and origin.version <= target.live.entry.newest_version:
        return True
    try:
        older = encoded_source(origin, source.snapshot)
    except InvalidArtifactError:  # that version is gone, or the table was recreated
        return True
    return not older.provenance.current_in(source.snapshot)


def _require_agreement(request: MaintenanceRequest, index: OpenIndex) -> None:
    """Refuse arguments that contradict an index which is not to be replaced."""
    asked, model, live = request.build.spec, request.build.model, index.entry
    facts = {
        "index_type": live.index_type,
        "metric_type": index.metric,
        **{name: live.sizes.get(name) for name in (*CODE_SIZES, *GRAPH_SIZES)},
        "codes": codes_asked(live.hints),
        "target_partition_size": live.target_partition_size,
    }
    # Lance's upkeep may have split or joined partitions, so the number as built also agrees.
    is_counted = asked.num_partitions and index.largest.is_readable
    if is_counted and asked.num_partitions != index.age.trained_partitions:
        facts["num_partitions"] = index.num_partitions
    faults = [f"has {each}" for each in asked.contradicted_by(facts)]
    stored = model and model.to_model().for_column(index.source.column)
    if stored and not (index.largest.damage or index.largest.has_model(stored)):
        faults.append("has another model than the given one")
    if (given := request.build.ivf_centroids) is not None and index.largest.is_readable:
        centroids = given_centroids(given, asked.num_partitions, index.source.column)
        if not np.array_equal(centroids, index.largest.centroids):
            faults.append("has other centroids than ivf_centroids")
    if request.fragment_ids:
        faults.append("is updated as a whole, not by fragment_ids")
    if faults:
        raise InvalidArgumentError(
            f"The index {index.name!r} {', and '.join(faults)}; leave that out, or pass "
            "rebuild=True to replace it."
        )
