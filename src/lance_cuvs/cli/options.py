"""The options that commands share, each declared once and named as in the API.

An option that is left out is None and is not passed on, so the API's defaults are the only ones.
"""

import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from lance_cuvs.cli.results import Outcome
from lance_cuvs.runtime.errors import InvalidArgumentError

METRIC_FLAGS = ("--metric", "--metric-type", "--distance-type")
_LOST_TOKEN = re.compile(r"authorization\s*=\s*(bearer|basic)\s*$", re.IGNORECASE)


def option(metavar: str, description: str, *names: str, **settings: Any) -> Any:
    return Option(*names, metavar=metavar, help=description, show_default=False, **settings)


def words(values: list[str] | None) -> list[str] | None:
    """Split a list option into its entries: `1,2,4`, `"[1, 2 4]"` or a repeated option."""
    entries = re.findall(r"[^\s,\[\]]+", " ".join(values or []))
    if values and not entries:
        raise typer.BadParameter("the list is empty; leave the option out for the default")
    return entries or None


def numbers(values: list[str] | None) -> list[int] | None:
    entries = words(values) or []
    # A leading zero comes from a thousands separator: 1,024 is not the list 1, 24.
    if not all(re.fullmatch(r"0|[1-9]\d*", entry) for entry in entries):
        raise typer.BadParameter(f"{','.join(entries)!r} is not a list of numbers such as 1,2,1024")
    return [int(entry) for entry in entries] or None


def pairs(values: list[str] | None) -> list[str] | None:
    if not all(re.match(r"\s*[\w.-]+\s*=", value) for value in values or []):
        # What was typed may be a secret, so it is not repeated.
        raise typer.BadParameter("write each as KEY=VALUE, in one word")
    if any(map(_LOST_TOKEN.search, values or [])):
        # The token has become a word of its own, which would be repeated as a table's name.
        raise typer.BadParameter('put quotes around the whole of "KEY=Bearer TOKEN"')
    return values


Dataset = Annotated[str, Argument(metavar="DATASET", help="A Lance dataset's path or URI.")]
Artifact = Annotated[str, Argument(metavar="DIR", help="An artifact's path or URI.")]
Output = Annotated[str, option("DIR", "The artifact: a new or empty directory.", "--output", "-o")]
Column = Annotated[str | None, option("NAME", "The vector column. [default: the only one]")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace our own earlier output. Other files are never lost.")
]
Backend = Annotated[str | None, option("NAME", "auto, gpu, jit, prebuilt or cpu. [default: auto]")]
Progress = Annotated[bool, Option(help="Show progress on standard error.")]
MovedDataset = Annotated[
    str | None, option("DATASET", "Where the dataset is now, if it has moved.", "--dataset-uri")
]
_Json = Annotated[bool, Option("--json", help="Print one JSON document on standard output.")]
_Verbose = Annotated[
    bool, Option("--verbose", "-v", help="Log each stage and decision, with its time.")
]


class Group:
    """Options that go to the API together."""

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def given(*groups: Group) -> dict[str, Any]:
    """Return the options of these groups that were given, as keyword arguments."""
    return {name: value for group in groups for name, value in group.given().items()}


def read_matrix(what: str, path: Path | None) -> Any:
    if path is None:
        return None
    import numpy as np

    try:
        with path.expanduser().open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(
            f"Could not read {what} from {path} ({error}); save them with numpy.save."
        ) from error


@dataclass
class Training(Group):
    index_type: Annotated[
        str | None,
        option(
            "TYPE",
            "IVF_PQ, IVF_RQ, IVF_SQ or IVF_FLAT, or with graphs IVF_HNSW_SQ and so on; `index` "
            "keeps the live one, or chooses from the data. Other commands: [default: IVF_PQ]",
        ),
    ] = None
    metric_type: Annotated[
        str | None,
        option(
            "NAME",
            "L2, cosine or dot, or for bits hamming; `index` keeps the live one. [default: L2]",
            *METRIC_FLAGS,
        ),
    ] = None
    num_partitions: Annotated[
        int | None, option("N", "[default: one for each 4,096 rows, or each GiB of graphs]")
    ] = None
    ivf_centroids: Annotated[Path | None, option("FILE.npy", "Use these, one a row.")] = None
    num_sub_vectors: Annotated[
        int | None, option("N", "IVF_PQ: must divide the dimension. [default: dimension / bits]")
    ] = None
    num_bits: Annotated[
        int | None, option("N", "IVF_PQ: 8 or 4. [default: 8] IVF_RQ: 1 to 9. [default: 5]")
    ] = None
    m: Annotated[int | None, option("N", "Graphs: half the neighbours. [default: 20]", "--m")] = (
        None
    )
    ef_construction: Annotated[int | None, option("N", "Graphs: effort. [default: 150]")] = None
    codes: Annotated[
        str | None,
        option("NAME", "IVF_PQ: nearest, or search for more recall. [default: nearest]", "--codes"),
    ] = None
    sample_rate: Annotated[int | None, option("N", "Rows per centroid. [default: 256]")] = None
    max_iters: Annotated[int | None, option("N", "The most iterations. [default: 50]")] = None
    seed: Annotated[int | None, option("N", "For sampling and k-means. [default: 0]")] = None

    def given(self) -> dict[str, Any]:
        centroids = read_matrix("centroids", self.ivf_centroids)
        return super().given() | ({} if centroids is None else {"ivf_centroids": centroids})


class ShardStrategy(StrEnum):
    AUTO = "auto"
    SINGLE = "single"
    FORCED = "forced"


class Executor(StrEnum):
    LOCAL = "local"
    RAY = "ray"


@dataclass
class Encoding(Group):
    """The options for encoding rows."""

    fragment_ids: Annotated[
        list[str] | None, option("LIST", "Encode only these fragments.", callback=numbers)
    ] = None
    batch_size: Annotated[int | None, option("N", "The most rows in a batch.", min=1)] = None
    shard_strategy: Annotated[
        ShardStrategy | None,
        option(
            "NAME", "auto, single (one GPU) or forced (all). [default: auto]", case_sensitive=False
        ),
    ] = None
    executor: Annotated[
        Executor | None, option("NAME", "local or ray. [default: local]", case_sensitive=False)
    ] = None
    ray_address: Annotated[
        str | None, option("ADDRESS", "The cluster for --executor ray. [default: the running one]")
    ] = None

    def given(self) -> dict[str, Any]:
        # Without an address, the library would expect this process to have joined a cluster.
        return ({"ray_address": "auto"} if self.executor is Executor.RAY else {}) | super().given()


@dataclass
class Running(Group):
    filter_nan: Annotated[
        bool, Option(help="Leave out null and non-finite rows, or stop at the first.")
    ] = True
    backend: Backend = None
    devices: Annotated[
        list[str] | None,
        option("LIST", "The GPUs that may be used, by index or id.", callback=words),
    ] = None
    memory_limit: Annotated[str | None, option("SIZE", "For each GPU, such as 2GiB.")] = None
    host_memory_limit: Annotated[str | None, option("SIZE", "For the host.")] = None
    progress: Progress = True


@dataclass
class Store(Group):
    storage_options: Annotated[
        list[str] | None,
        option("KEY=VALUE", "For an object store; repeatable.", "--storage-option", callback=pairs),
    ] = None

    @property
    def options(self) -> dict[str, str]:
        return as_dict(self.storage_options or [])

    def given(self) -> dict[str, Any]:
        return {"storage_options": self.options}


@dataclass
class Stores(Store):
    """The storage options of a command that also has an artifact or a saved model."""

    artifact_storage_options: Annotated[
        list[str] | None,
        option(
            "KEY=VALUE",
            "In their place for the artifact or the model, if that is in another store.",
            "--artifact-storage-option",
            callback=pairs,
        ),
    ] = None

    @property
    def artifact_options(self) -> dict[str, str]:
        return as_dict(self.artifact_storage_options or self.storage_options or [])

    def given(self) -> dict[str, Any]:
        return {"storage_options": self.options, "artifact_storage_options": self.artifact_options}


def as_dict(typed: list[str]) -> dict[str, str]:
    return {key.strip(): value.strip() for key, value in (pair.split("=", 1) for pair in typed)}


def command(function: Callable[..., Outcome]) -> Callable[..., int]:
    """Adapt a function to Typer: spread its dataclasses into options; add --json and --verbose."""
    own = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
    }

    def adapted(context: typer.Context, as_json: bool, verbose: bool, **values: Any) -> int:
        if (verbose or values.get("every")) and "progress" in values and not sys.stderr.isatty():
            values["progress"] = False  # its lines would have no time, and name no table
        for name, group in groups.items():
            values[name] = group(*map(values.pop, inspect.signature(group).parameters))
        return int(context.obj.run(lambda: function(**values), verbose=verbose))

    keyword = inspect.Parameter.KEYWORD_ONLY
    spread = [inspect.Parameter("context", keyword, annotation=typer.Context)]
    for name, each in own.items():
        members = inspect.signature(groups[name]).parameters.values() if name in groups else [each]
        spread += [member.replace(kind=keyword) for member in members]
    spread.append(inspect.Parameter("as_json", keyword, annotation=_Json, default=False))
    spread.append(inspect.Parameter("verbose", keyword, annotation=_Verbose, default=False))
    adapted.__signature__ = inspect.Signature(spread)  # type: ignore[attr-defined]
    adapted.__annotations__ = {each.name: each.annotation for each in spread}
    adapted.__name__, adapted.__doc__ = function.__name__, function.__doc__
    return adapted
