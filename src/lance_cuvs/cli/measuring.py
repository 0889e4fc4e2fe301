"""The options with which commands measure recall."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from lance_cuvs.cli.options import Group, option, read_matrix

Queries = Annotated[
    Path | None, option("FILE.npy", "A query a row. [default: drawn from the dataset]", "--queries")
]
K = Annotated[int | None, option("N", "Neighbours per query. [default: 10]", "--k", "-k")]
FURTHER_SETTINGS = ("search_effort", "quantized_refine_factor", "approx_mode")


@dataclass
class QueryOptions(Group):
    """The options that choose the queries with which an index's recall is measured."""

    queries: Queries = None
    k: K = None
    num_queries: Annotated[int | None, option("N", "How many to draw. [default: 500]", min=1)] = (
        None
    )
    filter: Annotated[str | None, option("SQL", "Measure searches with this filter.")] = None

    def given(self) -> dict[str, Any]:
        return super().given() | (
            {"queries": read_matrix("queries", self.queries)} if self.queries else {}
        )


def share(text: str) -> float:
    value = 0.0
    with suppress(ValueError):
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 < value <= 1:
        raise typer.BadParameter(f"{text} is not a recall; write one such as 0.9 or 90%")
    return value


def advised_settings(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return Lance's search arguments for a measured row, with `nprobes` as `minimum_nprobes`.

    Lance's own `nprobes` would also cap the probes, so that a search with a filter can miss rows.
    """
    settings = {"minimum_nprobes": row["nprobes"]} | {
        name: row.get(name) for name in ("refine_factor", "ef", *FURTHER_SETTINGS)
    }
    return {name: value for name, value in settings.items() if value is not None}


def search_code(
    column: str, metric: str, row: Mapping[str, Any], k: int, filter: str | None = None
) -> dict[str, str]:
    """Return, for each library, the line of Python that searches as a measured row did."""
    settings, metric = advised_settings(row), metric.lower()
    nearest = {"k": k, "metric": metric, **settings}
    entries = ", ".join(f"{key!r}: {value!r}" for key, value in nearest.items())
    calls = "".join(f".{key}({value!r})" for key, value in settings.items())
    filtering = f", filter={filter!r}, prefilter=True" if filter else ""
    where = f".where({filter!r}, prefilter=True)" if filter else ""
    return {
        "Lance": (
            f"dataset.to_table(nearest={{'column': {column!r}, 'q': query, {entries}}}{filtering})"
        ),
        "LanceDB": (
            f"table.search(query, vector_column_name={column!r}).distance_type({metric!r})"
            f"{calls}{where}.limit({k}).to_arrow()"
        ),
    }
