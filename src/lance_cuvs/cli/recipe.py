"""The options that a model was trained with, and whether `build` may use it again."""

import warnings
from inspect import signature
from typing import Any

from lance_cuvs import storage
from lance_cuvs.api import train_ivf_pq
from lance_cuvs.arguments import parse_metric
from lance_cuvs.artifact import saved_training
from lance_cuvs.artifact.records import Manifest, Plan
from lance_cuvs.artifact.root import MANIFEST, PLAN, VERSION_FILE, Root
from lance_cuvs.cli.options import Training
from lance_cuvs.cli.terminal import flag
from lance_cuvs.errors import ArtifactConflictError, InvalidModelError, LanceCuvsWarning
from lance_cuvs.source import Source
from lance_cuvs.training_output import IvfPqTrainingOutput

_SHAPE = ("metric_type", "num_partitions", "num_sub_vectors", "num_bits")


def reusable_model(
    root: Root, source: Source, training: Training, overwrite: bool
) -> IvfPqTrainingOutput | None:
    """The model saved under `root`, or None if one has to be trained."""
    with root.guarded("read"):
        finished = root.folder.size(VERSION_FILE) is not None
        manifest = root.readable(Manifest, MANIFEST)
        plan = manifest.plan if finished and manifest else root.readable(Plan, PLAN)
    if overwrite and (finished or plan is None or plan.origin.identity != source.identity):
        return None
    try:
        model = saved_training(root.uri, root.options)
    except InvalidModelError:
        model = None
    if plan is None and not finished:
        return None
    if model is None or plan is None:
        obstacle = "damaged work"
    elif (plan.origin.uri, plan.origin.column) != (
        storage.canonical(source.uri),
        source.column.path,
    ):
        obstacle = f"work for column {plan.origin.column!r} of {plan.origin.uri}"
    elif overwrite:
        # Only the interrupted run of this very command is kept: an option left out counts too.
        return model if model.report.options == _in_full(training) else None
    elif differences := _differences(model, training):
        obstacle = f"a model trained with {', '.join(differences)}"
    else:
        return model
    if overwrite:
        return None
    raise ArtifactConflictError(
        f"{root.shown} holds {obstacle}; pass --overwrite to replace it, or choose another "
        "directory."
    )


def _differences(model: IvfPqTrainingOutput, training: Training) -> list[str]:
    known = model.report.options | {name: getattr(model, name) for name in _SHAPE}
    wanted = {name: value for name, value in _in_full(training).items() if name in training.given()}
    if unknown := [flag(name) for name in wanted if name not in known]:
        message = f"The saved model does not record {', '.join(unknown)}, which had no effect; "
        warnings.warn(f"{message}pass --overwrite to train again.", LanceCuvsWarning, stacklevel=1)
    return [
        f"{flag(name)} {known[name]} (not {value})"
        for name, value in wanted.items()
        if known.get(name, value) != value
    ]


def _in_full(training: Training) -> dict[str, Any]:
    parameters = signature(train_ivf_pq).parameters
    options = {name: parameters[name].default for name in vars(training)} | training.given()
    return options | {"metric_type": parse_metric(options["metric_type"]).value}
