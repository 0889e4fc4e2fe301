"""What `index` should do to one version of a dataset."""

import statistics
from dataclasses import dataclass
from typing import Any, Literal

from lance_cuvs.artifact.reuse import finished_origin
from lance_cuvs.artifact.root import Root
from lance_cuvs.artifact.source_version import encoded_source
from lance_cuvs.build.defaults import default_partitions
from lance_cuvs.build.planning import for_column
from lance_cuvs.index import health
from lance_cuvs.index.opened import OpenIndex
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.errors import InvalidArgumentError, InvalidArtifactError
from lance_cuvs.segment.age import Age
from lance_cuvs.segment.coding_hints import codes_asked
from lance_cuvs.segment.live import ColumnIndexes

Action = Literal["build", "rebuild", "update", "none"]


@dataclass(frozen=True)
class IndexRequest:
    """What the command line says of the index."""

    name: str | None
    rebuild: bool
    rebuild_if_needed: bool
    training: dict[str, Any]
    """From `parse_training`."""
    target_partition_size: int | None
    model: IvfTrainingOutput | None
    in_parts: bool
    max_segments: int


@dataclass(frozen=True)
class Step:
    action: Action
    reason: str
    source: Source
    name: str
    index: OpenIndex | None

    @property
    def centroids(self) -> bytes | None:
        """Tells the index's model from another."""
        largest = self.index.largest if self.index else None
        return largest.centroids.tobytes() if largest and largest.is_readable else None


def decide(request: IndexRequest, source: Source) -> Step:
    indexes = ColumnIndexes.of(source)
    name = indexes.name_for(request.name)
    if name not in indexes.by_name:
        if indexes.by_name and not request.rebuild:
            raise InvalidArgumentError(
                f"Column {source.column.path!r} already has the index {min(indexes.by_name)!r}; "
                f"leave out --name to go on with it, or pass --rebuild to add {name!r} as well."
            )
        return Step("build", "there is no index", source, name, None)
    index = OpenIndex(source, indexes.by_name[name], request.max_segments)
    if request.rebuild:
        return Step("rebuild", "it was asked for", source, name, index)
    _require_agreement(request, index)
    if index.damaged and not index.largest.is_readable:
        return Step("rebuild", str(index.reason_to_update), source, name, index)
    if not (index.live.fragment_ids or index.largest.is_readable):
        return Step("build", "the index is untrained", source, name, index)
    if request.rebuild_if_needed:
        description = health.describe(index)
        return Step(description.advice, description.reason, source, name, index)
    return Step(*health.advice_without_rebuilding(index), source, name, index)


def training_options(request: IndexRequest, step: Step) -> dict[str, Any]:
    """A rebuild that we chose keeps to the scale of the partitions that the user chose."""
    is_chosen = step.action == "rebuild" and not request.rebuild
    index = step.index
    if not (is_chosen and index) or request.model:
        return request.training
    if request.target_partition_size or index.chosen_partition_size:
        return request.training
    if index.largest.is_readable:
        count, growth = index.num_partitions, health.growth(index)
    elif age := Age.from_hints(index.live.hints):
        count, growth = age.trained_partitions, step.source.num_rows / max(age.trained_rows, 1)
    else:
        return request.training
    choices = count * growth**0.5, default_partitions(step.source.num_vectors), count * growth
    return {"num_partitions": max(round(statistics.median(choices)), 1), **request.training}


def has_spent_artifact(step: Step, root: Root) -> bool:
    """Whether `root` holds a finished build that the index, or the table, has overtaken."""
    origin, source = finished_origin(root), step.source
    if origin is None or origin.other_than(source.uri, source.column.path):
        return False
    if step.index and origin.version <= step.index.live.newest_version:
        return True
    try:
        older = encoded_source(origin, source.snapshot)
    except InvalidArtifactError:  # that version is gone, or the table was recreated
        return True
    return not older.provenance.current_in(source.snapshot)


def _require_agreement(request: IndexRequest, index: OpenIndex) -> None:
    live = index.live
    has = {
        "index_type": live.index_type,
        "metric_type": index.metric.value,
        "num_sub_vectors": None,
        "num_bits": None,
        **live.code_size,
        "codes": codes_asked(live.hints),
        "target_partition_size": live.target_partition_size,
    }
    asked = {**request.training, "target_partition_size": request.target_partition_size}
    if "num_partitions" in asked and index.largest.is_readable:
        is_as_built = asked["num_partitions"] == index.age.trained_partitions
        has["num_partitions"] = asked["num_partitions"] if is_as_built else index.num_partitions
    faults = [
        f"has no {name}" if value is None else f"has {name}={value} (not {asked[name]})"
        for name, value in has.items()
        if asked.get(name) not in (None, value)
    ]
    model = request.model and for_column(request.model.to_model(), index.source)
    if model and not (index.largest.damage or index.largest.has_model(model)):
        faults.append("has another model than --model")
    if request.in_parts:
        faults.append("is updated as a whole, not by --fragment-ids")
    if faults:
        raise InvalidArgumentError(
            f"The index {index.name!r} {', and '.join(faults)}; leave that out, or pass --rebuild "
            "to replace it."
        )
