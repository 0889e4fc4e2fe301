"""`status`: the state of an index, and the cheapest search that reaches a recall."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import lance_cuvs
from lance_cuvs.cli.describing import coverage
from lance_cuvs.cli.measuring import (
    FURTHER_SETTINGS,
    QueryOptions,
    advised_settings,
    search_code,
    share,
)
from lance_cuvs.cli.messages import option_name
from lance_cuvs.cli.options import Backend, Column, Progress, Store, option
from lance_cuvs.cli.results import NEEDS_UPKEEP, Outcome, Result, facts, skipped
from lance_cuvs.cli.tables import All, Found, Named, Namespace, Sweep, Table, refuse_with_all
from lance_cuvs.runtime.errors import ExistingIndexWarning, NoIndexError, QualityWarning, warn
from lance_cuvs.runtime.uris import canonical
from lance_cuvs.runtime.wording import counted, search_settings

if TYPE_CHECKING:
    from lance_cuvs import IndexDescription

_MOST_UNINDEXED, _NOISE = 0.01, 1.05
_VERDICTS = {"none": "Up to date", "update": "Needs an update", "rebuild": "Needs a rebuild"}
_COMMANDS = {"update": "lance-cuvs index", "rebuild": "lance-cuvs index --rebuild"}


def status(
    dataset: Named = None,
    *,
    every: All = False,
    check: Annotated[
        bool,
        Option("--check", help="Exit with 3 if an index is missing, behind, or below the recall."),
    ] = False,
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
    namespace: Namespace,
    store: Store,
) -> Outcome:
    """Describe an index, and say whether it needs an update or a rebuild."""

    asked = query_options.given()
    if asked and target_recall is None:
        raise typer.BadParameter("it needs --target-recall", param_hint=option_name(min(asked)))
    measuring = asked | {"backend": backend or "auto", "progress": progress}

    def look_at(
        table: Table, column: str | None, name: str | None, rows: int | None = None
    ) -> Result:
        try:
            index = lance_cuvs.describe_index(
                table.dataset, column, name=name, storage_options=table.storage_options
            )
        except NoIndexError as error:
            if not (check or every):
                raise
            result = _missing(table, column, str(error), _rows_of(table) if rows is None else rows)
        else:
            result = _described(table, index)
            if target_recall is not None:
                result = _with_searches(result, table, index, target_recall, measuring)
        return result if check else replace(result, status=0)

    def look_at_found(found: Found) -> Result:
        rows = found.column.rows
        # `index --all` would not build this index either, so the check would fail every night.
        if found.column.too_few_rows and not found.column.indexes:
            return skipped("advice", f"{counted(rows, 'row')} cannot train an index yet.")
        return look_at(found.table, found.subject.column, found.subject.name, rows)

    if not every:
        return look_at(namespace.table(dataset, store.options), column, name)
    refuse_with_all({"--name": name, "--queries": query_options.queries})
    return Sweep(look_at_found, "advice", column).jobs(dataset, namespace, store.options)


def _rows_of(table: Table) -> int:
    columns = lance_cuvs.describe_columns(table.dataset, storage_options=table.storage_options)
    return columns[0].rows if columns else 0


def _missing(table: Table, column: str | None, message: str, rows: int) -> Result:
    document = {
        "dataset_uri": canonical(table.uri),
        "column": column,
        "name": None,
        "advice": "build",
        "reason": "there is no index",
        "indexed_rows": 0,
        "unindexed_rows": rows,
    }
    summary = f"Needs a build, as there is no index of its {counted(rows, 'row')}."
    return Result(document, [message], summary, NEEDS_UPKEEP)


def _described(table: Table, index: "IndexDescription") -> Result:
    if index.column_indexes > 1:
        warn(ExistingIndexWarning, "Searches use only the oldest of this column's vector indexes.")
    uri, rows = canonical(table.uri), counted(index.indexed_rows, "row")
    summary = (
        f"{_VERDICTS[index.advice]}, as {index.reason}. {index.name} is {index.index_type}, "
        f"{index.metric_type}, with {rows}."
    )
    status = 0 if index.advice == "none" else NEEDS_UPKEEP
    return Result({"dataset_uri": uri, **index.to_dict()}, _lines(index, uri), summary, status)


def _with_searches(
    described: Result,
    table: Table,
    index: "IndexDescription",
    target_recall: float,
    measuring: dict[str, Any],
) -> Result:
    """Measure searches, and add the cheapest one that reaches the target to the result."""
    if index.unindexed_rows > _MOST_UNINDEXED * (index.indexed_rows + index.unindexed_rows):
        warn(
            QualityWarning,
            "Unindexed rows are always found, so recall will be lower after an update.",
        )
    curve = lance_cuvs.evaluate_index(
        table.dataset, name=index.name, target_recall=target_recall,
        storage_options=table.storage_options, **measuring,
    ).to_pylist()  # fmt: skip
    enough = [row for row in curve if row["recall"] >= target_recall]
    best, code = min(enough, key=_cost, default=None), {}
    if best:
        asking = measuring.get("k", 10), measuring.get("filter")
        # LanceDB lacks this one. Some row without it reached the recall first.
        in_lancedb = min((row for row in enough if not row["quantized_refine_factor"]), key=_cost)
        for library, row in {"Lance": best, "LanceDB": in_lancedb}.items():
            code[library] = search_code(index.column, index.metric_type, row, *asking)[library]
    document = described.document | {
        "target_recall": target_recall,
        "curve": curve,
        "setting": best,
        "lance": code.get("Lance"),
        "lancedb": code.get("LanceDB"),
    }
    row = best or max(curve, key=lambda row: row["recall"])
    setting = search_settings(advised_settings(row))
    figures = f"{setting}: recall {row['recall']:.3f} in {row['milliseconds']:.1f} ms"
    if best:
        verdict = f"The cheapest search that reaches {target_recall:g} is {figures}."
    else:
        remedy = "`lance-cuvs tune` finds a larger code, or another --index-type, that does."
        verdict = f"No search reaches {target_recall:g}. The best is {figures}. {remedy}"
    lines = [*described.lines, "", verdict]
    for library, line in code.items():
        lines += ["", f"# {library}", line]
    status = described.status if best else NEEDS_UPKEEP
    return Result(document, lines, f"{described.summary} {verdict}", status)


def _cost(row: dict[str, Any]) -> float:
    """Return a search's time, with more for each further setting, so that noise advises none."""
    return float(
        row["milliseconds"] * _NOISE ** sum(row[name] is not None for name in FURTHER_SETTINGS)
    )


def _lines(index: "IndexDescription", uri: str) -> list[str]:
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
    remedy = _COMMANDS.get(index.advice)
    advice = f"{index.advice}, as {index.reason}" + (f"; run `{remedy}`" if remedy else "")
    return facts({**rows, "Advice": advice})
