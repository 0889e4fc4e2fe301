"""Models, artifacts and indexes, in words and as JSON."""

import statistics
from dataclasses import replace
from typing import Any

from lance_cuvs.api.artifact_output import IvfPqArtifactOutput
from lance_cuvs.cli.finalizing import finalizing_code
from lance_cuvs.cli.options import Stores
from lance_cuvs.cli.terminal import Result, facts, with_flags
from lance_cuvs.index.maintaining import Outcome
from lance_cuvs.lance_io import storage
from lance_cuvs.model.trained import IvfTrainingOutput
from lance_cuvs.runtime.report import Report
from lance_cuvs.runtime.wording import by_reason, counted

_DONE = {"build": "Built", "rebuild": "Rebuilt", "update": "Updated"}


def model_line(model: IvfTrainingOutput) -> str:
    partitions = counted(model.num_partitions, "partition")
    return (
        f"{model.index_type}, {model.metric_type}, {partitions}, {model.to_model().quantizer}"
        + (f" for {model.search_gain:.3f} more recall" if model.search_gain else "")
    )


def model_result(model: IvfTrainingOutput, uri: str) -> Result:
    rows = {
        "Saved": storage.shown(uri),
        "Model": model_line(model),
        "Sample": _rows(model.report),
        "Trained": _run(model.report),
    }
    return Result({"model_uri": storage.canonical(uri), "model": _model(model)}, facts(rows))


def artifact_result(artifact: IvfPqArtifactOutput, store: Stores) -> Result:
    report, model = artifact.report, artifact.training
    code = finalizing_code(artifact, store.options, store.artifact_options)
    document = {
        "artifact_uri": storage.canonical(artifact.artifact_uri),
        "dataset_uri": artifact.dataset_uri,
        "dataset_version": artifact.dataset_version,
        "column": artifact.column,
        "fragment_ids": artifact.fragment_ids,
        "files": artifact.files,
        "model": _model(model),
        "report": report.to_dict(),
        "finalize": "\n".join([*code, ""]),
    }
    rows = {
        "Artifact": storage.shown(artifact.artifact_uri),
        "Dataset": f"{artifact.dataset_uri}, version {artifact.dataset_version}",
        "Column": artifact.column,
        "Fragments": ",".join(map(str, artifact.fragment_ids or [])),
        "Model": model_line(model),
        "Indexed": _rows(report),
        "Partitions": _partitions(report),
        "Trained": _run(model.report),
        "Encoded": _run(report),
    }
    return Result(document, [*facts(rows), *_notes(model, report), "", *code])


def index_result(outcome: Outcome, dry_run: bool) -> Result:
    step, index, segment = outcome.step, outcome.index, outcome.segment
    source = index.source if index else step.source
    unindexed = index.unindexed_rows if index else source.num_rows
    document = {
        "action": step.action,
        "reason": step.reason,
        "dry_run": dry_run,
        "dataset_uri": storage.canonical(source.uri),
        "dataset_version": source.version,
        "column": source.column.path,
        "name": step.name,
        "index_type": index and index.live.index_type,
        "indexed_rows": source.num_rows - unindexed,
        "unindexed_rows": unindexed,
        "segments": len(index.stored) if index else 0,
        "uuid": outcome.uuid,
        "recall": outcome.score and outcome.score.recall,
        "model": segment and _model(segment.training),
        "report": segment and segment.report.to_dict(),
    }
    if index is None or segment is None:
        what = "Nothing to do" if step.action == "none" else f"Would {step.action} {step.name}"
        return Result(document, [f"{what}: {with_flags(step.reason)}."])
    report, model, score = segment.report, segment.training, outcome.score
    if step.action == "update":  # only what it encoded is news
        report = replace(
            report, rows_indexed=report.rows_indexed - report.resumed_rows, resumed_rows=0
        )
    rows = {
        "Index": f"{step.name}, {model.index_type} on column {source.column.path}",
        "Dataset": f"{document['dataset_uri']}, version {source.version}",
        "Model": model_line(model),
        "Encoded": _rows(report),
        **coverage(source.num_rows - unindexed, unindexed, len(index.stored)),
        "Partitions": None if step.action == "update" else _partitions(report),
        "Recall": score and f"{score.recall:.3f} at {score.setting}",
        _DONE[step.action]: _run(report),
    }
    return Result(document, [*facts(rows), *_notes(model, report)])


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


def _model(model: IvfTrainingOutput) -> dict[str, Any]:
    return {
        "index_type": model.index_type,
        "metric_type": model.metric_type,
        "dimension": model.ivf_centroids().type.list_size,
        "num_partitions": model.num_partitions,
        "num_sub_vectors": model.num_sub_vectors,
        "num_bits": model.num_bits,
        "codes": model.codes,
        "search_gain": model.search_gain,
        "report": model.report.to_dict(),
    }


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
