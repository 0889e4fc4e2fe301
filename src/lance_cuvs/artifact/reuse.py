"""Whether the model in an artifact's directory is the one that a call would train."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from lance_cuvs.artifact.overlap import refuse_overlap
from lance_cuvs.artifact.records import Manifest, Origin, Plan
from lance_cuvs.artifact.root import MANIFEST, PLAN, VERSION_FILE, Root
from lance_cuvs.artifact.writer import saved_training
from lance_cuvs.lance_io import storage
from lance_cuvs.lance_io.source import Source
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.errors import InvalidModelError, LanceCuvsWarning, warn

Options = Mapping[str, Any]
"""Training's arguments, as its report records them."""

_SHAPE = ("index_type", "metric_type", "num_partitions", "num_sub_vectors", "num_bits")


def checked_root(uri: storage.Uri, source: Source, options: storage.Options) -> Root:
    """Refuse a bad place for an artifact before any time is spent on training."""
    root = Root(uri, options)
    with root.guarded("write"):
        refuse_overlap(uri, source.uri)
        # A finished artifact may be on read-only storage.
        if not root.survey() and root.path is not None:
            storage.require_writable(root.path)
        root.refuse_newer_format()
    return root


def reusable_model(
    root: Root, source: Source, given: Options, defaults: Callable[[], Options], *, overwrite: bool
) -> IvfTrainingOutput | None:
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
    elif difference := plan.origin.other_than(source.uri, source.column.path):
        obstacle = f"work {difference}"
    elif overwrite:
        # Only the interrupted run of this very call is kept: an option left out counts too.
        recorded = {"index_type": model.index_type, "codes": "nearest", **model.report.options}
        return model if recorded == {"codes": "nearest", **defaults(), **given} else None
    elif contradictions := differences(model, given):
        obstacle = f"a model trained with {contradictions}"
    else:
        return model
    if overwrite or (plan and plan.met_bad_row):
        return None
    raise root.occupied(obstacle)


def finished_origin(root: Root) -> Origin | None:
    """The source for which `root` holds a finished artifact."""
    with root.guarded("read"):
        manifest = root.readable(Manifest, MANIFEST) if root.folder.size(VERSION_FILE) else None
    return manifest.plan.origin if manifest else None


def differences(model: IvfTrainingOutput, given: Options) -> str:
    """The options that the model contradicts, in words. Warns of those that it does not record."""
    known = model.report.options | {name: getattr(model, name) for name in _SHAPE}
    known["codes"] = model.codes if given.get("codes") == model.codes else model.codes_asked
    if unknown := [f"{name}={value}" for name, value in given.items() if name not in known]:
        warn(
            LanceCuvsWarning,
            f"The saved model does not record {', '.join(unknown)}, which had no effect; train "
            "again to apply that.",
        )
    return ", ".join(
        f"{name}={known[name]} (not {value})"
        if known[name] is not None
        else f"index_type={model.index_type}, to which {name}={value} does not apply"
        for name, value in given.items()
        if known.get(name, value) != value
    )
