"""`status`: the state of an index, and the cheapest search that reaches a recall."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lance_cuvs.cli.measuring import QueryOptions, search_code, share
from lance_cuvs.cli.options import Backend, Column, Dataset, Progress, Store, option
from lance_cuvs.cli.terminal import Result, facts, option_name
from lance_cuvs.runtime.errors import ExistingIndexWarning, QualityWarning, warn

if TYPE_CHECKING:
    from lance_cuvs import IndexDescription

_MOST_UNINDEXED = 0.01
_COMMANDS = {"update": "lance-cuvs index", "rebuild": "lance-cuvs index --rebuild"}
_LANCES_CALLS = {"update": "optimize_indices()", "rebuild": "optimize_indices(retrain=True)"}


def status(
    dataset: Dataset,
    *,
    column: Column = None,
    name: Annotated[
        str | None, option("NAME", "[default: the only vector index]", "--name")
    ] = None,
    target_recall: Annotated[
        float | None,
        option("SHARE", "Measure, and find the cheapest search that reaches it.", parser=share),
    ] = None,
    query_options: QueryOptions,
    backend: Backend = None,
    progress: Progress = True,
    store: Store,
) -> Result:
    """Describe an index, and say whether it needs an update or a rebuild."""
    from lance_cuvs.api import evaluation
    from lance_cuvs.backends.memory import Limits
    from lance_cuvs.backends.request import Request
    from lance_cuvs.evaluation.measured import ADVISED_PROBES, Scorer
    from lance_cuvs.index import health
    from lance_cuvs.index.opened import OpenIndex
    from lance_cuvs.lance_io import storage
    from lance_cuvs.runtime.progress import reporting

    asked, request = query_options.given(), Request.parse(backend or "auto")
    if asked and target_recall is None:
        raise typer.BadParameter("it needs --target-recall", param_hint=option_name(min(asked)))
    index = OpenIndex.open(dataset, column, name, store.options)
    source, description = index.source, health.describe(index)
    uri = storage.canonical(source.uri)
    document, lines = {"dataset_uri": uri, **description.to_dict()}, _lines(description, uri)
    if index.has_rivals:
        warn(ExistingIndexWarning, "Searches use only the oldest of this column's vector indexes.")
    if target_recall is None:
        return Result(document, lines)

    if index.unindexed_rows > _MOST_UNINDEXED * source.num_rows:
        warn(
            QualityWarning,
            "Unindexed rows are always found, so recall will be lower after an update.",
        )
    trial = replace(evaluation.plan_trial(index, **asked), probes=ADVISED_PROBES)
    with reporting(progress) as report_progress:
        scorer = Scorer(trial, request, Limits(), report_progress)
        scores = evaluation.search_settings(index, scorer, target_recall, report_progress)
    best = evaluation.cheapest(scores, target_recall)
    asking = trial.search.k, query_options.filter
    code = search_code(description.column, index.metric, best.setting, *asking) if best else {}
    document |= {
        "target_recall": target_recall,
        "curve": [each._asdict() for each in scores],
        "setting": best and best._asdict(),
        "lance": code.get("Lance"),
        "lancedb": code.get("LanceDB"),
    }
    shown = best or max(scores, key=lambda each: each.recall)
    setting = shown.setting.in_words(ADVISED_PROBES)
    figures = f"{setting}: recall {shown.recall:.3f} in {shown.milliseconds:.1f} ms"
    if best:
        lines += ["", f"The cheapest search that reaches {target_recall:g} is {figures}."]
    else:
        remedy = "`lance-cuvs tune` finds a larger code, or another --index-type, that does."
        lines += ["", f"No search reaches {target_recall:g}. The best is {figures}. {remedy}"]
    for library, line in code.items():
        lines += ["", f"# {library}", line]
    return Result(document, lines)


def _lines(index: "IndexDescription", uri: str) -> list[str]:
    from lance_cuvs.cli.describing import coverage
    from lance_cuvs.model.quantizers import QUANTIZERS
    from lance_cuvs.runtime.wording import counted

    rows: dict[str, Any] = {
        "Index": f"{index.name}, {index.index_type} on column {index.column}",
        "Metric": index.metric_type,
        "Dataset": f"{uri}, version {index.dataset_version}",
        **coverage(index.indexed_rows, index.unindexed_rows, index.segments),
    }
    if index.num_partitions is not None:
        rows["Partitions"] = (
            f"{index.num_partitions:,}, with skew {index.skew:.2f}, at {index.growth:.1f} times "
            "their planned size"
        )
        drift = "unknown" if index.drift is None else f"{index.drift:.0%}"
        rows["Drift"] = f"{drift}, in {counted(index.new_rows or 0, 'row')} since training"
    remedy = (_COMMANDS if index.index_type in QUANTIZERS else _LANCES_CALLS).get(index.advice)
    advice = f"{index.advice}, as {index.reason}" + (f"; run `{remedy}`" if remedy else "")
    return facts({**rows, "Advice": advice})
