"""`tune`: the index and the search that reach a recall soonest."""

import json
import shlex
import warnings
from pathlib import Path
from typing import Annotated, Any

import lance_cuvs
from lance_cuvs.cli.measuring import K, Queries, search_code, share
from lance_cuvs.cli.messages import option_name, with_flags
from lance_cuvs.cli.options import (
    METRIC_FLAGS,
    Backend,
    Column,
    Dataset,
    Progress,
    Store,
    option,
    read_matrix,
    words,
)
from lance_cuvs.cli.plot import Plot
from lance_cuvs.cli.results import Result, facts
from lance_cuvs.cli.tables import Namespace
from lance_cuvs.runtime.wording import candidate_name

Row = dict[str, Any]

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
            "L2, cosine, dot or hamming. [default: the index's, or L2]",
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
    namespace: Namespace,
    store: Store,
) -> Result:
    """Try several indexes on a copy, and print how to build and search the best."""
    picture = plot and Plot(plot)
    warnings.filterwarnings("ignore", "No index reaches")  # that is a result here
    source = namespace.table(dataset, store.options)
    table = lance_cuvs.tune(
        source.dataset, column, target_recall=target_recall, metric_type=metric_type,
        k=10 if k is None else k, queries=read_matrix("queries", queries), max_rows=max_rows,
        max_bytes_per_row=max_bytes_per_row, backend=backend or "auto", devices=devices,
        memory_limit=memory_limit, host_memory_limit=host_memory_limit, progress=progress,
        storage_options=source.storage_options,
    )  # fmt: skip
    reaching, tuned = table.to_pylist(), json.loads(table.schema.metadata[b"lance_cuvs.tuning"])
    if picture:
        picture.draw_tuning([(candidate_name(row), row) for row in tuned["timed"]], target_recall)

    command, code, sampled = None, {}, tuned["sampled_rows"]
    measured = f"{tuned['metric_type']} recall@{tuned['k']} of {tuned['num_queries']:,} queries"
    lines = facts(
        {
            "Dataset": f"{tuned['dataset_uri']}, version {tuned['dataset_version']}",
            "Measured": f"{measured}, on {f'{sampled:,} of the rows' if sampled else 'a copy'}",
        }
    )
    if reaching:
        place = [dataset, "--namespace", namespace.namespace] if namespace.namespace else None
        command = _command(place or [tuned["dataset_uri"]], tuned, reaching[0])
        code = search_code(tuned["column"], tuned["metric_type"], reaching[0], tuned["k"])
        lines += ["", *_table(reaching)]
        unsaid = {"namespace": namespace.namespace_options, "storage": store.options}
        further = "".join(f" --{kind}-option ..." for kind, given in unsaid.items() if given)
        lines += ["", "# Build the first", command + further]
        for library, line in code.items():
            lines += ["", f"# Search it in {library}", line]
    else:
        outcome, _, remedy = tuned["shortfall"].partition("; ")
        lines += ["", f"{outcome}; {with_flags(remedy)}"]
    document = {
        **{key: tuned[key] for key in ("dataset_uri", "column", "metric_type", "nearest")},
        "target_recall": target_recall,
        "sampled": sampled is not None,
        "candidates": reaching,
        "command": command,
        "lance": code.get("Lance"),
        "lancedb": code.get("LanceDB"),
    }
    return Result(document, lines)


def _command(place: list[str], tuned: dict[str, Any], best: Row) -> str:
    options: dict[str, Any] = {"column": tuned["column"], "metric": tuned["metric_type"].lower()}
    options |= {name: best[name] for name in _BUILT_BY if best[name] is not None}
    if best["index_type"] != "IVF_PQ":
        del options["codes"]
    flags = [word for name, value in options.items() for word in (option_name(name), str(value))]
    if tuned["has_index"]:
        flags.append("--rebuild")
    return shlex.join(["lance-cuvs", "index", *place, *flags])


def _table(rows: list[Row]) -> list[str]:
    cells = [["Index", "Codes", "nprobes", "refine_factor", "ef", "Recall", "ms", "Bytes a row"]]
    for row in rows:
        codes = row["codes"] if row["index_type"] == "IVF_PQ" else ""
        search = str(row["nprobes"]), str(row["refine_factor"] or ""), str(row["ef"] or "")
        figures = f"{row['recall']:.3f}", f"{row['milliseconds']:.2f}", f"{row['bytes_per_row']:,}"
        cells.append([candidate_name(row), codes, *search, *figures])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if at < 2 else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        for line in cells
    ]
