"""`tune`: the index and the search that reach a recall soonest."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from lance_cuvs.cli.measuring import K, Queries, read_queries, search_code, share
from lance_cuvs.cli.options import (
    METRIC_FLAGS,
    Backend,
    Column,
    Dataset,
    Progress,
    Store,
    option,
    words,
)
from lance_cuvs.cli.terminal import Result, facts, option_name, with_flags

if TYPE_CHECKING:
    from lance_cuvs.evaluation.tuning.tune import Row, Tuned

_BUILT_BY = ("index_type", "num_partitions", "num_sub_vectors", "num_bits", "codes")


def tune(
    dataset: Dataset,
    *,
    target_recall: Annotated[float, option("SHARE", "Such as 0.9 or 90%.", parser=share)],
    column: Column = None,
    metric_type: Annotated[
        str | None,
        option(
            "NAME",
            "L2, cosine or dot. [default: the index's, or L2]",
            *METRIC_FLAGS,
        ),
    ] = None,
    k: K = None,
    queries: Queries = None,
    max_bytes_per_row: Annotated[int | None, option("N", "Try no larger index.")] = None,
    max_rows: Annotated[int | None, option("N", "Tune a larger table on about this many.")] = None,
    plot: Annotated[Path | None, option("FILE", "Draw recall against time.", "--plot")] = None,
    backend: Backend = None,
    devices: Annotated[
        list[str] | None, option("LIST", "The GPUs that may be used.", callback=words)
    ] = None,
    memory_limit: Annotated[str | None, option("SIZE", "For the GPU, such as 2GiB.")] = None,
    host_memory_limit: Annotated[str | None, option("SIZE", "For the host.")] = None,
    progress: Progress = True,
    store: Store,
) -> Result:
    """Try several indexes on a copy, and print how to build and search the best."""
    from lance_cuvs.build import planning as calls
    from lance_cuvs.cli.plot import Plot
    from lance_cuvs.evaluation.measured import Setting
    from lance_cuvs.evaluation.tuning.tune import Goal, label, run_tuning
    from lance_cuvs.lance_io import storage
    from lance_cuvs.lance_io.source import Source
    from lance_cuvs.runtime.progress import reporting

    resources = calls.parse_resources(backend or "auto", devices, memory_limit, host_memory_limit)
    neighbours = 10 if k is None else k
    goal = Goal.parse(target_recall, metric_type, neighbours, max_bytes_per_row, max_rows)
    picture, asked = plot and Plot(plot), queries and read_queries(queries)
    source = Source.open(dataset, column, storage_options=store.options)
    with reporting(progress) as report_progress:
        tuned = run_tuning(source, goal, asked, resources, report_progress)
    if picture:
        picture.draw_tuning([(label(row), row) for row in tuned.timed], target_recall)

    uri, path = storage.canonical(source.uri), source.column.path
    command, code = None, {}
    lines = facts(
        {
            "Dataset": f"{uri}, version {source.version}",
            "Measured": f"{tuned.metric} recall@{goal.k} of {tuned.num_queries:,} queries, on "
            + (f"{tuned.rows:,} of the rows" if tuned.is_sampled else "a copy"),
        }
    )
    if tuned.reaching:
        best = tuned.reaching[0]
        command = _command(uri, path, tuned, best)
        setting = Setting(best["nprobes"], best["refine_factor"])
        code = search_code(path, tuned.metric, setting, goal.k)
        lines += ["", *_table([(label(row), row) for row in tuned.reaching])]
        lines += [
            "",
            "# Build the first",
            f"{command} --storage-option ..." if store.options else command,
        ]
        for library, line in code.items():
            lines += ["", f"# Search it in {library}", line]
    else:
        outcome, _, remedy = tuned.shortfall(goal).partition("; ")
        lines += ["", f"{outcome}; {with_flags(remedy)}"]
    document = {
        "dataset_uri": uri,
        "column": path,
        "metric_type": tuned.metric.value,
        "target_recall": target_recall,
        "sampled": tuned.is_sampled,
        "candidates": tuned.reaching,
        "nearest": None if tuned.reaching else tuned.nearest,
        "command": command,
        "lance": code.get("Lance"),
        "lancedb": code.get("LanceDB"),
    }
    return Result(document, lines)


def _command(uri: str, column: str, tuned: "Tuned", best: "Row") -> str:
    options: dict[str, Any] = {"column": column, "metric": tuned.metric.lower()}
    options |= {name: best[name] for name in _BUILT_BY if best[name] is not None}
    if best["index_type"] != "IVF_PQ":
        del options["codes"]
    flags = [word for name, value in options.items() for word in (option_name(name), str(value))]
    if tuned.has_index:
        flags.append("--rebuild")
    return shlex.join(["lance-cuvs", "index", uri, *flags])


def _table(rows: "list[tuple[str, Row]]") -> list[str]:
    cells = [["Index", "Codes", "nprobes", "refine_factor", "Recall", "ms", "Bytes a row"]]
    for name, row in rows:
        codes = row["codes"] if row["index_type"] == "IVF_PQ" else ""
        search = str(row["nprobes"]), str(row["refine_factor"] or "")
        figures = f"{row['recall']:.3f}", f"{row['milliseconds']:.2f}", f"{row['bytes_per_row']:,}"
        cells.append([name, codes, *search, *figures])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if at < 2 else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        for line in cells
    ]
