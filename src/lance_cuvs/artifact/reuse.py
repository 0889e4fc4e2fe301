"""Looking at the work in an artifact's directory, to refuse it or reuse it before any training."""

from __future__ import annotations

from dataclasses import replace

from lance_cuvs.artifact.overlap import refuse_overlap
from lance_cuvs.artifact.records import Manifest, Origin, Plan
from lance_cuvs.artifact.root import MANIFEST, PLAN, VERSION_FILE, Root
from lance_cuvs.artifact.writer import OriginAt, obstacle_to, saved_training
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model.spec import CODE_SIZES, GRAPH_SIZES, IndexSpec, ResolvedSpec
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.errors import NOTICE, InvalidModelError, LanceCuvsWarning, log, warn

_SHAPE = ("index_type", "metric_type", "num_partitions", *CODE_SIZES, *GRAPH_SIZES)


def check_place(root: Root, source: Source) -> None:
    """Refuse a place that no artifact of this source can be kept in."""
    with root.guarded("write"):
        refuse_overlap(root.uri, source.uri)
        # A finished artifact may be on read-only storage.
        if not root.survey() and root.path is not None:
            storage.require_writable(root.path)
        root.refuse_newer_format()


def reusable_model(
    root: Root, source: Source, asked: IndexSpec, spec: ResolvedSpec, *, overwrite: bool
) -> IvfTrainingOutput | None:
    """Return the model that is saved under `root`, or None if one has to be trained."""
    plan, is_finished = _stored_plan(root)
    if plan is None and not is_finished:
        return None
    if overwrite and (is_finished or plan is None or plan.origin.identity != source.identity):
        return None
    try:
        model = saved_training(root.uri, root.options)
    except InvalidModelError:
        model = None
    if model is None or plan is None:
        obstacle = "damaged work"
    elif difference := plan.origin.other_than(source.uri, source.column.path):
        obstacle = f"work {difference}"
    elif overwrite and not _is_trained_by(model, spec, source):
        return None
    elif not overwrite and (contradictions := differences(model, asked)):
        obstacle = f"a model trained with {contradictions}"
    else:
        log.info("Reusing the model in %s: %s.", root.shown, model.describe(), extra=NOTICE)
        return model
    if overwrite or (plan and plan.met_bad_row):
        return None
    raise root.occupied(obstacle)


def refuse_other_work(root: Root, origin: Origin, fingerprint: str, origin_at: OriginAt) -> None:
    """Raise as `ArtifactWriter` would for work that it may not overwrite, but write nothing."""
    plan, is_finished = _stored_plan(root)
    if plan is None or plan.met_bad_row:
        return
    if obstacle := obstacle_to(plan, origin, fingerprint, None if is_finished else origin_at):
        raise root.occupied(f"{'an artifact' if is_finished else 'unfinished work'} {obstacle}")


def finished_origin(root: Root) -> Origin | None:
    """Return the source that a finished artifact under `root` encoded, if there is one."""
    plan, is_finished = _stored_plan(root)
    return plan.origin if plan and is_finished else None


def differences(model: IvfTrainingOutput, asked: IndexSpec) -> str:
    """Say in words what the model contradicts. Warn of fields that it does not record."""
    facts = model.report.options | {name: getattr(model, name) for name in _SHAPE}
    facts["codes"] = model.codes if asked.codes == model.codes else model.codes_asked
    if asked.ivf_centroids not in (None, facts.get("ivf_centroids")):
        return "other centroids than ivf_centroids"
    given = replace(asked, target_partition_size=None).given()  # which any model can have
    if unknown := [f"{name}={value}" for name, value in given.items() if name not in facts]:
        warn(
            LanceCuvsWarning,
            f"The saved model does not record {', '.join(unknown)}, which had no effect; train "
            "again to apply that.",
        )
    return ", ".join(asked.contradicted_by(facts))


def _is_trained_by(model: IvfTrainingOutput, spec: ResolvedSpec, source: Source) -> bool:
    """Whether this very call trained the model: an argument that was left out counts too."""
    options = spec.recorded(source.whole().num_vectors)
    return model.report.options == options and spec.index_type in (None, model.index_type)


def _stored_plan(root: Root) -> tuple[Plan | None, bool]:
    """Return the plan of the work under `root`, unless damaged, and whether it is finished."""
    with root.guarded("read"):
        if root.folder.size(VERSION_FILE) is None:
            return root.readable(Plan, PLAN), False
        manifest = root.readable(Manifest, MANIFEST)
    return (manifest.plan if manifest else None), True
