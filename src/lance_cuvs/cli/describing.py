"""Describing models, artifacts and indexes, in words and as JSON."""

from __future__ import annotations

import re
import statistics
from dataclasses import replace
from typing import TYPE_CHECKING

from lance_cuvs.cli.messages import with_flags
from lance_cuvs.cli.options import Stores
from lance_cuvs.cli.results import Result, facts
from lance_cuvs.runtime.secrets import public_options, redacted
from lance_cuvs.runtime.uris import canonical, shown
from lance_cuvs.runtime.wording import by_reason, counted

if TYPE_CHECKING:
    from lance_cuvs import IvfPqArtifactOutput, IvfTrainingOutput, MaintenanceResult, Report

_DONE = {"build": "Built", "rebuild": "Rebuilt", "update": "Updated"}


def model_result(model: IvfTrainingOutput, uri: str) -> Result:
    rows = {
        "Saved": shown(uri),
        "Model": model.describe(),
        "Sample": _rows(model.report),
        "Trained": _run(model.report),
    }
    return Result({"model_uri": canonical(uri), "model": model.to_dict()}, facts(rows))


def artifact_result(artifact: IvfPqArtifactOutput, store: Stores) -> Result:
    report, model = artifact.report, artifact.training
    code = _finalizing_code(artifact, store.options, store.artifact_options)
    document = {
        "artifact_uri": canonical(artifact.artifact_uri),
        "dataset_uri": artifact.dataset_uri,
        "dataset_version": artifact.dataset_version,
        "column": artifact.column,
        "fragment_ids": artifact.fragment_ids,
        "files": artifact.files,
        "model": model.to_dict(),
        "report": report.to_dict(),
        "finalize": "\n".join([*code, ""]),
    }
    rows = {
        "Artifact": shown(artifact.artifact_uri),
        "Dataset": f"{artifact.dataset_uri}, version {artifact.dataset_version}",
        "Column": artifact.column,
        "Fragments": ",".join(map(str, artifact.fragment_ids or [])),
        "Model": model.describe(),
        "Indexed": _rows(report),
        "Partitions": _partitions(report),
        "Trained": _run(model.report),
        "Encoded": _run(report),
    }
    return Result(document, [*facts(rows), *_notes(model, report), "", *code])


def index_lines(result: MaintenanceResult, setting: str) -> list[str]:
    """Describe a run of `index`. `setting` is the search that its recall was measured with."""
    report, model = result.report, result.model
    if report is None or model is None:
        what = (
            "Nothing to do" if result.action == "none" else f"Would {result.action} {result.name}"
        )
        return [f"{what}: {with_flags(result.reason)}."]
    if is_update := result.action == "update":  # only what it encoded is news
        encoded = report.rows_indexed - report.resumed_rows
        report = replace(report, rows_indexed=encoded, resumed_rows=0)
    rows = {
        "Index": f"{result.name}, {model.index_type} on column {result.column}",
        "Dataset": f"{result.dataset_uri}, version {result.dataset_version}",
        "Model": model.describe(),
        "Encoded": _rows(report),
        **coverage(result.indexed_rows, result.unindexed_rows, result.segments),
        "Partitions": None if is_update else _partitions(report),
        "Recall": result.recall and f"{result.recall:.3f} at {setting}",
        _DONE[result.action]: _run(report),
    }
    return [*facts(rows), *_notes(model, report)]


def index_summary(result: MaintenanceResult) -> str:
    reason, report, model = with_flags(result.reason), result.report, result.model
    if result.action == "none":
        return f"Nothing to do, as {reason}."
    if report is None or model is None:
        return f"Would {result.action} {result.name}, as {reason}."
    rows = counted(result.indexed_rows, "row")
    recall = "" if result.recall is None else f", with recall {result.recall:.3f}"
    index = f"{result.name} ({model.index_type}, {model.metric_type}, {rows}{recall})"
    run = _run(replace(report, resumed_rows=0))
    return f"{_DONE[result.action]} {index} {run}, as {reason}."


def coverage(indexed: int, unindexed: int, segments: int) -> dict[str, str | None]:
    return {
        "Indexed": f"{counted(indexed, 'row')}, in {counted(segments, 'segment')}",
        "Unindexed": f"{counted(unindexed, 'row')}, searched by brute force" if unindexed else None,
    }


def _partitions(report: Report) -> str | None:
    if not (sizes := report.partition_sizes):
        return None
    return f"{min(sizes):,} to {max(sizes):,} rows, median {statistics.median_low(sizes):,}"


def _notes(model: IvfTrainingOutput, report: Report) -> list[str]:
    passed_over = [*model.report.passed_over.items(), *report.passed_over.items()]
    reasons = [*(f"Not on {name}: {why}" for name, why in passed_over), *report.notes]
    return [facts({"Note": with_flags(note)})[0] for note in dict.fromkeys(reasons)]


def _rows(report: Report) -> str:
    reasons = by_reason(report.left_out_reasons)
    rows = counted(report.rows_indexed, "row")
    return f"{rows}; left out: {reasons}" if reasons else rows


def _run(report: Report) -> str:
    if "total" not in report.seconds:
        return "elsewhere"
    text = f"in {report.seconds['total']:,.1f} s by {report.backend}"
    if gpus := [device.name for device in report.devices if device.id != "cpu"]:
        text += f" on {', '.join(gpus)}"
    if report.resumed_rows:
        text += f", after {counted(report.resumed_rows, 'row')} were resumed"
    return text


def _finalizing_code(
    artifact: IvfPqArtifactOutput, options: dict[str, str], artifact_options: dict[str, str]
) -> list[str]:
    """Return the Python that finalizes an artifact. Every name goes in through `repr`."""
    uri = canonical(artifact.artifact_uri)
    settings, for_dataset = [], ""
    if options:
        settings += _assignment("storage_options", options, prefix="")
        for_dataset = ", storage_options=storage_options"
    for_artifact = for_dataset
    if artifact_options != options:
        settings += _assignment("artifact_storage_options", artifact_options, prefix="ARTIFACT_")
        for_artifact += ", artifact_storage_options=artifact_storage_options"

    imports = ["import lance", "from lance_cuvs import IvfPqArtifactOutput"]
    if any("os.environ[" in line for line in settings):
        imports.insert(0, "import os")
    return [
        "# To finalize the index, run this Python:",
        *imports,
        "",
        *settings,
        f"artifact = IvfPqArtifactOutput.load({uri!r}{for_artifact})",
        "segment = artifact.write_segment()",
        f"dataset = lance.dataset(artifact.dataset_uri{for_dataset})",
        "dataset.commit_existing_index_segments(**segment.commit_options(dataset))",
    ]


def _assignment(name: str, options: dict[str, str], prefix: str) -> list[str]:
    """Return the lines of Python that assign the options to `name`.

    Secrets are read from environment variables, whose names begin with `prefix`.
    """
    entries = [f"    {key!r}: {_expression(key, options, prefix)}," for key in options]
    return [f"{name} = {{", *entries, "}"]


def _expression(key: str, options: dict[str, str], prefix: str) -> str:
    value = options[key]
    if key in public_options(options) and redacted(value, options) == value:
        return repr(value)
    variable = prefix + re.sub(r"\W", "_", key).upper()
    return f"os.environ[{variable!r}]"
